"""Parse and compare paths.

The syntax of a path decides whether it is a Windows one, so paths from any machine parse without I/O. `Roots` compares
local directories by file system identity, regardless of links, letter case, Unicode form and drive letter.
"""

import os
import re
import stat
import sys
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from pathlib import PurePath, PurePosixPath, PureWindowsPath

_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]|\\\\|//[^/]")


@lru_cache(maxsize=256)  # a batch of sessions names the same few directories, and pathlib is slow to parse them
def parse_path(path: str) -> PurePath:
    return PureWindowsPath(path) if _WINDOWS_PATH.match(path) else PurePosixPath(path)


@lru_cache(maxsize=256)
def get_relative_parts(path: str, root: str) -> tuple[str, ...] | None:
    """Return the components of `path` relative to `root`, or None if it is outside `root`."""
    inner, outer = (parse_path(unicodedata.normalize("NFC", text)) for text in (path, root))
    if not root or type(inner) is not type(outer) or ".." in inner.parts or not inner.is_relative_to(outer):
        return None
    return parse_path(path).parts[len(outer.parts) :]


def relocate_path(path: str, old_root: str, new_root: str) -> str | None:
    """Rebase `path` from `old_root` to `new_root`, in the notation of the latter. None if it is outside `old_root`."""
    names = get_relative_parts(path, old_root)
    return None if names is None else str(parse_path(new_root).joinpath(*names))


Location = tuple[str, tuple[str, ...]]  # a root, and the path components relative to it
_MAX_DEPTH = 100  # levels; a deeper path would exhaust the stack


class Roots:
    """Matches directories at or below one of `roots`, or all directories if `roots` is None.

    Each distinct directory and each of its ancestors costs one `lstat`, once.
    """

    def __init__(self, roots: Sequence[str] | None) -> None:
        self._roots = roots
        self._identities: dict[str, tuple[Hashable, bool]] = {}
        self._locations: dict[str, Location | None] = {}
        native = [root for root in reversed(roots or ()) if os.path.isabs(root)]
        self._by_identity = {self._get_identity(path)[0]: root for root in native for path in _list_path_variants(root)}

    def contains(self, directory: str) -> bool:
        return self._roots is None or self.locate(directory) is not None

    def locate(self, directory: str) -> Location | None:
        """Return the innermost root that holds a directory. Neither has to exist any more."""
        if directory not in self._locations:
            self._locations[directory] = None  # ends a loop of links
            self._locations[directory] = self._find_location(directory)
        return self._locations[directory]

    def _find_location(self, directory: str) -> Location | None:
        if not os.path.isabs(directory) or directory.count(os.sep) > _MAX_DEPTH:  # only its notation can tell
            found = [
                (root, names)
                for root in self._roots or ()
                if (names := get_relative_parts(directory, root)) is not None
            ]
            return min(found, key=lambda location: len(location[1]), default=None)
        if (normal := os.path.normpath(directory)) != directory:
            return self.locate(normal)
        identity, is_link = self._get_identity(directory)
        if identity in self._by_identity:
            return self._by_identity[identity], ()
        parent, name = os.path.split(directory)
        # The top of a `subst` drive is a link to a directory on another.
        target = os.path.realpath(directory) if is_link or not name else directory
        if target != directory:
            return self.locate(target)  # also if that leads out of a root, into another project
        ancestor = self.locate(parent) if name else None
        return (ancestor[0], (*ancestor[1], name)) if ancestor else None

    def _get_identity(self, path: str) -> tuple[Hashable, bool]:
        """Return a value that is equal for all notations of a path, and whether the path is a link."""
        if path not in self._identities:
            try:
                status = os.lstat(path)
            except OSError, ValueError:
                status = None
            parent, name = os.path.split(path)
            if status and status.st_ino:
                is_link = stat.S_ISLNK(status.st_mode) or bool(getattr(status, "st_reparse_tag", 0))
                self._identities[path] = (status.st_dev, status.st_ino), is_link
            elif name:
                ancestor = os.path.realpath(parent) if self._get_identity(parent)[1] else parent
                self._identities[path] = (self._get_identity(ancestor)[0], _fold_name(name)), False
            else:
                self._identities[path] = _fold_name(path), False
        return self._identities[path]


def is_same_directory(first: str, second: str) -> bool:
    return first == second or Roots([first]).locate(second) == (first, ())


def apply_drive_mapping(directory: str, example_paths: Iterable[str]) -> str:
    """Rewrite `directory` to use the first `subst` or mapped drive of `example_paths` that leads to it."""
    for drive in dict.fromkeys(parse_path(example).drive for example in example_paths):
        drive_root = f"{drive}\\"
        target = os.path.realpath(drive_root) if drive.endswith(":") else drive_root
        if target.lower() != drive_root.lower() and (mapped_path := relocate_path(directory, target, drive_root)):
            return mapped_path
    return directory


def _list_path_variants(root: str) -> list[str]:
    """Return a root's real path, and its other Unicode forms unless those name another directory."""
    real = os.path.realpath(root)
    others = {unicodedata.normalize("NFC", real), unicodedata.normalize("NFD", real)} - {real}
    return [real, *(path for path in others if not os.path.lexists(path))]


def _fold_name(name: str) -> str:
    """Normalize the name of a deleted directory as this platform's default file system would."""
    name = unicodedata.normalize("NFC", name)
    return name.lower() if sys.platform in ("win32", "darwin") else name
