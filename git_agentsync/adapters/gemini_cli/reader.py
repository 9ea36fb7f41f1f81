"""Replay a session's log, and read the session as records."""

import itertools
import os
import zlib
from collections.abc import Generator, Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct, field

from git_agentsync.adapters.common import parts, records
from git_agentsync.adapters.common.notices import may_contain_notice, remove_notice_parts
from git_agentsync.adapters.common.records import digest_of
from git_agentsync.adapters.gemini_cli import format
from git_agentsync.adapters.gemini_cli.format import (
    ANNOTATION_KEY,
    CHATS,
    ESSENTIAL_FILES,
    Json,
    find_shared_outputs,
    list_side_files,
)
from git_agentsync.adapters.gemini_cli.store import ProcessSnapshot, Store
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.lines import Offset, load_cursor
from git_agentsync.core.model import MAX_RECORD, Record
from git_agentsync.core.session import Cursor, End, FileBudget, LocalSession, Reading
from git_agentsync.errors import AgentsyncError
from git_agentsync.util import clock, rawjson
from git_agentsync.util.watch import get_change_token


class Kind(Enum):
    LOCAL = auto()  # a notice, the workspace description, or a message that a resume regenerates
    PROMPT = auto()
    RESPONSE = auto()
    MODEL = auto()


class Entry(Struct, gc=False):
    """The metadata of one message, without its body."""

    id: str
    kind: Kind = Kind.LOCAL
    transient: bool = True  # Gemini removes it automatically, so its removal is not a rewind
    start: int = -1
    end: int = -1
    index: int | None = None  # its index in the line's list of messages, if the line is not the message itself
    time: int = 0
    calls: int = 0
    answered: int = 0
    generated: bool = False  # it came from the model, so it is not a copy
    fingerprint: int = 0  # of its opening text
    original: str | None = None  # for a copy, the prompt that began the turn it was copied from; empty if none

    @property
    def progress(self) -> tuple[int, int]:
        """The counts of calls and of results. Gemini rewrites the message as its calls are made and answered."""
        return self.calls, self.answered

    @property
    def digest(self) -> str:
        """The version of its record. It excludes the content, which a resume reformats and an import relocates."""
        return f"{self.calls}/{self.answered}" if self.kind is Kind.MODEL else ""


class Compression(Struct, gc=False):
    id: str
    members: list[Entry]


class FullReplayRequired(Exception):
    """A line refers to a message before the replayed part of the log."""


def parse_entry(message: Json, start: int = -1, end: int = -1, index: int | None = None) -> Entry:
    kind, all_parts = message.get("type"), parts.parts(message.get("content"))
    entry = Entry(
        message["id"], start=start, end=end, index=index, time=clock.parse_timestamp(message.get("timestamp"))
    )
    content = all_parts[1:] if kind == "user" and format.starts_with_context(all_parts) else all_parts
    if content and (text := rawjson.as_str(content[0].get("text"))):
        entry.fingerprint = _compute_fingerprint(text)
    if kind == "gemini":
        calls = format.get_tool_calls(message)
        if content or calls or message.get("thoughts"):
            entry.kind, entry.transient, entry.generated = Kind.MODEL, False, "model" in message
            entry.calls, entry.answered = len(calls), len([call for call in calls if call.get("result")])
    elif kind == "user" and remove_notice_parts(content) and not entry.id.endswith("_response"):
        entry.kind = Kind.RESPONSE if parts.fields(content, "functionResponse") else Kind.PROMPT
        entry.transient = format.is_ignored("".join([rawjson.as_str(part.get("text", "[")) for part in all_parts]))
    return entry


class History:
    """Replays a log into the messages that Gemini would load and the records to sync. Keeps offsets, never bodies.

    Gemini's removals of messages look alike, but have different meanings:

    - An explicit removal of the last messages is a rewind or a cancelled request. Those turns are dropped.
    - A removal of everything before a run of new messages is a compression. The new messages, a summary and copies of
      the recent turns, become one record, and the turns that it hides remain records.
    - Any other removal, and any edit to content or order, is Gemini's own maintenance and changes no record. That
      includes a full message list that lacks the last messages: a second window that never saw them writes the same.
    """

    def __init__(self, transient_ids: Iterable[str] | None = None) -> None:
        """Start a replay. To replay only the rest of a log, pass the `transient_ids` of the part before it."""
        self.partial = transient_ids is not None
        self.live = {entry_id: Entry(entry_id) for entry_id in transient_ids or ()}  # what Gemini would load, in order
        self.records: dict[str, Entry | Compression] = {}
        self.dropped: set[str] = set()
        self.metadata: Json = {}
        self._copies: dict[str, Entry] = {}

    def apply(self, line: Json, start: int = -1, end: int = -1) -> None:
        if format.is_message(line):
            self._add_entry(parse_entry(line, start, end))
        elif isinstance(line.get("$rewindTo"), str):
            self._apply_rewind(line["$rewindTo"])
        elif isinstance(line.get("$patch"), dict):
            self._apply_patch(line["$patch"], rawjson.as_dict(line.get(ANNOTATION_KEY)))
        elif isinstance(line.get("$set"), dict):
            self._apply_set(line["$set"], rawjson.as_dict(line.get(ANNOTATION_KEY)), start, end)
        elif "sessionId" in line and "projectHash" in line:
            self._require_full_replay()
            for entry in self._parse_fields(line, start, end):
                self._add_entry(entry)

    def get_unfinished_entries(self) -> list[Entry]:
        """Return the last records if they are an unanswered call, or a compression that is half written."""
        tail: list[Entry] = []
        for record in reversed(self.records.values()):
            if isinstance(record, Compression):
                break
            if not tail and record.answered < record.calls and record.generated:
                return [record]
            if tail and tail[0].kind is Kind.MODEL and tail[0].fingerprint == _ACKNOWLEDGEMENT_FINGERPRINT:
                return [record, *tail]
            if record.generated:
                break
            tail.insert(0, record)
        return []

    def _require_full_replay(self) -> None:
        if self.partial:
            raise FullReplayRequired

    def _add_entry(self, entry: Entry) -> None:
        entry = self.live[entry.id] = self._copies.get(entry.id, entry)
        if entry.kind is not Kind.LOCAL and entry.original is None:
            self.records[entry.id] = entry
            self.dropped.discard(entry.id)

    def _parse_fields(self, fields: Json, start: int, end: int) -> list[Entry]:
        self.metadata.update(
            {field_name: fields[field_name] for field_name in ("startTime", "summary") if field_name in fields}
        )
        messages = enumerate(rawjson.as_list(fields.get("messages")))
        return [parse_entry(message, start, end, index) for index, message in messages if format.is_message(message)]

    def _apply_set(self, fields: Json, annotation: Json, start: int, end: int) -> None:
        entries = self._parse_fields(fields, start, end)
        if "compression" in annotation:
            for entry in entries:
                entry.original = rawjson.as_str(rawjson.as_dict(annotation.get("originals")).get(entry.id))
            self.live = {entry.id: entry for entry in entries}
            self._add_compression(annotation["compression"], entries)
        elif isinstance(fields.get("messages"), list):
            self._require_full_replay()
            for entry in entries:
                if entry.id not in self.live or entry.progress > self.live[entry.id].progress:
                    self._add_entry(entry)
            self._remove_messages(self.live.keys() - {entry.id for entry in entries}, explicit=False)
            _move_to_end(self.live, [entry.id for entry in entries])

    def _apply_patch(self, patch: Json, annotation: Json) -> None:
        removed = set(_parse_ids(patch.get("removeIds")))
        if annotation:
            self._require_full_replay()
            self._discard_messages(removed)
            for entry_id in _parse_ids(annotation.get("leftOut")):
                self.records.pop(entry_id, None)
            _move_to_end(self.records, _parse_ids(annotation.get("order")))
        elif removed:
            if not removed <= self.live.keys():
                self._require_full_replay()
            self._remove_messages(
                removed,
                _parse_ids([rawjson.as_dict(update).get("id") for update in rawjson.as_list(patch.get("updates"))]),
            )
        _move_to_end(self.live, _parse_ids(patch.get("orderIds")))

    def _apply_rewind(self, target: str) -> None:
        if target not in self.live or self.live[target].start < 0:
            self._require_full_replay()
        if target in self.live:
            self._remove_messages({target, *itertools.takewhile(target.__ne__, reversed(self.live))})
        else:
            self.live.clear()  # Gemini does the same, but the log is damaged and nobody chose to rewind

    def _remove_messages(self, removed: set[str], edited: Iterable[str] = (), explicit: bool = True) -> None:
        """Remove messages, and infer from those that remain whether this is a rewind, a compression or neither."""
        if all(self.live[entry_id].transient for entry_id in removed if entry_id in self.live):
            self._discard_messages(removed)
            return
        entries = [entry for entry in self.live.values() if entry.kind is not Kind.LOCAL]
        removed_indexes = [index for index, entry in enumerate(entries) if entry.id in removed and not entry.transient]
        kept_indexes = [index for index, entry in enumerate(entries) if entry.id not in removed]
        self._discard_messages(removed)
        if explicit and (not kept_indexes or kept_indexes[-1] < removed_indexes[0]):
            cut = kept_indexes[-1] + 1 if kept_indexes else 0
            # Masking old outputs also joins neighbours of one role, by editing the first and removing the second.
            same_role = (entries[cut - 1].kind is Kind.MODEL) == (entries[cut].kind is Kind.MODEL)
            if not (kept_indexes and entries[cut - 1].id in edited and same_role):
                self._abandon_from(entries[cut])
                return
        self._require_full_replay()
        survivors = [entries[index] for index in kept_indexes]
        is_new_run = (
            kept_indexes and kept_indexes[0] > removed_indexes[-1] and not any(entry.generated for entry in survivors)
        )
        if is_new_run and survivors[0].kind is Kind.PROMPT:
            _trace_originals(survivors, entries[: kept_indexes[0]])
            for entry in survivors:
                self.records.pop(entry.id, None)
            self._add_compression(_make_compression_id(entries[removed_indexes[-1]].id, survivors), survivors)
        else:
            for index in removed_indexes:
                entries[index].transient = True

    def _discard_messages(self, removed: Iterable[str]) -> None:
        for entry_id in removed:
            self.live.pop(entry_id, None)

    def _abandon_from(self, first: Entry) -> None:
        """Drop the records from `first` on. A rewind into a compression's copies creates a shorter compression."""
        if first.kind is not Kind.PROMPT or first.original is not None:
            self._require_full_replay()
        last = next((record for record in reversed(self.records.values()) if isinstance(record, Compression)), None)
        if first.original is None or last is None:
            self._drop_from(first.id)
            return
        whole_turn = first.kind is Kind.PROMPT and first.original in self.records
        self._drop_from(first.original if whole_turn else last.id)
        survivors = [entry for entry in self.live.values() if entry.original is not None]
        self._add_compression(_make_compression_id(last.id, survivors), survivors)

    def _drop_from(self, entry_id: str) -> None:
        while entry_id in self.records:
            self.dropped.add(self.records.popitem()[0])

    def _add_compression(self, entry_id: str, members: list[Entry]) -> None:
        self._copies.update((entry.id, entry) for entry in members)
        self.records[entry_id] = Compression(entry_id, members)
        self.dropped.discard(entry_id)


def _move_to_end(ordered: dict[str, Any], entry_ids: Iterable[str]) -> None:
    for entry_id in entry_ids:
        if entry_id in ordered:
            ordered[entry_id] = ordered.pop(entry_id)


def _trace_originals(copies: list[Entry], hidden: list[Entry]) -> None:
    """Set the `original` of each of `copies`. A copy has a new id, so prompts are matched by text, from the end."""
    earlier = [entry for entry in hidden if entry.kind is Kind.PROMPT]
    origins = {}
    for copy in reversed(copies):
        if copy.kind is Kind.PROMPT:
            for index in reversed(range(len(earlier))):
                if (source := earlier[index]).fingerprint == copy.fingerprint:
                    origins[copy.id] = source.id if source.original is None else source.original
                    del earlier[index:]
                    break
    original = ""
    for copy in copies:
        if copy.kind is Kind.PROMPT:
            original = origins.get(copy.id, "")
        copy.original = original


def _make_compression_id(previous_id: str, members: list[Entry]) -> str:
    return "compression-" + digest_of(ascii([previous_id, *(entry.id for entry in members)]).encode())


def _parse_ids(value: Any) -> list[str]:
    return [entry_id for entry_id in rawjson.as_list(value) if isinstance(entry_id, str)]


def _compute_fingerprint(text: str) -> int:
    return zlib.crc32(text[:4096].encode("utf-8", "replace"))


_ACKNOWLEDGEMENT_FINGERPRINT = _compute_fingerprint(parts.ACKNOWLEDGEMENT)


class Position(Offset):
    """The adapter's cursor."""

    transient_ids: list[str] = field(default_factory=list, name="fleeting")  # a partial replay needs them for removals
    title: str = ""
    unfinished: bool = False
    files: dict[str, str] = field(default_factory=dict)  # the change tokens of side files


class Replay:
    """An open log with its history. It replays only the lines after the cursor, unless they refer to earlier ones."""

    def __init__(self, file: BinaryIO, cursor: Cursor = None) -> None:
        self.file = file
        self._cached_messages: tuple[int, list[format.Json]] = -1, []
        try:
            if not ((since := load_cursor(cursor, Position)) and since.offset and since.matches(file)):
                raise FullReplayRequired
            self._replay_from(since, History(since.transient_ids))
        except FullReplayRequired:
            self._replay_from(Position(), History())

    def _replay_from(self, since: Position, history: History) -> None:
        self.since, self.history, self.end = since, history, since.offset
        for start, end, line in lines.read_lines(self.file, self.file.seek(since.offset)):
            if (value := rawjson.parse_object(line)) is not None:
                history.apply(value, start, end)
                self.end = end

    @property
    def title(self) -> str:
        return rawjson.replace_surrogates(rawjson.as_str(self.history.metadata.get("summary", self.since.title)))

    def build_position(self, file: BinaryIO, offset: int, files: dict[str, str]) -> Position:
        last = next(reversed(self.history.records.values()), None)
        last_entries = last.members[-1:] if isinstance(last, Compression) else [last]
        unfinished = any(
            tail.kind is not Kind.MODEL or tail.calls if tail else self.since.unfinished for tail in last_entries
        )
        transient_ids = [entry.id for entry in self.history.live.values() if entry.transient]
        return Position(offset, lines.compute_checksum(file, offset), transient_ids, self.title, unfinished, files)

    def read_body(self, entry: Entry) -> bytes:
        """Return the last complete version of the message `entry`."""
        if entry.index is None or self._cached_messages[0] != entry.start:
            self.file.seek(entry.start)
            body = lines.strip_line(self.file.read(entry.end - entry.start))
        if entry.index is not None:
            if self._cached_messages[0] != entry.start:
                line = rawjson.loads(body)
                self._cached_messages = entry.start, line.get("$set", line)["messages"]
            body = rawjson.dumps(self._cached_messages[1][entry.index])
        if entry.kind is Kind.PROMPT and may_contain_notice(body):
            body = rawjson.dumps(format.remove_notices(rawjson.loads(body)))
        if entry.kind is Kind.PROMPT and entry.transient and format.CONTEXT_TAG.encode() in body:
            return rawjson.dumps(format.remove_context(rawjson.loads(body)))
        return body


def read_session(
    store: Store, processes: ProcessSnapshot, session: LocalSession, cursor: Cursor, budget: FileBudget | None
) -> Reading:
    store.summaries.get(session.location, os.stat(session.location))  # raises if the log is damaged
    with format.open_log(session.location) as file:
        # A legacy file is rewritten on every change, so an offset into it is meaningless.
        replay = Replay(file, None if format.is_legacy(session.location) else cursor)
    # An unanswered call is synced if its process has exited or was killed. On a resume, Gemini synthesises a result.
    withheld = (
        unfinished if (unfinished := replay.history.get_unfinished_entries()) and processes.is_open(session) else []
    )
    return Reading(not replay.history.partial, _read_records(store, session, replay, withheld, budget))


def _read_records(
    store: Store, session: LocalSession, replay: Replay, withheld: list[Entry], budget: FileBudget | None
) -> Generator[Record, None, End]:
    project, history, end = Path(session.location).parents[1], replay.history, End(running=bool(withheld))
    files = list_side_files(project, session.id)
    if not history.partial:
        end.dropped = [(format.MESSAGES, name) for name in sorted(history.dropped)]
        yield build_header_record(rawjson.as_str(history.metadata.get("startTime")))
    with format.open_log(session.location) as replay.file:
        for entry in history.records.values():
            if isinstance(entry, Compression):
                yield (record := _build_compression_record(replay, entry))
                names = sorted(find_shared_outputs(record.body, str(store.root)) - files.keys())
                outputs = records.side_files(
                    [(name, project / name) for name in names], {}, skipped=end.skipped, budget=budget
                )
                # Later sessions reuse these names, and their outputs must not be exported with this session.
                yield from (output for output in outputs if output.time <= record.time + 2000)
            elif entry not in withheld:
                yield build_message_record(entry, replay.read_body(entry))
        offset = min((entry.start for entry in withheld), default=replay.end)
        position = replay.build_position(replay.file, offset, dict(replay.since.files))
    if replay.title != replay.since.title:
        yield records.label(format.TITLE, replay.title)
    yield from _read_side_files(files, position.files, end.skipped, budget)
    if copy := store.preferred_copies.get(session.location):
        cause = f"{copy} is left out: it is a conflict copy, yet Gemini CLI resumes it because it is newer"
        end.skipped.append(AgentsyncError(cause, f"delete it, or move it over {session.location}"))
    end.cursor, end.unfinished = msgspec.to_builtins(position), position.unfinished
    return end


def _read_side_files(
    files: dict[str, str], change_tokens: dict[str, str], skipped: list[AgentsyncError], budget: FileBudget | None
) -> Iterator[Record]:
    side_files = []
    for name, path in files.items():
        if not name.startswith(f"{CHATS}/") or os.path.islink(path):
            side_files.append((name, Path(path)))
            continue
        try:
            if change_tokens.get(name) != (change_token := get_change_token(os.stat(path))):
                yield build_subagent_record(Path(path).stem, path)
                change_tokens[name] = change_token
        except OSError as error:
            skipped.append(records.unreadable(error))
        except AgentsyncError as error:
            skipped.append(AgentsyncError(f"{path} is left out: {error.cause}", "shorten it, or delete it"))
    yield from records.side_files(side_files, change_tokens, skipped=skipped, budget=budget, essential=ESSENTIAL_FILES)


def build_header_record(start_time: str) -> Record:
    return Record(format.SESSION, "header", rawjson.dumps({"startTime": start_time}))


def build_message_record(entry: Entry, body: bytes) -> Record:
    return Record(format.MESSAGES, entry.id, body, entry.digest, entry.time, entry.answered == entry.calls)


def build_subagent_record(name: str, path: str) -> Record:
    """Return one record for a sub-agent's whole chat, which begins and ends within one call of its parent."""
    if os.path.getsize(path) > MAX_RECORD:
        raise AgentsyncError(f"it is larger than {MAX_RECORD >> 20} MiB", "shorten it, or delete it")
    with format.open_log(path) as file:
        replay = Replay(file)
        entries = [entry for entry in replay.history.live.values() if entry.kind is not Kind.LOCAL]
        metadata = rawjson.dumps(replay.history.metadata, sort_keys=True)
        body = b'{"metadata":%s,"messages":[%s]}' % (metadata, b",".join(map(replay.read_body, entries)))
    digest = records.digest_of(metadata + ascii([(entry.id, entry.progress) for entry in entries]).encode())
    return Record(format.SUBAGENTS, name, body, digest, max((entry.time for entry in entries), default=0))


def _build_compression_record(replay: Replay, compression: Compression) -> Record:
    """Return one record with the model's remaining context, and the original prompt's id for each copy."""
    originals = rawjson.dumps({entry.id: entry.original for entry in compression.members if entry.original})
    body = b'{"messages":[%s],"originals":%s}' % (b",".join(map(replay.read_body, compression.members)), originals)
    time = max((entry.time for entry in compression.members), default=0)
    return Record(format.MESSAGES, compression.id, body, time=time, compaction=True)
