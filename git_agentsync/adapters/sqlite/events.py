"""Convert between message records and neutral events."""

from collections.abc import Iterable, Iterator, Sequence

from git_agentsync.adapters.common.patches import file_changes
from git_agentsync.adapters.common.records import digest_of
from git_agentsync.adapters.sqlite.database import Dialect, Row
from git_agentsync.adapters.sqlite.format import (
    MAIN,
    MESSAGES,
    SESSIONS,
    Head,
    Message,
    decode_message,
    encode_message,
    format_id_time,
    parse_object,
    parse_part,
)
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
from git_agentsync.util.rawjson import as_dict, as_list, as_str


def parse_events(dialect: Dialect, records: Iterable[Record]) -> Iterator[Event]:
    for record in records:
        if record.stream != MESSAGES or record.stale:
            continue
        head, message = decode_message(record.body)
        data = message.data
        if head.session != MAIN or as_dict(data.get("semantics")).get("providerVisibility") == "hidden":
            continue
        parts = [parse_object(part.data) for part in message.parts if part.kind in ("text", "tool")]
        if record.compaction:
            text = as_str(as_dict(data.get("summary")).get("body")) or _join_text(parts)
            events: Iterable[Event] = [Summary(text)] if text and not data.get("error") else []
        elif message.from_assistant:
            events = (event for part in parts for event in _parse_step(dialect, part))
        else:
            prompt = "" if data.get("synthetic") else _join_text(part for part in parts if not part.get("synthetic"))
            events = [Prompt(prompt)] if prompt else []
        created = message.row.get("time_created")
        for event in events:
            event.time, event.origin = created if isinstance(created, int) else 0, record.origin
            yield event


def _interpret_call(dialect: Dialect, tool: str, arguments: Row) -> Iterator[Command | FileChange | Question]:
    path, old, new, patch = (as_str(arguments.get(field)) for field in dialect.tool_fields)
    match dialect.tools.get(tool):
        case "run":
            yield Command(as_str(arguments.get("command")), as_str(arguments.get("description")))
        case "write":
            yield FileChange(path, make_diff("", as_str(arguments.get("content"))))
        case "edit":
            yield FileChange(path, make_diff(old, new))
        case "patch":
            yield from file_changes(patch)
        case "ask":
            yield from (
                Question(as_str(as_dict(question).get("question"))) for question in as_list(arguments.get("questions"))
            )


def _parse_step(dialect: Dialect, part: Row) -> Iterator[Event]:
    if part["type"] == "text":
        if text := _join_text([part]):
            yield Reply(text)
        return
    call_id, tool, state = as_str(part.get("callID")), as_str(part.get("tool")), as_dict(part.get("state"))
    arguments = as_dict(state.get("input"))
    yield Call(call_id, tool, arguments, tuple(_interpret_call(dialect, tool, arguments)))
    if state.get("status") == "completed":
        yield Result(call_id, *dialect.parse_output(tool, as_str(state.get("output")), as_dict(state.get("metadata"))))
    else:
        yield Result(call_id, as_str(state.get("error")) or "interrupted", failed=True)


def _join_text(parts: Iterable[Row]) -> str:
    return "\n\n".join(filter(None, (as_str(part.get("text")) for part in parts if not part.get("ignored"))))


def compose_records(dialect: Dialect, events: Sequence[Event], place: Place, title: str) -> list[Record]:
    columns, user, assistant = dialect.get_default_fields(place)
    start, tag = clock.get_time_ms() - len(events), digest_of(place.id.encode())[:14]
    row = {
        "slug": place.id,
        "title": rawjson.replace_surrogates(title),
        "version": "0.0.0",
        "time_created": start,
        **columns,
    }
    records = [Record(SESSIONS, MAIN, rawjson.dumps(Head(row)))]
    prompt_id = ""
    for now, event, next_event in zip(range(start, start + len(events)), events, [*events[1:], None], strict=True):
        # Ids increase with time as OpenCode's own do, because its clients sort by them.
        name = format_id_time(now) + tag
        if isinstance(event, Prompt):
            prompt_id = f"msg_{name}"
            data = {"role": "user", "time": {"created": now}, **user}
        else:
            data = {
                "role": "assistant",
                "time": {"created": now, "completed": now},
                "parentID": prompt_id,
                "path": {"cwd": place.directory, "root": place.root},
                "cost": 0,
                "tokens": {"input": 0, "output": 0, "reasoning": 0, "cache": {"read": 0, "write": 0}},
                "finish": "tool-calls" if isinstance(event, Call) else "stop",
                **assistant,
            }
        if content := _build_part(event, next_event, {"start": now, "end": now}):
            times = {"time_created": now, "time_updated": now}
            part = parse_part({"id": f"{dialect.part_prefix}_{name}", **times}, rawjson.dumps(content))
            body = encode_message(Message({"id": f"msg_{name}", **times}, data, [part]))
            records.append(Record(MESSAGES, f"msg_{name}", body))
    return records


def _build_part(event: Event, next_event: Event | None, span: Row) -> Row | None:
    """Return the part for `event`, or None for a result, which is stored in the part of its call."""
    if isinstance(event, Prompt | Reply):
        return {"type": "text", "text": event.text, "time": span}
    if not (isinstance(event, Call) and isinstance(next_event, Result)):
        return None
    if next_event.failed:
        state: Row = {"status": "error", "error": next_event.output}
    else:
        state = {"status": "completed", "output": next_event.output, "title": "", "metadata": {}}
    return {
        "type": "tool",
        "tool": event.name,
        "callID": event.id,
        "state": state | {"input": event.input, "time": span},
    }
