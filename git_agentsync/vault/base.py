"""The vault interface that export and import use, and an in-memory implementation."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from git_agentsync.core import segments
from git_agentsync.core.codec import MemorySegments
from git_agentsync.core.graph import Graph
from git_agentsync.core.model import SessionId
from git_agentsync.core.rewrite import revive_segments
from git_agentsync.core.segments import Header, Segment
from git_agentsync.util.clock import get_time_ms


class Vault(ABC):
    """A segment store that also knows each session's graph."""

    @property
    def project(self) -> str:
        """The id that new segments carry."""
        return "0"

    @property
    def can_write(self) -> bool:
        return True

    @abstractmethod
    def add(self, segment: Segment) -> str:
        """Store a new segment and return its name. It is visible only after `save`."""

    @abstractmethod
    def load(self, name: str) -> Segment: ...

    @abstractmethod
    def save(self, kept: Mapping[str, Header]) -> None:
        """Make these of the added segments part of the vault. Those of an export that failed are left out."""

    @abstractmethod
    def list_sessions(self) -> list[SessionId]: ...

    @abstractmethod
    def get_graph(self, session: SessionId, distrusted_too: bool = False) -> Graph: ...

    def list_aliased_sessions(self) -> list[SessionId]:
        """Return the sessions that may have an alias."""
        return self.list_sessions()

    def get_distrusted_segments(self, session: SessionId) -> frozenset[str]:
        """Return the segments that were written under a key after it had been retired."""
        return frozenset()

    def prefetch(self, names: Sequence[str]) -> None:  # noqa: B027
        """Announce that the segments `names` will be loaded in about this order."""

    def revive_sessions(self, sessions: Iterable[SessionId]) -> None:
        """Restore the pruned ancestors of new turns in `list_sessions`, as far as they are still readable."""
        for session in sessions if self.can_write else ():
            if copies := revive_segments(self.get_graph(session), self):
                self.save(copies)

    def make_header(self, session: SessionId) -> Header:
        """Return the header template for a new segment of `session`."""
        agent, id = session
        return Header(
            format=segments.FORMAT,
            version=segments.VERSION,
            project=self.project,
            agent=agent,
            session=id,
            time=get_time_ms(),
        )


class MemoryVault(Vault):
    """Holds segments in memory, such as those of a portable file."""

    def __init__(self, plaintexts: Iterable[bytes] = ()) -> None:
        self._segments = MemorySegments()
        self._headers: dict[SessionId, dict[str, Header]] = defaultdict(dict)
        self.add_plaintexts(plaintexts)

    def add_plaintexts(self, plaintexts: Iterable[bytes]) -> None:
        """Add segments that were written elsewhere."""
        imported = MemorySegments(plaintexts)
        self._segments.plaintexts |= imported.plaintexts
        self.save(imported.build_graph().headers)

    def list_plaintexts(self, session: SessionId) -> list[bytes]:
        return [self._segments.plaintexts[name] for name in self._headers[session]]

    def add(self, segment: Segment) -> str:
        return self._segments.add(segment)

    def load(self, name: str) -> Segment:
        return self._segments.load(name)

    def save(self, kept: Mapping[str, Header]) -> None:
        for name, header in kept.items():
            self._headers[header.agent, header.session][name] = header

    def list_sessions(self) -> list[SessionId]:
        return [session for session, headers in self._headers.items() if headers]

    def get_graph(self, session: SessionId, distrusted_too: bool = False) -> Graph:
        return Graph(dict(self._headers[session]))
