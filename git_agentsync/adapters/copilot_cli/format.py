"""Parse and rewrite Copilot CLI's events. They are ordered by file position, and `parentId` may be dangling."""

from git_agentsync.adapters.common.notices import may_contain_notice, remove_wrapped_notices
from git_agentsync.adapters.jsonl.format import (
    AUXILIARY,
    COMPACTION,
    LOCAL,
    NOTE,
    PROMPT,
    REPLY,
    RESULT,
    Format,
    Line,
    Relocation,
    edit_line,
)
from git_agentsync.errors import UnknownLayout
from git_agentsync.util import rawjson

# Events of these kinds restore allow-all, modes, schedules, remote control or a custom agent, or are bookkeeping.
_LOCAL_PREFIXES = (
    *("session.", "permission.", "human_response.", "external_tool.", "mcp.", "hook.", "model."),
    *("system.message", "subagent.selected", "subagent.deselected"),
)
_SYNCED_PREFIXES = (  # exceptions to _LOCAL_PREFIXES
    *("session.start", "session.info", "session.warning", "session.error", "session.task_complete"),
    *("session.compaction_", "session.context_cleared", "session.truncation"),
    *("session.binary_asset", "session.fusion_"),
)
# The known event types. `session.` types are listed individually, since a new one would silently not be synced.
_SESSION_TYPES = """start info warning error task_complete compaction_start compaction_complete context_cleared
truncation binary_asset fusion_change_checkpoint fusion_commit_started fusion_completed fusion_handoff fusion_resolved
fusion_route_failed auto_mode_resolved autopilot_objective_changed canvas.recorded canvas.removed completion_receipt
context_changed handoff mode_changed mode_notice_delivered model_change model_deselected permission_recovery
permissions_changed plan_changed remote_steerable_changed request_body_compression_disabled resume schedule_cancelled
schedule_created schedule_rearmed session_limits_changed shutdown usage_checkpoint usage_record
workspace_file_changed"""
_OTHER_TYPES = """abort agentsync.compaction user.message system.message system.notification assistant.* tool.*
tool_search.* skill.* subagent.* permission.* human_response.* external_tool.* mcp.* hook.* model.*"""
TYPES = " session.".join([_OTHER_TYPES, *_SESSION_TYPES.split()])
_HEADER_FIELDS = ("sessionId", "version", "producer", "copilotVersion", "startTime")
_PRIVATE_FIELDS = frozenset({"allowedTools", "agentMode", "checkpointPath"})


class CopilotFormat(Format):
    linked = False

    def parse(self, raw: bytes, is_main: bool) -> Line | None:
        if (event := rawjson.parse_object(raw)) is None:
            return None
        kind, data = rawjson.as_str(event.get("type")), rawjson.as_dict(event.get("data"))
        line = Line(NOTE, rawjson.as_str(event.get("id")), private=not _PRIVATE_FIELDS.isdisjoint(data))
        if kind.startswith(_LOCAL_PREFIXES) and not kind.startswith(_SYNCED_PREFIXES):
            line.kind = LOCAL
        elif kind == "session.start":
            if data.get("version", 1) != 1:
                raise UnknownLayout("its log")
            line.kind, line.private = AUXILIARY, True
        elif is_subagent_event(event):
            pass
        elif kind == "user.message":
            line.kind, line.private = PROMPT, line.private or may_contain_notice(raw)
        elif kind == "assistant.message":
            line.kind, line.ends_turn = REPLY, True
            requests = map(rawjson.as_dict, rawjson.as_list(data.get("toolRequests")))
            line.calls = [str(request.get("toolCallId")) for request in requests]
        elif kind == "tool.execution_complete" and not data.get("isUserRequested"):
            line.kind, line.answered_calls = RESULT, [str(data.get("toolCallId"))]
        elif kind == "session.context_cleared" or (kind == "session.compaction_complete" and data.get("success")):
            line.kind = COMPACTION
        line.truncation = kind == "session.info" and data.get("infoType") == "rewind"
        return line

    def scrub(self, raw: bytes) -> bytes:
        event = rawjson.loads(raw)
        data = rawjson.as_dict(event.get("data"))
        if isinstance(prompt := data.get("transformedContent"), str):
            data["transformedContent"] = remove_wrapped_notices(prompt)
        synced_fields = _HEADER_FIELDS if event["type"] == "session.start" else data.keys() - _PRIVATE_FIELDS
        return edit_line(raw, data={name: value for name, value in data.items() if name in synced_fields})

    def localize(self, raw: bytes, relocation: Relocation) -> bytes:
        if b'"session.start"' in raw and (event := rawjson.loads(raw)).get("type") == "session.start":
            return edit_line(raw, data=event["data"] | {"sessionId": relocation.place.id})
        return raw

    def demote_compaction(self, raw: bytes, parent: str | None) -> bytes:
        """Change the event's type to one that Copilot ignores. If omitted, it would later be treated as rewound."""
        return edit_line(raw, type="agentsync.compaction")


def is_subagent_event(event: dict[str, object]) -> bool:
    """Return whether `event` belongs to a sub-agent, in which case it is never sent to the main model."""
    return bool(event.get("agentId") or rawjson.as_dict(event.get("data")).get("parentToolCallId"))
