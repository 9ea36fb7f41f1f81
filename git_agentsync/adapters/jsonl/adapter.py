"""The adapter base class for an agent that defines a `Store` and a `Format`.

Every push lists sessions, so the reader, the writer and the transaction are imported lazily.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, ClassVar

from git_agentsync.adapters.base import Adapter, AgentEnv, require_installed, uuid_from
from git_agentsync.adapters.common.tried import SAMPLED
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.format import LOG, Format, Kind
from git_agentsync.adapters.jsonl.listing import Listing
from git_agentsync.adapters.jsonl.store import Store
from git_agentsync.core.events import Event
from git_agentsync.core.model import Record
from git_agentsync.core.session import Cursor, FileBudget, LocalSession, Place, Reading, Update, Written
from git_agentsync.errors import RETRY_HINT, AgentsyncError, ConcurrentWrite, Deferred
from git_agentsync.util.programs import find_program
from git_agentsync.util.rawjson import as_dict, parse_object
lazy from git_agentsync.adapters.common import transaction
lazy from git_agentsync.adapters.jsonl.reader import Reader
lazy from git_agentsync.adapters.jsonl.writer import Writer


class JsonlAdapter(Adapter):
    """A subclass passes its store and format, and defines `label` and `program`.

    The module `events` in the package of its format defines the functions `read` and `compose`.
    """

    program: ClassVar[str]  # the agent's command
    title_label = "title"

    def __init__(self, env: AgentEnv, store: Store, log_format: Format) -> None:
        super().__init__(env)
        self.store = store.root
        self._store, self._format, self._listing = store, log_format, Listing(store, env.cache)

    def check(self) -> str:
        require_installed(self, self.program)
        return "JSON Lines transcripts"

    def untried(self) -> str:
        return describe_untested(self, self.program) if self.tried.version else ""

    def sessions(self, roots: Sequence[str] | None) -> Iterable[LocalSession]:
        return self._listing.list_sessions(roots)

    def watched(self) -> list[str] | None:
        store_paths = self._store.list_watched_paths()
        return None if store_paths is None else [*store_paths, *self._listing.watched_paths]

    def find(self, session_id: str) -> LocalSession | None:
        return self._listing.find_session(session_id)

    def find_damaged_file(self, session_id: str) -> str | None:
        return self._listing.find_log_path(session_id)

    def list_aliases(self, session: LocalSession) -> list[LocalSession]:
        return self._listing.list_aliases(session) if session.conversation else []

    def read(self, session: LocalSession, cursor: Cursor, budget: FileBudget | None = None) -> Reading:
        self._listing.require_readable(session)
        files, copies = self._listing.list_files(session.location), self._listing.list_copies(session.location)
        return Reader(self._store, self._format, session, files, copies).read(cursor, budget)

    def latest_records(self, session: LocalSession) -> Iterable[Record]:
        return lines.read_backwards(session.location, LOG)

    def write(self, update: Update, journal: Path) -> Written:
        self.check()
        if update.local:
            if (current := self._listing.get_session(update.local.location)) is None:
                raise Deferred("it was removed meanwhile", RETRY_HINT)
            if current.change_token != update.local.change_token:
                raise ConcurrentWrite(self.label)
        if update.local or self._store.identifies_open_sessions:
            self._require_closed(update.place.id, (update.local or update.place).directory)
        return Writer(self._store, self._format, self._listing, update, journal).write()

    def preview(self, journal: Path) -> list[str]:
        return transaction.preview(journal)

    def rollback(self, session: LocalSession, journal: Path) -> None:
        self._require_closed(session.id, session.directory)
        transaction.rollback(journal, self._has_only_local_additions)

    def resume_command(self, session_id: str) -> list[str]:
        return [self.program, "--resume", session_id]

    def events(self, records: Iterable[Record]) -> Iterator[Event]:
        yield from self._import_events_module().read(records)

    def compose(self, events: Sequence[Event], place: Place, title: str) -> list[Record]:
        return list(self._import_events_module().compose(events, place, title))

    def new_id(self, seed: bytes) -> str:
        return uuid_from(seed)

    def _import_events_module(self) -> ModuleType:
        return import_module("..events", type(self._format).__module__)

    def _require_closed(self, session_id: str, directory: str) -> None:
        """Raise Deferred while the session is open. The agent never rereads its log, so it would orphan added lines."""
        if pid := self._store.find_pid(session_id, directory):
            raise Deferred(f"it is open in {self.label} (process {pid})", f"quit it; {RETRY_HINT}")

    def _has_only_local_additions(self, path: Path, file: BinaryIO) -> bool:
        """Return whether the rest of `file` has only what the agent writes when it opens and closes a session."""
        if path.suffix != ".jsonl":
            return False
        import_end = file.tell()
        labels: dict[str, object] = {}
        file.seek(0)
        for start, _, raw in lines.read_lines(file):
            line = self._format.parse(raw, True)
            if start < import_end:
                labels.update([line.label] if line and line.label else [])
            elif (
                not line
                or (line.id and line.kind is not Kind.LOCAL)
                or (line.label and line.label not in labels.items())
            ):
                return False
        return True


def describe_untested(adapter: Adapter, program: str) -> str:
    """Describe the untested agent versions and line types in the head and tail of the store's newest logs."""
    entries: list[Any] = []
    for session in sorted(adapter.sessions(None), key=lambda session: session.updated)[-SAMPLED:]:
        with suppress(OSError, AgentsyncError):  # a push reports an unreadable log
            entries += lines.read_head_and_tail(session.location)
    tried = adapter.tried
    version_path = tried.version_at.split(".")
    versions = (reduce(lambda value, name: as_dict(value).get(name), version_path, entry) for entry in entries)
    installed = _read_installed_version(program, tried.package, adapter.env.variables) if tried.package else None
    return tried.differences(versions, (kind for entry in entries for kind in tried.types_of(entry)), installed)


def _read_installed_version(program: str, package: str, variables: Mapping[str, str]) -> object:
    """Return the version of the npm package that provides `program`, without running it."""
    command = find_program(program, variables)
    for directory in Path(command).resolve().parents if command else ():
        with suppress(OSError):
            manifest = directory / "node_modules" / package / "package.json"
            return as_dict(parse_object(manifest.read_bytes())).get("version")
    return None
