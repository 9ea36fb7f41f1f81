"""Convert between a session's main thread and neutral events."""

import json
import re
import shlex
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from git_agentsync import __version__
from git_agentsync.adapters.codex import format
from git_agentsync.adapters.codex.format import INJECTED_CONTEXT, MAIN, extract_text
from git_agentsync.adapters.common.patches import file_changes
from git_agentsync.adapters.common.records import label
from git_agentsync.core.events import Call, Command, Event, FileChange, Prompt, Question, Reply, Result, Summary
from git_agentsync.core.model import Record
from git_agentsync.core.session import Place
from git_agentsync.util import clock, paths, rawjson

_SHELL_TOOLS = ("exec_command", "shell", "shell_command", "container.exec", "local_shell")
_SHELL = re.compile(r"(?:.*[/\\])?(?:(?:ba|z|da)?sh|pwsh|powershell)(?:\.exe)?", re.IGNORECASE)
# Codex applies such a command as a patch, without running a shell.
_PATCH_COMMAND = re.compile(r"\s*apply_?patch\s+<<\s*(['\"]?)(\w+)\1\n(\*\*\* Begin Patch\n.*)\n\2\s*", re.DOTALL)
_OUTPUT_HEADER = re.compile(
    r"(?:(?:Chunk ID|Wall time|Exit code|Original token count|Total output lines): .*\n"
    r"|Process (?:exited|running) .*\n)+"
    r"Output:\n?"
)
_EXIT_CODE = re.compile(r"(?:Exit code:|exited with code) (-?\d+)")
_REJECTION = re.compile(
    r"aborted\b|unsupported (?:custom tool )?call|failed to parse|\w+ (?:verification )?failed\b|.* rejected by user$"
)

_Entry = tuple[str, dict[str, Any]]  # a line's type and payload


def parse_events(records: Iterable[Record]) -> Iterator[Event]:
    summary = ""
    for record in records:
        if record.stream != MAIN or not (record.compaction or b'"response_item"' in record.body):
            continue
        line = rawjson.loads(record.body)
        events: Iterable[Event] = ()
        match line:
            case {"metadata": {"compaction_output": True}, "payload": dict(item)}:
                summary = extract_text(item.get("content"))
            case {"type": "response_item", "payload": dict(item)}:
                events = _parse_item(item, record.id)
            case {"type": "compacted", "payload": dict(item)} if not record.stale:
                # The stored message is a preamble followed by the model's summary.
                message = extract_text(item.get("message"))
                events = [Summary(summary if summary and message.endswith(summary) else message)]
        for event in events:
            event.time, event.origin = clock.parse_timestamp(line.get("timestamp")), record.origin
            yield event


def _parse_item(item: dict[str, Any], record_id: str) -> Iterator[Event]:
    kind, call_id = str(item.get("type")), str(item.get("call_id") or record_id)
    if item.get("role") == "user":
        if text := _extract_prompt(item):
            yield Prompt(text)
    elif item.get("role") == "assistant":
        if text := extract_text(item.get("content")):
            yield Reply(text)
    elif kind.endswith("_output"):
        yield Result(call_id, *_parse_output(item.get("output")))
    elif kind.endswith("_call"):
        name, arguments = str(item.get("name") or kind.removesuffix("_call")), _parse_arguments(item)
        yield Call(call_id, name, arguments, _interpret_call(name, arguments))
        if not item.get("call_id"):  # the provider ran it, and does not reveal the result
            yield Result(call_id, "", item.get("status") == "failed")


def _parse_arguments(item: dict[str, Any]) -> dict[str, Any]:
    match item:
        case {"arguments": dict(values)} | {"action": dict(values)}:
            return values
        case {"arguments": str(text)}:
            parsed = rawjson.parse_object(text)
            return {"input": text} if parsed is None else parsed
        case {"input": text}:
            return {"input": text}
    return {}


def _extract_prompt(item: dict[str, Any]) -> str:
    """Return the parts of a user message that the user typed."""
    match item:
        case {
            "content": list(parts),
            "internal_chat_message_metadata_passthrough": {"content_item_kinds": list(kinds)},
        } if len(parts) == len(kinds) and "unknown" not in kinds:
            return extract_text(
                [part for part, kind in zip(parts, kinds, strict=True) if str(kind).startswith("user.")]
            )
        case {"content": list(parts)}:
            return extract_text([part for part in parts if not INJECTED_CONTEXT.fullmatch(extract_text([part]))])
    return ""


def _interpret_call(name: str, arguments: dict[str, Any]) -> tuple[Command | FileChange | Question, ...]:
    if name == "apply_patch":
        return tuple(file_changes(extract_text(arguments.get("input"))))
    if name == "request_user_input" and isinstance(questions := arguments.get("questions"), list):
        return tuple(
            Question(extract_text(question.get("question"))) for question in questions if isinstance(question, dict)
        )
    if name not in _SHELL_TOOLS:
        return ()
    match arguments.get("cmd") or arguments.get("command"):
        case ["apply_patch", str(patch)]:
            return tuple(file_changes(patch))
        case [str(shell), *_, "-c" | "-lc" | "-Command", str(line)] if _SHELL.fullmatch(shell):
            pass
        case [*words]:
            line = shlex.join(map(str, words))
        case other:
            line = extract_text(other)
    if patch_match := _PATCH_COMMAND.fullmatch(line):
        return tuple(file_changes(patch_match[3]))
    return (Command(line, extract_text(arguments.get("justification"))),) if line else ()


def _parse_output(output: Any) -> tuple[str, bool]:
    """Return `output` without Codex's header, and whether the call failed."""
    text = extract_text(output)
    match rawjson.parse_object(text):
        case {"output": str(stdout), "metadata": {"exit_code": code}}:
            return stdout, code != 0
        case {"answers": dict(answers)}:
            values = (answer.get("answers") or () for answer in answers.values() if isinstance(answer, dict))
            return "\n".join(", ".join(map(str, answer)) for answer in values), False
    # A patch sent as a command has two headers. The text after an exit code is the command's output.
    start = 0
    while header := _OUTPUT_HEADER.match(text, start):
        start = header.end()
        if exit_match := _EXIT_CODE.search(header[0]):
            return text[start:], exit_match[1] != "0"
    return text[start:], not start and bool(_REJECTION.match(text))


def compose_records(events: Sequence[Event], place: Place, title: str) -> list[Record]:
    """Return the records of a new thread. Each event is written once for the model and once for the history view."""
    now = clock.get_time_ms()
    meta = {"timestamp": clock.format_timestamp(now), "originator": "git-agentsync", "cli_version": __version__}
    records = [Record(format.MAIN, format.HEADER, rawjson.dumps(meta | {"source": "cli", "history_mode": "paginated"}))]
    position = format.Position()
    starts = [index for index, event in enumerate(events) if isinstance(event, Prompt)]
    for start, stop in zip(starts, [*starts[1:], len(events)], strict=False):
        timestamp = clock.format_timestamp(events[start].time or now)
        for kind, payload in _TurnBuilder(place, start).build_entries(events[start:stop]):
            # Codex skips a line with a lone surrogate.
            text = json.dumps(
                {"timestamp": timestamp, "type": kind, "payload": payload}, ensure_ascii=False, separators=(",", ":")
            )
            line = format.parse_line(rawjson.replace_surrogates(text).encode())
            if line and (record := position.advance(line, format.MAIN)):
                records.append(record)
    return [*records, label(format.TITLE, title, now)] if title else records


class _TurnBuilder:
    def __init__(self, place: Place, index: int) -> None:
        self._place = place
        self._id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{place.id} {index}"))

    def build_entries(self, events: Sequence[Event]) -> Iterator[_Entry]:
        yield "event_msg", {"type": "task_started", "turn_id": self._id}
        command = ""
        for index, event in enumerate(events):
            item_id = f"{self._id}-{index}"
            match event:
                case Prompt(text=text):
                    yield _build_message("user", "input_text", text)
                    yield self._build_view_item("UserMessage", item_id, content=[{"type": "text", "text": text}])
                case Reply(text=text):
                    yield self._build_view_item("AgentMessage", item_id, content=[{"type": "Text", "text": text}])
                    yield _build_message("assistant", "output_text", text)
                case Call(meaning=[Command() as shell_command]):
                    command = shell_command.line
                    yield _build_call(event.id, "exec_command", {"cmd": command})
                case Call():
                    command = ""
                    yield _build_call(event.id, event.name, event.input)
                case Result():
                    if command:
                        yield self._build_command_item(command, event)
                    output = f"Exit code: 1\nOutput:\n{event.output}" if event.failed else event.output
                    yield "response_item", {"type": "function_call_output", "call_id": event.id, "output": output}
        yield "event_msg", {"type": "task_complete", "turn_id": self._id, "last_agent_message": None}

    def _build_view_item(self, kind: str, item_id: str, **fields: Any) -> _Entry:
        item = {"type": kind, "id": item_id, **fields}
        return "event_msg", {"type": "item_completed", "thread_id": self._place.id, "turn_id": self._id, "item": item}

    def _build_command_item(self, command: str, result: Result) -> _Entry:
        return self._build_view_item(
            "CommandExecution",
            result.id,
            command=["sh", "-c", command],
            cwd="file:///" + quote(paths.parse_path(self._place.directory).as_posix().lstrip("/"), safe="/:"),
            parsed_cmd=[{"type": "unknown", "cmd": command}],
            source="agent",
            status="failed" if result.failed else "completed",
            aggregated_output=result.output,
            exit_code=int(result.failed),
        )


def _build_message(role: str, kind: str, text: str) -> _Entry:
    return "response_item", {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def _build_call(call_id: str, name: str, arguments: dict[str, Any]) -> _Entry:
    text = rawjson.dumps(arguments).decode()
    return "response_item", {"type": "function_call", "name": name, "arguments": text, "call_id": call_id}
