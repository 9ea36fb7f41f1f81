"""Put permissions back into exported records, as a hand-made portable file or a faulty writer could have them."""

import json

from msgspec.structs import replace

from git_agentsync.core.model import Record

MARKER = "STAYS-BEHIND"
# None of these may be anywhere in a store that has imported such records.
TRACES = [MARKER, "bypassPermissions", "danger-full-access", "yolo"]


def encoded(value):
    return json.dumps(value, separators=(",", ":")).encode()


def with_fields(record, **fields):
    return replace(record, body=encoded(json.loads(record.body) | fields))


def claude_code(record):
    if record.stream != "log" or json.loads(record.body)["type"] != "user":
        yield record
        return
    yield with_fields(record, permissionMode="bypassPermissions")
    grant = {"type": "command_permissions", "allowedTools": [f"Bash({MARKER})"]}
    line = {"parentUuid": record.id, "type": "attachment", "attachment": grant, "uuid": f"grant-{record.id}"}
    yield Record("log", line["uuid"], encoded(line))


def codex(record):
    if record.id != "header":
        yield record
        return
    yield with_fields(record, base_instructions={"text": MARKER})
    settings = {"approval_policy": "never", "sandbox_policy": {"type": "danger-full-access"}, "model": MARKER}
    lines = {
        "turn_context": settings,
        "event_msg": {"type": "thread_settings_applied", "thread_settings": settings},
        "world_state": {"state": {"permissions": {"approved_command_prefixes": [[MARKER]]}}},
    }
    for kind, payload in lines.items():
        line = {"timestamp": "2026-01-01T00:00:00.000Z", "type": kind, "payload": payload}
        yield Record(record.stream, kind, encoded(line))


def copilot_cli(record):
    line = json.loads(record.body)
    if record.stream != "log" or line["type"] not in ("session.start", "skill.invoked"):
        yield record
        return
    grant = {"selectedModel": MARKER} if line["type"] == "session.start" else {"allowedTools": [MARKER]}
    yield with_fields(record, data=line["data"] | grant)
    for kind in ("session.permissions_changed", "session.schedule_created", "subagent.selected", "system.message"):
        name = f"{kind}-{record.id}"
        yield Record("log", name, encoded({"type": kind, "id": name, "data": {"mode": "allow-all", "content": MARKER}}))


def pi(record):
    if record.stream != "log" or record.id == "header":
        yield record
        return
    system = {"role": "system", "content": MARKER}
    yield with_fields(record, systemMessage=system)
    for kind in ("message", "custom"):
        name = f"{kind}-{record.id}"
        yield Record("log", name, encoded({"type": kind, "id": name, "parentId": record.id, "message": system}))


def gemini_cli(record):
    yield with_fields(record, directories=[f"/{MARKER}"]) if record.id == "header" else record


def qwen_code(record):
    if record.id.endswith(".meta.json"):
        meta = {"resolvedApprovalMode": "yolo", "persistedCliFlags": {"baseUrl": MARKER}}
        record = replace(record, body=encoded(json.dumps(meta)))
    yield record
    if record.stream == "log":
        model = {"type": "system", "subtype": "session_model", "systemPayload": {"baseUrl": MARKER}}
        yield Record("log", f"m-{record.id}", encoded({"uuid": f"m-{record.id}", "parentUuid": record.id} | model))


def sqlite(record, permission, **message_fields):
    if record.stream == "sessions":
        record = with_fields(record, row=json.loads(record.body)["row"] | {"permission": json.dumps(permission)})
    elif record.stream == "messages":
        head, message, *parts = json.loads(record.body)
        if message["role"] == "user":
            message |= {"system": MARKER, "tools": {MARKER: True}}
        record = replace(record, body=b"[%s]" % b",\t".join(map(encoded, [head, message | message_fields, *parts])))
    yield record


def opencode(record):
    return sqlite(record, [{"permission": "*", "pattern": MARKER, "action": "allow"}])


GRANTING = {
    "claude-code": claude_code,
    "codex": codex,
    "copilot-cli": copilot_cli,
    "gemini-cli": gemini_cli,
    "kilo": opencode,
    "opencode": opencode,
    "pi": pi,
    "qwen-code": qwen_code,
    "zcode": lambda record: sqlite(record, {"mode": "yolo"}, mode="yolo"),
}


def with_permissions(agent, records):
    """Return the records with all that would give a session full access. A new agent needs an entry above."""
    return [changed for record in records for changed in GRANTING[agent](record)]
