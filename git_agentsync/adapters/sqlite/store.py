"""List sessions with a change token for each, and validate rows against the database's schema."""

import re
import sqlite3
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from git_agentsync.adapters.sqlite.database import Database, Dialect, Row
from git_agentsync.core.session import LocalSession
from git_agentsync.errors import AgentsyncError
from git_agentsync.util import paths, rawjson

# SQLite lets any column hold any type, and one odd row must not fail the listing.
_DIRECTORY_SQL = "ifnull(cast(directory as text), '')"

_TIME_COLUMNS = {"time_created", "time_updated"}
# Nothing can be read or written without these, so --schema-force does not waive them.
_REQUIRED_COLUMNS = {
    "session": {"id", "project_id", "parent_id", "directory", "title", "revert", *_TIME_COLUMNS},
    "message": {"id", "session_id", "data", *_TIME_COLUMNS},
    "part": {"id", "session_id", "message_id", "data", *_TIME_COLUMNS},
    "todo": {"session_id", "position", "content", "status", "priority", *_TIME_COLUMNS},
}


class Member(NamedTuple):
    """A row of the session table: a listed session, or one of its sub-agents at any depth.

    Its `repr` is part of stored change tokens, so the names of the class and its fields must not change.
    """

    id: str
    last_part: int  # a rowid
    change_token: str


def list_directories(dialect: Dialect, db: Database) -> list[tuple[str, str]]:
    """Return each directory that has listed sessions, with their ids as a JSON array."""
    columns = f"{_DIRECTORY_SQL}, json_group_array(cast(id as text))"
    query = f"select {columns} from session s where {dialect.build_listed_condition(db)} group by 1"
    return db.execute(query).fetchall() if db.get_columns("session") else []


def list_unsupported(dialect: Dialect, db: Database, session_id: str | None = None) -> dict[str, LocalSession]:
    """Return the unreadable sessions in `dialect.newer_table` by id: all, or the one with `session_id`."""
    if not db.get_columns(dialect.newer_table):
        return {}
    columns = f"cast(id as text), {_DIRECTORY_SQL}, ifnull(cast(title as text), ''), cast(time_updated as integer)"
    query = f"select {columns} from {dialect.newer_table} s where not ({dialect.owned_condition})"
    rows = db.execute(query) if session_id is None else db.execute(f"{query} and id = ?", [session_id])
    return {
        row_id: LocalSession(
            row_id, str(paths.parse_path(directory)), _extract_title([title]) or row_id, updated or 0, 0, "unsupported"
        )
        for row_id, directory, title, updated in rows
    }


def is_listed(dialect: Dialect, db: Database, session_id: str) -> bool:
    query = f"select 1 from session s where id = ? and {dialect.build_listed_condition(db)}"
    return bool(db.get_columns("session") and db.query_value(query, session_id))


def describe_session(dialect: Dialect, db: Database, session_id: str, checkout: str = "") -> LocalSession:
    """Describe a stored session from its readable rows. Reading the session reports errors in the others."""
    archived = "time_archived" if "time_archived" in db.get_columns("session") else "null"
    times = "cast(time_created as integer), cast(time_updated as integer)"
    columns = f"{_DIRECTORY_SQL}, cast(title as text), {dialect.untitled_condition}, {times}, {archived}"
    row = db.execute(f"select {columns} from session s where id = ?", [session_id]).fetchone()
    directory, title, untitled, created, updated, archived_time = row or ("", "", True, 0, 0, None)
    title = _extract_title([title or ""])
    session = LocalSession(
        session_id, str(paths.parse_path(directory)), title or session_id, updated or 0, 0, "unreadable"
    )
    session.archived, session.created = bool(archived_time), created or 0
    with suppress(sqlite3.DatabaseError):
        if untitled or not title:
            session.title = _extract_title(_read_prompts(dialect, db, session_id)) or session.title
        members = list_members(dialect, db, session_id)
        session.size = sum(_measure_size(dialect, db, member) for member in members)
        session.change_token = compute_change_token(members)
        session = replace(session, **dialect.get_provenance(db, session_id, checkout or directory))
    return session


def list_members(dialect: Dialect, db: Database, session_id: str) -> list[Member]:
    """Return the session, listed or not, followed by the sessions that it owns, each after its parent."""
    last_part = "(select max(rowid) from part where session_id = s.id)"
    rows = db.execute(
        f"""
        with recursive family(id) as (
            select ? union
            select s.id from family join session s on s.parent_id = family.id where {dialect.owned_condition}
        )
        select s.id, {last_part}, s.directory, s.title, s.time_updated, s.revert,
            {dialect.build_listed_condition(db)},
            (select time_updated from part where rowid = {last_part}),
            (select count(*) from message where session_id = s.id),
            (select total(time_updated) from todo where session_id = s.id),
            {dialect.build_change_query(db)}
        from family cross join session s using (id)
        """,
        [session_id],
    )
    return [Member(row[0], row[1] or 0, compute_change_token(row)) for row in rows]


def compute_change_token(values: object) -> str:
    """Return a checksum of a row or of a list of members. A cryptographic hash would load OpenSSL on every push."""
    data = ascii(values).encode()
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def _extract_title(texts: Iterable[str]) -> str:
    """Return the start of the first text that has anything besides the tagged preambles of IDEs and commands."""
    word_lists = (re.sub(r"(?s)\A(\s*<(\w+[-_][\w-]+)>.*?(</\2>|\Z))+", "", text).split() for text in texts)
    return rawjson.replace_surrogates(" ".join(next(filter(None, word_lists), []))[:200])


def _read_prompts(dialect: Dialect, db: Database, session_id: str) -> Iterator[str]:
    """Yield the user's text in the first 20 messages."""
    query = f"select id, cast(data as blob) from message where session_id = ? order by {dialect.message_order} limit 20"
    parts = f"select cast(data as blob) from part where message_id = ? order by {dialect.part_order}"
    for message_id, data in db.execute(query, [session_id]).fetchall():
        message = rawjson.parse_object(data or b"") or {}
        if message.get("role") == "user" and not message.get("synthetic"):
            for part in (
                rawjson.parse_object(part_data or b"") or {} for part_data in db.query_column(parts, message_id)
            ):
                if part.get("type") == "text" and not (part.get("synthetic") or part.get("ignored")):
                    yield rawjson.as_str(part.get("text"))


def _measure_size(dialect: Dialect, db: Database, member: Member) -> int:
    """Return the size of a session's parts. Each part is measured only once, because the size is only displayed."""
    sizes = dialect.env.cache.setdefault("sizes", {})
    last_rowid, size = sizes.get(member.id, (0, 0))
    if last_rowid != member.last_part:
        if last_rowid > member.last_part:
            last_rowid = size = 0
        query = "select total(length(cast(data as blob))) from part where session_id = ? and rowid > ?"
        size += int(db.query_value(query, member.id, last_rowid))
        sizes[member.id] = [member.last_part, size]
    return int(size)


class SchemaValidator:
    """Accepts rows from another schema version only if no value is lost and no required column is missing."""

    def __init__(self, dialect: Dialect, db: Database, force: bool = False) -> None:
        dialect.require_writable(db)
        self._dialect, self._db, self._force = dialect, db, force
        self._local_migration = db.get_migration(dialect.migration_table)
        self._source_migration = 0
        self._adaptations: dict[tuple[str, ...], tuple[list[str], Row]] = {}
        self.forced_warnings: dict[str, None] = {}
        for table, names in _REQUIRED_COLUMNS.items():
            required = names | {dialect.position} if table == "message" else names
            if missing := required - db.get_columns(table).keys():
                raise AgentsyncError(
                    f"{dialect.label}'s database (migration {self._local_migration}) "
                    f"has no {_format_columns(table, missing)}",
                    f"nothing was changed; upgrade {dialect.label} and git-agentsync",
                )

    def check(self) -> str:
        for table, names in _REQUIRED_COLUMNS.items():
            synced_columns = self._dialect.session_columns if table == "session" else ()
            self.adapt_row(table, self._db.filter_columns(table, dict.fromkeys([*names, *synced_columns])))
        return f"database at migration {self._local_migration}"

    def check_source_migration(self, source: int) -> None:
        """Check `source`, the migration at which the following rows were read."""
        self._source_migration = source or self._source_migration
        if (
            source not in (0, self._local_migration)
            and min(source, self._local_migration) < self._dialect.oldest_schema
        ):
            self._reject(f"what rows hold changed up to migration {self._dialect.oldest_schema}")

    def adapt_row(self, table: str, row: Row) -> Row:
        """Return `row` as it will be inserted, with only the columns of `table`."""
        shape = (table, *row)
        if shape not in self._adaptations:
            columns = self._db.get_columns(table)
            unknown = [name for name in row if name not in columns]
            defaults = {
                name: "" if "text" in column.type else 0
                for name, column in columns.items()
                if column.required and name not in row
            }
            if unknown:
                self._reject(f"there is no place here for {_format_columns(table, unknown)}")
            if defaults:
                self._reject(f"there is no value for {_format_columns(table, defaults)}")
            self._adaptations[shape] = unknown, defaults
        unknown, defaults = self._adaptations[shape]
        return self._db.filter_columns(table, row) | defaults if unknown or defaults else row

    def _reject(self, reason: str) -> None:
        label = self._dialect.label
        source = f", and the session comes from migration {self._source_migration}" if self._source_migration else ""
        cause = f"{label}'s database is at migration {self._local_migration}{source}: {reason}"
        if not self._force:
            raise AgentsyncError(
                cause,
                f"nothing was changed; upgrade {label} and git-agentsync on both machines, or pass --schema-force",
            )
        self.forced_warnings[f"imported although {cause}"] = None


def _format_columns(table: str, columns: Collection[str]) -> str:
    return ", ".join(ascii(f"{table}.{name}")[1:-1] for name in sorted(columns))
