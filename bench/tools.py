"""Each tool under test, set up on two machines around a hub, with its way to send and to receive."""

import shutil
import time

from tests.support.machines import World


def timed(step, *args):
    started = time.perf_counter()
    step(*args)
    return time.perf_counter() - started


class Git:
    """Plain git. Sending is a commit and a push."""

    def __init__(self, folder, agent="claude-code"):
        self.world = World(folder)
        self.office = self.world.clone("office", agent=agent)
        self.office.commit("README")
        self.prepare()
        self.office.git("push")
        self.home = self.world.clone("home", agent=agent)
        self.join()

    def prepare(self):
        pass

    def join(self):
        pass

    def send(self):
        self.office.commit("README")
        self.office.git("push", "-q")

    def receive(self):
        self.home.git("pull", "-q")

    def hub_size(self):
        return self.world.size()


class Agentsync(Git):
    def prepare(self):
        self.office.tool("init")

    def join(self):
        self.home.tool("unlock")


class AgentsyncCommits(Agentsync):
    def prepare(self):
        self.office.tool("init", "--commits")


class GitCrypt(Git):
    """The transcripts that changed are copied into a filtered folder, and out of it on the other side."""

    def prepare(self):
        self.office.git("crypt", "init")
        self.office.git("crypt", "export-key", self.world.folder / "key")
        self.office.commit(".gitattributes", "sessions/** filter=git-crypt diff=git-crypt\n")

    def join(self):
        self.home.git("crypt", "unlock", self.world.folder / "key")

    def send(self):
        _copy_changed(self.office.sim.folder(self.office.root), self.office.root / "sessions")
        self.office.git("add", "sessions")
        super().send()

    def receive(self):
        super().receive()
        _copy_changed(self.home.root / "sessions", self.home.sim.folder(self.home.root))


class ClaudeHop(Git):
    """A folder is its hub. It does not encrypt."""

    command = None

    def join(self):
        self.hub = self.world.folder / "hub"
        (self.hub / ".claude/projects").mkdir(parents=True)
        for machine in (self.office, self.home):
            config = machine.home / ".config/claude-hop/config.toml"
            config.parent.mkdir(parents=True)
            config.write_text(f'[remotes.hub]\nhost = ""\nhome = "{self.hub}"\n')

    def send(self):
        self.office.run(self.command, "push", "--yes", "--force", "--quiet-git")

    def receive(self):
        self.home.run(self.command, "pull", "--yes", "--force")

    def hub_size(self):
        return sum(path.stat().st_size for path in self.hub.rglob("*") if path.is_file())


def _copy_changed(source, target):
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if not (copy := target / path.name).exists() or copy.stat().st_size != path.stat().st_size:
            shutil.copyfile(path, copy)
