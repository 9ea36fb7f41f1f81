"""Parse and rewrite the lines of a Claude Code transcript."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from git_agentsync.adapters.base import uuid_from
from git_agentsync.adapters.common.notices import NOTICE_PREFIX, may_contain_notice, remove_notices
from git_agentsync.adapters.common.settings import SCRIPT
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
from git_agentsync.util import clock, rawjson

# Maps the type of a title line to the field that holds the title, in order of precedence.
TITLE_FIELDS = {"custom-title": "customTitle", "ai-title": "aiTitle", "summary": "summary"}
_LABEL_FIELDS = TITLE_FIELDS | {"agent-name": "agentName", "tag": "tag"}
# These would restore the source machine's system prompt, permissions or worktree.
_LOCAL_TYPES = frozenset({"permission-mode", "mode", "worktree-state", "relocated"})
_LOCAL_ATTACHMENTS = frozenset(
    {"prompt_snapshot", "command_permissions", "auto_mode", "auto_mode_exit", "worker_permission_mode"}
)
_HOOK_ATTACHMENTS = frozenset({"hook_success", "hook_system_message", "hook_additional_context"})
# The field of an import's `last-prompt` line that holds the leaf id before the import.
_IMPORTED_AFTER = "agentsyncAfter"
_NO_RESULT = "No result was recorded for this call. The conversation went on elsewhere."
_SDK_ENTRYPOINT = re.compile(rb'"entrypoint": ?"sdk-')
_LEADING_PARENT = re.compile(rb'{"parentUuid":(?:null|"[\w-]*"),')
# A `cwd` followed by one closing brace and no opening brace is a top-level field, not a tool argument.
_TOP_LEVEL_CWD = re.compile(rb'"cwd":("(?:[^"\\]|\\.)*")[^{}]*}')
_MAX_SUFFIX_LENGTH = 4096
# Matches the lines in which Claude Code gives the model a path inside the store.
_STORE_REFERENCE = re.compile(rb'<persisted-output>|"isCompactSummary": ?true|"planFilePath"')


class _Block(Struct, gc=False):
    type: Any = None
    id: str | None = None
    tool_use_id: str | None = None


class _Message(Struct, gc=False):
    id: str | None = None
    content: list[_Block] | str | None = None
    stop_reason: Any = None


class _Attachment(Struct, gc=False):
    type: Any = None


class _Link(Struct, rename="camel", gc=False):
    type: str = ""
    uuid: str | None = None
    parent_uuid: str | None = None


class _Fields(_Link, gc=False):
    subtype: Any = None
    is_sidechain: Any = None
    is_meta: Any = None
    message: _Message | None = None
    attachment: _Attachment | None = None
    permission_mode: Any = None
    permission_decision: Any = None
    agentsync_stand_in: Any = None


_decode = msgspec.json.Decoder(_Fields).decode


class ClaudeFormat(Format):
    def parse(self, raw: bytes, is_main: bool) -> Line | None:
        try:
            fields: _Fields | None = _decode(raw)
        except ValueError, RecursionError:
            fields = _decode_leniently(raw)
        if fields is None:
            return None
        if not fields.uuid:
            return _parse_state_line(fields.type, raw)
        private = fields.permission_mode is not None or fields.permission_decision is not None
        line, message = Line(PROMPT, fields.uuid, fields.parent_uuid, private), fields.message
        blocks = message.content if message and isinstance(message.content, list) else ()
        if fields.agentsync_stand_in:
            line.kind, line.placeholder = LOCAL, True
        elif fields.type in _LOCAL_TYPES or (fields.attachment and str(fields.attachment.type) in _LOCAL_ATTACHMENTS):
            line.kind = LOCAL
        elif fields.attachment and str(fields.attachment.type) in _HOOK_ATTACHMENTS and may_contain_notice(raw):
            line.kind, line.private = LOCAL if _is_only_notice(rawjson.loads(raw)["attachment"]) else NOTE, True
        elif fields.type == "progress" or (fields.is_sidechain and is_main):
            line.kind = AUXILIARY
        elif fields.type == "assistant" and message:
            line.kind, line.message_id, line.ends_turn = REPLY, message.id, message.stop_reason != "tool_use"
            line.calls = [block.id for block in blocks if block.type == "tool_use" and block.id]
        elif blocks and (answers := [block.tool_use_id for block in blocks if block.tool_use_id]):
            line.kind, line.answered_calls = RESULT, answers
        elif fields.subtype == "compact_boundary":
            boundary = rawjson.loads(raw)
            line.kind, line.kept_ids = COMPACTION, _get_preserved_ids(boundary)
            line.parent = rawjson.as_str(boundary.get("logicalParentUuid"))
        elif fields.type != "user" or fields.is_meta:
            line.kind = NOTE
        return line

    def scrub(self, raw: bytes) -> bytes:
        if may_contain_notice(raw):
            raw = _remove_notice_context(raw)
        return edit_line(raw, permissionMode=REMOVE, permissionDecision=REMOVE)

    def scrub_file(self, name: str, content: bytes) -> bytes:
        """Remove the permission mode from a sub-agent's metadata file."""
        if not name.startswith("subagents/") or (fields := rawjson.parse_object(content)) is None:
            return content
        return rawjson.dumps({field: value for field, value in fields.items() if "permission" not in field.lower()})

    def set_parent(self, raw: bytes, parent: str | None) -> bytes:
        if parent is None and _SDK_ENTRYPOINT.search(raw):
            raw = edit_line(raw, entrypoint="cli")  # the picker hides a session whose first line came from the SDK
        if match := _LEADING_PARENT.match(raw):  # avoids decoding a large tool result
            return b'{"parentUuid":%s,%s' % (rawjson.dumps(parent), raw[match.end() :])
        return edit_line(raw, parentUuid=parent)

    def set_compaction_parent(self, raw: bytes, parent: str | None, present_ids: Container[str]) -> bytes:
        """Reference only preserved messages in `present_ids`. If one is missing, Claude Code preserves none."""
        metadata = rawjson.as_dict(rawjson.loads(raw).get("compactMetadata"))
        if not (preserved := rawjson.as_dict(metadata.get("preservedMessages"))):
            return edit_line(raw, logicalParentUuid=parent)
        preserved |= {
            name: [item for item in preserved[name] if item in present_ids]
            for name in ("uuids", "allUuids")
            if preserved.get(name)
        }
        if not preserved.get("uuids"):
            metadata = {name: value for name, value in metadata.items() if not name.startswith("preserved")}
        elif metadata.get("preservedSegment") is not None:
            metadata["preservedSegment"] |= {"headUuid": preserved["uuids"][0], "tailUuid": preserved["uuids"][-1]}
        return edit_line(raw, logicalParentUuid=parent, compactMetadata=metadata)

    def demote_compaction(self, raw: bytes, parent: str | None) -> bytes:
        """Convert a compaction boundary to an informational line.

        The last boundary in a file hides all earlier lines, regardless of their parent ids.
        """
        return edit_line(
            raw, subtype="informational", parentUuid=parent, logicalParentUuid=REMOVE, compactMetadata=REMOVE
        )

    def localize(self, raw: bytes, relocation: Relocation) -> bytes:
        offset = raw.rfind(b'"cwd"')
        is_near_end = offset >= 0 and len(raw) - offset < _MAX_SUFFIX_LENGTH
        if is_near_end and (suffix := _localize_suffix(raw[offset:], relocation)):
            raw = raw[:offset] + suffix
        elif offset >= 0 and isinstance(directory := rawjson.loads(raw).get("cwd"), str):
            raw = edit_line(raw, cwd=relocation.map_directory(directory))
        if relocation.references_store(raw) and _STORE_REFERENCE.search(raw):
            raw = relocation.rewrite_store_paths(raw, lambda names: _map_store_path(names, relocation))
        return raw if relocation.place.id == relocation.source_id else edit_line(raw, sessionId=relocation.place.id)

    def build_placeholder(self, call_ids: Sequence[str], parent: str | None) -> bytes:
        """Return error results for `call_ids`.

        Claude Code adds such results only at the end of a chain, and omits unanswered calls elsewhere.
        """
        results = [
            {"type": "tool_result", "tool_use_id": call, "content": _NO_RESULT, "is_error": True} for call in call_ids
        ]
        message = {"role": "user", "content": results}
        line = {"parentUuid": parent, "type": "user", "message": message, "uuid": uuid_from(os.urandom(16))}
        return rawjson.dumps(
            line | {"timestamp": clock.format_timestamp(clock.get_time_ms()), "agentsyncStandIn": True}
        )

    def build_trailer(self, session_id: str, leaf: str | None, old_leaf: str | None) -> Iterable[bytes]:
        entry = {"type": "last-prompt", "leafUuid": leaf, "explicit": True, "sessionId": session_id}
        return [rawjson.dumps(entry | ({_IMPORTED_AFTER: old_leaf} if old_leaf else {}))]

    def build_label_lines(self, session_id: str, labels: Mapping[str, Any], leaf: str | None) -> Iterator[bytes]:
        for kind, name in _LABEL_FIELDS.items():
            if labels.get(kind) is not None:
                yield rawjson.dumps({"type": kind, name: labels[kind], "sessionId": session_id})


def get_texts(content: Any) -> list[str]:
    """Return the text blocks of a message's or a result's content."""
    if isinstance(content, list):
        return [str(block.get("text", "")) for block in map(rawjson.as_dict, content) if block.get("type") == "text"]
    return [content] if isinstance(content, str) else []


def _is_only_notice(attachment: dict[str, Any]) -> bool:
    """Return whether a hook's `attachment` contains only the output of the autosync hook."""
    content = attachment.get("content")
    outputs = content if isinstance(content, list) else [content]
    return SCRIPT in str(attachment.get("command")) or all(str(item).startswith(NOTICE_PREFIX) for item in outputs)


def _remove_notice_context(raw: bytes) -> bytes:
    """Remove autosync's notice from an attachment that also has the context of other hooks."""
    line = rawjson.loads(raw)
    attachment = rawjson.as_dict(line.get("attachment"))
    if attachment.get("type") != "hook_additional_context":
        return raw
    content = [item for item in rawjson.as_list(attachment.get("content")) if not str(item).startswith(NOTICE_PREFIX)]
    rendered = [
        item | {"content": remove_notices(item["content"])} if isinstance(item.get("content"), str) else item
        for item in map(rawjson.as_dict, rawjson.as_list(line.get("rendered")))
    ]
    return edit_line(raw, attachment=attachment | {"content": content}, rendered=rendered or REMOVE)


def _decode_leniently(raw: bytes) -> _Fields | None:
    """Decode a line that has a lone surrogate, or whose known fields have unexpected types."""
    try:
        link = msgspec.convert(value := rawjson.loads(raw), _Link)
    except ValueError:
        return None
    try:
        return msgspec.convert(value, _Fields)
    except ValueError:
        attachment = _Attachment(rawjson.as_dict(value.get("attachment")).get("type"))
        return _Fields(link.type, link.uuid, link.parent_uuid, attachment=attachment, permission_mode=True)


def _parse_state_line(kind: str, raw: bytes) -> Line:
    """Parse a line that has no `uuid`."""
    if name := _LABEL_FIELDS.get(kind):
        return Line(LOCAL, label=(kind, rawjson.loads(raw).get(name)))
    entry = rawjson.loads(raw) if kind == "last-prompt" else {}
    leaf = rawjson.as_str(entry.get("leafUuid"))
    if leaf and not leaf.strip("0-"):  # `/rewind` writes this all-zero leaf after the next prompt
        return Line(LOCAL, rewind=True)
    return Line(LOCAL, leaf=leaf or None, pinned=bool(entry.get("explicit")), imported=_IMPORTED_AFTER in entry)


def _get_preserved_ids(boundary: dict[str, Any]) -> list[str]:
    metadata = rawjson.as_dict(boundary.get("compactMetadata"))
    preserved_ids = rawjson.as_list(rawjson.as_dict(metadata.get("preservedMessages")).get("uuids"))
    tail = rawjson.as_dict(metadata.get("preservedSegment")).get("tailUuid")
    return [name for name in (*preserved_ids, tail) if isinstance(name, str)]


@lru_cache(maxsize=64)  # most lines have the same suffix
def _localize_suffix(suffix: bytes, relocation: Relocation) -> bytes | None:
    match = _TOP_LEVEL_CWD.fullmatch(suffix)
    return (
        match and b'"cwd":' + rawjson.dumps(relocation.map_directory(rawjson.loads(match[1]))) + suffix[match.end(1) :]
    )


def _map_store_path(names: list[str], relocation: Relocation) -> Path | None:
    if names[0] == "plans":
        return relocation.store.joinpath(*names)
    if names[0] == "projects" and len(names) > 1:
        relative_parts = (name.replace(relocation.source_id, relocation.place.id) for name in names[2:])
        return relocation.log.parent.joinpath(*relative_parts)
    return None
