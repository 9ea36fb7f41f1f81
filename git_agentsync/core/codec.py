"""Write records into segments, and read them back.

A large string is stored where it first appears, and later records refer to it by its hash. Any segment that holds the
value satisfies a reference, including one that replaced the first.
"""

import binascii
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Protocol
lazy import hashlib

from msgspec.structs import replace

from git_agentsync.core import segments
from git_agentsync.core.graph import Graph
from git_agentsync.core.merge import merge_records, resolve_drops
from git_agentsync.core.model import DELETED, MAX_RECORD, Record, RecordId
from git_agentsync.core.segments import Envelope, Envelopes, Header, Segment, Span
from git_agentsync.errors import Damaged

LARGE_VALUE_SIZE = 64 << 10  # bytes between a string's quotes
_BARE_QUOTE = re.compile(rb'"(?<!\\")')


def deduplicate_values(body: bytes, stored: set[str]) -> tuple[bytes, tuple[Span, ...], tuple[Span, ...]]:
    """Return `body` without the values in `stored`, the spans of the values it keeps, and references to the others.

    The hashes of the kept values are added to `stored`.
    """
    view, chunks, holds, refers = memoryview(body), [], [], []
    copied = removed = 0
    for start, end in _find_large_strings(body):
        span = Span(start - removed, end - start, _hash_value(view[start:end]))
        if span.hash in stored:
            refers.append(span)
            chunks.append(view[copied:start])
            copied, removed = end, removed + span.size
        else:
            holds.append(span)
            stored.add(span.hash)
    return b"".join([*chunks, view[copied:]]) if refers else body, tuple(holds), tuple(refers)


def restore_values(body: bytes, refers: Sequence[Span], get_value: Callable[[str], bytes]) -> bytes:
    """Reverse `deduplicate_values`. `get_value` returns the value for a hash."""
    if len(body) + sum(span.size for span in refers) > MAX_RECORD:
        raise Damaged(f"a record would be larger than {MAX_RECORD >> 20} MiB")
    chunks: list[bytes] = []
    copied = 0
    for span in refers:
        if not copied <= span.at <= len(body) or len(value := get_value(span.hash)) != span.size:
            raise Damaged("a reference to a large value does not fit its record")
        chunks += body[copied : span.at], value
        copied = span.at
    return b"".join([*chunks, body[copied:]])


def extract_values(body: bytes, holds: Sequence[Span]) -> dict[str, bytes]:
    """Return the values that a stored body holds, verified, by their hashes."""
    found, end = {}, 0
    for span in holds:
        found[span.hash] = body[span.at : span.at + span.size]
        if span.at < end or _hash_value(found[span.hash]) != span.hash:
            raise Damaged("a large value is not what its record says")
        end = span.at + span.size
    return found


def _find_large_strings(body: bytes) -> Iterator[tuple[int, int]]:
    """Yield where the content of each large string starts and ends."""
    half = LARGE_VALUE_SIZE // 2
    if all(_BARE_QUOTE.search(body, offset, offset + half) for offset in range(0, len(body) - half, half)):
        return  # a large string would fill one of these ranges
    if b"\\" in body:
        body = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    outside, probe = 0, LARGE_VALUE_SIZE  # `outside` is an offset that is not inside a string
    while (end := body.find(b'"', probe)) >= 0:
        start = body.rfind(b'"', 0, probe) + 1
        if end - start >= LARGE_VALUE_SIZE and body.count(b'"', outside, start) % 2:
            yield start, end
            outside = end + 1
        probe = end + LARGE_VALUE_SIZE


def _hash_value(value: bytes | memoryview) -> str:
    return hashlib.sha256(value).hexdigest()


class SegmentStore(Protocol):
    """A content-addressed store of segments."""

    def add(self, segment: Segment) -> str:
        """Keep a new segment, and return its name."""

    def load(self, name: str) -> Segment: ...


class MemorySegments:
    """Stores segments in memory, such as those of a portable file."""

    def __init__(self, plaintexts: Iterable[bytes] = ()) -> None:
        self.plaintexts = {self._compute_name(plaintext): plaintext for plaintext in plaintexts}

    def add(self, segment: Segment) -> str:
        plaintext = segments.encode(segment)
        name = self._compute_name(plaintext)
        self.plaintexts[name] = plaintext
        return name

    def load(self, name: str) -> Segment:
        return segments.decode(self.plaintexts[name])

    def build_graph(self) -> Graph:
        return Graph({name: segments.decode_header(plaintext) for name, plaintext in self.plaintexts.items()})

    @staticmethod
    def _compute_name(plaintext: bytes) -> str:
        return hashlib.sha256(plaintext).hexdigest()[:32]


class SegmentWriter:
    """Cuts a stream of records into segments, each built on the one before.

    A large value that the new segments or their ancestors in the graph hold already is only referred to.
    """

    def __init__(self, store: SegmentStore, graph: Graph, template: Header) -> None:
        self.written: dict[str, Header] = {}
        self._store, self._graph, self._template, self._parents = store, graph, template, template.parents
        self._envelopes: list[Envelope] = []
        self._bodies: list[bytes] = []
        self._size = 0

    @property
    def has_records(self) -> bool:
        return bool(self._bodies or self.written)

    def add(self, record: Record) -> None:
        envelope = Envelope(record.stream, record.id, record.digest, record.time, record.finished, record.compaction)
        body = record.body
        if len(body) > LARGE_VALUE_SIZE:
            body, envelope.holds, envelope.refers = deduplicate_values(body, self._stored_hashes)
        if len(body) <= segments.TARGET_SIZE:
            self._append(envelope, body, len(record.body))
            return
        starts = range(0, len(body), segments.PART_SIZE)
        for number, start in enumerate(starts, 1):
            self._flush()
            chunk = b'"%s"' % binascii.b2a_base64(body[start : start + segments.PART_SIZE], newline=False)
            removed_size = len(record.body) - len(body) if number == len(starts) else 0
            self._append(replace(envelope, part=number, parts=len(starts)), chunk, len(chunk) + removed_size)

    def close(self, **last: object) -> None:
        """Write the last segment, with these header fields. It is written even if empty when one of them is set."""
        if self._bodies or any(value for name, value in last.items() if name not in ("unfinished", "running")):
            self._write(**last)

    @cached_property
    def _stored_hashes(self) -> set[str]:
        return set(self._graph.get_value_holders(self._graph.get_lineage(self._parents)))

    def _append(self, envelope: Envelope, body: bytes, size: int) -> None:
        if self._size + size > segments.TARGET_SIZE or len(self._bodies) >= 20_000:
            self._flush()
        self._envelopes.append(envelope)
        self._bodies.append(body)
        self._size += size

    def _flush(self) -> None:
        if self._bodies:
            self._write(unfinished=True)

    def _write(self, **fields: object) -> None:
        header = replace(self._template, size=self._size, **fields)
        header.holds = [span.hash for each in self._envelopes for span in each.holds if each.part == each.parts]
        header.refers = sorted({span.hash for each in self._envelopes for span in each.refers})
        parent_versions = {(self.written.get(name) or self._graph.live[name]).version for name in header.parents}
        if segments.WITH_DELETIONS in parent_versions or any(each.digest == DELETED for each in self._envelopes):
            header.version = segments.WITH_DELETIONS
        elif header.refers:
            header.version = segments.WITH_REFERENCES
        name = self._store.add(Segment(header, self._envelopes, self._bodies))
        self.written[name] = header
        self._template = replace(self._template, parents=[name])
        self._envelopes, self._bodies, self._size = [], [], 0


class SegmentReader:
    """Reads one session's records, holding only a few segments in memory."""

    def __init__(self, store: SegmentStore, graph: Graph) -> None:
        self._graph = graph
        self._load = lru_cache(maxsize=3)(store.load)
        self._envelopes: Envelopes = {}
        self._values: dict[str, bytes] = {}

    def load_envelopes(self) -> Envelopes:
        self._envelopes = self._envelopes or {name: self._load(name).envelopes for name in self._graph.live}
        return self._envelopes

    def list_dropped_records(self) -> frozenset[RecordId]:
        """Return the records that were rewound, and that no machine went back to or built on."""
        rewound = any(header.dropped for header in self._graph.live.values())
        return resolve_drops(self._graph, self.load_envelopes()).dropped if rewound else frozenset()

    def read_merged(self) -> Iterator[Record]:
        """Yield each record once, in its winning version."""
        for choice in merge_records(self._graph, self.load_envelopes()).values():
            record = self.load_record(choice.winner.segment, choice.winner.position)
            record.stale = choice.stale
            yield record

    def read_in_sequence(self, names: Iterable[str]) -> Iterator[Record]:
        """Yield every version in these segments, as written."""
        for name in names:
            for position, envelope in enumerate(self._load(name).envelopes):
                if envelope.part == envelope.parts:
                    yield self.load_record(name, position)

    def load_record(self, name: str, position: int) -> Record:
        segment = self._load(name)
        e = segment.envelopes[position]
        body = segment.bodies[position] if e.parts == 1 else self._join_parts(segment, position)
        if e.refers:
            body = restore_values(body, e.refers, self._load_value)
        return Record(e.stream, e.id, body, e.digest, e.time, e.finished, e.compaction, segment.header.origin)

    @cached_property
    def _holders(self) -> dict[str, str]:
        return self._graph.get_value_holders(self._graph.live)

    def _load_value(self, value_hash: str) -> bytes:
        """Return a large value. The others in its segment are kept too, since what repeats one tends to repeat all."""
        if value_hash not in self._values and value_hash in self._holders:
            if sum(map(len, self._values.values())) > MAX_RECORD // 4:
                self._values.clear()
            segment = self._load(self._holders[value_hash])
            for position, e in enumerate(segment.envelopes):
                if e.holds and e.part == e.parts:
                    body = segment.bodies[position] if e.parts == 1 else self._join_parts(segment, position)
                    self._values |= extract_values(body, e.holds)
        if value_hash not in self._values:
            raise Damaged("a large value that it repeats is missing", "pull and push on the machine that continued it")
        return self._values[value_hash]

    def _join_parts(self, segment: Segment, position: int) -> bytes:
        """Join a large record's parts. Each is the last record of the only parent of the segment with the next."""
        last = segment.envelopes[position]
        chunks = [segment.bodies[position]]
        for number in range(last.parts - 1, 0, -1):
            parents = segment.header.parents
            if len(parents) == 1 and parents[0] in self._graph.live:
                segment = self._load(parents[0])
            if segment.envelopes[-1:] != [replace(last, part=number)]:
                raise Damaged("a part of a large record is missing")
            chunks.append(segment.bodies[-1])
        return b"".join(binascii.a2b_base64(chunk[1:-1]) for chunk in reversed(chunks))
