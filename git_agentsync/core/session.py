"""The values that pass between the sync engine and an adapter: listings, readings, updates and sync state."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property
from typing import Any, ClassVar

from msgspec import Struct, field

from git_agentsync.core.model import Record, RecordId
from git_agentsync.errors import AgentsyncError

# An adapter's opaque read position: any JSON value but null. It is cached, and may be lost at any time.
Cursor = Any
# The id of the session that holds a project's own files and no conversation. Each project may have one.
PROJECT_SESSION = "memory"


class LocalSession(Struct):
    """A session as an agent's store lists it."""

    id: str
    directory: str  # where the agent works when it resumes
    title: str  # well-formed Unicode, never empty
    updated: int  # epoch milliseconds
    size: int  # bytes
    change_token: str  # differs whenever `read` could yield something new, side files and labels included
    location: str = ""  # where the adapter finds it again
    archived: bool = False
    conversation: bool = True  # False for what belongs to the project, such as a memory directory
    created: int = 0  # epoch milliseconds
    branch: str = ""
    commit: str = ""  # any commit that the agent says its repository had
    remote: str = ""  # that repository's URL, without credentials
    forked_from: str = ""  # the id of the session that the agent copied this one from


class End(Struct):
    """What an adapter knows only once it has read all of a session's records."""

    cursor: Cursor = None
    dropped: list[RecordId] = field(default_factory=list)  # rewound or undone on purpose, never merely missing
    # Of a whole reading, for an agent whose rewind deletes: the records that it wrote in place of what it deleted.
    cuts: list[RecordId] = field(default_factory=list)
    unfinished: bool = False  # the session ends in the middle of a turn
    running: bool = False  # a call is held back because the agent is still running it
    skipped: list[AgentsyncError] = field(default_factory=list)  # one for each side file that was left out
    is_reset: bool = False  # of documents: the store was emptied or replaced since the cursor


class Reading(Iterator[Record]):
    """Yields a session's live records once, in the order of the model's context.

    Rewound turns are omitted. A call without a result is withheld, with all that follows it, until the result arrives
    or the conversation continues.
    """

    def __init__(self, whole: bool, records: Generator[Record, None, End]) -> None:
        self.whole = whole  # False: only what is new or changed since the cursor that was given
        self._records = records
        self._end: End | None = None

    def __next__(self) -> Record:
        try:
            return next(self._records)
        except StopIteration as stop:
            self._end = self._end or stop.value
            raise

    def end(self) -> End:
        """Skip the records that are left, and return the End."""
        deque(self, maxlen=0)
        if self._end is None:
            raise RuntimeError("the reading failed before its end")
        return self._end


class Place(Struct):
    """Where a session is to live on this machine."""

    id: str  # only letters, digits, `_` and `-`
    root: str
    directory: str


class _Options(Struct, kw_only=True):
    unsent_files: frozenset[str] = frozenset()  # side files over the limit; the new cursor must not cover them
    updated: int = 0  # when the conversation last moved, by the clock of the machine that it moved on
    force_schema: bool = False
    # Of documents, for a rollback: the `applied` and `bases` of the sync state before the update.
    applied: set[str] = field(default_factory=set)
    bases: dict[str, list[str]] = field(default_factory=dict)


class _Update(_Options):
    place: Place
    source_id: str  # the id that the records were made under; if it is not `place.id`, write an independent copy
    records: Iterable[Record]  # can be iterated once, and may be larger than memory


class Create(_Update):
    """Create the session. A record that has a digest may come again, and then replaces its earlier version in place."""

    local: ClassVar[None] = None
    cursor: ClassVar[None] = None
    dropped: ClassVar[frozenset[RecordId]] = frozenset()


class Append(_Update):
    """Add records to the end of the local copy, which was read up to the cursor.

    A record that has a digest may come again, or be held already. It then replaces its earlier version in place.
    """

    local: LocalSession
    cursor: Cursor
    dropped: ClassVar[frozenset[RecordId]] = frozenset()


class Merge(_Update):
    """Make the model see these records, in this order as far as the store allows, and not the dropped ones.

    The records are the whole merged session, each once. Keep whatever else the local copy holds. If `local.directory`
    is not `place.directory`, move the session there.
    """

    local: LocalSession
    dropped: frozenset[RecordId] = frozenset()
    cursor: ClassVar[None] = None


Update = Create | Append | Merge


class Written(Struct):
    """The outcome of an update."""

    session: LocalSession  # as it is now
    cursor: Cursor  # reading from here yields nothing that was just written
    notes: list[str] = field(default_factory=list)  # what the user should be told once
    left_out: list[str] = field(default_factory=list)  # why each side file that could not be written was not


class SyncState(Struct, omit_defaults=True):
    """How far a local session and its segments agree. It is a cache: the export rebuilds it by comparing records."""

    change_token: str = ""  # the session's when it was last read or written
    cursor: Cursor = None  # everything before it is in the applied segments
    applied: set[str] = field(default_factory=set)  # the segments that the local copy has applied
    incomplete: bool = False  # the local copy lacks something of theirs, or still shows something that they dropped
    # Until the next import: the segments that each document is based on, where those are not the applied ones.
    bases: dict[str, list[str]] = field(default_factory=dict)


# A side file is exported only if the session's total stays within the limit for its class. So build output cannot
# displace a plan, and one large log cannot displace the small outputs that follow it.
TOTAL_LIMIT = 64 << 20  # for essential files
SMALL_FILE_LIMIT = 48 << 20
LARGE_FILE_LIMIT = 32 << 20
SMALL_FILE_SIZE = 1 << 20


class FileBudget:
    """The bytes that one reading may spend on side files. `used` is what the session's segments hold already."""

    def __init__(self, used: int) -> None:
        self.used = used
        self.refused: set[str] = set()  # the names of the files that did not fit
        # Set for a whole reading, whose unchanged files cost nothing: returns the stored digests by file name.
        self.load_stored: Callable[[], dict[str, set[str]]] = dict

    @cached_property
    def stored(self) -> dict[str, set[str]]:
        return self.load_stored()

    def has_room(self, size: int, is_essential: bool) -> bool:
        limit = SMALL_FILE_LIMIT if size <= SMALL_FILE_SIZE else LARGE_FILE_LIMIT
        return self.used + size <= (TOTAL_LIMIT if is_essential else limit)

    def spend(self, record: Record, is_essential: bool) -> bool:
        """Charge a file's record unless it is stored already. Return False if it does not fit."""
        if record.digest in self.stored.get(record.id, ()):
            return True
        if has_room := self.has_room(len(record.body), is_essential):
            self.used += len(record.body)
        return has_room
