"""Read a session's rows as records: all of them, or those that changed since a cursor.

Rows change in place, nearly always among the last few messages. So a cursor has the digests of those, and one checksum
for the stable messages before them. If a stable message has changed, the whole session is read.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from git_agentsync.adapters.common import records, transaction
from git_agentsync.adapters.common.notices import redact_notices
from git_agentsync.adapters.common.records import digest_of
from git_agentsync.adapters.sqlite.database import Database, Dialect, Row, quote_identifier
from git_agentsync.adapters.sqlite.format import (
    MAIN,
    MESSAGES,
    SESSIONS,
    TODOS,
    Head,
    Message,
    SidePaths,
    decode_message,
    encode_message,
    get_original_id,
    get_side_paths,
    parse_object,
    parse_part,
    rewrite_references,
)
from git_agentsync.adapters.sqlite.store import Member, list_members
from git_agentsync.core.model import MAX_RECORD, Record
from git_agentsync.core.session import Cursor, End, FileBudget, Reading
from git_agentsync.errors import RETRY_HINT, AgentsyncError, ConcurrentWrite, Damaged, Deferred
from git_agentsync.util import rawjson

# These parts refer to a snapshot store that is not synced. Undoing one without its snapshot would damage the files.
LOCAL_PARTS = ("patch", "snapshot")
TODO_COLUMNS = ("content", "status", "priority")
_LAYOUT_COLUMNS = ("session_id", "message_id", "sequence", "data")
# Digests exclude these fields: an import resets the first two, and ZCode derives the third on demand.
_UNVERSIONED = ("path", "time", "anchor")

_RECENT_COUNT = 4


def _compute_digest(message: Message, paths: SidePaths) -> str:
    """Return a digest that is independent of the machine, the message's position and the paths of its side files."""
    data = {field: value for field, value in message.data.items() if field not in _UNVERSIONED}
    pieces = [rawjson.dumps(data, sort_keys=True)]
    for part in message.parts:
        pieces += part.row["id"].encode(), paths.relocate(part.data, "/")
    return digest_of(b"\n".join(pieces))


def compute_stored_digest(dialect: Dialect, record: Record) -> str:
    """Return the digest of a segment's record without its local fields, some of which release 1.0 exported."""
    if record.stream != MESSAGES:
        return record.digest
    head, message = decode_message(record.body)
    dialect.strip_local_fields(message.data)
    side_paths = get_side_paths(head.directory or str(dialect.data_directory), dialect.side_directories)
    return _compute_digest(message, side_paths)


def restore_lost_parts(dialect: Dialect, record: Record, stored: Record) -> Record:
    """Return the message `record` with the parts of its synced version `stored` that the agent did not remove."""
    (head, message), (stored_head, stored_message) = decode_message(record.body), decode_message(stored.body)
    parts = {part.row["id"]: part for part in message.parts}
    stored_parts = {part.row["id"]: part for part in stored_message.parts if part.kind not in LOCAL_PARTS}
    if lost_ids := stored_parts.keys() - parts.keys():
        with dialect.connections.open_snapshot() as db:
            lost_ids.difference_update(dialect.get_removed_part_ids(db))
    if not lost_ids:
        return record
    directory = str(dialect.data_directory)
    stored_paths = get_side_paths(stored_head.directory or directory, dialect.side_directories)
    for part_id in lost_ids:
        parts[part_id] = replace(part := stored_parts[part_id], data=stored_paths.relocate(part.data, directory))
    message.parts = [parts[part_id] for part_id in stored_parts | parts if part_id in parts]
    body = encode_message(message, head.session, head.schema, head.directory or (stored_head.directory and directory))
    digest = _compute_digest(message, get_side_paths(directory, dialect.side_directories))
    return replace(record, body=body, digest=digest, time=max(record.time, stored.time))


class Transcript:
    """The stored messages of one row of the session table."""

    def __init__(self, dialect: Dialect, db: Database, session_id: str) -> None:
        self._dialect, self._db, self.id = dialect, db, session_id
        self._side_paths = get_side_paths(str(dialect.data_directory), dialect.side_directories)

    @cached_property
    def row(self) -> Row:
        """The session's columns, or {} if it is not stored yet."""
        return next(iter(self._db.query_rows("select * from session where id = ?", self.id)), {})

    @cached_property
    def positions(self) -> dict[str, int | None]:
        """Every stored message, in the agent's order."""
        dialect = self._dialect
        query = f"select id, {dialect.position} from message where session_id = ? order by {dialect.message_order}"
        return dict(self._db.execute(query, [self.id]))

    @cached_property
    def revert(self) -> Row:
        return rawjson.parse_object(str(self.row.get("revert") or "{}")) or {}

    @cached_property
    def live(self) -> list[str]:
        ids = list(self.positions)
        return self._dialect.get_live_ids(ids, self.revert) if self.revert else ids

    @cached_property
    def hidden(self) -> set[str]:
        return self.positions.keys() - self.live if self.revert else set()

    @cached_property
    def complete_count(self) -> int:
        """The number of live messages before the unfinished tail, which is being written or was interrupted."""
        complete = len(self.live)
        for index in reversed(range(complete)):
            if message := self.load_message(self.live[index]):
                if message.from_assistant and message.finished:
                    break
                awaits_summary = self._dialect.awaits_summary(message)
                if message.from_assistant or awaits_summary or not message.parts:
                    complete = index
                if message.from_assistant and not awaits_summary:
                    break
        return complete

    def is_running(self, listed_id: str) -> bool:
        """Return whether the agent is still writing the tail. A process started after the tail began is not."""
        if self.complete_count == len(self.live):
            return False
        start_time = self._db.query_value(
            "select time_created from message where id = ?", self.live[self.complete_count]
        )
        return self._dialect.has_run_since(self._db, listed_id, start_time)

    def get_abandoned_ids(self) -> Iterable[str]:
        return self._dialect.get_abandoned_ids(self._db, self.id, list(self.positions), self.revert)

    def read_todos(self) -> list[Row]:
        query = f"select {', '.join(TODO_COLUMNS)} from todo where session_id = ? order by position"
        return self._db.query_rows(query, self.id)

    def load_message(self, message_id: str) -> Message | None:
        """Return a message without its local fields, or None if it or one of its parts is not a JSON object.

        Exported without that part, it would replace the complete message on other machines.
        """
        ((row, data),) = self._select_rows("message", message_id)
        try:
            parts = (parse_part(*part_row) for part_row in self._select_rows("part", message_id))
            message = Message(row, parse_object(data), [part for part in parts if part.kind not in LOCAL_PARTS])
        except ValueError:
            return None
        self._dialect.strip_local_fields(message.data)
        for part in message.parts if message.data.get("synthetic") else ():  # as ZCode stores the output of hooks
            part.data = redact_notices(part.data)
        return message

    def compute_digest(self, message: Message) -> str:
        return _compute_digest(message, self._side_paths)

    def encode_body(self, message: Message, name: str, schema: int) -> bytes:
        has_side_paths = any(self._side_paths.occur_in(part.data) for part in message.parts)
        return encode_message(message, name, schema, self._side_paths.directory if has_side_paths else "")

    def _select_rows(self, table: str, value: str) -> list[tuple[Row, bytes]]:
        """Return rows and their data, without the columns that hold only their default."""
        query, names, optional = self._queries[table]
        rows = []
        for cells in self._db.execute(query, [value]):
            row = dict(zip(names, cells))  # noqa: B905 (the last cell is the data)
            for name, default in optional:
                if row[name] is None or str(row[name]) == default:
                    del row[name]
            rows.append((row, cells[-1] or b""))
        return rows

    @cached_property
    def _queries(self) -> dict[str, tuple[str, list[str], list[tuple[str, str | None]]]]:
        queries = {}
        for table, condition in ("message", "id = ?"), ("part", f"message_id = ? order by {self._dialect.part_order}"):
            columns = {
                name: column for name, column in self._db.get_columns(table).items() if name not in _LAYOUT_COLUMNS
            }
            optional = [
                (name, column.default and column.default.strip("'"))
                for name, column in columns.items()
                if not (column.required or column.key)
            ]
            query = (
                f"select {', '.join(map(quote_identifier, columns))}, cast(data as blob) from {table} where {condition}"
            )
            queries[table] = query, list(columns), optional
        return queries


class MemberCursor(Struct, omit_defaults=True):
    """The read position in one row of the session table."""

    change_token: str = ""  # empty while a running call is withheld
    stable_count: int = field(default=0, name="settled")  # messages that `checksum` covers
    checksum: str = ""
    logged: int | None = None
    recent: dict[str, str] = field(default_factory=dict)
    part_ids: dict[str, list[str]] = field(default_factory=dict)  # of each message in `recent`
    unreadable: list[str] = field(default_factory=list)


class SessionCursor(Struct):
    members: dict[str, MemberCursor]
    labels: dict[str, str]
    files: dict[str, str]


def parse_cursor(cursor: Cursor) -> SessionCursor | None:
    try:
        return msgspec.convert(cursor, SessionCursor)
    except msgspec.ValidationError:
        return None


def read_session(dialect: Dialect, session_id: str, cursor: Cursor, budget: FileBudget | None) -> Reading:
    """Return a reading whose records come from one snapshot, which is held only while they are iterated."""
    start, members = parse_cursor(cursor), []
    if start:
        with dialect.connections.open_snapshot() as db:
            dialect.require_usable(db, session_id)
            reader = Reader(dialect, db, session_id, start)
            start, members = start if reader.is_cursor_valid() else None, reader.members

    def generate_records() -> Generator[Record, None, End]:
        with dialect.connections.open_snapshot() as db:
            dialect.require_usable(db, session_id)
            reader = Reader(dialect, db, session_id, start)
            if start and reader.members != members and not reader.is_cursor_valid():
                raise ConcurrentWrite(dialect.label)
            return (yield from reader.read_records(budget))

    return Reading(start is None, generate_records())


class Reader:
    def __init__(self, dialect: Dialect, db: Database, session_id: str, start: SessionCursor | None) -> None:
        self._dialect, self._db, self._id = dialect, db, session_id
        self.members = list_members(dialect, db, session_id)
        if not self.members:
            raise Deferred("the session was deleted meanwhile", RETRY_HINT)
        self._transcripts = {member.id: Transcript(dialect, db, member.id) for member in self.members}
        self._schema = db.get_migration(dialect.migration_table)
        self._is_full_read, self._end = start is None, End()
        self._sums: dict[str, int] = {}
        self.cursor = start or SessionCursor({}, {}, {})

    def is_cursor_valid(self) -> bool:
        """Return whether the messages that the cursor treats as stable are unchanged."""
        cursors = self.cursor.members
        return self._id in cursors and all(
            self._is_member_cursor_valid(member, cursors[member.id]) for member in self.members if member.id in cursors
        )

    def skip_to_end(self) -> None:
        """Move the cursor past everything, looking only at the last messages of the sessions that changed."""
        for member in self._list_changed_members():
            self.cursor.members[member.id] = MemberCursor(
                stable_count=max(0, self._transcripts[member.id].complete_count - _RECENT_COUNT)
            )
            self._read_changed_labels(member.id)
            deque(self._read_messages(member), maxlen=0)

    def read_records(self, budget: FileBudget | None) -> Generator[Record, None, End]:
        dialect, cursor, end = self._dialect, self.cursor, self._end
        changed, side_file_names = self._list_changed_members(), dict.fromkeys(cursor.files)
        yield from [self._build_session_record(member.id) for member in changed if member.id not in cursor.members]
        for member in changed:
            yield from self._read_changed_labels(member.id)
            for message, record in self._read_messages(member):
                yield record
                for part in message.parts:
                    side_file_names.update(dict.fromkeys(dialect.find_side_files(self._db, self._id, part.data)))
        yield from records.side_files(
            self._resolve_side_files(side_file_names),
            cursor.files,
            skipped=end.skipped,
            budget=budget,
            essential=dialect.essential_files,
        )
        for transcript in self._transcripts.values():
            hint = "the other messages are synced; a machine with an intact copy restores it with its next merge"
            end.skipped += [
                Damaged(f"its message {name} is not valid JSON", hint)
                for name in cursor.members[transcript.id].unreadable
            ]
            if self._is_full_read:
                # A message that was reverted and then restored may have been backdated only one of those times.
                visible_ids = {get_original_id(name) for name in transcript.positions if name not in transcript.hidden}
                end.dropped += [
                    (MESSAGES, name)
                    for name in map(get_original_id, transcript.get_abandoned_ids())
                    if name not in visible_ids
                ]
        end.cursor = msgspec.to_builtins(cursor)
        return end

    def _list_changed_members(self) -> list[Member]:
        tokens = {session_id: cursor.change_token for session_id, cursor in self.cursor.members.items()}
        return [
            member for member in self.members if member.id == self._id or tokens.get(member.id) != member.change_token
        ]

    def _get_portable_id(self, session_id: str) -> str:
        return MAIN if session_id == self._id else session_id

    def _build_session_record(self, session_id: str) -> Record:
        row = self._transcripts[session_id].row
        parent = MAIN if session_id == self._id else self._get_portable_id(row["parent_id"])
        columns = {name: row[name] for name in self._dialect.session_columns if row.get(name) is not None}
        return Record(SESSIONS, self._get_portable_id(session_id), rawjson.dumps(Head(columns, parent, self._schema)))

    def _read_changed_labels(self, session_id: str) -> list[Record]:
        transcript = self._transcripts[session_id]
        labels = [records.label(f"{TODOS}/{self._get_portable_id(session_id)}", transcript.read_todos())]
        if session_id == self._id:
            for name, columns in self._dialect.label_columns.items():
                time = transcript.row.get(self._dialect.label_times.get(name, "")) or 0
                labels.append(records.label(name, {column: transcript.row.get(column) for column in columns}, time))
        changed = [record for record in labels if self.cursor.labels.get(record.id) != record.digest]
        self.cursor.labels.update((record.id, record.digest) for record in changed)
        return changed

    def _read_messages(self, member: Member) -> Iterator[tuple[Message, Record]]:
        transcript, before = self._transcripts[member.id], self.cursor.members.get(member.id, MemberCursor())
        complete, running, is_main = transcript.complete_count, transcript.is_running(self._id), member.id == self._id
        after = MemberCursor("" if running else member.change_token, max(before.stable_count, complete - _RECENT_COUNT))
        self._end.running |= running
        message_ids = transcript.live[before.stable_count : complete + 1 if running else None]
        after.unreadable = [message_id for message_id in before.unreadable if message_id not in message_ids]
        for index, message_id in enumerate(message_ids, before.stable_count):
            if (message := transcript.load_message(message_id)) is None:
                after.unreadable.append(message_id)
                continue
            # A compaction hides nothing of the listed conversation if it is unfinished, or a sub-agent's.
            compaction = is_main and index < complete and self._dialect.is_compaction(message)
            if is_main:
                ended = message.data.get("finish") != "tool-calls" if message.from_assistant else compaction
                self._end.unfinished = index >= complete or not ended
            if running and index == complete and not _truncate_to_answered(message):
                continue
            if self._dialect.compares_ids:
                message.row["id"] = get_original_id(message_id)
                rewrite_references(message, get_original_id)
            digest = transcript.compute_digest(message)
            if index >= after.stable_count:
                after.recent[message_id] = digest
                after.part_ids[message_id] = [part.row["id"] for part in message.parts]
            if before.recent.get(message_id) != digest:
                body = transcript.encode_body(message, self._get_portable_id(member.id), self._schema)
                if len(body) > MAX_RECORD:
                    raise AgentsyncError(f"one of its messages is over {MAX_RECORD >> 20} MiB", "ignore the session")
                time = max(row["time_updated"] for row in (message.row, *(part.row for part in message.parts)))
                yield message, Record(MESSAGES, message.row["id"], body, digest, time, message.finished, compaction)
        after.logged = self._dialect.get_log_position(self._db, member.id)
        after.checksum = self._compute_checksum(transcript, after)
        self.cursor.members[member.id] = after

    def _is_member_cursor_valid(self, member: Member, cursor: MemberCursor) -> bool:
        transcript = self._transcripts[member.id]
        if any(name not in transcript.positions or transcript.load_message(name) for name in cursor.unreadable):
            return False
        if any(self._may_have_lost_parts(message_id, cursor) for message_id in cursor.recent):
            return False
        if cursor.change_token == member.change_token:
            return True
        recent = set(transcript.live[cursor.stable_count :])
        if cursor.stable_count > transcript.complete_count or not cursor.recent.keys() <= recent:
            return False
        if cursor.logged is not None:
            changed_ids = self._dialect.get_changes_since(self._db, member.id, cursor.logged)
            if changed_ids is None or not changed_ids <= recent:
                return False
        return cursor.checksum == self._compute_checksum(transcript, cursor)

    def _may_have_lost_parts(self, message_id: str, cursor: MemberCursor) -> bool:
        part_ids = set(self._db.query_column("select id from part where message_id = ?", message_id))
        return message_id not in cursor.part_ids or not part_ids.issuperset(cursor.part_ids[message_id])

    def _compute_checksum(self, transcript: Transcript, cursor: MemberCursor) -> str:
        """Hash the ids of the stable messages and, if the agent keeps no change log, the update times of their rows."""
        times = 0
        if cursor.logged is None:
            if transcript.id not in self._sums:
                self._sums[transcript.id] = self._sum_update_times("session_id", "session_id", transcript.id)
            recent = (
                self._sum_update_times("id", "message_id", message_id)
                for message_id in transcript.live[cursor.stable_count :]
            )
            times = self._sums[transcript.id] - sum(recent)
        return records.digest_of(rawjson.dumps([transcript.revert, transcript.live[: cursor.stable_count], times]))

    def _sum_update_times(self, message_column: str, part_column: str, value: str) -> int:
        term = "select coalesce(sum(time_updated % 1000000007 + 1), 0) from"
        query = f"select ({term} message where {message_column} = ?) + ({term} part where {part_column} = ?)"
        return int(self._db.query_value(query, value, value))

    def _resolve_side_files(self, names: Iterable[str]) -> Iterator[tuple[str, Path]]:
        """Yield the files that can be synced. Every name enters the cursor, so each read retries a skipped file."""
        for name in names:
            self.cursor.files.setdefault(name, "")
            try:
                yield name, transaction.inside(self._dialect.data_directory, name)
            except AgentsyncError:
                cause = f"{self._dialect.data_directory / name} is reached through a link, and was left out"
                self._end.skipped.append(AgentsyncError(cause, "replace the link with what it points to"))


def _truncate_to_answered(message: Message) -> bool:
    """Truncate a running step after its last answered call, and return whether any part remains."""
    parts = list(takewhile(lambda part: not part.unanswered, message.parts))
    while parts and parts[-1].kind != "tool":
        parts.pop()
    message.parts = parts
    return bool(parts)
