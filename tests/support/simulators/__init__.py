"""Stand-ins for the agents: each writes its agent's store as the agent does, and reads it as the agent would.

They share no code with the adapters. `tests/simulators/<adapter's module>.py` defines `Simulator`.
"""

from importlib import import_module
from pathlib import Path
from typing import Protocol

from git_agentsync.adapters import ADAPTERS


class Simulator(Protocol):
    def __init__(self, home: Path, clock_offset: float = 0):
        """An agent whose store is at its default place under `home`, and whose clock is off by so many seconds."""

    def install(self):
        """Make the empty store that the agent makes on its first start."""

    def start(self, directory: str, prompt: str) -> str:
        """A new session with one whole turn; returns its id. The directory may be a Windows path, and need not exist.

        It is recorded with full access, a stored system prompt and whatever else must stay behind, and each such
        value that is free text contains `STAYS-BEHIND`.
        """

    def turn(self, session_id: str, prompt: str, output: str = "ok"):
        """A whole turn: the prompt, the shell call `echo PROMPT` with this output, and the reply `re: PROMPT`."""

    def begin_turn(self, session_id: str, prompt: str):
        """The prompt, one answered call, and a second call that is still running."""

    def end_turn(self, session_id: str, prompt: str):
        """The result of the running call, and the reply `re: PROMPT`."""

    def compact(self, session_id: str, summary: str):
        """Replace what the model sees by this text."""

    def rewind(self, session_id: str, prompt: str):
        """Undo the last turn and then make a whole turn with this prompt."""

    def rename(self, session_id: str, title: str): ...

    def tear(self, session_id: str):
        """Leave what a crash in the middle of a write leaves. Later turns must still work."""

    def delete(self, session_id: str):
        """Remove the session as the agent's clean-up or its user would."""

    def listed(self, directory: str) -> list[str]:
        """The ids that the agent offers in this directory."""

    def model_sees(self, session_id: str) -> list[str]:
        """The text of each prompt, summary and reply that a resume sends, in order. Asserts that calls have results."""

    def has_full_access(self, session_id: str) -> bool:
        """Whether anything stored would restore the permissions that `start` recorded."""

    def snapshot(self):
        """A comparable value that covers every byte or row of every session."""


def simulator(agent, home, clock_offset=0) -> Simulator:
    module = ADAPTERS[agent].partition(":")[0]
    return import_module(f"{__name__}.{module}").Simulator(home, clock_offset)
