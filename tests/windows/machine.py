"""A machine whose commands run under Wine, and whose files the tests reach by their Linux paths."""

import os
import subprocess
from pathlib import Path, PureWindowsPath

from tests.support.machines import PASSPHRASE, Machine
from tests.support.simulators import simulator

WINLAB = Path(__file__).parent / "lab/winlab"
# Read at import, since each test's environment is cleared.
SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("WINLAB_") or name == "PATH"}
PYTHON = r"C:\Python312\python.exe"


def winlab(*args):
    return subprocess.check_output([WINLAB, *args], env=SETTINGS, encoding="utf-8").strip()


class WindowsMachine(Machine):
    """The lab's one user, with an emptied profile."""

    def __init__(self, project):
        winlab("reset")
        self.home, self.agent, self.passphrase, self.env = Path(winlab("home")), "claude-code", PASSPHRASE, {}
        self.root = self.home / project
        self.root.mkdir(parents=True)
        with (self.home / ".gitconfig").open("a") as config:
            config.write("[push]\nautoSetupRemote = true\n[maintenance]\nauto = false\n[receive]\nautogc = false\n")
            config.write("[agentsync]\nwait = 120\n")  # Wine is slow
        self.sim = simulator(self.agent, self.home)
        self.sim.install()

    def spell(self, path):
        """Return the Windows path of a file on the lab's C: drive."""
        return str(PureWindowsPath("C:/", Path(path).relative_to(self.home.parents[1])))

    def popen(self, *argv, env=None, **options):
        env = ({"AGENTSYNC_PASSPHRASE": self.passphrase} if "agentsync" in argv else {}) | (env or {})
        words = [self.spell(word) if isinstance(word, Path) else word for word in argv]
        command = [WINLAB, "run", *(f"{name}={value}" for name, value in env.items()), *words]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            command, cwd=self.root, env=SETTINGS, encoding="utf-8", errors="replace", **pipes | options
        )

    def start(self, prompt="base"):
        return self.sim.start(self.spell(self.root), prompt)

    def listed(self):
        return self.sim.listed(self.spell(self.root))
