"""Parse and rewrite Qwen Code's lines.

It resumes from the last one. The parent of a `rewind` line is the undo target.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from git_agentsync.adapters.base import uuid_from
from git_agentsync.adapters.common.notices import may_contain_notice, remove_notice_parts, remove_notices
from git_agentsync.adapters.common.parts import Json, parts
from git_agentsync.adapters.jsonl.format import (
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
from git_agentsync.adapters.qwen_code.store import get_output_directory
from git_agentsync.util import clock, rawjson
from git_agentsync.util.rawjson import as_dict, as_list, as_str

_KINDS = {"user": PROMPT, "assistant": REPLY, "tool_result": RESULT}
# Qwen Code skips lines of these subtypes, so they must not become parents.
_IGNORED_SUBTYPES = {
    *("session_artifact_event", "session_artifact_snapshot", "session_sources_snapshot", "generated_ui_state"),
    *("managed_session_header_v1", "managed_session_event_v1", "managed_session_commit_v1"),
    "managed_session_snapshot_base_v1",
}
# `session_model` holds a server address, `agent_bootstrap` a system prompt, and `goal_state` starts an agent run.
_LOCAL_SUBTYPES = {
    *("session_model", "agent_bootstrap", "goal_state", "rewind", "custom_title", "ui_telemetry", "turn_result"),
    *("attribution_snapshot", "file_history_snapshot", "branch_checkpoint", "session_source", "parent_session"),
    *("session_approval_mode", "session_workflow_mode", "session_automatic_memory", "session_execution_engine"),
    *("permission_context_snapshot", "memory_catalog_snapshot", "turn_attempt"),
}
_SYNCED_SUBTYPES = {
    *("chat_compression", "slash_command", "at_command", "notification", "background_task_completed", "cron"),
    *("mid_turn_user_message", "realtime_message", "omni_recall", "goal_runtime", "goal_turn_end"),
    *("microcompaction", "session_clear", "input_rejected", "background_notification_delivery"),
    *("tool_loop_end", "code_mode_tool_result", "user_text_elements", "agent_mention", "agent_message"),
    *("agent_launch_prompt", "agent_retry", "agent_session_ready"),
}
TYPES = {*_KINDS, "system", *_IGNORED_SUBTYPES, *_LOCAL_SUBTYPES, *_SYNCED_SUBTYPES}
# The `partMetadata` keys of the two context snapshots, which a compression copies into its history.
_SNAPSHOT_KEYS = frozenset({"qwen-code:permission-context", "qwen-code:memory-catalog-snapshot"})


class QwenFormat(Format):
    def parse(self, raw: bytes, is_main: bool) -> Line | None:
        if (value := rawjson.parse_object(raw)) is None:
            return None
        subtype, payload = as_str(value.get("subtype")), as_dict(value.get("systemPayload"))
        name, parent = as_str(value.get("uuid")), as_str(value.get("parentUuid")) or None
        if not name or subtype in _IGNORED_SUBTYPES:
            return Line(LOCAL)
        if _is_local(subtype) or "agentsync" in value:
            title = ("title", as_str(payload.get("customTitle"))) if subtype == "custom_title" else None
            return Line(LOCAL, name, parent, label=title, rewind=subtype == "rewind", imported="agentsync" in value)
        if subtype == "chat_compression" and (history := as_list(payload.get("compressedHistory"))):
            return Line(COMPACTION, name, parent, private=_remove_context(history) != history)
        # A user line with a subtype, such as a message sent during a turn, does not start a turn.
        kind = NOTE if subtype else _KINDS.get(as_str(value.get("type")), NOTE)
        is_private = value.get("type") == "user" and ("executionContext" in value or may_contain_notice(raw))
        line = Line(kind, name, parent, private=is_private, ends_turn=kind is REPLY)
        for part in parts(get_message_parts(value)):
            if isinstance(call := part.get("functionCall"), dict):
                line.calls = [*line.calls, as_str(call.get("id"))]
            if isinstance(response := part.get("functionResponse"), dict):
                line.answered_calls = [*line.answered_calls, as_str(response.get("id"))]
        return line

    def scrub(self, raw: bytes) -> bytes:
        """Remove a prompt's approval mode and notices, and the machine description that `/compress-fast` copies."""
        if (line := rawjson.loads(raw)).get("type") == "user":
            return edit_line(_remove_prompt_notices(raw, line), executionContext=REMOVE)
        payload = rawjson.loads(raw)["systemPayload"]
        return edit_line(
            raw, systemPayload=payload | {"compressedHistory": _remove_context(payload["compressedHistory"])}
        )

    def scrub_file(self, name: str, content: bytes) -> bytes:
        """Remove the approval mode, the sandbox and the server with which a sub-agent would be resumed."""
        if not name.endswith(".meta.json"):
            return content
        normalized = rawjson.dumps(rawjson.parse_object(content) or {})
        return edit_line(normalized, resolvedApprovalMode=REMOVE, persistedCliFlags=REMOVE)

    def set_parent(self, raw: bytes, parent: str | None) -> bytes:
        return edit_line(raw, parentUuid=parent)

    def localize(self, raw: bytes, relocation: Relocation) -> bytes:
        """Set `sessionId` and `cwd`. Qwen Code rejects a log that has two ids or starts in another directory."""
        place = relocation.place
        if relocation.references_store(raw) and b'"functionResponse"' in raw:
            source, target = get_output_directory(relocation.origin.directory), get_output_directory(place.directory)

            def map_path(names: list[str]) -> Path | None:
                return relocation.store.joinpath(target, *names[2:]) if "/".join(names[:2]) == source else None

            raw = relocation.rewrite_store_paths(raw, map_path)
        return edit_line(raw, sessionId=place.id, cwd=place.directory)

    def build_trailer(self, session_id: str, leaf: str | None, old_leaf: str | None) -> Iterable[bytes]:
        # Qwen Code treats an unknown subtype as corruption.
        return [_build_system_line(session_id, leaf, agentsync="import")]

    def build_label_lines(self, session_id: str, labels: Mapping[str, Any], leaf: str | None) -> Iterable[bytes]:
        if "title" not in labels:
            return []
        payload = {"customTitle": labels["title"], "titleSource": "manual"}
        return [_build_system_line(session_id, leaf, subtype="custom_title", systemPayload=payload)]


def get_message_parts(line: Json) -> Any:
    return as_dict(line.get("message")).get("parts")


def _is_local(subtype: str) -> bool:
    """Return whether a subtype is machine state. An unknown one is if it is named like a setting or a snapshot."""
    is_state = subtype.startswith("session_") or subtype.endswith("_snapshot")
    return subtype in _LOCAL_SUBTYPES or (is_state and subtype not in _SYNCED_SUBTYPES)


def _remove_context(history: list[Any]) -> list[Any]:
    """Return a compressed history without the context messages, the snapshot parts and autosync's notices."""
    return [_remove_snapshots(message) for message in history if not _is_context(message)]


def _remove_snapshots(message: Any) -> Any:
    content = as_list(as_dict(message).get("parts"))
    kept = [part for part in content if _SNAPSHOT_KEYS.isdisjoint(as_dict(as_dict(part).get("partMetadata")))]
    kept = remove_notice_parts(kept)
    return message if kept == content else message | {"parts": kept}


def _is_context(message: Any) -> bool:
    content = parts(as_dict(message).get("parts"))
    return bool(content) and all(as_str(part.get("text")).startswith("<system-reminder>") for part in content)


def _remove_prompt_notices(raw: bytes, line: Json) -> bytes:
    """Remove autosync's notices from a prompt's parts, and from the copy of the hooks' output in its payload."""
    kept_parts = remove_notice_parts(as_list(get_message_parts(line)))
    raw = edit_line(raw, message=as_dict(line.get("message")) | {"parts": kept_parts})
    if "hookContext" not in (payload := as_dict(line.get("systemPayload"))):
        return raw
    context = remove_notices(as_str(payload.pop("hookContext")))
    return edit_line(raw, systemPayload=payload | ({"hookContext": context} if context else {}))


def _build_system_line(session_id: str, parent: str | None, **rest: Any) -> bytes:
    head = {"uuid": uuid_from(os.urandom(16)), "parentUuid": parent, "sessionId": session_id}
    return rawjson.dumps(head | {"timestamp": clock.format_timestamp(clock.get_time_ms()), "type": "system"} | rest)
