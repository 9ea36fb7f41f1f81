"""The cached index of every blob that was seen under `.agent_sync/`. Each is authenticated once.

A blob is identified by its object id and the path for which it is encrypted. Its location in a tree is that path or a
shard.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from git_agentsync.core import layout, segments
from git_agentsync.core.graph import Graph
from git_agentsync.core.model import SessionId
from git_agentsync.core.segments import WITH_DELETIONS, Header
from git_agentsync.crypto.keyring import Keyring
from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.git.objects import BATCH_SIZE
from git_agentsync.git.repository import Repository
from git_agentsync.state.cache import Cache
from git_agentsync.util.clock import NO_DEADLINE, Deadline
lazy from git_agentsync.crypto import cipher
lazy from git_agentsync.crypto.keyfile import KeyFile

NO_SESSION: SessionId = ("", "")  # what a key file belongs to
_MAX_BATCHED_SIZE = 1 << 16  # bytes up to which a round trip to git costs more than the blob


class BlobState(StrEnum):
    OK = "ok"
    FOREIGN = "foreign"  # a teammate's
    LOCKED = "locked"  # the file of a key that seems to be this user's, and is not open
    BAD = "bad"


class Verification(NamedTuple):
    state: BlobState
    key_id: str = ""
    size: int = 0  # of a segment
    session: SessionId = NO_SESSION
    detail: bytes = b""  # in JSON: a segment's header, or the cause and hint of what is wrong


class BlobVerifier:
    def __init__(self, repo: Repository, keyring: Keyring) -> None:
        self._repo, self._keyring, self._get_key = repo, keyring, cache(keyring.get)

    def verify_blobs(self, blobs: Sequence[tuple[str, str]]) -> Iterator[Verification]:
        """Yield a result for each (path, object id) in `blobs`."""
        for start in range(0, len(blobs), BATCH_SIZE):
            batch, small = blobs[start : start + BATCH_SIZE], {}
            with suppress(AgentsyncError):  # each is then read alone, which shows the one at fault
                small = self._repo.objects.read_small([oid for _, oid in batch], _MAX_BATCHED_SIZE)
            for path, oid in batch:
                verify = self._verify_key_file if path.startswith(layout.KEYS) else self._verify_segment
                try:
                    yield verify(path, small.get(oid) or self._read_blob(path, oid))
                except AgentsyncError as error:
                    yield Verification(BlobState.BAD, detail=msgspec.json.encode([error.cause, error.hint]))

    def _read_blob(self, path: str, oid: str) -> bytes:
        info = self._repo.objects.get_info(oid)
        if info is None or info.size > (layout.MAX_KEY_FILE if layout.parse_key_id(path) else layout.MAX_SEGMENT):
            raise Damaged("it is too large" if info else "git does not have it")
        return self._repo.objects.read(oid) or b""

    def _verify_segment(self, path: str, data: bytes) -> Verification:
        if (key := self._get_key(key_id := cipher.get_key_id(data))) is None:
            return Verification(BlobState.FOREIGN, key_id, len(data))
        header = segments.decode_header(line := key.read_header_line(path, data))
        return Verification(BlobState.OK, key_id, len(data), (header.agent, header.session), line)

    def _verify_key_file(self, path: str, data: bytes) -> Verification:
        file = KeyFile(data)
        if file.id != layout.parse_key_id(path):
            raise Damaged("it is the file of another key")
        if self._keyring.record_retirements(file):
            return Verification(BlobState.OK, file.id)
        if file.id in self._keyring.secrets:
            raise Damaged("it was changed")
        return Verification(
            BlobState.LOCKED if file.matches_email_hint(self._repo.get_setting("user.email")) else BlobState.FOREIGN,
            file.id,
        )


_HAS_ALIAS = """instr(detail, CAST('"alias"' AS BLOB))"""
SCHEMA = f"""
-- Segments up to version {WITH_DELETIONS}. A higher one changes the schema, so what was too new is examined again.
CREATE TABLE blob (
    path TEXT, oid TEXT, shelf TEXT, state TEXT, key_id TEXT, size INTEGER, agent TEXT, session TEXT,
    dead INTEGER DEFAULT 0, detail BLOB,
    PRIMARY KEY (path, oid)
);
CREATE INDEX blob_by_session ON blob (agent, session);
CREATE INDEX blob_with_trouble ON blob (state, key_id) WHERE state != 'ok';
CREATE INDEX blob_that_is_dead ON blob (dead) WHERE dead;
CREATE INDEX blob_with_alias ON blob (agent, session) WHERE {_HAS_ALIAS};
CREATE TABLE other_key (id TEXT PRIMARY KEY);
CREATE TABLE arrival (blob INTEGER PRIMARY KEY);
CREATE TABLE arrived_session (agent TEXT, session TEXT, PRIMARY KEY (agent, session));
CREATE TABLE scanned (tree TEXT PRIMARY KEY);
"""
_decode_header = msgspec.json.Decoder(Header).decode


class Blob(NamedTuple):
    """An authentic segment or key file."""

    path: str
    oid: str
    session: SessionId
    size: int

    @property
    def name(self) -> str:
        return _get_segment_name(self.path)


def _get_segment_name(path: str) -> str:
    return path.rpartition("/")[2].removesuffix(".jsonl")


class _SessionIndex(NamedTuple):
    """A session's authentic segments, trusted or not."""

    graph: Graph
    key_ids: dict[str, str]  # by the segment's name
    distinct_keys: set[str]


class Catalog:
    def __init__(self, cache: Cache, repo: Repository, keyring: Keyring, ignored: Container[SessionId]) -> None:
        self._cache, self._query, self._repo, self._keyring = cache, cache.query, repo, keyring
        self._ignored = ignored
        self._session_indexes: dict[SessionId, _SessionIndex] = {}

    # Adding blobs

    def has_scanned(self, tree: str) -> bool:
        return bool(self._query("SELECT 1 FROM scanned WHERE tree = ?", [tree]))

    def set_scanned(self, tree: str) -> None:
        self._query("INSERT OR IGNORE INTO scanned VALUES (?)", [tree])

    def find_new_blobs(self, found: Iterable[tuple[str, str]]) -> list[tuple[str, str, str]]:
        """Return (path, id, location) for the new segments and key files among the (location, id) pairs in `found`.

        For a known blob, record its location if that is in a shard.
        """
        new = {}
        for location, oid in found:
            if not (path := layout.get_canonical_path(location)) or oid == layout.NOTICE_ID:
                continue
            if not self._query("SELECT 1 FROM blob WHERE path = ? AND oid = ?", [path, oid]):
                new[path, oid] = location
            elif location != path:
                self._set_shard(path, oid, location)
        return [(path, oid, location) for (path, oid), location in new.items()]

    def verify_and_add(
        self, blobs: list[tuple[str, str, str]], are_in_ref: bool = False, deadline: Deadline = NO_DEADLINE
    ) -> None:
        """Authenticate and add the result of `find_new_blobs`. The blobs are arrivals unless `are_in_ref`."""
        sessions, last = set(), self._query("SELECT coalesce(max(rowid), 0) FROM blob")[0]
        verifications = BlobVerifier(self._repo, self._keyring).verify_blobs([blob[:2] for blob in blobs])
        for (path, oid, location), verification in zip(blobs, verifications, strict=True):
            deadline.check()
            self._insert(path, oid, None if location == path else location, verification)
            sessions.add(verification.session)
        if blobs and not are_in_ref:
            self._query("REPLACE INTO arrival SELECT rowid FROM blob WHERE rowid > ? AND state = 'ok'", last)
        for session in sessions - {NO_SESSION}:
            self._query("REPLACE INTO arrived_session VALUES (?, ?)", session)
        if any(layout.parse_key_id(path) for path, _, _ in blobs):  # what removed a blob may have lost its key's trust
            sessions.update(self.list_dead_blobs().values())
            self._query("UPDATE blob SET dead = 0 WHERE dead")
        self.apply_tombstones(sessions - {NO_SESSION})

    def add_blob(self, blob: Blob, key_id: str, header: Header) -> None:
        verification = Verification(BlobState.OK, key_id, blob.size, blob.session, msgspec.json.encode(header))
        self._insert(blob.path, blob.oid, None, verification)

    def assign_shard(self, blob: Blob) -> None:
        """Assign a shard to a segment that is new to a large ref.

        Its number only has to be near those that other clones assign. A segment that removes others stays at its path,
        or a release without shards would send those again.
        """
        query = "SELECT rowid, detail FROM blob WHERE path = ? AND oid = ? AND shelf IS NULL AND agent != ''"
        for number, line in self._query(query, [blob.path, blob.oid]):
            if number > layout.SHARDING_THRESHOLD and not ((header := _decode_header(line)).tombstone or header.pruned):
                self._set_shard(blob.path, blob.oid, layout.get_shard_location(blob.name, number))

    def apply_tombstones(self, sessions: Iterable[SessionId]) -> None:
        """Mark removed blobs. Of an ignored session only tombstones count, since its other segments are not sent."""
        for session in sessions:
            graph = self.get_graph(session)
            for name in graph.tombstoned if session in self._ignored else graph.dead:
                path = layout.get_segment_path(name)
                if self._query("SELECT 1 FROM blob WHERE path = ? AND NOT dead", [path]):
                    self._query("UPDATE blob SET dead = 1 WHERE path = ?", [path])
                    self._erase_excerpts(path)
                    self._cache.set("deaths", "new")

    def pop_removal_flag(self) -> bool:
        """Return whether a tombstone has removed any blob since the last call."""
        are_new = bool(self._cache.get("deaths"))
        self._cache.set("deaths", None)
        return are_new

    def list_arrived_sessions(self) -> set[SessionId]:
        return set(self._query("SELECT agent, session FROM arrived_session"))

    def pop_arrivals(self) -> list[Blob]:
        """Return the authentic blobs that were found outside the vault's ref since the last call."""
        rows = self._query("SELECT path, oid, agent, session, size FROM blob WHERE rowid IN arrival")
        if rows or self.list_arrived_sessions():
            self._query("DELETE FROM arrival")
            self._query("DELETE FROM arrived_session")
        return [Blob(path, oid, (agent, session), size) for path, oid, agent, session, size in rows]

    def clear(self) -> None:
        self._session_indexes.clear()
        for table in ("blob", "other_key", "arrival", "arrived_session", "scanned"):
            self._query(f"DELETE FROM {table}")

    def _insert(self, path: str, oid: str, shard: str | None, verification: Verification) -> None:
        state, key_id, size, session, detail = verification
        self._session_indexes.pop(session, None)
        values = path, oid, shard, str(state), key_id, size, *session, detail
        self._query("REPLACE INTO blob VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, ?)", values)
        if state == BlobState.FOREIGN:
            self._query("INSERT OR IGNORE INTO other_key VALUES (?)", [key_id])

    def _erase_excerpts(self, path: str) -> None:
        """Remove the title and the last prompt from the cached header of the segment at `path`."""
        for row_id, line in self._query("SELECT rowid, detail FROM blob WHERE path = ? AND state = 'ok'", [path]):
            header = replace(_decode_header(line), title="", last_prompt="")
            self._query("UPDATE blob SET detail = ? WHERE rowid = ?", [msgspec.json.encode(header), row_id])

    def _set_shard(self, path: str, oid: str, location: str) -> None:
        self._query("UPDATE blob SET shelf = ? WHERE path = ? AND oid = ?", [location, path, oid])

    # Looking blobs up

    def list_sessions(self) -> list[SessionId]:
        return self._query("SELECT DISTINCT agent, session FROM blob WHERE agent != ''")

    def list_aliased_sessions(self) -> list[SessionId]:
        return self._query(f"SELECT DISTINCT agent, session FROM blob INDEXED BY blob_with_alias WHERE {_HAS_ALIAS}")

    def get_graph(self, session: SessionId, distrusted_too: bool = False) -> Graph:
        graph, late = (
            self._get_session_index(session).graph,
            () if distrusted_too else self.get_distrusted_segments(session),
        )
        return Graph({name: header for name, header in graph.headers.items() if name not in late}) if late else graph

    def get_distrusted_segments(self, session: SessionId) -> frozenset[str]:
        index = self._get_session_index(session)
        if not any(map(self._keyring.is_retired, index.distinct_keys)):
            return frozenset()
        return frozenset(name for name, key_id in index.key_ids.items() if not self._keyring.is_trusted(key_id, name))

    def _get_session_index(self, session: SessionId) -> _SessionIndex:
        if session not in self._session_indexes:
            rows = self._query("SELECT path, key_id, detail FROM blob WHERE agent = ? AND session = ?", session)
            key_ids, headers = {}, {}
            for path, key_id, header in rows:
                name = _get_segment_name(path)
                key_ids[name], headers[name] = key_id, _decode_header(header)
            self._session_indexes[session] = _SessionIndex(Graph(headers), key_ids, set(key_ids.values()))
        return self._session_indexes[session]

    def list_segments_by_key(self, key_id: str) -> list[str]:
        rows = self._query("SELECT path FROM blob WHERE key_id = ? AND agent != ''", [key_id])
        return [
            _get_segment_name(path) for (path,) in rows if self._keyring.is_trusted(key_id, _get_segment_name(path))
        ]

    def find_blob(self, path: str) -> tuple[str, int]:
        """Return the id and size of the authentic blob at a path, or nothing and 0."""
        return next(iter(self._query("SELECT oid, size FROM blob WHERE path = ? AND state = 'ok'", [path])), ("", 0))

    def get_oid(self, path: str) -> str:
        return self.find_blob(path)[0]

    def get_location(self, path: str, oid: str) -> str:
        rows = self._query("SELECT shelf FROM blob WHERE path = ? AND oid = ?", [path, oid])
        return next((shard for (shard,) in rows if shard), path)

    def get_trusted_blob(self, path: str, oid: str) -> Blob | None:
        """Return a blob if it is authentic, trusted and not removed."""
        query = "SELECT key_id, agent, session, size FROM blob WHERE path = ? AND oid = ? AND state = 'ok' AND NOT dead"
        for key_id, agent, session, size in self._query(query, [path, oid]):
            if not agent or self._keyring.is_trusted(key_id, _get_segment_name(path)):
                return Blob(path, oid, (agent, session), size)
        return None

    def is_late(self, path: str, oid: str) -> bool:
        """Return whether a blob is a segment under a retired key that nothing has replaced or removed."""
        query = "SELECT agent, session FROM blob WHERE path = ? AND oid = ? AND agent != ''"
        return any(
            _get_segment_name(path) in self.get_distrusted_segments(session) - (graph := self.get_graph(session)).pruned
            and not graph.is_forgotten
            for session in self._query(query, [path, oid])
        )

    def list_key_files(self) -> dict[str, str]:
        return dict(self._query("SELECT path, oid FROM blob WHERE agent = '' AND session = '' AND state = 'ok'"))

    def list_dead_blobs(self) -> dict[tuple[str, str], SessionId]:
        """Return the session of each blob that a tombstone has removed, by path and id."""
        rows = self._query("SELECT path, oid, agent, session FROM blob WHERE dead")
        return {(path, oid): (agent, session) for path, oid, agent, session in rows}

    def is_dead(self, path: str, oid: str) -> bool:
        return bool(self._query("SELECT 1 FROM blob WHERE path = ? AND oid = ? AND dead", [path, oid]))

    def get_storage_usage(self) -> tuple[int, int]:
        """Return how many segments are kept, teammates' included, and their bytes."""
        number, size = self._query("SELECT count(*), total(size) FROM blob WHERE NOT dead AND size")[0]
        return number, int(size)

    def list_locked_keys(self) -> list[str]:
        """Return the keys that seem to be this user's own, and are neither open nor given up."""
        rows = self._query("SELECT key_id FROM blob WHERE state != 'ok' AND state = 'locked'")
        return [id for (id,) in rows if id not in self._keyring.secrets and not self._keyring.is_retired(id)]

    def list_unreadable_blobs(self) -> dict[tuple[str, str], AgentsyncError]:
        """Return, by location and id, the blobs with no valid copy that are damaged or whose key has no file."""
        query_failed = (
            "SELECT path, oid, detail FROM blob WHERE state != 'ok' AND NOT dead AND state = ? AND key_id = ?"
        )
        found = {
            (path, oid): AgentsyncError(*msgspec.json.decode(error))
            for path, oid, error in self._query(query_failed, [BlobState.BAD, ""])
        }
        for (key_id,) in self._query("SELECT id FROM other_key"):
            if not self._query("SELECT 1 FROM blob WHERE path = ?", [layout.get_key_path(key_id)]):
                error = Damaged(f"it names the key {key_id[:8]}, which has no key file")
                found |= {(path, oid): error for path, oid, _ in self._query(query_failed, [BlobState.FOREIGN, key_id])}
        return {
            (self.get_location(path, oid), oid): error for (path, oid), error in found.items() if not self.get_oid(path)
        }
