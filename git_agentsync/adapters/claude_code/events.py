"""Convert between Claude Code's records and agent-independent events."""

import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from git_agentsync.adapters.claude_code.format import get_texts
from git_agentsync.adapters.common.records import label
from git_agentsync.adapters.jsonl.format import LOG
from git_agentsync.core.events import (
    Call,
    Command,
    Event,
    FileChange,
    Prompt,
    Question,
    Reply,
    Result,
    Summary,
    make_diff,
)
from git_agentsync.core.model import Record
from git_agentsync.core.session import Place
from git_agentsync.util import clock, rawjson

# Text that Claude Code and IDEs inject in the user role, alone or before the user's input.
_INJECTED = re.compile(
    r"(?s)(?:\s*<(system-reminder|(?:local-)?command-\w+|bash-std\w+|ide_\w+|[\w-]+-(?:notification|hook)"
    r"|(?:teammate|cross-session)-message|tick)(?: [^>]*)?>.*?(?:</\1>\s*|\Z)"
    r"|\[Request interrupted by user[ a-z]*\]\s*|Caveat: The messages below were generated.*)*"
)
_NOTIFICATION = "task-notification"


def read(records: Iterable[Record]) -> Iterator[Event]:
    is_stale = False  # whether the last compaction boundary is stale, so that its summary is ignored
    for record in records:
        if record.stream != LOG:
            continue
        is_stale = record.stale if record.compaction else is_stale
        line = rawjson.loads(record.body)
        if line.get("isMeta") or line.get("isSidechain"):
            continue
        timestamp = clock.parse_timestamp(line.get("timestamp"))
        for event in _parse_events(line, is_stale):
            event.time, event.origin = timestamp, record.origin
            yield event


def _extract_prompt(text: str, entry: dict[str, Any]) -> Iterator[Prompt]:
    """Yield the user's input in `text` without the injected prefix, unless it is empty or a notification."""
    kinds = entry.get("commandMode"), rawjson.as_dict(entry.get("origin")).get("kind")
    user_input = _INJECTED.sub("", text, count=1)
    if user_input.strip() and _NOTIFICATION not in kinds and not text.lstrip().startswith(f"<{_NOTIFICATION}>"):
        yield Prompt(re.sub(r"(?s)\A<bash-input>(.*)</bash-input>\Z", r"! \1", user_input))


def _parse_events(line: dict[str, Any], is_stale: bool) -> Iterator[Event]:
    attachment, message = line.get("attachment"), line.get("message")
    if isinstance(attachment, dict) and attachment.get("type") == "queued_command":
        for text in get_texts(attachment.get("prompt")):
            yield from _extract_prompt(text, attachment)
    if not isinstance(message, dict) or line.get("type") not in ("user", "assistant"):
        return
    content = message.get("content")
    if line.get("isCompactSummary"):
        if not is_stale:
            yield Summary("\n".join(get_texts(content)))
        return
    for block in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        match block:
            case {"type": "text", "text": str(text)} if text.strip():
                if line["type"] == "user":
                    yield from _extract_prompt(text, line)
                elif message.get("model") != "<synthetic>":
                    yield Reply(text)
            case {"type": "tool_use", "id": str(call), "name": str(name), "input": dict(arguments)}:
                yield Call(call, name, arguments, tuple(_classify_call(name, arguments)))
            case {"type": "tool_result", "tool_use_id": str(call)}:
                yield Result(call, "\n".join(get_texts(block.get("content"))), bool(block.get("is_error")))


def _classify_call(name: str, arguments: dict[str, Any]) -> Iterator[Command | FileChange | Question]:
    match name, arguments:
        case "Bash" | "PowerShell", {"command": str(line)}:
            yield Command(line, str(arguments.get("description") or ""))
        case "Write", {"file_path": str(path), "content": str(content)}:
            yield FileChange(path, make_diff("", content))
        case "Edit", {"file_path": str(path), "old_string": str(old), "new_string": str(new)}:
            yield FileChange(path, make_diff(old, new))
        case "MultiEdit", {"file_path": str(path), "edits": list(edits)}:
            for item in edits:
                yield from _classify_call("Edit", {"file_path": path, **item} if isinstance(item, dict) else {})
        case "NotebookEdit", {"notebook_path": str(path), "new_source": str(content)}:
            yield FileChange(path, make_diff("", content))
        case "AskUserQuestion", {"questions": list(questions)}:
            yield Question("\n".join(str(item.get("question", "")) for item in questions if isinstance(item, dict)))


def compose(events: Sequence[Event], place: Place, title: str) -> list[Record]:
    records, parent, start = [], None, clock.get_time_ms() - len(events)
    for index, event in enumerate(events):
        message = _build_message(event)
        line_id = str(uuid.uuid5(uuid.UUID(int=0), f"{place.id}/{index}"))
        if message["role"] == "assistant":
            message |= {"id": f"msg_{line_id.replace('-', '')}", "type": "message"}
        line = {
            "parentUuid": parent,
            "isSidechain": False,
            "type": message["role"],
            "message": message,
            "uuid": line_id,
            "timestamp": clock.format_timestamp(start + index),
            "cwd": place.directory,
            "sessionId": place.id,
        }
        records.append(Record(LOG, parent := line_id, rawjson.dumps(line)))
    return [*records, label("custom-title", title)]


def _build_message(event: Event) -> dict[str, Any]:
    if isinstance(event, Call):
        block = {"type": "tool_use", "id": event.id, "name": event.name, "input": event.input}
        return {"role": "assistant", "content": [block], "stop_reason": "tool_use"}
    if isinstance(event, Result):
        result = {"type": "tool_result", "tool_use_id": event.id, "content": event.output, "is_error": event.failed}
        return {"role": "user", "content": [result]}
    if isinstance(event, Reply):
        return {"role": "assistant", "content": [{"type": "text", "text": event.text}], "stop_reason": "end_turn"}
    return {"role": "user", "content": event.text}
