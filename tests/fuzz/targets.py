"""The parsers of untrusted bytes, each with a valid input. Any input must parse or raise an AgentsyncError."""

import contextlib
import hashlib
import io
import json
from pathlib import Path
from unittest import mock

from git_agentsync.core import segments
from git_agentsync.core.codec import MemorySegments, SegmentReader
from git_agentsync.crypto import cipher, kdf, portable
from git_agentsync.crypto.keyfile import KeyFile
from git_agentsync.errors import AgentsyncError
from git_agentsync.git import pktline

VECTORS = json.loads((Path(__file__).parents[1] / "format/frozen/vectors.json").read_bytes())
KEY = cipher.DataKey(bytes.fromhex(VECTORS["key"]))
PATH, PLAINTEXT = VECTORS["path"], VECTORS["plaintext"].encode()


def without_argon2():
    """Derive one fixed key at once. Argon2 would allow only a few inputs a second."""
    return mock.patch.object(kdf, "derive_key", lambda passphrase, salt, cost: bytes(32))


def blob(data):
    KEY.read_header_line(PATH, data)
    KEY.open_segment(PATH, data)


def key_file(data):
    file = KeyFile(data)
    file.retires(KEY)
    file.is_signed_by(KEY)
    with without_argon2():
        file.open("")


def segment(data):
    store = MemorySegments([data])
    list(SegmentReader(store, store.build_graph()).read_merged())


def with_references():
    span = segments.Span(2, 5, hashlib.sha256(b"large").hexdigest())
    header = segments.decode_header(PLAINTEXT)
    header.holds = header.refers = [span.hash]
    envelopes = [segments.Envelope("log", "1", holds=(span,)), segments.Envelope("log", "2", refers=(span,))]
    return segments.encode(segments.Segment(header, envelopes, [b'["large"]', b'[""]']))


def packets(data):
    with contextlib.suppress(EOFError):
        pktline.read_fields(io.BytesIO(data))


def portable_file(data):
    with without_argon2():
        _, plaintexts = portable.unpack(data, str)
    for plaintext in plaintexts:
        segments.decode(plaintext)


with without_argon2():
    TARGETS = {
        "blob": (blob, [bytes.fromhex(VECTORS["blob"])]),
        "key-file": (key_file, [json.dumps(VECTORS["keyFile"]).encode()]),
        "segment": (segment, [PLAINTEXT, PLAINTEXT.replace(b'{"c":', b'{"part":2,"parts":2,"c":')]),
        "values": (segment, [with_references()]),
        "packets": (packets, [b"0013command=smudge\n000fpathname=a\n0000"]),
        "portable": (portable_file, [portable.pack("a", "s", "", [PLAINTEXT], each) for each in (None, "")]),
    }


def check(target, data):
    try:
        TARGETS[target][0](data)
    except AgentsyncError as error:
        assert error.cause and error.hint
