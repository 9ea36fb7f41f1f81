"""Open the clone for a hook, and run its job. Each job's module is imported only for that job, as git is waiting."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from git_agentsync.errors import AgentsyncError
from git_agentsync.git.repository import Repository
from git_agentsync.hook import messages, unsaid
from git_agentsync.hook.idle import IdleCheck
from git_agentsync.install import config
from git_agentsync.install.opening import open_clone, upgrade_notes
from git_agentsync.state import hookfiles
from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Report
from git_agentsync.sync.guard import RefUpdate
lazy from git_agentsync.git.remote import wait_for_process
lazy from git_agentsync.hook import commit, pull, push, worker
lazy from git_agentsync.hook.joining import join


def before_push(repo: Repository, target: str, url: str, updates: Sequence[RefUpdate], idle: IdleCheck) -> None:
    with _reporting() as report:
        if clone := _unlocked_clone("pre-push", repo, report, []):
            with unsaid.telling(clone, report):
                push.before_push(clone, report, target, url, updates, idle)


def run(name: str, repo: Repository, arguments: list[str]) -> None:
    with _reporting() as report:
        clone = _unlocked_clone(name, repo, report, arguments)
        if not clone or name == "repair" or not clone.is_active:
            return
        if name == "background-jobs":
            process, log = arguments
            wait_for_process(int(process), Path(log) if log else None)
            worker.serve_handed_over_jobs(clone)
        elif name == "pre-commit":
            commit.before_commit(clone, report)
        else:
            pull.after_pull(clone, report, is_ref_missing=name == "fetch")


@contextmanager
def _reporting() -> Iterator[Report]:
    report = Report()
    try:
        yield report
    finally:
        messages.tell(report)


def _unlocked_clone(name: str, repo: Repository, report: Report, arguments: list[str]) -> Clone | None:
    """Open the clone, join the global set-up if that is due, and repair. Return None if the job ends there."""
    clone = open_clone(repo=repo)
    is_transfer = name in ("pre-push", "fetch")
    if name.endswith("join") or (is_transfer and (clone.is_joining or clone.has_new_address)):
        join(clone, report, arguments if name == "background-join" else None)
        if not is_transfer:
            return None
    if not clone.keyring:
        if clone.hook_files.read(hookfiles.UNLOCKED):
            messages.explain(AgentsyncError("this account does not have the key", "run `git agentsync unlock`"))
        return None
    repaired = config.repair(clone, thorough=name == "repair")
    if name in ("pre-commit", "pre-push"):  # an editor's own fetches fire the others, unseen
        report.notes += upgrade_notes(clone)
    if name == "repair":
        report.notes += [f"repaired: {fault}" for fault in repaired]
    return clone
