"""Make a snapshot of a checkout. Git's object database gains its files; the index, refs and files stay as they are."""

import os
from collections.abc import Iterable
from contextlib import suppress

from git_agentsync.console import format_count
from git_agentsync.git.command import join_with_nul
from git_agentsync.git.repository import EXCLUDE_SYNC_DIRECTORY
from git_agentsync.state.clone import Clone
from git_agentsync.work.checkout import Index, WorkCheckout
from git_agentsync.work.snapshot import DELETED, SUBMODULE, Snapshot

LIMIT = 32 << 20  # bytes, unless agentsync.workLimit says otherwise
MOST_OBJECTS = 10_000
TOO_LARGE = "over the limit"
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1}


class _Budget:
    def __init__(self, size: int) -> None:
        self.size, self.objects = size, MOST_OBJECTS

    def take(self, sizes: Iterable[int]) -> bool:
        """Take all of these objects, or none."""
        size, objects = self.size, self.objects
        for each in sizes:
            size, objects = size - each, objects - 1
            if size < 0 or objects < 0:
                return False
        self.size, self.objects = size, objects
        return True


def capture(checkout: WorkCheckout, last: Snapshot) -> Snapshot:
    """Take the commits first, then what is staged, then changed files, then untracked ones, each from the smallest."""
    git, repo = checkout.git, checkout.repo
    budget = _Budget(int(git.read_text("config", "--type=int", f"--default={LIMIT}", "agentsync.workLimit")))
    snapshot = Snapshot(
        branch=git.read_text("symbolic-ref", "-q", "HEAD", check=False).removeprefix("refs/heads/"),
        commit=git.read_text("rev-parse", "-q", "--verify", "HEAD", check=False),
    )
    if repo.has_operation_in_progress():
        snapshot.remarks.append("the state of a merge, rebase or bisection")
    if snapshot.commit:
        _add_commits(checkout, snapshot, budget)
    with checkout.scratch() as index:
        snapshot.index, committed = index.differences(snapshot.commit)
        changed = _changed_files(checkout, index, snapshot)
        staged = {path: _size(checkout, oid) for path, oid in _blobs(snapshot.index, committed).items()}
        for path in sorted(staged, key=staged.__getitem__):
            if not budget.take([staged[path]]):
                snapshot.left[path] = TOO_LARGE
                del snapshot.index[path]
        for _, size, path in sorted(changed):
            if path not in snapshot.left and size >= 0 and not budget.take([size]):
                snapshot.left[path] = TOO_LARGE
        taken = [path for _, size, path in changed if size >= 0 and path not in snapshot.left]
        index.put({path: DELETED for _, size, path in changed if size < 0})
        # Where the system has no links or executable bits, git takes the mode from the index.
        index.put({path: last.files[path] for path in taken if last.files.get(path, "").startswith(("100755", "12"))})
        if taken:
            index.run("update-index", "--add", "--remove", "--replace", "-z", "--stdin", input=join_with_nul(taken))
        files, replaced = index.differences(snapshot.commit)
    snapshot.files = {path: files[path] for path in files if path in snapshot.index or path not in snapshot.left}
    blobs = (
        oid for entries in (snapshot.index, snapshot.files) for oid in _blobs(entries, committed | replaced).values()
    )
    snapshot.objects = sorted({*snapshot.objects, *blobs})
    # A file that has only become ignored must not be deleted on the machine that it came from.
    gone = join_with_nul(f"./{path}" for path in last.files if snapshot.files.get(path, DELETED) == DELETED)
    ignored = git.read_fields("check-ignore", "-z", "--stdin", input=gone, check=False) if gone else []
    present = (path[2:] for path in ignored if os.path.lexists(checkout.root / path))
    snapshot.unknown = sorted({*last.unknown, *last.left, *present} - snapshot.paths - snapshot.left.keys())
    return snapshot


def not_on_remote(clone: Clone, tip: str) -> list[str]:
    """Return the arguments with which `rev-list` selects the commits that the code's remote lacks."""
    return [tip, *(["--not", f"--remotes={clone.code_remote}"] if clone.code_remote else []), "--"]


def _add_commits(checkout: WorkCheckout, snapshot: Snapshot, budget: _Budget) -> None:
    """Add the commits that the code's remote lacks, all or none."""
    unpushed = not_on_remote(checkout.clone, snapshot.commit)
    listed = checkout.git.read_text("rev-list", "--boundary", *unpushed).split()
    commits, snapshot.needs = [oid for oid in listed if oid[0] != "-"], [snapshot.commit]
    if not commits:
        return
    objects = checkout.git.read_text("rev-list", "--objects", "--no-object-names", *unpushed).split()
    if budget.take(_size(checkout, oid) for oid in objects):
        snapshot.commits, snapshot.objects = len(commits), objects
        snapshot.needs = [oid[1:] for oid in listed if oid[0] == "-"]
    else:
        snapshot.remarks.append(f"{format_count(len(commits), 'unpushed commit')} ({TOO_LARGE})")


def _changed_files(checkout: WorkCheckout, index: Index, snapshot: Snapshot) -> list[tuple[bool, int, str]]:
    """Return whether each file that differs from the index is untracked, its size or -1 if it is gone, and its path."""
    asked = ("--porcelain=v2", "-z", "--untracked-files=all", "--no-renames", "--ignore-submodules=none")
    found = {}
    for line in index.run("status", *asked, *EXCLUDE_SYNC_DIRECTORY).split("\0")[:-1]:
        if line[0] not in _FIELDS_BEFORE_PATH or (line[0] == "1" and line[3] == "."):
            continue
        *about, path = line.split(" ", _FIELDS_BEFORE_PATH[line[0]])
        size, file = -1, checkout.root / path
        if line[0] == "?" or about[5 if line[0] == "1" else 6] != DELETED[:6]:
            with suppress(FileNotFoundError):
                size = file.lstat().st_size
        if path.endswith("/") or (line[0] != "?" and about[2][0] == "S"):
            snapshot.left[path.rstrip("/")] = "another repository"
        elif size >= 0 and not file.is_symlink() and not (file.is_file() and os.access(file, os.R_OK)):
            snapshot.left[path] = "unreadable"
        else:
            found[path] = line[0] == "?", size, path
    if untracked := [path for is_untracked, _, path in found.values() if is_untracked]:
        stores = checkout.store_prefixes()  # they hold logins, and other projects' sessions
        snapshot.left |= {path: "in an agent's store" for path in untracked if path.casefold().startswith(stores)}
    if found and checkout.repo.get_setting("filter.lfs.clean"):  # only a pointer would travel
        fields = checkout.git.read_fields("check-attr", "-z", "--stdin", "filter", input=join_with_nul(found))
        for path, name in zip(fields[::3], fields[2::3], strict=True):
            if name == "lfs" and found[path][1] >= 0:
                snapshot.left[path] = "in Git LFS"
    return list(found.values())


def _blobs(entries: dict[str, str], committed: set[str]) -> dict[str, str]:
    """Return the objects that these entries need, by path. A renamed file needs none."""
    plain = {path: entry[7:] for path, entry in entries.items() if entry != DELETED and entry[:6] != SUBMODULE}
    return {path: oid for path, oid in plain.items() if oid not in committed}


def _size(checkout: WorkCheckout, oid: str) -> int:
    info = checkout.repo.objects.get_info(oid)
    return info.size if info else 0
