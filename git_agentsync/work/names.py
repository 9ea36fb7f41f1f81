"""Decide which paths and which branch of a snapshot may be written here, and find what is in their way."""

import os
import re
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from git_agentsync.core import layout
from git_agentsync.errors import Damaged
from git_agentsync.git.repository import Repository
from git_agentsync.util import windows

# Every spelling under which some file system finds `.git`, or the folder above.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_FORBIDDEN = re.compile(r"(?:^|[/\\])(?:(?:\.git|git~\d+)[. ]*(?:[:/\\]|\Z)|\.\.?(?:[/\\]|\Z))|^/|//|/\Z|\0|\A\Z", re.I)
_UNDECODABLE = re.compile("[\udc80-\udcff]")


def require_inside(repo: Repository, paths: Iterable[str]) -> None:
    """Raise if a path leads out of the working tree, into git's own files, or into our folder."""
    closed = [repo.git_dir.resolve(), repo.common_dir.resolve(), repo.root / layout.SYNC_DIRECTORY]
    inside = [str(folder).casefold() for folder in closed if folder.is_relative_to(repo.root)]
    for path in paths:
        whole = Path(str(repo.root / path).casefold())
        if _FORBIDDEN.search(_INVISIBLE.sub("", path)) or any(map(whole.is_relative_to, inside)):
            raise Damaged(
                f"the work names {path!r}, which is no file of the working tree",
                "nothing was changed; rename it on the machine that sent it",
            )


def rejected(paths: Iterable[str], platform: str = sys.platform) -> set[str]:
    """Return the paths that a system cannot have."""
    return {
        path
        for path in paths
        if (platform in ("win32", "darwin") and _UNDECODABLE.search(path))
        or (platform == "win32" and windows.is_reserved_path(path))
    }


def case_twins(paths: Iterable[str], changed: Collection[str]) -> set[str]:
    """Return the changed paths that would share a file with another path, where case does not count."""
    first: dict[str, str] = {}
    ordered = sorted(paths, key=lambda path: path in changed)
    return {path for path in ordered if first.setdefault(path.casefold(), path) != path and path in changed}


def in_the_way(root: Path, added: Iterable[str], removed: Collection[str], ignore_case: bool) -> Iterator[str]:
    """Yield the files and links that adding these paths would destroy or pass through. Git spares no ignored one."""
    fold = str.casefold if ignore_case else str
    going = set(map(fold, removed))
    for path in added:
        steps = [*map(str, reversed(PurePosixPath(path).parents[:-1])), path]
        if blocking := next((step for step in steps if not _is_folder(root / step)), None):
            found: Iterable[str] = [blocking] if os.path.lexists(root / blocking) else []
        else:
            found = _files_in(root, path)
        yield from (each for each in found if fold(each) not in going)


def clashing_branch(repo: Repository, wanted: str) -> str | None:
    """Return a branch that git cannot have beside the wanted one, such as `fix` beside `fix/login`."""
    fold = str.casefold if repo.get_flag("core.ignorecase") else str
    for branch in (ref.removeprefix("refs/heads/") for ref in repo.list_refs("refs/heads")):
        if fold(wanted).startswith(fold(f"{branch}/")) or fold(branch).startswith(fold(f"{wanted}/")):
            return branch
    return None


def _is_folder(path: Path) -> bool:
    """Tell whether a path is a folder itself, and no link or junction."""
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and not getattr(found, "st_reparse_tag", 0) & 0x20000000


def _files_in(root: Path, folder: str) -> Iterator[str]:
    for path in (f"{folder}/{name}" for name in os.listdir(root / folder)):
        yield from _files_in(root, path) if _is_folder(root / path) else [path]
