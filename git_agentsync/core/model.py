"""What a session is made of, whichever agent wrote it."""

from msgspec import Struct

MESSAGES = "messages"  # the stream of the conversation, in a session whose first stream only describes it
FILES = "files"  # the stream of whole files, by relative path
DELETED = "deleted"  # the digest of a record that deletes a document
MAX_RECORD = 256 << 20


class Origin(Struct, frozen=True, omit_defaults=True):
    """Where records were read. The paths inside them are relative to these, in that machine's notation."""

    root: str = ""  # the checkout
    directory: str = ""  # the session's own directory, at or below the root
    store: str = ""  # the agent's store
    os: str = ""
    machine: str = ""  # a random id
    hostname: str = ""


UNKNOWN_ORIGIN = Origin()


class Record(Struct, gc=False):
    """An opaque body, and what the merge needs to know about it.

    `id` is unique within its stream and session, and the same on every machine.
    `body` is one JSON value with no newline in it.
    """

    stream: str
    id: str
    body: bytes
    digest: str = ""  # identifies the version, excluding local fields; empty if the record never changes
    time: int = 0  # of this version, in epoch milliseconds; 0 means the time of export
    finished: bool = True
    compaction: bool = False  # it hides the preceding records from the model

    # Set on the way in, never exported.
    origin: Origin = UNKNOWN_ORIGIN
    stale: bool = False  # a compaction that never saw some turns placed before it, and so must not hide them


RecordId = tuple[str, str]  # a record's stream and id
SessionId = tuple[str, str]  # an agent's name and a session's id
