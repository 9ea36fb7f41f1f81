"""The adapter of Scribe, a fictional agent with a parent-linked log. docs/adding-an-agent.md walks through it."""

from git_agentsync.adapters.jsonl.adapter import JsonlAdapter
from tests.adapters.example.format import ScribeFormat
from tests.adapters.example.store import ScribeStore


class Scribe(JsonlAdapter):
    label = "Scribe"
    program = "scribe"
    variables = ("SCRIBE_HOME",)

    def __init__(self, env):
        root = env.store or env.home / env.variables.get("SCRIBE_HOME", ".scribe")
        super().__init__(env, ScribeStore(root), ScribeFormat())
