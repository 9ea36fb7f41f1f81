"""A clone's pending work: each session's sync state, what is still to be imported or pushed, and standing problems.

Losing it would bring back sessions that the user deleted here, so it is no cache. Git is always written first: this
must never know of a segment that git lacks.
"""

import sqlite3
from collections.abc import Container, Iterable, Mapping
from enum import StrEnum
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from git_agentsync.core.model import SessionId
from git_agentsync.core.session import SyncState
from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.state.report import Problem, Report, Subject, Topic
from git_agentsync.util import fs
from git_agentsync.util.rawjson import replace_surrogates

_SCHEMA = """
BEGIN;
CREATE TABLE session (
    agent TEXT, id TEXT, change_token TEXT DEFAULT '', incoming INTEGER DEFAULT 0, unindexed INTEGER DEFAULT 0,
    state BLOB DEFAULT x'7b7d', PRIMARY KEY (agent, id)
);
CREATE TABLE owner (agent TEXT, id TEXT, verdict TEXT, PRIMARY KEY (agent, id));
CREATE TABLE destination (name TEXT PRIMARY KEY, state BLOB);
CREATE TABLE problem (
    topic TEXT, agent TEXT, name TEXT, cause TEXT, hint TEXT, awaits TEXT, PRIMARY KEY (topic, agent, name)
);
PRAGMA user_version = 1;
COMMIT;
"""
_HAS_STATE = "state != x'7b7d'"
_ONLY_UNINDEXED = f"unindexed AND NOT incoming AND NOT {_HAS_STATE}"  # a conversion or copy, which has no segments
UNLISTED = "unlisted"  # as a change token: the session was looked for in the stores, and is not this clone's to send


class Owner(StrEnum):
    """A verdict on whose project a session is, where its folder alone does not tell."""

    THIS = "this"
    OTHER = "other"
    NESTED = "nested"  # it was seen in a repository inside this one
    UNSURE = "unsure"


class PushState(Struct, omit_defaults=True):
    """What pushing to one destination has shown."""

    target: str = ""  # the URL and ref that the rest is about
    checked: int = 0  # when the tracking refs were last known to be right
    outdated_tip: str = ""  # a tip that the remote's ref is known to have left
    uses_branch: bool = False
    refuses_all: bool = False
    keeps_leftover: bool = False  # it refuses a rewrite of the ref or branch that this clone does not push to
    part_size: int = 0  # in bytes, if a larger push was refused
    refused: dict[str, int] = field(default_factory=dict)  # when each of these blobs was refused, by path


class Pending:
    """Open it only under the clone's lock. With no path it lives in memory, and if `read_only` nothing is committed."""

    def __init__(self, path: Path | None, report: Report, read_only: bool = False) -> None:
        self._report, self._read_only = report, read_only
        if path and not path.exists():
            fs.create_file(path).close()
        self._db = sqlite3.connect(path or ":memory:")
        try:
            # A write-ahead log survives a power cut without a sync for each commit.
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            if not self._db.execute("PRAGMA user_version").fetchone()[0]:
                self._db.executescript(_SCHEMA)
            rows = self._db.execute("SELECT topic, agent, name, cause, hint FROM problem").fetchall()
        except sqlite3.DatabaseError as error:
            self._db.close()
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            raise Damaged(f"{path} is damaged", "delete it; sessions that you deleted here then come back") from None
        self.problems: dict[Subject, AgentsyncError] = {
            (Topic(topic), agent, name): AgentsyncError(cause, hint) for topic, agent, name, cause, hint in rows
        }

    def commit(self) -> None:
        if not self._read_only:
            self._db.commit()

    def settle(self) -> None:
        """End the transaction, so that other runs can write."""
        self.commit()
        self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def start_again(self) -> None:
        """Drop all that was about one vault, for a clone that takes another."""
        for table in ("session", "destination", "problem"):
            self._db.execute(f"DELETE FROM {table}")

    # Sessions

    def change_tokens(self) -> dict[SessionId, str]:
        """Return every session that has segments, with its change token when it was last read or written."""
        rows = self._db.execute(f"SELECT agent, id, change_token FROM session WHERE NOT ({_ONLY_UNINDEXED})")
        return {(agent, id): token for agent, id, token in rows}

    def list_local_copies(self, agent: str) -> dict[str, str]:
        """Return the change token, by id, of each session of `agent` that was exported from or imported to a store."""
        query = f"SELECT id, change_token FROM session WHERE agent = ? AND change_token != ? AND {_HAS_STATE}"
        return dict(self._db.execute(query, (agent, UNLISTED)))

    def mark_unlisted(self, session: SessionId) -> None:
        self._set("change_token", [session], UNLISTED)

    def state(self, session: SessionId) -> SyncState:
        row = self._db.execute("SELECT change_token, state FROM session WHERE agent = ? AND id = ?", session).fetchone()
        state = msgspec.json.decode(row[1], type=SyncState) if row else SyncState()
        state.change_token = row[0] if row else ""
        return state

    def set_state(self, session: SessionId, state: SyncState) -> None:
        self._set("change_token", [session], state.change_token)
        self._set("state", [session], msgspec.json.encode(state))

    def read_all_again(self) -> None:
        self._db.execute("UPDATE session SET change_token = ''")

    def incoming(self) -> list[SessionId]:
        """Return the sessions that may have something to import."""
        return self._db.execute("SELECT agent, id FROM session WHERE incoming ORDER BY agent").fetchall()

    def set_incoming(self, sessions: Iterable[SessionId], value: bool) -> None:
        self._set("incoming", sessions, value)

    def unindexed(self) -> list[SessionId]:
        """Return the sessions that were written, and that their agent's own list may not show yet."""
        return self._db.execute("SELECT agent, id FROM session WHERE unindexed").fetchall()

    def set_unindexed(self, sessions: Iterable[SessionId], value: bool) -> None:
        for session in sessions:
            deletion = f"DELETE FROM session WHERE agent = ? AND id = ? AND {_ONLY_UNINDEXED}"
            if value or not self._db.execute(deletion, session).rowcount:
                self._set("unindexed", [session], value)

    def owners(self) -> dict[SessionId, Owner]:
        return {(agent, id): Owner(verdict) for agent, id, verdict in self._db.execute("SELECT * FROM owner")}

    def set_owner(self, session: SessionId, verdict: Owner) -> None:
        self._db.execute("REPLACE INTO owner VALUES (?, ?, ?)", (*session, verdict))

    def _set(self, column: str, sessions: Iterable[SessionId], value: object) -> None:
        statement = f"INSERT INTO session (agent, id, {column}) VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET {column} = ?"
        for session in sessions:
            self._db.execute(statement, (*session, value, value))

    # Destinations

    def push_state(self, destination: str) -> PushState:
        row = self._db.execute("SELECT state FROM destination WHERE name = ?", [destination]).fetchone()
        return msgspec.json.decode(row[0], type=PushState) if row else PushState()

    def set_push_state(self, destination: str, state: PushState) -> None:
        if state != self.push_state(destination):
            self._db.execute("REPLACE INTO destination VALUES (?, ?)", (destination, msgspec.json.encode(state)))

    def clear_rejections(self) -> None:
        """Let the next push send the segments that a destination refused."""
        for (destination,) in self._db.execute("SELECT name FROM destination").fetchall():
            self.set_push_state(destination, replace(self.push_state(destination), refused={}))

    # Problems. Each is said once, and stays in `status` until it is cleared.

    def post(self, subject: Subject, error: AgentsyncError, awaits: str = "", say_again: bool = False) -> None:
        """Record a problem. `awaits` is a path whose existence makes another import worth trying."""
        cause, hint = replace_surrogates(error.cause), replace_surrogates(error.hint)
        repeated = not say_again and subject in self.problems and self.problems[subject].cause == cause
        earlier = self._report.problems.get(subject)
        self._report.problems[subject] = Problem(error, repeated and (earlier is None or earlier.repeated))
        self.problems[subject] = AgentsyncError(cause, hint)
        self._db.execute(
            "REPLACE INTO problem VALUES (?, ?, ?, ?, ?, ?)", (*subject, cause, hint, replace_surrogates(awaits))
        )

    def clear(self, subject: Subject) -> None:
        self._report.problems.pop(subject, None)
        if self.problems.pop(subject, None):
            self._db.execute("DELETE FROM problem WHERE topic = ? AND agent = ? AND name = ?", subject)

    def keep_only(self, topic: Topic, agent: str, names: Container[str]) -> None:
        """Clear the problems of this topic and agent, but for those with one of these names."""
        for subject in list(self.problems):
            if subject[:2] == (topic, agent) and subject[2] not in names:
                self.clear(subject)

    def replace(self, topic: Topic, agent: str, errors: Mapping[str, AgentsyncError]) -> None:
        """Make these the only problems of this topic and agent."""
        self.keep_only(topic, agent, errors)
        for name, error in errors.items():
            self.post((topic, agent, name), error)

    def awaited(self) -> list[str]:
        return [path for (path,) in self._db.execute("SELECT DISTINCT awaits FROM problem WHERE awaits != ''")]
