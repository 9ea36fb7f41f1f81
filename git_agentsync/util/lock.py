"""A lock between processes, which the system releases when its holder dies."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from git_agentsync.errors import Deferred
from git_agentsync.util import fs

TIMEOUT = 120  # seconds


class LockTimeout(Deferred):
    def __init__(self) -> None:
        super().__init__("another git agentsync is still at work", "try again when it has finished")


@contextmanager
def hold_lock(path: Path, timeout: float = TIMEOUT) -> Iterator[None]:
    """Hold the lock on a file. It is SQLite's, which works on every system and is loaded anyway."""
    fs.make_directory(path.parent)
    if not path.exists():  # on POSIX, closing any descriptor of a file drops this process's lock on it
        path.touch(0o600)
    with closing(sqlite3.connect(path, timeout=min(timeout, TIMEOUT), isolation_level=None)) as connection:
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise LockTimeout from None
        yield
