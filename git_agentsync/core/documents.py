"""Merge and compare the files of a session that has documents and no conversation, such as a project's memory.

Each record is a whole version of a file, or its deletion. Concurrent versions merge three-way against their common
ancestors in the graph. The result depends only on the set of segments. docs/format.md is the specification.

On export, a base that is too old lets a removed line come back, and one that is too new removes lines that the local
copy never had. So a base is assumed only on evidence.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from git_agentsync.core.codec import SegmentReader
from git_agentsync.core.graph import Graph
from git_agentsync.core.model import DELETED, FILES, Origin, Record
from git_agentsync.core.text_merge import get_content_lines, merge_text
from git_agentsync.errors import Damaged
from git_agentsync.util import rawjson

_MAX_MERGED_LENGTH = 256 << 10  # characters; the diff takes quadratic time in the worst case

Heads = tuple[str, ...]  # the segments with concurrent versions of one file, by time and then name


class _Merged(NamedTuple):
    text: str | None  # None if the file does not exist
    unmerged: Heads = ()  # the versions that conflict with `text` and cannot be merged by lines


def make_deletion(path: str) -> Record:
    return Record(FILES, path, b"null", DELETED)


def decode_text(record: Record) -> str | None:
    """Return a file's content, or None for a deletion."""
    if record.digest == DELETED:
        return None
    if not isinstance(text := rawjson.loads(record.body), str):
        raise Damaged(f"the content of the file {record.id!r} is not a string")
    return text


def is_mergeable(text: str) -> bool:
    return len(text) <= _MAX_MERGED_LENGTH and "\0" not in text


class Document:
    """The versions of one file. Sets of segments are bit masks, as `Graph.masks` makes them."""

    def __init__(self, path: str, history: History) -> None:
        self.path, self._history = path, history
        self.positions: dict[str, int] = {}  # of the record in each segment that has a version, parents first
        self._merged: dict[Heads, _Merged] = {(): _Merged(None)}

    def get_heads(self, segments: Iterable[str]) -> Heads:
        """Return the latest versions among `segments` and their ancestors."""
        return self._find_heads(self._history.get_lineage(segments))

    def get_text(self, heads: Heads) -> str | None:
        return self._merge(heads).text

    def get_record(self, heads: Heads) -> Record:
        """Return the merged file or its deletion. A merged record has no digest, since it is never stored."""
        if len(heads) == 1:
            return self.load_version(heads[0])
        text = self.get_text(heads)
        return make_deletion(self.path) if text is None else Record(FILES, self.path, rawjson.dumps(text))

    def list_conflict_copies(self, heads: Heads) -> list[Record]:
        """Return the versions that could not be merged, each under a path of its own."""
        stem, extension = posixpath.splitext(self.path)
        versions = map(self.load_version, self._merge(heads).unmerged if len(heads) > 1 else ())
        return [replace(record, id=f"{stem}.{record.digest[:8]}{extension}") for record in versions]

    def load_version(self, segment: str) -> Record:
        return self._history.reader.load_record(segment, self.positions[segment])

    def get_digest(self, segment: str) -> str:
        return self._history.reader.load_envelopes()[segment][self.positions[segment]].digest

    def _find_heads(self, mask: int) -> Heads:
        history, heads = self._history, []
        for segment in reversed(self.positions):
            if history.bit[segment] & mask:
                heads.append(segment)
                mask &= ~history.lineage[segment]
        return tuple(sorted(heads, key=lambda segment: (history.graph.live[segment].time, segment)))

    def _find_base(self, merged: Heads, incoming: str) -> Heads:
        """Return the latest common versions. One that both sides exported independently counts as common."""
        bit, lineage = self._history.bit, self._history.lineage
        ours, theirs = self._history.get_lineage(merged), lineage[incoming]
        base = common = ours & theirs
        duplicates: dict[str, list[str]] = defaultdict(list)
        for segment in self.positions:
            if bit[segment] & theirs & ~common:
                duplicates[self.get_digest(segment)].append(segment)
        versions = sum(map(bit.__getitem__, self.positions))
        for segment in self.positions:
            if bit[segment] & ours & ~common:
                superseded = lineage[segment] & common & versions
                if any(not superseded & ~lineage[other] for other in duplicates[self.get_digest(segment)]):
                    base |= lineage[segment]
        return self._find_heads(base)

    def _merge(self, heads: Heads) -> _Merged:
        """Merge the last head into the merge of the others. Criss-cross merges can nest too deeply for recursion."""
        stack = [heads]
        while stack:
            if (current := stack[-1]) in self._merged:
                stack.pop()
            elif len(current) == 1:
                self._merged[current] = _Merged(decode_text(self.load_version(current[0])))
            else:
                inputs = self._find_base(current[:-1], current[-1]), current[:-1], current[-1:]
                if missing := [each for each in inputs if each not in self._merged]:
                    stack += missing
                else:
                    base, ours, theirs = (self._merged[each] for each in inputs)
                    self._merged[current] = _merge_version(base.text, ours, theirs.text, current[-1])
        return self._merged[heads]


def _merge_version(base: str | None, ours: _Merged, text: str | None, segment: str) -> _Merged:
    """Merge `text`, which is the version in `segment`, into `ours`. An edit beats a deletion."""
    if text in (base, ours.text):
        return ours
    if ours.text in (base, None):
        return ours._replace(text=text)
    if text is None or ours.text is None:
        return ours
    if is_mergeable(ours.text) and is_mergeable(text):
        return ours._replace(text=merge_text(base if base and is_mergeable(base) else "", ours.text, text))
    return ours._replace(unmerged=(*ours.unmerged, segment))


class History:
    """Every version of every file in a graph."""

    def __init__(self, graph: Graph, reader: SegmentReader) -> None:
        self.graph, self.reader = graph, reader
        order, envelopes = graph.sort_topologically(), reader.load_envelopes()
        self.bit, self.lineage = graph.build_masks(order)
        self.documents: dict[str, Document] = {}
        for segment in order:
            for position, envelope in enumerate(envelopes[segment]):
                if envelope.stream == FILES and envelope.part == envelope.parts:
                    if envelope.id not in self.documents:
                        self.documents[envelope.id] = Document(envelope.id, self)
                    self.documents[envelope.id].positions[segment] = position

    def get_lineage(self, segments: Iterable[str]) -> int:
        mask = 0
        for segment in segments:
            mask |= self.lineage.get(segment, 0)
        return mask

    def list_conflict_copies(self, segments: Iterable[str]) -> list[Record]:
        """Return the conflict copies after `segments`, except those that have versions of their own."""
        segments = list(segments)
        copies = (each.list_conflict_copies(each.get_heads(segments)) for each in self.documents.values())
        return [record for records in copies for record in records if record.id not in self.documents]


class DocumentChanges(Struct):
    records: dict[Heads, list[Record]]  # the new versions, by the parents of their segment
    bases: dict[str, list[str]]  # see SyncState.bases


class DocumentComparison(Struct):
    """One comparison of local files with their history."""

    history: History
    applied: set[str]
    bases: dict[str, list[str]]
    origin: Origin | None  # of the local copy; None if what was exported from there came from an earlier store
    is_whole: bool  # the records are all files, changed or not
    has_cursor: bool  # the files that are absent were absent at the last export too

    def find_changes(self, records: Sequence[Record]) -> DocumentChanges:
        documents, default = self.history.documents, self.history.graph.get_heads(self.applied)
        changes = DocumentChanges(defaultdict(list), dict(self.bases))
        copies = {record.id: record.digest for record in self.history.list_conflict_copies(self.history.graph.live)}
        for record in records:
            if (document := documents.get(record.id)) is None:
                if copies.get(record.id) != record.digest:
                    changes.records[tuple(default)].append(record)
                continue
            base, text = document.get_heads(self.bases.get(record.id, default)), decode_text(record)
            if text == document.get_text(base):
                continue
            if (stored := self._find_stored(document, base, record)) is not None:
                changes.bases[record.id] = list(stored)
                continue
            if self.is_whole and not base and text is not None:
                base = self._estimate_base(document, text)
                changes.bases[record.id] = list(base)
            changes.records[base if record.id in changes.bases else tuple(default)].append(record)
        paths = {record.id for record in records}
        if not self.has_cursor:
            absent = (each for path, each in documents.items() if path not in paths)
            changes.bases |= {each.path: [] for each in absent if each.get_text(each.get_heads(default)) is not None}
        if changes.records:
            # An edit would end the conflict, and with it the copy.
            copied = self.history.list_conflict_copies(default)
            changes.records[tuple(default)] += (record for record in copied if record.id not in paths)
        if any(parents != tuple(default) for parents in changes.records):
            # The new segments get ancestors whose other files this copy may never have had.
            changes.bases = dict.fromkeys(documents, default) | changes.bases
        return changes

    def _find_stored(self, document: Document, base: Heads, record: Record) -> Heads | None:
        """Return the versions, later than `base`, that an import would have written as this record."""
        history, text = self.history, decode_text(record)
        candidates = [(each,) for each in document.positions if document.get_digest(each) == record.digest]
        merges = dict.fromkeys([document.get_heads(history.graph.live), base])
        if self.is_whole:
            parents = (header.parents for header in history.graph.live.values())
            merges |= dict.fromkeys(document.get_heads(each) for each in parents if len(each) > 1)
        required = history.get_lineage(base)
        for heads in (*candidates, *(each for each in merges if len(each) > 1)):
            if not required & ~history.get_lineage(heads) and (
                text == document.get_text(heads) or (self.is_whole and text == _build_legacy_union(document, heads))
            ):
                return heads
        return None

    def _estimate_base(self, document: Document, text: str) -> Heads:
        """Return the closest version that `text` contains, or that came from this copy and that `text` mostly keeps."""
        lines, distances = get_content_lines(text), {}
        for segment in document.positions:
            stored = get_content_lines(document.get_text((segment,)) or "")
            origin = self.history.graph.live[segment].origin
            is_own = self.origin and (origin.machine, origin.root) == (self.origin.machine, self.origin.root)
            if (stored and stored <= lines) or (is_own and 2 * len(stored & lines) > len(stored)):
                distances[segment] = len(stored ^ lines)
        return (min(distances, key=distances.__getitem__),) if distances else ()


def _build_legacy_union(document: Document, heads: Iterable[str]) -> str:
    """Return the file that releases up to 2.0 wrote for concurrent versions: every line of each, the newest first."""
    versions = sorted(map(document.load_version, heads), key=lambda record: (record.time, record.digest), reverse=True)
    united, *others = ((decode_text(record) or "").encode("utf-8", "surrogateescape") for record in versions)
    for other in others:
        ours, theirs, united = united.splitlines(), other.splitlines(), b""
        for action, start, end, other_start, other_end in SequenceMatcher(None, ours, theirs, False).get_opcodes():
            lines = ours[start:end] + ([] if action == "equal" else theirs[other_start:other_end])
            united += b"".join(line + b"\n" for line in lines)
    return united.decode("utf-8", "surrogateescape")
