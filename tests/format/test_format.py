"""The stored format. What is in frozen/ never changes, and every release must open it.

The reader in this file is written from docs/format.md, and shares no code with the product.
"""

import base64
import hashlib
import hmac
import json
from compression import zstd
from pathlib import Path

import pytest
from argon2.low_level import Type, hash_secret_raw
from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_decrypt as decrypt

from git_agentsync import errors
from git_agentsync.adapters import ADAPTERS
from git_agentsync.core import layout, segments
from git_agentsync.core.codec import MemorySegments, SegmentReader
from git_agentsync.crypto import cipher
from git_agentsync.crypto.keyfile import KeyFile
from tests.support.machines import Machine
from tests.support.simulators import simulator

FROZEN = Path(__file__).with_name("frozen")
VECTORS = json.loads((FROZEN / "vectors.json").read_bytes())
SECRET, PASSPHRASE = bytes.fromhex(VECTORS["key"]), VECTORS["passphrase"]
KEY = cipher.DataKey(SECRET)
PATH, BLOB, PLAINTEXT = VECTORS["path"], bytes.fromhex(VECTORS["blob"]), VECTORS["plaintext"].encode()
KEY_FILE = json.dumps(VECTORS["keyFile"]).encode()
VALUES = json.loads((FROZEN / "values.json").read_bytes())


def compute_mac(purpose, message):
    return hmac.digest(hmac.digest(SECRET, b"agentsync v1 " + purpose, "sha256"), message, "sha256")


def encode_canonical(fields, *left_out):
    return json.dumps(
        {k: v for k, v in fields.items() if k not in left_out}, sort_keys=True, separators=(",", ":")
    ).encode()


def test_a_second_reader_opens_the_key_file():
    fields = VECTORS["keyFile"]
    salt, nonce, wrapped = (base64.b64decode(fields[name]) for name in ("salt", "nonce", "wrapped"))
    assert fields["kdfParams"] == {"memoryKib": 65536, "passes": 3, "lanes": 1}
    wrapping = hash_secret_raw(PASSPHRASE.encode(), salt, 3, 65536, 1, 32, Type.ID)
    assert decrypt(wrapped, encode_canonical(fields, "wrapped", "notices", "mac"), nonce, wrapping)[:32] == SECRET
    assert fields["mac"] == compute_mac(b"key file", encode_canonical(fields, "mac")).hex()
    assert fields["id"] == hmac.digest(SECRET, b"agentsync v1 id", "sha256")[:8].hex()


def open_segment(path, blob):
    assert blob[:17] == b"\0AGSYNC\x01S" + bytes.fromhex(VECTORS["keyFile"]["id"])
    associated, nonce = blob[:17] + path.encode(), blob[17:41]
    frame = decrypt(blob[41:], associated, nonce, hmac.digest(SECRET, b"agentsync v1 data", "sha256"))
    assert nonce == compute_mac(b"nonce", len(associated).to_bytes(8, "big") + associated + frame)[:24]
    plaintext = zstd.decompress(frame)
    name = compute_mac(b"name", plaintext)[:16]
    assert f".agent_sync/sessions/{name[0] >> 2:02x}/{name.hex()}.jsonl" == path
    return plaintext


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("blob", [BLOB, KEY.seal(cipher.SEGMENT, PATH, PLAINTEXT)], ids=["frozen", "written now"])
def test_a_second_reader_opens_the_blob(blob):
    assert open_segment(PATH, blob) == PLAINTEXT


def test_a_second_reader_puts_large_values_back():
    values, bodies, pieces = {}, {}, b""
    for path, blob in VALUES["blobs"].items():
        header, envelopes, *lines = open_segment(path, base64.b64decode(blob)).splitlines()
        header, envelopes = json.loads(header), json.loads(envelopes)
        assert header["version"] == (2 if header.get("refers") else 1)
        for envelope, body in zip(envelopes, lines, strict=True):
            if "parts" in envelope:
                pieces += base64.b64decode(json.loads(body))
                if envelope.get("part", 1) < envelope["parts"]:
                    continue
                body, pieces = pieces, b""
            for at, size, value in envelope.get("holds", ()):
                values[value] = body[at : at + size]
                assert value in header["holds"] and compute_sha256(values[value]) == value
            for at, size, value in reversed(envelope.get("refers", ())):
                assert value in header["refers"] and len(values[value]) == size
                body = body[:at] + values[value] + body[at:]
            bodies[envelope["id"]] = compute_sha256(body)
    assert bodies == VALUES["bodies"]


def test_the_product_puts_the_frozen_values_back():
    store = MemorySegments()
    for path, blob in VALUES["blobs"].items():
        store.plaintexts[layout.parse_segment_name(path)] = KEY.open_segment(path, base64.b64decode(blob))
    records = SegmentReader(store, store.build_graph()).read_merged()
    assert {record.id: compute_sha256(record.body) for record in records} == VALUES["bodies"]


def test_the_product_reads_and_writes_the_same_bytes():
    keys = KeyFile(KEY_FILE).open(PASSPHRASE)
    assert keys[0].secret == SECRET and KeyFile(KEY_FILE).retires(keys[1])
    assert segments.encode(segments.decode(KEY.open_segment(PATH, BLOB))) == PLAINTEXT


def test_a_later_version_is_refused():
    with pytest.raises(errors.TooNew):
        segments.decode(PLAINTEXT.replace(b'"version":1,', b'"version":4,'))


# Only a reader of version 1 has to refuse version 2.
@pytest.mark.parametrize("name", [name for name in VECTORS["mustFail"] if name != "segment version 2"])
def test_vectors_that_must_fail(name):
    vector = VECTORS["mustFail"][name]
    with pytest.raises(getattr(errors, vector["error"])):
        segments.decode(KEY.open_segment(vector["path"], bytes.fromhex(vector["blob"])))


def test_every_changed_byte_is_noticed():
    for at in range(len(BLOB)):
        with pytest.raises(errors.AgentsyncError):
            KEY.read_header_line(PATH, BLOB[:at] + bytes([BLOB[at] ^ 1]) + BLOB[at + 1 :])


@pytest.mark.parametrize(
    "change", [{"project": "00"}, {"retires": {}}, {"abandons": ["00"]}, {"later": 1}, {"mac": ""}]
)
def test_a_key_files_clear_fields_are_authenticated(change):
    assert KeyFile(json.dumps(VECTORS["keyFile"] | change).encode()).open(PASSPHRASE) == []


def test_a_missing_version_is_1_and_unknown_keys_are_ignored():
    later = PLAINTEXT.replace(b'"version":1,', b'"later":[1],').replace(b'{"c":', b'{"later":{},"c":')
    assert segments.decode(later).envelopes == segments.decode(PLAINTEXT).envelopes


def test_the_frozen_repository_opens_whole(world):
    world.on_remote("fetch", FROZEN / "repository.bundle", "refs/*:refs/*")
    home = world.clone("home")
    sims = {agent: simulator(agent, home.home) for agent in ADAPTERS}
    for sim in sims.values():
        sim.install()
    home.tool("unlock", env={"AGENTSYNC_PASSPHRASE": PASSPHRASE})
    for agent, expected in VECTORS["repository"].items():
        assert sims[agent].listed(str(home.root)) == [expected["id"]]
        assert sims[agent].model_sees(expected["id"]) == expected["modelSees"]
    assert [alias for each in home.json("sessions") for alias in each["aliases"]] == ["frozen"]
    assert (home.sim.folder(home.root) / "memory/MEMORY.md").read_bytes() == b"- a note\n"
    assert (home.root / layout.SYNC_DIRECTORY / "notes.md").read_bytes() == b"a file of the user's\n"
    assert "agentsync:" not in home.git("push").err


def test_the_frozen_portable_file_opens(world):
    friend = Machine(world.folder / "friend", "app")
    friend.tool("import", FROZEN / "session.json", env={"AGENTSYNC_PASSPHRASE": PASSPHRASE})
    expected = VECTORS["repository"]["claude-code"]
    assert friend.sim.model_sees(expected["id"]) == expected["modelSees"]
