"""Apply an update to a session's rollouts, title, archived state and index rows, or roll one back.

Both run under Codex's writer locks.
"""

import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from git_agentsync.adapters.codex import format, reader
from git_agentsync.adapters.codex.format import (
    ARCHIVE_DIRECTORY,
    SUPERSEDES,
    UUID_PATTERN,
    ZSTD_SUFFIX,
    Line,
    Position,
    get_parent_id,
    get_rollout_name,
    open_rollout,
    read_header,
)
from git_agentsync.adapters.codex.store import Columns, Store, Thread, Title, acquire_writer_lock
from git_agentsync.adapters.common import transaction
from git_agentsync.adapters.common.records import LABELS, digest_of
from git_agentsync.adapters.common.transaction import Change, sync
from git_agentsync.adapters.jsonl import lines as jsonl
from git_agentsync.adapters.jsonl.lines import load_cursor
from git_agentsync.core.model import Record
from git_agentsync.core.session import Cursor, Merge, Update, Written
from git_agentsync.errors import AgentsyncError, ConcurrentWrite, Damaged
from git_agentsync.util import clock, fs, rawjson

_PLAN_FILE = "codex.json"

_NAME_TIME_FORMAT = "%Y-%m-%dT%H-%M-%S"
_EXISTING, _NEW, _NEW_COMPACTION = b"=", b"+", b"c"


class Plan(Struct):
    """The journal entry for what a write does besides changing file contents."""

    session: str
    written: dict[str, tuple[str, int]] = {}  # by rollout id: its name and its previous size
    unpacked: set[str] = set()  # the written rollouts that were compressed
    moves: list[tuple[str, str]] = []
    retired: list[str] = []  # replaced rollouts, which the journal keeps
    rows: dict[str, Columns | None] = {}  # the previous values; None for a new thread
    titles: tuple[Title, Title] | None = None  # the old and the new

    def save(self, journal: Path) -> None:
        fs.write_file(journal / _PLAN_FILE, msgspec.json.encode(self), durable=any(self.rows.values()))

    def list_names(self) -> list[str]:
        """Return the name of every rollout that the write creates, changes or removes."""
        written = (name + suffix for name, _ in self.written.values() for suffix in (ZSTD_SUFFIX, ""))
        return [*self.retired, *written, *(name for move in self.moves for name in move)]


def _load_plan(journal: Path) -> Plan | None:
    return (
        msgspec.json.decode((journal / _PLAN_FILE).read_bytes(), type=Plan) if (journal / _PLAN_FILE).exists() else None
    )


def preview_write(journal: Path) -> list[str]:
    lines = transaction.preview(journal)
    if plan := _load_plan(journal):
        lines += [f"{source}: moved to {target}" for source, target in plan.moves]
        lines += [f"{name}: replaced" for name in plan.retired]
        lines += ["session_index.jsonl: title changed"] if plan.titles else []
    return lines


def rollback_write(store: Store, journal: Path) -> None:
    if not (plan := _load_plan(journal)):
        return
    with ExitStack() as stack:
        for thread_id in {plan.session, *plan.rows}:
            stack.enter_context(acquire_writer_lock(store.root, thread_id))
        store.scan()
        _require_no_dependents(store, plan)
        stack.callback(store.scan)
        rows = dict(plan.rows)
        _restore_files(store, plan, journal)
        if plan.titles and (columns := rows.get(plan.session, {})) is not None:
            rows[plan.session] = columns | {"name": store.titles.get(plan.session).name or None}
        store.database.update_threads(rows)
        store.database.reset_views({rollout_id: size for rollout_id, (_, size) in plan.written.items()})


def _restore_files(store: Store, plan: Plan, journal: Path) -> None:
    """Restore the rollouts and the title. If that would lose a turn, raise and change nothing."""
    on_failure = ExitStack()
    # Besides the write, Codex may have archived or unarchived the thread since.
    for name in {*(name for name, _ in plan.written.values()), *(source for source, _ in plan.moves)}:
        other_name = get_rollout_name(name, not name.startswith(ARCHIVE_DIRECTORY))
        if (store.root / other_name).exists():
            _move_rollout(store, other_name, name)
            on_failure.callback(_move_rollout, store, name, other_name)
    for path in (_resolve_path(store, name) for name in plan.retired):
        if not path.exists() and (journal / path.name).exists():
            _copy_durably(journal / path.name, path)
            on_failure.callback(path.unlink)
    try:
        transaction.rollback(journal, _is_metadata_only)
    except AgentsyncError:
        on_failure.close()
        raise
    if plan.titles and store.titles.get(plan.session).name == plan.titles[1].name:
        store.titles.set(plan.session, plan.titles[0])


def _resolve_path(store: Store, name: str) -> Path:
    """Return the path of the rollout `name`. Only the two top-level directories may be links, as to another disk."""
    directory, _, relative_name = name.partition("/")
    return transaction.inside(store.root / directory, relative_name)


def _move_to_journal(store: Store, name: str, journal: Path) -> None:
    _copy_durably(path := _resolve_path(store, name), journal / path.name)
    path.unlink()


def _move_rollout(store: Store, source: str, target: str) -> None:
    fs.make_directory(_resolve_path(store, target).parent)
    fs.replace_file(_resolve_path(store, source), _resolve_path(store, target))


def _copy_durably(source: Path, target: Path) -> None:
    shutil.copystat(source, temporary_path := transaction.concatenate([source], fs.get_temporary_path(target)))
    fs.replace_file(temporary_path, target)
    transaction.sync([target.parent])


def _is_metadata_only(path: Path, added: BinaryIO) -> bool:
    """Return whether the lines `added` contain no model input, as after a resume without a prompt."""
    return not any(
        line and (line.role or line.call_id or line.kind == "compacted") for line in map(format.parse_line, added)
    )


def _require_no_dependents(store: Store, plan: Plan) -> None:
    for thread_id, row in plan.rows.items():
        thread, old_path = store.get_thread(thread_id), (row or {}).get("rollout_path", "")
        if thread and thread.current.id not in plan.written and thread.current.file_name not in old_path:
            raise AgentsyncError("it has been reverted since the import", "nothing was changed; revert it in Codex")
    for rollout_id, (_, size) in plan.written.items():
        if dependent := store.find_dependent(rollout_id, size):
            raise AgentsyncError(
                f"Codex thread {dependent.thread} was forked or reverted from the imported turns, and needs them",
                "nothing was changed; delete that thread in Codex first, or keep the import",
            )
        rollout = store.rollouts.get(rollout_id)
        if rollout and rollout.name.endswith(ZSTD_SUFFIX) and rollout_id not in plan.unpacked:
            raise AgentsyncError(
                "Codex has compressed the session since", "resume it once, which unpacks it, and try again"
            )


class _ThreadAppender:
    """Receives a thread's records in order, and appends those that the local rollout lacks.

    A rollout that Codex knows is append-only, because Codex keeps byte offsets into it for its history view and for
    forks.
    """

    def __init__(
        self,
        store: Store,
        change: Change,
        update: Update,
        thread_id: str,
        local: Thread | None,
        position: Position | None,
    ) -> None:
        self._store, self._change, self._update = store, change, update
        self.id, self.local = thread_id, local
        self.name = ""  # of the output file; empty until there is something to write
        self.rollout_id = self.local.current.id if self.local else thread_id
        self.old_size = 0
        self.directory = self.local.directory if self.local else update.place.directory
        self.position = (
            position
            if position and self.local and reader.is_position_valid(store, self.local, position)
            else Position()
        )
        self.local_only_ids: set[str] = set()  # local records past the cursor that the update does not contain
        self._stream = format.get_stream_name(thread_id, update.place.id)
        self._file: BinaryIO | None = None
        self._paginated = False
        self._seen_ids: set[str] = set()
        self._settings: dict[str, Line] = {}
        self._last_compaction_id = ""  # of the local rollout
        self._has_stale_compaction = False  # that compaction is stale
        for line in reader.read_history(store, self.local, self.position.offset) if self.local else ():
            if line.kind in format.SETTINGS_KINDS:
                self._settings[line.kind] = line
            if (record := self.position.advance(line, self._stream)) and not line.abandoned:
                self.local_only_ids.add(record.id)
                if record.compaction:
                    self._last_compaction_id = record.id

    def add(self, record: Record) -> None:
        if record.id == format.HEADER:
            if not (self.local or self._file):
                self._create_rollout(record.body)
        elif (line := format.parse_line(record.body)) and line.is_synced:
            # A line that was exported with other spacing is identified by the id that it has when read back.
            digest, dot, repeat = (name := record.id).partition(".")
            if line.body != record.body:
                name = digest_of(line.body) + dot + repeat
            elif self._update.source_id == self._update.place.id:  # a copy's lines get another thread id
                line.digest = digest
            if name not in self._seen_ids and not record.stale:
                self._accept_line(line, exists=name in self.local_only_ids)
            if record.stale and name == self._last_compaction_id:
                self._has_stale_compaction = True
            self._seen_ids.add(name)
            self.local_only_ids.discard(name)

    def close(self) -> None:
        """Write the lines that had to wait for the last record."""

    def _accept_line(self, line: Line, exists: bool) -> None:
        if not exists:
            self._write_line(line)

    def _create_rollout(self, body: bytes) -> None:
        try:
            meta = format.filter_header(rawjson.loads(body))
            started = datetime.fromisoformat(meta["timestamp"]).astimezone()
        except ValueError, LookupError, TypeError, AttributeError, OverflowError, OSError:
            raise Damaged("its Codex header is malformed") from None
        parent = get_parent_id(meta)
        if parent == "" or (parent is None) != (self._stream == format.MAIN):
            raise Damaged("its Codex header is that of another kind of thread")
        name = get_rollout_name(f"rollout-{started:{_NAME_TIME_FORMAT}}-{self.id}.jsonl", archived=False)
        if any((self._store.root / candidate).exists() for candidate in (name, name + ZSTD_SUFFIX)):
            raise ConcurrentWrite("another program")
        ids = {"id": self.id, "session_id": self._update.place.id}
        self._start_rollout(name, ids | self._get_workspace_fields() | meta | {"model_provider": self._store.provider})

    def _get_workspace_fields(self) -> dict[str, Any]:
        return {"cwd": self.directory, "runtime_workspace_roots": [self.directory]}

    def _start_rollout(self, name: str, meta: dict[str, Any]) -> None:
        self.name, self._paginated, self.position = name, format.is_paginated(meta), Position()
        self._file = self._change.write(_resolve_path(self._store, name))
        self._write_line(
            format.parse_line(rawjson.dumps({"timestamp": meta["timestamp"], "type": "session_meta", "payload": meta}))
        )

    def _open_for_append(self, local: Thread) -> None:
        path = _resolve_path(self._store, local.current.name)
        self.name = local.current.name.removesuffix(ZSTD_SUFFIX)
        self._paginated = format.is_paginated(read_header(path))
        with open_rollout(path) as old_file:
            if self.name == local.current.name:
                self._file = self._change.append(path)
                newline, self.old_size = jsonl.get_missing_newline(old_file), path.stat().st_size
            else:
                self._change.remove(path)
                self._file = self._change.write(_resolve_path(self._store, self.name))
                shutil.copyfileobj(old_file, self._file)
                newline, self.old_size = b"\n", self._file.tell()  # after a truncated line; Codex skips empty ones
        self.position.offset = self.old_size + self._file.write(newline)

    def _write_line(self, line: Line | None) -> None:
        if self.local and not self._file:
            self._open_for_append(self.local)
        if self._file and line:
            line.ordinal = self.position.next_ordinal if self._paginated else None
            text = line.body if line.ordinal is None else format.insert_ordinal(line.body, line.ordinal)
            line.end = self.position.offset + self._file.write(text) + self._file.write(b"\n")
            self.position.consume(line)


class _ThreadMerger(_ThreadAppender):
    """Receives all of a thread's merged records, and then either appends or writes a new rollout.

    Where appending cannot give the model the merged history, the thread gets a new rollout, as in Codex's own revert.
    """

    def __init__(self, store: Store, change: Change, update: Update, local: Thread, spool: BinaryIO) -> None:
        super().__init__(store, change, update, local.id, local, None)
        self._spool = spool
        self._dropped = self.local_only_ids & {name for stream, name in update.dropped if stream == self._stream}
        self.local_only_ids -= self._dropped
        self._in_existing_turn = False
        self._has_insertion = False  # a new line must keep its exact position: a compaction, or the end of a turn
        self._is_out_of_order = False  # the local rollout has turns that belong after such a line
        self._compaction_offset = 0  # the spool offset of the last compaction that exists locally

    def _accept_line(self, line: Line, exists: bool) -> None:
        if line.kind in format.TURN_STARTS:
            self._in_existing_turn = exists
        is_model_input, is_compaction = bool(line.role or line.call_id), line.kind == "compacted"
        if not exists:
            self._has_insertion |= (self._in_existing_turn and is_model_input) or is_compaction
        elif is_compaction:
            self._has_insertion, self._is_out_of_order, self._compaction_offset = False, False, self._spool.tell()
        elif is_model_input:
            self._is_out_of_order |= self._has_insertion
        if line.kind in format.TURN_ENDS:
            self._in_existing_turn = False
        self._spool.write((_EXISTING if exists else _NEW_COMPACTION if is_compaction else _NEW) + line.body + b"\n")

    def close(self) -> None:
        assert self.local and self._update.local
        moved = self._update.local.directory != self._update.place.directory
        hides_turns = self._has_stale_compaction and all(kind != _NEW_COMPACTION for _, kind, _ in self._read_spool())
        if moved or self._dropped or self._is_out_of_order or hides_turns:
            self._replace_rollout(self.local, moved)
            return
        for offset, kind, body in self._read_spool():
            # Appending a compaction that was omitted earlier would hide the later one.
            if kind == _NEW or (kind == _NEW_COMPACTION and offset >= self._compaction_offset):
                self._write_line(format.parse_line(body))

    def _read_spool(self) -> Iterator[tuple[int, bytes, bytes]]:
        offset = self._spool.seek(0)
        for entry in self._spool:
            yield offset, entry[:1], entry[1:-1]
            offset += len(entry)

    def _replace_rollout(self, local: Thread, moved: bool) -> None:
        meta = reader.flatten_header(self._store, local)
        if moved:
            self.directory = self._update.place.directory
        meta |= self._get_workspace_fields() if moved else {"cwd": self.directory}
        if format.is_paginated(meta):
            self.rollout_id = str(uuid.uuid4())
            meta[SUPERSEDES] = [rollout.id for rollout in local.rollouts]
            # Without its index, Codex takes the rollout with the latest name.
            latest = max(datetime.strptime(rollout.file_name[8:27], _NAME_TIME_FORMAT) for rollout in local.rollouts)
            name_time = max(datetime.now(), latest + timedelta(seconds=1))
            name = f"rollout-{name_time:{_NAME_TIME_FORMAT}}-{self.id}_{self.rollout_id}.jsonl"
            self._start_rollout(get_rollout_name(name, local.current.archived), meta)
        else:  # Codex keeps no offsets into a legacy file, so it is rewritten in place
            if local.current.name.endswith(ZSTD_SUFFIX):
                self._change.remove(_resolve_path(self._store, local.current.name))
            self._start_rollout(local.current.name.removesuffix(ZSTD_SUFFIX), meta)
        for _, _, body in self._read_spool():
            self._write_line(format.parse_line(body))
        position = Position()
        for line in reader.read_history(self._store, local) if self.local_only_ids else ():
            record = position.advance(line, self._stream)
            if record and record.id in self.local_only_ids and line.kind != "compacted":
                self._write_line(line)
        # Keep the permissions that the user chose on this machine, but only in the directory they apply to.
        for line in () if moved else self._settings.values():
            self._write_line(line)


def write_session(store: Store, update: Update, journal: Path) -> Written:
    with ExitStack() as stack:
        return _SessionWriter(store, update, journal, stack).run()


class _SessionWriter:
    def __init__(self, store: Store, update: Update, journal: Path, stack: ExitStack) -> None:
        self._store, self._update, self._journal, self._stack = store, update, journal, stack
        self._id = update.place.id
        self._locked: set[str] = set()
        self._lock_thread(self._id)
        threads = store.get_session_threads(self._id)
        current_session = store.describe_session(threads)
        if (current_session and current_session.change_token) != (update.local and update.local.change_token):
            raise ConcurrentWrite("Codex")
        self._threads = {thread.id: thread for thread in threads}
        self._change = stack.enter_context(Change(journal))
        self._cursor = load_cursor(update.cursor, reader.SessionCursor) or reader.SessionCursor()
        self._appenders: dict[str, _ThreadAppender] = {}
        self._notes: dict[str, None] = {}
        self._title = store.titles.get(self._id)
        self._archived = self._was_archived = bool(current_session and current_session.archived)

    def run(self) -> Written:
        main = self._get_appender(self._id)
        for record in self._update.records:
            self._apply_record(record)
        for appender in self._appenders.values():
            appender.close()
            if not (appender.local or appender.name):
                if appender is main:
                    raise Damaged("it has no Codex header")
                self._notes[f"sub-agent {appender.id} was deleted here, so its new turns are left out"] = None
        self._commit()
        session = self._store.describe_session(threads := self._store.get_session_threads(self._id))
        assert session
        return Written(session, self._build_cursor(threads), list(self._notes))

    def _apply_record(self, record: Record) -> None:
        source = self._update.source_id
        if record.stream == LABELS:
            match record.id, rawjson.loads(record.body):
                case format.TITLE, str(name):
                    self._title = Title(
                        rawjson.replace_surrogates(name), clock.format_timestamp(record.time or clock.get_time_ms())
                    )
                case format.IS_ARCHIVED, bool(archived):
                    self._archived = archived
        elif record.stream == format.MAIN:
            self._appenders[self._id].add(
                record if source == self._id else _replace_thread_id(record, source, self._id)
            )
        elif record.stream.startswith(format.SUBAGENT):
            if source == self._id:
                self._get_appender(record.stream.removeprefix(format.SUBAGENT)).add(record)
            else:
                self._notes["the transcripts of its sub-agents stay with the original session"] = None

    def _lock_thread(self, thread_id: str) -> None:
        if not re.fullmatch(UUID_PATTERN, thread_id):
            raise Damaged("a Codex thread in it has an id that is not a UUID", "nothing was written")
        if thread_id not in self._locked:
            self._stack.enter_context(acquire_writer_lock(self._store.root, thread_id))
            self._locked.add(thread_id)

    def _get_appender(self, thread_id: str) -> _ThreadAppender:
        if thread_id not in self._appenders:
            self._lock_thread(thread_id)
            store, update = self._store, self._update
            local = self._threads.get(thread_id)
            if not local and (local := store.get_thread(thread_id)):
                if local.current.parent not in {*self._appenders, *self._threads}:
                    raise Damaged("it names another session's thread as its own", "nothing was written")
                self._threads[thread_id] = local
            if local and isinstance(update, Merge):
                spool = self._stack.enter_context(tempfile.TemporaryFile(dir=store.root))  # noqa: SIM115
                self._appenders[thread_id] = _ThreadMerger(store, self._change, update, local, spool)
            else:
                position = self._cursor.threads.get(thread_id)
                self._appenders[thread_id] = _ThreadAppender(store, self._change, update, thread_id, local, position)
        return self._appenders[thread_id]

    def _commit(self) -> None:
        store, plan, rows = self._store, Plan(self._id), dict[str, Columns]()
        written = {appender.id: appender for appender in self._appenders.values() if appender.name}
        for thread_id in written if self._archived == self._was_archived else {**self._threads, **written}:
            self._lock_thread(thread_id)
            rows[thread_id] = self._plan_thread(thread_id, written.get(thread_id), plan)
        if self._title.name != (old := store.titles.get(self._id)).name:
            plan.titles = old, self._title
        if plan.titles or (self._title.name and not self._update.local):
            rows.setdefault(self._id, {})["name"] = self._title.name or None
        if not rows:
            return
        try:
            plan.save(self._journal)
            store.database.reset_views({appender.rollout_id: 0 for appender in written.values() if not appender.local})
            self._change.commit()
            for path in (
                store.root / appender.name for appender in written.values() if appender.local and not appender.old_size
            ):
                sync([path, path.parent])  # a new rollout must be on disk before the index refers to it
            for source, target in plan.moves:
                _move_rollout(store, source, target)
            if plan.titles:
                store.titles.set(self._id, self._title)
            store.database.update_threads(rows)
        except BaseException:
            _restore_files(store, plan, self._journal)
            shutil.rmtree(self._journal, ignore_errors=True)
            raise
        # Codex needs a replaced rollout until the index is updated. One that cannot be moved is still superseded.
        for name in plan.retired:
            with suppress(OSError):
                _move_to_journal(store, name, self._journal)
        store.refresh(plan.list_names())

    def _plan_thread(self, thread_id: str, appender: _ThreadAppender | None, plan: Plan) -> Columns:
        """Record the locations of a thread's files in `plan`, and return the new values of its index row."""
        store, local = self._store, self._threads.get(thread_id)
        names, updated, plan.rows[thread_id] = {}, 0, None
        if local:
            names = {rollout.id: rollout.name for rollout in (*local.rollouts, local.current)}
            current, directory = local.current.name, local.directory
            updated = (store.root / current).stat().st_mtime_ns // 1_000_000
            plan.rows[thread_id] = store.database.get_columns(
                thread_id, self._build_columns(current, directory, updated)
            )
        if appender:
            if names.get(appender.rollout_id, appender.name) != appender.name:
                plan.unpacked.add(appender.rollout_id)
            # Codex's file scan would list a replaced rollout as a second thread, under its old directory.
            if local and appender.rollout_id != local.current.id and not store.find_dependent(local.current.id):
                plan.retired.append(names.pop(local.current.id))
            names[appender.rollout_id] = current = appender.name
            directory, plan.written[appender.rollout_id] = appender.directory, (appender.name, appender.old_size)
            # Codex sorts by this time, so a timestamp from the future would keep the session first.
            updated = max(updated, min(self._update.updated or clock.get_time_ms(), clock.get_time_ms()))
            self._change.set_mtime(_resolve_path(store, current), updated * 1_000_000)
        if self._archived != self._was_archived:
            targets = {name: get_rollout_name(name, self._archived) for name in names.values()}
            plan.moves += [(name, target) for name, target in targets.items() if name != target]
            current = targets[current]
        return self._build_columns(current, directory, updated)

    def _build_columns(self, name: str, directory: str, updated: int) -> Columns:
        """Return the index columns for a thread's location and sort order."""
        path = self._store.root.absolute() / name.removesuffix(ZSTD_SUFFIX)
        archived, seconds = name.startswith(ARCHIVE_DIRECTORY), updated // 1000
        times = {"updated_at": seconds, "updated_at_ms": updated, "recency_at": seconds, "recency_at_ms": updated}
        state = {"archived": archived, "archived_at": seconds if archived else None}
        return {"rollout_path": str(path), "cwd": directory, **state, **times}

    def _build_cursor(self, threads: list[Thread]) -> Cursor:
        if any(appender.local_only_ids for appender in self._appenders.values()):
            return None  # unexported lines may now precede the imported ones, and only a full read finds them
        for thread in threads:
            if appender := self._appenders.get(thread.id):
                self._cursor.save_position(self._store, thread, appender.position)
        self._cursor.labels = {record.id: record.digest for record in reader.read_labels(self._store, threads[0])}
        return msgspec.to_builtins(self._cursor)


def _replace_thread_id(record: Record, old: str, new: str) -> Record:
    """Replace the thread id `old` with `new`. Message text is unaffected, because its quotes are escaped."""
    body = record.body
    for key in ("thread_id", "session_id"):
        body = body.replace(f'"{key}":"{old}"'.encode(), f'"{key}":"{new}"'.encode())
    return msgspec.structs.replace(record, body=body)
