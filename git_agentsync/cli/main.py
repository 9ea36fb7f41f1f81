"""The `git agentsync` command, and the one place where an error becomes a message and an exit status."""

import os
import sys

import click

from git_agentsync import __version__, console
from git_agentsync.cli import agents, browse, completion, demo, remove, resume, setup, status, sync
from git_agentsync.errors import remove_retry_hint
from git_agentsync.install.installation import repair_outdated_setups
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.state.report import as_error
from git_agentsync.util import fs
from git_agentsync.util.programs import exclude_current_directory
from git_agentsync.util.windows import is_broken_pipe

SECTIONS: dict[str, list[click.Command]] = {
    "Setting up": [setup.init, setup.unlock, agents.autosync, setup.passwd, setup.lock, setup.uninstall],
    "Sending and receiving": [status.status, sync.sync, sync.export, sync.import_, sync.rollback],
    "Reading and resuming": [browse.sessions, browse.search, browse.show, browse.log, resume.resume],
    "Removing sessions": [remove.ignore, remove.forget, remove.prune],
    "Other commands": [status.doctor, agents.skill, completion.shell_setup, demo.demo],
}


class _InSections(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        longest = max(map(len, self.commands))
        for heading, commands in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(f"{each.name:{longest}}", each.get_short_help_str(64)) for each in commands])


def _record_installation(context: click.Context, _: click.Parameter, is_given: bool) -> None:
    """Run by a hook whose recorded installation is gone."""
    if is_given:
        fs.make_directory(user_folder())
        repair_outdated_setups()
        context.exit()


@click.group(
    cls=_InSections,
    commands=[command for commands in SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="`git agentsync COMMAND -h` lists a command's options.",
)
@click.version_option(__version__, message="git-agentsync %(version)s")
@click.option("--record-installation", is_flag=True, hidden=True, expose_value=False, callback=_record_installation)
@click.pass_context
def cli(context: click.Context) -> None:
    """Carry coding-agent sessions between computers with git push and git pull, encrypted.

    Run init once in a project, and unlock once in each other clone. From then on git push sends the project's sessions,
    and git pull puts them into the agents' own lists.

    ID is a session's id, a unique prefix of it, or an alias.

    AGENT is claude-code, codex, copilot-cli, gemini-cli, kilo, opencode, pi, qwen-code or zcode.
    """
    if os.environ.get("NO_COLOR"):
        context.color = False
    if context.invoked_subcommand != "demo":  # which changes nothing outside its temporary directory
        repair_outdated_setups()
        context.call_on_close(repair_outdated_setups)  # records the installation after a first set-up


def main() -> None:
    console.use_utf8()
    exclude_current_directory()
    completing = "_GIT_AGENTSYNC_COMPLETE"
    try:
        cli(
            prog_name="git-agentsync" if completing in os.environ else "git agentsync",
            complete_var=completing,
            windows_expand_args=False,
        )
    except Exception as error:
        if is_broken_pipe(error):
            os._exit(1)  # as click does for EPIPE; an ordinary exit would write to the pipe again
        if os.environ.get("AGENTSYNC_DEBUG"):
            raise
        console.print_error(remove_retry_hint(as_error(error)))
        sys.exit(1)
