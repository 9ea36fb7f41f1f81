"""The format of Gemini's logs and messages, and the layout of a session's side files.

Every function on messages accepts any JSON that a log may contain. Side file names are the same on every machine.
"""

import io
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from git_agentsync.adapters.common import storepaths
from git_agentsync.adapters.common.folders import names_in, plain_files
from git_agentsync.adapters.common.notices import remove_notice_parts
from git_agentsync.adapters.common.parts import fields, parts, text_of
from git_agentsync.core import model
from git_agentsync.util import rawjson
from git_agentsync.util.rawjson import as_list, as_str

Json = dict[str, Any]

SESSION, MESSAGES, SUBAGENTS = "session", model.MESSAGES, "subagents"  # streams; compressions are among the messages
TITLE = "title"
ANNOTATION_KEY = "agentsync"  # the key of the metadata in a line that an import wrote; Gemini ignores it
CONTEXT_TAG = "<session_context>"
_HOOK_CONTEXT = re.compile(r"\A(?:\s*<hook_context>.*?</hook_context>)+\s*", re.DOTALL)
_EDITOR_CONTEXT = re.compile(r"Here is (a summary of changes in )?the user's editor context")

CHATS = "chats"  # side file names with this prefix are sub-agent logs
_OUTPUTS = "tool-outputs"
_SESSION_FILES = "session"  # plans, tasks and the tracker
ESSENTIAL_FILES = rf"(?s){_SESSION_FILES}/.+"
_SUBAGENT_OUTPUTS = "subagent-outputs"
# `gemini --resume` empties the session's output directory, so imported outputs are kept in a sibling directory.
_IMPORTED_SUFFIX = "-synced"


def is_legacy(path: str) -> bool:
    return path.endswith(".json")


def open_log(path: str) -> BinaryIO:
    """Open a log. The single JSON object of older releases is converted to lines, as a resume would convert it."""
    if not is_legacy(path):
        return open(path, "rb")
    with open(path, "rb") as file:
        header = rawjson.parse_object(file.read()) or {}
    messages = as_list(header.pop("messages", None))
    return io.BytesIO(b"".join(rawjson.dumps(value) + b"\n" for value in (header, *messages)))


def is_message(value: Any) -> bool:
    """Return whether Gemini parses the line `value` as a message, rather than as an edit of the log."""
    has_id = isinstance(value, dict) and isinstance(value.get("id"), str)
    return has_id and "$patch" not in value and "$rewindTo" not in value


def extract_prompt(message: Json) -> str:
    """Return a prompt as the user typed it, without what hooks added and before its `@` references were expanded."""
    text = text_of(message.get("displayContent")) or text_of(remove_context(message).get("content"))
    return "" if _EDITOR_CONTEXT.match(text) else _HOOK_CONTEXT.sub("", text)


def get_tool_calls(message: Json) -> list[Json]:
    """Return the tool calls of `message`. A copy made by a compression has them among its parts."""
    calls = [call for call in as_list(message.get("toolCalls")) if isinstance(call, dict)]
    return calls or fields(message.get("content"), "functionCall")


def is_ignored(text: str) -> bool:
    """Return whether a resume treats the prompt `text` as a command or as injected context, and removes it."""
    text = text.replace("\ufeff", "").strip()
    return not text or text.startswith(("/", "?", CONTEXT_TAG, "<hook_context>"))


def starts_with_context(content: list[Json]) -> bool:
    return bool(content) and as_str(content[0].get("text")).lstrip().startswith(CONTEXT_TAG)


def remove_context(message: Json) -> Json:
    """Remove the workspace description, which Gemini prepends to the first prompt whenever it copies that prompt."""
    if message.get("type") == "user" and starts_with_context(content := parts(message.get("content"))):
        return {**message, "content": content[1:]}
    return message


def remove_notices(message: Json) -> Json:
    """Remove autosync's notices from a user's message."""
    names = (name for name in ("content", "displayContent") if name in message)
    return message | {name: remove_notice_parts(parts(message[name])) for name in names}


def _get_output_directory(session_id: str) -> str:
    return f"{_OUTPUTS}/session-{session_id}"


def locate_side_file(project: Path, session_id: str, name: str) -> str | None:
    """Return the path of the side file `name` relative to `project`, or None if its kind is unknown."""
    kind, _, relative_name = name.partition("/")
    if kind == _SUBAGENT_OUTPUTS and "/" in relative_name:
        return _get_output_directory(relative_name)
    if kind == _OUTPUTS:
        native_path = f"{_get_output_directory(session_id)}/{relative_name}"
        return (
            native_path
            if os.path.exists(project / native_path)
            else f"{_get_output_directory(session_id + _IMPORTED_SUFFIX)}/{relative_name}"
        )
    directory = {CHATS: f"{CHATS}/{session_id}", _SESSION_FILES: session_id}.get(kind)
    return directory and f"{directory}/{relative_name}"


def list_side_files(project: str | Path, session_id: str) -> dict[str, str]:
    """Return the paths of a session's side files, by portable name. Links are included and never followed."""

    def list_files(directory: str, prefix: str) -> dict[str, str]:
        if os.path.islink(path := f"{project}/{directory}"):
            return {f"{prefix}/{directory}": path}
        return {name: entry.path for name, entry in plain_files(path, f"{prefix}/", links=True)}

    files: dict[str, str] = {}
    for name, path in list_files(f"{CHATS}/{session_id}", CHATS).items():
        agent, extension = os.path.splitext(os.path.basename(path))
        if extension in (".json", ".jsonl") or os.path.islink(path):
            files |= {name: path} | list_files(_get_output_directory(agent), f"{_SUBAGENT_OUTPUTS}/{agent}")
    files |= list_files(_get_output_directory(session_id + _IMPORTED_SUFFIX), _OUTPUTS) | list_files(
        _get_output_directory(session_id), _OUTPUTS
    )
    return files | list_files(session_id, _SESSION_FILES)


def list_side_file_owners(project: str) -> set[str]:
    """Return a superset of the ids of the sessions that have side files. This avoids a search for each session."""
    try:
        outputs = (
            name.removeprefix("session-").removesuffix(_IMPORTED_SUFFIX) for name in names_in(f"{project}/{_OUTPUTS}")
        )
        return {*names_in(project), *names_in(f"{project}/{CHATS}"), *outputs}
    except OSError:  # reading a session reports the error
        return set()


def relocate_paths(body: bytes, store: str, source_id: str, project: Path, session_id: str) -> bytes:
    """Rewrite each path in `body` to one of the session's files in `store`, so that it refers to `project`."""
    if not storepaths.occurs(store, body):
        return body
    own_outputs = _get_output_directory(source_id), _get_output_directory(source_id + _IMPORTED_SUFFIX)

    def resolve_path(components: list[str]) -> Path | None:
        names, relative_path = components[2:] if components[0] == "tmp" else [], None
        if _is_shared(names) or (len(names) > 2 and "/".join(names[:2]) in own_outputs):
            relative_path = locate_side_file(project, session_id, "/".join([_OUTPUTS, *(names[2:] or names[1:])]))
        elif _OUTPUTS in names[:1] or source_id in names[:2]:
            relative_path = "/".join(session_id if name == source_id else name for name in names)
        return project / relative_path if relative_path else None

    return storepaths.rewritten(body, store, resolve_path)


def find_shared_outputs(body: bytes, store: str) -> set[str]:
    """Return the names of the outputs that a compression truncated and saved in the directory that sessions share."""
    references: list[list[str]] = []
    storepaths.rewritten(body, store, references.append)
    return {"/".join(names[2:]) for names in references if _is_shared(names[2:])}


def _is_shared(names: list[str]) -> bool:
    return len(names) == 2 and names[0] == _OUTPUTS and not names[1].startswith("session-")
