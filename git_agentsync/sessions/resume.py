"""Get a session ready to be resumed, in its own agent or in another."""

import os
from contextlib import suppress
from pathlib import Path

from git_agentsync.console import format_count
from git_agentsync.core.segments import Header
from git_agentsync.core.session import Create
from git_agentsync.engine import SyncEngine
from git_agentsync.errors import AgentsyncError, DeadlineExceeded
from git_agentsync.git.remote import wait_for_process
from git_agentsync.git.repository import Checkout, make_checkout_git
from git_agentsync.sessions.inventory import Entry, Inventory
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import destinations
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.report import Report
from git_agentsync.sync.importing import Importer, Request, copy_id
from git_agentsync.sync.project import Project
from git_agentsync.sync.stores import Local
from git_agentsync.util import fs
from git_agentsync.util.clock import get_time_ms
from git_agentsync.util.lock import LockTimeout
from git_agentsync.view import handover
from git_agentsync.work.receiving import fetch_code
from git_agentsync.work.refs import WorkRefs

_GRACE = 2  # seconds that the user waits for a remote, beyond what git's hooks do


def fetch(clone: Clone, report: Report, with_work: bool) -> None:
    """Fetch the sessions, and perhaps the work. A remote that has begun to answer is waited for; another is not."""
    for destination in destinations(clone)[:1] if clone.keyring else ():
        for may_wait in (True, False):  # only a second fetch shows whether the one that was waited for went well
            engine = SyncEngine(clone, report, clone.wait + _GRACE)
            engine.fetch_refspecs = WorkRefs(clone).refspecs if with_work else ()
            try:
                with suppress(LockTimeout):  # the lock is needed only to note the fetch, which is over by then
                    engine.run(JobKind.FETCH)
                return
            except DeadlineExceeded as late:
                if not (may_wait and b"objects:" in fs.read_file(Path(late.log))):
                    break
                wait_for_process(late.process, Path(late.log))
        report.notes.append(f"{destination.shown} does not answer, so newer turns may be missing")


def differences(clone: Clone, there: Header, here: Checkout, is_own: bool) -> list[str]:
    """Say how a checkout differs from the one in which a session was last. On its own machine, only a branch counts."""
    host, found = "this machine" if is_own else there.origin.hostname, []
    if there.branch and there.branch != here.branch:
        found.append(f"the session was on the branch {there.branch}; this checkout is on {here.branch or 'none'}")
    if is_own:
        return found
    if there.commit and there.commit != here.commit:
        base = clone.repo.git.read_text("merge-base", "--end-of-options", there.commit, here.commit, check=False)
        relation = "is ahead of it" if base == there.commit else "lacks it"
        found.append(f"{host} was at commit {there.commit[:8]}; this checkout {relation}")
    if there.uncommitted:
        found.append(f"{host} had {format_count(there.uncommitted, 'uncommitted file')}")
    return found


def switch(clone: Clone, branch: str) -> None:
    """Switch to a branch as git does, which keeps local changes or refuses."""
    if not clone.repo.list_refs(f"refs/heads/{branch}"):
        fetch_code(clone)
    make_checkout_git(clone.repo.root).run("switch", "--no-overwrite-ignore", "--end-of-options", branch, hooks=True)


def make_ready(project: Project, importer: Importer, report: Report, entry: Entry, snapshot: str | None) -> Local:
    """Import what is waiting, and return the session to resume."""
    importer.run()
    local = project.sessions(entry.agent).get(entry.id)
    if snapshot or not local or project.is_stranded(local):
        importer.run([entry.session], Request(restore=True, snapshots={entry.session: snapshot} if snapshot else {}))
    adapter = project.stores.adapter(entry.agent)
    copy = project.stores.find((entry.agent, copy_id(adapter, snapshot))) if snapshot else None
    if local := copy or project.stores.find(entry.session):
        return local
    about_it = (
        each.error
        for (_, agent, name), each in report.problems.items()
        if agent == entry.agent and name in ("", entry.id)
    )
    reason = next(about_it, None)
    raise AgentsyncError(
        f"{entry.id} could not be brought into {adapter.label}" + (f": {reason.cause}" if reason else ""),
        f"{reason.hint if reason else 'see `git agentsync status`'}, or continue it elsewhere with --in AGENT",
    )


def convert(
    inventory: Inventory,
    project: Project,
    importer: Importer,
    report: Report,
    entry: Entry,
    snapshot: str | None,
    agent: str,
) -> Local:
    """Make a new session in another agent that says what this one says."""
    adapter = project.adapter_for_new(agent)
    events, cut = handover.prepare_history(inventory.events(entry, [snapshot] if snapshot else None))
    origin = project.origin(entry.local) if entry.local else entry.graph.latest.origin
    place = project.place(adapter, adapter.new_id(os.urandom(16)), origin, True, entry.local)
    records = adapter.compose(events, place, entry.about.title or "Untitled")
    keep_here = importer.keeps_here(entry.session, entry.local)
    report.notes += [cut] if cut else []
    return importer.create(agent, adapter, Create(place, place.id, records, updated=get_time_ms()), keep_here)
