"""Real agents against a scripted model, in a scratch home."""

import json
import shutil
from importlib import import_module
from pathlib import Path

from tests.real.lab.bench import MODULES, Bench

AGENTS = ["claude-code", "codex", "copilot-cli", "gemini-cli", "kilo", "opencode", "pi", "qwen-code"]
PACKAGES = {
    "claude-code": "@anthropic-ai/claude-code",
    "codex": "@openai/codex",
    "copilot-cli": "@github/copilot",
    "gemini-cli": "@google/gemini-cli",
    "kilo": "@kilocode/cli-linux-x64",
    "opencode": "opencode-ai",
    "pi": "@earendil-works/pi-coding-agent",
    "qwen-code": "@qwen-code/qwen-code",
}


class RealAgent:
    def __init__(self, name, home, cwd):
        self.home, self.cwd = Path(home), Path(cwd)
        self.driver = import_module(f"{__name__}.drivers.{name.replace('-', '_')}")
        self.request = None

    def bench(self, prompt=None, shell=None):
        return Bench(self.home, self.cwd, prompt, shell, self.driver.respond)

    def chat(self, prompt, resume=None, shell=None):
        """One turn, in which the model runs `shell` if given and answers `re: PROMPT`. Returns the session's id."""
        with self.bench(prompt, shell) as bench:
            session_id = self.driver.chat(bench, resume)
        self.request = bench.last_turn
        return session_id

    @property
    def saw(self):
        """The last request to the model, as text."""
        return json.dumps(self.request, ensure_ascii=False)

    def listed(self):
        with self.bench() as bench:
            return self.driver.listed(bench)


def agents_on_path(folder):
    """Fill a folder with the agents' commands, and return a PATH that has it."""
    folder.mkdir(parents=True, exist_ok=True)
    (codex,) = MODULES.glob("@openai/codex-*/vendor/*/bin/codex")
    commands = {
        "claude": MODULES / "@anthropic-ai/claude-code-linux-x64/claude",
        "codex": codex,
        "copilot": MODULES / "@github/copilot-linux-x64/copilot",
        "gemini": MODULES / "@google/gemini-cli/bundle/gemini.js",
        "kilo": MODULES / "@kilocode/cli-linux-x64/bin/kilo",
        "node": shutil.which("node"),
        "opencode": MODULES / "opencode-linux-x64/bin/opencode",
        "pi": MODULES / "@earendil-works/pi-coding-agent/dist/bundle/cli.js",
        "qwen": MODULES / "@qwen-code/qwen-code/cli-entry.js",
    }
    for name, target in commands.items():
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(target)
    return f"{folder}:/usr/bin:/bin"
