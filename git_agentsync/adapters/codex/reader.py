"""Read a session's threads as records. Forks are flattened, and reverted turns are omitted and reported as dropped."""

from collections.abc import Generator, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from git_agentsync.adapters.codex import format
from git_agentsync.adapters.codex.format import MAX_OFFSET, Line, Position, compute_checksum, read_header, read_lines
from git_agentsync.adapters.codex.store import Store, Thread, is_thread_loaded
from git_agentsync.adapters.common.records import label
from git_agentsync.adapters.jsonl.lines import load_cursor
from git_agentsync.core.model import Record, RecordId
from git_agentsync.core.session import Cursor, End, Reading
from git_agentsync.errors import Deferred, UnknownLayout
from git_agentsync.util import clock, rawjson

_BOUNDARY_KINDS = {*format.TURN_STARTS, *format.TURN_ENDS, "session_meta", "compacted", "thread_rolled_back"}


class SessionCursor(Struct):
    threads: dict[str, Position] = {}
    labels: dict[str, str] = {}  # the digest of each label

    def save_position(self, store: Store, thread: Thread, position: Position) -> None:
        """Store `position`, with the file name and checksum that `is_position_valid` compares."""
        position.rollout = thread.current.file_name
        position.checksum = compute_checksum(store.root / thread.current.name, position.offset)
        self.threads[thread.id] = position


def read_session(store: Store, session_id: str, stored_cursor: Cursor) -> Reading:
    if not (threads := store.get_session_threads(session_id)):
        if unknown := store.find_session(session_id):
            raise UnknownLayout(unknown.location)
        raise Deferred("it was deleted while it was being read", "nothing of it was sent")
    cursor = load_cursor(stored_cursor, SessionCursor) or SessionCursor()
    known_threads = (thread for thread in threads if thread.id in cursor.threads)
    is_full_read = session_id not in cursor.threads or not all(
        is_position_valid(store, known_thread, cursor.threads[known_thread.id]) for known_thread in known_threads
    )
    return Reading(is_full_read, _read_records(store, threads, SessionCursor() if is_full_read else cursor))


def _read_records(store: Store, threads: list[Thread], cursor: SessionCursor) -> Generator[Record, None, End]:
    end = End()
    for thread in threads:
        stream = format.get_stream_name(thread.id, threads[0].id)
        if thread.id not in cursor.threads:
            yield Record(stream, format.HEADER, rawjson.dumps(format.filter_header(flatten_header(store, thread))))
            end.dropped += _find_reverted_ids(store, thread, stream)
        position = cursor.threads.get(thread.id) or Position()
        for line in _withhold_running_call(read_history(store, thread, position.offset), store, thread, end):
            if record := position.advance(line, stream):
                if line.abandoned:
                    end.dropped.append((stream, record.id))
                else:
                    yield record
        cursor.save_position(store, thread, position)
        if thread is threads[0]:
            end.unfinished = position.in_turn or end.running
    for record in read_labels(store, threads[0]):
        if cursor.labels.get(record.id) != record.digest:
            cursor.labels[record.id] = record.digest
            yield record
    end.cursor = msgspec.to_builtins(cursor)
    return end


def read_labels(store: Store, thread: Thread) -> Iterator[Record]:
    yield label(format.IS_ARCHIVED, thread.current.archived)
    if (title := store.titles.get(thread.id)).name:
        yield label(format.TITLE, title.name, clock.parse_timestamp(title.timestamp))


def is_position_valid(store: Store, thread: Thread, position: Position) -> bool:
    """Return whether the thread has only been appended to since `position`."""
    path = store.root / thread.current.name
    is_unchanged = (position.rollout, position.checksum) == (
        thread.current.file_name,
        compute_checksum(path, position.offset),
    )
    return is_unchanged and not _has_rollback_event(path, position.offset)


def flatten_header(store: Store, thread: Thread) -> dict[str, Any]:
    """Return the thread's header as it would be in one file of only the synced lines, inherited ones included."""
    meta = read_header(store.root / thread.current.name)
    for name in ("history_base", "forked_from_ordinal_exclusive"):
        meta.pop(name, None)
    if bound := meta.get(format.INHERITED_BOUND):
        inherited = takewhile(lambda line: (line.ordinal or 0) < bound, read_history(store, thread))
        meta[format.INHERITED_BOUND] = 1 + sum(line.is_synced for line in inherited)
    return meta


def read_history(store: Store, thread: Thread, offset: int = 0) -> Iterator[Line]:
    """Yield the thread's lines from `offset` in its current rollout. Offset 0 includes its base rollouts."""
    path, undone = store.root / thread.current.name, []
    if not offset:
        for rollout, end in store.get_lineage(thread.current)[:-1]:
            yield from _parse_lines(store.root / rollout.name, 0, end)
        if not format.is_paginated(read_header(path)) and _has_rollback_event(path, 0):
            undone = _find_rolled_back_spans(path)
    for line in _parse_lines(path, offset):
        if undone:
            line.abandoned = any(line.end in span for span in undone)
        yield line


def _parse_lines(path: Path, start: int = 0, stop: int = MAX_OFFSET) -> Iterator[Line]:
    return (line for end, text in read_lines(path, start, stop) if (line := format.parse_line(text, end)))


def _withhold_running_call(lines: Iterable[Line], store: Store, thread: Thread, end: End) -> Iterator[Line]:
    """Withhold a final call that Codex is still running, the reasoning before it and all lines after it.

    A call is synced if its Codex process has exited or was killed. On a resume, Codex answers it with "aborted".
    """
    pending_calls: set[str] = set()
    buffered: list[Line] = []
    for line in lines:
        if line.call_id and line.kind.endswith("_call"):
            pending_calls.add(line.call_id)
        elif line.call_id:
            pending_calls.discard(line.call_id)
        elif line.kind in _BOUNDARY_KINDS or line.role == "user":
            pending_calls.clear()
        buffered.append(line)
        if pending_calls or line.kind == "reasoning":
            continue
        # Token usage lines may occur between reasoning and the item that follows it.
        if len(buffered) == 1 or line.call_id or line.role or line.kind in _BOUNDARY_KINDS:
            yield from buffered
            buffered.clear()
    if buffered and is_thread_loaded(store.root, thread.id, store.root / thread.current.name):
        end.running = True
    else:
        yield from buffered


def _has_rollback_event(path: Path, offset: int) -> bool:
    return any(b'"thread_rolled_back"' in text for _, text in read_lines(path, offset))


def _find_rolled_back_spans(path: Path) -> list[range]:
    """Return the ranges of line ends that a legacy file undoes. Each event counts turns back from its own position."""
    spans, turns, rollbacks = [], [], set()
    turn_start = None
    # A turn whose `user_message` event is lost must still be counted, or a rollback would undo an earlier turn too.
    has_uncounted_prompt = is_counted = False
    for end, text in read_lines(path):
        if (line := format.parse_line(text, end)) is None:
            has_uncounted_prompt |= turn_start is not None and not is_counted
            continue
        is_output = line.role == "assistant" or line.kind in ("reasoning", *format.TURN_ENDS) or bool(line.call_id)
        is_boundary = line.kind in (*format.TURN_STARTS, "thread_rolled_back")
        if line.kind == "user_message" or (has_uncounted_prompt and (is_output or is_boundary)):
            turns.append(turn_start or end)
            turn_start, has_uncounted_prompt, is_counted = None, False, True
        is_counted &= not (is_output or is_boundary)
        if line.kind in format.TURN_STARTS or (line.role == "user" and turn_start is None):
            turn_start = end
        if line.role == "user" and not is_counted:
            content = rawjson.loads(line.body)["payload"].get("content")
            has_uncounted_prompt |= not format.INJECTED_CONTEXT.fullmatch(format.extract_text(content))
        elif line.kind == "thread_rolled_back":
            count = rawjson.loads(line.body)["payload"].get("num_turns")
            if turns and count and line.body not in rollbacks:  # a repeated line has the same timestamp
                spans.append(range(turns[-count:][0], end))
                del turns[-count:]
            rollbacks.add(line.body)
            turn_start = None
    return spans


def _find_reverted_ids(store: Store, thread: Thread, stream: str) -> Iterator[RecordId]:
    """Yield the ids of the lines in the thread's earlier rollouts that a revert has abandoned.

    A second file alone does not prove a revert. It may be a copy, a revert that the index never recorded, or a
    replacement whose import was interrupted.
    """
    current = thread.current
    if current.id == thread.id:
        return
    effective = [
        rollout for rollout in thread.rollouts if current.id not in rollout.supersedes and rollout.inode is not None
    ]
    superseded = {name for rollout in effective for name in rollout.supersedes}
    live = {source.id: end for source, end in store.get_lineage(current)}
    end_offsets: dict[str, int] = {}
    for rollout in effective:
        if rollout.id not in superseded and (not rollout.base or rollout.base[0] in store.rollouts):
            spans = {source.id: end for source, end in store.get_lineage(rollout)}
            if current.id not in spans:
                end_offsets |= {name: max(end, end_offsets.get(name, 0)) for name, end in spans.items()}
    # An inserted or repeated line puts live lines beyond the byte offset of the cut, but changes no ordinal.
    headers = (read_header(store.root / rollout.name) for rollout, _ in store.get_lineage(current)[1:])
    first_reverted = {
        base["thread_id"]: base.get("end_ordinal_exclusive") or 0 for base in (meta["history_base"] for meta in headers)
    }
    for name, end in end_offsets.items():
        position = Position()
        for line in _parse_lines(store.root / store.rollouts[name].name, min(end, live.get(name, 0)), end):
            is_live = line.ordinal is not None and line.ordinal < first_reverted.get(name, 0)
            if (record := position.advance(line, stream)) and not is_live:
                yield stream, record.id
