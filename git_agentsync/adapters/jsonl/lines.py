"""Read a JSON Lines log that may be truncated anywhere or have a BOM or CRLF, and track the offset that was read."""

import os
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from git_agentsync.core.model import MAX_RECORD, Record
from git_agentsync.core.session import Cursor
from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.util import rawjson

_PADDING = b" \t\r\n\x00"
_CHECKSUM_WINDOW = 4096
_SAMPLE_SIZE = 1 << 16


def read_lines(file: BinaryIO, offset: int = 0) -> Iterator[tuple[int, int, bytes]]:
    """Yield the start offset, end offset and content of each line. The position of `file` must be `offset`.

    The content may be invalid JSON. Do not count a line that fails to parse as read: it may be partially written.
    """
    while raw := file.readline(MAX_RECORD + 1):
        if len(raw) > MAX_RECORD:
            raise AgentsyncError(
                f"a line is longer than {MAX_RECORD >> 20} MiB", "shorten that line, or ignore the session"
            )
        start, offset = offset, offset + len(raw)
        if line := strip_line(raw):
            yield start, offset, line


def read_head_and_tail(path: str) -> list[dict[str, Any]]:
    """Return the JSON objects in about the first and the last 64 KiB of a log. Raise if it has lines but no object."""
    with open(path, "rb") as file:
        raw_lines = file.readlines(_SAMPLE_SIZE)
        file.seek(max(file.tell(), os.fstat(file.fileno()).st_size - _SAMPLE_SIZE))
        raw_lines += file.readlines()
    objects = [value for raw in raw_lines if (value := rawjson.parse_object(strip_line(raw))) is not None]
    if not objects and any(raw.endswith(b"\n") and strip_line(raw) for raw in raw_lines):
        raise Damaged(f"no line of {path} is a JSON object", "restore the file from a backup, or remove it")
    return objects


def read_backwards(path: str, stream: str) -> Iterator[Record]:
    """Yield each line that is a JSON object as a record with no id, the last one first."""
    with open(path, "rb") as file:
        end, size = file.seek(0, 2), 1 << 16
        while end and size <= 2 * MAX_RECORD:
            start = file.seek(max(0, end - size))
            raw_lines = file.read(end - start).split(b"\n")
            end, size = start + len(raw_lines.pop(0)) if start else 0, size * 2
            yield from (
                Record(stream, "", line) for line in map(strip_line, raw_lines[::-1]) if rawjson.parse_object(line)
            )


def strip_line(raw: bytes) -> bytes:
    return raw.removeprefix(b"\xef\xbb\xbf").strip(_PADDING)


def compute_checksum(file: BinaryIO, offset: int) -> int:
    """Return a CRC of both ends of the first `offset` bytes. A rewrite or truncation changes it, an append does not."""
    file.seek(0)
    head = file.read(min(offset, _CHECKSUM_WINDOW))
    file.seek(max(0, offset - _CHECKSUM_WINDOW))
    return zlib.crc32(head + file.read(min(offset, _CHECKSUM_WINDOW)))


def get_missing_newline(file: BinaryIO) -> bytes:
    """Return the newline that must be written before a line is appended to `file`, if it lacks a final one."""
    file.seek(max(0, file.seek(0, 2) - 1))
    return b"" if file.read(1) in (b"", b"\n") else b"\n"


class Offset(Struct):
    """The length and checksum of the part of a log that was read. A subclass adds the state needed to continue."""

    offset: int = 0
    checksum: int = 0

    def matches(self, file: BinaryIO) -> bool:
        """Return whether `file` still starts with the bytes that were read."""
        return 0 <= self.offset <= file.seek(0, 2) and compute_checksum(file, self.offset) == self.checksum


def load_cursor[T](cursor: Cursor, cursor_type: type[T]) -> T | None:
    """Convert `cursor` to `cursor_type`. Return None, which requires a full read, if it has another shape."""
    try:
        return msgspec.convert(cursor, cursor_type)
    except msgspec.ValidationError:
        return None
