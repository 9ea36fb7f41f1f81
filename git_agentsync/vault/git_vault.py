"""A clone's vault: reads and writes encrypted segments on a private ref."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from git_agentsync.core import layout, segments
from git_agentsync.core.graph import Graph
from git_agentsync.core.model import SessionId
from git_agentsync.core.segments import Header, Segment
from git_agentsync.crypto.keyring import Keyring
from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.git.objects import BATCH_SIZE, ObjectReader, Packer
from git_agentsync.git.repository import Repository
from git_agentsync.util.worker import Worker
from git_agentsync.vault.base import Vault
from git_agentsync.vault.catalog import Blob, Catalog
from git_agentsync.vault.ref import VaultRef
lazy from git_agentsync.crypto.cipher import SEGMENT

_MAX_IN_FLIGHT = 3  # segments queued on a worker thread
_MAX_INLINE_SIZE = 1 << 14  # bytes of ciphertext up to which a thread handoff costs more than decryption


class _PrefetchingReader:
    """Reads small prefetched segments in batches, and decrypts large ones on a worker thread."""

    def __init__(self, repo: Repository, keyring: Keyring, catalog: Catalog) -> None:
        self._objects, self._keyring, self._catalog = repo.objects, keyring, catalog
        self._small_oids: list[str] = []  # blob ids
        self._position: dict[str, int] = {}  # among those, by name
        self._batch: dict[str, bytes] = {}
        self._large_names: deque[str] = deque()  # the first of these are with the worker
        self._pending_large: set[str] = set()
        self._worker: Worker[bytes] | None = None
        self._worker_objects = ObjectReader(repo.git)

    def prefetch(self, names: Sequence[str]) -> None:
        if len(names) <= _MAX_IN_FLIGHT or self._worker is not None:
            return
        for name in names:
            oid, size = self._catalog.find_blob(layout.get_segment_path(name))
            if size > _MAX_INLINE_SIZE:
                self._large_names.append(name)
            else:
                self._position[name] = len(self._small_oids)
                self._small_oids.append(oid)
        if self._large_names:
            self._worker, self._pending_large = Worker(), set(self._large_names)

    def read_plaintext(self, name: str) -> bytes:
        if data := self._read_batched(name):
            return self._decrypt(layout.get_segment_path(name), data)
        return self._pop_decrypted(name) or self._read_and_decrypt(self._objects, *self._locate_blob(name))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker_objects.close()

    def _read_batched(self, name: str) -> bytes | None:
        """Return a small segment's blob, the first time that it is asked for. None if that failed."""
        if (index := self._position.pop(name, None)) is None:
            return None
        if self._small_oids[index] not in self._batch:
            with suppress(AgentsyncError):
                self._batch = self._objects.read_small(self._small_oids[index : index + BATCH_SIZE], _MAX_INLINE_SIZE)
        return self._batch.get(self._small_oids[index])

    def _pop_decrypted(self, name: str) -> bytes | None:
        """Return a segment from the second thread, skipping those before it. None if it is not expected, or failed."""
        plaintext, worker = None, self._worker
        while worker is not None and name in self._pending_large:
            while len(worker) < min(_MAX_IN_FLIGHT, len(self._large_names)):
                worker.submit(
                    partial(
                        self._read_and_decrypt, self._worker_objects, *self._locate_blob(self._large_names[len(worker)])
                    )
                )
            self._pending_large.discard(self._large_names.popleft())
            plaintext = None
            with suppress(AgentsyncError):
                plaintext = worker.pop_result()
        return plaintext

    def _locate_blob(self, name: str) -> tuple[str, str]:
        return (path := layout.get_segment_path(name)), self._catalog.get_oid(path)

    def _read_and_decrypt(self, objects: ObjectReader, path: str, oid: str) -> bytes:
        return self._decrypt(path, objects.read(oid) or b"")

    def _decrypt(self, path: str, data: bytes) -> bytes:
        return self._keyring.get_decryption_key(data).open_segment(path, data)


_MIN_THREADED_SIZE = 1 << 18  # bytes


class GitVault(Vault):
    def __init__(self, repo: Repository, keyring: Keyring, catalog: Catalog, ref: VaultRef) -> None:
        self.catalog, self.ref = catalog, ref
        self._repo, self._keyring = repo, keyring
        self._packer: Packer | None = None
        self._worker: Worker[None] | None = None
        self._encrypted_blobs: dict[str, Blob] = {}
        self._reader = _PrefetchingReader(repo, keyring, catalog)

    @property
    def can_write(self) -> bool:
        return self._keyring.get_write_error() is None

    @property
    def project(self) -> str:
        return self._keyring.projects[self._keyring.get_current_id()]

    def list_sessions(self) -> list[SessionId]:
        return self.catalog.list_sessions()

    def list_aliased_sessions(self) -> list[SessionId]:
        return self.catalog.list_aliased_sessions()

    def get_graph(self, session: SessionId, distrusted_too: bool = False) -> Graph:
        return self.catalog.get_graph(session, distrusted_too)

    def get_distrusted_segments(self, session: SessionId) -> frozenset[str]:
        return self.catalog.get_distrusted_segments(session)

    def add(self, segment: Segment) -> str:
        plaintext, key = segments.encode(segment), self._keyring.get_current_key()
        if len(plaintext) > layout.MAX_SEGMENT:
            raise AgentsyncError(
                "its list of abandoned or pruned parts is too long for a segment", "ignore or forget it"
            )
        name, session = key.compute_segment_name(plaintext), (segment.header.agent, segment.header.session)
        packer = self._packer = self._packer or Packer(self._repo.git)

        def encrypt_segment() -> None:
            data = key.seal(SEGMENT, path := layout.get_segment_path(name), plaintext)
            self._encrypted_blobs[name] = Blob(path, packer.add(data), session, len(data))

        if self._worker is None and len(plaintext) < _MIN_THREADED_SIZE:
            encrypt_segment()
            return name
        if self._worker is None:
            self._worker = Worker()
        if len(self._worker) >= _MAX_IN_FLIGHT:
            self._worker.pop_result()
        self._worker.submit(encrypt_segment)
        return name

    def save(self, kept: Mapping[str, Header]) -> None:
        while self._worker:
            self._worker.pop_result()
        packer, self._packer = self._packer, None
        if packer:
            for name, header in kept.items():
                self.catalog.add_blob(self._encrypted_blobs[name], self._keyring.get_current_id(), header)
            self.catalog.apply_tombstones({(h.agent, h.session) for h in kept.values() if h.pruned or h.tombstone})
            self.ref.extend([self._encrypted_blobs[name] for name in kept], packer)

    def prefetch(self, names: Sequence[str]) -> None:
        self._reader.prefetch(names)

    def load(self, name: str) -> Segment:
        try:
            return segments.decode(self._reader.read_plaintext(name))
        except AgentsyncError as error:
            raise Damaged(f"segment {name[:8]} cannot be read: {error.cause}", error.hint) from None

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._reader.close()
