"""Read and write JSON as agents do. It may hold lone surrogates, which msgspec refuses."""

import json
from typing import Any

import msgspec


def loads(data: bytes | str) -> Any:
    """Parse JSON, or raise ValueError."""
    try:
        return msgspec.json.decode(data)
    except ValueError, RecursionError:
        pass  # the standard parser is three times as slow, and takes more
    try:
        return json.loads(data if isinstance(data, str) else data.decode("utf-8-sig", "replace"))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def dumps(value: Any, *, sort_keys: bool = False) -> bytes:
    """Return compact JSON on one line. A lone surrogate comes out as the escape that it went in as.

    Digests and record ids are made from the result, so its notation must not change.
    """
    try:
        return msgspec.json.encode(value, order="sorted" if sort_keys else None)
    except UnicodeEncodeError:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
        return text.encode("utf-8", "backslashreplace")


def replace_surrogates(text: str) -> str:
    """Return the text with `?` for each lone surrogate, for wherever strict UTF-8 is needed."""
    return text.encode("utf-8", "replace").decode()


def parse_object(data: bytes | str) -> dict[str, Any] | None:
    """Parse a JSON object. Return None for anything else."""
    try:
        value = loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


# An agent's JSON is not validated. These return an empty value if `value` has the wrong type.


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_str(value: Any) -> str:
    return value if isinstance(value, str) else ""
