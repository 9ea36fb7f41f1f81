"""status and doctor."""

import sys
from functools import partial

import click
import msgspec

from git_agentsync.cli import output
from git_agentsync.cli.agents import say_autosync
from git_agentsync.cli.global_setup import print_coverage
from git_agentsync.cli.options import everywhere_option, json_option
from git_agentsync.cli.running import attempt, tell, unlocked_clone
from git_agentsync.cli.setup import IN_COMMITS
from git_agentsync.console import format_count
from git_agentsync.git.urls import redact_url
from git_agentsync.install import autosync, modes
from git_agentsync.install.doctor import examine
from git_agentsync.install.membership import Standing, covered, standing
from git_agentsync.install.opening import all_clones, open_clone
from git_agentsync.sessions.inventory import Entry
from git_agentsync.sessions.machines import Heard, last_heard
from git_agentsync.sessions.status import Status, gather
from git_agentsync.state import global_setup
from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Report
from git_agentsync.state.user import UserState
from git_agentsync.sync.workspace import opened
from git_agentsync.util.text import to_single_line

_HEADINGS = {
    "unsent": "Not sent yet",
    "incoming": "Not imported yet",
    "running": "Still running a call, which goes when it ends",
    "deferred": "Held back",
}
_MOST_LISTED = 10


@click.command(short_help="Show what is waiting, and why.")
@everywhere_option
@json_option
def status(everywhere: bool, as_json: bool) -> None:
    """Show what is unsent, unimported or held back, and when each machine was last heard from.

    With -g, it shows a line for each project, and what `init -g` covers.
    """
    if everywhere:
        _status_everywhere(as_json)
        return
    report, clone = Report(), open_clone()
    if locked := clone.why_locked():
        story = f"{locked.cause.capitalize()}. {locked.hint[0].upper()}{locked.hint[1:]}."
        output.print_json({"locked": True}) if as_json else click.echo(story)
        return
    found = _gather(clone, report)
    tell(Report(notes=report.notes))
    if as_json:
        output.print_json(_as_json(clone, found))
        return
    remote = redact_url(clone.remote_name) if clone.remote_name else "no remote yet"
    way = f"on the branch {found.branch}" if found.branch else "on a ref"
    setting = "" if clone.auto == "all" else f" (agentsync.auto = {clone.auto})"
    click.echo(f"Sessions travel {way}, to {remote}{setting}.\n{IN_COMMITS[modes.current(clone)]}")
    say_autosync(autosync.summary(), clone)
    _print(found)


def _gather(clone: Clone, report: Report) -> Status:
    own = Report()  # the status has the problems
    with opened(unlocked_clone(report, clone), own) as workspace:
        report.notes += own.notes
        found = gather(workspace)
    found.jobs = list(filter(autosync.is_job_enabled, found.jobs))
    return found


def _as_json(clone: Clone, found: Status) -> dict[str, object]:
    remote = redact_url(clone.remote_name) if clone.remote_name else None
    machines = [
        {"machine": each.hostname, "this": is_this, "time": output.moment(each.time), "running": each.running}
        for each, is_this in _machines(found.entries)
    ]
    return {
        "locked": False,
        "mode": modes.current(clone),
        "remote": remote,
        "branch": found.branch or None,
        "auto": clone.auto,
        "autosync": msgspec.to_builtins(autosync.summary()),
        "segments": found.segments,
        "bytes": found.size,
        "machines": machines,
        **{
            state: [{"id": e.id, "agent": e.agent, "title": e.about.title} for e in entries]
            for state, entries in found.waiting.items()
        },
        "jobs": [
            {"kind": job.kind, "checkout": job.checkout, "attempts": job.attempts, "last_error": job.last_error or None}
            for job in found.jobs
        ],
        "problems": [{"cause": each.cause, "hint": each.hint} for each in found.problems],
        "left_out": [{"cause": each.cause, "hint": each.hint} for each in found.left_out],
    }


def _status_everywhere(as_json: bool) -> None:
    report, setup = Report(), global_setup.load()
    clones = {clone.repo.common_dir: clone for clone in [*all_clones(), *(covered(setup) if setup else ())]}
    projects = [
        (clone, attempt(clone, report, partial(_gather, clone)) if clone.keyring else None)
        for _, clone in sorted(clones.items())
    ]
    standings = {clone: standing(clone, setup) if setup else Standing.OWN for clone, _ in projects}
    gathered = [(clone, found) for clone, found in projects if found]
    if as_json:
        listed = [
            {"folder": str(clone.repo.root), "standing": standings[clone].name.lower()}
            | (_as_json(clone, found) if found else {"locked": not clone.keyring})
            for clone, found in projects
        ]
        output.print_json(
            {"global": setup and {"remote": redact_url(setup.remote), "folders": setup.folders}, "projects": listed}
        )
    elif projects or setup:
        if setup:
            print_coverage(setup, [])
        rows = [
            [output.folder(str(clone.repo.root)), standings[clone], _waiting(found) if found else "-"]
            for clone, found in projects
        ]
        output.table(["FOLDER", "STANDING", "WAITING"], rows, ("FOLDER",))
        _print_machines([entry for _, found in gathered for entry in found.entries])
        if any(found.sync_helps for _, found in gathered) or Standing.WAITING in standings.values():
            click.echo("`git agentsync sync -g` sends and imports what is waiting.")
        if any(found.problems or found.left_out for _, found in gathered):
            click.echo("`git agentsync status` in a project explains its problems.")
    else:
        click.echo("No project is set up on this machine. See `git agentsync init -h`.")
    tell(report)


def _waiting(found: Status) -> str:
    parts = [f"{len(entries)} {state}" for state, entries in found.waiting.items() if entries]
    parts += [format_count(len(found.problems), "problem")] if found.problems else []
    parts += [format_count(len(found.jobs), "queued job")] if found.jobs else []
    parts += ["files left out"] if found.left_out else []
    return ", ".join(parts) or "nothing"


def _machines(entries: list[Entry]) -> list[tuple[Heard, bool]]:
    """Return each machine, and whether it is this one."""
    this = UserState().machine
    return [(each, each.machine == this) for each in last_heard(entry.graph for entry in entries)]


def _print_machines(entries: list[Entry]) -> None:
    for each in [each for each, is_this in _machines(entries) if not is_this][:_MOST_LISTED]:
        when = "just now" if (age := output.age(each.time)) == "now" else f"{age} ago"
        turn = "a turn was still running" if each.running else "no turn was running"
        click.echo(f"Last heard from {to_single_line(each.hostname)} {when}; {turn}.")


def _print(found: Status) -> None:
    synced = format_count(
        sum(bool(entry.graph.live) and entry.about.conversation for entry in found.entries), "session"
    )
    click.echo(f"The repository holds {synced}: {format_count(found.segments, 'segment')}, {output.size(found.size)}.")
    _print_machines(found.entries)
    if found.older:
        click.echo(
            f"Only on this machine: {format_count(found.older, 'session')}, which `git agentsync export ID` would send."
        )
    short = output.short_ids([entry.id for entry in found.entries])
    for state, entries in found.waiting.items():
        if entries:
            click.secho(f"\n{_HEADINGS[state]}:", bold=True)
            for entry in entries[:_MOST_LISTED]:
                click.echo(f"  {short[entry.id]}  {entry.agent}  {to_single_line(entry.about.title)[:60]}")
            if len(entries) > _MOST_LISTED:
                click.echo(f"  and {len(entries) - _MOST_LISTED} more, which `git agentsync sessions` lists")
    if found.jobs:
        click.secho("\nQueued:", bold=True)
    for job in found.jobs:
        last_error = f"; last error: {to_single_line(job.last_error)}" if job.last_error else ""
        click.echo(f"  {job.kind}, {format_count(job.attempts, 'attempt')}{last_error}")
    for heading, errors in (("Left out", found.left_out), ("Needs attention", found.problems)):
        if errors:
            click.secho(f"\n{heading}:", bold=True)
        for error in errors:
            click.echo(f"  {to_single_line(error.cause)}\n    {to_single_line(error.hint)}")
    if found.sync_helps:
        click.echo("\n`git agentsync sync` sends and imports what is waiting.")
    elif not found.problems and not found.jobs and not any(found.waiting.values()):
        click.echo("\nNothing else is waiting." if found.left_out else "Nothing is waiting.")


@click.command(short_help="Check the hooks, the encryption and the agents' stores.")
@click.option("--fix", is_flag=True, help="Apply the fixes that are safe.")
@json_option
def doctor(fix: bool, as_json: bool) -> None:
    """Check that the filter and the hooks run, that git holds no plaintext, and that the agents' stores can be read."""
    clone, results = open_clone(), []
    clone.require_unlocked()
    with opened(clone, Report()) as workspace:
        for finding in examine(clone, workspace.project.stores, workspace.pending):
            verdict = "problem" if finding.advice else "ok"
            if fix and finding.fix:
                finding.fix()
                verdict = "fixed"
            advice = finding.advice if verdict == "problem" else None
            results.append({"result": verdict, "finding": finding.text, "fix": advice})
            if not as_json:
                click.echo(click.style(f"{verdict:8}", fg="red" if advice else "green") + to_single_line(finding.text))
                if advice:
                    click.echo(f"        {to_single_line(advice)}")
    if as_json:
        output.print_json(results)
    sys.exit(any(result["fix"] for result in results))
