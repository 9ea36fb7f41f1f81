"""Derive a key from a passphrase with Argon2id, within bounds on the cost parameters that a file may specify."""

import unicodedata

from msgspec import Struct
lazy from argon2.low_level import Type, hash_secret_raw

from git_agentsync.errors import Damaged

NAME = "argon2id"
SALT_SIZE = 16


class Cost(Struct, rename="camel", frozen=True):
    memory_kib: int = 64 << 10
    passes: int = 3
    lanes: int = 1

    def validate(self, salt: bytes) -> None:
        if len(salt) != SALT_SIZE:
            raise Damaged("its salt has the wrong length")
        if not (8 << 10 <= self.memory_kib <= 256 << 10 and 1 <= self.passes <= 8 and 1 <= self.lanes <= 8):
            raise Damaged(
                "it asks for an Argon2 cost outside 8-256 MiB, 1-8 passes and 1-8 lanes",
                "it was not tried; ask whoever added it",
            )


def derive_key(passphrase: str, salt: bytes, cost: Cost) -> bytes:
    cost.validate(salt)
    secret = unicodedata.normalize("NFC", passphrase).encode("utf-8", "surrogateescape")
    return hash_secret_raw(secret, salt, cost.passes, cost.memory_kib, cost.lanes, hash_len=32, type=Type.ID)
