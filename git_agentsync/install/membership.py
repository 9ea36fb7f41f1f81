"""Tell which repositories the global set-up covers, and how each stands to it."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from git_agentsync.git.command import Git
from git_agentsync.git.repository import NoRepository, Repository, find_common_dir, find_git_dir
from git_agentsync.install.opening import open_clone
from git_agentsync.state import registry
from git_agentsync.state.clone import Clone
from git_agentsync.state.global_setup import GlobalSetup
from git_agentsync.state.registry import CloneRecord

JOINED_SETTING = "agentsync.global"  # true once the repository has joined, and false once the user has taken it out


class Standing(StrEnum):
    JOINED = "joined"
    WAITING = "has not joined yet"
    NO_REMOTE = "joins once it has a remote"
    MOVED = "has a new address; see `unlock` there"
    OWN = "has its own set-up"
    UNSUPPORTED = "cannot join: it uses SHA-256"
    LEFT = "left; `unlock` there joins"


def is_member(clone: Clone, setup: GlobalSetup) -> bool:
    """Tell whether a clone has joined, also if it is locked or has a new address."""
    return clone.repo.get_flag(JOINED_SETTING) and clone.remote_name in (setup.remote, *setup.former_remotes)


def standing(clone: Clone, setup: GlobalSetup) -> Standing:
    """Tell how a repository stands to the global set-up, as far as is known without a connection."""
    repo = clone.repo
    if is_member(clone, setup):
        if clone.is_joining or not clone.keyring:
            return Standing.WAITING if clone.is_joining else Standing.LEFT
        return Standing.MOVED if clone.has_new_address else Standing.JOINED
    if clone.keyring or repo.get_setting("agentsync.remote") or clone.has_key_file:
        return Standing.OWN
    if repo.get_setting(JOINED_SETTING):
        return Standing.LEFT
    if clone.hook_files.folder.is_dir() and not clone.is_joining:
        return Standing.OWN
    if repo.object_format != "sha1":
        return Standing.UNSUPPORTED
    return Standing.WAITING if clone.code_remote else Standing.NO_REMOTE


def is_covered(repo: Repository, setup: GlobalSetup) -> bool:
    """Return whether `repo` joins unasked. A linked worktree or a symlink does not bring in a repository outside."""
    common_dir = repo.common_dir
    has_parent_entry = find_git_dir(common_dir.parent) == common_dir
    if _is_bare(repo):
        return setup.covers(common_dir.parent if has_parent_entry else common_dir) and bool(_find_worktree(repo, setup))
    if repo.git_dir == common_dir:
        return repo.has_checkout and setup.covers(repo.root)
    return has_parent_entry and setup.covers(common_dir.parent)


def covered(setup: GlobalSetup) -> Iterator[Clone]:
    """Yield the repositories under the folders, and those elsewhere that have joined or are waiting to."""
    seen: set[Path] = set()
    for path in setup.repositories():
        with suppress(NoRepository):
            repo = Repository(path)
            if repo.common_dir not in seen and is_covered(repo, setup):
                seen.add(repo.common_dir)
                yield open_clone(repo=_open_main_checkout(repo, setup))
    for folder, record in registry.all_clones():
        is_unseen = Path(record.place) not in seen and registry.exists(folder, record)
        if is_unseen and (clone := _open_recorded_clone(record)):
            yield from [clone] if clone.repo.get_flag(JOINED_SETTING) or clone.is_joining else []


def list_skipped(setup: GlobalSetup, clones: Sequence[Clone]) -> Iterator[tuple[Path, str]]:
    """Yield each repository under the directories that is not among `clones`, with the reason and the next command."""
    common_dirs = {clone.repo.common_dir for clone in clones}
    for path in setup.repositories():
        if find_common_dir(path) in common_dirs or path.resolve() in common_dirs:
            continue
        try:
            repo = Repository(path)
        except NoRepository as error:
            yield path, f"{error.cause}; run `git status` there"
            continue
        if repo.has_checkout and Clone(repo).keyring:
            yield path, Standing.OWN
        elif not setup.covers(target := path.resolve()):
            yield (
                path,
                f"it is a symlink to {target}; to add it, run `git agentsync init -g {shlex.quote(str(target))}`",
            )
        elif repo.git_dir != repo.common_dir:
            hint = "to add that repository with all its worktrees, run `git agentsync unlock` in this one"
            yield path, f"it is a linked worktree of {repo.common_dir}, which is not covered; {hint}"
        else:
            hint = "to add it, run `git agentsync unlock` in one of its worktrees"
            yield path, f"it has no worktree under the directories; {hint}"


def _is_bare(repo: Repository) -> bool:
    if repo.git_dir == repo.common_dir:
        return repo.get_flag("core.bare")
    return (
        Git(repo.common_dir, {"GIT_DIR": str(repo.common_dir)}).read_text("rev-parse", "--is-bare-repository") == "true"
    )


def _find_worktree(repo: Repository, setup: GlobalSetup) -> Path | None:
    """Return a linked worktree of `repo` that is under the directories."""
    linked = (path for path in map(Path, repo.worktrees) if find_git_dir(path).parent == repo.common_dir / "worktrees")
    return next(filter(setup.holds, linked), None)


def _open_main_checkout(repo: Repository, setup: GlobalSetup) -> Repository:
    """Open the main checkout of a covered repository, or a linked worktree if it is bare."""
    if _is_bare(repo):
        return Repository(_find_worktree(repo, setup) or repo.root)
    return repo if repo.git_dir == repo.common_dir else Repository(repo.common_dir.parent)


def _open_recorded_clone(record: CloneRecord) -> Clone | None:
    """A bare or separate git directory does not lead to a checkout, so try the recorded checkouts as well."""
    for path in (record.place, *filter(os.path.isdir, record.folders)):
        with suppress(NoRepository):
            if (repo := Repository(path)).common_dir == Path(record.place):
                return Clone(repo)
    return None
