"""demo: two machines in a temporary folder, through the real hooks."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from git_agentsync import adapters
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.core import layout
from git_agentsync.core.events import Call, Command, Event, Prompt, Reply, Result
from git_agentsync.core.session import Create, Place
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import find_git

_CONVERSATION: list[Event] = [
    Prompt("Why does the login test fail?"),
    Call("call_1", "Bash", {"command": "pytest tests/test_login.py"}, (Command("pytest tests/test_login.py"),)),
    Result("call_1", "1 failed: token expired", failed=True),
    Reply("The test's token expires at midnight UTC. Freezing the clock will fix it."),
]


class _Machine:
    """A machine with a home of its own and none of the user's environment, so no real store is within its reach."""

    def __init__(self, folder: Path, name: str, project: str) -> None:
        self.name, self.home = name, folder / name
        self.project = self.home / project
        self.project.mkdir(parents=True)
        self._env = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT", "TEMP") if name in os.environ}
        self._env |= {"HOME": str(self.home), "USERPROFILE": str(self.home), "GIT_CONFIG_NOSYSTEM": "1"}
        self._env["AGENTSYNC_PASSPHRASE"] = "a passphrase for the demo only"
        (self.home / ".gitconfig").write_text(
            "[user]\nname = Demo\nemail = demo@example.invalid\n[init]\ndefaultBranch = main\n"
        )
        self.adapter = adapters.load("claude-code", AgentEnv(self.home, {}))
        self.adapter.store.mkdir()

    def git(self, *args: str) -> bytes:
        argv = [sys.executable, "-m", "git_agentsync", *args[1:]] if args[0] == "agentsync" else [find_git(), *args]
        done = subprocess.run(
            argv,
            cwd=self.project,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if done.returncode:
            raise AgentsyncError(
                f"`git {' '.join(args)}` failed in the demo: {done.stdout.decode(errors='replace')}",
                "check that git is 2.39 or later",
            )
        return done.stdout

    def type(self, *args: str) -> None:
        click.secho(f"{self.name}$ git {shlex.join(args)}", bold=True)
        click.echo(self.git(*args).decode(errors="replace"), nl=False)


@click.command()
def demo() -> None:
    """Play two machines in a temporary folder. Your own sessions are not touched."""
    with tempfile.TemporaryDirectory(prefix="agentsync-demo-") as temporary:
        folder = Path(temporary).resolve()
        office, home, remote = (
            _Machine(folder, "office", "work/app"),
            _Machine(folder, "home", "src/my app"),
            str(folder / "remote.git"),
        )
        office.git("init", "--bare", remote)
        office.git("clone", remote, ".")
        office.type("agentsync", "init")
        office.git("push", "-u", "origin", "main")
        home.git("clone", remote, ".")
        home.type("agentsync", "unlock")

        click.secho(f"\n# A {office.adapter.label} session takes place at the office.", dim=True)
        place = Place(office.adapter.new_id(os.urandom(16)), str(office.project), str(office.project))
        office.adapter.write(
            Create(place, place.id, office.adapter.compose(_CONVERSATION, place, "Fix the login test")), folder / "undo"
        )
        office.type("push")

        click.secho("\n# All that the remote has of it:", dim=True)
        listed = office.git("--git-dir", remote, "ls-tree", "-r", "--name-only", layout.VAULT_REF, layout.SESSIONS)
        for path in listed.decode().split():
            blob = office.git("--git-dir", remote, "cat-file", "blob", f"{layout.VAULT_REF}:{path}")
            click.echo(f"{path}\n{blob[:39].hex()}... ({len(blob)} bytes)\n")

        home.type("pull")
        home.type("agentsync", "sessions")
        home.type("agentsync", "show", place.id[:8])
        home.type("agentsync", "resume", "--print")

        click.secho(
            "\n# To keep a session with the code, export it. The filter encrypts it on its way into git.", dim=True
        )
        office.type("agentsync", "export", place.id[:8])
        office.type("commit", "-q", "-m", "Keep the session")
        office.type("push", "-q")
        home.type("pull", "-q")
        (path,) = home.git("ls-files", layout.SESSIONS).decode().split()
        click.echo(f"in git:      {home.git('cat-file', 'blob', f'HEAD:{path}')[:30].hex()}...")
        click.echo(f"in the file: {(home.project / path).read_text(encoding='utf-8')[:60]}...")
