"""A clone's job table: the steps that were requested and have not finished.

It is a database of its own, so that a hook can add a job while another run holds the clone's lock and `state.db`.
"""

import os
import sqlite3
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from git_agentsync.util import fs
from git_agentsync.util.rawjson import replace_surrogates

FILE_NAME = "jobs.db"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS job (
    kind TEXT, checkout BLOB, is_automatic INTEGER, revision INTEGER, attempts INTEGER DEFAULT 0,
    last_error TEXT DEFAULT '', PRIMARY KEY (kind, checkout)
)
"""


class JobKind(StrEnum):
    FETCH = "fetch"
    EXPORT = "export"
    IMPORT = "import"
    PUSH = "push"
    WORK = "work"  # autosync sends the checkout's uncommitted work


class Job(NamedTuple):
    kind: JobKind
    checkout: str
    is_automatic: bool  # only autosync has requested it
    revision: int  # changes with each request, so that a run does not complete one that came after its start
    attempts: int
    last_error: str


class JobQueue:
    """Each method is one transaction."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / FILE_NAME
        try:
            self._connect()
        except sqlite3.DatabaseError as error:
            self._db.close()
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            self._path.unlink()  # no turn is lost: what is unsent or unimported is derived from git and `state.db`
            self._connect()

    def enqueue(self, kinds: Iterable[JobKind], checkout: str, is_automatic: bool = False) -> None:
        statement = """
            INSERT INTO job (kind, checkout, is_automatic, revision) VALUES (?, ?, ?, random())
            ON CONFLICT DO UPDATE SET is_automatic = is_automatic AND excluded.is_automatic, revision = random()
        """
        with self._db:
            self._db.executemany(statement, [(str(kind), os.fsencode(checkout), is_automatic) for kind in kinds])

    def list_jobs(self) -> list[Job]:
        rows = self._db.execute("SELECT * FROM job ORDER BY rowid")
        return [Job(JobKind(kind), os.fsdecode(path), bool(flag), *rest) for kind, path, flag, *rest in rows]

    def record_attempt(self, jobs: Iterable[Job]) -> None:
        self._update("UPDATE job SET attempts = attempts + 1 WHERE", jobs)

    def record_error(self, jobs: Iterable[Job], cause: str) -> None:
        self._update("UPDATE job SET last_error = :cause WHERE", jobs, replace_surrogates(cause))

    def remove(self, jobs: Iterable[Job]) -> None:
        """Remove each of `jobs` that was not requested again since it was listed."""
        self._update("DELETE FROM job WHERE revision = :revision AND", jobs)

    def close(self) -> None:
        self._db.close()

    def _connect(self) -> None:
        if not self._path.exists():
            fs.make_directory(self._path.parent)
            self._path.touch(0o600)
        self._db = sqlite3.connect(self._path, timeout=30)
        self._db.execute("PRAGMA synchronous = OFF")  # a killed process still loses nothing
        self._db.execute(_SCHEMA)
        self.list_jobs()  # raises if the table is damaged

    def _update(self, statement: str, jobs: Iterable[Job], cause: str = "") -> None:
        rows = [
            {"kind": str(job.kind), "checkout": os.fsencode(job.checkout), "revision": job.revision, "cause": cause}
            for job in jobs
        ]
        with self._db:
            self._db.executemany(f"{statement} kind = :kind AND checkout = :checkout", rows)
