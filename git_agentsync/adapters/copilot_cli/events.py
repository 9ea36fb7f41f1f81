"""Convert between Copilot CLI's records and agent-independent events."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from git_agentsync.adapters.base import uuid_from
from git_agentsync.adapters.common.patches import file_changes
from git_agentsync.adapters.common.records import label
from git_agentsync.adapters.copilot_cli.format import is_subagent_event
from git_agentsync.adapters.copilot_cli.store import TITLE
from git_agentsync.adapters.jsonl.format import LOG, read_line_events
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


def read(records: Iterable[Record]) -> Iterator[Event]:
    return read_line_events(records, _parse_events)


def _parse_events(line: dict[str, Any]) -> Iterator[Event]:
    data = rawjson.as_dict(line.get("data"))
    match None if is_subagent_event(line) else line.get("type"), data:
        case "user.message", {"content": str(text)} if text.strip() and not data.get("isAutopilotContinuation"):
            if not rawjson.as_str(data.get("source")).startswith(("skill-", "agent-")):  # not user input
                yield Prompt(text)
        case "assistant.message", _:
            if (text := rawjson.as_str(data.get("content"))).strip():
                yield Reply(text)
            for request in rawjson.as_list(data.get("toolRequests")):
                yield _parse_call(rawjson.as_dict(request), "name")
        case "tool.user_requested", _:
            yield _parse_call(data, "toolName")
        case "tool.execution_complete", {"toolCallId": str(call)}:
            result, error, shell = (rawjson.as_dict(data.get(name)) for name in ("result", "error", "shellExecution"))
            output = rawjson.as_str(result.get("content") or error.get("message"))
            output = re.sub(r"\n?<shellId: \S+ completed with exit code -?\d+>$", "", output)
            yield Result(call, output, not data.get("success") or bool(shell.get("exitCode")))
        case "session.compaction_complete", {"success": True, "summaryContent": str(text)}:
            yield Summary(text)


def _parse_call(request: dict[str, Any], name_field: str) -> Call:
    name, raw_arguments = str(request.get(name_field)), request.get("arguments")
    arguments = {"input": raw_arguments} if isinstance(raw_arguments, str) else rawjson.as_dict(raw_arguments)
    return Call(str(request.get("toolCallId")), name, arguments, tuple(_classify_call(name, arguments)))


def _classify_call(name: str, arguments: dict[str, Any]) -> Iterator[Command | FileChange | Question]:
    match name, arguments:
        case "bash" | "powershell" | "local_shell", {"command": str(line)}:
            yield Command(line, rawjson.as_str(arguments.get("description")))
        case "create", {"path": str(path), "file_text": str(content)}:
            yield FileChange(path, make_diff("", content))
        case "edit", {"path": str(path), "old_str": str(old)}:
            yield FileChange(path, make_diff(old, rawjson.as_str(arguments.get("new_str"))))
        case "apply_patch", {"input": str(patch)}:
            yield from file_changes(patch)
        case "ask_user", {"question": str(text)} | {"message": str(text)}:
            yield Question(text)


def compose(events: Sequence[Event], place: Place, title: str) -> list[Record]:
    """Return the records of a session. Copilot rejects it if an id is not a UUID or a required field is missing."""
    start = clock.get_time_ms() - 2 * len(events)
    header = {"sessionId": place.id, "version": 1, "producer": "git-agentsync", "copilotVersion": "0.0.0"}
    lines = [("session.start", header | {"startTime": clock.format_timestamp(start)})]
    lines += (line for event in events for line in _build_lines(event))
    records, parent = [], None
    for index, (kind, data) in enumerate(lines):
        line_id, timestamp = uuid_from(os.urandom(16)), clock.format_timestamp(start + index)
        line = {"type": kind, "data": data, "id": line_id, "timestamp": timestamp, "parentId": parent}
        records.append(Record(LOG, parent := line_id, rawjson.dumps(line)))
    return [*records, label(TITLE, title)]


def _build_lines(event: Event) -> Iterator[tuple[str, dict[str, Any]]]:
    message = {"messageId": uuid_from(os.urandom(16))}
    if isinstance(event, Call):
        call = {"toolCallId": event.id, "arguments": event.input}
        yield "assistant.message", message | {"content": "", "toolRequests": [call | {"name": event.name}]}
        yield "tool.execution_start", call | {"toolName": event.name}
    elif isinstance(event, Result):
        outcome = {"error": {"message": event.output}} if event.failed else {"result": {"content": event.output}}
        yield "tool.execution_complete", {"toolCallId": event.id, "success": not event.failed, **outcome}
    else:
        yield "assistant.message" if isinstance(event, Reply) else "user.message", message | {"content": event.text}
