"""File system primitives: owner-only files and directories, atomic writes and inode identity."""

import os
import sys
from pathlib import Path
from typing import BinaryIO
lazy import ctypes

from git_agentsync.util.windows import retry_if_denied

_BUFFER_SIZE = 1 << 18


def make_directory(directory: Path) -> None:
    if not directory.is_dir():
        make_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)


def create_file(path: Path, mode: int = 0o600) -> BinaryIO:
    """Open a new file. Whatever had that name is unlinked first, so a symlink is never followed."""
    make_directory(path.parent)
    path.unlink(missing_ok=True)
    return open(path, "xb", _BUFFER_SIZE, opener=lambda name, flags: os.open(name, flags, mode))


def get_temporary_path(path: Path, suffix: str = "") -> Path:
    """Return the path of a temporary file next to `path`, with a name that no agent reads or deletes."""
    return path.with_name(f".{path.name}{suffix}.agentsync-draft")


def read_file(path: Path) -> bytes:
    """Return the content of `path`, or b"" if there is no such file."""
    try:
        return retry_if_denied(path.read_bytes)
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return b""


def write_file(path: Path, data: bytes, mode: int = 0o600, *, durable: bool = False) -> None:
    """Replace `path` atomically. The temporary file is per process, so concurrent writes do not interleave."""
    temporary_path = get_temporary_path(path, f".{os.getpid()}")
    try:
        with create_file(temporary_path, mode) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        replace_file(temporary_path, path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def replace_file(temporary_path: Path, path: Path) -> None:
    retry_if_denied(lambda: temporary_path.replace(path))


_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX_SIZE, _BIRTH_TIME = 256, slice(80, 92)  # the layout of `struct statx` is the same on every architecture


def get_inode_id(path: Path) -> str:
    """Return a value that changes when `path` is deleted and created again.

    Linux file systems reuse inode numbers at once, so there it includes the birth time, which is zero if unsupported.
    Portable builds of Python lack `os.statx`.
    """
    inode = path.stat().st_ino
    if sys.platform != "linux":
        return str(inode)
    status = ctypes.create_string_buffer(_STATX_SIZE)
    ctypes.CDLL(None).statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, status)
    return f"{inode}:{status.raw[_BIRTH_TIME].hex()}"
