"""Find the work that goes with a session, get the commits that it builds on, and make a worktree for it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from git_agentsync.core import layout
from git_agentsync.core.segments import Header
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import GitFailed
from git_agentsync.git.remote import Network
from git_agentsync.git.repository import Repository
from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Report
from git_agentsync.sync import worktree
from git_agentsync.util.clock import NO_DEADLINE
from git_agentsync.work.applying import apply
from git_agentsync.work.checkout import WorkCheckout, place_id
from git_agentsync.work.names import clashing_branch
from git_agentsync.work.refs import Sent, WorkRefs
from git_agentsync.work.sending import left_out
from git_agentsync.work.snapshot import Snapshot


class Work(NamedTuple):
    sent: Sent
    snapshot: Snapshot


def find(checkout: WorkCheckout, headers: Collection[Header], report: Report) -> Work | None:
    """Return the latest work of another checkout that a session was in, or that continues the work of one."""
    places = {checkout.id[:8], *(place_id(header.origin.machine, header.origin.root) for header in headers)}
    # An agent may spell the checkout's folder otherwise than git does. A branch is in only one worktree at a time.
    branches = {(header.origin.hostname, header.branch) for header in headers if header.branch}
    refs, found = WorkRefs(checkout.clone), []
    for sent in refs.listed():
        try:
            snapshot = refs.read(sent)
        except AgentsyncError as error:
            if sent.checkout[:8] in places and sent.checkout != checkout.id:
                report.notes.append(f"another checkout's work is not used: {error.cause}; {error.hint}")
            continue
        is_tied = any(each[:8] in places for each in snapshot.seen) or (snapshot.hostname, snapshot.branch) in branches
        if is_tied and sent.checkout != checkout.id:
            found.append(Work(sent, snapshot))

    def rank(work: Work) -> tuple[int, int]:
        """Prefer what fewer others continue, so that a wrong clock decides only between rivals."""
        return -sum(other.snapshot.continues(work.snapshot) for other in found), work.snapshot.time

    return max(found, key=rank, default=None)


def is_news(checkout: WorkCheckout, work: Snapshot) -> bool:
    """Tell whether the checkout has yet to get this work."""
    last = checkout.last()
    if last.continues(work):
        return False
    if work.paths or (work.continues(last) and last.paths):
        return True
    return bool(work.commit) and not checkout.has(f"refs/heads/{work.branch}" if work.branch else "HEAD", work.commit)


def bring(checkout: WorkCheckout, work: Work, report: Report, branch: str | None = None) -> None:
    _get_objects(checkout, work)
    snapshot = work.snapshot
    report.notes += apply(checkout, snapshot, snapshot.branch if branch is None else branch)
    if missing := left_out(snapshot):
        report.notes.append(f"{snapshot.hostname} left out {missing}")
    checkout.repo.objects.close()
    if (checkout.root / layout.SESSIONS).is_dir():
        worktree.refresh(checkout.repo, unlocked=True)


def bring_to_worktree(checkout: WorkCheckout, work: Work, report: Report, folder: Path) -> Clone:
    """Recreate work in a new worktree. If its branch exists here, that stays, and the worktree gets another."""
    _get_objects(checkout, work)
    snapshot, branches = work.snapshot, checkout.repo.list_refs("refs/heads")
    # Beside a branch `fix`, no number makes room for `fix/login`.
    stem = snapshot.branch.replace("/", "-") if clashing_branch(checkout.repo, snapshot.branch) else snapshot.branch
    names = [stem, *(f"{stem}-{number}" for number in range(2, len(branches) + 3))]
    unused = (name for name in names if f"refs/heads/{name}" not in branches)
    branch = stem and next(name for name in unused if not clashing_branch(checkout.repo, name))
    if not snapshot.commit:
        raise AgentsyncError("a worktree needs a commit, and this work has none", "use a new clone instead")
    checkout.repo.git.run("worktree", "add", "--detach", "--", str(folder), snapshot.commit)
    clone = Clone(Repository(folder))
    bring(WorkCheckout(clone), work, report, branch)
    return clone


def fetch_code(clone: Clone, *wanted: str) -> None:
    """Fetch the code's remote as `git fetch` would, or only these commits. A failure shows in what is still missing."""
    if clone.code_remote:
        command = ("fetch", "--progress", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-maintenance")
        Network(clone.repo.git, clone.folder, NO_DEADLINE).run(*command, "--", clone.code_remote, *wanted, env={})


def _get_objects(checkout: WorkCheckout, work: Work) -> None:
    clone, snapshot = checkout.clone, work.snapshot

    def missing() -> list[str]:
        return [oid for oid in snapshot.needs if not clone.repo.objects.get_info(oid)]

    if missing():
        fetch_code(clone)
    if missing():  # a shallow clone, or one of a single branch
        fetch_code(clone, *missing())
    with suppress(GitFailed):
        if not missing():
            WorkRefs(clone).unpack(work.sent, snapshot)
            checkout.git.run("rev-list", "--objects", "--quiet", *filter(None, [snapshot.commit]), "--not", "--all")
            return
    raise AgentsyncError(
        "the work builds on commits that cannot be fetched here",
        f"nothing was changed; push {snapshot.branch or 'them'} on {snapshot.hostname}, then try again",
    )
