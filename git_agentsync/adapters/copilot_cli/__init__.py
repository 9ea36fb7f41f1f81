"""GitHub Copilot CLI stores each session in its own directory, as a linear event log and a YAML metadata file."""

import json
from pathlib import Path

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common.settings import LONGEST_HOOK, HookCommand, HookFile, Moment
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.adapters.copilot_cli.format import TYPES, CopilotFormat
from git_agentsync.adapters.copilot_cli.store import CopilotStore
from git_agentsync.adapters.jsonl.adapter import JsonlAdapter

_HOOKS: dict[str, Moment] = {
    "sessionStart": "start",
    "userPromptSubmitted": "progress",
    "postToolUse": "progress",
    "agentStop": "turn",
    "sessionEnd": "end",
}


class CopilotCli(JsonlAdapter):
    label = "Copilot CLI"
    program = "copilot"
    variables = ("COPILOT_HOME",)
    tried = Tried("1.0.102", TYPES, version_at="data.copilotVersion")

    def __init__(self, env: AgentEnv) -> None:
        root = env.store or env.home / (env.variables.get("COPILOT_HOME") or ".copilot")
        super().__init__(env, CopilotStore(root), CopilotFormat())

    def skills_folder(self) -> Path | None:
        return self.store / "skills"

    def hooks(self, command: HookCommand) -> HookFile:
        entry = {"type": "command", "timeoutSec": LONGEST_HOOK}
        hooks = {
            event: [entry | {"bash": command.posix(moment), "powershell": command.powershell(moment)}]
            for event, moment in _HOOKS.items()
        }
        text = json.dumps({"version": 1, "hooks": hooks}, indent=2) + "\n"
        return HookFile(self.store / "hooks" / "git-agentsync.json", text)

    def hook_notice(self, text: str) -> dict[str, str]:
        return {"additionalContext": text}
