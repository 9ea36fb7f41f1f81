"""Add to and delete from JSON with comments, and leave every other character as it is.

Deleting what was appended gives the earlier text back.
"""

import json
import re
from typing import Any

from msgspec import Struct, field

_GAP = re.compile(r"(?:[\s\ufeff]+|//[^\n]*|/\*.*?\*/)*", re.DOTALL)
_SCALARS = json.JSONDecoder()

Place = tuple[str | int, ...]  # the keys and indexes that lead to a value


class _Node(Struct):
    start: int
    end: int = 0
    value: Any = None
    children: dict[str | int, _Node] = field(default_factory=dict)
    lead: int = 0  # where its key starts, if it has one
    comma: int = 0  # where the comma after it is, if it has one


def _serialize(value: object, line_break: str) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False).replace("\n", line_break)


class Document:
    """Raises ValueError for text that is not JSON with comments, or that has a key twice."""

    def __init__(self, text: str) -> None:
        self._load(text)

    def get(self, place: Place) -> Any:
        """Return the value at a place, or None."""
        return node.value if (node := self._find(place)) else None

    def put(self, place: Place, value: object) -> None:
        """Add a value at the end of its object or array, and make the objects that lead to it."""
        if (parent := self._find(place[:-1])) is None:
            return self.put(place[:-1], [value] if isinstance(place[-1], int) else {place[-1]: value})
        if not isinstance(parent.value, list if isinstance(place[-1], int) else dict):
            raise ValueError(f"{'.'.join(map(str, place[:-1])) or 'it'} is not of the expected shape")
        last = next(reversed(parent.children.values()), None)
        at = last.end if last else parent.start + 1
        newline = self._get_line_break(last.lead if last else at)
        key = "" if isinstance(place[-1], int) else f"{json.dumps(place[-1])}: "
        item = key + _serialize(value, newline)
        return self._load(self.text[:at] + (f",{newline}" if last else "") + item + self.text[at:])

    def replace(self, place: Place, value: object) -> None:
        node = self._find(place)
        assert node
        item = _serialize(value, self._get_line_break(node.start))
        self._load(self.text[: node.start] + item + self.text[node.end :])

    def delete(self, place: Place) -> None:
        parent, node, text = self._find(place[:-1]), self._find(place), self.text
        assert parent and node
        commas = [each.comma for each in parent.children.values() if each.start < node.start]
        before = commas[-1] if commas else parent.start
        start = node.lead if text[before + 1 : node.lead].strip() else before + 1  # a comment keeps its line break
        if commas:
            text = text[:before] + text[before + 1 : start] + text[node.end :]
        elif node.comma:
            text = text[:start] + text[node.end : node.comma] + text[node.comma + 1 :]
        else:
            text = text[:start] + text[node.end :]
        self._load(text)

    def _get_line_break(self, offset: int) -> str:
        """Return the document's line ending, followed by the indentation of the line that contains `offset`."""
        line = self.text[self.text.rfind("\n", 0, offset) + 1 :]
        return ("\r\n" if "\r\n" in self.text else "\n") + line[: len(line) - len(line.lstrip(" \t"))]

    def _find(self, place: Place) -> _Node | None:
        node: _Node | None = self._root
        for step in place:
            node = node.children.get(step) if node else None
        return node

    def _load(self, text: str) -> None:
        self.text = text
        self._root = self._parse(self._skip(0))
        if (end := self._skip(self._root.end)) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)

    def _skip(self, at: int) -> int:
        return gap.end() if (gap := _GAP.match(self.text, at)) else at

    def _parse(self, start: int) -> _Node:
        text, node = self.text, _Node(start)
        if not text.startswith(("{", "["), start):
            node.value, node.end = _SCALARS.raw_decode(text, start)
            return node
        closer, at = "}" if text[start] == "{" else "]", self._skip(start + 1)
        while not text.startswith(closer, at):
            lead, key = at, len(node.children)
            if closer == "}":
                key, at = _SCALARS.raw_decode(text, at)
                if not isinstance(key, str) or key in node.children or not text.startswith(":", self._skip(at)):
                    raise json.JSONDecodeError("Expecting a new key", text, lead)
                at = self._skip(self._skip(at) + 1)
            child = node.children[key] = self._parse(at)
            child.lead, at = lead, self._skip(child.end)
            if text.startswith(",", at):
                child.comma, at = at, self._skip(at + 1)
            elif not text.startswith(closer, at):
                raise json.JSONDecodeError("Expecting a comma", text, at)
        values = {key: child.value for key, child in node.children.items()}
        node.value, node.end = values if closer == "}" else list(values.values()), at + 1
        return node
