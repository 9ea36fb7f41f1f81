"""Access Codex's store: its file locks, its title log, its thread index and the listing of its rollouts."""

import os
import re
import sqlite3
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, BinaryIO
lazy import fcntl
lazy import msvcrt
lazy import subprocess
lazy import threading
lazy import tomllib

import msgspec
from msgspec import Struct

from git_agentsync import __version__
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.codex import format
from git_agentsync.adapters.codex.format import (
    ACTIVE_DIRECTORY,
    ARCHIVE_DIRECTORY,
    MAX_OFFSET,
    READ_ERRORS,
    ZSTD_SUFFIX,
    Rollout,
    inspect_rollout,
    read_header,
    read_lines,
)
from git_agentsync.adapters.common.folders import names_in, sqlite_uri
from git_agentsync.adapters.jsonl import lines as jsonl
from git_agentsync.adapters.jsonl.listing import UNTITLED, make_title
from git_agentsync.core.session import LocalSession
from git_agentsync.errors import RETRY_HINT, AgentsyncError, Deferred
from git_agentsync.util import clock, fs, rawjson, watch
from git_agentsync.util.paths import Roots
from git_agentsync.util.watch import get_change_token
lazy from git_agentsync.adapters.common.processes import holds_open
lazy from git_agentsync.util.programs import find_program

_LOCK_TIMEOUT = 2  # seconds
_LOCK_DIRECTORY = "thread-writer-locks"

Columns = dict[str, Any]
IndexRows = dict[str, tuple[str, str]]  # the rollout's path and the working directory, by thread
_BUSY_TIMEOUT = 5  # seconds

APP_SERVER_TIMEOUT = 20.0  # seconds, plus 0.1 for each thread
_SHUTDOWN_TIMEOUT = 2  # seconds
# Where installers put `codex`, relative to the home directory. A hook started by a GUI has none on its PATH.
_INSTALL_DIRECTORIES = (
    *(".local/bin", ".npm-global/bin", ".volta/bin", ".bun/bin", ".cargo/bin"),
    *(".nvm/versions/node/*/bin", "AppData/Roaming/npm"),
)


def _try_lock(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            file.seek(0)  # Codex locks the whole range, so locking the first byte is enough
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        return False
    return True


def _open_private(path: Path) -> BinaryIO:
    """Open `path` for reading and appending. Create it with mode 0600 if it does not exist."""
    fs.make_directory(path.parent)
    return open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))


def is_thread_loaded(root: Path, thread_id: str, rollout: Path) -> bool:
    """Return whether a Codex process has the thread loaded. This is read-only, so it works in Codex's sandbox."""
    try:
        with (root / _LOCK_DIRECTORY / f"{thread_id}.lock").open("rb") as file:
            return not _try_lock(file)
    except FileNotFoundError:
        return holds_open(rollout, "codex")  # older versions take no lock


@contextmanager
def _acquire_short_lock(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, which Codex holds only briefly. Raise Deferred after `_LOCK_TIMEOUT`."""
    deadline = time.monotonic() + _LOCK_TIMEOUT
    with _open_private(path) as file:
        while not _try_lock(file):
            if time.monotonic() > deadline:
                raise Deferred(f"Codex is holding {path}", RETRY_HINT)
            time.sleep(0.02)
        yield


@contextmanager
def acquire_writer_lock(root: Path, thread_id: str) -> Iterator[None]:
    """Hold the lock that Codex holds while it has a thread loaded. Raise Deferred if Codex holds it now."""
    path = root / _LOCK_DIRECTORY / f"{thread_id}.lock"
    # Lock files are opened and deleted only under this lock, or two writers could lock two files of the same name.
    coordination = path.with_name(".coordination.lock")
    with _acquire_short_lock(coordination):
        file = _open_private(path)
        if not _try_lock(file):
            file.close()
            raise Deferred("it is open in Codex", f"quit Codex, which releases it within about a minute; {RETRY_HINT}")
    try:
        yield
    finally:
        with file, suppress(Deferred, OSError), _acquire_short_lock(coordination):
            file.close()
            path.unlink()


class Title(Struct, frozen=True):
    name: str = ""
    timestamp: str = "1970-01-01T00:00:00Z"


class TitleLog:
    """The titles of all threads in the store: one log, in which the last line for a thread wins."""

    def __init__(self, root: Path) -> None:
        self._path = root / "session_index.jsonl"
        self._change_token = ""
        self._titles: dict[str, Title] = {}

    def get(self, thread_id: str) -> Title:
        if self._path.exists() and (change_token := get_change_token(self._path.stat())) != self._change_token:
            self._change_token, self._titles = change_token, {}
            for text in self._path.read_bytes().splitlines():
                match rawjson.parse_object(text):
                    case {"id": str(owner), "thread_name": str(name), "updated_at": str(timestamp)}:
                        self._titles[owner] = Title(rawjson.replace_surrogates(name), timestamp)
        return self._titles.get(thread_id, Title())

    def set(self, thread_id: str, title: Title) -> None:
        """Append a title, and update the cache so that the next look-up does not reread the log."""
        entry = {"id": thread_id, "thread_name": title.name, "updated_at": title.timestamp}
        with _acquire_short_lock(self._path.with_suffix(".jsonl.lock")):
            self.get(thread_id)
            with _open_private(self._path) as log:
                log.write(jsonl.get_missing_newline(log) + rawjson.dumps(entry) + b"\n")
            self._change_token, self._titles[thread_id] = get_change_token(self._path.stat()), title


class Database:
    """Codex's two SQLite databases: the thread index, and the history view that it derives from each rollout.

    Only Codex creates them and inserts rows. It never refreshes a row from a changed file, so an import updates the
    columns that it has made stale.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @property
    def index_path(self) -> Path | None:
        return self._find_latest("state")

    def get_rows(self, thread_ids: Sequence[str] | None = None) -> IndexRows:
        """Return the rows of `thread_ids`, or all rows. An unreadable index has none: Codex then scans the files."""
        if thread_ids == [] or not (index_path := self.index_path):
            return {}
        query = "SELECT id, rollout_path, cwd FROM threads"
        try:
            with _connect(index_path, "ro") as db:
                selected_rows = (
                    row
                    for requested_id in thread_ids or ()
                    for row in db.execute(f"{query} WHERE id = ?", [requested_id])
                )
                return {
                    thread_id: (path, cwd)
                    for thread_id, path, cwd in (selected_rows if thread_ids else db.execute(query))
                }
        except Deferred:
            return {}

    def get_columns(self, thread_id: str, columns: Columns) -> Columns:
        """Return the thread's stored values of `columns`, or `columns` unchanged if it has no row."""
        if not (index_path := self.index_path):
            return columns
        with _connect(index_path, "ro") as db:
            db.row_factory = sqlite3.Row
            row = dict(db.execute("SELECT * FROM threads WHERE id = ?", [thread_id]).fetchone() or {})
        return {name: row.get(name, value) for name, value in columns.items()}

    def update_threads(self, threads: Mapping[str, Columns | None]) -> None:
        """Update existing rows, skipping columns that this schema version lacks. A value of None deletes the row."""
        if not threads or not (index_path := self.index_path):
            return
        with _connect(index_path, "rw") as db:
            db.execute("PRAGMA foreign_keys = ON")
            column_names = [column[1] for column in db.execute("PRAGMA table_info(threads)")]
            for thread_id, columns in threads.items():
                if columns is None:
                    db.execute("DELETE FROM threads WHERE id = ?", [thread_id])
                elif assignments := ", ".join(f"{name} = :{name}" for name in column_names if name in columns):
                    db.execute(f"UPDATE threads SET {assignments} WHERE id = :id", {**columns, "id": thread_id})

    def reset_views(self, sizes: Mapping[str, int]) -> None:
        """Delete the view of each rollout that Codex has read beyond its size in `sizes`, so that Codex rebuilds it.

        A view whose offset is past the end of its rollout never shows another turn.
        """
        if not sizes or not (views_path := self._find_latest("thread_history")):
            return
        overrun_query = (
            "SELECT 1 FROM thread_history_projection_state WHERE thread_id = ? AND next_rollout_byte_offset > ?"
        )
        with _connect(views_path, "rw") as db:
            for rollout_id, size in sizes.items():
                if db.execute(overrun_query, [rollout_id, size]).fetchall():
                    for table in ("thread_items", "thread_turns", "thread_history_projection_state"):
                        db.execute(f"DELETE FROM {table} WHERE thread_id = ?", [rollout_id])

    def _find_latest(self, stem: str) -> Path | None:
        matches = filter(None, (re.fullmatch(rf"{stem}_(\d+)\.sqlite", name) for name in names_in(self._directory)))
        latest = max(matches, key=lambda match: int(match[1]), default=None)
        return latest and self._directory / latest[0]


@contextmanager
def _connect(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(sqlite_uri(path, mode), timeout=_BUSY_TIMEOUT, uri=True)) as db, db:
            yield db
    except sqlite3.Error as error:
        raise Deferred(
            f"Codex's database {path} cannot be used ({error})",
            f"{RETRY_HINT}; if this persists, quit Codex and upgrade git-agentsync",
        ) from None


class Thread(Struct):
    id: str
    rollouts: list[Rollout]
    current: Rollout  # the one that Codex resumes
    directory: str
    indexed: bool


class Store:
    """Finds the threads in the store, and groups them into sessions.

    A rollout's path does not name its project, so each header is read once and kept in the listing cache. A listing
    walks the directories once. A later look-up walks them again only if Codex has changed that session.
    """

    def __init__(self, root: Path, env: AgentEnv) -> None:
        self.root, self._env = root, env
        self.titles = TitleLog(root)
        self.rollouts: dict[str, Rollout] = {}  # by id
        self._cache: dict[str, Any] = env.cache.setdefault("rollouts", {})
        self._scanned = False
        self._walked_directories: set[str] = set()
        self._listed_ids: list[str] = []  # the threads of the last listing
        self._files: dict[str, Rollout] = {}  # by name
        # The names of the files of each thread, of its sub-agents, and of the files that build on each rollout.
        self._related: dict[tuple[str, str | None], set[str]] = defaultdict(set)

    @cached_property
    def provider(self) -> str:
        """The model provider. Codex lists only that provider's threads, and cannot resume those of an unknown one."""
        settings = self._load_settings("model_provider")
        profile = settings.get("profiles", {}).get(settings.get("profile"), {})
        return str(profile.get("model_provider") or settings.get("model_provider") or "openai")

    @cached_property
    def database(self) -> Database:
        settings = self._load_settings("sqlite_home")
        directory: str = settings.get("sqlite_home") or self._env.variables.get("CODEX_SQLITE_HOME") or ""
        return Database(self._env.home / directory[2:] if directory.startswith("~/") else self.root / directory)

    def list_sessions(self, roots: Sequence[str] | None) -> list[LocalSession]:
        self.scan()
        rows, is_in_roots = self.database.get_rows(), Roots(roots).contains
        threads = (self._build_thread(thread_id, rows) for thread_id in self._list_children(None))
        listed_ids = [thread.id for thread in threads if is_in_roots(thread.directory)]
        self._listed_ids = listed_ids
        sessions = (self.describe_session(self.get_session_threads(thread_id, rows)) for thread_id in listed_ids)
        return [
            session
            for session in (*sessions, *self._list_unknown_sessions(rows))
            if session and is_in_roots(session.directory)
        ]

    def find_session(self, session_id: str) -> LocalSession | None:
        return self.describe_session(self.get_session_threads(session_id)) or next(
            self._list_unknown_sessions(self.database.get_rows([session_id])), None
        )

    def list_watched_paths(self) -> list[str]:
        """Return the paths that the last listing depended on."""
        threads = (thread_id for listed_id in self._listed_ids for thread_id in self._list_subtree(listed_id))
        files = [rollout.name for thread_id in threads for rollout in self._find_rollouts("thread", thread_id)]
        unread = self._files.keys() - self._cache.keys()
        names = sorted({"config.toml", "session_index.jsonl", *self._walked_directories, *files, *unread})
        index = self.database.index_path
        return [*(f"{self.root}/{name}" for name in names), *(watch.list_database_paths(index) if index else ())]

    def get_session_threads(self, session_id: str, rows: IndexRows | None = None) -> list[Thread]:
        """Return a user's thread followed by its sub-agents at any depth, or [] if there is no such session."""
        if not self._scanned:
            self.scan()
        ids = self._list_subtree(session_id)
        rows = self.database.get_rows(ids) if rows is None else rows
        if not all(self._is_up_to_date(thread_id, rows) for thread_id in ids):
            self.scan()
            rows = self.database.get_rows(self._list_subtree(session_id))
        rollouts = self._find_rollouts("thread", session_id)
        return (
            [self._build_thread(thread_id, rows) for thread_id in self._list_subtree(session_id)]
            if rollouts and rollouts[0].parent is None
            else []
        )

    def get_thread(self, thread_id: str) -> Thread | None:
        return (
            self._build_thread(thread_id, self.database.get_rows([thread_id]))
            if self._find_rollouts("thread", thread_id)
            else None
        )

    def describe_session(self, threads: list[Thread]) -> LocalSession | None:
        if not threads:
            return None
        main, names = threads[0], [rollout.name for thread in threads for rollout in thread.rollouts]
        try:
            stats = {name: self._stat_file(name) for name in names}
        except FileNotFoundError:  # it was archived or deleted just now
            return None
        title, stat = self.titles.get(main.id).name, stats[main.current.name]
        token_source = ascii([title, main.current.name, names, *map(get_change_token, stats.values())])
        details = dict(self._read_details(main.current))
        details["title"] = make_title(title) or details.get("title") or UNTITLED
        return LocalSession(
            id=main.id,
            directory=main.directory,
            updated=stat.st_mtime_ns // 1_000_000,
            size=sum(file_stat.st_size for file_stat in stats.values()),
            change_token=f"{get_change_token(stat)}:{zlib.crc32(token_source.encode())}",
            location=str(self.root / main.current.name),
            archived=main.current.archived,
            **details,
        )

    def get_lineage(self, rollout: Rollout) -> list[tuple[Rollout, int]]:
        """Return the files that make up the history of `rollout`, oldest first, each with its end offset."""
        spans = [(rollout, MAX_OFFSET)]
        while base := spans[0][0].base:
            if base[0] not in self.rollouts or len(spans) > len(self.rollouts):
                raise AgentsyncError(
                    f"it continues the Codex rollout {base[0]}, which is gone",
                    "restore that file, without which Codex cannot resume it either, or ignore the session",
                )
            spans.insert(0, (self.rollouts[base[0]], base[1]))
        return spans

    def find_dependent(self, rollout_id: str, min_offset: int = 0) -> Rollout | None:
        """Return a fork or a revert that inherits more than `min_offset` bytes of the rollout."""
        # A rollout created since the scan is in today's directory.
        self.refresh({*self._walk_directory(time.strftime(f"{ACTIVE_DIRECTORY}/%Y/%m/%d"), 0)} - self._files.keys())
        return next(
            (
                rollout
                for rollout in self._find_rollouts("base", rollout_id)
                if rollout.base and rollout.base[1] > min_offset
            ),
            None,
        )

    def scan(self) -> None:
        names = {
            name for directory in (ACTIVE_DIRECTORY, ARCHIVE_DIRECTORY) for name in self._walk_directory(directory)
        }
        names -= {name + ZSTD_SUFFIX for name in names}  # a plain file hides a compressed one of the same name
        for name in self._cache.keys() - names:
            del self._cache[name]
        for index in (self._files, self.rollouts, self._related):
            index.clear()
        for rollout in msgspec.convert(list(self._cache.values()), list[Rollout]):
            self._add_rollout(rollout)
        self.refresh(sorted(names - self._cache.keys()))
        self._scanned = True

    def refresh(self, names: Iterable[str]) -> None:
        """Reread the headers of the files `names`, and evict those that no longer exist."""
        for name in names:
            self._cache.pop(name, None)
            if (old := self._files.pop(name, None)) and self.rollouts.get(old.id) is old:
                del self.rollouts[old.id]
            if rollout := inspect_rollout(self.root, name):
                self._add_rollout(rollout)
                self._cache_rollout(rollout)

    def _list_unknown_sessions(self, rows: IndexRows) -> Iterator[LocalSession]:
        """Yield the indexed threads whose file is in this store, under a path that is no known rollout's."""
        for thread_id, (path, cwd) in rows.items():
            if not self._find_rollouts("thread", thread_id) and Path(path).is_relative_to(self.root):
                with suppress(OSError):
                    stat = os.stat(path)
                    updated = stat.st_mtime_ns // 1_000_000
                    yield LocalSession(thread_id, cwd, UNTITLED, updated, stat.st_size, get_change_token(stat), path)

    def _add_rollout(self, rollout: Rollout) -> None:
        self._files[rollout.name] = rollout
        if not (rollout.is_misnamed and rollout.id in self.rollouts):
            self.rollouts[rollout.id] = rollout
        self._related["thread", rollout.thread].add(rollout.name)
        self._related["parent", rollout.parent].add(rollout.name)
        if rollout.base:
            self._related["base", rollout.base[0]].add(rollout.name)

    def _cache_rollout(self, rollout: Rollout) -> None:
        if rollout.inode is not None:  # an unreadable header may be one that is half written
            self._cache[rollout.name] = msgspec.to_builtins(rollout)

    def _find_rollouts(self, relation: str, value: str | None) -> list[Rollout]:
        return [self._files[name] for name in sorted(self._related.get((relation, value), ())) if name in self._files]

    def _list_children(self, thread_id: str | None) -> list[str]:
        return list(dict.fromkeys(rollout.thread for rollout in self._find_rollouts("parent", thread_id)))

    def _list_subtree(self, thread_id: str) -> list[str]:
        thread_ids = [thread_id]
        for parent in thread_ids:
            thread_ids += [child for child in self._list_children(parent) if child not in thread_ids]
        return thread_ids

    def _walk_directory(self, directory: str, depth: int = 3) -> Iterator[str]:
        self._walked_directories.add(directory)
        try:
            entries = names_in(f"{self.root}/{directory}")
        except PermissionError:  # take the directory's entries from the index
            paths = (
                path.replace("\\", "/").partition(f"/{directory}/")[2] for path, _ in self.database.get_rows().values()
            )
            entries = [path.partition("/")[0] for path in paths]
        yield from [f"{directory}/{entry}" for entry in entries if entry.startswith("rollout-")]
        for entry in filter(str.isdigit, set(entries) if depth else ()):
            yield from self._walk_directory(f"{directory}/{entry}", depth - 1)

    def _stat_file(self, name: str) -> os.stat_result:
        try:
            return os.stat(f"{self.root}/{name}")
        except PermissionError:  # reading the session reports the error
            return os.stat(self.root)

    def _is_up_to_date(self, thread_id: str, rows: IndexRows) -> bool:
        """Return whether the thread still has the files that the scan found. Refresh those with a new inode."""
        rollouts, indexed = self._find_rollouts("thread", thread_id), rows.get(thread_id, ("",))[0]
        try:  # another clone may have rewritten one, perhaps to move the session
            self.refresh(rollout.name for rollout in rollouts if self._stat_file(rollout.name).st_ino != rollout.inode)
        except FileNotFoundError:
            return False
        return any(rollout.file_name in indexed for rollout in rollouts) or not os.path.exists(indexed)

    def _build_thread(self, thread_id: str, rows: IndexRows) -> Thread:
        rollouts = self._find_rollouts("thread", thread_id)
        path, cwd = rows.get(thread_id, ("", ""))
        if indexed_rollouts := [rollout for rollout in rollouts if rollout.file_name in path]:
            current = max(
                indexed_rollouts, key=lambda rollout: rollout.name.removesuffix(ZSTD_SUFFIX) in path.replace("\\", "/")
            )
            return Thread(thread_id, rollouts, current, cwd.removeprefix("\\\\?\\") or current.cwd, True)
        superseded_ids = {name for rollout in rollouts for name in (*rollout.supersedes, *(rollout.base or ())[:1])}
        newest = max(
            rollouts, key=lambda rollout: (rollout.id not in superseded_ids, not rollout.is_misnamed, rollout.file_name)
        )
        return Thread(thread_id, rollouts, newest, newest.cwd or cwd, thread_id in rows)

    def _read_details(self, rollout: Rollout) -> dict[str, Any]:
        """Return LocalSession fields from the header and first prompt. Reading the session reports any read error."""
        if not rollout.details.get("title"):
            with suppress(*READ_ERRORS):
                meta = read_header(self.root / rollout.name)
                git = rawjson.as_dict(meta.get("git"))
                texts = {"branch": git.get("branch"), "commit": git.get("commit_hash")}
                texts |= {"remote": git.get("repository_url"), "forked_from": meta.get("forked_from_id")}
                details = rollout.details = {
                    key: rawjson.replace_surrogates(rawjson.as_str(texts[key])) for key in texts
                }
                details["remote"] = re.sub(r"(?<=://)[^/]*@|[?#].*", "", details["remote"])
                details["created"] = clock.parse_timestamp(meta.get("timestamp"))
                lines = (read_lines(self.root / base.name, 0, end) for base, end in self.get_lineage(rollout))
                details["title"] = make_title(format.find_first_prompt(text for span in lines for _, text in span))
                self._cache_rollout(rollout)
        return rollout.details

    def _load_settings(self, key: str) -> dict[str, Any]:
        """Parse `config.toml` only if it contains `key`. Importing the TOML parser takes longer than a listing."""
        path = self.root / "config.toml"
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
        if key not in text:
            return {}
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise AgentsyncError(f"{path} is not valid TOML ({error})", "correct it, as Codex needs it too") from None


def cache_search_path(env: AgentEnv) -> None:
    """Cache a PATH that contains `codex`, for hooks that run with a shorter one. A script may also need its `node`."""
    if "PATH" in env.variables and find_program("codex", env.variables):
        env.cache["path"] = env.variables["PATH"]


def index_sessions(store: Store, env: AgentEnv, session_ids: Collection[str]) -> dict[str, str]:
    """Index `session_ids` with at most one start of Codex, and return a message for each that remains unindexed.

    Codex's session list shows only the threads that Codex itself has indexed.
    """
    cache_search_path(env)
    families = {session_id: family for session_id in session_ids if (family := store.get_session_threads(session_id))}
    missing_ids = [thread.id for family in families.values() for thread in family if not thread.indexed]
    cause = "its app server did not accept it"
    try:
        if missing_ids:
            _read_threads(missing_ids, store.root, env)
    except Deferred as error:
        cause = error.cause
    unindexed = set(missing_ids) - store.database.get_rows(missing_ids).keys()
    failed_ids = [
        session_id for session_id, family in families.items() if any(thread.id in unindexed for thread in family)
    ]
    try:  # indexing does not read the log of titles
        store.database.update_threads(
            {main_id: {"name": name} for main_id in families if (name := store.titles.get(main_id).name)}
        )
    except Deferred as error:
        failed_ids, cause = list(families), error.cause
    return {
        session_id: f"Codex has not indexed it ({cause}), so its session list may leave it out until the next try; "
        f"`codex resume {session_id}` opens it and adds it to the list"
        for session_id in failed_ids
    }


def _read_threads(thread_ids: Sequence[str], root: Path, env: AgentEnv) -> None:
    """Read threads through `codex app-server`, which indexes them and calls no model. It speaks JSON-RPC by lines."""
    defaults = (
        str(directory) for pattern in _INSTALL_DIRECTORIES for directory in sorted(env.home.glob(pattern), reverse=True)
    )
    directories = os.pathsep.join([env.variables.get("PATH", ""), env.cache.get("path", ""), *defaults]).split(
        os.pathsep
    )
    # Inside a hook, git's variables would point any git command that Codex runs at the user's repository.
    variables = {name: value for name, value in env.variables.items() if not name.startswith("GIT_")}
    variables |= {"PATH": os.pathsep.join(filter(os.path.isabs, directories)), "CODEX_HOME": str(root.absolute())}
    if not (command := find_program("codex", variables)):
        raise Deferred("the codex command was not found", RETRY_HINT)
    argv = [command, "-c", "features.plugins=false", "app-server"]  # with plugins on, starting up fetches them
    try:
        server = subprocess.Popen(
            argv, cwd=root, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError as error:
        raise Deferred(f"{command} could not be started: {error.strerror}", RETRY_HINT) from None
    completed = threading.Event()
    client = threading.Thread(
        target=_send_requests, args=(server.stdin, server.stdout, thread_ids, completed), daemon=True
    )
    client.start()
    client.join(APP_SERVER_TIMEOUT + len(thread_ids) / 10)
    timed_out = client.is_alive()
    # The server exits when its input is closed. npm's launcher forwards SIGTERM, but not SIGKILL.
    for timeout, stop_server in (
        (0 if timed_out else _SHUTDOWN_TIMEOUT, server.terminate),
        (_SHUTDOWN_TIMEOUT, server.kill),
    ):
        try:
            server.wait(timeout)
        except subprocess.TimeoutExpired:
            stop_server()
    server.wait()
    if not completed.is_set():
        raise Deferred(f"`codex app-server` {'did not answer in time' if timed_out else 'ended early'}", RETRY_HINT)


def _send_requests(
    requests: IO[bytes], replies: IO[bytes], thread_ids: Sequence[str], completed: threading.Event
) -> None:
    calls: list[tuple[str, Any]] = [("initialize", {"clientInfo": {"name": "git-agentsync", "version": __version__}})]
    calls += [("thread/read", {"threadId": thread_id}) for thread_id in thread_ids]
    messages = (rawjson.parse_object(reply) or {} for reply in replies)
    with suppress(OSError), replies, requests:
        for request_id, (method, params) in enumerate(calls):
            requests.write(rawjson.dumps({"id": request_id, "method": method, "params": params}) + b"\n")
            requests.flush()
            if not any(message.get("id") == request_id and "method" not in message for message in messages):
                return
        completed.set()
