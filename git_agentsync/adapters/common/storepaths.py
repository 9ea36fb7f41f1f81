"""Recognize paths into an agent's store as they stand inside JSON strings, in the spelling of any system."""

import re
from collections.abc import Callable
from functools import lru_cache

from git_agentsync.util import rawjson

SEPARATOR = rb"(?:/|\\\\)"
# One step down. A name does not end in a full stop: that belongs to the sentence around it.
STEP = SEPARATOR + rb"[\w.-]*[\w-]"
# A step that another follows may have any letters, since some agents name a folder after the working directory.
_FOLDER = SEPARATOR + rb"[\w\x80-\xff.-]*[\w\x80-\xff-](?=%s)" % SEPARATOR


@lru_cache(maxsize=64)
def escaped(path: object) -> bytes:
    return rawjson.dumps(str(path))[1:-1]


def names(steps: bytes) -> list[str]:
    return [name.decode(errors="replace") for name in re.split(SEPARATOR, steps) if name]


def occurs(store: str, raw: bytes) -> bool:
    return bool(store) and escaped(store) in raw


def rewritten(raw: bytes, store: str, local: Callable[[list[str]], object]) -> bytes:
    """Rewrite each path into a store. `local` maps the path's names below the store to a new path, or to None."""
    if not occurs(store, raw):
        return raw

    def replacement(match: re.Match[bytes]) -> bytes:
        path = local(names(match[1]))
        return escaped(path) if path else match[0]

    pattern = b"%s((?:%s|%s)+)" % (re.escape(escaped(store)), _FOLDER, STEP)
    return re.sub(pattern, replacement, raw)
