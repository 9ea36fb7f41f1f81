"""List a store's sessions from cached summaries, and detect logs that are links to or copies of another."""

import os
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from git_agentsync.adapters.common.folders import is_conflict_copy, names_in
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.store import Store, Summary
from git_agentsync.core.session import LocalSession
from git_agentsync.errors import AgentsyncError, UnknownLayout
from git_agentsync.util import rawjson, watch
from git_agentsync.util.paths import Roots
from git_agentsync.util.watch import get_change_token

UNTITLED = "Untitled session"


class ListingCache[S]:
    """Caches a summary of each file in `entries`, a part of `AgentEnv.cache`, so that only changed files are read.

    `summarize` receives a file's path and its previous summary, if any, from which it may continue.
    """

    def __init__(self, entries: dict[str, Any], summary_type: type[S], summarize: Callable[[str, S | None], S]) -> None:
        self._entries, self._summary_type, self._summarize = entries, summary_type, summarize

    def get(self, path: str, status: os.stat_result, extra_token: str = "") -> S:
        """Return the summary of the file at `path`, whose stat result is `status`. Propagates `summarize`'s errors.

        `extra_token` is a change token for the summary's other inputs.
        """
        directory, name = os.path.split(path)
        files, change_token = self._entries.setdefault(directory, {}), get_change_token(status) + extra_token
        summary = self.get_cached(path)
        if summary is None or files[name][0] != change_token:
            summary = self._summarize(path, summary)
            files[name] = [change_token, msgspec.to_builtins(summary)]
        return summary

    def get_cached(self, path: str) -> S | None:
        """Return the cached summary of `path`, without accessing the file."""
        directory, name = os.path.split(path)
        entry = self._entries.get(directory, {}).get(name)
        return msgspec.convert(entry[1], self._summary_type) if entry else None

    def list_names(self, directory: str) -> list[str]:
        return list(self._entries.get(directory, ()))

    def retain_files(self, directory: str, names: Collection[str]) -> None:
        """Evict the files of `directory` other than `names`. A summary quotes its log, so it must not outlive it."""
        _retain_keys(self._entries.get(directory, {}), names)

    def retain_directories(self, directories: Collection[str]) -> None:
        """Evict all files outside `directories`."""
        _retain_keys(self._entries, directories)


def _retain_keys(entries: dict[str, Any], names: Collection[str]) -> None:
    for key in entries.keys() - names:
        del entries[key]


class _DirectoryScan(Struct):
    """The result of scanning one log directory."""

    sessions: dict[str, tuple[Summary, os.stat_result | None]] = field(default_factory=dict)  # by path
    owned: dict[str, list[str]] = field(default_factory=dict)  # the paths of sub-agents' logs, by their owner
    copies: dict[str, list[str]] = field(default_factory=dict)  # by a log's path: other logs with its header id


class Listing:
    def __init__(self, store: Store, cache: dict[str, Any]) -> None:
        self._store = store
        self._summaries = ListingCache(cache.setdefault("logs", {}), Summary, self._summarize)
        # By log directory: its change token, then its sessions' working directories. This avoids a stat of other
        # projects' files.
        self._working_directories: dict[str, list[str]] = cache.setdefault("directories", {})
        self._inferred: dict[str, str] = cache.setdefault("presumed", {})
        self._scans: dict[str, _DirectoryScan] = {}
        self._newest_mtimes: dict[str, int] = {}  # by log directory
        self.watched_paths: list[str] = []  # the log directories of the last listing
        self._links: dict[str, list[str]] = {}  # of the last listing, by a log's path: the links to it

    def list_sessions(self, roots: Sequence[str] | None) -> list[LocalSession]:
        directories, project_roots = list(self._store.list_directories()), Roots(roots)
        self._summaries.retain_directories(directories)
        _retain_keys(self._working_directories, directories)
        _retain_keys(self._inferred, directories)
        logs: list[tuple[str, Summary, os.stat_result | None]] = []
        self.watched_paths, self._newest_mtimes = [], {}
        for directory in directories:
            change_token, *cwds = self._working_directories.get(directory, [""])
            is_other_project = change_token and not any(map(project_roots.contains, cwds))
            if is_other_project and change_token == _get_directory_token(directory):
                self.watched_paths.append(directory)
                continue
            self.watched_paths.append(watch.make_tree_path(directory))
            for path, (summary, status) in self._scan_directory(directory, roots or ()).sessions.items():
                # A session with an unknown directory belongs to no project, even one that contains the store.
                cwd = summary.directory or self._inferred.get(directory)
                if roots is None or (cwd and project_roots.contains(cwd)):
                    logs.append((path, summary, status))
        self._links = group_links({path: status for path, _, status in logs})
        links = {path for paths in self._links.values() for path in paths}
        return [self._build_session(*log) for log in logs if log[0] not in links]

    def list_aliases(self, session: LocalSession) -> list[LocalSession]:
        """Return a session of the last listing under each other id that the name of one of its logs gives it."""
        paths = [session.location, *self._links.get(session.location, ()), *self.list_copies(session.location)]
        name_ids = {path: name_id for path in paths if (name_id := self._get_name_id(path)) != session.id}
        return [replace(alias, id=name_id) for path, name_id in name_ids.items() if (alias := self.get_session(path))]

    def list_copies(self, path: str) -> list[str]:
        """Return the other logs in the same directory that have the header id of the log at `path`."""
        return self._get_scan(os.path.dirname(path)).copies.get(path, [])

    def get_working_directories(self, directory: str) -> list[str]:
        """Return the working directories of the sessions in the log directory `directory`, as of the last listing."""
        return self._working_directories.get(directory, [])[1:]

    def find_session(self, session_id: str) -> LocalSession | None:
        sessions = filter(None, map(self.get_session, self._paths_by_id.get(session_id, ())))
        return next((local for local in sessions if local.id == session_id and not self._is_copy(local.location)), None)

    def find_log_path(self, session_id: str) -> str | None:
        """Return the path of an existing log of `session_id`, even if it contains no conversation."""
        return next(filter(os.path.isfile, self._paths_by_id.get(session_id, ())), None)

    def get_session(self, path: str) -> LocalSession | None:
        """Return the current state of the session whose main log is `path`."""
        summary, status = self._inspect_log(path)
        if not summary.conversation or summary.owner:
            return None
        if not summary.directory:
            self._scan_directory(os.path.dirname(path), ())
        return self._build_session(path, summary, status)

    def register_log(self, path: str, session_id: str, cwd: str) -> LocalSession | None:
        """Register a log that an import wrote, and return its session."""
        self._paths_by_id.setdefault(session_id, []).append(path)
        if not self._inspect_log(path)[0].directory:
            self._inferred[os.path.dirname(path)] = cwd
        session, directory = self.get_session(path), os.path.dirname(path)
        if session and directory in self._newest_mtimes:
            self._newest_mtimes[directory] = max(self._newest_mtimes[directory], session.updated)
        return session and replace(session, id=session_id)

    def get_newest_mtime(self, directory: str) -> int:
        """Return the latest mtime of the logs in `directory`, in milliseconds. It is cached for a batch of imports."""
        if directory not in self._newest_mtimes:
            times = (os.lstat(os.path.join(directory, name)).st_mtime_ns for name in self._list_logs(directory))
            self._newest_mtimes[directory] = max(times, default=0) // 1_000_000
        return self._newest_mtimes[directory]

    def list_files(self, path: str, summary: Summary | None = None) -> dict[str, str]:
        """Return the paths of the other files of the session whose main log is `path`, by name."""
        owned = self._get_scan(os.path.dirname(path)).owned.get(self._get_name_id(path), ())
        return self._store.list_files(path, summary or self._inspect_log(path)[0], owned)

    def require_readable(self, session: LocalSession) -> None:
        """Raise if `session` cannot be summarized, or has an id that other machines would reject."""
        self._get_summary(session.location, os.stat(session.location))
        if not re.fullmatch(r"(?a)\w[\w-]{0,199}", session.id):
            raise AgentsyncError(
                f"the id {session.id!r} of {session.location} is not a plain session id",
                "give it an id of letters, digits, `_` and `-`, or ignore the session",
            )

    @cached_property
    def _paths_by_id(self) -> dict[str, list[str]]:
        paths_by_id: dict[str, list[str]] = {}
        for directory in self._store.list_directories():
            for name, session_id in self._list_logs(directory).items():
                path = os.path.join(directory, name)
                header_id = (
                    self._store.has_header_ids and (self._summaries.get_cached(path) or self._inspect_log(path)[0]).id
                )
                paths_by_id.setdefault(header_id or session_id, []).append(path)
        return paths_by_id

    def _get_name_id(self, path: str) -> str:
        return self._store.get_session_id(*os.path.split(path)) or ""

    def _get_scan(self, directory: str) -> _DirectoryScan:
        return self._scans.get(directory) or self._scan_directory(directory, ())

    def _is_copy(self, path: str) -> bool:
        return any(path in copies for copies in self._get_scan(os.path.dirname(path)).copies.values())

    def _list_logs(self, directory: str) -> dict[str, str]:
        """Return the session ids in `directory`, by file name. If it is unreadable, use the cached names."""
        try:
            names = set(names_in(directory))
        except OSError:
            names = set(self._summaries.list_names(directory)) or {"unreadable.jsonl"}
        ids = ((name, self._store.get_session_id(directory, name)) for name in sorted(names))
        return {name: session_id for name, session_id in ids if session_id and not is_conflict_copy(name, names)}

    def _get_summary(self, path: str, status: os.stat_result) -> Summary:
        metadata_path = self._store.metadata_file and os.path.join(os.path.dirname(path), self._store.metadata_file)
        return self._summaries.get(path, status, metadata_path and f":{get_files_token([metadata_path])}")

    def _summarize(self, path: str, previous: Summary | None) -> Summary:
        summary = self._store.summarize(path)
        if not (summary.conversation or summary.owner):
            _require_known_layout(path)
        if pattern := self._store.search_pattern:
            summary.matches, summary.search_position = _search_log(path, pattern, previous or Summary())
            self._store.apply_matches(summary)
        summary.title = make_title(summary.title)
        texts = {name: value for name, value in asdict(summary).items() if isinstance(value, str)}
        return replace(summary, **{name: rawjson.replace_surrogates(value) for name, value in texts.items()})

    def _scan_directory(self, directory: str, roots: Sequence[str]) -> _DirectoryScan:
        change_token, names = _get_directory_token(directory), self._list_logs(directory)
        self._summaries.retain_files(directory, names)
        scan = self._scans[directory] = _DirectoryScan()
        for path in (os.path.join(directory, name) for name in names):
            summary, status = self._inspect_log(path)
            if summary.owner:
                scan.owned.setdefault(summary.owner, []).append(path)
                continue
            if summary.conversation:
                scan.sessions[path] = summary, status
            if not summary.directory:
                change_token = ""  # the log may name one later, which the directory's token would not reflect
        if self._store.has_header_ids:
            scan.copies = _group_copies(scan.sessions, self._get_name_id)
            for path in (path for copies in scan.copies.values() for path in copies):
                del scan.sessions[path]
        cwds = sorted({summary.directory for summary, _ in scan.sessions.values()})
        if "" in cwds:
            cwds.remove("")
            if inferred := self._store.infer_working_directory(directory, roots) or next(iter(cwds), ""):
                self._inferred[directory] = inferred
        self._working_directories[directory] = [change_token, *cwds]
        return scan

    def _inspect_log(self, path: str) -> tuple[Summary, os.stat_result | None]:
        """Return a log's summary and stat. An unreadable log is a session, so that reading it reports the error."""
        status = None
        try:
            status = os.stat(path)
            return self._get_summary(path, status), status
        except FileNotFoundError, IsADirectoryError:
            return Summary(conversation=False), None
        except OSError, AgentsyncError:
            cached = self._summaries.get_cached(path)
            return cached if cached and cached.conversation else Summary(), status

    def _build_session(self, path: str, summary: Summary, status: os.stat_result | None) -> LocalSession:
        change_token = get_change_token(status) if status else "unreadable"
        try:
            if other_paths := [*self.list_files(path, summary).values(), *self.list_copies(path)]:
                change_token += f":{get_files_token(other_paths)}"
        except OSError:
            change_token += ":unreadable"
        directory = os.path.dirname(path)
        return LocalSession(
            summary.id or self._get_name_id(path),
            summary.directory or self._inferred.get(directory, directory),
            summary.title or UNTITLED,
            status.st_mtime_ns // 1_000_000 if status else time.time_ns() // 1_000_000,
            status.st_size if status else 0,
            change_token,
            path,
            created=summary.created,
            branch=summary.branch,
            commit=summary.commit,
            remote=summary.remote,
            forked_from=summary.forked_from,
        )


def make_title(text: str) -> str:
    """Return the first 200 characters of `text`, with whitespace collapsed."""
    return rawjson.replace_surrogates(" ".join(text.lstrip()[:400].split())[:200])


def get_files_token(paths: Iterable[str]) -> int:
    """Return a change token for the files in `paths`."""
    token = 0
    for path in paths:
        with suppress(FileNotFoundError):
            token = zlib.crc32(os.fsencode(path + get_change_token(os.lstat(path))), token)
    return token


def _search_log(path: str, pattern: bytes, previous: Summary) -> tuple[tuple[str, ...], tuple[int, int]]:
    """Return the matches of `pattern` in a log, and the search position. Only lines after `previous` are searched."""
    names, (offset, checksum), find = list(previous.matches), previous.search_position, re.compile(pattern).findall
    with open(path, "rb") as file:
        if lines.compute_checksum(file, offset) != checksum:
            names, offset = [], 0
        file.seek(offset)
        for start, end, raw in lines.read_lines(file, offset):
            if end - start > len(raw):  # the line is complete, so no match is truncated
                names += (name.decode(errors="replace") for name in find(raw))
                offset = end
        return tuple(dict.fromkeys(names[::-1]))[::-1], (offset, lines.compute_checksum(file, offset))


def _get_directory_token(directory: str) -> str:
    """Return a token that changes when `directory` gains or loses a file, or "" if its mtime is too recent to trust."""
    try:
        status = os.stat(directory)
    except OSError:
        return ""
    return get_change_token(status) if status.st_mtime < time.time() - watch.MTIME_RESOLUTION else ""


def group_links(statuses: Mapping[str, os.stat_result | None]) -> dict[str, list[str]]:
    """Return the other paths of each file that has several, by its primary path: one without a symlink, if any.

    Of hard links, the longest path is primary, since agents name logs by UUID and users choose shorter names.
    """
    groups = defaultdict(list)
    for path, status in statuses.items():
        if status and status.st_ino:  # some file systems have no inode numbers, and some repeat them
            groups[status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns].append(path)

    def get_rank(path: str) -> tuple[bool, int, str]:
        return os.path.islink(path) or os.path.islink(os.path.dirname(path)), -len(path), path

    return _choose_primaries(groups.values(), get_rank)


def _group_copies(
    logs: Mapping[str, tuple[Summary, os.stat_result | None]], get_name_id: Callable[[str], str]
) -> dict[str, list[str]]:
    """Return the other logs of each header id that has several, by the primary log's path.

    The primary log is the one that is named after the id, or else the largest.
    """
    groups = defaultdict(list)
    for path, (summary, _) in logs.items():
        groups[summary.id or get_name_id(path)].append(path)

    def get_rank(path: str) -> tuple[bool, bool, int, int, str]:
        summary, status = logs[path]
        return get_name_id(path) != summary.id, os.path.islink(path), -status.st_size if status else 0, len(path), path

    return _choose_primaries(groups.values(), get_rank)


def _choose_primaries(groups: Iterable[list[str]], get_rank: Callable[[str], Any]) -> dict[str, list[str]]:
    ranked = (sorted(paths, key=get_rank) for paths in groups if len(paths) > 1)
    return {primary: others for primary, *others in ranked}


def _require_known_layout(path: str) -> None:
    """Raise UnknownLayout if a log in which the adapter found no conversation contains a model message.

    Claude Code's old sub-agent logs are exempt: they are stored among the main logs, and are not conversations.
    """
    if any(_has_model_message(line) and not line.get("isSidechain") for line in lines.read_head_and_tail(path)):
        raise UnknownLayout(path)


def _has_model_message(value: Any, depth: int = 6) -> bool:
    if isinstance(value, dict):
        return value.get("role") in ("assistant", "model") or _has_model_message(list(value.values()), depth)
    return bool(depth) and isinstance(value, list) and any(_has_model_message(item, depth - 1) for item in value)
