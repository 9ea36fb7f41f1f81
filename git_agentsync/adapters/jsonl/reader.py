"""Read a session as records: its log, its sub-agents' logs, its labels and its side files."""

import os
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from git_agentsync.adapters.common import records
from git_agentsync.adapters.jsonl.format import LOG, Format, Kind
from git_agentsync.adapters.jsonl.lines import load_cursor
from git_agentsync.adapters.jsonl.store import Store
from git_agentsync.adapters.jsonl.tree import Position, Tree
from git_agentsync.core.model import Record
from git_agentsync.core.session import Cursor, End, FileBudget, LocalSession, Reading
from git_agentsync.errors import AgentsyncError

_BUFFER_SIZE = 1 << 17


class SessionCursor(Struct):
    logs: dict[str, Position]  # by stream
    labels: dict[str, Any]
    files: dict[str, str]  # the change tokens of side files


class Reader:
    """Reads one session. `files` are its files other than the main log, by name.

    `copies` are other logs with the same id. They are not synced.
    """

    def __init__(
        self, store: Store, log_format: Format, session: LocalSession, files: dict[str, str], copies: Sequence[str] = ()
    ) -> None:
        self._store, self._format, self._session, self._files, self._copies = store, log_format, session, files, copies

    def read(self, cursor: Cursor, budget: FileBudget | None) -> Reading:
        since = load_cursor(cursor, SessionCursor)
        if since and LOG in since.logs and (reading := self._read_since(since, budget, whole=False)):
            return reading
        reading = self._read_since(SessionCursor({}, {}, {}), budget, whole=True)
        assert reading
        return reading

    def _read_since(self, cursor: SessionCursor, budget: FileBudget | None, whole: bool) -> Reading | None:
        """Scan the logs and advance `cursor`. Return None if `cursor` does not match one of them."""
        end, session = End(), self._session
        subagent_paths = {
            name: path for name, path in self._files.items() if re.fullmatch(self._store.subagent_logs, name)
        }
        scanned = []
        for stream, path in ({LOG: session.location} | subagent_paths).items():
            if stream != LOG and records.obstacle(stream, path):
                continue
            try:
                if (result := self._scan_log(stream, path, cursor)) is None:
                    return None
            except OSError as error:
                if stream == LOG:
                    raise
                end.skipped.append(records.unreadable(error))
                continue
            tree, end_index = result
            end.running = end.running or end_index < len(tree.ids)
            if stream == LOG:
                end.unfinished = tree.unfinished
            if whole:  # lines after a cursor were never exported, so they need not be dropped
                end.dropped += ((stream, line_id) for line_id in tree.list_rewound_ids())
                end.cuts += ((stream, line_id) for line_id in tree.truncation_ids)
            scanned.append((stream, path, tree, end_index))
        return Reading(whole, self._read_records(scanned, cursor, budget, end))

    def _scan_log(self, stream: str, path: str, cursor: SessionCursor) -> tuple[Tree, int] | None:
        """Return the tree of a log's lines after `cursor`, and the index of the first withheld line."""
        since, session = cursor.logs.get(stream, Position()), self._session
        with open(path, "rb", _BUFFER_SIZE) as file:
            if not since.matches(file):
                return None
            tree = Tree(file, self._format, stream == LOG, since)
            if since.offset and not tree.self_contained:
                return None
            end_index = tree.find_unanswered()
            if end_index is None or not self._store.is_running(session.id, session.directory):
                end_index = len(tree.ids)
            cursor.logs[stream] = tree.get_position(end_index)
        return tree, end_index

    def _read_records(
        self, scanned: list[tuple[str, str, Tree, int]], cursor: SessionCursor, budget: FileBudget | None, end: End
    ) -> Generator[Record, None, End]:
        for log in scanned:
            yield from self._read_log_records(*log)
        for name, value in (scanned[0][2].labels | self._read_labels(end.skipped)).items():
            if value is not None and cursor.labels.get(name) != value:
                cursor.labels[name] = value
                yield records.label(name, value)
        side_files = [
            (name, Path(path))
            for name, path in self._files.items()
            if re.fullmatch(self._store.side_files, name) or records.obstacle(name, path)  # to report it
        ]
        yield from records.side_files(
            side_files,
            cursor.files,
            skipped=end.skipped,
            scrub=self._format.scrub_file,
            budget=budget,
            essential=self._store.essential_files,
        )
        end.skipped += self._check_copies()
        end.cursor = msgspec.to_builtins(cursor)
        return end

    def _check_copies(self) -> Iterator[AgentsyncError]:
        """Yield an error for each copy that has prompts which the main log lacks."""
        log = self._session.location
        for path in self._copies:
            try:
                if not os.path.samefile(path, log) and self._read_prompt_ids(path) - self._read_prompt_ids(log):
                    cause = f"{path} is left out: it has the same session id as {log}, and turns of its own"
                    yield AgentsyncError(cause, "fork it into a new session and delete it, or move it over that log")
            except OSError as error:
                yield records.unreadable(error)

    def _read_prompt_ids(self, path: str) -> set[str]:
        with open(path, "rb", _BUFFER_SIZE) as file:
            tree = Tree(file, self._format, True)
        return {line_id for line_id, kind in zip(tree.ids, tree.kinds, strict=True) if kind is Kind.PROMPT}

    def _read_labels(self, skipped: list[AgentsyncError]) -> dict[str, Any]:
        try:
            return self._store.read_labels(self._session.id, self._files)
        except OSError as error:
            skipped.append(records.unreadable(error))
            return {}

    def _read_log_records(self, stream: str, path: str, tree: Tree, end_index: int) -> Iterator[Record]:
        # A sub-agent's compaction hides nothing of the main conversation.
        compaction_kind = Kind.COMPACTION if stream == LOG else None
        with open(path, "rb", _BUFFER_SIZE) as tree.file:
            for index in tree.list_synced(end_index):
                body = tree.read_line(index)
                if index in tree.private:
                    body = self._format.scrub(body)
                yield Record(stream, tree.ids[index], body, compaction=tree.kinds[index] is compaction_kind)
