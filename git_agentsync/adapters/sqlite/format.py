"""A message with its parts, its ids, and the body of the record that carries it.

A body is the JSON array `[head, message, part, ...]`. The parts are the agent's own bytes, and a tab follows each comma
between the items, so that a body can be split without parsing them. Parts are synced with their message because an undo
leaves no trace of which parts a removed message had.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct, field

from git_agentsync.adapters.common import storepaths
from git_agentsync.core import model
from git_agentsync.errors import Damaged
from git_agentsync.util import paths, rawjson

SESSIONS = "sessions"
MESSAGES = model.MESSAGES
TODOS = "todos"
MAIN = "main"  # an alias for the listed session's id, which differs in a copy

_COMPACT_JSON = re.compile(rb'\{"[^"]*":\S')  # how JavaScript's JSON starts

_BACKDATED = re.compile(r"\Amsg_[0-9a-f]{12}_was_")
_TIMESTAMPED_ID = re.compile(r"msg_[0-9a-f]{12}[0-9A-Za-z]*")
_TAIL_START_ID = re.compile(rb'(?<="tail_start_id":")\w+')


class Part(Struct, gc=False):
    row: dict[str, Any]
    data: bytes
    kind: Any
    unanswered: bool  # a tool call that has no result


class Message(Struct, gc=False):
    row: dict[str, Any]
    data: dict[str, Any]
    parts: list[Part]

    @property
    def from_assistant(self) -> bool:
        return self.data.get("role") == "assistant"

    @property
    def finished(self) -> bool:
        return not self.from_assistant or "completed" in rawjson.as_dict(self.data.get("time"))


class Head(Struct, omit_defaults=True, gc=False):
    row: dict[str, Any]  # the synced columns
    session: str = MAIN  # that of a message, or the parent of a session
    schema: int = 0  # the last migration of the database that it was read from
    parts: list[dict[str, Any]] = field(default_factory=list)
    directory: str = field(default="", name="folder")  # the source's side file directory, if a part refers to it


class _State(Struct, gc=False):
    status: Any = None


class _PartFields(Struct, gc=False):
    type: Any = None
    state: _State | str | None = None


_decode_part_fields = msgspec.json.Decoder(_PartFields).decode
decode_head = msgspec.json.Decoder(Head).decode


def parse_object(data: bytes) -> dict[str, Any]:
    """Return a row's JSON object. Raise ValueError if it is anything else."""
    if (value := rawjson.parse_object(data)) is None:
        raise ValueError("not an object")
    return value


def parse_part(row: dict[str, Any], data: bytes) -> Part:
    """Return a part as compact JSON, so that spacing changes no digest. Raise ValueError if it is not an object."""
    if not _COMPACT_JSON.match(data) or b"\n" in data or b"\t" in data:
        data = rawjson.dumps(parse_object(data))
    try:
        fields = _decode_part_fields(data)
        kind, status = fields.type, getattr(fields.state, "status", None)
    except ValueError, RecursionError:
        value = parse_object(data)
        kind, status = value.get("type"), rawjson.as_dict(value.get("state")).get("status")
    return Part(row, data, kind, kind == "tool" and status in ("pending", "running"))


def encode_message(message: Message, session: str = MAIN, schema: int = 0, directory: str = "") -> bytes:
    head = rawjson.dumps(Head(message.row, session, schema, [part.row for part in message.parts], directory))
    return b"[%s]" % b",\t".join([head, rawjson.dumps(message.data), *(part.data for part in message.parts)])


def decode_message(body: bytes) -> tuple[Head, Message]:
    try:
        first, data, *items = body.split(b"\t")  # three times as fast as splitting at two bytes
        head = decode_head(first[1:-1])
        parts = [parse_part(row, item[:-1]) for row, item in zip(head.parts, items, strict=True)]
        return head, Message(head.row, parse_object(data[:-1]), parts)
    except ValueError:
        raise Damaged("one of its messages is malformed") from None


class SidePaths:
    """Finds the paths of side files in a part's JSON, as spelled on the machine that keeps them in `directory`."""

    def __init__(self, directory: str, side_directories: tuple[str, ...]) -> None:
        self.directory = directory
        self._escaped = storepaths.escaped(directory)
        alternatives = b"|".join(re.escape(name.encode()) for name in side_directories)
        names = b"((?:%s)(?:%s)+)" % (alternatives, storepaths.STEP)
        self._pattern = re.compile(re.escape(self._escaped) + storepaths.SEPARATOR + names)

    def occur_in(self, data: bytes) -> bool:
        return self._escaped in data

    def find_names(self, data: bytes) -> Iterator[str]:
        """Yield the `/`-separated name of each file, relative to `directory`."""
        return map(_get_file_name, self._pattern.finditer(data))

    def relocate(self, data: bytes, directory: str) -> bytes:
        """Return `data` with each path rewritten to the same file under `directory`."""
        if not self.occur_in(data):
            return data
        return self._pattern.sub(
            lambda match: storepaths.escaped(paths.parse_path(directory) / _get_file_name(match)), data
        )


get_side_paths = cache(SidePaths)


def _get_file_name(match: re.Match[bytes]) -> str:
    return "/".join(storepaths.names(match[1]))


def format_id_time(timestamp: int) -> str:
    """Return the hexadecimal prefix of an id that OpenCode generates at `timestamp`."""
    return f"{timestamp * 0x1000 % (1 << 48):012x}"


def get_original_id(message_id: str) -> str:
    """Return the id under which a stored message is synced."""
    return _BACKDATED.sub("msg_", message_id)


class Backdater:
    """Chooses the ids under which one import stores messages. A message that is already stored keeps its id.

    An id starts with its creation time, and some agents hide a prompt whose id is above the newest one's. So a message
    from the future gets an id that starts with the import time and ends with its synced id. That sorts between the
    earlier messages and the next prompt, and an export can reverse it.
    """

    def __init__(self, stored: Iterable[str], now: int) -> None:
        self._ids = {get_original_id(message_id): message_id for message_id in stored}
        self._present, self._past = f"msg_{format_id_time(now)}", f"msg_{format_id_time(now - 1)}_was_"

    def __call__(self, message_id: str) -> str:
        if message_id in self._ids:
            return self._ids[message_id]
        is_ahead = message_id > self._present and _TIMESTAMPED_ID.fullmatch(message_id)
        return self._past + message_id.removeprefix("msg_") if is_ahead else message_id


def rewrite_references(message: Message, rename: Callable[[str], str]) -> None:
    """Apply `rename` to the ids in `message`: a step's prompt, and the first message that a compaction keeps."""
    if isinstance(parent := message.data.get("parentID"), str):
        message.data["parentID"] = rename(parent)
    for part in message.parts:
        if part.kind == "compaction":
            part.data = _TAIL_START_ID.sub(lambda match: rename(match[0].decode()).encode(), part.data)
