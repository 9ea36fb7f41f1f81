"""export, import, rollback and sync."""

import os
from functools import cache, partial
from pathlib import Path

import click

from git_agentsync.cli import global_setup, prompts
from git_agentsync.cli.options import AGENT, agent_option, everywhere_option, yes_option
from git_agentsync.cli.running import attempt, browsing, clone_if_any, say_imported, tell, unlocked_clone
from git_agentsync.console import format_count, track_progress
from git_agentsync.crypto.portable import pack
from git_agentsync.engine import SESSION_JOBS, SyncEngine
from git_agentsync.errors import AgentsyncError, NotInstalled, remove_retry_hint
from git_agentsync.git import commits
from git_agentsync.hook.background import start_worker
from git_agentsync.install import autosync, keys
from git_agentsync.install.opening import open_clone
from git_agentsync.sessions import portable, selection
from git_agentsync.sessions.export import export as export_sessions
from git_agentsync.sessions.export import push_branch
from git_agentsync.sessions.inventory import Inventory
from git_agentsync.sessions.rollback import Rollback
from git_agentsync.state.clone import Clone
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.report import EXPECTED_ERRORS, Problem, Report, Topic, as_error
from git_agentsync.state.user import UserState
from git_agentsync.sync import staging
from git_agentsync.sync.importing import Request
from git_agentsync.sync.workspace import CloneWorkspace, opened
from git_agentsync.util import fs
from git_agentsync.util.text import to_single_line
from git_agentsync.work.sending import summary

_SETTLED_BY_THE_PUSH = (Topic.REMOTE, Topic.UPLOAD, Topic.WORK)  # it clears or reports these problems


@click.command(short_help="Put sessions into the next commit, or one into a file.")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every session of this project, however old.")
@click.option("--alias", metavar="NAME", default="", help="Name the session as it is now, to import or show later.")
@click.option("--push", is_flag=True, help="Commit only the sessions, and push the branch.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write one file, under its own passphrase."
)
@click.option("--plain", is_flag=True, help="With -o: do not encrypt it.")
@agent_option
@yes_option
def export(
    ids: tuple[str, ...],
    everything: bool,
    alias: str,
    push: bool,
    output: Path | None,
    plain: bool,
    agent: str | None,
    yes: bool,
) -> None:
    """Stage sessions, whole, under .agent_sync/, so that the next commit has them; or write one to a file.

    The files are readable in the working tree, and encrypted in git. Syncing does not need this: git push sends
    sessions anyway.

    With no ID, it takes the sessions that have gained a turn since the last commit, and updates those that the branch
    has. After init --ref it stages nothing, and the sessions go with the next push.
    """
    if (alias or output) and len(ids) != 1:
        raise click.UsageError("--alias and -o need exactly one ID")
    if (plain and not output) or (output and push) or (ids and everything):
        raise click.UsageError("--plain needs -o, -o does not go with --push, and --all takes no ID")
    if alias != to_single_line(alias) or len(alias) > 100:
        raise click.UsageError("an alias is one line of at most 100 characters")
    if output:
        _export_to_file(ids[0], agent, alias, output.resolve(), plain, yes)
        return
    report = Report()
    clone = unlocked_clone(report)
    has_files = staging.branch_is_set_up(clone.repo, clone.keyring.secrets)
    if push:
        clone.require_remote()
    if push and has_files:
        commits.require_can_commit(clone.repo)
    with opened(clone, report) as workspace:
        clone.keyring.get_current_id()
        added = export_sessions(workspace, report, ids, everything, agent, alias)
    if added:
        click.echo(
            f"Staged {format_count(len(added), 'session')} under .agent_sync/." + ("" if push else " Commit and push.")
        )
    elif report.exported:
        click.echo(f"Exported {format_count(len(report.exported), 'session')}, for the ref: this branch has no set-up.")
    elif not report.problems:
        click.echo("Nothing new to export.")
    if push:
        if has_files:
            staging.commit_staged(clone.repo, "Add agent sessions")
            push_branch(clone.repo, clone.code_remote or "")
        SyncEngine(clone, report).run(JobKind.PUSH)
    tell(report, tolerated=NotInstalled)


def _export_to_file(name: str, agent: str | None, alias: str, output: Path, plain: bool, yes: bool) -> None:
    report, clone, passphrase = Report(), clone_if_any(), None
    if not output.parent.is_dir():
        raise AgentsyncError(f"there is no folder {output.parent}", "create it, or choose another path")
    for is_answered in (False, True):  # what is checked before the question is checked again after it
        if plain:
            portable.require_uncommittable(output)
        with browsing(clone, report, agent) as (workspace, inventory):
            entry, snapshot = inventory.resolve(name)
            selection.require_not_ignored(entry, workspace.exporter.policy)
            workspace.release()
            if is_answered:
                root = workspace.project.root_of(entry.directory or "")
                segments = portable.segments_of(workspace.user, workspace.vault, entry, snapshot, root)
                fs.write_file(
                    output, pack(entry.agent, entry.id, alias or (name if snapshot else ""), segments, passphrase)
                )
            elif plain:
                prompts.confirm("Anyone who gets this file can read the whole session. Write it unencrypted?", yes)
            else:
                passphrase = _passphrase_for_file(clone)
    click.echo(f"Wrote {output}. `git agentsync import FILE` reads it.")
    tell(report, tolerated=AgentsyncError)


def _passphrase_for_file(clone: Clone | None) -> str:
    """Return a passphrase for someone else to know. The repository's own is never taken from its variable."""
    given = os.environ.get(prompts.PASSPHRASE)
    opens_more = given and clone and keys.try_passphrase(keys.find(clone.repo, clone.remote_name)[0], given)
    return prompts.new_passphrase(prompts.NEW_PASSPHRASE, *([] if opens_more else [prompts.PASSPHRASE]))


@click.command("import", short_help="Bring sessions into their agents.")
@click.argument("names", metavar="[ID or FILE]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Also what was rolled back or deleted here.")
@click.option("--schema-force", is_flag=True, help="Write although the agent's database has another schema.")
@click.option("--dry-run", is_flag=True, help="Only say what would be imported.")
@click.option(
    "-a",
    "--agent",
    type=AGENT,
    metavar="AGENT",
    help="Only this agent's sessions; naming another's is an error.",
)
def import_(names: tuple[str, ...], everything: bool, schema_force: bool, dry_run: bool, agent: str | None) -> None:
    """Bring sessions from the repository, or from files, into their agents.

    With no argument, it takes what is waiting; git pull does the same. It does not fetch: sync does. An ID also brings
    back a session that was rolled back or deleted here. FILE is one that export -o wrote.
    """
    report = Report()
    files = [Path(name) for name in names if os.path.isfile(name) or name.endswith(".json")]
    ids = [name for name in names if Path(name) not in files]
    if files:
        _import_files(report, files, Request(force_schema=schema_force, dry_run=dry_run), agent)
    if ids or not files:
        clone = unlocked_clone(report)
        with opened(clone, report, read_only=dry_run) as workspace:
            clone.keyring.get_current_id()
            chosen, vault, pending = {}, workspace.vault, workspace.pending
            if ids:
                chosen = selection.to_import(
                    Inventory(workspace.project, vault, pending), ids, workspace.exporter.policy, agent
                )
            every = [
                each
                for each in (vault.list_sessions() if everything else pending.incoming())
                if agent in (None, each[0])
            ]
            snapshots = {session: snapshot for session, snapshot in chosen.items() if snapshot}
            request = Request(everything or bool(ids), bool(ids), snapshots, schema_force, dry_run)
            workspace.importer.run(list(chosen) or (every if everything or agent else None), request)
    say_imported(report, "Would import" if dry_run else "Imported")
    if not report.imported and not report.problems:
        click.echo("Nothing new to import.")
    tell(report)


def _import_files(report: Report, files: list[Path], request: Request, agent: str | None) -> None:
    clone, passphrase = clone_if_any(), cache(lambda: next(prompts.passphrase_attempts()))
    user, root = UserState(clone.record.scope if clone else ""), str(clone.repo.root if clone else Path().resolve())
    for path in files:
        try:
            if not path.exists():
                raise AgentsyncError(f"there is no file {path}", "give the path of one that `export -o` wrote")
            portable.import_file(path, passphrase, user, report, root, request, agent)
        except EXPECTED_ERRORS as error:
            report.problems[Topic.FILE, "", str(path)] = Problem(as_error(error))
    for problem in report.problems.values():
        remove_retry_hint(problem.error)


@click.command()
@click.argument("name", metavar="ID")
@agent_option
@yes_option
def rollback(name: str, agent: str | None, yes: bool) -> None:
    """Undo a session's last import. It is not redone until the session has new turns.

    It shows what would change, and asks. It is refused once you have continued the session here.
    """
    report, clone = Report(), clone_if_any()
    with browsing(clone, report, agent, read_only=False, name=name) as (workspace, inventory):
        entry, _ = inventory.resolve(name)
        previewed = Rollback(workspace, entry)
        lines = previewed.preview()
    click.echo("\n  ".join([f"The last import of {entry.id} did this:", *map(to_single_line, lines)]))
    prompts.confirm("Undo it?", yes)
    with browsing(clone, report, entry.agent, read_only=False, name=entry.id) as (workspace, inventory):
        Rollback(workspace, inventory.resolve(entry.id)[0]).apply(previewed.last)
    is_synced = entry.graph.live.keys() >= set(previewed.last.segments)
    click.echo(f"Rolled back. `git agentsync import {entry.id if is_synced else 'FILE'}` brings it in again.")
    tell(report, tolerated=AgentsyncError)


@click.command(short_help="Fetch, import and send now, with no commit.")
@click.option("--work", "with_work", is_flag=True, help="Also send unpushed commits and uncommitted changes.")
@everywhere_option
def sync(everywhere: bool, with_work: bool) -> None:
    """Fetch, import and send sessions now. No branch of yours is committed to, pulled or pushed."""
    report = Report()
    if everywhere:
        clones = track_progress(global_setup.join_waiting(report), "syncing")
        results = [attempt(clone, report, partial(_sync, clone, with_work, True)) for clone in clones]
    else:
        results = [_sync(open_clone(), with_work, False, report)]
    works = [result[0] for result in results if result and result[0]]
    say_imported(report)
    for line in works:
        click.echo(line)
    if report.sent:
        click.echo(f"Sent {format_count(len(report.sent), 'session')}.")
    elif not (report.imported or report.problems or works):
        if all(result and result[1] for result in results):
            click.echo("Everything is in sync.")
        else:
            click.echo("Nothing new was sent. `git agentsync status` shows what is held back.")
    tell(report, tolerated=NotInstalled)


def _sync(clone: Clone, with_work: bool, named: bool, report: Report) -> tuple[str, bool]:
    """Return what to say of the work that was sent, if any, and whether no turn or file is left behind."""
    unlocked_clone(report, clone, connects=True).require_remote()
    engine, is_complete = SyncEngine(clone, report), False

    def review(workspace: CloneWorkspace) -> None:
        nonlocal is_complete
        workspace.pending.clear((Topic.AUTOSYNC, "", ""))
        has_problems = any(topic not in _SETTLED_BY_THE_PUSH for topic, _, _ in workspace.pending.problems)
        is_complete = not (has_problems or workspace.exporter.has_held_back)

    engine.on_workspace, engine.retries_rejected, engine.sends_work = review, True, with_work
    if any(map(autosync.is_job_enabled, engine.run(*SESSION_JOBS))):
        start_worker(clone)
    snapshot = engine.sent_work
    name = f" of {clone.repo.root.name}" if named else ""
    return f"Sent the work{name}: {summary(snapshot)}." if snapshot else "", is_complete
