"""Find Gemini's projects and sessions, and detect which sessions are open."""

import itertools
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any
lazy import hashlib

from git_agentsync.adapters.common import jsonc
from git_agentsync.adapters.common.folders import is_conflict_copy, names_in
from git_agentsync.adapters.gemini_cli import format
from git_agentsync.adapters.gemini_cli.format import ANNOTATION_KEY, CHATS, list_side_file_owners, list_side_files
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.lines import Offset
from git_agentsync.adapters.jsonl.listing import UNTITLED, ListingCache, get_files_token, make_title
from git_agentsync.core.session import LocalSession
from git_agentsync.errors import RETRY_HINT, AgentsyncError, Deferred, UnknownLayout
from git_agentsync.util import clock, fs, paths, rawjson, watch
from git_agentsync.util.paths import Roots, is_same_directory
from git_agentsync.util.watch import get_change_token
lazy from git_agentsync.adapters.common.processes import running_script

_MARKER = ".project_root"

# A log's name ends in the first eight characters of its id. Whatever follows those was added by a file-sync tool.
_TIMESTAMP_PATTERN = r"[\dT-]{16}(?:-\d{1,3})??-"
_NAME = re.compile(
    rf"session-(?:{_TIMESTAMP_PATTERN}([0-9a-f]{{8}})(.*)|(?:{_TIMESTAMP_PATTERN}|.*?)([\w-]{{1,8}}))\.jsonl?"
)

_PROGRAM_PATTERN = r"(.*[\\/])?gemini(\.\w+)?|.*[\\/]gemini-cli[\\/].*\.js"
_CLOCK_TOLERANCE = 2  # seconds; a process's start time is approximate
_STARTUP_DURATION = 60  # seconds


class ProjectRegistry:
    """Maps working directories to their project directories under `tmp/`, whose names differ between machines.

    The registry file and the markers are read once.
    """

    def __init__(self, root: Path) -> None:
        self._root = root

    @cached_property
    def directories(self) -> dict[str, str]:
        """The working directory of each project directory, as Gemini spelled it. Registered projects come first."""
        directories = {}
        for slug in sorted(names_in(self._root / "tmp"), key=lambda slug: (slug not in self._registry, slug)):
            project, marker_value = os.path.join(self._root, "tmp", slug), ""
            with suppress(OSError), open(project + os.sep + _MARKER, "rb", buffering=0) as file:
                marker_value = os.fsdecode(file.read()).strip()
            if directory := marker_value or self._registry.get(slug):
                directories[project] = directory
        return directories

    def list_watched_paths(self) -> list[str]:
        """Return the paths that `directories` depends on."""
        tmp_directory = self._root / "tmp"
        markers = (os.path.join(tmp_directory, slug, _MARKER) for slug in names_in(tmp_directory))
        return [str(self._root / "projects.json"), str(tmp_directory), *markers]

    def get_registered_spelling(self, directory: str) -> str:
        """Return the spelling that Gemini has registered for `directory`, or else the one that it would register.

        Gemini uses its working directory, which only on Windows can contain a link or a `subst` drive.
        """
        real_path, roots = os.path.realpath(directory), Roots([directory])
        known = (spelling for spelling in self.directories.values() if roots.locate(spelling) == (directory, ()))
        current = [spelling for spelling in known if os.name == "nt" or os.path.realpath(spelling) == spelling]
        return real_path if not current or os.path.normcase(real_path) in current else current[0]

    def ensure_directory(self, directory: str) -> Path:
        """Return the project directory for `directory`, creating it if necessary.

        Gemini adopts a new one by its marker, so the registry file is not changed.
        """
        pure_path = paths.parse_path(directory)
        registered_path = directory.lower() if type(pure_path) is PureWindowsPath else directory
        if existing := next(
            (project for project, owner in self.directories.items() if owner in (registered_path, directory)), None
        ):
            return Path(existing)
        if names_in(self._root / "tmp" / hash_project_path(directory) / "chats"):
            # Gemini moves an older release's sessions only into a directory that is still empty.
            raise Deferred(
                f"the sessions of {directory} are still where an older Gemini CLI kept them",
                f"start a current Gemini CLI once in that directory; {RETRY_HINT}",
            )
        stem = re.sub("[^a-z0-9]+", "-", pure_path.name.lower()).strip("-") or "project"
        used_slugs = {*self._registry, *names_in(self._root / "tmp"), *names_in(self._root / "history"), "bin"}
        slugs = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(1)))
        project = self._root / "tmp" / next(slug for slug in slugs if slug not in used_slugs)
        fs.write_file(project / _MARKER, os.fsencode(registered_path), durable=True)
        self.directories[str(project)] = registered_path
        return project

    @cached_property
    def _registry(self) -> dict[str, str]:
        projects = rawjson.as_dict(jsonc.read(self._root / "projects.json").get("projects"))
        return {str(slug): directory for directory, slug in projects.items()}


def hash_project_path(directory: str) -> str:
    return hashlib.sha256(os.fsencode(directory)).hexdigest()


def is_usable_id(name: str) -> bool:
    """Return whether `name` is a plain name, and not one of Gemini's reserved directory names."""
    return bool(re.fullmatch(r"(?ai)(?!(chats|logs|memory|plans|tool-outputs|checkpoints)$)[\w-]+", name))


class LogSummary(Offset, array_like=True, gc=False):
    id: str = ""
    title: str = ""
    prompt: str | None = None  # the first; None while there is no conversation
    created: int = 0
    updated: int = 0


class Store:
    """Lists sessions, reading only what was appended to a log since the last listing."""

    def __init__(self, root: Path, cache: dict[str, Any]) -> None:
        self.root, self.projects = root, ProjectRegistry(root)
        self.summaries = ListingCache(cache.setdefault("logs", {}), LogSummary, _summarize_log)
        self.preferred_copies: dict[str, str] = {}  # for a log, the conflict copy that Gemini would resume instead
        self.watched_paths: list[str] = []  # what the last listing depended on
        self._paths: dict[str, set[str]] | None = None  # of all projects' logs, by short id

    def list_sessions(self, roots: Sequence[str] | None) -> list[LocalSession]:
        self.projects, self._paths, root_set, sessions = ProjectRegistry(self.root), None, Roots(roots), []
        self.watched_paths = self.projects.list_watched_paths()
        self.summaries.retain_directories(
            [os.path.join(project_path, CHATS) for project_path in self.projects.directories]
        )
        for project, directory in self.projects.directories.items():
            if root_set.contains(directory):
                self.watched_paths.append(watch.make_tree_path(project))
                logs, owner_ids = self._list_logs(project), list_side_file_owners(project)
                self.summaries.retain_files(os.path.join(project, CHATS), [*map(os.path.basename, logs)])
                for session_id, (path, summary, stat) in self._select_newest_logs(logs).items():
                    if summary.prompt is not None:
                        sessions.append(
                            self._describe_session(session_id, path, summary, stat, session_id in owner_ids)
                        )
        listed_ids = {session.id for session in sessions}
        return [*sessions, *(each for each in self._list_unmigrated_sessions(roots) if each.id not in listed_ids)]

    def _list_unmigrated_sessions(self, roots: Sequence[str] | None) -> Iterator[LocalSession]:
        """Yield the sessions that exist only in an older release's directory, which is named by a hash of the path."""
        tmp_directory = self.root / "tmp"
        if not (hashes := {name for name in names_in(tmp_directory) if re.fullmatch("[0-9a-f]{64}", name)}):
            return
        projects = {directory: project for project, directory in reversed(self.projects.directories.items())}
        for directory in dict.fromkeys([*(roots or ()), *filter(Roots(roots).contains, projects)]):
            if (name := hash_project_path(directory)) not in hashes:
                continue
            self.watched_paths.append(watch.make_tree_path(tmp_directory, name, CHATS))
            project = projects.get(os.path.normcase(directory))
            logs = [path for path in self._list_logs(str(tmp_directory / name)) if not _was_migrated(path, project)]
            for session_id, (path, summary, stat) in self._select_newest_logs(logs).items():
                if stat and summary.prompt is not None:
                    title, change_token = summary.prompt or UNTITLED, get_change_token(stat)
                    yield LocalSession(session_id, directory, title, summary.updated, stat.st_size, change_token, path)

    def require_migrated(self, session: LocalSession) -> None:
        if str(Path(session.location).parents[1]) not in self.projects.directories:
            raise UnknownLayout(
                f"{session.location}, from an older Gemini CLI,",
                "start a current Gemini CLI once in the project; if that does not migrate it, move the file to the "
                "project's new `chats` directory, or ignore the session",
            )

    def find_session(self, session_id: str, project: Path | None = None) -> LocalSession | None:
        """Find a session in the directory `project`, or in any. The store is scanned once for a batch of look-ups."""
        candidates = {
            path for path in self.get_log_paths(session_id) if not project or Path(path).parents[1] == project
        }
        logs = self._select_newest_logs(
            candidates | {path + "l" for path in candidates if format.is_legacy(path)}
        )  # as a resume converts it
        unparsed_logs = (log for log in logs.values() if not log[1].offset)
        selected = logs.get(session_id) or next(unparsed_logs, None)
        return self._describe_session(session_id, *selected, True) if selected else None

    def get_log_paths(self, session_id: str) -> set[str]:
        """Return the mutable set of the logs that may belong to `session_id`. A write adds the log that it creates."""
        if self._paths is None:
            self._paths = {}
            for path in (path for project in self.projects.directories for path in self._list_logs(project)):
                summary = self.summaries.get_cached(path)  # a renamed log has the id only in its header
                self._paths.setdefault((summary and summary.id[:8]) or _get_short_id(path), set()).add(path)
        return self._paths.setdefault(session_id[:8], set())

    def _list_logs(self, project: str) -> list[str]:
        chats = os.path.join(project, CHATS)
        try:
            names = names_in(chats)
        except OSError:
            names = self.summaries.list_names(chats) or ["session-unlisted.jsonl"]
        return [chats + os.sep + name for name in names if _NAME.fullmatch(name)]

    def _select_newest_logs(self, paths: Iterable[str]) -> dict[str, tuple[str, LogSummary, os.stat_result | None]]:
        """Return the log of each id. Of two, such as a legacy `.json` and its converted log, Gemini uses the later.

        An unreadable log is included, so that reading it reports the error. Its short id replaces an unknown id.
        """
        logs, newest = [], {}
        for path in paths:
            stat = None
            try:
                summary = self.summaries.get(path, stat := os.stat(path))
            except FileNotFoundError, IsADirectoryError:
                continue
            except OSError, AgentsyncError:
                summary = self.summaries.get_cached(path) or LogSummary()
                summary.id, summary.prompt = summary.id or _get_short_id(path), summary.prompt or ""
            # A resume begins by making an empty log with the same id.
            is_primary = _get_short_id(path) == summary.id[:8] and not os.path.islink(path)
            rank = summary.prompt is not None, summary.updated, not _is_conflict_log(path), is_primary, path
            logs.append((rank, path, summary, stat))
        for (_, _, is_original, *_), path, summary, stat in sorted(logs, key=lambda log: log[0]):
            self.preferred_copies.pop(path, None)
            if is_original and summary.id:
                newest[summary.id] = path, summary, stat
            elif summary.id in newest:
                self.preferred_copies[newest[summary.id][0]] = path
        return newest

    def _describe_session(
        self, session_id: str, path: str, summary: LogSummary, stat: os.stat_result | None, has_files: bool
    ) -> LocalSession:
        project = os.path.dirname(os.path.dirname(path))
        directory, related_paths = self.projects.directories[project], [self.preferred_copies.get(path, "")]
        with suppress(OSError):  # reading the session reports the error
            related_paths += list_side_files(project, session_id).values() if has_files else ()
        return LocalSession(
            id=session_id,
            # On Windows Gemini records a path in lower case, which would name another directory on any other system.
            directory=os.path.realpath(directory) if os.name == "nt" else directory,
            title=summary.title or summary.prompt or UNTITLED,
            updated=summary.updated or (stat.st_mtime_ns // 1_000_000 if stat else clock.get_time_ms()),
            size=stat.st_size if stat else 0,
            change_token=f"{stat and get_change_token(stat)}:{get_files_token(filter(None, related_paths))}",
            location=path,
            created=summary.created,
        )


def _was_migrated(log_path: str, project: str | None) -> bool:
    """Return whether Gemini has copied an older release's log to the project directory `project`.

    It copies them once, right after it writes the marker. The originals remain, even if the copies are deleted.
    """
    if not project or set(names_in(project)) <= {_MARKER}:
        return False
    copy_path = os.path.join(project, CHATS, os.path.basename(log_path))
    with suppress(OSError):
        return os.path.exists(copy_path) or os.path.getmtime(log_path) <= os.path.getmtime(Path(project, _MARKER))
    return True


def _get_short_id(path: str) -> str:
    match = _NAME.fullmatch(os.path.basename(path))
    return (match[1] or match[3]) if match else ""


def _is_conflict_log(path: str) -> bool:
    match = _NAME.fullmatch(os.path.basename(path))
    return bool(match and match[2]) or is_conflict_copy(os.path.basename(path), ())


def _summarize_log(path: str, summary: LogSummary | None) -> LogSummary:
    with format.open_log(path) as file:
        if not summary or format.is_legacy(path) or not summary.matches(file):
            summary = LogSummary()
        for _, end, line in lines.read_lines(file, file.seek(summary.offset)):
            if not (summary.id and summary.prompt and b'"$set"' not in line[:16]) and (
                value := rawjson.parse_object(line)
            ):
                _update_summary(summary, value)
                summary.offset = end
        summary.checksum = lines.compute_checksum(file, summary.offset)
    if not summary.id and os.path.getsize(path):
        raise AgentsyncError(f"{path} is damaged: it names no usable session id", "restore it, or delete it")
    return summary


def _update_summary(summary: LogSummary, line: format.Json) -> None:
    fields = {"messages": [line]} if format.is_message(line) else rawjson.as_dict(line.get("$set", line))
    if is_usable_id(session_id := rawjson.as_str(fields.get("sessionId"))):
        summary.id = session_id
    if "summary" in fields:
        summary.title = make_title(rawjson.as_str(fields["summary"]))
    summary.created = summary.created or clock.parse_timestamp(fields.get("startTime"))
    if "lastUpdated" in fields:
        # An import that advances `lastUpdated` records the true time in its annotation.
        summary.updated = clock.parse_timestamp(
            (fields | rawjson.as_dict(line.get(format.ANNOTATION_KEY)))["lastUpdated"]
        )
    for message in filter(format.is_message, rawjson.as_list(fields.get("messages"))):
        if not summary.prompt and message.get("type") == "gemini":
            summary.prompt = ""
        elif (
            not summary.prompt
            and message.get("type") == "user"
            and not format.is_ignored(format.extract_prompt(message))
        ):
            summary.prompt = make_title(format.extract_prompt(message))


class ProcessSnapshot:
    """Infers whether Gemini has a session open, from one process listing for a batch of reads and writes.

    Gemini takes no lock and keeps no file open. A running Gemini does not see appended turns, and its next compression
    would hide them without summarising them.
    """

    def is_open(self, session: LocalSession) -> bool:
        candidates = [
            (started, argv) for _, cwd, started, argv in self._processes if is_same_directory(cwd, session.directory)
        ]
        return any(
            _may_be_resuming(session, started, argv) or _may_have_written(session, started)
            for started, argv in candidates
        )

    def require_closed(self, session: LocalSession) -> None:
        if os.path.exists(session.location) and self.is_open(session):
            raise Deferred("it is open in Gemini CLI", f"quit Gemini CLI; {RETRY_HINT}")

    @cached_property
    def _processes(self) -> list[tuple[int, str, float, list[str]]]:
        return list(running_script(_PROGRAM_PATTERN))


def _may_be_resuming(session: LocalSession, started: float, argv: list[str]) -> bool:
    """Return whether the process with this start time and `argv` may be resuming `session`.

    A resume reads the log seconds before its first write, and then removes the lines that were appended in between.
    """
    has_resume_flag = any(argument.partition("=")[0] in ("--resume", "-r") for argument in argv)
    return has_resume_flag and (
        time.time() < started + _STARTUP_DURATION or any(argument.endswith(session.id) for argument in argv)
    )


def _may_have_written(session: LocalSession, started: float) -> bool:
    """Return whether a process may have written the log's last line, as merely opening the session would have."""
    with open(session.location, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 256))
        last_line = rawjson.parse_object(file.read().rstrip().rpartition(b"\n")[2]) or {}
        return ANNOTATION_KEY not in last_line and started <= os.fstat(file.fileno()).st_mtime + _CLOCK_TOLERANCE
