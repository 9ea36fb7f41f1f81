"""shell-setup: install the manual page and the completion scripts."""

import os
from pathlib import Path

import click
from click.shell_completion import get_completion_class

from git_agentsync.util import shipped

_VARIABLE = "_GIT_AGENTSYNC_COMPLETE"
# Git's completion calls these for `git agentsync <TAB>`. That of fish finds `git-agentsync` unaided.
_FOR_BASH = """
_git_agentsync() {
    local start=${__git_cmd_idx:-1}
    local COMP_WORDS=(git-agentsync "${COMP_WORDS[@]:start+1}") COMP_CWORD=$((COMP_CWORD - start))
    _git_agentsync_completion git-agentsync
    COMPREPLY=("${COMPREPLY[@]/%/ }")
}
"""
# Click's script completes only when zsh first loads it, so this takes its place for later calls.
_FOR_ZSH = """
_git-agentsync() { _git_agentsync_completion "$@" }
"""


@click.command("shell-setup")
@click.option("--print", "part", type=click.Choice(["bash", "zsh", "fish", "man"]), help="Print this part instead.")
@click.pass_context
def shell_setup(context: click.Context, part: str | None) -> None:
    """Install the manual page and shell completion for this user."""
    root = context.find_root().command
    if part:
        click.echo(_text(root, part), nl=False)
        return
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    places = {
        "man": data / "man/man1/git-agentsync.1",
        "bash": data / "bash-completion/completions/git-agentsync",
        "zsh": data / "zsh/site-functions/_git-agentsync",
        "fish": data / "fish/vendor_completions.d/git-agentsync.fish",
    }
    for name, path in places.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # pipx leaves a link into the installation here
        path.write_text(_text(root, name), encoding="utf-8", newline="\n")
        click.echo(f"{name}: {path}" + (" (add its folder to fpath)" if name == "zsh" else ""))


def _text(root: click.Command, part: str) -> str:
    if completion := get_completion_class(part):
        script = completion(root, {}, "git-agentsync", _VARIABLE)
        return script.source_template % script.source_vars() + {"bash": _FOR_BASH, "zsh": _FOR_ZSH}.get(part, "")
    return shipped.MANUAL.read_text(encoding="utf-8")
