"""The interface through which an adapter parses and rewrites the lines of its log, and helpers to implement it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from git_agentsync.adapters.common import storepaths
from git_agentsync.core.events import Event
from git_agentsync.core.model import Origin, Record
from git_agentsync.core.session import Place
from git_agentsync.util import clock, paths, rawjson

LOG = "log"  # the stream of a session's main log; a sub-agent's stream is the name of its file
REMOVE = object()
_decode_members = Decoder(dict[str, Raw]).decode
_decode_value = json.JSONDecoder().raw_decode
_BEFORE_NAME = re.compile(r"\s*[{,]?\s*")
_BEFORE_VALUE = re.compile(r"\s*:\s*")


class Relocation:
    """Maps the paths in a session's records from `origin` to `place`. `log` is its main log in `store`."""

    def __init__(self, origin: Origin, source_id: str, place: Place, store: Path, log: Path) -> None:
        self.origin, self.source_id, self.place, self.store, self.log = origin, source_id, place, store, log

    def map_directory(self, path: str) -> str:
        """Return the local equivalent of the working directory `path`.

        A path outside the session's directory maps to that directory, because agents list a session by its directory.
        """
        return paths.relocate_path(path, self.origin.directory, self.place.directory) or self.place.directory

    def references_store(self, raw: bytes) -> bool:
        return storepaths.occurs(self.origin.store, raw)

    def rewrite_store_paths(self, raw: bytes, map_path: Callable[[list[str]], Path | None]) -> bytes:
        """Rewrite each path into the origin's store. `map_path` maps its store-relative components, or returns None."""
        return storepaths.rewritten(raw, self.origin.store, map_path)


class Kind(Enum):
    PROMPT = auto()  # starts a turn
    REPLY = auto()  # the model's message, or one block of it
    RESULT = auto()  # a tool result
    COMPACTION = auto()  # hides the earlier lines from the model
    NOTE = auto()  # any other node of the chain
    AUXILIARY = auto()  # synced, but not a node of the chain: a header, a progress report
    LOCAL = auto()  # neither exported nor imported: permissions, stored system prompts, bookkeeping


# Attribute lookup on an enum is measurably slow in code that runs for each line.
PROMPT, REPLY, RESULT, COMPACTION, NOTE, AUXILIARY, LOCAL = Kind


class Line(Struct, gc=False):
    """The parsed metadata of one line. A line without an id is not synced, regardless of its kind."""

    kind: Kind
    id: str | None = None  # unique within the log, and the same on every machine
    parent: str | None = None  # the parent line's id
    private: bool = False  # it has fields that `Format.scrub` removes
    message_id: str | None = None  # shared by the lines of a model message that spans several
    calls: Sequence[str] = ()  # the ids of the tool calls that it makes
    answered_calls: Sequence[str] = ()  # the ids of the tool calls that it answers
    ends_turn: bool = False  # of a reply: the model has finished
    kept_ids: Sequence[str] = ()  # of a compaction: earlier lines that the agent moves after the next line, its summary
    first_kept_id: str | None = None  # of a compaction: the first of the earlier lines that the model is still sent
    label: tuple[str, Any] | None = None  # the name and value of a last-writer-wins label, such as the title
    leaf: str | None = None  # the agent resumes from this line, or from its last descendant
    pinned: bool = False  # with `leaf`: only descendants that are written later count
    rewind: bool = False  # marks that the current turn replaced earlier ones; the marker must not be synced
    truncation: bool = False  # marks that a rewind truncated the log; the line has an id, and is synced
    foreign: bool = False  # another program may have written it, so a branch that it starts is not a rewind
    placeholder: bool = False  # written by `Format.build_placeholder`
    imported: bool = False  # written by `Format.build_trailer` after an import into an existing log
    old_leaf: str | None = None  # with `imported`, if the format has a separator: the leaf before that import


class Format(ABC):
    """Describes the lines of a linear or parent-linked log. `raw` is always one line, without its newline."""

    linked = True  # False: each line's parent is the previous line, and `Line.parent` is ignored
    # False: a line whose parent is not the leaf implies a rewind, except directly after an import, which a running
    # agent has not loaded, and where corruption explains it. See `Tree._is_rewind`.
    marks_rewinds = True

    @abstractmethod
    def parse(self, raw: bytes, is_main: bool) -> Line | None:
        """Parse a line of the main log or a sub-agent's. Return None if it is truncated or not a JSON object."""

    @abstractmethod
    def localize(self, raw: bytes, relocation: Relocation) -> bytes:
        """Rewrite the session id and structural paths in an imported line. Message content keeps its bytes."""

    def set_parent(self, raw: bytes, parent: str | None) -> bytes:
        """Set a line's parent id, or make it the root if `parent` is None. A linked format must override this."""
        return raw

    def scrub(self, raw: bytes) -> bytes:
        """Remove the fields that must not be synced from a private line. Called on export and on import."""
        return raw

    def scrub_file(self, name: str, content: bytes) -> bytes:
        """Remove the data that must not be synced from a side file. Called on export and on import."""
        return content

    def set_compaction_parent(self, raw: bytes, parent: str | None, present_ids: Container[str]) -> bytes:
        """Set a compaction's parent id. Of the lines that it references, only `present_ids` are in this log."""
        return self.set_parent(raw, parent)

    def set_first_kept(self, raw: bytes, first_id: str) -> bytes:
        """Set a compaction's `first_kept_id`. Called if the line that it references is LOCAL."""
        return raw

    def demote_compaction(self, raw: bytes, parent: str | None) -> bytes | None:
        """Convert a compaction to a child of `parent` that hides nothing. Return None to omit it."""
        return None

    def build_placeholder(self, call_ids: Sequence[str], parent: str | None) -> bytes | None:
        """Return a LOCAL line with results for the unanswered `call_ids`, if the agent would otherwise omit the calls.

        Called when a merge appends another branch after such calls. The line is removed if their results are imported.
        """
        return None

    def build_separator(self, parent: str) -> bytes | None:
        """Return a LOCAL line to insert between the old leaf and imported lines, if the format does not mark rewinds.

        An undo of those lines then branches from the separator, while an agent that never loaded them branches from the
        old leaf.
        """
        return None

    def build_trailer(self, session_id: str, leaf: str | None, old_leaf: str | None) -> Iterable[bytes]:
        """Return the lines that end an import and make the agent resume from `leaf`, which may not be the last line.

        `old_leaf` is the leaf before the import. If it is set, a linked format must return a LOCAL line that parses as
        `imported`. Otherwise, turns that a merge detached from the chain would be exported again.
        """
        return ()

    def build_label_lines(self, session_id: str, labels: Mapping[str, Any], leaf: str | None) -> Iterable[bytes]:
        """Return the lines that store `labels`. One that has an id must be LOCAL and a child of `leaf`."""
        return ()


def edit_line(line: bytes, **changes: object) -> bytes:
    """Return `line` with top-level fields set, or removed if their value is REMOVE. Other values keep their bytes."""
    try:
        members = _decode_members(line)
    except ValueError, RecursionError:
        members = _decode_members_leniently(line)
    for name, value in changes.items():
        if value is REMOVE:
            members.pop(name, None)
        else:
            members[name] = Raw(rawjson.dumps(value))
    try:
        return encode(members)
    except UnicodeEncodeError:  # a name has a lone surrogate
        return b"{%s}" % b",".join(b"%s:%s" % (rawjson.dumps(name), bytes(value)) for name, value in members.items())


def _decode_members_leniently(line: bytes) -> dict[str, Raw]:
    """Split a line that msgspec rejects, such as one with a lone surrogate, into its undecoded members."""
    text = line.decode("utf-8", "surrogateescape")
    members, position = {}, 0
    while text[position := _skip_pattern(_BEFORE_NAME, text, position)] != "}":
        name, position = _decode_value(text, position)
        start = _skip_pattern(_BEFORE_VALUE, text, position)
        _, position = _decode_value(text, start)
        members[name] = Raw(text[start:position].encode("utf-8", "surrogateescape"))
    return members


def _skip_pattern(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def read_line_events(
    records: Iterable[Record], parse_events: Callable[[dict[str, Any]], Iterable[Event]]
) -> Iterator[Event]:
    """Yield the events of each main log line, with its `timestamp` and origin. Stale compactions are skipped."""
    for record in records:
        if record.stream == LOG and not record.stale:
            line = rawjson.parse_object(record.body) or {}
            for event in parse_events(line):
                event.time, event.origin = clock.parse_timestamp(line.get("timestamp")), record.origin
                yield event
