"""Tell what of a clone's work has not gone, for `status`."""

import os

from git_agentsync.errors import AgentsyncError
from git_agentsync.git.repository import EXCLUDE_SYNC_DIRECTORY, make_checkout_git
from git_agentsync.state.clone import Clone
from git_agentsync.state.pending import Pending
from git_agentsync.state.report import Topic
from git_agentsync.work.capture import TOO_LARGE, not_on_remote
from git_agentsync.work.checkout import WorkCheckout
from git_agentsync.work.sending import named


def clear_settled(clone: Clone, pending: Pending) -> None:
    """Drop the failure to send a checkout's work once it has none, as when all is committed and pushed."""
    failed = [root for topic, _, root in pending.problems if topic == Topic.WORK and os.path.isdir(root)]
    pending.keep_only(Topic.WORK, "", [root for root in failed if _changes(root) or _has_unpushed(clone, root)])


def over_the_limit(clone: Clone) -> list[AgentsyncError]:
    """Return what this checkout's last work went without for its size, as far as that is still only here."""
    root, last = str(clone.repo.root), WorkCheckout(clone).last()
    paths = {path for path, reason in last.left.items() if reason == TOO_LARGE}
    found = sorted(paths.intersection(_changes(root))) if paths else []
    if any(TOO_LARGE in remark for remark in last.remarks) and _has_unpushed(clone, root):
        found.insert(0, "the unpushed commits")
    cause = f"the work was last sent without what is {TOO_LARGE}: {named(found)}"
    return [AgentsyncError(cause, "commit and push that, or raise agentsync.workLimit")] if found else []


def _changes(root: str) -> list[str]:
    asked = ("--porcelain", "-z", "--untracked-files=all", "--no-renames")
    return [
        line[3:] for line in make_checkout_git(root).read_fields("status", *asked, *EXCLUDE_SYNC_DIRECTORY, check=False)
    ]


def _has_unpushed(clone: Clone, root: str) -> bool:
    return bool(make_checkout_git(root).run("rev-list", "-1", *not_on_remote(clone, "HEAD"), check=False))
