"""The plaintext of a segment: a header line, a line of envelopes, then one line for each body.

docs/format.md is the specification.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from git_agentsync.core.model import MAX_RECORD, UNKNOWN_ORIGIN, Origin, RecordId
from git_agentsync.errors import Damaged, TooNew

FORMAT = "agentsync-segment"
VERSION = 1  # of every segment that uses no later feature
WITH_REFERENCES = 2
WITH_DELETIONS = 3  # the highest version that this release reads
TARGET_SIZE = 4 << 20
PART_SIZE = 3 << 20  # TARGET_SIZE once in base64


class Header(Struct, kw_only=True, omit_defaults=True, gc=False):
    format: str
    version: int | None = None
    project: str
    agent: str
    session: str
    time: int = 0  # of the export
    origin: Origin = UNKNOWN_ORIGIN
    title: str = ""
    updated: int = 0  # when the conversation last moved
    size: int = 0  # of the bodies, with the values that they refer to
    file_size: int = 0  # of the stored bodies that are side files
    parents: list[str] = field(default_factory=list)
    dropped: list[RecordId] = field(default_factory=list)
    restored: list[RecordId] = field(default_factory=list)
    unfinished: bool = False
    conversation: bool = True
    archived: bool = False
    alias: str = ""
    pruned: list[str] = field(default_factory=list)
    tombstone: str = ""  # "prune" or "forget"
    ends: list[RecordId] = field(default_factory=list)  # of a prune: each segment's last record in each stream
    branch: str = ""  # these three describe the checkout at the time of the export
    commit: str = ""
    uncommitted: int = 0  # files
    last_prompt: str = ""  # one short line
    running: bool = False  # the turn was still running
    holds: list[str] = field(default_factory=list)  # the hashes of the large values in the bodies
    refers: list[str] = field(default_factory=list)  # and of those that were taken out of them
    original: str = ""  # the segment under a retired key that this is a copy of
    stale: bool = False  # its compactions were made on a copy that had lost turns, and so hide nothing


class Span(Struct, array_like=True, frozen=True, gc=False):
    """The offset and size of a large value in a stored body, or of the gap where it was removed."""

    at: Annotated[int, Meta(ge=0)]
    size: Annotated[int, Meta(ge=0)]
    hash: str


class Envelope(Struct, omit_defaults=True, gc=False):
    stream: str = field(name="c")
    id: str
    digest: str = ""
    time: int = 0
    finished: bool = True
    compaction: bool = False
    part: int = 1
    parts: int = 1
    holds: tuple[Span, ...] = ()
    refers: tuple[Span, ...] = ()

    @property
    def record(self) -> RecordId:
        return self.stream, self.id


Envelopes = Mapping[str, Sequence[Envelope]]  # by the name of their segment


class Segment(Struct):
    header: Header
    envelopes: list[Envelope]
    bodies: list[bytes]


class _Versioned(Struct):
    version: int | None = None


def encode(segment: Segment) -> bytes:
    head = msgspec.json.encode(segment.header), msgspec.json.encode(segment.envelopes)
    return b"\n".join([*head, *segment.bodies, b""])


def decode_header(plaintext: bytes) -> Header:
    """Decode a segment's header. The first line of the plaintext is enough."""
    line = plaintext[: plaintext.find(b"\n") + 1]
    version = _decode_json(line, _Versioned).version or VERSION
    if version > WITH_DELETIONS:
        raise TooNew("a segment", version)
    header = _decode_json(line, Header)
    if header.format != FORMAT:
        raise Damaged("it is not a segment")
    return header


def decode(plaintext: bytes) -> Segment:
    header = decode_header(plaintext)
    lines, start = [], 0
    while (end := plaintext.find(b"\n", start)) >= 0:  # three times as fast as `split`
        lines.append(plaintext[start:end])
        start = end + 1
    if len(lines) < 2 or start != len(plaintext):
        raise Damaged("a segment is cut short")
    envelopes = _decode_json(lines[1], list[Envelope])
    if len(envelopes) != len(lines) - 2:
        raise Damaged("a segment's envelopes do not match its bodies")
    if not all(1 <= envelope.part <= envelope.parts <= MAX_RECORD for envelope in envelopes):
        raise Damaged("a segment numbers its parts wrongly")
    return Segment(header, envelopes, lines[2:])


def _decode_json[T](line: bytes, value_type: type[T]) -> T:
    try:
        return msgspec.json.decode(line, type=value_type)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"a segment is malformed ({type(error).__name__})") from None
