"""Change the files of an agent's store all together or not at all."""

import filecmp
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

import msgspec

from git_agentsync.errors import AgentsyncError, ConcurrentWrite
from git_agentsync.util import fs
from git_agentsync.util.windows import retry_if_denied

# An addition up to this size is appended with one write. A larger one could be cut short, so it goes through a copy.
_ONE_WRITE = 4 << 20
_CHECKED = 1 << 15  # how much of each end of a written file its checksum covers
_MANIFEST = "files.json"
_UNSAFE_NAME = re.compile(r"\.{0,2}|.*[\\:\x00-\x1f].*", re.DOTALL)
# Tells whether what an agent has added to a file since the import may be lost. The file stands at the addition.
Expendable = Callable[[Path, BinaryIO], bool]


def inside(folder: Path, relative: str) -> Path:
    """Return the path for another machine's `/`-separated name. Refuse one that leaves the folder, or meets a link."""
    path = folder
    for name in relative.split("/"):
        path = path / name
        if _UNSAFE_NAME.fullmatch(name) or path.is_symlink():
            raise AgentsyncError(
                f"the name {relative!r} does not lead to a plain file inside {folder}",
                "nothing was written; if a symlink is in the way, replace it with what it points to",
            )
    return path


class _Step(msgspec.Struct):
    """One file's entry in a journal. Journals outlive upgrades, so fields keep their names."""

    path: str
    action: str  # "write", "append" or "remove"
    old_size: int | None  # None if there was no such file
    old_mtime: int
    new_size: int = 0  # of an append: the size of the addition
    new_mtime: int | None = None
    checksum: int | None = None  # of the bytes that were written; journals of the first release have none


class Change:
    """Collects drafts inside a `with` block and puts them in place at `commit`, the first one named last.

    Name the session's main file first: the agent then never meets a session whose side files are still missing.
    """

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._steps: dict[Path, _Step] = {}
        self._drafts: dict[Path, BinaryIO] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for path, draft in self._drafts.items():
            try:
                draft.close()
            finally:
                fs.get_temporary_path(path).unlink(missing_ok=True)

    def write(self, path: Path) -> BinaryIO:
        """Return a file for the new content. Writing what is already there changes nothing."""
        return self._draft(path, "write")

    def append(self, path: Path) -> BinaryIO:
        """Return a file for what is to be added. Adding nothing changes nothing."""
        return self._draft(path, "append")

    def remove(self, path: Path) -> None:
        self._steps[path] = _step(path, "remove")

    def set_mtime(self, path: Path, nanoseconds: int) -> None:
        self._steps[path].new_mtime = nanoseconds

    def commit(self) -> None:
        for path, draft in self._drafts.items():
            draft.close()
            with fs.get_temporary_path(path).open("rb") as file:
                step = self._steps[path]
                step.new_size = file.seek(0, 2)
                step.checksum = _checksum(file, 0, step.new_size)
        steps = [step for step in reversed(self._steps.values()) if _changes_something(step)]
        steps.sort(key=lambda step: step.action == "remove")  # a file that moves is never in neither place
        if not steps:
            return
        # New files alone are not synced to disk: that is slow, and after a power cut they can be imported again.
        durable = any(step.old_size is not None for step in steps)
        begun = 0
        try:
            self._note(steps, durable)
            if durable:
                sync(fs.get_temporary_path(Path(step.path)) for step in steps if step.action != "remove")
            if not all(map(_is_untouched, steps)):  # as late as can be, since syncing takes a while
                raise ConcurrentWrite
            for step in steps:
                begun += 1
                retry_if_denied(partial(_apply, step))
                if durable:
                    sync([Path(step.path).parent])
        except (OSError, ConcurrentWrite) as error:
            if begun and (isinstance(error, ConcurrentWrite) or _is_held(error, steps[begun - 1])):
                begun -= 1  # that file is not ours to put back
            if begun:
                rollback(self._journal, first=begun)
            # Left behind, it would pass for an import that was cut short, and bar the rollback of the one before.
            shutil.rmtree(self._journal, ignore_errors=True)
            raise

    def _note(self, steps: list[_Step], durable: bool) -> None:
        fs.make_directory(self._journal)
        for number, step in enumerate(steps):
            if step.action != "append" and step.old_size is not None:
                concatenate([Path(step.path)], self._journal / str(number))
        fs.write_file(self._journal / _MANIFEST, msgspec.json.encode(steps), durable=durable)
        if durable:
            sync([self._journal, self._journal.parent])

    def _draft(self, path: Path, action: str) -> BinaryIO:
        if path in self._drafts:
            self._drafts[path].close()
        self._steps[path] = _step(path, action)
        self._drafts[path] = fs.create_file(fs.get_temporary_path(path))
        return self._drafts[path]


def _step(path: Path, action: str) -> _Step:
    try:
        status = path.stat()
    except FileNotFoundError:
        return _Step(str(path), action, None, 0)
    return _Step(str(path), action, status.st_size, status.st_mtime_ns)


def _is_untouched(step: _Step) -> bool:
    now = _step(Path(step.path), step.action)
    return (now.old_size, now.old_mtime) == (step.old_size, step.old_mtime)


def _is_held(error: Exception, step: _Step) -> bool:
    return isinstance(error, PermissionError) and _is_untouched(step)


def _changes_something(step: _Step) -> bool:
    if step.action == "remove":
        return step.old_size is not None
    if step.action == "append":
        return step.new_size > 0
    draft = fs.get_temporary_path(Path(step.path))
    return step.old_size != step.new_size or not filecmp.cmp(step.path, draft, shallow=False)


def _apply(step: _Step) -> None:
    path = Path(step.path)
    draft = fs.get_temporary_path(path)
    if not _is_untouched(step):  # the program that held it up may have been the agent
        raise ConcurrentWrite
    if step.action == "remove":
        path.unlink()
        return
    if step.action == "append" and step.old_size is not None:
        if step.new_size <= _ONE_WRITE:
            with path.open("ab") as file:
                file.write(draft.read_bytes())
            sync([draft := path])
        else:
            draft = concatenate([path, draft], fs.get_temporary_path(draft))
    if step.new_mtime is not None:
        os.utime(draft, ns=(step.new_mtime, step.new_mtime))
    if draft != path:
        draft.replace(path)


def concatenate(sources: Iterable[Path], target: Path) -> Path:
    """Copy files into a new one, and sync it to disk."""
    try:
        with fs.create_file(target) as whole:
            for source in sources:
                with source.open("rb") as part:
                    shutil.copyfileobj(part, whole)
        sync([target])
    except OSError:
        target.unlink(missing_ok=True)
        raise
    return target


def sync(paths: Iterable[Path]) -> None:
    """Wait until files, or the names in folders, are on disk. Windows and some network disks cannot sync a folder."""
    for path in paths:
        if not path.is_dir():
            with retry_if_denied(partial(path.open, "rb+")) as file:
                os.fsync(file.fileno())
        elif sys.platform != "win32":
            descriptor = os.open(path, os.O_RDONLY)
            with suppress(OSError):
                os.fsync(descriptor)
            os.close(descriptor)


def _checksum(file: BinaryIO, start: int, size: int) -> int:
    file.seek(start)
    head = zlib.crc32(file.read(min(size, _CHECKED)))
    file.seek(start + max(0, size - _CHECKED))
    return zlib.crc32(file.read(min(size, _CHECKED)), head)


def _noted(journal: Path) -> list[_Step]:
    manifest = journal / _MANIFEST
    return msgspec.json.decode(manifest.read_bytes(), type=list[_Step]) if manifest.exists() else []


def preview(journal: Path) -> list[str]:
    lines = []
    for step in reversed(_noted(journal)):
        if step.action == "remove":
            lines.append(f"{step.path}: removed")
        elif step.old_size is None:
            lines.append(f"{step.path}: created, {step.new_size:,} bytes")
        elif step.action == "append":
            lines.append(f"{step.path}: {step.new_size:,} bytes appended")
        else:
            lines.append(f"{step.path}: rewritten, {step.old_size:,} to {step.new_size:,} bytes")
    return lines


def rollback(journal: Path, expendable: Expendable = lambda path, added: False, first: int | None = None) -> None:
    """Put every noted file back, or the `first` so many, with its old mtime. It is safe to repeat.

    Raises if that would lose anything written since the import, other than additions that are `expendable`.
    """
    steps = list(enumerate(_noted(journal)[:first]))
    for number, step in steps:  # so that a refusal changes nothing
        _require_unchanged(journal, number, step, expendable)
    for number, step in reversed(steps):
        path = Path(step.path)
        restores = step.action != "append" and step.old_size is not None
        draft = concatenate([journal / str(number)], fs.get_temporary_path(path)) if restores else None
        try:
            _require_unchanged(journal, number, step, expendable)
            if step.old_size is None:
                path.unlink(missing_ok=True)
                continue
            if draft:
                fs.replace_file(draft, path)
            elif path.stat().st_size > step.old_size:
                os.truncate(path, step.old_size)
        finally:
            fs.get_temporary_path(path).unlink(missing_ok=True)
        os.utime(path, ns=(step.old_mtime, step.old_mtime))
        sync([path, path.parent])


def _require_unchanged(journal: Path, number: int, step: _Step, expendable: Expendable) -> None:
    """Raise unless a file is as the import found or left it, or somewhere in between."""
    path, saved = Path(step.path), journal / str(number)
    if not os.path.lexists(path) or (saved.exists() and filecmp.cmp(path, saved, shallow=False)):
        return
    start = (step.old_size or 0) if step.action == "append" else 0
    with path.open("rb") as file:
        status, end = os.fstat(file.fileno()), start + step.new_size
        if step.action == "remove" or path.is_symlink():
            intact = False
        elif status.st_size < end:  # an append that was never made, was undone, or was cut short within a line
            file.seek(max(0, status.st_size - 1))
            intact = 0 < start <= status.st_size and (status.st_size == start or file.read(1) != b"\n")
        else:
            intact = step.checksum in (None, _checksum(file, start, step.new_size))
            if status.st_size == end and not start and (step.checksum is None or end > 2 * _CHECKED):
                # Only its time can show an edit that keeps the size, in a part that no checksum covers.
                intact = intact and status.st_mtime <= (journal / _MANIFEST).stat().st_mtime + 2
        file.seek(end)
        if not intact or (status.st_size > end and not expendable(path, file)):
            raise AgentsyncError(
                f"{path} has changed since the import",
                "the import is not rolled back, as that change would go too; use the agent's own rewind instead",
            )
