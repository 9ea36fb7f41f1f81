"""Apply the limit on a session's side files. The segment headers hold the total, so it needs no local state."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from git_agentsync.adapters.common.records import FILES
from git_agentsync.core.codec import SegmentReader
from git_agentsync.core.model import SessionId
from git_agentsync.core.segments import Segment
from git_agentsync.core.session import Cursor, FileBudget, Reading, Update
from git_agentsync.sync.stores import Local
from git_agentsync.vault.base import Vault


class SideFileLimit:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._refused: dict[SessionId, set[str]] = {}  # by each session's last reading

    def create_reader(self, local: Local) -> Callable[[Cursor], Reading]:
        """Return a function that reads `local` from a cursor, with the budget that its segments leave."""
        graph = self._vault.get_graph(local.id)
        used = sum(header.file_size for header in graph.live.values())

        @cache
        def load_stored() -> dict[str, set[str]]:
            digests = defaultdict(set)
            for envelopes in SegmentReader(self._vault, graph).load_envelopes().values():
                for envelope in (each for each in envelopes if each.stream == FILES):
                    digests[envelope.id].add(envelope.digest)
            return digests

        def read(cursor: Cursor) -> Reading:
            budget = FileBudget(used)
            self._refused[local.id] = budget.refused
            reading = local.adapter.read(local.session, cursor, budget)
            if reading.whole:
                budget.load_stored = load_stored
            return reading

        return read

    def protect_unsent(self, session: SessionId, update: Update) -> None:
        """Keep `update` from overwriting the local files that the export left out, of which there is no other copy."""
        if update.local and (names := frozenset(self._refused.get(session, ()))):
            update.unsent_files = names
            update.records = (each for each in update.records if each.stream != FILES or each.id not in names)


def get_file_size(segment: Segment) -> int:
    """Return the bytes of a segment's bodies that are side files."""
    pairs = zip(segment.envelopes, segment.bodies, strict=True)
    return sum(len(body) for envelope, body in pairs if envelope.stream == FILES)
