"""Locate and summarize Claude Code's transcripts, side files and memory files."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.claude_code.format import TITLE_FIELDS, get_texts
from git_agentsync.adapters.common.folders import names_in, plain_files
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.listing import get_files_token
from git_agentsync.adapters.jsonl.store import Store, Summary
from git_agentsync.core.session import PROJECT_SESSION, LocalSession, Place
from git_agentsync.errors import Damaged
from git_agentsync.util import clock, rawjson, watch
lazy from git_agentsync.adapters.common import processes

_TASKS = "tasks"
_MEMORY_TITLE = "Project memory"
_TAIL_SIZE = 1 << 16
_PROMPT_SEARCH_LIMIT = 1 << 20
_SUMMARY_LINE_TYPES = re.compile(rb'"type"\s*:\s*"(?:relocated|custom-title|ai-title|summary)"')
# A value followed by one closing brace and no opening brace is a top-level field, not a tool argument.
_TOP_LEVEL_VALUE = re.compile(rb': ?("(?:[^"\\]|\\.)*")[^{}]*}\r?$', re.MULTILINE)
# Claude Code and IDEs prepend elements such as <ide_opened_file> or <command-name> to the user's input.
_PREAMBLE = re.compile(
    r"(?s)(?:\s*<([a-z]+[_-][\w-]+)[^>]*>.*?</\1>|Caveat: The messages below.*|\[Request interrupted.*)*"
)
_COMMAND = re.compile(r"(?s)<(?:command-name|command-args|bash-input)>(.*?)</")
_MAX_SLUG_LENGTH = 200


class ClaudeStore(Store):
    """A session is `projects/<slug>/<id>.jsonl`, the sibling directory `<id>`, `tasks/<id>` and a file in `plans`."""

    side_files = r"(?s)tool-results/.+|subagents/(.+/)?agent-[^/]+\.meta\.json|plans/[\w-]+\.md"
    essential_files = r"(?s)(plans|subagents)/.+"
    subagent_logs = r"subagents/(.+/)?agent-[^/]+\.jsonl"

    def __init__(self, env: AgentEnv) -> None:
        config_directory = env.variables.get("CLAUDE_CONFIG_DIR")
        super().__init__(env.store or Path(config_directory or env.home / ".claude"))
        self._projects = self.root / "projects"
        self._project_name_override = env.variables.get("CLAUDE_CODE_PROJECT_DIR_NAME") if config_directory else None

    def get_project_directory(self, directory: str) -> Path:
        names = [self._project_name_override] if self._project_name_override else _list_slug_variants(directory)
        return self._projects / next((name for name in names if (self._projects / name).is_dir()), names[0])

    def list_directories(self) -> Iterable[str]:
        return (f"{self._projects}{os.sep}{name}" for name in names_in(self._projects))

    def list_watched_paths(self) -> list[str]:
        return [str(self._projects), watch.make_tree_path(self.root, _TASKS), watch.make_tree_path(self.root, "plans")]

    def get_session_id(self, directory: str, name: str) -> str | None:
        # A name such as `<id>.backup.jsonl` is a copy, not a session.
        stem, _, extension = name.partition(".")
        return stem if extension == "jsonl" else None

    def summarize(self, path: str) -> Summary:
        return _summarize_transcript(path, is_subagent=os.path.basename(path).startswith("agent-"))

    def get_log_path(self, place: Place) -> Path:
        return self.get_project_directory(place.directory) / f"{place.id}.jsonl"

    def infer_working_directory(self, directory: str, roots: Sequence[str]) -> str:
        return next(filter(None, (_find_directory_by_slug(os.path.basename(directory), root) for root in roots)), "")

    def list_files(self, log: str, summary: Summary, owned: Sequence[str]) -> dict[str, str]:
        session_directory = log.removesuffix(".jsonl")
        task_directory = f"{self.root}/{_TASKS}/{os.path.basename(session_directory)}"
        paths = {f"subagents/{os.path.basename(path)}": path for path in owned}
        for directory, prefix in ((session_directory, ""), (task_directory, f"{_TASKS}/")):
            entries = plain_files(directory, prefix, links=True)
            paths |= {name: entry.path for name, entry in entries if not entry.name.startswith(".")}  # skip lock files
        if summary.extra and os.path.lexists(plan := f"{self.root}/plans/{summary.extra}.md"):
            paths[f"plans/{summary.extra}.md"] = plan
        return paths

    def get_file_location(self, log: Path, name: str, place: Place) -> tuple[Path, str]:
        if name.startswith("plans/"):
            return self.root / "plans", name.removeprefix("plans/")
        return super().get_file_location(log, name, place)

    def read_labels(self, session_id: str, files: Mapping[str, str]) -> dict[str, Any]:
        """Return the task list as one value, so that a deleted task stays deleted."""
        if not (self.root / _TASKS / session_id).is_dir():
            return {}
        tasks = {name.partition("/")[2]: Path(path) for name, path in files.items() if name.startswith(f"{_TASKS}/")}
        tasks = {name: path for name, path in tasks.items() if not path.is_symlink()}
        return {_TASKS: {name: path.read_bytes().decode(errors="replace") for name, path in tasks.items()}}

    def render_label_files(self, place: Place, labels: Mapping[str, Any]) -> Mapping[str, bytes | None]:
        if _TASKS not in labels:
            return {}
        prefix = f"{_TASKS}/{place.id}/"
        old_names = [name for name, entry in plain_files(self.root / prefix, prefix) if not entry.name.startswith(".")]
        return dict.fromkeys(old_names) | {prefix + name: text.encode() for name, text in labels[_TASKS].items()}

    def find_pid(self, session_id: str, directory: str) -> int | None:
        return next((entry["pid"] for entry in self._list_process_entries(session_id)), None)

    def is_running(self, session_id: str, directory: str) -> bool:
        """Return whether a process is working on the session. One that waits for user input may wait indefinitely."""
        return any(entry.get("status") not in ("idle", "waiting") for entry in self._list_process_entries(session_id))

    def get_retention(self) -> int:
        with suppress(OSError, ValueError, LookupError, TypeError, OverflowError):
            settings = rawjson.loads((self.root / "settings.json").read_bytes())
            return int(float(settings["cleanupPeriodDays"]) * clock.DAY_MS)
        return 30 * clock.DAY_MS

    def _list_process_entries(self, session_id: str) -> list[dict[str, Any]]:
        """Return the entries in `sessions/` for `session_id`, except the stale ones that killed processes leave."""
        entries = []
        for name in names_in(self.root / "sessions"):
            path = self.root / "sessions" / name
            with suppress(OSError):
                entry = rawjson.parse_object(path.read_bytes()) if name.endswith(".json") else None
                if entry and entry.get("sessionId") == session_id and isinstance(entry.get("pid"), int):
                    started_at, tick = entry.get("startedAt"), str(entry.get("procStart"))
                    start_time = started_at / 1000 if isinstance(started_at, int) else path.stat().st_mtime
                    if processes.is_running(entry["pid"], start_time, int(tick) if tick.isdecimal() else None):
                        entries.append(entry)
        return entries


def list_memory_files(directory: Path, include_copies: bool = False) -> dict[str, Path]:
    entries = plain_files(directory, links=True, copies=include_copies)
    return {name: Path(entry.path) for name, entry in entries if not entry.name.startswith(".")}


def get_memory_session(directory: Path, root: str) -> LocalSession | None:
    """Return `directory` as a session. An unreadable one is listed too, so that reading it reports the error."""
    try:
        paths = list_memory_files(directory, include_copies=True).values()
        statuses = [path.lstat() for path in paths]
    except OSError:
        return LocalSession(
            PROJECT_SESSION,
            root,
            _MEMORY_TITLE,
            clock.get_time_ms(),
            0,
            "unreadable",
            str(directory),
            conversation=False,
        )
    if not directory.is_dir():
        return None
    updated = max((max(status.st_mtime_ns // 1_000_000, 1) for status in statuses), default=0)
    # The prefix differs from release 2.0's, so that the files which that release wrote are compared once.
    size, change_token = sum(status.st_size for status in statuses), f"3:{get_files_token(map(str, paths))}"
    return LocalSession(
        PROJECT_SESSION, root, _MEMORY_TITLE, updated, size, change_token, str(directory), conversation=False
    )


def _summarize_transcript(path: str, is_subagent: bool) -> Summary:
    """Summarize a transcript from its head and tail.

    `is_subagent` is true for a sub-agent's transcript, which Claude Code 2.0 stored next to that of its session.
    """
    summary = Summary(conversation=False)
    commands: list[str] = []
    last_lines: dict[str, Any] = {}  # by line type
    with open(path, "rb") as file:
        for start, _, raw in lines.read_lines(file):
            if (line := rawjson.parse_object(raw)) is None:
                continue
            if is_subagent and (owner := rawjson.as_str(line.get("sessionId"))):
                return Summary(conversation=False, owner=owner)
            last_lines[str(line.get("type"))] = line
            if "uuid" in line and not line.get("isSidechain") and not is_subagent:
                commands.append(_update_summary(summary, line))
            if summary.directory and (summary.title or start > _PROMPT_SEARCH_LIMIT):
                break
        file.seek(max(0, file.seek(0, 2) - _TAIL_SIZE))
        tail = file.read()
    if not last_lines and tail.strip() and (b"\n" in tail or not tail.startswith(b"{")):
        raise Damaged(f"no line of {path} is a JSON object", "restore the file from a backup, or remove it")
    tail_lines = map(lines.strip_line, filter(_SUMMARY_LINE_TYPES.search, tail.split(b"\n")))
    for line in filter(None, map(rawjson.parse_object, tail_lines)):
        last_lines[str(line.get("type"))] = line
    titles = (rawjson.as_str(last_lines.get(kind, {}).get(name)).strip() for kind, name in TITLE_FIELDS.items())
    summary.title = next(filter(None, (*titles, summary.title, *commands)), "")
    summary.directory = rawjson.as_str(last_lines.get("relocated", {}).get("relocatedCwd")) or summary.directory
    summary.extra = plan if re.fullmatch(r"(?a)[\w-]+", plan := _find_last_value(tail, b'"slug"')) else ""
    summary.branch = _find_last_value(tail, b'"gitBranch"') or summary.branch
    summary.branch = "" if summary.branch == "HEAD" else summary.branch
    return summary


def _find_last_value(tail: bytes, name: bytes) -> str:
    offset = len(tail)
    while (offset := tail.rfind(name, 0, offset)) >= 0:
        if match := _TOP_LEVEL_VALUE.match(tail, offset + len(name)):
            return rawjson.as_str((rawjson.parse_object(b'{"":%s}' % match[1]) or {}).get(""))
    return ""


def _update_summary(summary: Summary, line: dict[str, Any]) -> str:
    """Set the unset fields of `summary` from `line`. Return the line's slash or shell command, if any."""
    summary.conversation = True
    summary.directory = summary.directory or rawjson.as_str(line.get("cwd"))
    summary.created = summary.created or clock.parse_timestamp(line.get("timestamp"))
    summary.branch = summary.branch or rawjson.as_str(line.get("gitBranch"))
    fork_source = rawjson.as_dict(line.get("forkedFrom"))
    summary.forked_from = summary.forked_from or rawjson.as_str(fork_source.get("sessionId"))
    if line.get("type") != "user" or line.get("isMeta") or line.get("isCompactSummary"):
        return ""
    texts = get_texts(rawjson.as_dict(line.get("message")).get("content"))
    prompts = (_PREAMBLE.sub("", text, count=1).strip() for text in texts)
    summary.title = summary.title or next(filter(None, prompts), "")
    return " ".join(_COMMAND.findall("".join(texts))).strip()


def get_slug(directory: str) -> str:
    """Return the name of the directory below `projects/` for the working directory `directory`.

    Claude Code counts UTF-16 code units, so a character outside the BMP becomes two dashes.
    """
    name = re.sub(r"[^A-Za-z0-9]", lambda match: "--" if match[0] > "\uffff" else "-", directory)
    if len(name) <= _MAX_SLUG_LENGTH:
        return name
    value = 0
    for unit in memoryview(directory.encode("utf-16", "surrogatepass")).cast("H")[1:]:
        value = (value * 31 + unit + 2**31) % 2**32 - 2**31
    value, digits = abs(value), ""
    while value or not digits:
        value, digit = divmod(value, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_MAX_SLUG_LENGTH]}-{digits}"


def _list_slug_variants(directory: str) -> list[str]:
    """Return the possible slugs of `directory`. macOS returns both Unicode forms, Windows both drive letter cases."""
    forms = [directory, unicodedata.normalize("NFC", directory), unicodedata.normalize("NFD", directory)]
    if directory[1:2] == ":":
        forms.append(directory[0].swapcase() + directory[1:])
    return [get_slug(form) for form in dict.fromkeys(forms)]


def _find_directory_by_slug(name: str, root: str) -> str:
    """Return `root` or the existing directory below it whose slug is `name`, or "" if there is none."""
    if name in _list_slug_variants(root):
        return root
    if name.startswith(tuple(variant[:_MAX_SLUG_LENGTH] for variant in _list_slug_variants(root))):
        with suppress(OSError), os.scandir(root) as entries:
            subdirectories = sorted(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
            return next(filter(None, (_find_directory_by_slug(name, path) for path in subdirectories)), "")
    return ""
