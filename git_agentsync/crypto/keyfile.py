"""Key files: a data key, and all its predecessors, wrapped by a passphrase."""

import hmac
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from git_agentsync.crypto import cipher, kdf
from git_agentsync.crypto.cipher import DataKey
from git_agentsync.crypto.kdf import Cost
from git_agentsync.errors import Damaged, TooNew

FORMAT = "agentsync-key"
VERSION = 1


class _Fields(Struct, rename="camel"):
    id: str
    project: str
    kdf: str
    kdf_params: Cost
    salt: bytes
    hint: str
    nonce: bytes
    wrapped: bytes
    mac: str
    retires: dict[str, list[str]] = field(default_factory=dict)  # a key's id: the segments that it wrote
    abandons: list[str] = field(default_factory=list)  # keys whose passphrase was forgotten
    notices: dict[str, str] = field(default_factory=dict)  # a retired key's id: its signature
    ref: str = ""  # the only ref on which the key is to be accepted


class WrappingKey(NamedTuple):
    """The Argon2 output for a passphrase and a salt. It wraps any number of keys, each with its own nonce."""

    salt: bytes
    secret: bytes

    @staticmethod
    def generate(passphrase: str) -> WrappingKey:
        return WrappingKey(salt := os.urandom(kdf.SALT_SIZE), kdf.derive_key(passphrase, salt, Cost()))


class KeyFile:
    def __init__(self, data: bytes) -> None:
        try:
            self._raw_fields = msgspec.json.decode(data, type=dict[str, Any])
            if (version := msgspec.convert(self._raw_fields.get("version") or VERSION, int)) > VERSION:
                raise TooNew("it", version)
            self.fields = msgspec.convert(self._raw_fields, _Fields)
        except ValueError, RecursionError:
            raise Damaged("it is not a key file") from None
        if (
            self._raw_fields.get("format") != FORMAT
            or self.fields.kdf != kdf.NAME
            or len(self.fields.nonce) != cipher.NONCE_SIZE
        ):
            raise Damaged("it is not a key file")
        self.fields.kdf_params.validate(self.fields.salt)
        self.id = self.fields.id

    def open(self, passphrase: str) -> list[DataKey]:
        """Return the file's key, then the earlier ones; or none if the passphrase is wrong or the file was changed."""
        return self.unwrap(self.derive_wrapping_key(passphrase))

    def derive_wrapping_key(self, passphrase: str) -> WrappingKey:
        return WrappingKey(self.fields.salt, kdf.derive_key(passphrase, self.fields.salt, self.fields.kdf_params))

    def unwrap(self, wrapping: WrappingKey) -> list[DataKey]:
        fields = self.fields
        secrets = cipher.decrypt(
            wrapping.secret,
            fields.nonce,
            fields.wrapped,
            _encode_canonical(self._raw_fields, "wrapped", "notices", "mac"),
        )
        keys = [DataKey(secrets[start : start + 32]) for start in range(0, len(secrets), 32)] if secrets else []
        return keys if keys and self.is_signed_by(keys[0]) else []

    def is_signed_by(self, key: DataKey) -> bool:
        """Return whether this key signed the file as its own."""
        return key.id == self.id and key.verify_signature(
            "key file", _encode_canonical(self._raw_fields, "mac"), self.fields.mac
        )

    def retires(self, key: DataKey) -> bool:
        """Return whether the file retires this key, and was written by somebody who had it."""
        notice = self.fields.notices.get(key.id, "")
        return key.id in self.fields.retires and key.verify_signature(
            "retirement", _encode_canonical(self._raw_fields, "notices", "mac"), notice
        )

    def matches_email_hint(self, email: str) -> bool:
        return self.fields.hint == _compute_hint(self.fields.salt, email)


def create_key_file(
    key: DataKey,
    passphrase: str | WrappingKey,
    project: str,
    email: str,
    earlier: Mapping[DataKey, list[str]] | None = None,
    abandons: Iterable[str] = (),
    ref: str = "",
) -> bytes:
    """Return a new key file. It also wraps and retires the `earlier` keys, given with the segments that each wrote."""
    earlier = earlier or {}
    salt, wrapping = WrappingKey.generate(passphrase) if isinstance(passphrase, str) else passphrase
    nonce, cost = os.urandom(cipher.NONCE_SIZE), Cost()
    public_fields = {"format": FORMAT, "version": VERSION, "id": key.id, "project": project, "kdf": kdf.NAME}
    public_fields |= {"kdfParams": cost, "salt": salt, "hint": _compute_hint(salt, email), "nonce": nonce}
    retiring = {old: sorted(names) for old, names in earlier.items()}
    optional = {"retires": {old.id: names for old, names in retiring.items()}, "abandons": sorted(abandons), "ref": ref}
    fields = msgspec.to_builtins(public_fields | {name: value for name, value in optional.items() if value})
    secrets = b"".join(each.secret for each in (key, *earlier))
    wrapped = cipher.encrypt(wrapping, nonce, secrets, _encode_canonical(fields))
    fields["wrapped"] = msgspec.to_builtins(wrapped)
    if retiring:
        fields["notices"] = {old.id: old.sign("retirement", _encode_canonical(fields)) for old in retiring}
    fields["mac"] = key.sign("key file", _encode_canonical(fields))
    return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"


def _encode_canonical(fields: dict[str, Any], *excluded: str) -> bytes:
    return msgspec.json.encode({name: value for name, value in fields.items() if name not in excluded}, order="sorted")


def _compute_hint(salt: bytes, email: str) -> str:
    """Return a two-byte hash of `email`: enough to distinguish teammates, too short to identify one."""
    return hmac.digest(salt, email.strip().lower().encode("utf-8", "surrogateescape"), "sha256")[:2].hex()
