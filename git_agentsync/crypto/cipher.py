"""A data key, its subkeys, and the blobs that it seals. docs/format.md is the specification."""

import hmac
import os
from compression import zstd

from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_decrypt as aead_decrypt
from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_encrypt as aead_encrypt
from nacl.exceptions import CryptoError

from git_agentsync.core import layout
from git_agentsync.errors import AgentsyncError, Damaged, TooNew

VERSION = 1
SEGMENT, FILE, WORK = b"S", b"F", b"W"
MAX_FILE_SIZE = 1 << 30
NONCE_SIZE = 24
_HEADER_SIZE = len(layout.BLOB_MAGIC) + 1 + 1 + 8
_TAG_SIZE = 16


def encrypt(key: bytes, nonce: bytes, message: bytes, associated_data: bytes) -> bytes:
    return aead_encrypt(message, associated_data, nonce, key)


def decrypt(key: bytes, nonce: bytes, ciphertext: bytes, associated_data: bytes) -> bytes | None:
    """Return the message, or None if the key is wrong or anything was changed."""
    try:
        return aead_decrypt(ciphertext, associated_data, nonce, key) if len(ciphertext) >= _TAG_SIZE else None
    except CryptoError:
        return None


def decompress_frame(compressed: bytes, max_size: int) -> bytes:
    """Decompress exactly one zstd frame, whose header must state a size of at most `max_size` bytes."""
    decompressor = zstd.ZstdDecompressor()
    try:
        size = zstd.get_frame_info(compressed).decompressed_size
        if size is None or size > max_size:
            raise Damaged(f"it does not state a size of at most {max_size >> 20} MiB")
        content = decompressor.decompress(compressed, size + 1)
    except zstd.ZstdError:
        raise Damaged("it does not decompress") from None
    if not decompressor.eof or decompressor.unused_data:
        raise Damaged("it does not decompress")
    return content


def get_key_id(blob: bytes) -> str:
    """Return the unauthenticated key id in the header of `blob`. Raise if it is not a blob of a known version."""
    if not layout.is_encrypted(blob):
        raise Damaged("it is not encrypted", "it is never imported; remove it from the repository")
    if len(blob) < _HEADER_SIZE + NONCE_SIZE + _TAG_SIZE:
        raise Damaged("it is cut short")
    if (version := blob[len(layout.BLOB_MAGIC)]) > VERSION:
        raise TooNew("it", version)
    return blob[_HEADER_SIZE - 8 : _HEADER_SIZE].hex()


class DataKey:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.id = self._derive_subkey("id")[:8].hex()
        self._data_key = self._derive_subkey("data")

    def compute_segment_name(self, plaintext: bytes) -> str:
        """Return a segment's name. It is keyed, since a bare hash would confirm guesses."""
        return hmac.digest(self._derive_subkey("name"), plaintext, "sha256")[:16].hex()

    def sign(self, purpose: str, message: bytes) -> str:
        return hmac.digest(self._derive_subkey(purpose), message, "sha256").hex()

    def verify_signature(self, purpose: str, message: bytes, signature: str) -> bool:
        return hmac.compare_digest(self.sign(purpose, message).encode(), signature.encode())

    def seal(self, kind: bytes, path: str, plaintext: bytes) -> bytes:
        """Compress and encrypt a file for one path.

        The kind SEGMENT makes a blob importable, so use it only for a plaintext whose name is the one in the path.
        """
        if len(plaintext) > _get_size_limit(kind):
            raise AgentsyncError(
                f"{path} would be larger than {_get_size_limit(kind) >> 20} MiB", "keep it out of the repository"
            )
        header = layout.BLOB_MAGIC + bytes([VERSION]) + kind + bytes.fromhex(self.id)
        associated_data = header + os.fsencode(path)
        compressed = zstd.compress(plaintext, level=3)
        # Git reruns the clean filter at will, so equal input must give equal output. The nonce covers the bytes that
        # are encrypted rather than the plaintext: another zstd may pack it differently, and then needs another nonce.
        digest = hmac.new(self._derive_subkey("nonce"), len(associated_data).to_bytes(8) + associated_data, "sha256")
        digest.update(compressed)
        nonce = digest.digest()[:NONCE_SIZE]
        return header + nonce + encrypt(self._data_key, nonce, compressed, associated_data)

    def open(self, path: str, blob: bytes) -> bytes:
        return decompress_frame(self._authenticate(path, blob), _get_size_limit(get_blob_kind(blob)))

    def open_segment(self, path: str, blob: bytes) -> bytes:
        plaintext = self.open(path, _require_segment(blob))
        if self.compute_segment_name(plaintext) != layout.parse_segment_name(path):
            raise Damaged("its name does not match its content")
        return plaintext

    def read_header_line(self, path: str, blob: bytes) -> bytes:
        """Return a segment's authenticated header line without decompressing the rest."""
        compressed, decompressor = self._authenticate(path, _require_segment(blob)), zstd.ZstdDecompressor()
        try:
            prefix = bytearray(decompressor.decompress(compressed, 2048))
            while b"\n" not in prefix and len(prefix) < layout.MAX_SEGMENT:
                if decompressor.eof or decompressor.needs_input:
                    break
                prefix += decompressor.decompress(b"", len(prefix))
        except zstd.ZstdError:
            raise Damaged("it does not decompress") from None
        return bytes(prefix[: prefix.find(b"\n") + 1])

    def _authenticate(self, path: str, blob: bytes) -> bytes:
        get_key_id(blob)
        header, nonce = blob[:_HEADER_SIZE], blob[_HEADER_SIZE : _HEADER_SIZE + NONCE_SIZE]
        compressed = decrypt(self._data_key, nonce, blob[_HEADER_SIZE + NONCE_SIZE :], header + os.fsencode(path))
        if compressed is None:
            raise Damaged("it was changed, or moved from another path")
        return compressed

    def _derive_subkey(self, purpose: str) -> bytes:
        return hmac.digest(self.secret, b"agentsync v1 " + purpose.encode(), "sha256")


def get_blob_kind(blob: bytes) -> bytes:
    return blob[_HEADER_SIZE - 9 : _HEADER_SIZE - 8]


def _require_segment(blob: bytes) -> bytes:
    get_key_id(blob)
    if get_blob_kind(blob) != SEGMENT:
        raise Damaged("it was not written by an export", "it is never imported; remove it from the repository")
    return blob


def _get_size_limit(kind: bytes) -> int:
    return layout.MAX_SEGMENT if kind == SEGMENT else MAX_FILE_SIZE
