"""Merge a session's segments into one list of records. Does no I/O and reads no body.

The merge is a union by id, over all streams. The result depends only on the set of segments, so all machines agree.

A rewind drops only what its machine had seen. It does not apply to a turn that another machine continued from
concurrently, since that machine's model must keep seeing what its own turns refer to.
"""

from collections import defaultdict

from msgspec import Struct

from git_agentsync.core.graph import Graph
from git_agentsync.core.model import RecordId
from git_agentsync.core.segments import Envelope, Envelopes


class Drops(Struct):
    dropped: frozenset[RecordId] = frozenset()
    builders: frozenset[str] = frozenset()  # the segments that cancel a drop by building on its record


def resolve_drops(graph: Graph, envelopes: Envelopes) -> Drops:
    """Return the records whose drop nothing cancels."""
    dropping = [name for name, header in graph.live.items() if header.dropped]
    if not dropping:
        return Drops()
    order = graph.sort_topologically()
    bit, lineage = graph.build_masks(order)
    holders: dict[RecordId, int] = defaultdict(int)  # the segments that hold any version of a record
    finished_holders: dict[RecordId, int] = defaultdict(int)  # those that hold a finished one
    for name in order:
        for envelope in envelopes[name]:
            holders[envelope.record] |= bit[name]
            if envelope.finished:
                finished_holders[envelope.record] |= bit[name]

    # For each record, the segments that drop it, each with the segments that cancel that drop.
    drops: dict[RecordId, dict[str, int]] = defaultdict(dict)
    for name in dropping:
        for record in graph.live[name].dropped:
            drops[record][name] = 0

    def is_dropped(record: RecordId, mask: int) -> bool:
        return any(bit[name] & mask and not cancelling & mask for name, cancelling in drops[record].items())

    def list_continued_streams(name: str, rewind: str) -> set[str]:
        """Return the streams in which a segment adds or finishes a record that the rewind knew nothing of."""
        earlier = (lineage[name] | lineage[rewind]) & ~bit[name]
        return {
            e.stream for e in envelopes[name] if not (finished_holders if e.finished else holders)[e.record] & earlier
        }

    builders = set()
    for name in order:
        header, seen = graph.live[name], lineage[name]
        for record in header.restored:
            for rewind in drops[record]:
                if bit[rewind] & seen:
                    drops[record][rewind] |= bit[name]
        for rewind in dropping:
            concurrent = not (bit[rewind] & seen or bit[name] & lineage[rewind])
            if concurrent and header.origin.machine != graph.live[rewind].origin.machine:
                streams = list_continued_streams(name, rewind)
                for record in graph.live[rewind].dropped:
                    if record[0] in streams and holders[record] & seen and not is_dropped(record, seen):
                        drops[record][rewind] |= bit[name]
                        builders.add(name)
    dropped = frozenset(record for record, each in drops.items() if not all(each.values()))
    return Drops(dropped, frozenset(builders))


class Version(Struct, gc=False):
    segment: str
    position: int
    envelope: Envelope


class Choice(Struct, gc=False):
    winner: Version
    stale: bool = False  # see Record.stale


def merge_records(graph: Graph, envelopes: Envelopes) -> dict[RecordId, Choice]:
    """Return the winning version of every record that is not dropped, in the order of first appearance."""
    dropped = resolve_drops(graph, envelopes).dropped
    compacting = [
        name
        for name in graph.live
        if not graph.live[name].stale
        and any(envelope.compaction and envelope.record not in dropped for envelope in envelopes[name])
    ]
    chosen = graph.choose_compaction(compacting)
    summarised = graph.get_lineage([chosen] if chosen else [])
    order = graph.sort_topologically(compacting)
    bit, lineage = graph.build_masks(order)

    candidates: dict[RecordId, list[Version]] = {}
    stale: set[RecordId] = set()
    for name in order:
        for position, envelope in enumerate(envelopes[name]):
            record = envelope.record
            if record in dropped or envelope.part < envelope.parts:
                continue
            if record not in candidates and envelope.compaction and name not in summarised:
                stale.add(record)
            concurrent = [version for version in candidates.get(record, ()) if not lineage[name] & bit[version.segment]]
            candidates[record] = [*concurrent, Version(name, position, envelope)]
    return {record: _choose_winner(versions, graph, record in stale) for record, versions in candidates.items()}


def _choose_winner(versions: list[Version], graph: Graph, stale: bool) -> Choice:
    if len(versions) == 1:
        return Choice(versions[0], stale)

    def get_rank(version: Version) -> tuple[bool, int, str, str]:
        envelope = version.envelope
        return envelope.finished, envelope.time or graph.live[version.segment].time, envelope.digest, version.segment

    return Choice(max(versions, key=get_rank), stale)
