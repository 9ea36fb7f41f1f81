"""Caches that notice any damage, and then start again empty. Each is versioned by its schema, not by the release."""

import sqlite3
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from git_agentsync.errors import Deferred
from git_agentsync.util import fs


class Cache:
    """A SQLite database. Open it only under the clone's lock.

    A file beside it records the schema, and the database's size and times after the last commit. A mismatch means that
    a run was killed or something else wrote to the file, and costs far less to find than reading every page would.
    """

    def __init__(self, path: Path | None, schema: str) -> None:
        """With no path, the database is a temporary one."""
        self._path, self._schema, self._is_sound = path, schema, True
        is_new = not (path and path.is_file() and fs.read_file(path.with_suffix(".check")) == self._signature(path))
        if path and is_new:
            fs.create_file(path).close()
        self._db = sqlite3.connect(path or "")
        self.query("PRAGMA journal_mode = MEMORY")
        self.query("PRAGMA secure_delete = ON")
        if is_new:
            self._db.executescript(f"BEGIN; CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT); {schema}")
            self.commit()

    def query(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        try:
            return self._db.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            self._is_sound = False
            raise Deferred(f"the cache {self._path} is damaged", "the next run builds it again") from None

    def get(self, name: str) -> str | None:
        return next((value for (value,) in self.query("SELECT value FROM meta WHERE name = ?", [name])), None)

    def set(self, name: str, value: str | None) -> None:
        if self.get(name) != value:
            self.query("REPLACE INTO meta VALUES (?, ?)", [name, value])

    def commit(self) -> None:
        if self._db.in_transaction:
            self._db.commit()
            if self._path:
                fs.write_file(self._path.with_suffix(".check"), self._signature(self._path))

    def close(self) -> None:
        self._db.close()
        if self._path and not self._is_sound:
            self._path.with_suffix(".check").unlink(missing_ok=True)

    def _signature(self, path: Path) -> bytes:
        status, version = path.stat(), zlib.crc32(self._schema.encode())
        return b"%d %d %d %d" % (version, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class JsonCache:
    """A JSON object in a file, behind a checksum that also covers its schema's version."""

    def __init__(self, path: Path, version: int) -> None:
        self._path, self._version = path, version
        checksum, _, self._saved = fs.read_file(path).partition(b"\n")
        if checksum != self._checksum(self._saved):
            self._saved = b"{}"
        self.value = msgspec.json.decode(self._saved, type=dict[str, Any])

    def save(self) -> None:
        if (data := msgspec.json.encode(self.value)) != self._saved:
            fs.write_file(self._path, b"%s\n%s" % (self._checksum(data), data))
            self._saved = data

    def _checksum(self, data: bytes) -> bytes:
        return b"%d %d" % (self._version, zlib.crc32(data))
