"""Recreate a snapshot in a checkout, or refuse and change nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.git.command import EMPTY_TREE, GitFailed
from git_agentsync.work import names
from git_agentsync.work.capture import capture
from git_agentsync.work.checkout import WorkCheckout
from git_agentsync.work.sending import named
from git_agentsync.work.snapshot import DELETED, SUBMODULE, Entries, Snapshot

REPLACED = "refs/agentsync/replaced"
_NOBODY = {f"GIT_{who}_{what}": "agentsync" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


class InTheWay(AgentsyncError):
    """The checkout has something of its own that the work would overwrite."""

    def __init__(self, cause: str, step: str = "put that aside") -> None:
        super().__init__(cause, f"nothing was changed; {step}, or add --worktree FOLDER for a new worktree")


def apply(checkout: WorkCheckout, work: Snapshot, branch: str) -> list[str]:
    """Put a checkout on a branch, or on none, with this work, whose objects are here. Return notes for the user."""
    if folder := checkout.private_folder():
        raise InTheWay(f"this checkout contains {folder}, where work could overwrite keys", "use git pull")
    names.require_inside(checkout.repo, work.paths)
    if branch and checkout.git.read_text("check-ref-format", "--branch", branch, check=False) != branch:
        raise Damaged(f"the work names the branch {branch!r}, which git does not allow")
    with checkout.locked():
        with _index_locked(checkout):
            notes = _Application(checkout, work, branch).run()
        after = capture(checkout, work)
        # What did not arrive, or is ignored here, must outlive this machine's continuation.
        after.unknown = sorted({*after.unknown, *(work.paths - after.paths)})
        # This checkout's own files have not been sent, and so must never give way to later work.
        index, files = _only(after.index, work.paths), _only(after.files, work.paths)
        checkout.remember(replace(after, seen=work.seen, time=work.time, index=index, files=files))
    if absent := [path for path, entry in work.files.items() if entry != DELETED and path not in after.files]:
        notes.append(f"not written, or ignored here: {named(absent)}")
    return notes


@contextmanager
def _index_locked(checkout: WorkCheckout) -> Iterator[None]:
    lock = checkout.repo.git_dir / "index.lock"
    try:
        lock.touch(exist_ok=False)
    except FileExistsError:
        raise AgentsyncError("git is at work in this checkout", f"try again; if it is not, delete {lock}") from None
    try:
        yield
    finally:
        lock.unlink()


def _only(entries: Entries, paths: set[str]) -> dict[str, str]:
    return {path: entry for path, entry in entries.items() if path in paths}


class _Application:
    def __init__(self, checkout: WorkCheckout, work: Snapshot, branch: str) -> None:
        self._checkout, self._git, self._work, self._branch = checkout, checkout.git, work, branch
        self._ref, self._ignore_case = f"refs/heads/{branch}", checkout.repo.get_flag("core.ignorecase")
        self._last = checkout.last()
        self._here = capture(checkout, self._last)
        self._continued = self._last if work.continues(self._last) else Snapshot()

    def run(self) -> list[str]:
        checkout, work, here = self._checkout, self._work, self._here
        if checkout.repo.has_operation_in_progress():
            raise InTheWay("a merge, rebase or bisection is under way here")
        tip = self._git.read_text("rev-parse", "-q", "--verify", self._ref, check=False) if self._branch else ""
        self._require_commits_kept(tip)
        self._require_refs_writable()
        wanted = work.paths - self._unwritable()
        index, files = (checkout.tree(work.commit, _only(entries, wanted)) for entries in (work.index, work.files))
        yielding = self._yielding(index, files)
        old_index, old_files = (checkout.tree(here.commit, _only(each, yielding)) for each in (here.index, here.files))
        self._require_room(old_files, files)
        notes = []
        dropped = "" if checkout.has(work.commit, tip) else tip
        only_staged = {path for path in yielding if here.index.get(path) not in (None, here.files.get(path))}
        lost_files = (yielding & here.files.keys()) & self._diff(old_files, files).keys()
        if dropped or lost_files or only_staged & self._diff(old_index, index).keys():
            kept = self._keep(dropped, old_index, old_files)
            notes.append(f"what it replaces is kept for 30 days as commit {kept[:12]}")
        # Each two-way merge carries along the local changes that stay, and fails if it would overwrite one.
        with checkout.scratch() as scratch:
            try:
                scratch.run("read-tree", "-m", "-i", old_index, old_files)
                scratch.run("update-index", "-q", "--ignore-submodules", "--refresh", check=False)
                scratch.run("read-tree", "-m", "-u", "--dry-run", old_files, files)
            except GitFailed as error:
                raise InTheWay(error.cause.partition("failed: ")[2].removeprefix("error: ").rstrip(".")) from None
            scratch.run("read-tree", "-m", "-u", old_files, files)
            scratch.run("read-tree", "-m", "-i", files, index)
            scratch.path.replace(checkout.repo.git_dir / "index")
        self._move_head(tip)
        return notes

    def _require_commits_kept(self, tip: str) -> None:
        checkout, work, here = self._checkout, self._work, self._here

        def is_only_here(commit: str, *elsewhere: str) -> bool:
            others = filter(None, (work.commit, self._continued.commit, "--remotes", *elsewhere))
            return bool(commit and self._git.read_text("rev-list", "-1", commit, "--not", *others, "--"))

        is_ahead = tip not in ("", work.commit, self._continued.commit) and checkout.has(tip, work.commit)
        if is_ahead or is_only_here(tip) or (tip and not work.commit):
            raise InTheWay(f"the branch {self._branch} has commits here that the work lacks")
        if not here.branch and is_only_here(here.commit, "--branches", "--tags"):
            raise InTheWay("HEAD has commits here that are on no branch")
        switches = tip and here.branch != self._branch
        if switches and (folder := self._git.read_text("for-each-ref", "--format=%(worktreepath)", self._ref)):
            raise InTheWay(f"the branch {self._branch} is checked out in {folder}")

    def _require_refs_writable(self) -> None:
        """Try out the moves of the branch and of HEAD, which come after the files are written."""
        if other := names.clashing_branch(self._checkout.repo, self._branch):
            raise InTheWay(f"git cannot have the branch {self._branch} beside {other}", f"rename {other}")
        for ref in ["HEAD", self._ref] if self._branch else ["HEAD"]:
            if commit := self._work.commit:
                trial = f"start\nupdate {ref} {commit}\nprepare\nabort\n"
                self._git.run("update-ref", "--no-deref", "--stdin", input=os.fsencode(trial))

    def _unwritable(self) -> set[str]:
        """Return the paths that this system rejects, and those that came with earlier work and are ignored here."""
        work, root = self._work, self._checkout.root
        found = names.rejected(work.paths)
        hidden = work.paths.intersection(self._continued.unknown) - self._here.paths - self._here.left.keys()
        found |= {path for path in hidden if os.path.lexists(root / path) and self._is_ignored(path)}
        if self._ignore_case:
            committed = self._git.read_fields("ls-tree", "-r", "-z", "--name-only", work.commit or EMPTY_TREE)
            present = (path for path in [*committed, *work.files] if work.files.get(path) != DELETED)
            found |= names.case_twins(present, work.files.keys() - committed)
        return found

    def _is_ignored(self, path: str) -> bool:
        return bool(self._git.run("check-ignore", "--", f"./{path}", check=False))

    def _yielding(self, index: str, files: str) -> set[str]:
        """Return the local changes that give way: the work has them, or continues them. Raise if others cannot stay."""
        here, work, continued = self._here, self._work, self._continued
        base = here.commit or EMPTY_TREE
        new_index, new_files, untracked = self._diff(base, index), self._diff(base, files), self._untracked()
        unspoken = {*work.left, *work.unknown} - work.paths
        # A machine that has gone to another branch may have stashed the work, or committed it where it does not travel.
        is_same_branch = work.branch == continued.branch
        builds_on_it = is_same_branch or self._checkout.has(work.commit, here.commit)
        yielding, own = set(), []
        for path in sorted(here.paths - here.left.keys()):
            staged, file = here.index.get(path), here.files.get(path)
            was_sent = here.commit == continued.commit and (
                (staged, file) == (continued.index.get(path), continued.files.get(path))
            )
            is_touched = path in new_index or path in new_files
            if path in unspoken and not is_touched:
                continue
            is_same = file == new_files.get(path) and staged in (None, file, new_index.get(path))
            is_continued = was_sent and path not in unspoken and (is_same_branch or (builds_on_it and is_touched))
            if is_same or is_continued:
                yielding.add(path)
            elif is_touched or staged or path not in untracked:
                own.append(path)
        if own:
            raise InTheWay(f"this checkout has changes of its own in {named(own)}")
        return yielding

    def _untracked(self) -> set[str]:
        return set(self._git.read_fields("ls-files", "-z", "--others", "--exclude-standard"))

    def _diff(self, old: str, new: str, *options: str) -> dict[str, str]:
        fields = self._git.read_fields(
            "diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", *options, old, new
        )
        return {path: " ".join(meta.split()[1:4:2]) for meta, path in zip(fields[::2], fields[1::2], strict=True)}

    def _require_room(self, old: str, new: str) -> None:
        changes, root = self._diff(old, new, "--diff-filter=AD"), self._checkout.root
        removed = [path for path, entry in changes.items() if entry == DELETED]
        added = (
            path
            for path, entry in changes.items()
            if entry != DELETED and not (entry.startswith(SUBMODULE) and (root / path).is_dir())
        )
        if found := sorted(set(names.in_the_way(root, added, removed, self._ignore_case))):
            raise InTheWay(f"the work would overwrite what git does not track here: {named(found)}")

    def _keep(self, dropped: str, *trees: str) -> str:
        """Commit what is replaced. Only a reflog names it, so that not even `git push --mirror` publishes it."""
        parents = [self._here.commit, dropped]
        for tree, what in zip(trees, ("index", "files"), strict=True):
            parent = [word for each in dict.fromkeys(parents) if each for word in ("-p", each)]
            commit = self._git.read_text(
                "commit-tree", *parent, "-m", f"The {what} before resume --work", tree, env=_NOBODY
            )
            parents = [commit]
        for value, why in ((commit, "replaced"), (self._work.commit or EMPTY_TREE, "by this")):
            self._git.run("update-ref", "--create-reflog", "-m", why, REPLACED, value)
        return commit

    def _move_head(self, tip: str) -> None:
        git, work, here, branch = self._git, self._work, self._here, self._branch
        moving = f"checkout: moving from {here.branch or here.commit} to {branch or work.commit}"  # for `git switch -`
        if not branch:
            git.run("update-ref", "--no-deref", "-m", moving, "HEAD", work.commit)
            return
        if tip != work.commit:
            git.run("update-ref", "-m", f"agentsync: work from {work.hostname}", self._ref, work.commit, tip)
        if here.branch != branch:
            git.run("symbolic-ref", "-m", moving, "HEAD", self._ref)
        if not tip and (remote := self._checkout.clone.code_remote):
            git.run("branch", f"--set-upstream-to=refs/remotes/{remote}/{branch}", branch, check=False)
