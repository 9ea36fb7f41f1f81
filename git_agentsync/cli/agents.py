"""skill and autosync: the commands that teach an agent about this tool."""

from pathlib import Path

import click
from msgspec.structs import replace

from git_agentsync import console
from git_agentsync.adapters.common.dotfiles import ReadOnlyFile, has_text, write_dotfile
from git_agentsync.cli import prompts
from git_agentsync.cli.options import AGENT
from git_agentsync.cli.running import clone_if_any, tell
from git_agentsync.errors import AgentsyncError
from git_agentsync.install import autosync as hooks
from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Problem, Report, Topic
from git_agentsync.state.user import UserState
from git_agentsync.sync.stores import Stores


@click.group()
def skill() -> None:
    """Teach agents to run this tool."""


@skill.command(short_help="Give each installed agent the skill.")
@click.option("-a", "--agent", type=AGENT, metavar="AGENT", help="Only this agent, even if it is not installed yet.")
def install(agent: str | None) -> None:
    """Put the skill into the user's skill folder of each installed agent."""
    stores = Stores(UserState())
    adapters = (each for name in ([agent] if agent else stores.agents()) for each in stores.adapters(name))
    folders = [
        (each, folder) for each in adapters if (agent or hooks.is_installed(each)) and (folder := each.skills_folder())
    ]
    if not folders:
        raise AgentsyncError("no installed agent has a skill folder", "start an agent once, or name one with -a")
    report, text = Report(), Path(__file__).with_name("SKILL.md").read_text("utf-8")
    for adapter, folder in folders:
        path = folder / "git-agentsync" / "SKILL.md"
        try:
            if not has_text(path, text):
                write_dotfile(path, text, lines=text)
            click.echo(f"{adapter.label}: {path}")
        except ReadOnlyFile as error:
            _print_lines_to_add(adapter.label, error)
            report.problems[Topic.FILE, "", str(path)] = Problem(error)
    tell(report)


@click.command(short_help="Send sessions after every turn.")
@click.argument("switch", type=click.Choice(["on", "off"]), required=False)
@click.option(
    "--work/--no-work",
    default=None,
    help="With on: also send uncommitted work and unpushed commits, encrypted, or stop that. Default: unchanged.",
)
@click.option("--remove-shared", is_flag=True, help="With off: also remove the hooks that other machines may use.")
def autosync(switch: str | None, work: bool | None, remove_shared: bool) -> None:
    """Have agents send their sessions after every turn and fetch as they start, in the projects that are set up.

    on adds hooks to the settings of each installed agent, and off takes them out, except from settings that are shared
    with other machines. With neither, it says what is on.
    """
    if work is not None and switch != "on":
        raise click.UsageError("--work and --no-work go only with `on`")
    if remove_shared and switch != "off":
        raise click.UsageError("--remove-shared goes only with `off`")
    report, had_work = Report(), hooks.settings().work
    work = had_work if work is None else work
    if switch:
        changed, shared = (hooks.turn_on(work), []) if switch == "on" else hooks.turn_off(remove_shared)
        _say_changes(changed, switch == "on")
        for label, each, _ in shared:
            click.echo(f"{label}: left the hooks in {each.path}, which other machines may use")
        if shared:
            click.echo("They do nothing on this machine; `git agentsync autosync off --remove-shared` removes them.")
        report.problems = {(Topic.FILE, "", str(e.hooks.path)): Problem(e.error) for e in changed if e.error}
    if switch == "on" and had_work and not work:
        click.echo("Uncommitted work is no longer sent; `git agentsync autosync on --work` sends it.")
    found = hooks.summary()
    found.faults = [] if switch else found.faults
    say_autosync(found, clone_if_any())
    tell(report)


def say_autosync(found: hooks.Summary, clone: Clone | None) -> None:
    what = "sessions and uncommitted work go" if found.work else "sessions go"
    if not found.on:
        click.echo("Autosync is off; with `git agentsync autosync on`, sessions go after every turn.")
    elif clone and not (clone.is_active and clone.remote_name):
        reason = "has no remote" if clone.is_active else "has agentsync.auto = off"
        click.echo(f"Autosync is on, but not for this clone, which {reason if clone.keyring else 'is not unlocked'}.")
    else:
        click.echo(f"Autosync is on: {what} after every turn.\nAgents: {', '.join(found.agents) or 'none'}")
    for line in (*found.faults, *found.advice):
        click.echo(f"  {line}")


def offer_autosync() -> None:
    """Bring up to date the hooks of a user who has them, and offer them to any other who is at a terminal."""
    question = "Send sessions after every turn too, in every project that is set up?\nIt adds hooks to your agents."
    is_on = hooks.is_on()
    if (is_on or prompts.at_terminal()) and hooks.agents() and (is_on or prompts.offer(question, default=True)):
        changed = hooks.turn_on(hooks.settings().work)
        _say_changes(changed, True)
        for error in filter(None, (each.error for each in changed)):
            console.print_warning(error)
        say_autosync(replace(hooks.summary(), faults=[]), None)


def _say_changes(changed: list[hooks.Hooked], added: bool) -> None:
    done = [each for each in changed if not each.error]
    for label, each, _ in done:
        click.echo(f"{label}: {'put the autosync hooks in' if added else 'took the hooks out of'} {each.path}")
    if added and done:
        click.echo("Restart any agent that is open, so that it takes them up.")
    for label, _, error in changed:
        if isinstance(error, ReadOnlyFile):
            _print_lines_to_add(label, error)


def _print_lines_to_add(label: str, error: ReadOnlyFile) -> None:
    click.echo(f"{label}: add these lines to {error.path}, in place of any earlier ones of git agentsync:")
    click.echo(error.lines)
