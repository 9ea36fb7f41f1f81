"""Stage, apply and undo a batch of row changes.

The journal of a batch is a small database with the rows that it adds and the values that it overwrites.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from git_agentsync.adapters.common import transaction
from git_agentsync.adapters.common.folders import sqlite_uri
from git_agentsync.adapters.sqlite.database import Database, Row, quote_identifier
from git_agentsync.adapters.sqlite.store import Member, SchemaValidator, compute_change_token
from git_agentsync.errors import AgentsyncError
from git_agentsync.util import fs

# Actions are applied in this order. `ensure` adds a row that other sessions may come to share, and is not undone.
ACTIONS = ("ensure", "delete", "put", "update")
_PARENTS_FIRST = ("session", "message")
_MAX_PENDING_BYTES = 1 << 20  # bytes of JSON

_JOURNAL_FILE = "rows.sqlite"
# Changes to these columns must not be lost. The agents update the others merely by opening a session.
_WATCHED_COLUMNS = {"session": ("title", "time_archived"), "part": ("time_updated",), "todo": ("content", "status")}


class Step(NamedTuple):
    action: str
    table: str
    columns: tuple[str, ...]
    keys: tuple[str, ...]

    @property
    def column_list(self) -> str:
        return ", ".join(map(quote_identifier, self.columns))

    @property
    def key_list(self) -> str:
        return ", ".join(map(quote_identifier, self.keys))

    @property
    def target(self) -> str:
        return f"main.{quote_identifier(self.table)}"

    def build_key_filter(self, source: str) -> str:
        return f"({self.key_list}) in (select {self.key_list} from {source})"

    def build_update(self, source: str) -> str:
        changed = ", ".join(quote_identifier(name) for name in self.columns if name not in self.keys)
        join_condition = " and ".join(
            f"source.{quote_identifier(name)} = {quote_identifier(self.table)}.{quote_identifier(name)}"
            for name in self.keys
        )
        values = f"select {changed} from {source} source where {join_condition}"
        return f"update {self.target} set ({changed}) = ({values}) where {self.build_key_filter(source)}"


class Batch:
    """Stages row changes without the write lock, and then applies them with one statement for each shape of row.

    The rows are staged in temporary tables, which SQLite moves to an unlinked file when they outgrow memory.
    """

    def __init__(self, db: Database, validator: SchemaValidator) -> None:
        self._db, self._validator = db, validator
        self._staged: dict[Step, str] = {}
        # For each shape, the statement that stages its rows, and the rows that are still buffered.
        self._pending: dict[tuple[str, ...], tuple[str, list[tuple[object, ...]]]] = {}
        self._pending_size = 0

    def ensure(self, table: str, row: Row) -> None:
        self._add_row("ensure", table, self._validator.adapt_row(table, row))

    def put(self, table: str, row: Row) -> None:
        """Insert the row, or set these columns of it. Replacing it would delete its children."""
        # A shape that is already staged has been validated, and the validator would not change this row.
        if pending := self._pending.get(("put", table, *row)):
            self._buffer_row(pending[1], row)
        else:
            self._add_row("put", table, self._validator.adapt_row(table, row))

    def update(self, table: str, row: Row) -> None:
        self._add_row("update", table, row)

    def delete(self, table: str, key: Row) -> None:
        self._add_row("delete", table, key)

    def flush(self) -> None:
        """Insert the buffered rows into the temporary tables. A value that SQLite cannot store fails only here."""
        for insert, rows in self._pending.values():
            if rows:
                self._db.executemany(insert, rows)
                rows.clear()
        self._pending_size = 0

    def unstage(self, table: str, column: str, value: str) -> None:
        """Discard the staged changes to the rows of `table` whose `column` equals `value`."""
        self.flush()
        for step, source in self._staged.items():
            if step.table == table and column in step.columns:
                if column not in step.keys:  # created on demand, because most imports unstage nothing
                    name = source.removeprefix("temp.")
                    self._db.execute(
                        f"create index if not exists {source}_{column} on {name} ({quote_identifier(column)})"
                    )
                self._db.execute(f"delete from {source} where {quote_identifier(column)} = ?", [value])

    def get_data(self, table: str, row_id: str) -> bytes:
        """Return the JSON that the row will have once the batch is applied."""
        self.flush()
        sources = [source for step, source in self._staged.items() if (step.action, step.table) == ("put", table)]
        queries = (f"select cast(data as blob) from {source} where id = ?" for source in (*sources, f"main.{table}"))
        return next(filter(None, (self._db.query_value(query, row_id) for query in queries)), b"")

    def list_steps(self) -> list[tuple[Step, str]]:
        """Return each step that has rows, with its temporary table, in the order that foreign keys require."""
        self.flush()

        def get_sort_key(item: tuple[Step, str]) -> tuple[int, int]:
            action, table = item[0].action, item[0].table
            depth = _PARENTS_FIRST.index(table) if table in _PARENTS_FIRST else len(_PARENTS_FIRST)
            return ACTIONS.index(action), -depth if action == "delete" else depth

        return sorted(
            (item for item in self._staged.items() if self._db.query_value(f"select 1 from {item[1]}")),
            key=get_sort_key,
        )

    def apply(self) -> None:
        for step, source in self.list_steps():
            if step.action == "delete":
                self._db.execute(f"delete from {step.target} where {step.build_key_filter(source)}")
            elif step.action == "update":
                self._db.execute(step.build_update(source))
            else:
                self._upsert(step, source)

    def _upsert(self, step: Step, source: str) -> None:
        conflict_action = "nothing"
        if step.action == "put":
            conflict_action = "update set " + ", ".join(
                f"{name} = excluded.{name}" for name in map(quote_identifier, step.columns)
            )
            if "session_id" in step.columns:
                conflict_action += " where session_id = excluded.session_id"
        written = self._db.execute(
            f"insert into {step.target} ({step.column_list}) select {step.column_list} from {source} where true "
            f"on conflict ({step.key_list}) do {conflict_action}"
        )
        if step.action == "put" and written.rowcount != self._db.query_value(f"select count(*) from {source}"):
            raise build_id_conflict_error(step.table)

    def _add_row(self, action: str, table: str, row: Row) -> None:
        shape = (action, table, *row)
        if (pending := self._pending.get(shape)) is None:
            keys = tuple(name for name, column in self._db.get_columns(table).items() if column.key)
            step, name = Step(action, table, tuple(row), keys), f"staged_{len(self._staged)}"
            self._db.execute(f"create temp table {name} ({step.column_list}, primary key ({step.key_list}))")
            self._staged[step] = f"temp.{name}"
            pending = self._pending[shape] = (
                f"insert or replace into temp.{name} values ({_format_placeholders(row)})",
                [],
            )
        self._buffer_row(pending[1], row)

    def _buffer_row(self, rows: list[tuple[object, ...]], row: Row) -> None:
        rows.append(tuple(row.values()))
        self._pending_size += len(row.get("data", ""))
        if self._pending_size > _MAX_PENDING_BYTES:
            self.flush()


def build_id_conflict_error(table: str) -> AgentsyncError:
    return AgentsyncError(
        f"the id of one of its {table} rows belongs to another session here",
        "nothing was changed; delete that other session, or ignore this one",
    )


def _format_placeholders(columns: Iterable[str]) -> str:
    """Return SQL placeholders. JSON arrives as bytes, and the agents expect text."""
    return ", ".join("cast(? as text)" if name == "data" else "?" for name in columns)


def write_journal(db: Database, steps: list[tuple[Step, str]], members: list[Member], journal: Path) -> None:
    """Write the journal. Call this outside a transaction, before `steps` are applied.

    The journal of a new session is not synced to disk, as with new files: it holds no value that could be lost.
    """
    temporary_path = fs.get_temporary_path(journal / _JOURNAL_FILE)
    fs.create_file(temporary_path).close()
    with _attach_journal(db, temporary_path):
        db.executescript("pragma undo.journal_mode = memory; pragma undo.synchronous = off; begin")
        db.execute("create table undo.step (number integer primary key, description)")
        db.execute("create table undo.known_message (id)")
        query = "insert into undo.known_message select id from main.message where session_id = ?"
        db.executemany(query, [[member.id] for member in members])
        for number, (step, source) in enumerate(steps):
            if step.action == "ensure":
                continue
            db.execute("insert into undo.step values (?, ?)", [number, json.dumps(step)])
            saved = "*" if step.action == "delete" else step.column_list
            before = f"select {saved} from {step.target} where {step.build_key_filter(source)}"
            db.execute(f"create table undo.old_{number} as {before}")
            db.execute(f"create index undo.key_{number} on old_{number} ({step.key_list})")
            if step.action == "put":
                added = f"select {step.key_list} from {source} except select {step.key_list} from undo.old_{number}"
                db.execute(f"create table undo.new_{number} as {added}")
            if step.action != "delete" and (watched := _format_watched_columns(step)):
                db.execute(f"create table undo.set_{number} as select {watched} from {source}")
        db.execute("commit")
    transaction.sync([temporary_path] if members else [])
    temporary_path.replace(journal / _JOURNAL_FILE)
    transaction.sync([journal, journal.parent] if members else [])


def preview_write(journal: Path) -> list[str]:
    """Count the rows that a write added, changed and removed in each table, and list its files."""
    if not (journal / _JOURNAL_FILE).exists():
        return transaction.preview(journal)
    rows: dict[str, dict[str, set[object]]] = defaultdict(lambda: {"added": set(), "changed": set(), "removed": set()})
    with closing(sqlite3.connect(sqlite_uri(journal / _JOURNAL_FILE, "ro"), uri=True)) as db:
        for number, step in _read_steps(db, "main"):
            kind = "removed" if step.action == "delete" else "changed"
            rows[step.table][kind].update(db.execute(f"select {step.key_list} from old_{number}"))
            if step.action == "put":
                rows[step.table]["added"].update(db.execute(f"select {step.key_list} from new_{number}"))
    lines = []
    for table, kinds in rows.items():
        counts = (f"{len(ids):,} {'row' if len(ids) == 1 else 'rows'} {kind}" for kind, ids in kinds.items() if ids)
        lines.append(f"{table}: {', '.join(counts)}")
    return lines + transaction.preview(journal)


def undo_write(db: Database, journal: Path, token: str, require_members: Callable[[], list[Member]]) -> None:
    """Restore rows and files, unless that would lose later work. Call `require_members` under the write lock."""
    if not (journal / _JOURNAL_FILE).exists():
        require_members()
        transaction.rollback(journal)
        return
    with _attach_journal(db, journal / _JOURNAL_FILE):
        db.execute("begin immediate")
        steps = _read_steps(db, "undo")
        if _has_later_changes(db, steps, require_members(), token):
            raise AgentsyncError(
                "the session has been continued or changed here since that import",
                "nothing was changed, as that would be lost too; use the agent's own rewind instead",
            )
        for number, step in reversed(steps):
            old = f"undo.old_{number}"
            if step.action == "delete":
                names = ", ".join(
                    map(quote_identifier, db.query_column("select name from pragma_table_info(?, 'undo')", old[5:]))
                )
                db.execute(f"insert or ignore into {step.target} ({names}) select {names} from {old}")
                continue
            db.execute(step.build_update(old))
            if step.action == "put":
                db.execute(f"delete from {step.target} where {step.build_key_filter(f'undo.new_{number}')}")
        transaction.rollback(journal)  # before the commit, because it too may refuse
        db.execute("commit")


def _has_later_changes(db: Database, steps: list[tuple[int, Step]], members: list[Member], token: str) -> bool:
    """Return whether the session has a message, or a watched value, that is from neither the import nor before it."""
    tables = db.query_column("select name from undo.sqlite_master")
    for number, step in steps:
        watched = _format_watched_columns(step)
        current = f"select {watched} from {step.target} where {step.build_key_filter(f'undo.set_{number}')}"
        before = f"select {watched} from old_{number}"
        if f"set_{number}" in tables and db.query_value(
            f"{current} except select * from undo.set_{number} except {before}"
        ):
            return True
    if "known_message" not in tables:  # Release 1.0 wrote no such table, so compare the caller's change token.
        return bool(members) and compute_change_token(members) != token
    known = ["known_message", *(f"new_{n}" for n, step in steps if (step.action, step.table) == ("put", "message"))]
    later = "".join(f" except select id from undo.{table}" for table in known)
    ids = json.dumps([member.id for member in members])
    return bool(
        db.query_value(f"select id from main.message where session_id in (select value from json_each(?)){later}", ids)
    )


def _format_watched_columns(step: Step) -> str:
    """Return the step's primary key and watched columns as SQL, or "" if it sets no watched column."""
    names = [name for name in _WATCHED_COLUMNS.get(step.table, ()) if name in step.columns]
    return ", ".join([step.key_list, *names]) if names else ""


@contextmanager
def _attach_journal(db: Database, path: Path) -> Iterator[None]:
    db.execute("attach ? as undo", [sqlite_uri(path, "rw")])
    try:
        yield
    finally:
        db.rollback()
        db.execute("detach undo")


def _read_steps(db: sqlite3.Connection, schema: str) -> list[tuple[int, Step]]:
    rows = db.execute(f"select number, description from {schema}.step order by number")
    return [(number, Step(*json.loads(description))) for number, description in rows]
