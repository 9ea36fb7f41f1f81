"""Read agents' settings, which are JSON with comments and trailing commas."""

from pathlib import Path
from typing import Any

lazy import json5

from git_agentsync.util import rawjson


def parse(text: str) -> dict[str, Any]:
    """Return the object that the text holds, or an empty one if it holds none: the agent cannot use it either."""
    if (plain := rawjson.parse_object(text.strip() or "{}")) is not None:
        return plain
    try:
        return rawjson.as_dict(json5.loads(text))
    except ValueError, RecursionError:
        return {}


def read(path: Path) -> dict[str, Any]:
    """Return the settings in a file, or none if it is missing or unreadable."""
    try:
        return parse(path.read_text(encoding="utf-8-sig", errors="replace"))
    except OSError:
        return {}
