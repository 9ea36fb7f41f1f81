"""resume: start an agent on a session."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import click

from git_agentsync.cli import output
from git_agentsync.cli.arrival import Arrival
from git_agentsync.cli.options import AGENT, agent_option
from git_agentsync.cli.prompts import at_terminal, offer
from git_agentsync.cli.running import browsing, clone_with, look_for_sessions, tell
from git_agentsync.errors import AgentsyncError
from git_agentsync.install.opening import open_clone
from git_agentsync.sessions.inventory import Entry, Inventory
from git_agentsync.sessions.resume import convert, fetch, make_ready
from git_agentsync.state.report import Report, Topic
from git_agentsync.sync.stores import store_variables
from git_agentsync.util.programs import find_program

_MOST_OFFERED = 15


@click.command(short_help="Fetch, and start the agent on a session.")
@click.argument("name", metavar="[ID]", required=False)
@click.option("--in", "target", type=AGENT, metavar="AGENT", help="Continue it in this agent, as a new session.")
@click.option("--print", "only_print", is_flag=True, help="Print the command instead of running it.")
@click.option("--work", "with_work", is_flag=True, help="Also recreate the commits and changes that were sent with it.")
@click.option(
    "--worktree", metavar="FOLDER", type=click.Path(path_type=Path), help="Recreate them in a new worktree instead."
)
@agent_option
def resume(
    name: str | None, target: str | None, only_print: bool, with_work: bool, worktree: Path | None, agent: str | None
) -> None:
    """Fetch, import what is pending, and start the agent on a session.

    With no ID it takes the latest session, or offers a choice at a terminal. Each use of --in makes a new session, also
    with --print. --work needs a sync --work, or autosync on --work, on the other machine.
    """
    report, clone = Report(), clone_with(name, agent)
    asked, may_ask = with_work or bool(worktree), at_terminal() and not only_print
    if clone:
        look_for_sessions(clone, report)
        if asked:
            clone.require_unlocked()
        fetch(clone, report, asked or may_ask)
    with browsing(clone, report, agent) as (workspace, inventory):
        pass  # the lock is not held while the user chooses
    if clone and not inventory.entries and (locked := clone.why_locked()):
        raise AgentsyncError("no session can be resumed yet", locked.hint)
    entry, snapshot = inventory.resolve(name) if name else (_pick(inventory, only_print), None)
    moves = False
    if clone and entry.graph.live and (asked or not snapshot):
        if entry.local and not workspace.project.is_stranded(entry.local):
            root = Path(workspace.project.root_of(entry.local.session.directory))
            clone = clone if root == clone.repo.root else open_clone(root)
        arrival = Arrival(clone, report, entry, may_ask)
        arrival.say_last_heard(inventory)
        moved_to = arrival.prepare(asked, worktree and worktree.resolve())
        clone, moves = moved_to or clone, bool(moved_to)
    elif asked:
        report.notes.append("no work comes with this session, since it has never left this machine")
    with browsing(clone, report, entry.agent, read_only=False, name=entry.id) as (workspace, inventory):
        workspace.project.wanted_here = {entry.session} if moves else set()
        entry = inventory.resolve(entry.id)[0]
        if target in (None, entry.agent):
            local = make_ready(workspace.project, workspace.importer, report, entry, snapshot)
        elif target:
            local = convert(inventory, workspace.project, workspace.importer, report, entry, snapshot, target)
    report.problems = {subject: each for subject, each in report.problems.items() if subject[1] in ("", local.agent)}
    tell(report, tolerated=AgentsyncError)
    # The agent's screen would cover the warning at once.
    if may_ask and (Topic.IMPORT, *local.id) in report.problems and not offer("Start it without its newer turns?"):
        sys.exit(1)
    command, directory = local.adapter.resume_command(local.session.id), local.session.directory
    variables = {name: value for name, value in store_variables(local.adapter).items() if os.environ.get(name) != value}
    if only_print:
        click.echo(output.command_line(command, variables, None if Path(directory) == Path.cwd() else directory))
        return
    if (program := find_program(command[0])) is None:
        line = output.command_line(command, variables)
        raise AgentsyncError(f"`{command[0]}` is not on PATH", f"in {directory}, run: {line}")
    env = {**local.adapter.env.variables, "PWD": directory}
    with subprocess.Popen([program, *command[1:]], cwd=directory, env=env) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the agent
        sys.exit(process.wait())


def _pick(inventory: Inventory, only_print: bool) -> Entry:
    entries = [entry for entry in inventory.conversations if not entry.about.archived][:_MOST_OFFERED]
    if not entries:
        raise AgentsyncError("this project has no session to resume", "pull, or run `git agentsync sync`")
    if len(entries) == 1 or only_print or not at_terminal():
        return entries[0]
    rows = [[str(number), e.agent, e.about.title, output.age(e.updated)] for number, e in enumerate(entries, 1)]
    output.table(["#", "AGENT", "TITLE", "AGE"], rows)
    number: int = click.prompt("Resume which", type=click.IntRange(1, len(entries)), default=1, err=True)
    return entries[number - 1]
