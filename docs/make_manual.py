"""Print the manual page, from the commands themselves: python docs/make_manual.py > docs/git-agentsync.1"""

from collections.abc import Iterator
from inspect import cleandoc

import click

from git_agentsync import __version__
from git_agentsync.cli.main import SECTIONS, cli

_EXAMPLES = """.SH EXAMPLES
.nf
office$ git agentsync init      # once: choose a passphrase
office$ git push                # sessions go too
home$ git agentsync unlock      # once: give the passphrase
home$ git pull                  # sessions come too
home$ git agentsync resume      # or the agent's own command
.fi"""
_ENDING = """.SH ENVIRONMENT
.TP
.B AGENTSYNC_PASSPHRASE
The passphrase, for scripts.
.TP
.B AGENTSYNC_NEW_PASSPHRASE
The new one, for passwd and export \\-o.
.TP
.B NO_COLOR
Turns colour off.
.TP
.B AGENTSYNC_DEBUG
Shows a command's traceback.
.SH CONFIGURATION
Set these with git config.
.TP
.B agentsync.auto
Which sessions go by themselves: all (the default), or exported for only those that are synced already.
With off, hooks neither send nor import.
.TP
.B agentsync.remote
Where sessions go, by name or URL; by default the code's remote.
.TP
.B agentsync.ref
The ref there; by default refs/agentsync/sessions.
.TP
.B agentsync.wait
Seconds that a push or pull waits for the transfer of sessions before it goes on in the background; 3 by default.
.TP
.B agentsync.workLimit
The most that \\-\\-work sends; 32m by default.
.SH FILES
.TP
.B ~/.agent\\-sync/
This machine's keys, lists, undo data and caches.
.TP
.B ~/.agent\\-sync/config.json
Where the agents' stores are: {"stores": {"AGENT": "PATH"}}.
.TP
.B \\&.agent_sync/
In a project: the key file, and the sessions that were exported.
.SH EXIT STATUS
0 done, 1 failed or partly failed, 2 wrong usage."""


def _manual(root: click.Command) -> Iterator[str]:
    summary, _, description = (root.help or "").partition("\n\n")
    yield f'.TH GIT\\-AGENTSYNC 1 "" "git\\-agentsync {__version__}" "Git Manual"'
    yield f".SH NAME\ngit\\-agentsync \\- {_roff(summary)}"
    yield ".SH SYNOPSIS\n.B git agentsync\n.I COMMAND\n[OPTIONS]"
    yield f".SH DESCRIPTION\n{_paragraphs(description)}\n{_EXAMPLES}"
    for heading, commands in SECTIONS.items():
        yield f".SH {heading.upper()}"
        for command in commands:
            yield from _commands(command, command.name or "")
    yield _ENDING


def _commands(command: click.Command, name: str) -> Iterator[str]:
    context = click.Context(command, help_option_names=[])
    if isinstance(command, click.Group):
        for each, subcommand in command.commands.items():
            yield from _commands(subcommand, f"{name} {each}")
        return
    usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
    yield f".SS {_roff(usage)}\n{_paragraphs(command.help or '')}"
    for option in command.params:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            yield f".TP\n.B {_roff(record[0])}\n{_roff(record[1])}"


def _paragraphs(text: str) -> str:
    return "\n.PP\n".join(map(_roff, cleandoc(text).split("\n\n")))


def _roff(text: str) -> str:
    return " ".join(text.split()).replace("-", "\\-")


print("\n".join(_manual(cli)))
