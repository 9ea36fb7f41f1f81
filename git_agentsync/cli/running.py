"""How a command begins and ends: opening the clone, and telling the user how it went."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

import click

from git_agentsync import console
from git_agentsync.cli import output
from git_agentsync.console import format_count
from git_agentsync.core import layout
from git_agentsync.core.model import SessionId
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.git.repository import NoRepository
from git_agentsync.install import config, remote
from git_agentsync.install.joining import Joining
from git_agentsync.install.membership import is_covered
from git_agentsync.install.opening import all_clones, open_clone, upgrade_notes
from git_agentsync.sessions.inventory import Entry, Inventory, ambiguous
from git_agentsync.state import global_setup
from git_agentsync.state.clone import DEFAULT_HISTORY, Clone
from git_agentsync.state.report import EXPECTED_ERRORS, Problem, Report, Topic, as_error
from git_agentsync.state.user import UserState
from git_agentsync.sync import worktree
from git_agentsync.sync.exporting import Policy
from git_agentsync.sync.workspace import Workspace, in_memory, opened
from git_agentsync.util.clock import get_time_ms

_LOOKING = 10  # seconds


def unlocked_clone(report: Report, clone: Clone | None = None, connects: bool = False) -> Clone:
    """Return a clone, by default the current one, with its hooks and files in repair.

    `connects` says that the command uses the network anyway, so that a clone with no key may look for sessions there.
    """
    clone = clone or open_clone()
    if connects:
        look_for_sessions(clone, report)
    if connects and not clone.keyring and report.problems:
        raise next(iter(report.problems.values())).error
    clone.require_unlocked()
    report.notes += upgrade_notes(clone)
    report.notes += [f"repaired: {fault}" for fault in config.repair(clone)]
    if (clone.repo.root / layout.SESSIONS).is_dir():
        worktree.refresh(clone.repo, unlocked=True)
    return clone


def look_for_sessions(clone: Clone, report: Report) -> None:
    """Have a clone with no key join the global set-up if that covers it, or else find out whether it is locked."""
    if clone.keyring and not clone.has_new_address:
        return
    if (setup := global_setup.load()) and (clone.is_joining or clone.has_new_address or is_covered(clone.repo, setup)):
        attempt(clone, report, partial(Joining(setup, _LOOKING).join, clone))
    elif not (clone.keyring or clone.why_locked()):
        with suppress(Deferred):
            remote.finds_sessions(clone, _LOOKING)


def clone_if_any() -> Clone | None:
    try:
        return open_clone()
    except NoRepository:
        return None


def clone_with(name: str | None, agent: str | None) -> Clone | None:
    """Return the clone that has a session: the current one, or else any other. None if it is in no repository."""
    if not name:
        return open_clone()
    if (here := clone_if_any()) and _matches(here, name, agent):
        return here
    found: dict[SessionId, tuple[Entry, Clone | None]] = {}
    for clone in [None, *all_clones()]:
        for entry in _matches(clone, name, agent):
            if entry.local or entry.session not in found:
                found[entry.session] = entry, clone
    if not found and here:
        return here  # it may have yet to fetch the session
    if not found:
        raise AgentsyncError(f"no session has the id or alias {name!r}", "`git agentsync sessions -g` lists them")
    if len(found) > 1:
        raise ambiguous(name, [entry for entry, _ in found.values()])
    entry, clone = found.popitem()[1]
    if not clone and entry.directory and os.path.isdir(entry.directory):
        with suppress(NoRepository):
            if _matches(there := open_clone(entry.directory), name, agent):
                return there
    return clone


def _matches(clone: Clone | None, name: str, agent: str | None) -> list[Entry]:
    with browsing(clone, Report(), agent, quietly=True, name=name) as (_, inventory):
        return inventory.matches(name)


def attempt[T](project: Clone | str, report: Report, work: Callable[[Report], T]) -> T | None:
    """Do one of several projects' work, so that its problems name it and hold back no other."""
    name, own, result = project if isinstance(project, str) else output.folder(str(project.repo.root)), Report(), None
    try:
        result = work(own)
    except EXPECTED_ERRORS as error:
        own.problems[Topic.FILE, "", ""] = Problem(as_error(error))
    finally:
        if not isinstance(project, str):
            project.repo.objects.close()
    report.imported += own.imported
    report.sent |= own.sent
    report.notes += [f"{name}: {note}" for note in own.notes]
    for (topic, agent, subject), problem in own.problems.items():
        report.problems[topic, agent, f"{name} {subject}"] = Problem(as_error(problem.error, name))
    return result


@cache
def _say_once(text: str) -> None:
    console.print_message(text)


@contextmanager
def browsing(
    clone: Clone | None,
    report: Report,
    agent: str | None,
    read_only: bool = True,
    quietly: bool = False,
    name: str | None = None,
) -> Iterator[tuple[Workspace, Inventory]]:
    """Open a clone's sessions, also if it is locked or not set up. With no clone, open all on this machine."""
    if clone and not quietly and (locked := clone.why_locked()):
        _say_once(f"{locked.cause}; {locked.hint}")
    user = UserState(clone.record.scope if clone else "")
    roots = [str(clone.repo.root), *clone.repo.worktrees] if clone else None
    local_only = Policy(clone.cutoff if clone else get_time_ms() - DEFAULT_HISTORY, user.ignored, is_automatic=False)
    context = (
        opened(clone, report, read_only)
        if clone and clone.keyring
        else in_memory(user, report, roots, None, local_only)
    )
    with context as workspace:
        yield workspace, Inventory(workspace.project, workspace.vault, workspace.pending, agent, name)


def tell(report: Report, tolerated: type[AgentsyncError] | None = None) -> None:
    """Say the notes and problems, and exit with 1 if a problem is not of the tolerated kind."""
    for note in dict.fromkeys(report.notes):
        console.print_message(note)
    for problem in report.problems.values():
        console.print_warning(problem.error)
    if any(not (tolerated and isinstance(problem.error, tolerated)) for problem in report.problems.values()):
        sys.exit(1)


def say_imported(report: Report, verb: str = "Imported") -> None:
    for agent in sorted({agent for agent, _ in report.imported}):
        ids = list(dict.fromkeys(session_id for name, session_id in report.imported if name == agent))
        click.echo(
            f"{verb} {format_count(len(ids), f'{agent} session')}" + (f": {', '.join(ids)}" if len(ids) <= 3 else ".")
        )
