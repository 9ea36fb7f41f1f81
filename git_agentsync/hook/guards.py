"""The checks that may stop a commit or a push."""

from collections.abc import Sequence

from git_agentsync.core import layout
from git_agentsync.git.objects import list_changes
from git_agentsync.git.repository import Repository
from git_agentsync.git.urls import normalize_url
from git_agentsync.state import hookfiles
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.sync import guard
from git_agentsync.sync.guard import Commits, Leak, RefUpdate
lazy from git_agentsync.hook import messages
lazy from git_agentsync.install.opening import open_clone
lazy from git_agentsync.state.report import Report, as_error
lazy from git_agentsync.sync import ignored_commits


def check_commit(repo: Repository) -> bool:
    """Raise Leak if plaintext is staged. Return whether the commit has changes of its own."""
    # What a merge or a pick brings is in a commit already. If it is about to leave, the push guard says so.
    if repo.has_operation_in_progress():
        return False
    staged = list(list_changes(repo.git, "diff-index", "--cached", "--ita-invisible-in-index", repo.resolve_head()))
    blobs = [(each.path, each.new) for each in staged if each.new]
    guard.check_staged(repo, blobs, HookFiles(repo.common_dir).projects)
    return bool(staged)


def check_push(url: str, updates: Sequence[RefUpdate]) -> tuple[Repository, Commits | None]:
    """Raise Leak if an outgoing commit holds plaintext. If the check itself fails, `hooks/pre-push` decides."""
    repo = Repository()
    files = HookFiles(repo.common_dir)
    had_plaintext = bool(files.read(hookfiles.READABLE)) or files.are_outdated()
    ours = [
        each.remote_ref for each in updates if each.remote_ref.startswith("refs/agentsync") and each.local.strip("0")
    ]
    separate = repo.get_setting("agentsync.remote")
    is_elsewhere = normalize_url(url) != normalize_url(repo.get_setting(f"remote.{separate}.url", separate))
    if ours and is_elsewhere and repo.get_setting("agentsync.ref", layout.VAULT_REF) != layout.VAULT_REF:
        raise Leak(
            f"nothing was pushed: {ours[0]} has the sessions, which are kept in a repository of their own",
            "push with --all and with --tags, in place of --mirror",
        )
    if outgoing := guard.outgoing(repo, url, updates, had_plaintext):
        guard.check_outgoing(repo, outgoing, updates, files.projects)
    return repo, outgoing


def check_ignored(repo: Repository, outgoing: Commits, updates: Sequence[RefUpdate]) -> None:
    """Raise Leak if an outgoing commit holds a segment of an ignored session, or if that cannot be checked."""
    if not ignored_commits.may_hold_ignored(repo, outgoing):
        return
    report = Report()
    try:
        found = ignored_commits.find(open_clone(repo=repo), report, outgoing, updates)
    except Exception as raised:
        error = as_error(raised, "nothing was pushed, as it could not be checked for ignored sessions")
        raise Leak(error.cause, error.hint) from None
    messages.tell(report)
    if found:
        raise Leak(f"nothing was pushed: {found.cause}", f"{found.hint}; then push again")
