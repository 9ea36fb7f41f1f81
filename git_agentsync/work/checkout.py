"""One checkout: the snapshot that it last sent or took, and scratch indexes in which git works on it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from git_agentsync.adapters import ADAPTERS
from git_agentsync.errors import Damaged
from git_agentsync.git.command import EMPTY_TREE, join_with_nul
from git_agentsync.git.repository import EXCLUDE_SYNC_DIRECTORY, make_checkout_git
from git_agentsync.state.clone import Clone
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.state.user import UserState
from git_agentsync.sync.stores import Stores
from git_agentsync.util import fs
from git_agentsync.util.lock import hold_lock
from git_agentsync.util.paths import Roots
from git_agentsync.work.snapshot import Entries, Snapshot, decode

_SETTINGS = [
    *("core.splitIndex=false", "core.fsmonitor=false", "core.safecrlf=false", "core.ignoreStat=false"),
    *("core.protectNTFS=true", "core.protectHFS=true", "submodule.recurse=false", "lfs.skipDownloadErrors=true"),
]


def place_id(machine: str, root: str) -> str:
    """Return the start of the id of the checkout in which a segment was made."""
    return hashlib.sha256(f"{machine} {root}".encode(errors="replace")).hexdigest()[:8]


class Index:
    """A scratch index, over the checkout's own files."""

    def __init__(self, root: Path, path: Path) -> None:
        self.path, self._git = path, make_checkout_git(root, path)

    def run(self, *args: str, input: bytes = b"", check: bool = True) -> str:
        settings = (word for setting in _SETTINGS for word in ("-c", setting))
        return self._git.read_text(*settings, *args, input=input, check=check)

    def put(self, entries: Entries) -> None:
        if entries:
            lines = (f"{entry}\t{path}" for path, entry in entries.items())
            self.run("update-index", "-z", "--index-info", input=join_with_nul(lines))

    def differences(self, commit: str) -> tuple[dict[str, str], set[str]]:
        """Return the entries that differ from a commit's, and the objects that they replace. Conflicts are left out."""
        exactly = ("--cached", "-z", "--no-renames", "--ita-invisible-in-index", "--ignore-submodules=none")
        fields = self.run("diff-index", *exactly, commit or EMPTY_TREE, *EXCLUDE_SYNC_DIRECTORY).split("\0")[:-1]
        changes = [(path, *meta.split()) for meta, path in zip(fields[::2], fields[1::2], strict=True)]
        entries = {path: f"{mode} {new}" for path, _, mode, _, new, status in changes if status != "U"}
        return entries, {change[3] for change in changes}


class WorkCheckout:
    def __init__(self, clone: Clone) -> None:
        self.clone, self.repo, self.root = clone, clone.repo, clone.repo.root
        self.git = make_checkout_git(self.root)
        self.id = place_id(UserState().machine, str(self.root)) + clone.folder.name[:8]
        self.folder = clone.folder / "work"

    def locked(self) -> AbstractContextManager[None]:
        return hold_lock(self.folder / "lock")

    def private_folder(self) -> Path | None:
        """Return the home folder, or the folder of the keys, if the checkout contains it. Such a one has no work."""
        return next(
            (each for each in (Path.home(), user_folder()) if Roots([str(self.root)]).contains(str(each))), None
        )

    def store_prefixes(self) -> tuple[str, ...]:
        """Return how the paths in agents' stores inside the checkout start, casefolded. A database has side files."""
        stores, roots, found = Stores(UserState()), Roots([str(self.root)]), []
        for store in (adapter.store for agent in ADAPTERS for adapter in stores.adapters(agent)):
            if location := roots.locate(str(store)):
                found.append("/".join(location[1] if store.is_file() else (*location[1], "")).casefold())
        return tuple(found)

    def last(self) -> Snapshot:
        """Return the checkout as it was when it last sent or took work. If that is lost, less is replaced."""
        with suppress(Damaged):
            return decode(fs.read_file(self.folder / f"{self.id}.json"))
        return Snapshot()

    def remember(self, snapshot: Snapshot) -> None:
        fs.write_file(self.folder / f"{self.id}.json", snapshot.encode(), durable=True)

    @contextmanager
    def scratch(self, copied: bool = True) -> Iterator[Index]:
        """Yield a copy of the checkout's index, or an empty one."""
        handle, name = tempfile.mkstemp(prefix="agentsync-index-", dir=self.repo.git_dir)
        os.close(handle)
        path = Path(name)
        try:
            path.unlink()
            if copied and (self.repo.git_dir / "index").exists():
                shutil.copy2(self.repo.git_dir / "index", path)  # git trusts only entries older than the file
            yield Index(self.root, path)
        finally:
            path.unlink(missing_ok=True)

    def tree(self, commit: str, entries: Entries) -> str:
        """Return a commit's tree with these entries changed."""
        with self.scratch(copied=False) as index:
            index.run("read-tree", "--no-sparse-checkout", commit or EMPTY_TREE)
            index.put(entries)
            return index.run("write-tree")

    def has(self, tip: str, commit: str) -> bool:
        """Tell whether a commit is the tip or one of its ancestors."""
        return bool(tip and commit) and self.git.read_text("merge-base", tip, commit, check=False) == commit
