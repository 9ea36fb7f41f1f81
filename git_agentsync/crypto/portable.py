"""Pack and unpack a portable file: a few segments under a passphrase of their own."""

import codecs
import os
import time
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any

import msgspec

from git_agentsync.crypto import cipher, kdf
from git_agentsync.crypto.kdf import Cost
from git_agentsync.errors import AgentsyncError, Damaged, TooNew
from git_agentsync.util import rawjson

FORMAT = "git-agentsync"
VERSION = 1
ALGORITHM = "zstd+xchacha20-poly1305"
MAX_SIZE = 1 << 30  # of the content
# The content in base64, had it not compressed at all (zstd then adds 1/256), and the fields in the clear.
MAX_FILE_SIZE = (MAX_SIZE + (MAX_SIZE >> 8)) * 4 // 3 + (1 << 16)
_REEXPORT_HINT = "ask for the file again, as `git agentsync export ID -o FILE` writes it"


class _EncryptedFields(msgspec.Struct, rename="camel"):
    alg: str
    kdf: str
    kdf_params: Cost
    salt: bytes
    nonce: bytes
    ciphertext: bytes


def pack(agent: str, session_id: str, alias: str, plaintexts: list[bytes], passphrase: str | None) -> bytes:
    """Return a portable file of these segments, encrypted unless the passphrase is None."""
    envelope: dict[str, Any] = {"format": FORMAT, "formatVersion": VERSION, "agent": agent, "sessionId": session_id}
    envelope |= {"alias": alias or None, "exportedAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
    envelope["encrypted"] = passphrase is not None
    texts = [plaintext.decode("utf-8", "surrogateescape") for plaintext in plaintexts]
    payload = rawjson.dumps(envelope | {"segments": texts} if passphrase is None else texts)
    if len(payload) > MAX_SIZE:
        raise AgentsyncError(
            f"a portable file holds at most {MAX_SIZE >> 30} GiB", "carry this session through a repository"
        )
    if passphrase is None:
        return payload + b"\n"
    salt, nonce, cost = os.urandom(kdf.SALT_SIZE), os.urandom(cipher.NONCE_SIZE), Cost()
    envelope |= msgspec.to_builtins(
        {"alg": ALGORITHM, "kdf": kdf.NAME, "kdfParams": cost, "salt": salt, "nonce": nonce}
    )
    sealed = cipher.encrypt(
        kdf.derive_key(passphrase, salt, cost), nonce, zstd.compress(payload), _encode_associated_data(envelope)
    )
    return msgspec.json.format(msgspec.json.encode(envelope | {"ciphertext": sealed})) + b"\n"


def read_file(path: Path) -> bytes:
    """Return a file's bytes for `unpack`, unless its size or its first bytes show that `pack` did not write it."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_FILE_SIZE:
            raise Damaged(
                f"it is larger than any session file, which holds at most {MAX_SIZE >> 30} GiB", _REEXPORT_HINT
            )
        prefix = file.peek().removeprefix(codecs.BOM_UTF8).lstrip()
        if prefix[:1] not in (b"{", b"") or b"\0" in prefix:
            raise Damaged("it is not a session file", _REEXPORT_HINT)
        return file.read()


def unpack(data: bytes, passphrase: Callable[[], str]) -> tuple[str, list[bytes]]:
    """Return a portable file's alias, or "", and its segments. The passphrase is asked for only if it is needed."""
    try:
        envelope = rawjson.loads(data)
        if envelope["format"] == "agent-sync":
            raise AgentsyncError(
                "it was written by the npm tool agent-sync, a different program whose files this one cannot read",
                "import it with that tool, then export the session with `git agentsync export`",
            )
        if envelope["format"] != FORMAT:
            raise ValueError
        if (version := envelope.get("formatVersion") or VERSION) > VERSION:
            raise TooNew("it", version)
        texts = envelope["segments"] if envelope["encrypted"] is False else _decrypt_payload(envelope, passphrase)
        return str(envelope.get("alias") or ""), [text.encode("utf-8", "surrogateescape") for text in texts]
    except ValueError, LookupError, TypeError, AttributeError:
        raise Damaged("it is not a whole session file", _REEXPORT_HINT) from None


def _decrypt_payload(envelope: dict[str, Any], passphrase: Callable[[], str]) -> Any:
    sealed = msgspec.convert(envelope, _EncryptedFields)
    sealed.kdf_params.validate(sealed.salt)
    if (sealed.alg, sealed.kdf, len(sealed.nonce)) != (ALGORITHM, kdf.NAME, cipher.NONCE_SIZE):
        raise ValueError
    key = kdf.derive_key(passphrase(), sealed.salt, sealed.kdf_params)
    if (compressed := cipher.decrypt(key, sealed.nonce, sealed.ciphertext, _encode_associated_data(envelope))) is None:
        raise AgentsyncError(
            "wrong passphrase, or the file was changed",
            "nothing was imported; use the passphrase that it was exported with",
        )
    return rawjson.loads(cipher.decompress_frame(compressed, MAX_SIZE))


def _encode_associated_data(envelope: dict[str, Any]) -> bytes:
    return rawjson.dumps({name: value for name, value in envelope.items() if name != "ciphertext"}, sort_keys=True)
