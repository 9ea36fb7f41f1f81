"""What is known of a checkout's work at one moment. docs/format.md is the specification."""

import json
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from git_agentsync.errors import Damaged, TooNew

VERSION = 1
DELETED = "000000 " + "0" * 40
SUBMODULE = "160000"

Oid = Annotated[str, Meta(pattern=r"\A([0-9a-f]{40})?\Z")]
Entry = Annotated[str, Meta(pattern=r"\A(000000|100644|100755|120000|160000) [0-9a-f]{40}\Z")]  # a mode and an object
Entries = Mapping[str, str]  # by path


class Snapshot(Struct, kw_only=True, omit_defaults=True):
    version: int = VERSION
    time: int = 0
    hostname: str = ""
    seen: dict[str, int] = field(default_factory=dict)  # the time of each checkout's last snapshot that this continues
    branch: str = ""
    commit: Oid = ""
    commits: int = 0  # how many are among the objects
    needs: list[Oid] = field(default_factory=list)  # the commits that the objects build on
    objects: list[Oid] = field(default_factory=list)
    index: dict[str, Entry] = field(default_factory=dict)  # how the index differs from the commit
    files: dict[str, Entry] = field(default_factory=dict)  # how the working tree does
    left: dict[str, str] = field(default_factory=dict)  # why each of these paths was left out
    unknown: list[str] = field(default_factory=list)  # paths of earlier snapshots that this one says nothing about
    remarks: list[str] = field(default_factory=list)  # what else was left out

    @property
    def paths(self) -> set[str]:
        return self.index.keys() | self.files.keys()

    def is_like(self, other: Snapshot) -> bool:
        fields = ("branch", "commit", "index", "files", "left", "remarks")
        return all(getattr(self, name) == getattr(other, name) for name in fields)

    def continues(self, other: Snapshot) -> bool:
        """Tell whether this is the other one, or was made from it."""
        return bool(other.seen) and all(self.seen.get(checkout, 0) >= time for checkout, time in other.seen.items())

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self)).encode()  # unlike msgspec, json keeps names that are not UTF-8


def decode(data: bytes) -> Snapshot:
    try:
        fields = msgspec.convert(json.loads(data), dict)
        if (version := msgspec.convert(fields.get("version", VERSION), int)) > VERSION:
            raise TooNew("it", version)
        return msgspec.convert(fields, Snapshot)
    except ValueError, RecursionError:
        raise Damaged("it is malformed") from None
