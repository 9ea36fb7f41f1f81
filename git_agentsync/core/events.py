"""The neutral conversation that every agent's records can be read into and composed from.

Events are derived when needed, never synced. Reasoning and the agents' own injected context are not among them.
"""

from typing import Any
lazy from difflib import unified_diff

from msgspec import Struct

from git_agentsync.core.model import UNKNOWN_ORIGIN, Origin


class _Event(Struct, kw_only=True):
    time: int = 0  # epoch milliseconds, 0 if unknown
    origin: Origin = UNKNOWN_ORIGIN  # that of the record it was read from


class Prompt(_Event):
    text: str


class Reply(_Event):
    text: str


class Summary(_Event):
    """A compaction: from here on the model sees this text in place of what came before.

    The text is empty when the agent keeps it in a form that only its vendor can read.
    """

    text: str


class Command(Struct):
    line: str
    rationale: str = ""


class FileChange(Struct):
    path: str
    diff: str  # unified-diff lines; a new file is all `+` lines
    deleted: bool = False


class Question(Struct):
    text: str


class Call(_Event):
    """A tool call. `meaning` is empty for tools that neither run commands, write files nor ask the user."""

    id: str
    name: str
    input: dict[str, Any]
    meaning: tuple[Command | FileChange | Question, ...] = ()


class Result(_Event):
    """The answer to the call with the same id. A command's output comes without the agent's wrapping."""

    id: str
    output: str
    failed: bool = False


Event = Prompt | Reply | Summary | Call | Result


def make_diff(old: str, new: str) -> str:
    """Return the `diff` of a FileChange that replaces one text by another."""
    return "\n".join(list(unified_diff(old.splitlines(), new.splitlines(), lineterm=""))[2:])
