"""Compare a local session with its segments, and write what they lack as new segments."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from git_agentsync.core.codec import SegmentReader, SegmentStore, SegmentWriter
from git_agentsync.core.graph import Graph
from git_agentsync.core.merge import Choice, merge_records, resolve_drops
from git_agentsync.core.model import DELETED, MESSAGES, Record, RecordId
from git_agentsync.core.segments import Envelope, Envelopes, Header
from git_agentsync.core.session import Cursor, End, Reading, SyncState
from git_agentsync.errors import Damaged
lazy from git_agentsync.core.documents import DocumentChanges, DocumentComparison, History
lazy from git_agentsync.core.rewrite import RekeyingStore

_TURN_IDLE_TIMEOUT = 300_000  # milliseconds of silence after which an unfinished turn counts as stopped


class Exported(Struct):
    written: dict[str, Header]
    state: SyncState
    end: End | None = None  # None if the session is forgotten, or pruned and unchanged


class Export(Struct, dict=True):
    """One export of one session."""

    read: Callable[[Cursor], Reading]
    change_token: str
    graph: Graph
    state: SyncState
    segments: SegmentStore
    template: Header  # the header of the new segments, less what only the export knows
    alias: str = ""
    requested: bool = False  # the user named it: it is exported even if it was pruned, and replaces missing segments
    distrusted: frozenset[str] = frozenset()  # late segments under a retired key; the applied ones are copied
    digest: Callable[[Record], str] = attrgetter("digest")  # the one that a stored record would get if it were read now
    repair_record: Callable[[Record, Record], Record] | None = None  # see `Adapter.repair_record`
    parse_events: Callable[[Iterable[Record]], Iterable[object]] = iter  # see `Adapter.events`
    _has_repaired: bool = False

    def run(self) -> Exported:
        if self.graph.is_forgotten:
            return self._make_empty_result()
        copies = self._rekey()
        exported = self._export()
        return replace(exported, written=copies | exported.written)

    def _rekey(self) -> dict[str, Header]:
        """Replace the applied segments under a retired key by copies, also in the sync state. Return the new ones."""
        copies = {}
        if late := (self.state.applied & self.distrusted) - self.graph.pruned:
            self.segments = rekeyed = RekeyingStore(self.segments)
            rekeyed.copy_segments(self.graph, late)
            copies = rekeyed.copies
            self.graph = Graph({**self.graph.headers, **copies})
        if renamed := {header.original: name for name, header in self.graph.live.items() if header.original}:
            applied = {renamed.get(name, name) for name in self.state.applied}
            bases = {path: [renamed.get(name, name) for name in base] for path, base in self.state.bases.items()}
            self.state = replace(self.state, applied=applied, bases=bases)
        return copies

    def _export(self) -> Exported:
        graph, state = self.graph, self.state
        if graph.is_rootless or (self.requested and graph.missing):
            return self._export_whole()
        if graph.pruned and graph.dangling and (repairable := self._find_repairable_segments()):
            return self._export_whole(repairable)
        if not self.template.conversation:
            return self._export_documents()
        reading = self.read(state.cursor if self._trusts_cursor() else None)
        if state.incomplete and not reading.whole:  # a compaction may have been made without the missing records
            reading = self.read(None if any(record.compaction for record in reading) else state.cursor)
        if reading.whole:
            return self._export_differences(reading)
        writer = self._write_records(state.applied, reading)
        end = reading.end()
        dropped = self._list_rewound_records(end, state.applied)
        incomplete = state.incomplete or dropped != end.dropped
        return self._close_writer(writer, end, state.applied, dropped=dropped, incomplete=incomplete)

    @cached_property
    def _envelopes(self) -> Envelopes:
        return self._reader.load_envelopes()

    @cached_property
    def _reader(self) -> SegmentReader:
        return SegmentReader(self.segments, self.graph)

    @cached_property
    def _merged(self) -> dict[RecordId, Choice]:
        return merge_records(self.graph, self._envelopes)

    def _repair_message(self, record: Record) -> Record:
        """Return `record` with what a damaged store has lost of it, so that it replaces no intact version."""
        choice = self._merged.get((record.stream, record.id)) if record.stream == MESSAGES else None
        if self.repair_record and choice and choice.winner.envelope.digest != record.digest:
            with suppress(Damaged):  # the stored version is unreadable
                stored = self._reader.load_record(choice.winner.segment, choice.winner.position)
                repaired = self.repair_record(record, stored)
                self._has_repaired |= repaired is not record
                return repaired
        return record

    def _lacks_turns(self, graph: Graph, accounted_ids: Collection[RecordId], streams: Collection[str]) -> bool:
        """Return whether `graph` shows the model events in `streams` from records that are not in `accounted_ids`."""
        choices = merge_records(graph, self._envelopes)
        missing: set[RecordId] = set()
        for record_id, choice in choices.items():
            if choice.winner.envelope.compaction:
                if record_id in accounted_ids and not choice.stale:
                    missing.clear()
            elif record_id[0] in streams and record_id not in accounted_ids:
                missing.add(record_id)

        def count_events(excluded: Collection[RecordId]) -> int:
            versions = (choice.winner for record_id, choice in choices.items() if record_id not in excluded)
            records = (self._reader.load_record(version.segment, version.position) for version in versions)
            return sum(1 for _ in self.parse_events(records))

        # Earlier releases exported bookkeeping records that no copy has any more.
        with suppress(Damaged):
            return bool(missing) and count_events(missing) != count_events(())
        return True

    def _list_rewound_records(self, end: End, applied: Iterable[str]) -> list[RecordId]:
        """Return the records that the store has rewound, less those that another machine built on."""
        if not end.dropped:
            return []
        kept = _find_continued_records(
            self.graph.get_subgraph(applied), self._envelopes, end.dropped, self.template.origin.machine
        )
        return [record for record in end.dropped if record not in kept]

    def _trusts_cursor(self) -> bool:
        """Return whether all records after the cursor are new and descend from all applied segments.

        An unapplied segment of this machine comes from an interrupted run or another clone. One that drops records
        needs a comparison to show whether the local copy still has them.
        """
        applied, machine = self.state.applied, self.template.origin.machine
        others = (header for name, header in self.graph.live.items() if name not in applied)
        needs_comparison = any(header.origin.machine == machine or header.dropped for header in others)
        return bool(applied) and applied <= self.graph.live.keys() and not needs_comparison

    def _export_differences(self, reading: Reading) -> Exported:
        graph, state = self.graph, self.state
        local, compactions = {}, []
        for record in reading:
            local[record.stream, record.id] = record.digest
            if record.compaction:
                compactions.append((record.stream, record.id))
        envelopes = self._envelopes
        known = {(envelope.record, envelope.digest) for name in graph.live for envelope in envelopes[name]}
        unchanged = self._find_equivalent_digests(dict(local.items() - known))
        local |= unchanged
        all_dropped = resolve_drops(graph, envelopes).dropped
        applied = _infer_applied_segments(graph, envelopes, local, all_dropped) | graph.get_lineage(state.applied)
        current = {
            record: choice.winner.envelope
            for record, choice in merge_records(graph.get_subgraph(applied), envelopes).items()
        }
        incomplete = state.incomplete or not _covers_records(local, all_dropped, current.values())

        end = reading.end()
        truncated: list[RecordId] = []
        if not state.incomplete:
            own = (name for name, header in graph.live.items() if header.origin.machine == self.template.origin.machine)
            held = {name: envelopes[name] for name in graph.get_lineage({*own, *state.applied})}
            truncated = _find_truncated_records(end.cuts, known, graph, held, local)
        if streams := {record[0] for record in compactions if (record, local[record]) not in known}:
            accounted_ids = {*local, *all_dropped, *end.dropped, *truncated}
            # Without sync state, a copy that is truncated within its first segment shows no segment as applied.
            base = graph.get_subgraph(applied) if applied or graph.pruned else graph
            if self._lacks_turns(base, accounted_ids, streams):
                self.template, incomplete = replace(self.template, stale=True), True

        new: Iterable[Record] = ()
        if any(
            (record, digest) not in known or (record in current and current[record].digest != digest)
            for record, digest in local.items()
        ):
            reading, up_to_date = self.read(None), bool(state.applied) and not incomplete
            skipped = all_dropped | unchanged.keys()
            live = (record for record in reading if (record.stream, record.id) not in skipped)
            live = (
                each if ((each.stream, each.id), each.digest) in known else self._repair_message(each) for each in live
            )
            # After a prune there may be no segment to build on. The new records alone could then sort before the start.
            whole = bool(graph.pruned) and not applied
            new = (record for record in live if whole or _is_new_record(record, known, current, up_to_date))
        writer = self._write_records(applied, new)
        end = reading.end()
        end.dropped += truncated

        # Without sync state, a segment whose records were all rewound here does not show as applied.
        shown = {record for record, _ in known} - resolve_drops(graph.get_subgraph(applied), envelopes).dropped
        dropped = _list_new_drops(self._list_rewound_records(end, applied), shown, all_dropped)
        restored = []
        if dropped and not state.incomplete:
            restored = _list_restored_records(
                local, resolve_drops(graph.get_subgraph(state.applied & applied), envelopes).dropped
            )
        if writer.has_records:
            dropped += _list_shared_drops(local, current, all_dropped)
        incomplete = incomplete or not all_dropped.difference(restored).isdisjoint(local)
        return self._close_writer(writer, end, applied, dropped=dropped, restored=restored, incomplete=incomplete)

    def _export_documents(self) -> Exported:
        """Write each changed or deleted file as a child of the versions that the local copy of it was based on."""
        graph, state = self.graph, self.state
        reading = self.read(state.cursor)
        records, end, is_whole = list(reading), reading.end(), reading.whole
        if end.is_reset:
            state = SyncState()
        elif not (is_whole or state.applied <= graph.live.keys()):  # unchanged files may have lost their segments
            records, is_whole = [*(each for each in records if each.digest == DELETED), *self.read(None)], True
        applied = graph.get_lineage(state.applied)
        heads = tuple(graph.get_heads(applied))
        if not (is_whole or state.bases) and (not records or (len(heads) == 1 and applied == graph.live.keys())):
            changes = DocumentChanges({heads: records}, {})
        else:
            history = History(graph, SegmentReader(self.segments, graph))
            origin = None if end.is_reset else self.template.origin
            comparison = DocumentComparison(history, applied, state.bases, origin, is_whole, state.cursor is not None)
            changes = comparison.find_changes(records)
        changes.records.setdefault(heads, [])
        written: dict[str, Header] = {}
        for parents, versions in changes.records.items():
            writer = self._write_records(set(parents), versions)
            if parents == heads:
                exported = self._close_writer(writer, end, applied)
            else:
                writer.close()
            written |= writer.written
            changes.bases |= {each.id: [*writer.written][-1:] for each in versions if each.id in changes.bases}
        applied |= written.keys()
        incomplete = state.incomplete or end.is_reset or bool(changes.bases)
        return Exported(
            written, replace(exported.state, applied=applied, bases=changes.bases, incomplete=incomplete), end
        )

    def _find_equivalent_digests(self, local: dict[RecordId, str]) -> dict[RecordId, str]:
        """Return the stored digests of the records that differ from a stored version only in local fields."""
        readable = self.graph.live.keys() - self.graph.dangling
        names = (
            name for name, each in self._envelopes.items() if name in readable and any(e.record in local for e in each)
        )
        stored = (((r.stream, r.id), r) for r in SegmentReader(self.segments, self.graph).read_in_sequence(names))
        return {id: record.digest for id, record in stored if id in local and self.digest(record) == local[id]}

    def _find_repairable_segments(self) -> set[str]:
        """Return the segments that refer to a pruned value and that the local copy can replace."""
        graph, envelopes, reading = self.graph, self._envelopes, self.read(None)
        local = {(record.stream, record.id): record.digest for record in reading}
        all_dropped = resolve_drops(graph, envelopes).dropped.union(
            self._list_rewound_records(reading.end(), graph.live)
        )
        applied = _infer_applied_segments(graph, envelopes, local, all_dropped) | self.state.applied
        return {name for name in graph.dangling & applied if _covers_records(local, all_dropped, envelopes[name])}

    def _export_whole(self, repaired: Collection[str] = ()) -> Exported:
        """Give the session a new start, unless it was pruned and has not moved since."""
        graph, applied = self.graph, self.state.applied
        if graph.pruned and not (self.requested or repaired or applied & graph.live.keys() or self._was_continued()):
            return self._make_empty_result()
        reading = self.read(None)
        if not graph.live:
            return self._close_writer(self._write_records(set(), reading), reading.end(), set())
        envelopes = self._envelopes
        all_dropped = resolve_drops(graph, envelopes).dropped
        writer, sent = self._write_records(set(), ()), set(all_dropped)
        for record in reading:
            if (record.stream, record.id) not in sent:
                sent.add((record.stream, record.id))
                writer.add(self._repair_message(record))
        end = reading.end()
        dropped = all_dropped.union(self._list_rewound_records(end, graph.live))
        sent |= dropped
        sent |= {each.record for name in graph.live for each in envelopes[name] if each.digest == DELETED}
        covered = {name for name in graph.live if all(envelope.record in sent for envelope in envelopes[name])}
        # A missing segment may hold more than this copy does, unless the copy has all that was built on it.
        replaced = covered | graph.missing if covered == graph.live.keys() else covered & applied
        return self._close_writer(writer, end, set(), dropped=sorted(dropped), replaced=replaced.union(repaired))

    def _was_continued(self) -> bool:
        """Return whether the copy has changed since the prune. If not, it ends where a pruned segment did."""
        reading = self.read(self.state.cursor)
        counts: Counter[str] = Counter()
        last = {}
        for record in reading:
            counts[record.stream] += 1
            last[record.stream] = record.id
        if not reading.whole or not counts:
            return bool(counts)
        conversation = max(counts, key=counts.__getitem__)
        return not any((conversation, last[conversation]) in header.ends for header in self.graph.headers.values())

    def _make_empty_result(self) -> Exported:
        return Exported({}, replace(self.state, change_token=self.change_token))

    def _write_records(self, applied: set[str], records: Iterable[Record]) -> SegmentWriter:
        writer = SegmentWriter(self.segments, self.graph, replace(self.template, parents=self.graph.get_heads(applied)))
        for record in records:
            writer.add(record)
        return writer

    def _close_writer(
        self,
        writer: SegmentWriter,
        end: End,
        applied: set[str],
        *,
        dropped: Iterable[RecordId] = (),
        restored: Iterable[RecordId] = (),
        replaced: Iterable[str] = (),
        incomplete: bool = False,
    ) -> Exported:
        pruned = sorted(((self.state.applied & self.distrusted) - self.graph.pruned).union(replaced))
        writer.close(
            unfinished=end.unfinished,
            running=end.running or (end.unfinished and self.template.time - self.template.updated < _TURN_IDLE_TIMEOUT),
            dropped=list(dropped),
            restored=list(restored),
            alias=self.alias,
            pruned=pruned,
        )
        # A running call can end with no change to the store, when its agent exits. So it is read again next time.
        change_token = "" if end.running else self.change_token
        state = SyncState(change_token, end.cursor, applied | writer.written.keys(), incomplete or self._has_repaired)
        return Exported(writer.written, state, end)


Digests = Mapping[RecordId, str]  # a copy's live records, each with its digest
Versions = Collection[tuple[RecordId, str]]


def _covers_records(local: Digests, dropped: Collection[RecordId], envelopes: Iterable[Envelope]) -> bool:
    """Return whether a copy has all these records. Compactions do not count, since an import may omit one."""
    return all(each.compaction or each.record in local or each.record in dropped for each in envelopes)


def _infer_applied_segments(
    graph: Graph, envelopes: Envelopes, local: Digests, dropped: Collection[RecordId]
) -> set[str]:
    """Return the segments that a copy's records show it to have applied, and their ancestors.

    A copy has applied a segment if it holds a version that first appeared there, and all of that segment's
    conversation. That is the segment's first stream, and `messages`, which follows a stream of headers. An agent's
    clean-up may have removed side files.
    """
    earlier: set[tuple[RecordId, str]] = set()
    applied = []
    for name in graph.sort_topologically():
        versions = {(each.record, each.digest) for each in envelopes[name]}
        introduced = any(local.get(record) == digest for record, digest in versions - earlier)
        conversation = (each for each in envelopes[name] if each.stream in (envelopes[name][0].stream, MESSAGES))
        if introduced and _covers_records(local, dropped, conversation):
            applied.append(name)
        earlier |= versions
    return graph.get_lineage(applied)


def _is_new_record(record: Record, known: Versions, current: Mapping[RecordId, Envelope], up_to_date: bool) -> bool:
    """Return whether a local record has to be exported.

    `known` is every version in any segment, and `current` the winning ones among the applied segments. A record that is
    back at an earlier version was changed here only if the copy is known to be up to date, and not merely an old one.
    """
    record_id = record.stream, record.id
    if (record_id, record.digest) not in known:
        return True
    winner = current.get(record_id)
    return up_to_date and winner is not None and winner.digest != record.digest and not 0 < record.time <= winner.time


def _find_continued_records(
    graph: Graph, envelopes: Envelopes, rewound: Collection[RecordId], machine: str
) -> set[RecordId]:
    """Return the records in `rewound` that another machine's turns continue from, which must be kept.

    `graph` has the applied segments. A rewind removes all that follows it, so any turns that remain were imported
    afterwards. OpenCode's undo, for example, becomes final only at the next prompt.
    """
    drops = resolve_drops(graph, envelopes)
    first = {each.record: name for name in reversed(graph.sort_topologically()) for each in envelopes[name]}
    new_drops = set(rewound) & first.keys() - drops.dropped
    preceding = graph.get_lineage({first[record] for record in new_drops})
    later: dict[str, set[str]] = defaultdict(set)  # for each stream, the segments that continue it
    for name in graph.live.keys() - preceding:
        if graph.live[name].origin.machine != machine or name in drops.builders:
            for each in envelopes[name]:
                if first[each.record] == name and not each.compaction and each.record not in drops.dropped:
                    later[each.stream].add(name)
    seen = {stream: graph.get_lineage(names) for stream, names in later.items()}
    return {record for record in new_drops if first[record] in seen.get(record[0], ())}


def _find_truncated_records(
    cuts: Iterable[RecordId], known: Versions, graph: Graph, held: Envelopes, local: Digests
) -> list[RecordId]:
    """Return the records that a copy once held and now lacks, at the end of the streams that a rewind has newly cut.

    A cut that is in a segment already explains no later loss. A missing record that a present one follows is damage.
    """
    dropped: set[RecordId] = set()
    for stream in {cut[0] for cut in cuts if (cut, local.get(cut)) not in known}:
        records = {name: [each.record for each in held[name] if each.stream == stream] for name in held}
        present = (name for name in records if any(record in local for record in records[name]))
        continued = graph.get_lineage(parent for name in present for parent in graph.live[name].parents)
        for name in records.keys() - continued:
            dropped.update(takewhile(lambda record: record not in local, reversed(records[name])))
    return sorted(dropped)


def _list_new_drops(
    rewound: Iterable[RecordId], shown: Collection[RecordId], dropped: Collection[RecordId]
) -> list[RecordId]:
    """Return the rewound records that other machines may still show: they are in a segment, and not dropped yet."""
    return [record for record in rewound if record in shown and record not in dropped]


def _list_shared_drops(local: Digests, current: Iterable[RecordId], dropped: Collection[RecordId]) -> list[RecordId]:
    """Return the records that segments not yet applied drop, and that this copy does not show either.

    New turns must drop these too, or they would seem to be built on them and so bring them back.
    """
    return [record for record in current if record in dropped and record not in local]


def _list_restored_records(local: Digests, dropped_before: Iterable[RecordId]) -> list[RecordId]:
    """Return the records that a copy had dropped and now shows again, as when two windows take turns on a session."""
    return sorted(record for record in dropped_before if record in local)
