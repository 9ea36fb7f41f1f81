"""Machines that exchange segments in memory: the real adapters, exporter and importer, with no git and no keys."""

import shutil
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from git_agentsync import adapters
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.core import plan_import
from git_agentsync.core.codec import MemorySegments, SegmentReader
from git_agentsync.core.session import Place, SyncState
from git_agentsync.sessions import remove
from git_agentsync.sessions.inventory import Inventory
from git_agentsync.sessions.rollback import Rollback
from git_agentsync.state.journal import Journals
from git_agentsync.state.pending import Pending
from git_agentsync.state.report import Report, Topic
from git_agentsync.state.user import UserState
from git_agentsync.sync.exporting import Policy
from git_agentsync.sync.importing import Request
from git_agentsync.sync.project import Project
from git_agentsync.sync.stores import Stores
from git_agentsync.sync.workspace import Workspace
from git_agentsync.vault.base import MemoryVault
from tests.support.simulators import simulator


class _Vault(MemoryVault):
    clock_offset = 0

    def make_header(self, session):
        header = super().make_header(session)
        return replace(header, time=header.time + int(self.clock_offset * 1000))


class _Project(Project):
    def _has_folder(self, root, names):
        return True  # the checkouts are made up, and some are another system's


class Station:
    """One machine. `hub` stands for the remote: a dict of session id to {segment name: plaintext}.

    An error that the service would note as a problem is raised instead.
    """

    def __init__(self, agent, home, root, hub, clock_offset=0, env=None):
        self.agent, self.home, self.root, self.hub = agent, Path(home), str(root), hub
        self.home.mkdir(parents=True, exist_ok=True)
        self.clock_offset, self.env = clock_offset, env or {"PATH": ""}
        self.sim = simulator(agent, self.home, clock_offset)
        self.user = UserState(folder=self.home.with_name(f"{self.home.name}-state"))
        self.vault, self.notes, self.journals = _Vault(), [], []
        self._listing_cache = {}

    @property
    def adapter(self):
        return adapters.load(self.agent, AgentEnv(self.home, self.env, cache=self._listing_cache))

    @contextmanager
    def opened(self):
        report, stores = Report(), Stores(self.user, self.home, self.env)
        self.vault.clock_offset = self.clock_offset
        with closing(Pending(self.user.folder / "state.db", report)) as pending:
            stores.agents = lambda: [self.agent]
            yield Workspace(self.user, _Project(stores, pending, [self.root]), self.vault, pending, report, Policy())
            pending.commit()
        stores.save_caches()
        self.notes += report.notes
        journals = (Journals(self.user, session) for session in report.imported)
        self.journals += [each.folder_of(each.last()) for each in journals]
        for (topic, *_), problem in report.problems.items():
            if topic not in (Topic.INDEX, Topic.SKIPPED, Topic.UNWRITTEN):
                raise problem.error.__cause__ or problem.error
            self.notes.append(problem.error.cause)

    def state(self, session_id):
        with self.opened() as workspace:
            return workspace.pending.state((self.agent, session_id))

    def graph(self, session_id):
        return self.vault.get_graph((self.agent, session_id))

    def lose_cache(self):
        """Lose the listing cache and the sync state, as a fresh clone beside the same store has."""
        self._listing_cache.clear()
        shutil.rmtree(self.user.folder / "cache", ignore_errors=True)
        (self.user.folder / "state.db").unlink(missing_ok=True)

    def export(self):
        """Return the number of new segments."""
        before = self._count()
        with self.opened() as workspace:
            workspace.exporter.export(workspace.exporter.due())
        return self._count() - before

    def push(self):
        count = self.export()
        for session in self.vault.list_sessions():
            self.hub.setdefault(session[1], {}).update(MemorySegments(self.vault.list_plaintexts(session)).plaintexts)
        return count

    def fetch(self):
        self.vault.add_plaintexts(plaintext for plaintexts in self.hub.values() for plaintext in plaintexts.values())

    def pull(self, force_schema=False, restore=False):
        self.export()
        self.fetch()
        with self.opened() as workspace:
            sessions, state = self.vault.list_sessions(), workspace.pending.state
            news = [
                each for each in sessions if restore or plan_import.is_pending(self.vault.get_graph(each), state(each))
            ]
            workspace.pending.set_incoming(news, True)
            workspace.importer.run(None, Request(restore=restore, force_schema=force_schema))

    def rollback(self, session_id):
        with self.opened() as workspace:
            rollback = Rollback(workspace, self._entry(workspace, session_id))
            rollback.apply(rollback.last)

    def prune(self, session_id):
        self.export()
        with self.opened() as workspace:
            remove.write_tombstones(self.vault, [self._entry(workspace, session_id)], "prune")

    def plan(self, session_id, root=None):
        """Return the update that brings the local copy up to what was fetched, perhaps in another checkout."""
        place = Place(session_id, root or self.root, root or self.root)
        return plan_import.plan_update(
            self.graph(session_id), self.vault, place, self.adapter.find(session_id), self.state(session_id)
        )

    def copy(self, session_id, new_id):
        """Write what is synced of a session as a session of its own, as importing an outgrown alias does."""
        update = plan_import.plan_update(
            self.graph(session_id), self.vault, Place(new_id, self.root, self.root), None, SyncState()
        )
        with self.opened() as workspace:
            workspace.importer.create(self.agent, workspace.project.stores.adapter(self.agent), update, keep_here=False)

    def records(self, session_id):
        return list(SegmentReader(self.vault, self.graph(session_id)).read_merged())

    def _entry(self, workspace, session_id):
        return Inventory(workspace.project, self.vault, workspace.pending).resolve(session_id)[0]

    def _count(self):
        return sum(len(self.vault.get_graph(session).headers) for session in self.vault.list_sessions())
