"""Qwen Code stores one log per session. Lines are linked by parent id, and messages consist of Gemini API parts."""

from pathlib import Path

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common.settings import USUAL_EVENTS, HookCommand, HookSettings
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.adapters.jsonl.adapter import JsonlAdapter
from git_agentsync.adapters.qwen_code.format import TYPES, QwenFormat
from git_agentsync.adapters.qwen_code.store import QwenStore


class QwenCode(JsonlAdapter):
    label = "Qwen Code"
    program = "qwen"
    variables = ("QWEN_HOME", "QWEN_RUNTIME_DIR")
    tried = Tried("0.24.4", " ".join(TYPES), types_of=lambda line: [line.get("type"), line.get("subtype")])
    _store: QwenStore

    def __init__(self, env: AgentEnv) -> None:
        super().__init__(env, QwenStore(env), QwenFormat())

    def skills_folder(self) -> Path:
        return self._store.home / "skills"

    def hooks(self, command: HookCommand) -> HookSettings:
        shell = {"shell": "powershell"} if command.windows else {}  # the default is cmd.exe
        entries = {
            event: {"type": "command", "name": "git-agentsync", "command": command.native(moment)} | shell
            for event, moment in USUAL_EVENTS.items()
        }
        return HookSettings(self._store.home / "settings.json", entries, disabled_by=(("disableAllHooks",), True))
