"""The adapter for agents that keep sessions in one SQLite database, as messages made of parts.

A subclass supplies a Dialect. The reader and the writer are imported lazily, because most pushes only list sessions.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from git_agentsync.adapters.base import Adapter
from git_agentsync.adapters.common.tried import SAMPLED
from git_agentsync.adapters.sqlite.database import Dialect
from git_agentsync.adapters.sqlite.store import (
    SchemaValidator,
    describe_session,
    is_listed,
    list_directories,
    list_unsupported,
)
from git_agentsync.core.events import Event
from git_agentsync.core.model import Record
from git_agentsync.core.session import Cursor, FileBudget, LocalSession, Place, Reading, Update, Written
from git_agentsync.errors import NotInstalled
from git_agentsync.util import rawjson, watch
from git_agentsync.util.clock import get_time_ms
from git_agentsync.util.paths import Roots
lazy from git_agentsync.adapters.common.records import label
lazy from git_agentsync.adapters.sqlite.batch import preview_write
lazy from git_agentsync.adapters.sqlite.events import compose_records, parse_events
lazy from git_agentsync.adapters.sqlite.reader import compute_stored_digest, read_session, restore_lost_parts
lazy from git_agentsync.adapters.sqlite.writer import rollback_write, write_session


class SqliteAdapter(Adapter):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect.env)
        self.dialect, self.store = dialect, dialect.store

    def check(self) -> str:
        with self.dialect.connections.open_snapshot() as db:
            return SchemaValidator(self.dialect, db).check()

    def untried(self) -> str:
        newest = f"from session order by time_updated desc limit {SAMPLED}"
        types = "select distinct json_extract(data, '$.type') from part where json_valid(data) and session_id in"
        with suppress(NotInstalled), self.dialect.connections.open_snapshot() as db:
            versions = db.query_column(f"select version {newest}") if "version" in db.get_columns("session") else []
            return self.tried.differences(versions, db.query_column(f"{types} (select id {newest})"))
        return ""

    def sessions(self, roots: Sequence[str] | None) -> list[LocalSession]:
        sessions, root_set = [], Roots(roots)
        with suppress(NotInstalled), self.dialect.connections.open_snapshot(reuse_writer=True) as db:
            unsupported = list_unsupported(self.dialect, db)
            sessions += [session for session in unsupported.values() if root_set.contains(session.directory)]
            for directory, ids in list_directories(self.dialect, db):
                if root_set.contains(directory):
                    checkout, _ = root_set.locate(directory) or (directory, ())
                    supported = (
                        session_id for session_id in rawjson.loads(ids) if session_id and session_id not in unsupported
                    )
                    sessions += [describe_session(self.dialect, db, session_id, checkout) for session_id in supported]
        return sessions

    def watched(self) -> list[str]:
        return watch.list_database_paths(self.store)

    def find(self, session_id: str) -> LocalSession | None:
        with suppress(NotInstalled), self.dialect.connections.open_snapshot(reuse_writer=True) as db:
            if unsupported := list_unsupported(self.dialect, db, rawjson.replace_surrogates(session_id)):
                return unsupported[session_id]
            if is_listed(self.dialect, db, rawjson.replace_surrogates(session_id)):
                return describe_session(self.dialect, db, session_id)
        return None

    def find_damaged_file(self, session_id: str) -> str | None:
        with suppress(NotInstalled), self.dialect.connections.open_snapshot(reuse_writer=True):
            return None
        return str(self.store) if self.store.is_file() else None  # SQLite opens a truncated file as an empty database

    def read(self, session: LocalSession, cursor: Cursor, budget: FileBudget | None = None) -> Reading:
        return read_session(self.dialect, session.id, cursor, budget)

    def write(self, update: Update, journal: Path) -> Written:
        return write_session(self.dialect, update, journal)

    def digest(self, record: Record) -> str:
        return compute_stored_digest(self.dialect, record)

    def repair_record(self, record: Record, stored: Record) -> Record:
        return restore_lost_parts(self.dialect, record, stored)

    def index(self, session_ids: Collection[str]) -> dict[str, str]:
        """Close the connection that the writes shared. The database is its own index."""
        self.dialect.connections.close()
        return {}

    def preview(self, journal: Path) -> list[str]:
        return preview_write(journal)

    def rollback(self, session: LocalSession, journal: Path) -> None:
        rollback_write(self.dialect, session, journal)

    def events(self, records: Iterable[Record]) -> Iterator[Event]:
        return parse_events(self.dialect, records)

    def title_records(self, title: str) -> list[Record]:
        return [label("title", {"title": title, "title_source": "custom"}, get_time_ms())]

    def compose(self, events: Sequence[Event], place: Place, title: str) -> list[Record]:
        return compose_records(self.dialect, events, place, title)
