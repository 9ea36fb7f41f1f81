"""Join the global set-up from a hook: in a new repository, or in one that could not join before."""

from pathlib import Path

from git_agentsync.errors import DeadlineExceeded
from git_agentsync.git.remote import wait_for_process
from git_agentsync.hook import unsaid
from git_agentsync.hook.background import hand_over
from git_agentsync.install import global_config, join_trigger
from git_agentsync.install.joining import Joining
from git_agentsync.install.membership import is_covered
from git_agentsync.state import global_setup
from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Report
from git_agentsync.util.clock import NO_DEADLINE, Deadline
from git_agentsync.util.lock import LockTimeout


def join(clone: Clone, report: Report, earlier: list[str] | None) -> None:
    """In the background, `earlier` names the transfer that the hook left running, and its log."""
    deadline = NO_DEADLINE if earlier else Deadline(clone.wait)
    if earlier:
        wait_for_process(int(earlier[0]), Path(earlier[1]) if earlier[1] else None)
        clone.repo.reload_config()
        clone.reload()
    if not (setup := global_setup.load()) or (earlier and not (clone.is_joining or clone.has_new_address)):
        return
    if not join_trigger.is_trigger_disabled(clone.repo):
        global_config.write_included_files(setup.folders)
    if not (clone.is_joining or clone.has_new_address or is_covered(clone.repo, setup)):
        join_trigger.disable_trigger(clone.repo)
        return
    try:
        Joining(setup, deadline=deadline).join(clone, report)
    except (DeadlineExceeded, LockTimeout) as error:
        if not earlier:
            hand_over(clone, "join" if clone.is_joining or clone.has_new_address else "jobs", error)
    if earlier and clone.keyring:
        unsaid.note(clone, report)
