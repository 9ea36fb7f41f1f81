"""Export and send sessions during the user's push."""

from collections.abc import Sequence
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.engine import SESSION_JOBS, SyncEngine
from git_agentsync.git.parent import find_parent_git
from git_agentsync.git.urls import normalize_url
from git_agentsync.hook.background import run_within_timeout, start_worker
from git_agentsync.hook.idle import IdleCheck
from git_agentsync.state import hookfiles
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import destinations
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.report import Report
from git_agentsync.sync.guard import RefUpdate
from git_agentsync.sync.transfer import BranchWouldBeFirst
from git_agentsync.sync.workspace import CloneWorkspace


def before_push(
    clone: Clone, report: Report, target: str, url: str, updates: Sequence[RefUpdate], idle: IdleCheck
) -> None:
    """Export and push, if the user's push goes to the sync remote. Git's own connection sits idle meanwhile."""
    _forget_plaintext(clone)
    is_sync_remote = target == clone.remote_name or any(
        normalize_url(url) == normalize_url(each.url) for each in destinations(clone)
    )
    if not clone.is_active or not (is_sync_remote or clone.is_separate):
        return
    parent = find_parent_git()
    if parent.is_dry_run:
        return
    engine, idle_inputs = SyncEngine(clone, report, clone.wait, is_connected=True), []
    engine.on_workspace = lambda workspace: idle_inputs.append(_inputs(workspace))
    engine.enqueue(JobKind.EXPORT, JobKind.IMPORT, JobKind.PUSH)
    if any(each.remote_ref == clone.remote_ref for each in updates):  # a mirror push would find the ref moved
        start_worker(clone, parent.process)
        return
    try:
        if run_within_timeout(clone, engine, SESSION_JOBS) and not report.problems:
            for inputs in filter(None, idle_inputs):
                idle.note(*inputs)
    except BranchWouldBeFirst:
        report.problems.clear()
        report.notes.append("this remote takes only branches, so sessions follow on one of ours after your push")
        start_worker(clone, parent.process)


def _forget_plaintext(clone: Clone) -> None:
    """Take note that no checkout has readable files any more, so that a push needs the tool no longer."""
    if clone.hook_files.read(hookfiles.READABLE) and not any(
        Path(root, layout.SESSIONS).exists() for root in clone.repo.worktrees
    ):
        clone.hook_files.set_flag(hookfiles.READABLE, False)


def _inputs(workspace: CloneWorkspace) -> tuple[list[str], list[str], list[str]] | None:
    """Return what `IdleCheck` must watch after this push, or None if the next has work to do in any case."""
    pending, common_dir = workspace.pending, workspace.clone.repo.common_dir
    if pending.problems or pending.incoming() or workspace.exporter.has_held_back:
        return None
    if (stores := workspace.project.stores.watched()) is None:
        return None
    refs = [each.destination.tracking_ref(each.ref) for each in workspace.outboxes()]
    prefixes, paths = stores
    return prefixes, refs, [*paths, *workspace.user.watched(), str(common_dir / "worktrees")]
