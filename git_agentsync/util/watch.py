"""Detect changes to files and directories from their metadata."""

import os
import stat
import time
import zlib
from collections.abc import Iterable

MTIME_RESOLUTION = 2  # seconds; a directory that changed more recently could change again without getting a new time
_WAL_INDEX_HEADER = 48  # bytes


class UnreliableFingerprint(Exception):
    """A change could go unnoticed."""


def make_tree_path(*names: str | os.PathLike[str]) -> str:
    """Return a path with a trailing separator, which `compute_fingerprint` scans recursively."""
    return os.path.join(*names, "")


def list_database_paths(path: str | os.PathLike[str]) -> list[str]:
    """Return the files that change on a commit to the SQLite database at `path`."""
    return [os.fspath(path), f"{os.path.realpath(path)}-shm"]


def get_change_token(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def compute_fingerprint(paths: Iterable[str]) -> int:
    """Return a checksum that changes when a file in `paths` or the entry list of a directory in `paths` does.

    Raise UnreliableFingerprint or OSError if a change could be missed.
    """
    metadata: list[object] = []
    for path in paths:
        _collect_metadata(path.removesuffix(os.sep), path.endswith(os.sep), metadata)
    return zlib.crc32(ascii(metadata).encode())


def _collect_metadata(path: str, is_tree: bool, metadata: list[object]) -> None:
    try:
        status = os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        metadata.append(None)
        return
    if path.endswith("-shm"):  # it counts the commits, while on Windows an open log keeps its time
        with open(path, "rb") as file:
            metadata.append(file.read(_WAL_INDEX_HEADER))
    elif not stat.S_ISDIR(status.st_mode):
        metadata.append(get_change_token(status))
    elif is_tree:
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink() and entry.is_dir():  # it could lead anywhere, or in a circle
                    raise UnreliableFingerprint
                metadata.append(entry.name)
                _collect_metadata(entry.path, True, metadata)
    elif status.st_mtime < time.time() - MTIME_RESOLUTION:
        metadata.append(get_change_token(status))
    else:
        metadata.append(os.listdir(path))
