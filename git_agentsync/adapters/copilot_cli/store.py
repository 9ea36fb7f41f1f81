"""Copilot CLI stores a session in `session-state/<id>/`, and its `cwd` and title in `workspace.yaml` there."""

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from git_agentsync.adapters.common.folders import is_conflict_copy, names_in, plain_files
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.store import Store, Summary
from git_agentsync.core.session import Place
from git_agentsync.util import clock, rawjson
lazy from git_agentsync.adapters.common import processes

TITLE, AUTO_TITLE = "title", "auto-title"  # label names: the user's title, and the one that Copilot generated
_PROGRAM = r"(.*[\\/])?copilot(\.exe)?|.*[\\/]@github[\\/]copilot[\\/].*\.js"
_YAML_ENTRY = re.compile(r"^(\w+):(.*(?:\n(?:[ \t].*)?$)*)", re.MULTILINE)


class CopilotStore(Store):
    side_files = r"plan\.md|files/.+"
    essential_files = r"plan\.md"
    metadata_file = "workspace.yaml"
    search_pattern = rb'\A{"type": ?"session\.info".*"Forked from .*\(([\da-f-]{36})\) as '

    def list_directories(self) -> list[str]:
        names = set(names_in(state_directory := self.root / "session-state"))
        return [os.path.join(state_directory, name) for name in sorted(names) if not is_conflict_copy(name, names)]

    def list_watched_paths(self) -> list[str]:
        return [str(self.root / "session-state")]

    def get_session_id(self, directory: str, name: str) -> str | None:
        return os.path.basename(directory) if name == "events.jsonl" else None

    def get_log_path(self, place: Place) -> Path:
        return self.root / "session-state" / place.id / "events.jsonl"

    def summarize(self, path: str) -> Summary:
        summary = Summary(conversation=False)
        for event in lines.read_head_and_tail(path):
            summary.conversation = True  # the log is created at the first prompt
            match event:
                case {"type": "session.start", "data": dict(data)}:
                    summary.created = clock.parse_timestamp(data.get("startTime"))
                    _apply_context(summary, rawjson.as_dict(data.get("context")))
                case {"type": "user.message", "data": {"content": str(text)}}:
                    summary.title = summary.title or text
        entries = read_workspace(os.path.join(os.path.dirname(path), self.metadata_file))
        directory, title, summary.branch = (decode_scalar(entries.get(name, "")) for name in ("cwd", "name", "branch"))
        summary.directory, summary.title = directory or summary.directory, title.strip() or summary.title
        return summary

    def apply_matches(self, summary: Summary) -> None:
        summary.forked_from = summary.matches[-1] if summary.matches else ""

    def infer_working_directory(self, directory: str, roots: Sequence[str]) -> str:
        with suppress(OSError):
            return decode_scalar(read_workspace(os.path.join(directory, self.metadata_file)).get("cwd", ""))
        return ""

    def list_files(self, log: str, summary: Summary, owned: Sequence[str]) -> dict[str, str]:
        directory = os.path.dirname(log)
        paths = {name: os.path.join(directory, name) for name in (self.metadata_file, "plan.md")}
        paths = {name: path for name, path in paths.items() if os.path.lexists(path)}
        if os.path.islink(files := os.path.join(directory, "files")):
            return paths | {"files": files}
        return paths | {name: entry.path for name, entry in plain_files(files, "files/", links=True)}

    def get_file_location(self, log: Path, name: str, place: Place) -> tuple[Path, str]:
        return log.parent, name

    def read_labels(self, session_id: str, files: Mapping[str, str]) -> dict[str, Any]:
        entries = read_workspace(files.get(self.metadata_file, ""))
        name = TITLE if entries.get("user_named") == "true" else AUTO_TITLE
        return {name: decode_scalar(entries.get("name", "")) or None}

    def render_label_files(self, place: Place, labels: Mapping[str, Any]) -> dict[str, bytes | None]:
        """Return `workspace.yaml` if its `cwd`, `git_root` or `name` must change. The file itself is never synced."""
        name = f"session-state/{place.id}/{self.metadata_file}"
        old_entries = read_workspace(str(self.root / name))
        updates, entries = {"cwd": place.directory}, {"id": place.id} | old_entries
        if TITLE in labels:
            updates["name"], entries["user_named"] = rawjson.as_str(labels[TITLE]), "true"
        elif AUTO_TITLE in labels and old_entries.get("user_named") != "true":
            updates["name"] = rawjson.as_str(labels[AUTO_TITLE])
        for key, value in updates.items():
            if decode_scalar(old_entries.get(key, "")) != value:
                entries[key] = encode_scalar(value)
        if entries["cwd"] != old_entries.get("cwd"):
            entries.pop("git_root", None)
        if os.path.lexists(os.path.join(place.root, ".git")):
            entries.setdefault("git_root", encode_scalar(place.root))
        return {} if entries == old_entries else {name: encode_workspace(entries)}

    def find_pid(self, session_id: str, directory: str) -> int | None:
        """Return the pid from the session's lock file, or else from Copilot's list of open sessions.

        The lock is created at the first prompt. Both remain after a kill, so they count only while a process that
        started before them is running.
        """
        session_directory = self.root / "session-state" / session_id
        for name in names_in(session_directory):
            with suppress(FileNotFoundError):
                lock = re.fullmatch(r"inuse\.(\d+)\.lock", name)
                if lock and processes.is_running(int(lock[1]), (session_directory / name).stat().st_mtime):
                    return int(lock[1])
        with suppress(OSError):
            open_sessions = rawjson.parse_object((self.root / "open-sessions-state.json").read_bytes()) or {}
            if (
                refresh_time := clock.parse_timestamp(rawjson.as_dict(open_sessions.get(session_id)).get("refreshedAt"))
                / 1000
            ):
                copilot_processes = processes.running_script(_PROGRAM)
                return next((pid for pid, *_ in copilot_processes if processes.is_running(pid, refresh_time)), None)
        return None


def _apply_context(summary: Summary, context: dict[str, Any]) -> None:
    summary.directory, summary.commit = rawjson.as_str(context.get("cwd")), rawjson.as_str(context.get("headCommit"))
    match context:
        case {"hostType": "github", "repositoryHost": str(host), "repository": str(name)}:
            summary.remote = f"https://{host}/{name}"


def read_workspace(path: str) -> dict[str, str]:
    """Return the undecoded scalars of `workspace.yaml`, a flat mapping, or {} if `path` does not exist."""
    with suppress(FileNotFoundError), open(path, encoding="utf-8-sig", errors="replace") as file:
        return {name: value.strip() for name, value in _YAML_ENTRY.findall(file.read())}
    return {}


def decode_scalar(scalar: str) -> str:
    """Return the string value of a YAML scalar."""
    if scalar.startswith(("|", ">")):
        return textwrap.dedent(scalar.partition("\n")[2])
    scalar = re.sub(r"\n\s*", " ", scalar)
    if scalar.startswith('"'):  # YAML escapes that JSON lacks are not decoded
        return rawjson.as_str((rawjson.parse_object(f'{{"":{scalar}}}') or {"": scalar[1:-1]}).get(""))
    return scalar[1:-1].replace("''", "'") if scalar.startswith("'") else scalar


def encode_scalar(value: str) -> str:
    """Encode `value` as a JSON string, also escaping characters that YAML rejects or treats as line breaks."""
    encoded = rawjson.dumps(rawjson.replace_surrogates(value)).decode()
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", encoded)


def encode_workspace(entries: Mapping[str, str]) -> bytes:
    return "".join(f"{name}: {value}\n" for name, value in entries.items()).encode()
