"""List a project's sessions, local and synced, find one by what the user typed, and read it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from git_agentsync.core.codec import SegmentReader
from git_agentsync.core.events import Event
from git_agentsync.core.graph import Graph
from git_agentsync.core.model import Record, SessionId
from git_agentsync.core.segments import Header
from git_agentsync.core.session import LocalSession
from git_agentsync.errors import AgentsyncError
from git_agentsync.state.pending import Pending
from git_agentsync.sync.project import Project
from git_agentsync.sync.stores import Local
from git_agentsync.vault.base import Vault

_NO_SEGMENTS = Graph({})


class Entry(Struct):
    agent: str
    id: str
    local: Local | None = None
    graph: Graph = _NO_SEGMENTS
    aliases: dict[str, str] = field(default_factory=dict)  # the segment that carries each name

    @property
    def session(self) -> SessionId:
        return self.agent, self.id

    @property
    def about(self) -> LocalSession | Header:
        """What has the session's title, and says whether it is archived or a conversation."""
        return self.local.session if self.local else self.graph.latest

    @property
    def updated(self) -> int:
        return max([self.about.updated, *(header.updated for header in self.graph.live.values())])

    @property
    def size(self) -> int:
        return self.local.session.size if self.local else sum(header.size for header in self.graph.live.values())

    @property
    def directory(self) -> str | None:
        return self.local.session.directory if self.local else None


class Inventory:
    """With a `name`, it holds only the sessions that could match that, and spares reading the others' headers."""

    def __init__(
        self, project: Project, vault: Vault, pending: Pending, agent: str | None = None, name: str | None = None
    ) -> None:
        self._project, self._vault, self._pending = project, vault, pending
        found = {local.id: Entry(*local.id, local) for local in project.all_sessions([agent] if agent else None)}
        synced = vault.list_sessions()
        if name:
            wanted = {*vault.list_aliased_sessions(), *(each for each in (*found, *synced) if each[1].startswith(name))}
            found, synced = {each: found[each] for each in found if each in wanted}, [s for s in synced if s in wanted]
        named: dict[str, tuple[int, str, Entry]] = {}
        for session in synced:
            if not (graph := vault.get_graph(session)).headers:
                graph = vault.get_graph(session, distrusted_too=True)
            if agent in (None, session[0]) and (graph.live or session in found):
                entry = found.setdefault(session, Entry(*session))
                entry.graph = graph
                for segment, header in graph.live.items():
                    if header.alias and (header.time, segment) > named.get(header.alias, (0, ""))[:2]:
                        named[header.alias] = header.time, segment, entry
        for alias, (_, segment, entry) in named.items():
            entry.aliases[alias] = segment
        self.entries = sorted(found.values(), key=lambda entry: entry.updated, reverse=True)

    @property
    def conversations(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.about.conversation]

    def matches(self, text: str) -> list[Entry]:
        """Return the sessions with this id, or else this alias, or else an id that starts so."""
        return (
            [entry for entry in self.entries if entry.id == text]
            or [entry for entry in self.entries if text in entry.aliases]
            or [entry for entry in self.conversations if text and entry.id.startswith(text)]
        )

    def resolve(self, text: str) -> tuple[Entry, str | None]:
        """Return the session that an id, an alias or a unique prefix names, and the alias's segment if it was one."""
        if not (found := self.matches(text)):
            raise AgentsyncError(
                f"no session of this project has the id or alias {text!r}", "`git agentsync sessions` lists them"
            )
        if len(found) > 1:
            raise ambiguous(text, found)
        return found[0], None if found[0].id == text else found[0].aliases.get(text)

    def events(self, entry: Entry, upto: Iterable[str] | None = None) -> Iterator[Event]:
        """Yield all that is known of a session, or only what these segments had seen."""
        return self._project.stores.adapter(entry.agent).events(self._records(entry, upto))

    def _records(self, entry: Entry, upto: Iterable[str] | None) -> Iterator[Record]:
        graph, local = entry.graph, entry.local
        if upto is not None:
            graph, local = graph.get_subgraph(graph.get_lineage(upto)), None
        elif local and graph.live and self._pending.state(entry.session).change_token == local.session.change_token:
            local = None
        reader = SegmentReader(self._vault, graph)
        synced = reader.read_merged() if graph.live else iter(())
        if local is None:
            yield from synced
            return
        origin, reading = self._project.origin(local), local.adapter.read(local.session, None)
        here = {(record.stream, record.id): record for record in reading}
        abandoned = set(reading.end().dropped)
        for record in synced:
            record_id = record.stream, record.id
            mine = here.pop(record_id, record)
            if record_id not in abandoned:
                if mine.finished and not record.finished:
                    record, mine.origin = mine, origin
                yield record
        dropped = reader.list_dropped_records()
        for record_id, record in here.items():
            if record_id not in dropped:
                record.origin = origin
                yield record


def ambiguous(text: str, found: list[Entry]) -> AgentsyncError:
    candidates = [f"{entry.id} ({entry.agent})" for entry in found[:10]] + (["..."] if len(found) > 10 else [])
    return AgentsyncError(
        f"{text!r} could be any of {', '.join(candidates)}", "give more of the id, or name the agent with -a"
    )


def require_agent(session: SessionId, agent: str | None) -> None:
    if agent not in (None, session[0]):
        raise AgentsyncError(
            f"{session[1]} is a {session[0]} session, not one of {agent}",
            f"leave out -a, or convert it with `resume {session[1]} --in {agent}`",
        )
