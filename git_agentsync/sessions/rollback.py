"""Undo a session's last import."""

from git_agentsync.core.session import SyncState
from git_agentsync.errors import AgentsyncError, ConcurrentWrite
from git_agentsync.sessions.inventory import Entry
from git_agentsync.state.journal import Journals, LastImport
from git_agentsync.state.report import describe
from git_agentsync.sync.workspace import Workspace


class Rollback:
    """Building one checks that nothing would be lost. Build it again after the user has answered."""

    def __init__(self, workspace: Workspace, entry: Entry) -> None:
        self._workspace, self._journals = workspace, Journals(workspace.user, entry.session)
        last = self._journals.last()
        if last is None or entry.local is None:
            raise AgentsyncError(
                f"{describe(entry.session)} has no import to roll back", "only its last import can be, once"
            )
        self.last, self._local = last, entry.local
        if entry.local.session.change_token != last.change_token and self._has_moved_on():
            raise AgentsyncError(
                f"{describe(entry.session)} has been continued here since its last import",
                "nothing was changed, as those turns would go too; use the agent's own rewind instead",
            )

    def preview(self) -> list[str]:
        return self._local.adapter.preview(self._journals.folder_of(self.last))

    def apply(self, previewed: LastImport) -> None:
        workspace, (_, adapter, session) = self._workspace, self._local
        if previewed != self.last:
            raise AgentsyncError("the session was imported again meanwhile", "nothing was changed; run this again")
        with workspace.user.writing():
            # A project's own files have the same id in every project, so only a listing finds them.
            now = [adapter.find(session.id)] if session.conversation else adapter.sessions([session.directory])
            if not any(each and (each.id, each.change_token) == (session.id, session.change_token) for each in now):
                raise ConcurrentWrite(adapter.label)
            self._journals.decline(self.last.segments)
            # An import is declined by its unapplied segments, so one that brought none returns to an empty state.
            earlier = SyncState(applied=self.last.applied, bases=self.last.bases)
            workspace.pending.set_state(
                self._local.id, earlier if earlier.applied < set(self.last.segments) else SyncState()
            )
            workspace.pending.set_unindexed([self._local.id], True)
            workspace.pending.commit()
            adapter.rollback(session, self._journals.folder_of(self.last))
            self._journals.discard()
        local = workspace.project.stores.find(self._local.id)
        if local and workspace.vault.get_graph(local.id).live and not workspace.exporter.is_ignored(local):
            workspace.exporter.export([local])  # works out which segments it has applied now
        workspace.importer.index()

    def _has_moved_on(self) -> bool:
        """Tell whether it has turns of its own. Opening a session changes its token too, as does a killed rollback."""
        local, vault, exporter = self._local, self._workspace.vault, self._workspace.exporter
        if not vault.get_graph(local.id).live or exporter.is_ignored(local) or not exporter.export([local]):
            return True
        live = vault.get_graph(local.id).live
        return any(live[name].origin.machine == exporter.machine for name in live.keys() - set(self.last.segments))
