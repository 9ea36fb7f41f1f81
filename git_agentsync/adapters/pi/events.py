"""Convert between pi's records and agent-independent events."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from git_agentsync.adapters.common.records import label
from git_agentsync.adapters.jsonl.format import LOG, read_line_events
from git_agentsync.adapters.pi.format import HEADER, get_blocks, get_text
from git_agentsync.core.events import Call, Command, Event, FileChange, Prompt, Reply, Result, Summary, make_diff
from git_agentsync.core.model import Record
from git_agentsync.core.session import Place
from git_agentsync.util import clock, rawjson

# The terminal UI crashes on a reply that has no usage.
_TOKENS = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0}
_USAGE = _TOKENS | {"totalTokens": 0, "cost": _TOKENS | {"total": 0}}


def read(records: Iterable[Record]) -> Iterator[Event]:
    return read_line_events(records, _parse_events)


def _parse_events(entry: dict[str, Any]) -> Iterator[Event]:
    if entry.get("type") == "compaction":
        yield Summary(rawjson.as_str(entry.get("summary")))
    match message := rawjson.as_dict(entry.get("message")):
        case {"role": "user"}:
            yield Prompt(get_text(message))
        case {"role": "assistant"}:
            if (text := get_text(message)).strip():
                yield Reply(text)
            for block in get_blocks(message.get("content"), "toolCall"):
                name, arguments = str(block.get("name")), rawjson.as_dict(block.get("arguments"))
                yield Call(str(block.get("id")), name, arguments, tuple(_classify_call(name, arguments)))
        case {"role": "toolResult", "toolCallId": str(call)}:
            yield Result(call, get_text(message), bool(message.get("isError")))
        case {"role": "bashExecution", "command": str(line)} if not message.get("excludeFromContext"):
            yield Call(call := str(entry.get("id")), "bash", {"command": line}, (Command(line),))
            yield Result(call, rawjson.as_str(message.get("output")), bool(message.get("exitCode")))


def _classify_call(name: str, arguments: dict[str, Any]) -> Iterator[Command | FileChange]:
    match name, arguments:
        case "bash" | "powershell", {"command": str(line)}:
            yield Command(line)
        case "write", {"path": str(path), "content": str(content)}:
            yield FileChange(path, make_diff("", content))
        case "edit", {"path": str(path)}:
            for change in map(rawjson.as_dict, rawjson.as_list(arguments.get("edits")) or [arguments]):
                yield FileChange(
                    path, make_diff(*(rawjson.as_str(change.get(side)) for side in ("oldText", "newText")))
                )


def compose(events: Sequence[Event], place: Place, title: str) -> list[Record]:
    """Return the records of a session. The writer sets the header's id and directory, and the parent ids."""
    start, names = (
        clock.get_time_ms() - len(events),
        {event.id: event.name for event in events if isinstance(event, Call)},
    )
    header = {"type": "session", "version": 3, "id": "", "timestamp": clock.format_timestamp(start), "cwd": ""}
    records = [Record(LOG, HEADER, rawjson.dumps(header))]
    for index, event in enumerate(events):
        entry = {"type": "message", "id": f"{index:08x}", "timestamp": clock.format_timestamp(start + index)}
        message = _build_message(event, names) | {"timestamp": start + index}
        records.append(Record(LOG, entry["id"], rawjson.dumps(entry | {"message": message})))
    return [*records, label("title", title)]


def _build_message(event: Event, names: dict[str, str]) -> dict[str, Any]:
    if isinstance(event, Call):
        block = {"type": "toolCall", "id": event.id, "name": event.name, "arguments": event.input}
        return {"role": "assistant", "content": [block], "usage": _USAGE, "stopReason": "toolUse"}
    content = [{"type": "text", "text": event.output if isinstance(event, Result) else event.text}]
    if isinstance(event, Result):
        call = {"toolCallId": event.id, "toolName": names[event.id], "isError": event.failed}
        return {"role": "toolResult", "content": content, **call}
    if isinstance(event, Reply):
        return {"role": "assistant", "content": content, "usage": _USAGE, "stopReason": "stop"}
    return {"role": "user", "content": content}
