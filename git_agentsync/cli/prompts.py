"""Questions to the user. Without a terminal, the command fails at once and names the flag or variable instead."""

import os
import sys
from collections.abc import Iterator

import click

from git_agentsync import console
from git_agentsync.errors import AgentsyncError
from git_agentsync.util import windows
lazy from git_agentsync.crypto.passphrase import generate_passphrase, require_strong

PASSPHRASE, NEW_PASSPHRASE = "AGENTSYNC_PASSPHRASE", "AGENTSYNC_NEW_PASSPHRASE"
_ATTEMPTS = 3


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def offer(question: str, default: bool = False) -> bool:
    """Ask a question to which the answer is no if there is no terminal."""
    return at_terminal() and click.confirm(question, default, err=True)


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not at_terminal():
        raise AgentsyncError(
            "this needs confirming, and there is no terminal to ask at", "nothing was changed; add -y to go ahead"
        )
    if not offer(question):
        console.print_message("nothing was changed")
        sys.exit(1)


def passphrase_attempts(required: bool = True) -> Iterator[str]:
    """Yield the passphrase from the variable once, or from the terminal a few times, to allow for a typo."""
    if given := os.environ.get(PASSPHRASE):
        yield given
    elif required or at_terminal():
        _require_terminal(PASSPHRASE)
        question = "Passphrase" if required else "Passphrase of another key, if you have one"
        for attempt in range(_ATTEMPTS):
            if attempt:
                console.print_message("wrong passphrase; try again")
            if not (typed := click.prompt(question, None if required else "", True, show_default=False, err=True)):
                return
            yield typed


def new_passphrase(*variables: str) -> str:
    """Return a strong passphrase from the first of these variables that is set, or from the terminal."""
    if given := next(filter(None, map(os.environ.get, variables)), None):
        require_strong(given)
        return given
    _require_terminal(variables[0])
    click.echo(
        f"Choose a passphrase and keep it safe. A few random words do well, such as:\n\n    {generate_passphrase()}\n",
        err=True,
    )

    def strong(chosen: str) -> str:
        try:
            require_strong(chosen)
        except AgentsyncError as error:
            console.print_message(error.cause)
            raise click.BadParameter("Choose another.") from None
        return chosen

    return str(
        click.prompt("New passphrase", hide_input=True, confirmation_prompt="Once more", value_proc=strong, err=True)
    )


def _require_terminal(variable: str) -> None:
    if not at_terminal():
        # Without ConPTY, the window of Git Bash gives Windows programs only pipes.
        in_git_bash = windows.IS_WINDOWS and os.environ.get("TERM_PROGRAM") == "mintty"
        step = "put `winpty` before this command" if in_git_bash else "run this in a terminal"
        raise AgentsyncError("a passphrase is needed, and there is no terminal to ask at", f"{step}, or set {variable}")
