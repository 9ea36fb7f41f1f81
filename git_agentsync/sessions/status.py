"""Gather what `status` says: what is waiting, why, and whether `sync` would change anything."""

from contextlib import closing

from msgspec import Struct

from git_agentsync.errors import AgentsyncError
from git_agentsync.git.remote import is_transferring
from git_agentsync.sessions.inventory import Entry, Inventory
from git_agentsync.sessions.states import States
from git_agentsync.state.jobs import Job, JobQueue
from git_agentsync.state.report import Topic
from git_agentsync.sync.outbox import Outbox
from git_agentsync.sync.workspace import CloneWorkspace
from git_agentsync.work.status import clear_settled, over_the_limit

WAITING = ("unsent", "incoming", "running", "deferred")


class Status(Struct):
    entries: list[Entry]
    waiting: dict[str, list[Entry]]  # by state
    older: int  # how many sessions do not go by themselves
    problems: list[AgentsyncError]
    left_out: list[AgentsyncError]  # files that cannot be written here or are too large to go, which may never change
    branch: str  # the one that sessions travel on, if the remote refuses our ref
    segments: int
    size: int
    sync_helps: bool
    jobs: list[Job]


def _can_tidy(outbox: Outbox) -> bool:
    return outbox.keeps_removed and not outbox.state.keeps_leftover


def gather(workspace: CloneWorkspace) -> Status:
    pending, outboxes = workspace.pending, workspace.outboxes()
    inventory = Inventory(workspace.project, workspace.vault, pending)
    states = States(workspace.user, workspace.project, pending, workspace.exporter, workspace.unpushed())
    by_session = states.of(inventory.entries, thorough=True)
    waiting = {state: [each for each in inventory.entries if by_session[each.session] == state] for state in WAITING}
    can_import = any((Topic.AGENT, each.agent, "") not in pending.problems for each in waiting["incoming"])
    # A tombstone or a new key belongs to no session that is listed.
    can_push = any(
        not outbox.state.refuses_all
        and (waiting["unsent"] or outbox.has_work or outbox.is_unverified or _can_tidy(outbox))
        for outbox in outboxes
    )
    clear_settled(workspace.clone, pending)
    unwritten = [error for (topic, _, _), error in pending.problems.items() if topic == Topic.UNWRITTEN]
    problems = [error for (topic, _, _), error in pending.problems.items() if topic != Topic.UNWRITTEN]
    if waiting["unsent"] and not outboxes:
        problems.append(AgentsyncError("this repository has no remote", "add one with `git remote add origin URL`"))
    if is_transferring(workspace.clone.folder):
        problems.append(AgentsyncError("a transfer is still under way in the background", "look again in a while"))
    branch = next((each.ref for each in outboxes if each.ref == each.destination.branch and each.ref in each.tips), "")
    segments, size = workspace.vault.catalog.get_storage_usage()
    with closing(JobQueue(workspace.clone.folder)) as queue:
        jobs = queue.list_jobs()
    return Status(
        entries=inventory.entries,
        waiting=waiting,
        older=sum(by_session[each.session] == "local" for each in inventory.conversations),
        problems=problems,
        left_out=[*unwritten, *over_the_limit(workspace.clone)],
        branch=branch.removeprefix("refs/heads/"),
        segments=segments,
        size=size,
        sync_helps=workspace.vault.can_write and (can_import or can_push),
        jobs=jobs,
    )
