"""The registry of agents. An adapter is imported when it is first needed."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from git_agentsync.adapters.base import Adapter, AgentEnv

ADAPTERS = {
    "claude-code": "claude_code:ClaudeCode",
    "codex": "codex:Codex",
    "copilot-cli": "copilot_cli:CopilotCli",
    "gemini-cli": "gemini_cli:GeminiCli",
    "kilo": "kilo:Kilo",
    "opencode": "opencode:OpenCode",
    "pi": "pi:Pi",
    "qwen-code": "qwen_code:QwenCode",
    "zcode": "zcode:ZCode",
}
# Where an agent that has ever run leaves a trace: a folder under the home folder, or a variable that starts with one of
# these words. With no trace, a push does not import its adapter. An agent that is not listed here is always asked.
TRACES = {
    "claude-code": (".claude", ("CLAUDE_",)),
    "codex": (".codex", ("CODEX_",)),
    "copilot-cli": (".copilot", ("COPILOT_",)),
    "gemini-cli": (".gemini", ("GEMINI_CLI_",)),
    "kilo": (".local/share/kilo", ("XDG_DATA_HOME", "KILO_")),
    "opencode": (".local/share/opencode", ("XDG_DATA_HOME", "OPENCODE_")),
    "pi": (".pi", ("PI_",)),
    "qwen-code": (".qwen", ("QWEN_",)),
    "zcode": (".zcode", ("ZCODE_",)),
}


def may_have_store(name: str, home: Path, variables: Iterable[str]) -> bool:
    folder, prefixes = TRACES.get(name, ("", ()))
    return (home / folder).exists() or any(variable.startswith(prefixes) for variable in variables)


def adapter_class(name: str) -> type[Adapter]:
    module, _, attribute = ADAPTERS[name].partition(":")
    found: type[Adapter] = getattr(import_module(f"{__name__}.{module}"), attribute)
    return found


def load(name: str, env: AgentEnv) -> Adapter:
    """Build the adapter of a registered agent."""
    return adapter_class(name)(env)
