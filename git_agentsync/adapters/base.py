"""The interface between the sync service and one agent's store.

The service decides what is new and in which order merged turns stand. An adapter turns its store into records and
records into its store, and knows nothing of git or keys.
"""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct, field

from git_agentsync.adapters.common.settings import HookCommand, Hooks
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.core.events import Event
from git_agentsync.core.model import Record
from git_agentsync.core.session import Cursor, FileBudget, LocalSession, Place, Reading, Update, Written
from git_agentsync.errors import RETRY_HINT, AgentsyncError, NotInstalled
from git_agentsync.util.programs import find_program
lazy from git_agentsync.adapters.common.records import label


class AgentEnv(Struct):
    """The user's account, as one adapter sees it."""

    home: Path
    variables: Mapping[str, str]
    store: Path | None = None  # from ~/.agent-sync/config.json; beats the agent's own variables
    cache: dict[str, Any] = field(default_factory=dict)  # the listing cache: JSON that may be lost at any time


class Adapter(ABC):
    """Reads and writes one store. Importing and building it must be cheap, because every commit and push does both."""

    label: ClassVar[str]  # the agent's name for people
    variables: ClassVar[tuple[str, ...]] = ()  # the environment variables that move the store
    cache_version: ClassVar[int] = 1  # the schema of the listing cache, which is dropped when this changes
    tried: ClassVar[Tried] = Tried("")  # the release of the agent that the adapter was tried with
    store: Path  # the folder or database that holds the sessions; it need not exist
    title_label: ClassVar[str] = ""  # the label that holds the user's name for a session

    def __init__(self, env: AgentEnv) -> None:
        self.env = env

    @abstractmethod
    def check(self) -> str:
        """Describe the store's version. Raise NotInstalled, or AgentsyncError if sessions cannot be written to it."""

    @abstractmethod
    def sessions(self, roots: Sequence[str] | None) -> Iterable[LocalSession]:
        """List the sessions whose directories `util.folders.Roots(roots)` holds, without their sub-agents.

        A session that cannot be read is listed too, and reading it raises. A missing store has no sessions.
        """

    @abstractmethod
    def find(self, session_id: str) -> LocalSession | None:
        """Return the session with this id, in whichever project it is, even if it is unreadable."""

    @abstractmethod
    def read(self, session: LocalSession, cursor: Cursor, budget: FileBudget | None = None) -> Reading:
        """Read what follows the cursor, or the whole session if the cursor is None or does not fit the store.

        Pass `budget` to `records.side_files`.
        """

    @abstractmethod
    def write(self, update: Update, journal: Path) -> Written:
        """Apply all of the update or none of it, after noting in the folder `journal` how to undo it.

        Create that folder only if something changes. Raise NotInstalled, Deferred if the session is open or its change
        token is no longer that of `update.local`, and AgentsyncError if the update is refused.
        """

    @abstractmethod
    def preview(self, journal: Path) -> list[str]:
        """Describe what a write added, in a line for each file or table."""

    @abstractmethod
    def rollback(self, session: LocalSession, journal: Path) -> None:
        """Undo a write, also one that was cut short or is half undone. Raise Deferred if the session is open."""

    @abstractmethod
    def resume_command(self, session_id: str) -> list[str]:
        """Return the command that continues a session, when run in its directory."""

    @abstractmethod
    def events(self, records: Iterable[Record]) -> Iterator[Event]:
        """Read records, each id once, as a neutral conversation, turns before a compaction included. Needs no store."""

    @abstractmethod
    def new_id(self, seed: bytes) -> str:
        """Make a session id of the agent's own shape from 16 bytes."""

    def list_aliases(self, session: LocalSession) -> list[LocalSession]:
        """Return a listed session under each other id that the name of its log, or of a link or a copy, gives it.

        Release 2.0 took those names for ids, so the service may already know the session by one of them.
        """
        return []

    def find_damaged_file(self, session_id: str) -> str | None:
        """Return the damaged file of a session that `find` misses, or None if the session was deleted."""
        return None

    def watched(self) -> list[str] | None:
        """Return the paths that the last `sessions` depended on, as `util.watch.fingerprint` takes them.

        While none of them changes, a push does not list the store. With None, every push does.
        """
        return None

    def untried(self) -> str:
        """Say what the newest sessions have that `tried` does not cover, or return ""."""
        return ""

    def digest(self, record: Record) -> str:
        """Return the digest that a stored record would get if it were read here.

        Override it once a field that used to travel stays behind, or old sessions would look changed.
        """
        return record.digest

    def repair_record(self, record: Record, stored: Record) -> Record:
        """Return `record` plus what the store lost of its synced version `stored`. If nothing, return `record`."""
        return record

    def latest_records(self, session: LocalSession) -> Iterable[Record]:
        """Yield the main log's records from its end backwards, as they stand, if that is cheap. Only lists use them."""
        return ()

    def title_records(self, title: str) -> list[Record]:
        """Return the records that give a session this title, when they are written after its others."""
        return [label(self.title_label, title)] if self.title_label else []

    def listed_as(self, directory: str) -> str:
        """Return the spelling under which this machine's agent lists the sessions of an existing folder."""
        return os.path.realpath(directory)

    def index(self, session_ids: Collection[str]) -> dict[str, str]:
        """Make the agent's own session list agree with these sessions, which were written or rolled back.

        Return a message for each id that is still not indexed. The service passes those again in its next run.
        """
        return {}

    def compose(self, events: Sequence[Event], place: Place, title: str) -> list[Record]:
        """Return the records of a new session that says the same as the events.

        The events begin with a Prompt and hold no Summary. Each Call is directly followed by its Result, and has a
        name and a unique id made of letters, digits, `_` and `-`.
        """
        raise AgentsyncError(f"sessions cannot be handed over to {self.label}", "choose another agent")

    def skills_folder(self) -> Path | None:
        """Return the folder in which the agent looks for the user's `<name>/SKILL.md`, if it has one."""
        return None

    def hooks(self, command: HookCommand) -> Hooks | None:
        """Describe how the agent is made to run the hook of `autosync`, if it can be. Change nothing."""
        return None

    def hook_notice(self, text: str) -> dict[str, Any]:
        """Return the JSON that the hook prints as a session opens, to tell the user and the model something."""
        context = {"hookEventName": "SessionStart", "additionalContext": text}
        return {"systemMessage": text, "hookSpecificOutput": context}


def require_installed(adapter: Adapter, program: str) -> None:
    """Raise NotInstalled if the agent has neither a store nor a program.

    An agent that has never run has no store yet, but takes up the sessions that it finds when it does.
    """
    if not adapter.store.is_dir() and not find_program(program, adapter.env.variables):
        raise NotInstalled(
            f"{adapter.label} is not installed here (there is no {adapter.store})",
            f"install it and start it once; {RETRY_HINT}",
        )


def uuid_from(seed: bytes) -> str:
    """Return the version 4 UUID that 16 bytes make."""
    return str(uuid.UUID(bytes=seed, version=4))
