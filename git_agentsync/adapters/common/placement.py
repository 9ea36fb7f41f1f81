"""Decide where another machine's side files can go, so that one that cannot holds back only itself."""

import errno
import os
import re
import sys
import unicodedata
from pathlib import Path

from git_agentsync.adapters.common.folders import names_in
from git_agentsync.errors import Damaged
from git_agentsync.util import fs, windows

_REJECTED = re.compile(r"[\\\x00-\x1f]")


class Placement:
    """Places the files of one import. `left_out` tells the user of each one that was left out."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._is_file: dict[Path, bool] = {}  # of what exists or has been placed
        self._spellings: dict[Path, dict[str, set[str]]] = {}  # for each folder, its names by their folded form

    def path(self, folder: Path, relative: str) -> Path | None:
        """Return the path for a `/`-separated name, or None if the file is left out. Raise if it leaves the folder."""
        if {"", ".", ".."}.intersection(re.split(r"[/\\]", relative)):
            raise Damaged(f"the name {relative!r} does not lead to a file inside {folder}", "nothing was written")
        path, names = folder, relative.split("/")
        for depth, name in enumerate(names, 1):
            if obstacle := self._obstacle(path, name, is_file=depth == len(names)):
                self.left_out.append(f"{relative!r} is not written to {folder}: {obstacle}")
                return None
            path /= name
        return path

    def _obstacle(self, folder: Path, name: str, is_file: bool) -> str | None:
        path = folder / name
        if _is_rejected(path, name):
            return "this system does not allow the name; rename it on the machine that made it"
        if path.is_symlink():
            return f"{path} is a link; replace it with what it points to"
        if self._is_file.setdefault(path, path.is_file() if path.exists() else is_file) != is_file:
            return f"{path} is in the way; rename it"
        if folder not in self._spellings:
            self._spellings[folder] = {}
            for each in names_in(folder):
                self._spellings[folder].setdefault(_folded(each), set()).add(_composed(each))
        spellings = self._spellings[folder].setdefault(_folded(name), set())
        if spellings and _composed(name) not in spellings and ignores_case(folder):
            return f"this disk takes it for {min(spellings)!r}; rename one of the two on the machine that has both"
        spellings.add(_composed(name))
        return None


def ignores_case(folder: Path) -> bool:
    """Tell whether the disk that holds a folder, which need not exist yet, ignores the case of names."""
    for path in (folder, *folder.parents):
        if path.name != path.name.swapcase() and path.exists():
            other = path.with_name(path.name.swapcase())
            return other.exists() and other.samefile(path)
    return False


def _is_rejected(path: Path, name: str) -> bool:
    if _REJECTED.search(name) or (sys.platform == "win32" and windows.is_reserved_path(name)):
        return True
    try:
        os.lstat(fs.get_temporary_path(next(filter(os.path.isdir, path.parents)) / name))
    except OSError as error:
        return error.errno in (errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)
    return False


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _folded(name: str) -> str:
    return _composed(name).casefold()
