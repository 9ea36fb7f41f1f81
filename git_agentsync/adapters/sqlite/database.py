"""Connect to a running agent's database, and describe it with a Dialect. It is never created or migrated."""

import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common.folders import sqlite_uri
from git_agentsync.adapters.sqlite.format import Message
from git_agentsync.core.session import Place
from git_agentsync.errors import RETRY_HINT, AgentsyncError, Deferred, NotInstalled, UnknownLayout

Row = dict[str, Any]

BUSY_TIMEOUT = 5.0  # seconds
# With a write-ahead log, `normal` cannot corrupt, and it keeps an fsync out of the write lock. A checkpoint does
# wait for the disk, so the log may grow longer than usual before one.
_WRITE_PRAGMAS = """
    pragma foreign_keys = on; pragma main.synchronous = normal; pragma main.cache_size = -32000;
    pragma temp.page_size = 32768; pragma temp.cache_size = -32000; pragma temp.journal_mode = memory;
    pragma temp.secure_delete = off; pragma wal_autocheckpoint = 16000;
"""

RowsByTable = dict[str, Row]  # by table: columns to set on the session, and other rows that it needs


class Column(NamedTuple):
    type: str
    required: bool  # an insert must supply it
    default: str | None
    key: bool


class Database(sqlite3.Connection):
    _schema_version = -1
    _tables: dict[str, dict[str, Column]]

    def query_value(self, sql: str, *arguments: object) -> Any:
        """Return the first column of the first row, or None."""
        row = self.execute(sql, arguments).fetchone()
        return row and row[0]

    def query_column(self, sql: str, *arguments: object) -> list[Any]:
        return [row[0] for row in self.execute(sql, arguments)]

    def query_rows(self, sql: str, *arguments: object) -> list[Row]:
        cursor = self.execute(sql, arguments)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def get_columns(self, table: str) -> dict[str, Column]:
        """Return the columns of `table`, or {} if it does not exist."""
        if table not in self._tables:
            query = "select name, type, \"notnull\", dflt_value, pk from pragma_table_info(?, 'main')"
            self._tables[table] = {
                name: Column(kind.lower(), bool(not_null) and default is None, default, bool(key))
                for name, kind, not_null, default, key in self.execute(query, [table])
            }
        return self._tables[table]

    def filter_columns(self, table: str, row: Row) -> Row:
        """Return `row` without the columns that this version of `table` lacks."""
        return {name: value for name, value in row.items() if name in self.get_columns(table)}

    def get_migration(self, table: str) -> int:
        """Return the highest numeric prefix of an id in the migration table `table`, or 0."""
        ids = self.query_column(f"select id from {table}") if "id" in self.get_columns(table) else []
        return max((int(match[0]) for name in ids if (match := re.match(r"\d+", str(name)))), default=0)

    def refresh_columns(self) -> None:
        if (version := self.query_value("pragma main.schema_version")) != self._schema_version:
            self._schema_version, self._tables = version, {}

    def reset(self) -> None:
        """Roll back an open transaction, and drop the temporary tables."""
        self.rollback()
        for name in self.query_column("select name from temp.sqlite_master where type = 'table'"):
            self.execute(f"drop table temp.{quote_identifier(name)}")


def quote_identifier(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


class Connections:
    """Opens the database for each read, and keeps one connection for all writes, with no transaction, until `close`.

    Closing the last connection copies the whole log into the database and waits for the disk, which is too slow to do
    for every session of an import.
    """

    def __init__(self, path: Path, label: str, newer_table: str = "") -> None:
        self._path, self._label, self._newer_table = path, label, newer_table
        self._write_connection: Database | None = None
        self._inode = 0

    @contextmanager
    def open_snapshot(self, reuse_writer: bool = False) -> Iterator[Database]:
        """Open a read transaction. One that ends before the next write may pass `reuse_writer`."""
        with self._translate_errors("read"), ExitStack() as stack:
            db = (
                self._get_write_connection()
                if reuse_writer and self._write_connection
                else stack.enter_context(closing(self._open("ro")))
            )
            db.execute("begin")
            stack.callback(db.rollback)
            yield self._validate_schema(db)

    @contextmanager
    def open_writer(self) -> Iterator[Database]:
        """Yield the write connection. The caller begins its own transactions, and one left open is rolled back."""
        with self._translate_errors("write"):
            try:
                yield self._validate_schema(self._get_write_connection())
            except BaseException:
                self.close()
                raise
            try:
                self._get_write_connection().reset()
            except sqlite3.Error, OSError:  # The write is committed, so this must not be reported as its failure.
                self.close()

    def close(self) -> None:
        if self._write_connection:
            # If the agent has the database open, closing would leave this work to its next write.
            with closing(self._write_connection), suppress(sqlite3.Error):
                self._write_connection.rollback()
                self._write_connection.execute("pragma main.wal_checkpoint(passive)")
            self._write_connection = None

    __del__ = close

    def _get_write_connection(self) -> Database:
        if (inode := self._path.stat().st_ino) != self._inode:
            self.close()
        if self._write_connection is None:
            self._write_connection, self._inode = self._open("rw"), inode
            self._write_connection.executescript(_WRITE_PRAGMAS)
        return self._write_connection

    def _open(self, mode: str) -> Database:
        name = sqlite_uri(self._path, mode)
        db = sqlite3.connect(name, timeout=BUSY_TIMEOUT, isolation_level=None, factory=Database, uri=True)
        db.text_factory = partial(str, encoding="utf-8", errors="replace")
        return db

    def _validate_schema(self, db: Database) -> Database:
        db.refresh_columns()
        if db.get_columns("session") or db.get_columns(self._newer_table):
            return db
        if db.query_value("select 1 from sqlite_master where type = 'table' and name not like '%migration%'"):
            raise UnknownLayout(f"{self._label}'s database {self._path}", "upgrade git-agentsync")
        raise self._build_missing_error()

    def _build_missing_error(self) -> NotInstalled:
        return NotInstalled(f"{self._label} has no database at {self._path}", f"start {self._label} once here")

    @contextmanager
    def _translate_errors(self, operation: str) -> Iterator[None]:
        if not self._path.is_file():
            raise self._build_missing_error()
        try:
            yield
        except sqlite3.Error as error:
            label = self._label
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise Deferred(f"{label}'s database is locked", RETRY_HINT) from None
            raise AgentsyncError(
                f"cannot {operation} {self._path}: {error}",
                f"nothing was changed; check its permissions, the free space, and that {label} itself can open it",
            ) from None


class Dialect(ABC):
    """The schema and behaviour of one agent's database, as the SQLite engine needs them."""

    label: ClassVar[str]
    migration_table: ClassVar[str]  # the table of migration ids
    newer_table: ClassVar[str] = ""  # the table of sessions in a later layout, whose sessions are only reported
    oldest_schema: ClassVar[int] = 0  # from this migration on, the JSON in rows means the same
    position: ClassVar[str]  # the column that orders messages
    message_order: ClassVar[str]
    compares_ids: ClassVar[bool] = False  # it hides prompts whose id is above the newest one's: see `Backdater`
    part_order: ClassVar[str]
    part_prefix: ClassVar[str]  # what a part's id starts with
    session_columns: ClassVar[tuple[str, ...]]  # the synced ones; others may hold secrets or permissions
    label_columns: ClassVar[dict[str, tuple[str, ...]]]
    label_times: ClassVar[dict[str, str]] = {}  # the column with each label's modification time
    tools: ClassVar[dict[str, Literal["run", "write", "edit", "patch", "ask"]]]  # what each tool does
    tool_fields: ClassVar[tuple[str, str, str, str]]  # the inputs that hold a path, old text, new text and a patch
    side_directories: ClassVar[tuple[str, ...]]
    essential_files: ClassVar[str] = ""  # a pattern for the side files that output must not displace
    owned_condition: ClassVar[str]  # SQL: the session `s` is part of its parent, as a sub-agent's is
    untitled_condition: ClassVar[str]  # SQL: the title of the session `s` is a placeholder

    def __init__(self, env: AgentEnv, store: Path, data_directory: Path) -> None:
        self.env, self.store = env, store
        self.data_directory = data_directory  # contains `side_directories`
        self.connections = Connections(store, self.label, self.newer_table)

    # Listing.

    def build_listed_condition(self, db: Database) -> str:
        """Return an SQL condition that is true if the agent lists the session `s`."""
        return f"not ({self.owned_condition})"

    @abstractmethod
    def build_change_query(self, db: Database) -> str:
        """Return SQL for values that change with in-place updates to rows of the session `s`, without a scan."""

    @abstractmethod
    def get_provenance(self, db: Database, session_id: str, checkout: str) -> dict[str, str]:
        """Return what the store knows of a session's `branch`, `commit` and `forked_from`."""

    # Reading.

    @abstractmethod
    def get_live_ids(self, ids: list[str], revert: Row) -> list[str]:
        """Return those of `ids`, given in stored order, that the session's `revert` leaves in the conversation."""

    @abstractmethod
    def get_abandoned_ids(self, db: Database, session_id: str, ids: list[str], revert: Row) -> Iterable[str]:
        """Return the ids of the messages that the store shows the user to have permanently reverted."""

    def get_removed_part_ids(self, db: Database) -> Collection[str]:
        """Return the ids of the parts that the store shows the agent to have removed."""
        return ()

    def get_log_position(self, db: Database, session_id: str) -> int | None:
        """Return the end position of the agent's change log for the session, or None if it keeps none."""
        return None

    def get_changes_since(self, db: Database, session_id: str, position: int) -> set[str] | None:
        """Return the ids of messages changed or removed since `position`, or None if the log is incomplete."""
        return None

    @abstractmethod
    def strip_local_fields(self, data: Row) -> None:
        """Remove permissions and other local state from a message's JSON, on export and on import."""

    @abstractmethod
    def is_compaction(self, message: Message) -> bool:
        """Return whether the message is one of those that make up a compaction."""

    def awaits_summary(self, message: Message) -> bool:
        """Return whether the message is a compaction that needs a finished assistant message to complete it."""
        return False

    @abstractmethod
    def find_side_files(self, db: Database, session_id: str, part: bytes) -> Iterable[str]:
        """Return the session's own files, relative to `data_directory`, that the JSON `part` refers to."""

    @abstractmethod
    def require_usable(self, db: Database, session_id: str) -> None:
        """Raise AgentsyncError if the session with this id can be neither read nor written here."""

    @abstractmethod
    def parse_output(self, tool: str, output: str, metadata: Row) -> tuple[str, bool]:
        """Return the output of a completed call, and whether it failed."""

    @abstractmethod
    def has_run_since(self, db: Database, session_id: str, timestamp: int) -> bool:
        """Return whether a process that may have the session loaded has been running since `timestamp`."""

    # Writing.

    def require_writable(self, db: Database) -> None:  # noqa: B027
        """Raise AgentsyncError if the agent would not read the rows that an import writes."""

    @abstractmethod
    def is_open(self, db: Database, session_id: str) -> bool:
        """Return whether writing to this stored session would conflict with the agent."""

    @abstractmethod
    def build_location_rows(self, db: Database, place: Place) -> RowsByTable:
        """Return the rows that assign a session to the directory of `place`."""

    @abstractmethod
    def hide_messages(self, order: list[str], hidden: Collection[str], revert: Row) -> tuple[list[str], Row]:
        """Return the stored order and the `revert` under which all of `order` except `hidden` is live."""

    @abstractmethod
    def choose_model(self, db: Database, place: Place, prompt: Row, notes: list[str]) -> RowsByTable:
        """Return the rows that give the session `place.id` a model that works here, if it has none."""

    @abstractmethod
    def get_default_fields(self, place: Place) -> tuple[Row, Row, Row]:
        """Return the default fields of a composed session row, user message and assistant message."""

    def get_import_notes(self) -> list[str]:
        """Return what the user must do before the agent lists a newly imported session."""
        return []

    def get_usage(self, data: Row) -> Row:
        """Return the amounts that the message JSON `data` adds to the session's running totals, by column."""
        return {}
