"""Work out each session's state for `sessions` and `status`. docs/commands.md says what each state means."""

from collections.abc import Container, Iterable

from git_agentsync.core import plan_import
from git_agentsync.core.model import SessionId
from git_agentsync.sessions.inventory import Entry
from git_agentsync.state.journal import Journals
from git_agentsync.state.pending import Pending
from git_agentsync.state.report import Topic
from git_agentsync.state.user import UserState
from git_agentsync.sync.exporting import Exporter
from git_agentsync.sync.project import Project

_HOLDING_BACK = (Topic.IMPORT, Topic.EXPORT, Topic.UPLOAD)


class States:
    """`unpushed` are the sessions with segments that a destination lacks."""

    def __init__(
        self, user: UserState, project: Project, pending: Pending, exporter: Exporter, unpushed: Container[SessionId]
    ) -> None:
        self._user, self._project, self._pending, self._exporter = user, project, pending, exporter
        self._unpushed, self._due = unpushed, {local.id for local in exporter.due()}

    def of(self, entries: Iterable[Entry], thorough: bool = False) -> dict[SessionId, str]:
        """If `thorough`, read the sessions that have no segments too, to find those that cannot be read."""
        return {entry.session: self._state(entry, thorough) for entry in entries}

    def _state(self, entry: Entry, thorough: bool) -> str:
        session, graph, local = entry.session, entry.graph, entry.local
        if session in self._user.ignored or (local and self._exporter.is_ignored(local)):
            return "ignored"
        if session in self._user.forgotten or graph.is_forgotten:
            return "forgotten"
        news = ""
        if local and session in self._due:
            must_read = thorough or graph.headers or self._project.doubt(local)
            news = self._exporter.preview(local) if must_read else "unsent"
        if any((topic, *session) in self._pending.problems for topic in _HOLDING_BACK):
            return "deferred"
        state = self._pending.state(session)
        if plan_import.is_pending(graph, state):
            if Journals(self._user, session).declines(graph.live.keys() - state.applied):
                news = news or "rolled back"
            elif local is None and session not in self._pending.incoming() and self._project.stores.find(session):
                news = "elsewhere"
            else:
                return "incoming"
        if session in self._unpushed:
            return "unsent"
        return news or ("remote" if not local else "synced" if graph.live else "pruned" if graph.pruned else "local")
