"""Keep snapshots, sealed, on refs of their own: one for each checkout, with no history."""

from collections.abc import Iterator
from typing import NamedTuple

lazy import pygit2

from git_agentsync.core.layout import WORK_TRACKING
from git_agentsync.crypto.cipher import WORK, DataKey, get_blob_kind
from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.git.command import EMPTY_TREE
from git_agentsync.git.objects import Packer
from git_agentsync.state.clone import Clone
from git_agentsync.work.snapshot import Snapshot, decode

REF, BRANCH = "refs/agentsync/work/", "refs/heads/agentsync-work-"
LAST_SENT = f"{WORK_TRACKING}sent"  # no fetch prunes it, so it tells the remote what the way back can leave out
_TRACKING = {REF: f"{WORK_TRACKING}ref/", BRANCH: f"{WORK_TRACKING}branch/"}
_SNAPSHOT = "snapshot"
_LARGE = 256 << 10  # bytes


class Sent(NamedTuple):
    """One checkout's ref, as last seen."""

    ref: str  # on the remote
    tip: str
    checkout: str
    key: DataKey


def tracking_ref(ref: str) -> str:
    return next(here + ref.removeprefix(there) for there, here in _TRACKING.items() if ref.startswith(there))


class WorkRefs:
    def __init__(self, clone: Clone) -> None:
        self._clone, self._repo = clone, clone.repo
        keys = filter(None, map(clone.keyring.get, clone.keyring.secrets))
        self._keys = {self._group(key): key for key in keys}

    @property
    def refspecs(self) -> list[str]:
        """Patterns for this project's work under this user's keys, and nobody else's."""
        return [f"+{there}{group}-*:{here}{group}-*" for there, here in _TRACKING.items() for group in self._keys]

    def name(self, prefix: str, key: DataKey, checkout: str) -> str:
        return f"{prefix}{self._group(key)}-{checkout}"

    def listed(self) -> Iterator[Sent]:
        for ref, tip in self._repo.list_refs(*_TRACKING.values()).items():
            folder, _, name = ref.rpartition("/")
            group, _, checkout = name.partition("-")
            for there, here in _TRACKING.items():
                if here == f"{folder}/" and group in self._keys:
                    yield Sent(there + name, tip, checkout, self._keys[group])

    def write(self, snapshot: Snapshot, key: DataKey, checkout: str, earlier: list[str], parent: str | None) -> str:
        """Return a commit of a snapshot and its objects. Those that an `earlier` commit has are not sealed again.

        A fetch leaves out only what a commit's ancestors have, so each large object also gets a parent of its own.
        """
        objects, packer, added, large = self._repo.objects, Packer(self._repo.git), {}, []
        had = {path: oid for commit in earlier for path, oid in self._blobs(commit).items()}
        for oid in snapshot.objects:
            path, info = self._path(key, oid), objects.get_info(oid)
            large += [path] if info and info.size >= _LARGE else []
            if path in had:
                added[path] = had[path]
            elif info:
                plaintext = f"{info.type}\n".encode() + (objects.read(oid) or b"")
                added[path] = packer.add(key.seal(WORK, path, plaintext))
        added[_SNAPSHOT] = packer.add(key.seal(WORK, self.name("", key, checkout), snapshot.encode()))
        if parent or not large:
            return packer.commit(None, parent, EMPTY_TREE, added, self._blobs(parent).keys() - added.keys())
        packer.close()
        holders = self._holders([(path, added[path]) for path in large], earlier)
        return Packer(self._repo.git).commit(None, None, EMPTY_TREE, added, (), holders)

    def _holders(self, blobs: list[tuple[str, str]], earlier: list[str]) -> list[str]:
        """Return a commit for each blob that has only that one. Those of the `earlier` commits are used again."""
        git = self._repo.git
        roots = git.read_text("rev-list", "--max-parents=0", *earlier, "--").split() if earlier else []
        known = {tuple(self._blobs(root).items()): root for root in roots}
        return [known.get((blob,)) or Packer(git).commit(None, None, EMPTY_TREE, dict([blob]), ()) for blob in blobs]

    def read(self, sent: Sent) -> Snapshot:
        if self._clone.keyring.is_retired(sent.key.id):
            raise AgentsyncError(
                "it is under an earlier passphrase", "on that machine, run `git agentsync unlock` and `sync --work`"
            )
        return decode(self._open(sent, _SNAPSHOT, self.name("", sent.key, sent.checkout)))

    def unpack(self, sent: Sent, snapshot: Snapshot) -> None:
        """Put a snapshot's objects into the repository."""
        database = pygit2.Odb(str(self._repo.common_dir / "objects"))
        for oid in snapshot.objects:
            if oid not in database:
                path = self._path(sent.key, oid)
                kind, _, content = self._open(sent, path, path).partition(b"\n")
                number = {b"commit": 1, b"tree": 2, b"blob": 3}.get(kind)
                if not number or str(database.write(number, content)) != oid:
                    raise Damaged("a part of the work is not what its name says")

    def _open(self, sent: Sent, path: str, sealed_for: str) -> bytes:
        blob = self._repo.objects.read(f"{sent.tip}:{path}") or b""
        try:
            if get_blob_kind(blob) != WORK:
                raise Damaged("it is missing")
            return sent.key.open(sealed_for, blob)
        except Damaged as error:
            hint = "on the machine that has it, change a file and run `git agentsync sync --work`"
            raise Damaged(f"a part of the work cannot be read: {error.cause}", hint) from None

    def _blobs(self, commit: str | None) -> dict[str, str]:
        listed = self._repo.git.read_fields("ls-tree", "-r", "-z", "--full-tree", commit) if commit else []
        return {path: meta.split()[2] for meta, _, path in (entry.partition("\t") for entry in listed)}

    def _group(self, key: DataKey) -> str:
        return key.sign("work", self._clone.remote_ref.encode())[:16]

    @staticmethod
    def _path(key: DataKey, oid: str) -> str:
        name = key.sign("work", oid.encode())[:32]
        return f"{name[0]}/{name[1:]}"
