"""Machines with real git, the installed command and a home of their own, around a bare remote."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import psutil

from git_agentsync.core import layout
from tests.support.simulators import simulator
from tests.support.startup.agentsync_test_startup import CHEAP_KDF_VARIABLE, FORK_SERVER_VARIABLE, INTERPRETER_VARIABLES

PASSPHRASE = "lantern 橋 oyster gravel"
# The suite runs once for each git that it is asked to cover.
GIT = shutil.which("git", path=os.environ.get("AGENTSYNC_TEST_GIT") or None)
GIT_VERSION = tuple(map(int, subprocess.check_output([GIT, "version"], text=True).split()[2].split(".")[:2]))
# The git commands whose hooks continue in the background once `agentsync.wait` has passed.
HOOKED_COMMANDS = {"checkout", "clone", "commit", "fetch", "merge", "pull", "push", "rebase", "switch", "worktree"}
SYSTEM_PATH = os.environ["PATH"] if os.name == "nt" else "/usr/bin:/bin"
BARE_PATH = os.pathsep.join([os.path.dirname(GIT), SYSTEM_PATH])


class Machine:
    # `tests/conftest.py` sets these for each test.
    fork_server_socket = None
    wait_setting = "60"  # `agentsync.wait`, or None for its default; with 60, a stall starts no background job
    joins_background_jobs = False

    def __init__(self, home, project, agent="claude-code", email="me@example.invalid"):
        self.home, self.root, self.agent = Path(home), Path(home) / project, agent
        self.root.mkdir(parents=True)
        self.env = {name: os.environ[name] for name in ("SYSTEMROOT", "TEMP", "PATHEXT") if name in os.environ}
        self.env |= {"HOME": str(home), "USERPROFILE": str(home), "GIT_CONFIG_NOSYSTEM": "1", "GIT_EDITOR": "false"}
        directories = [
            os.path.dirname(GIT),
            os.path.dirname(sys.executable),
            sysconfig.get_path("scripts"),
            SYSTEM_PATH,
        ]
        self.env |= {"PATH": os.pathsep.join(directories), CHEAP_KDF_VARIABLE: "1"} | INTERPRETER_VARIABLES
        self.passphrase = PASSPHRASE
        (self.home / ".gitconfig").write_text(
            f"[user]\nname = Test\nemail = {email}\n[init]\ndefaultBranch = main\n"
            '[protocol "file"]\nallow = always\n[push]\nautoSetupRemote = true\n'
            "[maintenance]\nauto = false\n[receive]\nautogc = false\n"  # it would repack in the background
            + (f"[agentsync]\nwait = {self.wait_setting}\n" if self.wait_setting else "")
        )
        self.sim = simulator(agent, self.home)
        self.sim.install()

    def at(self, root):
        """The same user, in another folder."""
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | {"root": Path(root), "env": dict(self.env)}
        return other

    def popen(self, *argv, env=None, **options):
        # Only the tool's commands get the passphrase: git and its hooks always run without it.
        is_tool = argv[1:2] == ("agentsync",) or argv[0] == sys.executable
        env = self.env | ({"AGENTSYNC_PASSPHRASE": self.passphrase} if is_tool else {}) | (env or {})
        env = {name: value for name, value in env.items() if value is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        argv = [GIT if argv[0] == "git" else argv[0], *map(str, argv[1:])]
        return subprocess.Popen(argv, cwd=self.root, env=env, encoding="utf-8", errors="replace", **pipes | options)

    def run(self, *argv, status=0, env=None):
        """`status` None accepts any. The result has `out`, `err` and both together as `said`."""
        # A forked process has no terminal, resource limits or process group of its client, which a shell could set.
        if self.fork_server_socket and argv[0] == "git":
            env = {FORK_SERVER_VARIABLE: self.fork_server_socket} | (env or {})
        process = self.popen(*argv, env=env)
        process.out, process.err = process.communicate(timeout=300)
        if self.joins_background_jobs and argv[0] == "git" and HOOKED_COMMANDS.intersection(argv[1:]):
            self.wait_for_background()
        process.said = process.out + process.err
        assert status in (None, process.returncode), f"{argv} exited with {process.returncode}:\n{process.said}"
        assert "Traceback" not in process.err and " unexpected " not in process.err, process.said
        return process

    def git(self, *args, **options):
        return self.run("git", *args, **options)

    def tool(self, *args, **options):
        return self.git("agentsync", *args, **options)

    def wait_for_background(self):
        """Wait until none of this user's transfers is running any more."""
        while any(map(self._is_in_background, psutil.process_iter())):
            time.sleep(0.05)

    def _is_in_background(self, process):
        with suppress(psutil.Error):
            if any(word.startswith("background-") for word in process.cmdline()):
                return process.environ().get("HOME") == str(self.home)  # one that is ending has no environment
        return False

    @property
    def state(self):
        """This clone's folder among the user's state."""
        common = self.root / self.git("rev-parse", "--git-common-dir").out.strip()
        return self.home / ".agent-sync/clones" / (common / "agentsync/id").read_text().strip()

    def lose_caches(self):
        for folder in [*self.home.glob(".agent-sync/**/cache"), *self.root.glob(".git/agentsync/cache")]:
            shutil.rmtree(folder)

    def json(self, *args):
        return json.loads(self.tool(*args, "--json").out)

    def refused(self, *args, **options):
        """What a command says when it fails, which must be a cause and a next step."""
        said = self.tool(*args, status=1, **options).err
        assert "agentsync: error: " in said and "agentsync: hint: " in said, said
        return said

    def write(self, name, text=None, executable=False):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(os.urandom(8).hex() + "\n" if text is None else text, encoding="utf-8", newline="\n")
        if executable:
            path.chmod(0o755)
        return path

    def commit(self, name=None, text=None, *options):
        self.git("add", self.write(name or f"{os.urandom(4).hex()}.txt", text))
        return self.git("commit", "-m", "work", *options)

    def start(self, prompt="base"):
        return self.sim.start(str(self.root), prompt)

    def prompts(self, session):
        return [text for text in self.sim.model_sees(session) if not text.startswith("re: ")]

    def listed(self):
        return self.sim.listed(str(self.root))

    def states(self):
        return {each["id"]: each["state"] for each in self.json("sessions")}

    def segments(self, revision="HEAD"):
        places = self.git("ls-tree", "-r", "--name-only", revision, layout.SESSIONS, layout.SHARDS).out.split()
        return sorted(layout.get_canonical_path(place) or place for place in places if place != layout.NOTICE_PATH)

    def head(self):
        return self.git("rev-parse", "HEAD").out.strip()

    def is_clean(self):
        return self.git("status", "--porcelain").out == ""


class World:
    def __init__(self, folder):
        self.folder = folder
        self.remote = self.bare("remote.git")

    def run_cached(self, step, *key):
        """Return `step()`. `CachedWorld` replays it instead if `key` and the world's files are as in an earlier test.

        `step` must change only the world's files, and `key` must identify it and each of its other inputs.
        """
        return step()

    def bare(self, name):
        subprocess.run([GIT, "init", "-q", "--bare", "-b", "main", self.folder / name], check=True)
        return self.folder / name

    def clone(self, name, *options, **settings):
        machine = Machine(self.folder / name, f"{name} 项目/app", **settings)
        machine.git("clone", *options, self.remote.as_uri(), ".")
        return machine

    def first(self, *options, **settings):
        """A machine that has run `init` and pushed."""
        machine = self.clone("office", **settings)
        machine.commit("README")
        machine.tool("init", *options)
        machine.git("push")
        return machine

    def join(self, name, *options, unlock=(), **settings):
        machine = self.clone(name, *options, **settings)
        machine.tool("unlock", *unlock)
        return machine

    def on_remote(self, *args, remote=None, **options):
        return subprocess.run(
            [GIT, "--git-dir", remote or self.remote, *args], check=True, capture_output=True, **options
        ).stdout

    def refuse(self, test, reason="no"):
        """Have the remote refuse each ref for which this shell test of $ref and $new is true."""
        hook = self.remote / "hooks/pre-receive"
        check = f"if {test}; then echo '{reason}' >&2; exit 1; fi"
        hook.write_text(f"#!/bin/sh\nwhile read old new ref; do {check}; done\n", newline="\n")
        hook.chmod(0o755)

    def refs(self, remote=None):
        listed = self.on_remote("for-each-ref", "--format=%(refname) %(objectname)", remote=remote)
        return dict(line.split() for line in listed.decode().splitlines())

    def everything(self, remote=None):
        """Every object that the remote has, one after another."""
        return self.on_remote("cat-file", "--batch-all-objects", "--batch", remote=remote)

    def size(self, remote=None):
        return sum(path.stat().st_size for path in ((remote or self.remote) / "objects").rglob("*") if path.is_file())


def exchange(*machines):
    """Everyone pushes, then everyone pulls."""
    for machine in machines:
        pushed = machine.git("push", status=None)
        assert not pushed.returncode or "main -> main (" in pushed.err, pushed.err
    for machine in machines:
        machine.git("pull", "--no-edit", "--no-rebase")
