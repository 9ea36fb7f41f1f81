"""Keep sessions out of the repository, and take them out of it. No agent's store is ever touched."""

from collections.abc import Iterable

from msgspec.structs import replace

from git_agentsync.core import layout
from git_agentsync.core.codec import SegmentReader
from git_agentsync.core.layout import TRACKING
from git_agentsync.core.model import SessionId
from git_agentsync.core.segments import Segment
from git_agentsync.git.repository import Repository
from git_agentsync.sessions.inventory import Entry
from git_agentsync.state.pending import Owner, Pending
from git_agentsync.state.report import Topic
from git_agentsync.state.user import SessionSet
from git_agentsync.sync import staging, worktree
from git_agentsync.sync.project import Project
from git_agentsync.vault.base import Vault
from git_agentsync.vault.git_vault import GitVault


def idle_since(entries: Iterable[Entry], moment: int) -> list[Entry]:
    """Return the synced sessions that were idle by then, by their segments' times: an import freshens a local copy."""
    synced = (entry for entry in entries if entry.graph.live)
    return [entry for entry in synced if all(header.updated < moment for header in entry.graph.live.values())]


def write_tombstones(vault: Vault, entries: Iterable[Entry], kind: str) -> None:
    """Write a `forget` or `prune` tombstone for each. A prune names only the segments that were previewed."""
    written = {}
    for entry in entries:
        seen = entry.graph.live.keys() | entry.graph.pruned | vault.get_distrusted_segments(entry.session)
        header = replace(vault.make_header(entry.session), tombstone=kind, pruned=sorted(seen))
        if kind == "prune":
            envelopes = SegmentReader(vault, entry.graph).load_envelopes().values()
            header.ends = sorted({end for each in envelopes for end in {e.stream: e.id for e in each}.items()})
        written[vault.add(Segment(header, [], []))] = header
    vault.save(written)
    # A turn may have come since the preview.
    vault.revive_sessions((header.agent, header.session) for header in written.values())


def renew_tombstones(vault: Vault, forgotten: SessionSet, known: Iterable[SessionId]) -> None:
    """Forget again those of the known sessions that were forgotten under a key that no longer counts."""
    lapsed = [session for session in known if session in forgotten and not vault.get_graph(session).is_forgotten]
    if lapsed and vault.can_write:
        write_tombstones(vault, [Entry(*session, graph=vault.get_graph(session)) for session in lapsed], "forget")


def remove_from_branch(repo: Repository, vault: GitVault, sessions: Iterable[SessionId]) -> bool:
    """Replace the branch's segments of these sessions by their tombstones, in the index. Return whether it had any."""
    if present := staging.sessions_in_index(repo, vault).intersection(sessions):
        staging.unstage_dead(repo, vault)
        staging.stage(repo, vault, present)
        worktree.refresh(repo, unlocked=True)
    return bool(present)


def ignore(entry: Entry, ignored: SessionSet, project: Project, pending: Pending) -> None:
    """Keep a session here. One that may be another project's is only disowned, and can still travel with that."""
    if entry.local and project.doubt(entry.local):
        pending.set_owner(entry.session, Owner.OTHER)
    else:
        ignored.add(entry.session)
    clear_problems(pending, entry.session)


def unignore(entry: Entry, ignored: SessionSet, pending: Pending) -> None:
    ignored.discard(entry.session)
    if entry.local and entry.local.session.forked_from:  # it travels now even if the one it was copied from does not
        pending.set_owner(entry.session, Owner.THIS)


def clear_problems(pending: Pending, session: SessionId) -> None:
    for topic in (Topic.IMPORT, Topic.EXPORT, Topic.SKIPPED, Topic.UNWRITTEN, Topic.UPLOAD):
        pending.clear((topic, *session))


def unstage(repo: Repository, entry: Entry) -> None:
    """Take a session's segments out of the index of each checkout, but for those that its last commit has."""
    paths = [layout.get_segment_path(name) for name in entry.graph.live]
    for checkout in worktree.checkouts(repo):
        worktree.put(checkout, {path: "" for path in paths if not checkout.objects.get_info(f"HEAD:{path}")})
        checkout.objects.close()


def is_in_commits(repo: Repository, vault: GitVault, entries: Iterable[Entry], remote_too: bool = False) -> bool:
    """Tell whether a branch, or perhaps the remote's ref, has a segment of one of these sessions."""
    refs = repo.list_refs("refs/heads", "refs/remotes", *([TRACKING] if remote_too else []))
    tips = {tip for ref, tip in refs.items() if "/agentsync-sessions" not in ref}
    paths = [layout.get_segment_path(name) for entry in entries for name in entry.graph.live]
    return any(vault.ref.list_versions(tip, path, vault.catalog.get_oid(path)) for path in paths for tip in tips)
