"""Apply an update, or roll one back, in a single short transaction.

Side files are written first, so a session never refers to a missing file.
"""

import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from git_agentsync.adapters.common import records, transaction
from git_agentsync.adapters.common.ordering import weave
from git_agentsync.adapters.common.records import digest_of
from git_agentsync.adapters.sqlite.batch import Batch, build_id_conflict_error, undo_write, write_journal
from git_agentsync.adapters.sqlite.database import Database, Dialect, Row, RowsByTable
from git_agentsync.adapters.sqlite.format import (
    MAIN,
    MESSAGES,
    SESSIONS,
    TODOS,
    Backdater,
    Message,
    decode_head,
    decode_message,
    get_side_paths,
    parse_object,
    rewrite_references,
)
from git_agentsync.adapters.sqlite.reader import LOCAL_PARTS, TODO_COLUMNS, Reader, Transcript, parse_cursor
from git_agentsync.adapters.sqlite.store import (
    Member,
    SchemaValidator,
    compute_change_token,
    describe_session,
    is_listed,
    list_members,
)
from git_agentsync.core.model import Origin, Record
from git_agentsync.core.session import Append, Create, LocalSession, Place, Update, Written
from git_agentsync.errors import RETRY_HINT, ConcurrentWrite, Damaged, Deferred
from git_agentsync.util import clock, paths, rawjson
from git_agentsync.util.watch import get_change_token

_MESSAGE_FIELD = re.compile(r"parentID|tail_start_id|(?:m|\w+M)essageI[dD]s?")
_SESSION_FIELD = re.compile(r"(?:s|\w+S)essionI[dD]")

_PLAIN_ID = re.compile(r"[\w-]+", re.ASCII)


class _IdMapper:
    """Adds one suffix to every id of a copy, because ids are unique in the whole database.

    A suffix preserves the order of ids, and needs no table of the ids in later records.
    """

    def __init__(self, source_id: str, session_id: str) -> None:
        self._suffix = "" if source_id == session_id else digest_of(session_id.encode())[:8]
        self._sessions = {MAIN: session_id, source_id: session_id}

    def map_session_id(self, name: str) -> str:
        return self._sessions.setdefault(name, name + self._suffix)

    def map_row_id(self, row_id: str) -> str:
        return row_id + self._suffix

    def rewrite_message(self, message: Message) -> None:
        if not self._suffix:
            return
        message.data = self._rewrite_ids(message.data)
        for part in message.parts:
            part.row["id"] = self.map_row_id(part.row["id"])
            part.data = rawjson.dumps(self._rewrite_ids(parse_object(part.data)))

    def _rewrite_ids(self, value: Any, field: str = "") -> Any:
        """Map ids by the name of their field. Providers' ids look similar and are kept, as is a tool's input."""
        if isinstance(value, dict):
            return {name: item if name == "input" else self._rewrite_ids(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._rewrite_ids(item, field) for item in value]
        if isinstance(value, str) and _MESSAGE_FIELD.fullmatch(field):
            return self.map_row_id(value)
        if isinstance(value, str) and _SESSION_FIELD.fullmatch(field):
            return self._sessions.get(value, value)
        return value


def _localize_message(dialect: Dialect, message: Message, source_directory: str, origin: Origin, place: Place) -> None:
    """Remove permissions from `message` and make its paths local. `source_directory` held its side files."""
    dialect.strip_local_fields(message.data)
    if location := rawjson.as_dict(message.data.get("path")):
        if location.get("cwd") == origin.directory:
            location["cwd"] = place.directory
        else:
            location["cwd"] = paths.relocate_path(str(location.get("cwd")), origin.root, place.root) or place.directory
        location["root"] = place.root
    if not message.finished and (times := rawjson.as_dict(message.data.get("time"))):
        # The step is not running on this machine, and must not look as if it were.
        times["completed"] = times.get("created")
    if source_directory:
        for part in message.parts:
            part.data = get_side_paths(source_directory, dialect.side_directories).relocate(
                part.data, str(dialect.data_directory)
            )


def _set_creation_time(data: Row, created: int, now: int) -> None:
    """Set a message's creation time to `created`, preserving its duration as far as `now` allows."""
    times = rawjson.as_dict(data.get("time"))
    if isinstance(times.get("completed"), int) and isinstance(times.get("created"), int):
        times["completed"] = max(created, min(times["completed"] + created - times["created"], now))
    times["created"] = created


def compute_positions(
    stored: Sequence[str], order: Sequence[str], positions: Mapping[str, int | None], upper_bound: int | None
) -> dict[str, int]:
    """Return the fewest new positions that make positions increase along `order` and stay below `upper_bound`."""
    if stored == order:
        return {}
    prefix_length = next(
        (index for index, (old, new) in enumerate(zip(stored, order, strict=False)) if old != new), len(stored)
    )
    prefix_length = min(prefix_length, len(order))
    # A row without a position sorts last, so it cannot stay as it is in front of others.
    while prefix_length and positions[order[prefix_length - 1]] is None:
        prefix_length -= 1
    moved: dict[str, int] = {}
    previous = (positions[order[prefix_length - 1]] or 0) if prefix_length else -1
    for message_id in order[prefix_length:]:
        previous = moved[message_id] = max(positions[message_id] or 0, previous + 1)
    for message_id in reversed(order):
        if upper_bound is None or moved.get(message_id, positions[message_id] or 0) < upper_bound:
            break
        upper_bound = moved[message_id] = upper_bound - 1
    return {message_id: position for message_id, position in moved.items() if position != positions[message_id]}


class _SessionDraft:
    """The pending changes to one row of the session table and to its messages."""

    def __init__(self, transcript: Transcript, columns: Row) -> None:
        self.transcript, self.is_new, self.columns = transcript, not transcript.row, columns
        self.positions = dict(transcript.positions)
        self.last_position = max(filter(None, self.positions.values()), default=0) if self.positions else -1
        self.received_ids: dict[str, None] = {}
        self.removed: set[str] = set()
        self.usage: dict[str, Row] = {}  # of each message that is written
        self.prompt: Row = {}


class _WritePlan:
    """Compares the records of an update with the store, and stages the differences in a batch. Takes no write lock."""

    def __init__(self, dialect: Dialect, db: Database, update: Update, change: transaction.Change) -> None:
        self._dialect, self._db, self._update, self._change = dialect, db, update, change
        self._validator = SchemaValidator(dialect, db, update.force_schema)
        self._id_mapper = _IdMapper(update.source_id, update.place.id)
        self._drafts: dict[str, _SessionDraft] = {}
        self._dropped: set[str] = set()
        self._backdate: Backdater | None = None
        self._labels: dict[str, Record] = {}
        self._now = clock.get_time_ms()
        self._by_time = dialect.position == "time_created"
        self._has_part_sequence = "sequence" in db.get_columns("part")
        self.batch = Batch(db, self._validator)
        self.files: dict[str, Path] = {}
        self.notes: list[str] = []
        self.has_unexported = False  # the store has messages that have not been exported

    def stage_changes(self, members: list[Member]) -> None:
        self._drafts = {
            member.id: _SessionDraft(Transcript(self._dialect, self._db, member.id), {}) for member in members
        }
        if self._dialect.compares_ids:
            self._backdate = Backdater((name for draft in self._drafts.values() for name in draft.positions), self._now)
        self._dropped = {self._get_stored_id(name) for stream, name in self._update.dropped if stream == MESSAGES}
        try:
            for record in self._update.records:
                if record.stream == MESSAGES:
                    self._stage_message(record)
                elif record.stream == SESSIONS:
                    self._stage_session(record)
                elif record.stream == records.FILES:
                    self._stage_file(record)
                elif record.stream == records.LABELS:
                    self._labels[record.id] = record
            self._get_draft(MAIN)
            for name, record in self._labels.items():
                self._stage_label(name, record)
            for draft in self._drafts.values():
                self._stage_order(draft)
                self._stage_session_row(draft)
            self.batch.flush()
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise Damaged(f"one of its records is malformed ({type(error).__name__})") from None
        if isinstance(self._update, Create):
            self.notes += self._dialect.get_import_notes()
        self.notes += self._validator.forced_warnings

    def _get_draft(self, name: str) -> _SessionDraft:
        if (draft := self._drafts.get(self._id_mapper.map_session_id(name))) is None:
            raise Damaged("it has rows of a session that is not part of it")
        return draft

    def _get_stored_id(self, name: str) -> str:
        message_id = self._id_mapper.map_row_id(name)
        return self._backdate(message_id) if self._backdate else message_id

    def _stage_session(self, record: Record) -> None:
        session_id = self._id_mapper.map_session_id(record.id)
        if session_id in self._drafts:
            return
        if not _PLAIN_ID.fullmatch(session_id):
            raise Damaged("the id of one of its sub-agents is not a plain name")
        if self._db.query_value("select 1 from session where id = ?", session_id):
            raise build_id_conflict_error("session")
        head = decode_head(record.body)
        self._validator.check_source_migration(head.schema)
        columns = {name: head.row[name] for name in self._dialect.session_columns if name in head.row}
        columns["time_created"] = min(columns["time_created"], self._now)
        if record.id != MAIN:
            columns["parent_id"] = self._get_draft(head.session).transcript.id
        self._drafts[session_id] = _SessionDraft(Transcript(self._dialect, self._db, session_id), columns)

    def _stage_message(self, record: Record) -> None:
        head, message = decode_message(record.body)
        draft, message_id = self._get_draft(head.session), self._get_stored_id(record.id)
        if record.stale:
            draft.removed.add(message_id)
            return
        if message_id in draft.usage:
            self.batch.unstage("message", "id", message_id)
            self.batch.unstage("part", "message_id", message_id)
            del draft.usage[message_id]
        draft.received_ids[message_id] = None
        self._id_mapper.rewrite_message(message)
        if self._backdate:
            rewrite_references(message, self._backdate)
        _localize_message(self._dialect, message, head.directory, record.origin, self._update.place)
        transcript = draft.transcript
        if message_id in transcript.positions:
            existing = transcript.load_message(message_id)
            # A step that is unfinished here was created here, so it has more parts than were exported.
            is_local_longer = existing and not (existing.finished or record.finished)
            if existing and (
                is_local_longer or transcript.compute_digest(existing) == transcript.compute_digest(message)
            ):
                return
            self._delete_parts(message_id, {part.row["id"] for part in message.parts})
        elif message_id not in draft.positions:
            draft.last_position += 1
            draft.positions[message_id] = int(message.row["time_created"]) if self._by_time else draft.last_position
        self._validator.check_source_migration(head.schema)
        self._put_message(draft, message_id, message)

    def _put_message(self, draft: _SessionDraft, message_id: str, message: Message) -> None:
        session_id, position = draft.transcript.id, draft.positions[message_id]
        if self._by_time and position is not None:
            _set_creation_time(message.data, position, self._now)
        row = {**message.row, "session_id": session_id, "id": message_id, self._dialect.position: position}
        row["data"] = rawjson.dumps(message.data)
        self.batch.put("message", row)
        for index, part in enumerate(message.parts):
            row = {**part.row, "session_id": session_id, "message_id": message_id, "data": part.data}
            if self._has_part_sequence:
                row["sequence"] = index
            self.batch.put("part", row)
        draft.usage[message_id] = self._dialect.get_usage(message.data)
        if not message.from_assistant:
            draft.prompt = message.data

    def _delete_parts(self, message_id: str, kept_ids: set[str] | None = None) -> None:
        """Delete all parts of a message, or with `kept_ids` only the synced parts that are not in it."""
        kind = "case when json_valid(data) then json_extract(data, '$.type') end"
        for part_id, part_kind in self._db.execute(f"select id, {kind} from part where message_id = ?", [message_id]):
            if kept_ids is None or not (part_id in kept_ids or part_kind in LOCAL_PARTS):
                self.batch.delete("part", {"id": part_id, "message_id": message_id})

    def _stage_file(self, record: Record) -> None:
        path = transaction.inside(self._dialect.data_directory, record.id)
        directory, owner, *_ = record.id.split("/")
        if directory not in self._dialect.side_directories:
            raise Damaged("it has a file outside the directories of side files")
        # A file outside this session's own directories may belong to another session, so it is never replaced.
        if owner in self._drafts or not path.exists():
            with self._change.write(path) as file:
                file.write(records.file_content(record.body))
        self.files[record.id] = path

    def _stage_label(self, name: str, record: Record) -> None:
        value = rawjson.loads(record.body)
        kind, _, owner = name.partition("/")
        if kind == TODOS:
            self._stage_todos(self._get_draft(owner).transcript, value)
        elif name in self._dialect.label_columns:
            draft = self._get_draft(MAIN)
            columns = self._db.filter_columns(
                "session", {column: value[column] for column in self._dialect.label_columns[name]}
            )
            if not columns.items() <= draft.transcript.row.items():
                draft.columns |= columns
                if column := self._dialect.label_times.get(name):
                    draft.columns |= self._db.filter_columns("session", {column: min(record.time, self._now) or None})

    def _stage_todos(self, transcript: Transcript, todos: list[Row]) -> None:
        if todos == transcript.read_todos():
            return
        session_id = transcript.id
        for position in self._db.query_column("select position from todo where session_id = ?", session_id):
            if position not in range(len(todos)):
                self.batch.delete("todo", {"session_id": session_id, "position": position})
        for position, todo in enumerate(todos):
            row = {"session_id": session_id, "position": position, "time_created": self._now, "time_updated": self._now}
            self.batch.put("todo", row | {column: todo[column] for column in TODO_COLUMNS})

    def _stage_order(self, draft: _SessionDraft) -> None:
        transcript = draft.transcript
        if draft.removed & transcript.positions.keys():
            self.notes.append("it was compacted on two machines: one summary is kept, and the other's turns in full")
        if isinstance(self._update, Create) and draft.usage:
            # A soft-deleted session is restored. A summary that it never exported must not hide new turns.
            unexported = filter(None, map(transcript.load_message, transcript.positions.keys() - draft.received_ids))
            draft.removed |= {message.row["id"] for message in unexported if self._dialect.is_compaction(message)}
        draft.removed = ((draft.removed | self._dropped) & transcript.positions.keys()) - transcript.hidden
        for message_id in draft.removed:
            self._delete_parts(message_id)
            self.batch.delete("message", {"id": message_id})
        stored = [message_id for message_id in transcript.positions if message_id not in draft.removed]
        if isinstance(self._update, Append):
            order = stored + [message_id for message_id in draft.received_ids if message_id not in transcript.positions]
        else:
            order = weave(draft.received_ids, stored, kept=transcript.positions.keys() - draft.received_ids)
            self.has_unexported |= len(order) > len(draft.received_ids.keys() | transcript.hidden)
        self.has_unexported |= bool(draft.usage) and transcript.complete_count < len(transcript.live)
        hidden = transcript.hidden
        if restored_ids := hidden & draft.received_ids.keys():  # rewound here, but another machine built on them
            hidden = hidden - restored_ids.intersection(transcript.get_abandoned_ids())
        if transcript.revert and (order != stored or draft.removed or hidden != transcript.hidden):
            order, revert = self._dialect.hide_messages(order, hidden, transcript.revert)
            if revert != transcript.revert:
                draft.columns["revert"] = rawjson.dumps(revert).decode()
        # If messages are ordered by time, one from the future would hide every prompt typed before that time.
        upper_bound = self._now if self._by_time else None
        for message_id, position in compute_positions(stored, order, draft.positions, upper_bound).items():
            row: Row = {"id": message_id, self._dialect.position: position}
            if self._by_time and (data := rawjson.parse_object(self.batch.get_data("message", message_id))):
                _set_creation_time(data, position, self._now)
                row["data"] = rawjson.dumps(data)
            self.batch.update("message", row)

    def _stage_session_row(self, draft: _SessionDraft) -> None:
        dialect, update, session_id = self._dialect, self._update, draft.transcript.id
        stored = draft.transcript.row
        derived: Row = {}
        if draft.is_new or update.local is None or update.local.directory != update.place.directory:
            derived |= self._stage_rows(dialect.build_location_rows(self._db, update.place))
        if draft.is_new or draft.usage or draft.removed:
            updated = max(stored.get("time_updated", 0), update.updated) or self._now
            derived |= {"time_updated": min(updated, self._now), **self._compute_totals(draft, stored)}
        if draft.prompt:
            notes = self.notes if session_id == update.place.id else []
            place = replace(update.place, id=session_id)
            derived |= self._stage_rows(dialect.choose_model(self._db, place, draft.prompt, notes))
        row = draft.columns | self._db.filter_columns("session", derived)
        if draft.is_new:
            self.batch.put("session", row | {"id": session_id})
        elif changed := {name: value for name, value in row.items() if value != stored[name]}:
            self.batch.update("session", changed | {"id": session_id})

    def _compute_totals(self, draft: _SessionDraft, stored: Row) -> Row:
        totals: Counter[str] = Counter()
        for usage in filter(None, draft.usage.values()):
            totals.update(usage)
        for message_id in draft.removed | (draft.usage.keys() & draft.transcript.positions.keys()):
            if existing := draft.transcript.load_message(message_id):
                totals.subtract(self._dialect.get_usage(existing.data))
        return {column: max(0, (stored.get(column) or 0) + amount) for column, amount in totals.items()}

    def _stage_rows(self, rows: RowsByTable) -> Row:
        """Stage the rows that a session needs, and return its own columns. Shared rows survive a rollback."""
        columns = rows.pop("session", {})
        for table, row in rows.items():
            (self.batch.put if "session_id" in row else self.batch.ensure)(table, row)
        return columns


def write_session(dialect: Dialect, update: Update, journal: Path) -> Written:
    with dialect.connections.open_writer() as db, transaction.Change(journal) as change:
        db.execute("begin")
        plan = _WritePlan(dialect, db, update, change)
        members = _require_members(dialect, db, update.place.id)
        token = compute_change_token(members) if is_listed(dialect, db, update.place.id) else None
        if token != (update.local and update.local.change_token):
            raise ConcurrentWrite(dialect.label)
        plan.stage_changes(members)
        steps = plan.batch.list_steps()
        if not steps:
            change.commit()
            return _build_result(dialect, db, update, plan, members)
        db.execute("commit")
        try:
            change.commit()
            write_journal(db, steps, members, journal)
            db.execute("begin immediate")
            if _require_members(dialect, db, update.place.id) != members:
                raise ConcurrentWrite(dialect.label)
            plan.batch.apply()
            # Inside the transaction, so that neither the change token nor the cursor covers what the agent writes next.
            written = _build_result(dialect, db, update, plan, members)
            db.execute("commit")
        except Exception:
            db.rollback()
            transaction.rollback(journal)
            shutil.rmtree(journal, ignore_errors=True)
            raise
        return written


def rollback_write(dialect: Dialect, session: LocalSession, journal: Path) -> None:
    with dialect.connections.open_writer() as db:
        undo_write(db, journal, session.change_token, lambda: _require_members(dialect, db, session.id))


def _require_members(dialect: Dialect, db: Database, session_id: str) -> list[Member]:
    """Return the rows of the session table that may be changed, even if soft-deleted. Raise if they are in use."""
    dialect.require_usable(db, session_id)
    if db.query_value(f"select 1 from session s where id = ? and {dialect.owned_condition}", session_id):
        raise build_id_conflict_error("session")
    members, label = list_members(dialect, db, session_id), dialect.label
    if members and dialect.is_open(db, session_id):
        raise Deferred(f"the session is in use in {label}", f"let its turn end or close {label}; {RETRY_HINT}")
    return members


def _build_result(dialect: Dialect, db: Database, update: Update, plan: _WritePlan, before: list[Member]) -> Written:
    """Return the result of a write. It has no cursor if one at the end would skip unexported rows."""
    session, start = describe_session(dialect, db, update.place.id, update.place.root), parse_cursor(update.cursor)
    exported_tokens = (
        {name: cursor.change_token for name, cursor in start.members.items() if not cursor.unreadable} if start else {}
    )
    has_unread_rows = update.cursor is not None and any(
        exported_tokens.get(member.id) != member.change_token for member in before
    )
    if plan.has_unexported or has_unread_rows:
        return Written(session, None, plan.notes)
    reader = Reader(dialect, db, session.id, start)
    reader.skip_to_end()
    reader.cursor.files |= dict.fromkeys(update.unsent_files, "")
    reader.cursor.files.update((name, get_change_token(path.stat())) for name, path in plan.files.items())
    return Written(session, msgspec.to_builtins(reader.cursor), plan.notes)
