"""Replace segments by copies: those under a retired key, and those that a prune removed from under a new turn."""

from collections.abc import Collection
from graphlib import TopologicalSorter

from msgspec.structs import replace

from git_agentsync.core.codec import SegmentStore
from git_agentsync.core.graph import Graph
from git_agentsync.core.segments import Header, Segment
from git_agentsync.errors import Damaged


class RekeyingStore:
    """A segment store that can load its copies before the vault has saved them."""

    def __init__(self, store: SegmentStore) -> None:
        self._store = store
        self.copies: dict[str, Header] = {}

    def add(self, segment: Segment) -> str:
        return self._store.add(segment)

    def load(self, name: str) -> Segment:
        header = self.copies.get(name)
        return replace(self._store.load(header.original), header=header) if header else self._store.load(name)

    def copy_segments(self, graph: Graph, names: Collection[str]) -> None:
        """Copy the segments `names`, which are not in `graph`, except those that it or the store lacks a parent of.

        A copy keeps the header of its original, so an alias names the same turn and all machines write the same copy.
        It prunes no trusted segment, which a retired key has no authority to do.
        """
        headers = {}
        for name in names:
            try:
                headers[name] = self._store.load(name).header
            except Damaged:
                continue  # the export sends its records from the local copy instead
        renamed = {name: name for name in graph.pruned | graph.live.keys()}
        renamed |= {header.original: name for name, header in graph.live.items()}
        for name in TopologicalSorter({name: header.parents for name, header in headers.items()}).static_order():
            if (old := headers.get(name)) and all(parent in renamed for parent in old.parents):
                parents = sorted(renamed[parent] for parent in old.parents)
                pruned = [*(each for each in old.pruned if each not in graph.live), name]
                header = replace(old, parents=parents, pruned=pruned, original=name)
                renamed[name] = self._store.add(replace(self._store.load(name), header=header))
                self.copies[renamed[name]] = header


def revive_segments(graph: Graph, store: SegmentStore) -> dict[str, Header]:
    """Copy the segments that lost their root or a value to a concurrent prune, and their ancestors.

    Return the copies, or none if a segment is unavailable. Each copy prunes its original and otherwise differs only in
    its parents, so machines that do this concurrently write the same segments.
    """
    if not (graph.pruned and (graph.is_rootless or graph.dangling)):
        return {}
    parents: dict[str, list[str]] = {}
    pending = list(graph.live)
    while pending:
        if (name := pending.pop()) not in graph.headers:
            return {}
        if name not in parents:
            parents[name] = graph.headers[name].parents
            pending += parents[name]
    names: dict[str, str] = {}
    copies = {}
    for name in TopologicalSorter(parents).static_order():
        if name in graph.live and names.keys().isdisjoint(parents[name]):
            continue
        try:
            old = store.load(name)
        except Damaged:
            return {}
        header = replace(old.header, parents=sorted(names.get(each, each) for each in parents[name]))
        names[name] = name
        while names[name] == name or names[name] in graph.pruned:  # an earlier copy may have been pruned in its turn
            header = replace(header, pruned=[*header.pruned, names[name]])
            names[name] = store.add(Segment(header, old.envelopes, old.bodies))
        copies[names[name]] = header
    return copies
