"""Apply an update to a session's log, sub-agent chats and side files, or roll one back."""

import io
import itertools
import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import replace

from git_agentsync.adapters.common import jsonc, records, transaction
from git_agentsync.adapters.common.ordering import weave
from git_agentsync.adapters.common.placement import Placement
from git_agentsync.adapters.gemini_cli import format
from git_agentsync.adapters.gemini_cli.format import (
    ANNOTATION_KEY,
    CHATS,
    Json,
    list_side_files,
    locate_side_file,
    relocate_paths,
)
from git_agentsync.adapters.gemini_cli.reader import Entry, Kind, Replay, build_subagent_record, parse_entry
from git_agentsync.adapters.gemini_cli.store import Store, hash_project_path, is_usable_id
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.store import choose_import_time
from git_agentsync.core.model import Record
from git_agentsync.core.session import Merge, Update, Written
from git_agentsync.errors import ConcurrentWrite, Damaged
from git_agentsync.util import clock, rawjson
from git_agentsync.util.watch import get_change_token

_RETENTION_HOURS = {"h": 1, "d": 24, "w": 7 * 24, "m": 30 * 24}


def _validate_message(message: Any) -> Json:
    """Return an imported message without its workspace description.

    Raise Damaged if Gemini could parse it as an edit of the log, such as one that adds directories to the workspace.
    """
    if not format.is_message(message) or "$set" in message:
        raise Damaged("one of its records is not a Gemini CLI message")
    return format.remove_context(message)


class _Appender:
    """Appends records that continue the log, which is never rewritten. Each line is also applied to the history."""

    def __init__(self, replay: Replay, out: BinaryIO, dropped: Collection[str]) -> None:
        self.changed = False
        self.local_only_ids = set(replay.history.records)  # records past the cursor that the update does not contain
        self._replay, self._history, self._out, self._dropped = replay, replay.history, out, dropped
        self._missing_newline = lines.get_missing_newline(replay.file)
        self._history.partial = False

    def add(self, record: Record) -> None:
        if not record.compaction:
            self._write_message(record)
        elif not record.stale:
            self.write_line(self._build_compression_line(record))

    def reorder_messages(self) -> None:
        """Put the messages in order, once all records have been added."""

    def write_line(self, line: Json, encoded: bytes | None = None) -> None:
        self._out.writelines((b"" if self.changed else self._missing_newline, encoded or rawjson.dumps(line), b"\n"))
        self._history.apply(line)
        self.changed = True

    def _write_message(self, record: Record) -> None:
        message = _validate_message(received := rawjson.parse_object(record.body))
        if message["id"] != record.id:
            raise Damaged("one of its messages has another id than its record")
        self.write_line(message, record.body if message is received else None)

    def _build_compression_line(self, record: Record) -> Json:
        """Return the line for a compression, without its copies of turns that were rewound on another machine."""
        body = rawjson.parse_object(record.body) or {"messages": [None]}
        originals = rawjson.as_dict(body.get("originals"))
        members = map(_validate_message, rawjson.as_list(body.get("messages")))
        kept = [member for member in members if rawjson.as_str(originals.get(member["id"])) not in self._dropped]
        return {"$set": {"messages": kept}, ANNOTATION_KEY: {"compression": record.id, "originals": originals}}


class _Merger(_Appender):
    """Receives the whole merged session, appends what the log lacks, and then hides, restores and reorders to match."""

    def __init__(self, replay: Replay, out: BinaryIO, dropped: Collection[str]) -> None:
        super().__init__(replay, out, dropped)
        self._live_before, self._records_before = dict(self._history.live), dict(self._history.records)
        self.local_only_ids.difference_update(dropped)
        self._order: list[str] = []
        self._visible: list[str] = []
        # A compression that the log lacks is written only once something new needs it, as a later one may hide it.
        self._pending_compression: Json | None = None
        self._members: dict[str, Json] = {}

    def add(self, record: Record) -> None:
        self.local_only_ids.discard(record.id)
        if record.stale:
            return
        self._order.append(record.id)
        known = self._history.records.get(record.id)
        if record.compaction:
            line = self._build_compression_line(record)
            self._members = {member["id"]: member for member in line["$set"]["messages"]}
            self._visible, self._pending_compression = list(self._members), None if known else line
            return
        self._visible.append(record.id)
        if not isinstance(known, Entry) or (
            known.digest != record.digest
            and parse_entry(_validate_message(rawjson.parse_object(record.body))).progress > known.progress
        ):
            self._flush()
            self._write_message(record)

    def reorder_messages(self) -> None:
        self._flush()
        history = self._history
        entries = {entry_id: entry for entry_id, entry in self._records_before.items() if isinstance(entry, Entry)}
        unexported = self.local_only_ids & entries.keys()
        entries.update(self._live_before)
        merged_ids = {*self._order, *self._dropped}
        local = {entry_id for entry_id, entry in self._live_before.items() if entry.kind is Kind.LOCAL} - merged_ids
        visible = weave(self._visible, self._live_before, unexported, local)
        for entry_id in visible:
            if entry_id in history.live or (entry_id in entries and entries[entry_id].transient):
                continue
            if entry_id in entries:
                self.write_line(rawjson.loads(body := self._replay.read_body(entries[entry_id])), body)
            elif entry_id in self._members and not parse_entry(self._members[entry_id]).transient:
                self.write_line(self._members[entry_id])
        hidden, reordered = _diff_order(history.live, visible)
        omitted, moved = _diff_order(history.records, weave(self._order, self._records_before, unexported))
        if hidden or reordered or omitted or moved:
            patch = {"removeIds": hidden, "orderIds": reordered}
            self.write_line({"$patch": patch, ANNOTATION_KEY: {"leftOut": omitted, "order": moved}})

    def _flush(self) -> None:
        if self._pending_compression:
            self.write_line(self._pending_compression)
        self._pending_compression = None


def _diff_order(actual: Collection[str], expected: list[str]) -> tuple[list[str], list[str]]:
    """Return the ids to remove from `actual`, and those to then move to its end, so that it follows `expected`."""
    expected_set = set(expected)
    order = [entry_id for entry_id in expected if entry_id in actual]
    pairs = enumerate(zip((entry_id for entry_id in actual if entry_id in expected_set), order, strict=True))
    first = next((index for index, (old, new) in pairs if old != new), len(order))
    return [entry_id for entry_id in actual if entry_id not in expected_set], order[first:]


def write_session(store: Store, update: Update, journal: Path) -> Written:
    with transaction.Change(journal) as change:
        return _SessionWriter(store, update, change).run()


def rollback_write(journal: Path) -> None:
    transaction.rollback(journal, _is_metadata_only)


def _is_metadata_only(path: Path, added: BinaryIO) -> bool:
    """Return whether `added` contains only the lines that Gemini writes when it lists or resumes a session."""
    edits = (rawjson.parse_object(line) or {} for line in added)
    messages = (
        message
        for edit in edits
        for message in (edit, *rawjson.as_list(rawjson.as_dict(edit.get("$set")).get("messages")))
    )
    return path.suffix == ".jsonl" and all(
        parse_entry(message).kind is Kind.LOCAL for message in messages if format.is_message(message)
    )


class _SessionWriter:
    def __init__(self, store: Store, update: Update, change: transaction.Change) -> None:
        self._store, self._update, self._change, self._id = store, update, change, update.place.id
        if not is_usable_id(self._id):
            raise Damaged("its id is the name of one of Gemini CLI's own directories", "nothing was written")
        local, self._placement = update.local, Placement()
        self._source = Path(local.location) if local else None
        is_same_directory = local and local.directory == update.place.directory
        self._project = (
            self._source.parents[1]
            if self._source and is_same_directory
            else store.projects.ensure_directory(update.place.directory)
        )
        self._old_project = self._source.parents[1] if self._source else self._project
        self._is_move = self._old_project != self._project
        current_session = store.find_session(self._id, self._old_project)
        if (current_session and current_session.change_token) != (local and local.change_token):
            raise ConcurrentWrite("Gemini CLI")
        self._updated = max(update.updated or clock.get_time_ms(), local.updated if local else 0)

    def run(self) -> Written:
        update, source = self._update, self._source
        with format.open_log(str(source)) if source else io.BytesIO() as file:
            replay = Replay(file, update.cursor)
            target, output, incoming = self._open_target(replay)
            dropped = {name for stream, name in update.dropped if stream == format.MESSAGES}
            appender = (_Merger if isinstance(update, Merge) else _Appender)(replay, output, dropped)
            for record in incoming:
                self._apply_record(record, appender, replay)
            appender.reorder_messages()
            self._finish_log(target, appender)
        self._change.commit()
        self._store.get_log_paths(self._id).add(str(target))
        session = self._store.find_session(self._id, self._project)
        assert session
        files = list_side_files(self._project, self._id)
        with format.open_log(session.location) as file:
            offset = file.seek(0, os.SEEK_END) if appender.changed else replay.end
            tokens = {name: get_change_token(os.lstat(files[name])) for name in files.keys() - update.unsent_files}
            position = replay.build_position(file, offset, tokens)
        # Unexported messages may now precede the imported ones, and only a full read finds them.
        return Written(
            session,
            None if appender.local_only_ids else msgspec.to_builtins(position),
            left_out=self._placement.left_out,
        )

    def _open_target(self, replay: Replay) -> tuple[Path, BinaryIO, Iterable[Record]]:
        """Return the path of the target log, a file for its new lines, and the remaining records."""
        incoming = iter(self._update.records)
        if self._source is None:
            first = list(itertools.islice(incoming, 1))
            header = first and first[0].stream == format.SESSION and rawjson.parse_object(first[0].body)
            started = clock.format_timestamp(
                clock.parse_timestamp(rawjson.as_dict(header).get("startTime")) or self._updated
            )
            infixes = itertools.chain([""], (f"-{number}" for number in itertools.count(1)))
            names = (f"session-{started[:16].replace(':', '-')}{infix}-{self._id[:8]}.jsonl" for infix in infixes)
            target = next(itertools.filterfalse(Path.exists, map(self._resolve_log_path, names)))
            output = self._change.write(target)
            output.write(self._build_header(self._id, "main", {"startTime": started}))
            return target, output, itertools.chain(first, incoming)
        if (target := self._resolve_log_path(f"{self._source.stem}.jsonl")) == self._source:
            return target, self._change.append(target), incoming
        output = self._change.write(target)
        replay.file.seek(0)
        output.writelines(
            self._relocate_paths(line, str(self._store.root)) if self._is_move else line for line in replay.file
        )
        for name, old in list_side_files(self._old_project, self._id).items() if self._is_move else ():
            if not os.path.islink(old) and (path := self._resolve_side_file(name)):
                with open(old, "rb") as content, self._change.write(path) as copy:
                    shutil.copyfileobj(content, copy)
                self._change.remove(Path(old))
        return target, output, incoming

    def _finish_log(self, target: Path, appender: _Appender) -> None:
        source = self._source
        if source and not (appender.changed or self._is_move):
            self._change.append(target)  # a legacy file is converted only if there is something to append
            return
        # A remaining legacy `.json` would expire, and Gemini's clean-up then deletes every file with the same id.
        for superseded in {source, source.with_suffix(".json")} - {target} if source else ():
            self._change.remove(superseded)
        # The clean-up uses `lastUpdated`, and would soon delete a session imported with its original value.
        stored_time = clock.format_timestamp(choose_import_time(self._updated, _read_retention(self._store.root)))
        appender.write_line(
            {
                "$set": {"lastUpdated": stored_time},
                format.ANNOTATION_KEY: {"lastUpdated": clock.format_timestamp(self._updated)},
            }
        )

    def _apply_record(self, record: Record, appender: _Appender, replay: Replay) -> None:
        if record.stream == format.MESSAGES:
            body = self._relocate_paths(record.body, record.origin.store)
            appender.add(record if body is record.body else replace(record, body=body))
        elif (record.stream, record.id) == (records.LABELS, format.TITLE):
            if (title := rawjson.as_str(rawjson.loads(record.body))) != replay.title:
                appender.write_line({"$set": {"summary": title}})
        elif record.stream == format.SUBAGENTS and (path := self._resolve_side_file(f"{CHATS}/{record.id}.jsonl")):
            existing_paths = filter(Path.is_file, (path, path.with_suffix(".json")))
            if not any(build_subagent_record(record.id, str(log)).digest == record.digest for log in existing_paths):
                chat = rawjson.parse_object(self._relocate_paths(record.body, record.origin.store)) or {
                    "messages": [None]
                }
                with self._change.write(path) as output:
                    output.write(self._build_header(record.id, "subagent", rawjson.as_dict(chat.get("metadata"))))
                    output.writelines(
                        rawjson.dumps(_validate_message(message)) + b"\n"
                        for message in rawjson.as_list(chat.get("messages"))
                    )
        elif (
            record.stream == records.FILES
            and not record.id.startswith(CHATS)
            and (path := self._resolve_side_file(record.id))
        ):
            content, shared = records.file_content(record.body), self._project / record.id
            # The machine whose compression saved an output in the shared directory needs no second copy.
            is_source = self._source and not self._is_move and not path.exists() and shared.is_file()
            if not (is_source and shared.read_bytes() == content):
                with self._change.write(path) as output:
                    output.write(content)

    def _resolve_side_file(self, name: str) -> Path | None:
        relative_path = locate_side_file(self._project, self._id, name)
        return self._placement.path(self._project, relative_path) if relative_path else None

    def _resolve_log_path(self, name: str) -> Path:
        return transaction.inside(self._project, f"{CHATS}/{name}")

    def _relocate_paths(self, body: bytes, store: str) -> bytes:
        return relocate_paths(body, store, self._update.source_id, self._project, self._id)

    def _build_header(self, session_id: str, kind: str, metadata: format.Json) -> bytes:
        header = {"sessionId": session_id, "projectHash": hash_project_path(self._update.place.directory), "kind": kind}
        header |= {key: metadata[key] for key in ("startTime", "summary") if key in metadata}
        return rawjson.dumps(header) + b"\n"


def _read_retention(root: Path) -> int:
    """Return how long Gemini keeps a session, in milliseconds."""
    match jsonc.read(root / "settings.json"):
        case {"general": {"sessionRetention": {"maxAge": str(age)}}} if re.fullmatch(r"\d+[hdwm]", age):
            return int(age[:-1]) * _RETENTION_HOURS[age[-1]] * 3_600_000
    return 30 * clock.DAY_MS
