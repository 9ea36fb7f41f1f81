"""ignore, forget and prune."""

from collections.abc import Callable

import click

from git_agentsync.cli import output, prompts
from git_agentsync.cli.options import agent_option, duration, yes_option
from git_agentsync.cli.running import browsing, tell, unlocked_clone
from git_agentsync.console import format_count
from git_agentsync.engine import SyncEngine
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.git import commits
from git_agentsync.install.opening import open_clone
from git_agentsync.sessions import remove
from git_agentsync.sessions.inventory import Entry, Inventory
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.report import Report
from git_agentsync.sync import staging
from git_agentsync.sync.workspace import opened
from git_agentsync.util.clock import get_time_ms
from git_agentsync.vault.git_vault import GitVault


@click.command(short_help="Keep a session on this machine.")
@click.argument("names", metavar="ID...", nargs=-1, required=True)
@click.option("--undo", is_flag=True, help="Sync it again.")
@agent_option
def ignore(names: tuple[str, ...], undo: bool, agent: str | None) -> None:
    """Keep a session on this machine: it is neither sent nor updated. Copies that are made from it stay too."""
    report, clone = Report(), open_clone()
    with browsing(clone, report, agent, read_only=False) as (workspace, inventory):
        if undo:
            workspace.project.reclaim(names)
            inventory = Inventory(workspace.project, workspace.vault, workspace.pending, agent)
        for entry, _ in [inventory.resolve(name) for name in names]:
            click.echo(f"{entry.id} {'travels again' if undo else 'stays on this machine'}.")
            if undo:
                remove.unignore(entry, workspace.user.ignored, workspace.pending)
                continue
            remove.ignore(entry, workspace.user.ignored, workspace.project, workspace.pending)
            remove.unstage(clone.repo, entry)
            vault = workspace.vault
            if isinstance(vault, GitVault) and remove.is_in_commits(clone.repo, vault, [entry], remote_too=True):
                report.notes.append(
                    f"part of it is in a commit or on the remote; `git agentsync forget {entry.id}` takes that out"
                )
    if clone.keyring:
        with opened(clone, report):  # takes what is ignored now out of the vault's ref
            pass
    tell(report, tolerated=AgentsyncError)


@click.command()
@click.argument("names", metavar="ID...", nargs=-1, required=True)
@agent_option
@yes_option
def forget(names: tuple[str, ...], agent: str | None, yes: bool) -> None:
    """Take a session out of the repository for good.

    No machine syncs it again, even if it is continued. The agents keep their copies, and earlier commits their
    ciphertext. It shows what would go, and asks.
    """
    _remove("forget", agent, yes, lambda inventory: [inventory.resolve(name)[0] for name in names])


@click.command()
@click.option("--older-than", metavar="AGE", required=True, callback=duration, help="Such as 90d, 12w or 1y.")
@agent_option
@yes_option
def prune(older_than: int, agent: str | None, yes: bool) -> None:
    """Take idle sessions out of the repository. One that is continued later travels whole again."""
    _remove(
        "prune", agent, yes, lambda inventory: remove.idle_since(inventory.conversations, get_time_ms() - older_than)
    )


def _remove(kind: str, agent: str | None, yes: bool, choose: Callable[[Inventory], list[Entry]]) -> None:
    report = Report()
    clone = unlocked_clone(report)
    repo, engine = clone.repo, SyncEngine(clone, report)
    engine.run(JobKind.FETCH)
    with opened(clone, report) as workspace:
        clone.keyring.get_current_id()
        if kind == "prune":
            workspace.exporter.export(
                [each for each in workspace.exporter.due() if workspace.vault.get_graph(each.id).live]
            )
        entries = choose(inventory := Inventory(workspace.project, workspace.vault, workspace.pending, agent))
        sessions = {entry.session for entry in entries}
        if in_branch := bool(sessions & staging.sessions_in_index(repo, workspace.vault)):
            commits.require_can_commit(repo)
    if not entries:
        click.echo("No session in the repository is that old.")
        tell(report, tolerated=Deferred)
        return
    short = output.short_ids([entry.id for entry in inventory.entries])
    rows = [
        [short[e.id], e.agent, e.about.title, output.age(e.updated), output.size(e.size), "yes" if e.local else "no"]
        for e in entries
    ]
    output.table(["ID", "AGENT", "TITLE", "AGE", "SIZE", "COPY HERE"], rows)
    for entry in entries:
        if not entry.about.conversation:
            click.echo(
                f"This ends the syncing of this project's {entry.id} for good, on every machine, later files included."
                f"\n`git agentsync ignore {entry.id}` stops it on this machine only, and can be undone."
            )
    how = (" for good" if kind == "forget" else "") + (", in a commit" if in_branch else "")
    prompts.confirm(f"Take {format_count(len(entries), 'session')} out of the repository{how}?", yes)
    with opened(clone, report) as workspace:
        clone.keyring.get_current_id()
        if sessions & staging.sessions_in_index(repo, workspace.vault):
            commits.require_can_commit(repo)
        engine.enqueue(JobKind.PUSH)
        in_history = remove.is_in_commits(repo, workspace.vault, entries)
        remove.write_tombstones(workspace.vault, entries, kind)
        for session in sessions:
            remove.clear_problems(workspace.pending, session)
            if kind == "forget":
                workspace.user.forgotten.add(session)
        in_branch = remove.remove_from_branch(repo, workspace.vault, sessions)
    committed = in_branch and staging.commit_staged(repo, "Remove agent sessions")
    click.echo(f"Removed {format_count(len(entries), 'session')}. No agent's store was touched.")
    if in_history:
        click.echo(
            "Earlier commits still hold the ciphertext, so history does not shrink."
            + (" Push the new commit." if committed else "")
        )
    else:
        click.echo("The ref is rewritten without them; git frees the space when it next collects garbage.")
    engine.run_jobs([JobKind.PUSH])
    tell(report, tolerated=Deferred)
