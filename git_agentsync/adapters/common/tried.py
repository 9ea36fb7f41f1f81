"""Compare a store with what its adapter was tried with. Stores are no public interfaces, and agents release weekly."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

SAMPLED = 5  # how many of the newest sessions are looked at


class Tried(NamedTuple):
    version: str
    types: str = ""  # of the records that this version writes, separated by spaces; `a.*` stands for all of a family
    version_at: str = "version"  # where a log's line has its version: field names, separated by dots
    types_of: Callable[[dict[str, Any]], Iterable[object]] = lambda line: [line.get("type")]
    package: str = ""  # the agent's npm package, which tells the version if its logs do not

    def differences(self, versions: Iterable[object], types: Iterable[object], installed: object = None) -> str:
        """Say which of these are new, or return "". Only numbers and plain names are repeated."""
        found, known = [], self.types.split()
        if newest := self._later(versions):
            found.append(f"version {newest}")
        names = {each if re.fullmatch(r"[\w.:/$-]{1,60}", each) else "?" for each in types if isinstance(each, str)}
        if unknown := sorted(name for name in names if name not in known and f"{name.split('.')[0]}.*" not in known):
            found.append(f"unknown record types ({', '.join(unknown[:8])})")
        said = [f"its newest sessions have {' and '.join(found)}"] if found else []
        if newest := self._later([installed]):
            said.append(f"version {newest} is installed")
        return "; ".join([*said, f"this release was tried with {self.version}"]) if said else ""

    def _later(self, versions: Iterable[object]) -> str:
        newest = max(map(_numbers, versions), default=())
        return ".".join(map(str, newest)) if newest > _numbers(self.version) else ""


def _numbers(version: object) -> tuple[int, ...]:
    found = re.match(r"\d{1,9}(\.\d{1,9})+", version) if isinstance(version, str) else None
    return tuple(map(int, found[0].split("."))) if found else ()
