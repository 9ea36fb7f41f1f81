"""Open a clone: take its lock, put the parts together, and take in what git has fetched."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.core.model import SessionId
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.state import hookfiles, registry
from git_agentsync.state.cache import Cache
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import destinations
from git_agentsync.state.pending import Pending, PushState
from git_agentsync.state.report import Report, Topic
from git_agentsync.state.text_caches import purge_deleted
from git_agentsync.state.tracking import delete_fetched_refs, merge_fetched_refs
from git_agentsync.state.user import UserState
from git_agentsync.sync.aliases import apply_aliases
from git_agentsync.sync.exporting import Exporter, Policy
from git_agentsync.sync.importing import Importer
from git_agentsync.sync.outbox import Outbox, target_of
from git_agentsync.sync.ownership import CloneProject
from git_agentsync.sync.project import Project
from git_agentsync.sync.stores import Stores
from git_agentsync.util.clock import NO_DEADLINE, Deadline
from git_agentsync.util.lock import TIMEOUT, hold_lock
from git_agentsync.vault import catalog
from git_agentsync.vault.base import MemoryVault, Vault
from git_agentsync.vault.git_vault import GitVault
from git_agentsync.vault.ref import VaultRef, list_source_refs

_MOST_SEEN = 200  # trees that the shell hooks are told of


class Workspace:
    """Wires an exporter and an importer to one project and one vault. Commands and hooks pass its parts on."""

    def __init__(
        self, user: UserState, project: Project, vault: Vault, pending: Pending, report: Report, policy: Policy
    ) -> None:
        self.user, self.project, self.vault, self.pending = user, project, vault, pending
        project.apply_aliases = partial(apply_aliases, vault, pending, policy, user.machine)
        self.exporter = Exporter(project, vault, pending, report, policy, user.machine)
        self.importer = Importer(project, vault, pending, report, self.exporter, user)

    def unpushed(self) -> set[SessionId]:
        """Return the sessions with segments that a destination lacks."""
        return set()

    def release(self) -> None:
        """Let other runs in, while the user reads or answers. From here on, only read."""

    def save_caches(self, clone_directory: Path | None = None) -> None:
        """Save the listing caches, and remove from the others each session that neither a store nor the vault has."""
        self.project.stores.save_caches()
        purge_deleted(
            self.user.folder,
            clone_directory,
            lambda session, directory: (
                self.project.is_deleted(session, directory) and not self.vault.get_graph(session).live
            ),
        )


@contextmanager
def in_memory(
    user: UserState,
    report: Report,
    roots: Sequence[str] | None,
    vault: Vault | None = None,
    policy: Policy | None = None,
) -> Iterator[Workspace]:
    """Open some folders, or all, with no repository behind them."""
    with closing(Pending(None, report)) as pending:
        project = Project(Stores(user), pending, roots)
        yield (workspace := Workspace(user, project, vault or MemoryVault(), pending, report, policy or Policy()))
        workspace.save_caches()


@contextmanager
def pending_of(clone: Clone, report: Report, timeout: float = TIMEOUT) -> Iterator[Pending]:
    """Open only a clone's pending work."""
    with (
        hold_lock(clone.hook_files.folder / "lock", timeout),
        closing(Pending(clone.folder / "state.db", report)) as pending,
    ):
        yield pending
        pending.commit()


class CloneWorkspace(Workspace):
    vault: GitVault

    def __init__(self, clone: Clone, report: Report, read_only: bool, lock: ExitStack, stack: ExitStack) -> None:
        self.clone, self._lock, self._read_only = clone, lock, read_only
        repo, user = clone.repo, UserState(clone.record.scope)
        pending = stack.enter_context(closing(Pending(clone.folder / "state.db", report, read_only)))
        cache = stack.enter_context(closing(Cache(clone.folder / "cache/catalog.db", catalog.SCHEMA)))
        blobs = catalog.Catalog(cache, repo, clone.keyring, user.ignored)
        refs, base = merge_fetched_refs(clone, list_source_refs(repo, clone.remote_name), read_only), None
        for first in destinations(clone)[:1]:
            tips, state = first.tips(refs), pending.push_state(first.tracking)
            base = tips.get(target_of(first, state, tips))
            if not state.target:
                pending.set_push_state(first.tracking, PushState(first.target))
        ref = VaultRef(repo, cache, blobs, user.ignored, refs, base)
        vault = stack.enter_context(closing(GitVault(repo, clone.keyring, blobs, ref)))
        policy = Policy(clone.cutoff, user.ignored, user.forgotten)
        super().__init__(user, CloneProject(clone, user, pending), vault, pending, report, policy)

    def refresh(self, deadline: Deadline) -> None:
        """Take in what HEAD and the remote's refs have that is new. If read-only, only caches change."""
        vault = self.vault
        vault.ref.scan(deadline)
        arrived = vault.catalog.list_arrived_sessions()
        self.pending.set_incoming(arrived, True)
        if vault.ref.is_catalog_new:
            self.pending.read_all_again()
        self._review_keys_and_blobs()
        if not self._read_only:
            for session in arrived:
                if vault.get_graph(session).is_forgotten:
                    self.user.forgotten.add(session)
            if arrived:
                self.clone.hook_files.write(hookfiles.WAITING, [hookfiles.ANY_TIME])
            if self.clone.record.newest_excluded is None:
                self.clone.record_excluded(local.session.updated for local in self.project.all_sessions())
            self.pending.commit()
            registry.save(self.clone.folder, self.clone.record)
            vault.ref.merge_arrivals()
            vault.revive_sessions(arrived.difference(self.user.ignored))
            delete_fetched_refs(self.clone, lambda commit: bool(vault.ref.list_dead_paths(commit)))

    def outboxes(self) -> list[Outbox]:
        return [
            Outbox(self.vault, each, self.pending.push_state(each.tracking), self.clone.repo)
            for each in destinations(self.clone)
        ]

    def unpushed(self) -> set[SessionId]:
        lacking = [outbox.unsent for outbox in self.outboxes()] or [self.vault.ref.compare(None)[0]]
        return {blob.session for blobs in lacking for blob in blobs}

    def release(self) -> None:
        if not self._read_only and self.clone.keyring:
            self._tell_hooks()
        self._read_only = True
        self.pending.settle()
        self._lock.close()

    def _tell_hooks(self) -> None:
        """Write down for the shell hooks what would be worth starting Python for."""
        files, problems = self.clone.hook_files, self.pending.problems
        untried = any(
            not problems.keys() & {(Topic.IMPORT, *session), (Topic.AGENT, session[0], "")}
            for session in self.pending.incoming()
            if session not in self.user.ignored and self.vault.can_write
        )
        files.write(hookfiles.WAITING, [hookfiles.ANY_TIME] if untried else self.pending.awaited())
        files.set_flag(hookfiles.IGNORED, any(self.vault.get_graph(each, True).headers for each in self.user.ignored))
        files.write(hookfiles.SEEN, [*dict.fromkeys([*self.vault.ref.trees, *files.read(hookfiles.SEEN)[:_MOST_SEEN]])])

    def _review_keys_and_blobs(self) -> None:
        about_keys: dict[str, AgentsyncError] = {}
        if error := self.clone.keyring.get_write_error():
            about_keys["retired"] = AgentsyncError(f"{error.cause}, so nothing is sent or imported", error.hint)
        elif locked := self.vault.catalog.list_locked_keys():
            about_keys["locked"] = Deferred(
                f"sessions under another key of yours ({', '.join(key[:8] for key in locked)}) cannot be read here",
                "run `git agentsync unlock` with the passphrase that you chose on the other machine",
            )
        self.pending.replace(Topic.KEY, "", about_keys)
        objects, trees = self.clone.repo.objects, self.vault.ref.trees
        about_blobs = {
            path: AgentsyncError(f"{path} is not imported: {error.cause}", error.hint)
            for (path, oid), error in self.vault.catalog.list_unreadable_blobs().items()
            if any(
                objects.resolve_oid(f"{tree}:{path.removeprefix(layout.SYNC_DIRECTORY + '/')}") == oid for tree in trees
            )
        }
        self.pending.replace(Topic.BLOB, "", about_blobs)


@contextmanager
def opened(
    clone: Clone, report: Report, read_only: bool = False, timeout: float = TIMEOUT, deadline: Deadline = NO_DEADLINE
) -> Iterator[CloneWorkspace]:
    """`timeout` bounds the wait for the lock, and `deadline` the authentication of blobs that the catalog lacks."""
    with ExitStack() as stack:
        lock = stack.enter_context(ExitStack())
        lock.enter_context(hold_lock(clone.hook_files.folder / "lock", timeout))
        stack.callback(clone.repo.objects.close)
        clone.reload()
        workspace = CloneWorkspace(clone, report, read_only, lock, stack)
        if clone.keyring:
            workspace.refresh(deadline)
        try:
            yield workspace
        finally:
            workspace.save_caches(clone.folder)
            workspace.project.stores.remember()
            workspace.release()
