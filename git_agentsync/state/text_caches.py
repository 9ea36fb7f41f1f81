"""The caches that quote sessions: the last prompts and the search indexes. No entry outlives its session."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

from git_agentsync.core.model import SessionId
from git_agentsync.errors import Deferred
from git_agentsync.state.cache import Cache
from git_agentsync.util import fs, rawjson

SEARCH_INDEX = "cache/search.db"  # in a clone's state directory, or in the user's for sessions of no clone
SEARCH_SCHEMA = """
CREATE TABLE session (name TEXT PRIMARY KEY, version TEXT, directory BLOB);
CREATE TABLE folded (id INTEGER PRIMARY KEY, session TEXT, text BLOB);
CREATE INDEX folded_by_session ON folded (session);
CREATE TABLE original (id INTEGER PRIMARY KEY, text TEXT);
"""

type IsDeleted = Callable[[SessionId, str], bool]  # given a session and its directory, or "" if it had no local copy


class PromptCache:
    """Maps `AGENT/ID` to a local session's change token, last prompt and directory."""

    def __init__(self, user_directory: Path) -> None:
        self._path = user_directory / "cache/prompts.json"
        self._loaded = rawjson.parse_object(fs.read_file(self._path)) or {}
        self.entries = {name: entry for name, entry in self._loaded.items() if _is_prompt_entry(entry)}

    def save(self) -> None:
        if self.entries != self._loaded:
            fs.write_file(self._path, json.dumps(self.entries).encode())


def remove_from_index(index: Cache, names: Iterable[str]) -> None:
    for name in names:
        index.query("DELETE FROM original WHERE id IN (SELECT id FROM folded WHERE session = ?)", [name])
        index.query("DELETE FROM folded WHERE session = ?", [name])
        index.query("DELETE FROM session WHERE name = ?", [name])


def purge_deleted(user_directory: Path, clone_directory: Path | None, is_deleted: IsDeleted) -> None:
    """Remove the text of deleted sessions from the user's caches and, if given, the clone's."""
    prompts = PromptCache(user_directory)
    prompts.entries = {
        name: each for name, each in prompts.entries.items() if not is_deleted(_parse_name(name), each[2])
    }
    with suppress(OSError):
        prompts.save()
    for path in (directory / SEARCH_INDEX for directory in (user_directory, clone_directory) if directory):
        if path.exists():
            with suppress(OSError, sqlite3.Error, Deferred), closing(Cache(path, SEARCH_SCHEMA)) as index:
                rows = index.query("SELECT name, directory FROM session")
                deleted = [name for name, at in rows if is_deleted(_parse_name(name), os.fsdecode(at))]
                remove_from_index(index, deleted)
                index.commit()


def _is_prompt_entry(entry: object) -> bool:
    return isinstance(entry, list) and [type(each) for each in entry] == [str, str, str]


def _parse_name(name: str) -> SessionId:
    agent, _, session_id = name.partition("/")
    return agent, session_id
