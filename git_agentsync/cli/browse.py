"""sessions, show, search and log. None of them changes anything but caches."""

import sys
import time
from typing import NamedTuple

import click

from git_agentsync.cli import output
from git_agentsync.cli.options import agent_option, everywhere_option, json_option, moment
from git_agentsync.cli.running import browsing, clone_with, tell
from git_agentsync.core.model import SessionId
from git_agentsync.errors import AgentsyncError
from git_agentsync.install.opening import all_clones, open_clone
from git_agentsync.sessions.inventory import Entry
from git_agentsync.sessions.latest import Latest, LatestTurns
from git_agentsync.sessions.search import search as find
from git_agentsync.sessions.states import States
from git_agentsync.state.clone import Clone
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.state.report import Report
from git_agentsync.state.text_caches import SEARCH_INDEX
from git_agentsync.util.text import to_single_line
from git_agentsync.view import OUTPUT_FORMATS
lazy from git_agentsync.sessions.log import exports, leading_to
lazy from git_agentsync.view.render import SessionHeader, render_steps
lazy from git_agentsync.view.steps import build_steps, get_last_turns

_ONE_LINE, _WITH_SIZE = 130, 150  # the columns of a terminal from which `sessions` has room for that


class _Listed(NamedTuple):
    entry: Entry
    state: str
    latest: Latest
    folder: str


@click.command()
@everywhere_option
@click.option("--archived", is_flag=True, help="Include archived sessions.")
@click.option("--since", metavar="WHEN", callback=moment, help="Only those active since an age (3d) or a date.")
@click.option("-n", "limit", metavar="N", type=click.IntRange(min=0), help="Only the N latest.")
@agent_option
@json_option
def sessions(everywhere: bool, archived: bool, since: int, limit: int | None, agent: str | None, as_json: bool) -> None:
    """List this project's sessions, local and synced, latest first."""
    report, ids = Report(), []
    found: dict[SessionId, _Listed] = {}
    clones = _clones(everywhere)
    for clone in clones:
        with browsing(clone, report, agent) as (workspace, inventory):
            ids += [entry.id for entry in inventory.conversations]
            wanted = [e for e in inventory.conversations if e.updated >= since and (archived or not e.about.archived)]
            states = States(
                workspace.user, workspace.project, workspace.pending, workspace.exporter, workspace.unpushed()
            ).of(wanted[:limit])
            turns = LatestTurns(user_folder())
            for entry in wanted[:limit]:
                if not (known := found.get(entry.session)) or (entry.local and not known.entry.local):
                    folder = entry.directory or (str(clone.repo.root) if clone else "")
                    found[entry.session] = _Listed(entry, states[entry.session], turns.of(entry, workspace), folder)
            turns.save()
    listed = sorted(found.values(), key=lambda each: each.entry.updated, reverse=True)[:limit]
    if as_json:
        output.print_json(
            [
                {"id": e.id, "agent": e.agent, "title": e.about.title, "updated": output.moment(e.updated)}
                | {"size": e.size, "state": state, "archived": e.about.archived, "aliases": sorted(e.aliases)}
                | {"directory": e.directory, "machine": latest.machine or None, "branch": latest.branch or None}
                | {"last_prompt": latest.prompt or None}
                for e, state, latest, _ in listed
            ]
        )
    elif listed:
        _print_sessions(listed, output.short_ids(ids), everywhere)
    elif ids:
        step = "leave out --since or -n" if since or limit == 0 else "add --archived"
        click.echo(f"No session matches, of {len(set(ids))} in all; {step}.")
    elif agent:
        click.echo(f"No {agent} sessions{'' if everywhere else ' in this project'}.")
    elif clones[0] and clones[0].why_locked():
        click.echo("No sessions of this project are on this machine yet.")
    else:
        click.echo("No sessions." if everywhere else "No sessions in this project. `-g` lists those of all projects.")
    tell(report, tolerated=AgentsyncError)


def _clones(everywhere: bool) -> list[Clone | None]:
    """Return the current clone; or every unlocked one, and then None, which stands for the agents' whole stores."""
    return [*all_clones(), None] if everywhere else [open_clone()]


def _print_sessions(listed: list[_Listed], short: dict[str, str], everywhere: bool) -> None:
    """In a narrow terminal, the title and the last prompt get a line of their own, and the size is left out."""
    room, rows, below = output.width(), [], []
    for entry, state, latest, folder in listed:
        title = "".join(f"[{alias}] " for alias in entry.aliases) + to_single_line(entry.about.title)
        rows.append(
            {"ID": short[entry.id], "AGENT": entry.agent, "AGE": output.age(entry.updated), "STATE": state}
            | {"MACHINE": latest.machine.partition(".")[0] or "-", "BRANCH": latest.branch or "-"}
            | ({"FOLDER": output.folder(folder)} if everywhere else {})
            | ({"TITLE": title, "LAST PROMPT": latest.prompt} if room >= _ONE_LINE else {})
            | ({"SIZE": output.size(entry.size)} if room >= _WITH_SIZE else {})
        )
        is_new = latest.prompt and not title.endswith(latest.prompt)
        below.append(f"{output.fitted(title, room * 2 // 5).rstrip()} > {latest.prompt}" if is_new else title)
    elastic = ("MACHINE", "BRANCH", "FOLDER", "TITLE", "LAST PROMPT")
    output.table(list(rows[0]), [list(row.values()) for row in rows], elastic, below if room < _ONE_LINE else ())


@click.command()
@click.argument("name", metavar="[ID]", required=False)
@click.option("--format", "form", type=click.Choice(OUTPUT_FORMATS), default="text", help="By default, text.")
@click.option(
    "--risk",
    type=click.Choice(["readOnly", "mutating", "destructive"]),
    multiple=True,
    help="Only such steps; repeatable.",
)
@click.option("--commit", "revision", metavar="REV", help="Only the turns that led to this commit.")
@click.option("--last", metavar="N", type=click.IntRange(min=1), help="Only the N latest turns, with no pager.")
@agent_option
@json_option
def show(
    name: str | None,
    form: str,
    risk: tuple[str, ...],
    revision: str | None,
    last: int | None,
    agent: str | None,
    as_json: bool,
) -> None:
    """Show a session as steps: what was said, run and changed."""
    if not name and not revision:
        raise click.UsageError("give an ID, or --commit REV")
    report, clone = Report(), open_clone() if revision else clone_with(name, agent)
    with browsing(clone, report, agent, name=None if revision else name) as (workspace, inventory):
        entry, snapshot = inventory.resolve(name) if name else (None, None)
        if revision and clone:
            events = leading_to(inventory, clone.repo, revision, [entry] if entry else inventory.conversations)
        elif entry:
            events = inventory.events(entry, [snapshot] if snapshot else None)
            if entry.graph.missing:
                report.notes.append("part of this session is missing from the repository; see `git agentsync status`")
        about = (
            (entry.id, entry.agent, entry.about.title)
            if entry
            else (revision or "", "git", f"Turns that led to {revision}")
        )
        workspace.release()  # a pager may stay open for hours
        form = "json" if as_json else form
        taken = get_last_turns(build_steps(events), last) if last else build_steps(events)
        pieces = render_steps(form, SessionHeader(*about), (step for step in taken if not risk or step.risk in risk))
        if form == "text" and sys.stdout.isatty() and last:
            click.echo("".join(pieces), nl=False)
        elif form == "text" and sys.stdout.isatty():
            output.page(pieces)
        else:
            sys.stdout.writelines(map(click.unstyle, pieces) if form == "text" else pieces)
    tell(report, tolerated=AgentsyncError)


@click.command(short_help="Find text in sessions.")
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@everywhere_option
@agent_option
@json_option
def search(words: tuple[str, ...], everywhere: bool, agent: str | None, as_json: bool) -> None:
    """Find text in this project's sessions, from all agents and machines. Case and spacing do not matter."""
    if not (text := " ".join(words).strip()):
        raise click.UsageError("give some text to look for")
    report, seen, found = Report(), set[SessionId](), []
    for clone in _clones(everywhere):
        with browsing(clone, report, agent) as (_, inventory):
            inventory.entries = [entry for entry in inventory.entries if entry.session not in seen]
            seen.update(entry.session for entry in inventory.entries)
            index = (clone.folder if clone else user_folder()) / SEARCH_INDEX
            is_indexed, root = not clone or clone.keyring, str(clone.repo.root) if clone else ""
            matches = find(inventory, index if is_indexed else None, report, text, complete=agent is None)
            found += [(entry, snippet, entry.directory or root) for entry, snippet in matches]
    found.sort(key=lambda each: each[0].updated, reverse=True)
    if as_json:
        output.print_json(
            [
                {"id": e.id, "agent": e.agent, "title": e.about.title, "snippet": snippet, "directory": e.directory}
                for e, snippet, _ in found
            ]
        )
    elif found:
        short = output.short_ids([id for _, id in seen])
        if everywhere:
            rows = [[short[e.id], e.agent, output.folder(folder), e.about.title] for e, _, folder in found]
            output.table(["ID", "AGENT", "FOLDER", "TITLE"], rows, ("FOLDER", "TITLE"), [each[1] for each in found])
        else:
            rows = [[short[e.id], e.agent, e.about.title[:30], snippet] for e, snippet, _ in found]
            output.table(["ID", "AGENT", "TITLE", "MATCH"], rows, ("MATCH",))
    else:
        click.echo("No session has that text.")
    tell(report, tolerated=AgentsyncError)


@click.command(short_help="List when and where each session went on.")
@click.argument("name", metavar="[ID]", required=False)
@agent_option
@json_option
def log(name: str | None, agent: str | None, as_json: bool) -> None:
    """List what was synced: a row for each session, machine and day, and for each alias, with its commit."""
    report, clone = Report(), open_clone()
    clone.require_unlocked()
    with browsing(clone, report, agent) as (_, inventory):
        found = exports(clone.repo, [inventory.resolve(name)[0]] if name else inventory.entries)
    if as_json:
        output.print_json(
            [
                {
                    "id": h.session,
                    "agent": h.agent,
                    "title": h.title,
                    "time": output.moment(h.time),
                    "machine": h.origin.hostname,
                    "size": h.size,
                    "alias": h.alias or None,
                    "commit": commit,
                }
                for h, commit in found
            ]
        )
    elif found:
        short = output.short_ids([entry.id for entry in inventory.entries])
        rows = [
            [
                time.strftime("%Y-%m-%d %H:%M", time.localtime(h.time / 1000)),
                h.origin.hostname,
                short[h.session],
                output.size(h.size),
                (commit or "-")[:8],
                f"[{h.alias}] {h.title}" if h.alias else h.title,
            ]
            for h, commit in found
        ]
        output.table(["TIME", "MACHINE", "ID", "SIZE", "COMMIT", "TITLE"], rows)
    else:
        click.echo("Nothing has been exported yet.")
    tell(report, tolerated=AgentsyncError)
