"""Format version 2 of a ref's tree. frozen/shelves.bundle adds two turns in shards to the frozen repository."""

import base64
import hmac
import json
import re
from compression import zstd

import pytest
from argon2.low_level import Type, hash_secret_raw
from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_decrypt as decrypt

from git_agentsync.core import layout
from git_agentsync.git.objects import compute_blob_id
from tests.format.test_format import FROZEN, PASSPHRASE, VECTORS, encode_canonical

NAME = "0123456789abcdef" * 2


@pytest.fixture
def frozen(world):
    for bundle in ("repository.bundle", "shelves.bundle"):
        world.on_remote("fetch", FROZEN / bundle, "refs/*:refs/*")
    return world


def test_a_second_reader_opens_the_shards(frozen):
    def read(location):
        return frozen.on_remote("cat-file", "blob", f"refs/agentsync/sessions:{location}")

    def subkey(blob, purpose):
        fields = json.loads(read(f".agent_sync/keys/{blob[9:17].hex()}.json"))
        salt, nonce, wrapped = (base64.b64decode(fields[name]) for name in ("salt", "nonce", "wrapped"))
        wrapping = hash_secret_raw(PASSPHRASE.encode(), salt, 3, 65536, 1, 32, Type.ID)
        secret = decrypt(wrapped, encode_canonical(fields, "wrapped", "notices", "mac"), nonce, wrapping)[:32]
        return hmac.digest(secret, b"agentsync v1 " + purpose, "sha256")

    listed = frozen.on_remote("ls-tree", "-r", "--name-only", "refs/agentsync/sessions").decode()
    found = b""
    for match in re.finditer(r"^\.agent_sync/shelves/(?:\d+/)+([0-9a-f]{32})$", listed, re.MULTILINE):
        blob, name = read(match[0]), bytes.fromhex(match[1])
        associated = blob[:17] + f".agent_sync/sessions/{name[0] >> 2:02x}/{name.hex()}.jsonl".encode()
        plaintext = zstd.decompress(decrypt(blob[41:], associated, blob[17:41], subkey(blob, b"data")))
        assert hmac.digest(subkey(blob, b"name"), plaintext, "sha256")[:16] == name
        found += plaintext
    assert b"on a shelf" in found and b"and beside it" in found
    notice = read(f".agent_sync/sessions/00/{'0' * 32}.jsonl")
    assert notice == b"\0AGSYNC\x02" + bytes(56) == layout.NOTICE and compute_blob_id(notice) == layout.NOTICE_ID


def test_the_frozen_shards_open_whole(frozen):
    home, expected = frozen.clone("home"), VECTORS["repository"]["claude-code"]
    assert "format version" not in home.tool("unlock", env={"AGENTSYNC_PASSPHRASE": PASSPHRASE}).err
    later = ["on a shelf", "re: on a shelf", "and beside it", "re: and beside it"]
    assert home.sim.model_sees(expected["id"]) == expected["modelSees"] + later


@pytest.mark.parametrize(
    ("number", "directories"), [(4097, "0/0/4/0/0"), (100_000, "1/4/1/5/2"), (1 << 20, "20/0/0/0/0")]
)
def test_a_segments_shard_follows_from_its_number(number, directories):
    location = layout.get_shard_location(NAME, number)
    assert location == f".agent_sync/shelves/{directories}/{NAME}" and layout.get_canonical_path(
        location
    ) == layout.get_segment_path(NAME)


@pytest.mark.parametrize(
    "location", [f"shelves/{NAME}", f"shelves/x/{NAME}", f"sessions/01/{NAME}.jsonl", "keys/x.json"]
)
def test_nothing_counts_at_another_location(location):
    assert layout.get_canonical_path(f".agent_sync/{location}") is None
