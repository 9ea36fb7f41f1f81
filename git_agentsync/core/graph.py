"""The graph of one session's segments, from their headers alone. Does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from git_agentsync.core.segments import Header


class Graph:
    def __init__(self, headers: Mapping[str, Header]) -> None:
        self.headers = headers
        self.is_forgotten = any(header.tombstone == "forget" for header in headers.values())
        self.pruned = {name for header in headers.values() for name in header.pruned}
        self.live = {
            name: header
            for name, header in headers.items()
            if not (self.is_forgotten or header.tombstone or name in self.pruned)
        }

    @property
    def dead(self) -> set[str]:
        """The segments that are no longer kept or sent. Tombstones stay."""
        return {name for name, header in self.headers.items() if name not in self.live and not header.tombstone}

    @property
    def tombstoned(self) -> set[str]:
        """The dead segments that a tombstone has removed, rather than a segment that replaces them."""
        named = {name for header in self.headers.values() if header.tombstone for name in header.pruned}
        return self.dead if self.is_forgotten else self.dead & named

    @property
    def missing(self) -> set[str]:
        """The segments that are built on, but neither here nor pruned."""
        return {parent for header in self.live.values() for parent in header.parents} - self.live.keys() - self.pruned

    @property
    def is_rootless(self) -> bool:
        """Whether no live segment is a root."""
        return all(header.parents for header in self.live.values())

    @property
    def dangling(self) -> set[str]:
        """The segments that refer to a large value which no live segment holds."""
        held = self.get_value_holders(self.live)
        return {name for name, header in self.live.items() for value in header.refers if value not in held}

    @property
    def latest(self) -> Header:
        """The header of the head that was exported last."""
        return max((self.live[name] for name in self.get_heads(self.live)), key=lambda header: header.time)

    def get_heads(self, names: Collection[str]) -> list[str]:
        """Return those of these segments that none of the others builds on."""
        return sorted(set(names) - {parent for name in names for parent in self.live[name].parents})

    def get_lineage(self, names: Iterable[str]) -> set[str]:
        """Return these segments and all that they build on."""
        found: set[str] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name not in found and name in self.live:
                found.add(name)
                pending += self.live[name].parents
        return found

    def get_value_holders(self, names: Iterable[str]) -> dict[str, str]:
        """Return one of these segments for each large value that they hold, by its hash."""
        return {value: name for name in names for value in self.live[name].holds}

    def build_masks(self, order: Sequence[str]) -> tuple[dict[str, int], dict[str, int]]:
        """Return a bit for each segment, and each one's lineage as a set of those bits. Parents must come first."""
        bit = {name: 1 << number for number, name in enumerate(order)}
        lineage = dict(bit)
        for name in order:
            for parent in self.live[name].parents:
                lineage[name] |= lineage.get(parent, 0)
        return bit, lineage

    def get_subgraph(self, names: Iterable[str]) -> Graph:
        """Return the graph as it was when it had just these segments."""
        earlier = Graph({name: self.live[name] for name in names})
        earlier.pruned = self.pruned
        return earlier

    def find_linear_extension(self, applied: set[str]) -> list[str] | None:
        """Return the other segments in order, if they only add to the end of the applied ones, one after another."""
        if not applied <= self.live.keys():
            return None
        pending = {tuple(sorted(self.live[name].parents)): name for name in self.live.keys() - applied}
        chain: list[str] = []
        heads = tuple(self.get_heads(applied))
        while name := pending.pop(heads, None):
            if self.live[name].dropped or self.live[name].restored or self.live[name].stale:
                return None
            chain.append(name)
            heads = (name,)
        return chain if len(chain) + len(applied) == len(self.live) else None

    def sort_topologically(self, compacting: Collection[str] = ()) -> list[str]:
        """Return every live segment after those it builds on, each branch whole, the same on every machine.

        The chosen compaction and all that it saw come first, so that it hides nothing else. The tail of an unfinished
        turn comes before other machines' continuations. Time only settles what is left, so a wrong clock costs nothing.
        """
        chosen = self.choose_compaction(compacting)
        first = self.get_lineage([chosen] if chosen else [])
        children: dict[str, list[str]] = defaultdict(list)
        parent_counts = {}
        for name, header in self.live.items():
            parents = {parent for parent in header.parents if parent in self.live}
            parent_counts[name] = len(parents)
            for parent in parents:
                children[parent].append(name)
        ordered: list[str] = []

        def get_rank(name: str) -> tuple[bool, bool, bool, bool, int, str]:
            header = self.live[name]
            follows = bool(ordered) and ordered[-1] in header.parents
            return name not in first, self._is_orphan(name), not self._is_tail(name), not follows, header.time, name

        ready = [name for name, count in parent_counts.items() if not count]
        while ready:
            ordered.append(min(ready, key=get_rank))
            ready.remove(ordered[-1])
            for child in children[ordered[-1]]:
                parent_counts[child] -= 1
                if not parent_counts[child]:
                    ready.append(child)
        return ordered

    def choose_compaction(self, compacting: Collection[str]) -> str | None:
        """Return the latest of the segments that hold a compaction and that no other such builds on."""
        seen = self.get_lineage(parent for name in compacting for parent in self.live[name].parents)
        for name in sorted(set(compacting) - seen, key=lambda name: (self.live[name].time, name), reverse=True):
            # What an orphan saw is unknown, since its base is gone.
            if any(not self.live[earlier].parents for earlier in self.get_lineage([name])):
                return name
        return None

    def _is_orphan(self, name: str) -> bool:
        """Return whether none of a segment's parents is live."""
        parents = self.live[name].parents
        return bool(parents) and not any(parent in self.live for parent in parents)

    def _is_tail(self, name: str) -> bool:
        """Return whether a segment continues a turn that its own machine left unfinished."""
        header = self.live[name]
        parents = (self.live[parent] for parent in header.parents if parent in self.live)
        return any(parent.unfinished and parent.origin.machine == header.origin.machine for parent in parents)
