"""Write an update into a session's logs and side files, as one change."""

import os
import re
from collections import deque
from collections.abc import Container, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from git_agentsync.adapters.common import records
from git_agentsync.adapters.common.placement import Placement
from git_agentsync.adapters.common.transaction import Change, inside
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.format import (
    AUXILIARY,
    COMPACTION,
    LOCAL,
    LOG,
    PROMPT,
    REPLY,
    Format,
    Line,
    Relocation,
)
from git_agentsync.adapters.jsonl.lines import load_cursor
from git_agentsync.adapters.jsonl.listing import Listing
from git_agentsync.adapters.jsonl.reader import Reader, SessionCursor
from git_agentsync.adapters.jsonl.store import Store, choose_import_time
from git_agentsync.adapters.jsonl.tree import Position, State, Tree
from git_agentsync.core.model import Record
from git_agentsync.core.session import TOTAL_LIMIT, Append, FileBudget, Update, Written
from git_agentsync.errors import ConcurrentWrite, Damaged
from git_agentsync.util import clock, rawjson
from git_agentsync.util.watch import get_change_token

_MAX_KEPT_LINES = 20_000  # the lines that a compaction may reference; far more than fit in a model's context


class Writer:
    """Applies one update."""

    def __init__(self, store: Store, log_format: Format, listing: Listing, update: Update, journal: Path) -> None:
        self._store, self._format, self._listing, self._update = store, log_format, listing, update
        self._change, self._open_files = Change(journal), ExitStack()
        self._placement = Placement()
        local, place = update.local, update.place
        self._moving = local is not None and local.directory != place.directory
        self._path = Path(local.location) if local and not self._moving else store.get_log_path(place)
        inside(self._path.parent, self._path.name)
        # Without a local session, there may still be files from an interrupted import.
        self._old_path = Path(local.location) if local else self._path
        self._old_files = listing.list_files(str(self._old_path))
        cursor = load_cursor(update.cursor, SessionCursor)
        if isinstance(update, Append) and cursor is None:
            raise ConcurrentWrite
        self._cursor = cursor or SessionCursor({}, {}, {})
        self._relocation: Relocation | None = None  # for the origin of the last line
        self._logs: dict[str, Appender | None] = {}
        self._files: dict[str, Path] = {}

    def write(self) -> Written:
        with self._change:
            with self._open_files:
                main_log = self._get_log_writer(LOG)
                assert main_log
                if isinstance(main_log, Merger):
                    self._cursor.labels = dict(main_log.local.labels)
                old_labels = dict(self._cursor.labels)
                for record in self._update.records:
                    self._add_record(record)
                self._finalize(old_labels)
            if main_log.changed:
                self._change.set_mtime(self._path, self._choose_mtime(main_log.last_line) * 1_000_000)
            self._change.commit()
        return self._build_result()

    def _add_record(self, record: Record) -> None:
        if record.stream == LOG or re.fullmatch(self._store.subagent_logs, record.stream):
            self._add_line(record)
        elif record.stream == records.LABELS:
            self._cursor.labels[record.id] = rawjson.loads(record.body)
        elif record.stream == records.FILES:
            if not re.fullmatch(self._store.side_files, record.id):
                raise Damaged(
                    f"it names a side file, {record.id!r}, that is not part of a session", "nothing was written"
                )
            if path := self._resolve_file_path(record.id):
                with self._change.write(path) as file:
                    file.write(self._format.scrub_file(record.id, records.file_content(record.body)))

    def _add_line(self, record: Record) -> None:
        log_format, update = self._format, self._update
        if (line := log_format.parse(record.body, record.stream == LOG)) is None:
            raise Damaged("one of its records is not a JSON object")
        if line.kind is LOCAL or not line.id or (log := self._get_log_writer(record.stream)) is None:
            return
        relocation = self._relocation
        if relocation is None or (record.origin is not relocation.origin and record.origin != relocation.origin):
            relocation = Relocation(record.origin, update.source_id, update.place, self._store.root, self._path)
            self._relocation = relocation
        raw = log_format.localize(log_format.scrub(record.body) if line.private else record.body, relocation)
        log.add(record.id, raw, line, record.stale)

    def _get_log_writer(self, stream: str) -> Appender | None:
        """Return the writer for the log of `stream`, or None if its path cannot be written on this machine."""
        if stream not in self._logs:
            is_main = stream == LOG
            path = self._path if is_main else self._resolve_file_path(stream)
            old_path = self._old_path if is_main else Path(self._old_files.get(stream) or path or "")
            if path is None:
                self._logs[stream] = None
            elif old_path.exists() and not isinstance(self._update, Append):
                dropped = {line_id for log_stream, line_id in self._update.dropped if log_stream == stream}
                file = self._open_files.enter_context(old_path.open("rb"))
                self._logs[stream] = Merger(self._change, path, self._format, is_main, file, dropped, self._moving)
            else:
                leaf = self._cursor.logs.get(stream, Position()).last
                self._logs[stream] = Appender(self._change, path, self._format, is_main, leaf)
        return self._logs[stream]

    def _resolve_file_path(self, name: str) -> Path | None:
        """Return the path for a side file or a sub-agent's log: its existing path, or else the store's default."""
        if name in self._old_files and not self._moving:
            path = self._placement.path(*_split_path(self._old_files[name]))
        else:
            path = self._placement.path(*self._store.get_file_location(self._path, name, self._update.place))
        if path:
            self._files[name] = path
        return path

    def _finalize(self, old_labels: dict[str, object]) -> None:
        place, change, labels = self._update.place, self._change, self._cursor.labels
        changed = {name: value for name, value in labels.items() if value != old_labels.get(name)}
        for log in filter(None, self._logs.values()):
            log.close(place.id, labels, changed)
        for name, content in self._store.render_label_files(place, changed).items():
            if path := self._placement.path(self._store.root, name):
                if content is None:
                    change.remove(path)
                else:
                    change.write(path).write(content)
        if self._old_path != self._path:  # an agent that finds a session twice may load neither copy
            change.remove(self._old_path)
            for name, path in self._files.items():
                if (old_path := Path(self._old_files.get(name, path))) != path:
                    change.remove(old_path)

    def _choose_mtime(self, last_line: bytes) -> int:
        """Return the main log's mtime: the time of the last activity, since "continue" selects the newest file."""
        update, directory = self._update, str(self._path.parent)
        last_timestamp = clock.parse_timestamp((rawjson.parse_object(last_line) or {}).get("timestamp"))
        updated = min(filter(None, (clock.get_time_ms(), update.updated, last_timestamp)))
        updated = max(updated, update.local.updated if update.local else 0)
        other_times = map(self._listing.get_newest_mtime, [directory])  # evaluated only if needed
        return choose_import_time(updated, self._store.get_retention(), other_times)

    def _build_result(self) -> Written:
        place, cursor, left_out = self._update.place, self._cursor, self._placement.left_out
        if (session := self._listing.register_log(str(self._path), place.id, place.directory)) is None:
            raise Damaged("it holds no conversation")
        if any(isinstance(log, Merger) for log in self._logs.values()):
            reader = Reader(self._store, self._format, session, self._listing.list_files(session.location))
            # With an exhausted budget, the reader opens no side file. The written ones are added below.
            cursor = msgspec.convert(reader.read(None, FileBudget(TOTAL_LIMIT + 1)).end().cursor, SessionCursor)
        else:
            cursor.logs |= {stream: log.get_position() for stream, log in self._logs.items() if log and log.changed}
        cursor.files |= {
            name: get_change_token(path.stat()) for name, path in self._files.items() if name not in self._logs
        }
        return Written(session, msgspec.to_builtins(cursor), left_out=left_out)


def _split_path(path: str) -> tuple[Path, str]:
    directory, name = os.path.split(path)
    return Path(directory), name


class Appender:
    """Appends to a log whose chain ends at `leaf`, or creates one.

    A resume follows a single chain of parents, so each line becomes a child of the previous one.
    """

    def __init__(self, change: Change, path: Path, log_format: Format, is_main: bool, leaf: str | None = None) -> None:
        self.last_line = b""
        self._change, self._path, self._format, self._is_main = change, path, log_format, is_main
        self._leaf = self._old_leaf = leaf
        self._output: BinaryIO | None = None
        self._recent_ids: deque[str] = deque(maxlen=_MAX_KEPT_LINES)
        self._open_calls: list[str] = []  # of the model's last message
        self._message_id: str | None = None
        self._spliced = False  # whether a line was reparented since that message

    @property
    def changed(self) -> bool:
        return self._output is not None

    def add(self, line_id: str, raw: bytes, line: Line, stale: bool) -> None:
        """Append a line to the chain. A `stale` compaction must not hide the earlier lines."""
        if line.kind is AUXILIARY:
            self._write_line(raw)
            return
        self._spliced = self._spliced or line.parent != self._leaf
        if self._leaf and self._leaf == self._old_leaf:
            self._write_local_line(self._format.build_separator(self._leaf))
        if self._open_calls and self._spliced and line.kind is PROMPT:
            self._write_local_line(self._format.build_placeholder(self._open_calls, self._leaf))
        self._track_calls(line)
        log_format, leaf = self._format, self._leaf
        if line.kind is COMPACTION and stale:
            if (demoted := log_format.demote_compaction(raw, leaf)) is None:
                return
            raw = demoted
        elif line.kind is COMPACTION:
            raw = log_format.set_compaction_parent(raw, leaf, {*self._recent_ids, *self._list_existing_ids()})
        elif line.parent != leaf or leaf is None:
            raw = log_format.set_parent(raw, leaf)
        self._leaf, self.last_line = line_id, raw
        self._recent_ids.append(line_id)
        self._write_line(raw)

    def close(self, session_id: str, labels: Mapping[str, Any], changed_labels: Mapping[str, Any]) -> None:
        """Write the main log's trailer and labels. Agents search for a title only near the end."""
        if not self._is_main:
            return
        if self.changed:
            for raw in self._format.build_trailer(session_id, self._leaf, self._old_leaf):
                self._write_local_line(raw)
        for raw in self._format.build_label_lines(session_id, labels if self.changed else changed_labels, self._leaf):
            self._write_local_line(raw)

    def get_position(self) -> Position:
        """Return the position at the end of the log. The change must have been committed."""
        with self._path.open("rb") as file:
            size = file.seek(0, 2)
            return Position(size, lines.compute_checksum(file, size), self._leaf, self._leaf)

    def _list_existing_ids(self) -> list[str]:
        if not self._old_leaf:
            return []
        with self._path.open("rb") as file:
            return Tree(file, self._format, self._is_main).ids

    def _track_calls(self, line: Line) -> None:
        if line.kind is PROMPT or (line.kind is REPLY and (line.message_id or "") != self._message_id):
            self._open_calls, self._message_id, self._spliced = [], line.message_id, False
        if line.calls or line.answered_calls:
            self._open_calls = [call for call in (*self._open_calls, *line.calls) if call not in line.answered_calls]

    def _write_local_line(self, raw: bytes | None) -> None:
        """Write a generated line, which becomes the leaf if it has an id."""
        if raw:
            self._write_line(raw)
            if (line := self._format.parse(raw, self._is_main)) and line.id:
                self._leaf = line.id

    def _write_line(self, raw: bytes) -> None:
        if self._output is None:
            self._output = self._change.append(self._path)
            if self._path.exists():
                with self._path.open("rb") as file:
                    self._output.write(lines.get_missing_newline(file))
        self._output.write(raw)
        self._output.write(b"\n")


class Merger(Appender):
    """Writes a complete merged conversation to `path`, based on the existing log `file`.

    It appends if the log is a prefix of the merge, and otherwise rewrites it from the first difference. Local turns
    that the merge lacks are appended to the chain. Rewound turns and local state remain in the file, outside the chain.
    """

    def __init__(
        self,
        change: Change,
        path: Path,
        log_format: Format,
        is_main: bool,
        file: BinaryIO,
        dropped: Container[str],
        moving: bool,
    ) -> None:
        self.local = local = Tree(file, log_format, is_main)
        super().__init__(change, path, log_format, is_main, local.get_leaf(len(local.ids)))
        self._dropped, self._moving = dropped, moving
        self._synced = local.list_synced(len(local.ids))
        self._live = [index for index in self._synced if local.states[index] is State.LIVE]
        # A line outside the chain that was not dropped may be part of the merge, and must then not be duplicated.
        self._restorable = [
            i for i, line_id in enumerate(local.ids) if local.states[i] is not State.LIVE and line_id not in dropped
        ]
        self._matched_count = 0
        self._pending: dict[str, int] | None = None  # during a rewrite: the local lines that are not written yet
        self._rewrite_offset = 0

    def add(self, line_id: str, raw: bytes, line: Line, stale: bool) -> None:
        local, compaction = self.local, line.kind is COMPACTION
        if self._pending is None and self._matched_count < len(self._live):
            index = self._live[self._matched_count]
            hides = local.kinds[index] is COMPACTION
            if local.ids[index] == line_id and hides == (compaction and not stale) and not self._moving:
                self._matched_count += 1
                self._track_calls(line)
                return
            if compaction and stale and line_id not in local.ids and self._format.demote_compaction(raw, None) is None:
                return  # an earlier merge omitted it too
        if self._pending is None and (self._matched_count < len(self._live) or self._restorable or self._moving):
            self._start_rewrite()
        local_index = self._pending.pop(line_id, None) if self._pending else None
        if local_index is not None and not (compaction or self._moving):
            self._add_existing(local_index, stale)
        else:
            super().add(line_id, raw, line, stale)

    def close(self, session_id: str, labels: Mapping[str, Any], changed_labels: Mapping[str, Any]) -> None:
        unmatched = (self.local.ids[index] for index in self._live[self._matched_count :])
        if self._pending is None and (
            len(self._synced) > len(self._live) or any(line_id in self._dropped for line_id in unmatched)
        ):
            self._start_rewrite()
        if self._pending is not None:
            self._write_local_only(self._pending)
        super().close(session_id, labels, changed_labels)

    def _list_existing_ids(self) -> list[str]:
        return self.local.ids

    def _add_existing(self, index: int, stale: bool) -> None:
        raw = self.local.read_line(index)
        if (line := self._format.parse(raw, self._is_main)) is None:
            raise ConcurrentWrite
        super().add(self.local.ids[index], raw, line, stale)

    def _start_rewrite(self) -> None:
        """Start a new version of the log by copying the bytes before the first difference."""
        local = self.local
        first = min([self._live[self._matched_count - 1] + 1 if self._matched_count else 0, *self._restorable])
        self._rewrite_offset = local.ends[first - 1] if first else 0
        self._pending = {local.ids[index]: index for index in range(first, len(local.ids))}
        self._leaf = local.get_leaf(first)
        self._output = self._change.write(self._path)
        local.file.seek(0)
        while remaining := self._rewrite_offset - local.file.tell():
            if not (chunk := local.file.read(min(remaining, 1 << 20))):
                raise ConcurrentWrite
            self._output.write(chunk)
            if len(chunk) == remaining and not chunk.endswith(b"\n"):
                self._output.write(b"\n")
        if rewritten := [index for index in self._live[: self._matched_count] if index >= first]:
            self._open_calls = []
        for index in rewritten:
            self._add_existing(self._pending.pop(local.ids[index]), stale=False)

    def _write_local_only(self, pending: dict[str, int]) -> None:
        """Write the lines that only the local log has."""
        local, log_format = self.local, self._format
        for index in self._synced:
            if local.ids[index] in pending and local.ids[index] not in self._dropped:
                self._add_existing(pending.pop(local.ids[index]), stale=True)
        local.file.seek(self._rewrite_offset)
        for _, _, raw in lines.read_lines(local.file, self._rewrite_offset):
            line = log_format.parse(raw, self._is_main)
            if line is None or not (line.id or line.rewind):  # a moved rewind marker would apply to other turns
                self._write_line(raw)
            elif line.id in pending and not line.placeholder and (log_format.linked or line.kind is LOCAL):
                kept = log_format.demote_compaction(raw, line.parent) if line.kind is COMPACTION else raw
                if kept:
                    self._write_line(kept)
