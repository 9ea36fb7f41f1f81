"""Parse and rewrite pi's entries. They form a tree whose leaf is the last line. An undo is an unmarked branch."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from git_agentsync.adapters.jsonl.format import (
    AUXILIARY,
    COMPACTION,
    LOCAL,
    NOTE,
    PROMPT,
    REMOVE,
    REPLY,
    RESULT,
    Format,
    Line,
    Relocation,
    edit_line,
)
from git_agentsync.errors import AgentsyncError, UnknownLayout
from git_agentsync.util import clock, rawjson

HEADER = "header"
TYPES = """session message model_change thinking_level_change session_info compaction branch_summary context_edit label
custom custom_message usage agentsync_compaction"""
_KNOWN_TYPES = frozenset(TYPES.split())
# A system message restores the prompt and the tool set. A `custom` entry is an extension's state, modes included.
_KIND_BY_ROLE = {"user": PROMPT, "assistant": REPLY, "toolResult": RESULT, "system": LOCAL}
_KIND_BY_TYPE = {"compaction": COMPACTION, "custom": LOCAL, "session_info": LOCAL}
_OLD_LEAF = "agentsyncAfter"  # the field of an import's last entry that holds the leaf id before the import


class PiFormat(Format):
    marks_rewinds = False

    def parse(self, raw: bytes, is_main: bool) -> Line | None:
        if (entry := rawjson.parse_object(raw)) is None:
            return None
        kind, message = rawjson.as_str(entry.get("type")), rawjson.as_dict(entry.get("message"))
        if kind == "session":
            if not is_known_version(entry):
                raise UnknownLayout("its log")
            return Line(AUXILIARY, HEADER, private=True)
        if kind == "message" and "id" not in entry:
            raise AgentsyncError("it is in pi's first format, which has no ids", "open it in pi once to convert it")
        line = Line(
            _KIND_BY_ROLE.get(str(message.get("role")), NOTE) if kind == "message" else _KIND_BY_TYPE.get(kind, NOTE),
            rawjson.as_str(entry.get("id")),
            rawjson.as_str(entry.get("parentId")) or None,
            private="systemMessage" in entry,
            first_kept_id=rawjson.as_str(entry.get("firstKeptEntryId")),
            old_leaf=rawjson.as_str(entry.get(_OLD_LEAF)),
            foreign=kind not in _KNOWN_TYPES,
            imported=_OLD_LEAF in entry and kind in ("custom", "session_info"),
        )
        if line.kind is REPLY:
            line.calls = [str(block.get("id")) for block in get_blocks(message.get("content"), "toolCall")]
            line.ends_turn = True
        elif line.kind is RESULT:
            line.answered_calls = [str(message.get("toolCallId"))]
        elif kind == "session_info":
            line.label = "title", rawjson.as_str(entry.get("name"))
        return line

    def scrub(self, raw: bytes) -> bytes:
        # `parentSession` is a path, possibly of another project.
        return edit_line(raw, systemMessage=REMOVE, parentSession=REMOVE)

    def localize(self, raw: bytes, relocation: Relocation) -> bytes:
        if b'"session"' in raw and rawjson.loads(raw).get("type") == "session":
            return edit_line(raw, id=relocation.place.id, cwd=relocation.place.directory)
        return raw

    def set_parent(self, raw: bytes, parent: str | None) -> bytes:
        return edit_line(raw, parentId=parent)

    def set_first_kept(self, raw: bytes, first_id: str) -> bytes:
        return edit_line(raw, firstKeptEntryId=first_id)

    def demote_compaction(self, raw: bytes, parent: str | None) -> bytes:
        return edit_line(raw, type="agentsync_compaction", parentId=parent)  # pi ignores unknown types

    def build_separator(self, parent: str) -> bytes:
        return _build_entry("custom", parent, customType="agentsync")

    def build_trailer(self, session_id: str, leaf: str | None, old_leaf: str | None) -> Iterable[bytes]:
        return [_build_entry("custom", leaf, customType="agentsync", **{_OLD_LEAF: old_leaf})] if old_leaf else []

    def build_label_lines(self, session_id: str, labels: Mapping[str, Any], leaf: str | None) -> Iterable[bytes]:
        """Return the title entry. It is written last, so it must also parse as the end of an import."""
        if "title" not in labels:
            return []
        return [_build_entry("session_info", leaf, name=labels["title"], **{_OLD_LEAF: None})]


def is_known_version(header: dict[str, Any]) -> bool:
    return header.get("version") in (None, 1, 2, 3)


def get_blocks(content: Any, kind: str) -> list[dict[str, Any]]:
    return [block for block in map(rawjson.as_dict, rawjson.as_list(content)) if block.get("type") == kind]


def get_text(message: dict[str, Any]) -> str:
    content = message.get("content")
    texts = (rawjson.as_str(block.get("text")) for block in get_blocks(content, "text"))
    return rawjson.as_str(content) or "\n".join(texts)


def _build_entry(kind: str, parent: str | None, **fields: object) -> bytes:
    start = {
        "type": kind,
        "id": os.urandom(8).hex(),
        "parentId": parent,
        "timestamp": clock.format_timestamp(clock.get_time_ms()),
    }
    return rawjson.dumps(start | fields)
