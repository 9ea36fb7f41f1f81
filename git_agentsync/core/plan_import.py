"""Work out what a local session lacks of its segments."""

import re
from collections.abc import Iterator

from git_agentsync.core.codec import SegmentReader, SegmentStore
from git_agentsync.core.graph import Graph
from git_agentsync.core.model import Record
from git_agentsync.core.session import Append, Create, LocalSession, Merge, Place, SyncState, Update
from git_agentsync.errors import Damaged, Deferred
lazy from git_agentsync.core.documents import History

_SAFE_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,199}")


def is_pending(graph: Graph, state: SyncState) -> bool:
    """Return whether the segments hold something that the local copy has not applied."""
    return bool(graph.live) and (state.incomplete or not graph.live.keys() <= state.applied)


def require_safe_id(session_id: str) -> None:
    """Refuse an id that could not safely be a file name or a command's argument."""
    if not _SAFE_ID.fullmatch(session_id):
        raise Damaged("its id is not a plain name", "nothing was written")


def require_complete(graph: Graph) -> None:
    """Raise Deferred if the session lacks its start, a segment that others build on, or a value that it repeats."""
    if graph.missing:
        raise Deferred(
            f"segment {min(graph.missing)[:8]} of it is missing, damaged or under a key that is not unlocked",
            "push from a machine that has it, or run `git agentsync export ID` there to send the session whole",
        )
    if graph.is_rootless or graph.dangling:
        raise Deferred("its start was pruned", "pull and push on the machine that continued it, which sends it whole")


def plan_update(
    graph: Graph, segments: SegmentStore, place: Place, local: LocalSession | None, state: SyncState
) -> Update:
    """Return the update that brings a local copy, or none, up to the graph.

    The copy must have just been exported, so that every turn that it has is among the segments.
    """
    require_safe_id(place.id)
    require_complete(graph)
    reader = SegmentReader(segments, graph)
    updated = max(header.updated for header in graph.live.values())
    source = graph.latest.session
    if not graph.latest.conversation:
        if local is None:
            return Create(place, source, _merge_documents(graph, reader, SyncState()), updated=updated)
        records = _merge_documents(graph, reader, state)
        if state.cursor is None:
            return Merge(place, source, records, local, updated=updated)
        return Append(
            place, source, records, local, state.cursor, updated=updated, applied=state.applied, bases=state.bases
        )
    if local is None:
        chain = graph.find_linear_extension(set())
        return Create(
            place, source, reader.read_merged() if chain is None else reader.read_in_sequence(chain), updated=updated
        )
    is_in_sync = state.cursor is not None and state.applied and not state.incomplete
    if (
        is_in_sync
        and local.directory == place.directory
        and (chain := graph.find_linear_extension(state.applied)) is not None
    ):
        return Append(place, source, reader.read_in_sequence(chain), local, state.cursor, updated=updated)
    return Merge(place, source, reader.read_merged(), local, reader.list_dropped_records(), updated=updated)


def _merge_documents(graph: Graph, reader: SegmentReader, state: SyncState) -> Iterator[Record]:
    """Yield the merged files and deletions that have changed since `state`, or all of them if it has no cursor."""
    applied = set() if state.cursor is None else state.applied
    if applied and not state.bases and (chain := graph.find_linear_extension(applied)) is not None:
        yield from reader.read_in_sequence(chain)
        return
    history = History(graph, reader)
    for path, document in history.documents.items():
        heads = document.get_heads(graph.live)
        if path in state.bases or heads != document.get_heads(applied):
            yield document.get_record(heads)
    yield from history.list_conflict_copies(graph.live)
