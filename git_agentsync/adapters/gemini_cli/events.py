"""Convert between a session's records and neutral events."""

import uuid
from collections.abc import Iterable, Iterator, Sequence

from git_agentsync.adapters.common import parts
from git_agentsync.adapters.common.records import label
from git_agentsync.adapters.gemini_cli import format
from git_agentsync.adapters.gemini_cli.format import Json
from git_agentsync.adapters.gemini_cli.reader import build_header_record, build_message_record, parse_entry
from git_agentsync.core.events import Call, Event, Prompt, Reply, Result, Summary
from git_agentsync.core.model import Record
from git_agentsync.util import clock, rawjson

_SYSTEM_PROMPTS = (
    "System: Potential loop detected",
    "System: Please continue.",
)  # injected by Gemini with the user role
_INTERRUPTED = "[The previous response was interrupted"


def parse_events(records: Iterable[Record]) -> Iterator[Event]:
    """Yield the events, with each summary before the turns that its compression kept and the model still sees."""
    turns: list[tuple[str, list[Event]]] = []
    pending_calls: dict[str, str] = {}
    for record in records:
        if record.stream != format.MESSAGES or record.stale:
            continue
        body = rawjson.parse_object(record.body) or {}
        if not record.compaction:
            turns.append((record.id, _attach_metadata(_parse_message(body, pending_calls), record)))
        elif summary := _extract_summary(body):
            kept = set(map(rawjson.as_str, rawjson.as_dict(body.get("originals")).values()))
            split = next((index for index, (record_id, _) in enumerate(turns) if record_id in kept), len(turns))
            yield from (event for _, events in turns[:split] for event in events)
            yield from _attach_metadata([Summary(summary)], record)
            del turns[:split]
    yield from (event for _, events in turns for event in events)


def _attach_metadata(events: Iterable[Event], record: Record) -> list[Event]:
    result = list(events)
    for event in result:
        event.time, event.origin = record.time, record.origin
    return result


def _extract_summary(compression: Json) -> str:
    """Return a compression's summary. There is none if Gemini only shortened outputs, and kept every turn."""
    first_messages = map(rawjson.as_dict, rawjson.as_list(compression.get("messages"))[:2])
    texts = [parts.text_of(message.get("content")) for message in first_messages]
    return texts[0] if texts[1:] == [parts.ACKNOWLEDGEMENT] else ""


def _parse_message(message: Json, pending_calls: dict[str, str]) -> Iterator[Event]:
    """Yield the events of `message`. A result is stored with its call and in the next message, but yielded once."""
    if message.get("type") == "user":
        responses = parts.fields(message.get("content"), "functionResponse")
        yield from parts.results_of(responses, pending_calls)
        if not responses and (text := format.extract_prompt(message)) and not text.startswith(_SYSTEM_PROMPTS):
            yield Prompt(text)
        return
    text = parts.text_of(message.get("content"))
    if text.strip() and not text.startswith(_INTERRUPTED):
        yield Reply(text)
    for call in format.get_tool_calls(message):
        yield (call_event := parts.call_of(call, pending_calls))
        result = call.get("result")
        responses = parts.fields(result, "functionResponse")
        if result and not responses:
            responses = [{"response": {"output": parts.text_of(result)}}]
        matching = [
            {"id": call_event.id, **response}
            for response in responses
            if response.get("id", call_event.id) == call_event.id
        ]
        yield from parts.results_of(matching, pending_calls, call.get("status") in ("error", "cancelled"))


def compose_records(events: Sequence[Event], session_id: str, title: str) -> list[Record]:
    now = clock.get_time_ms()
    messages: list[Json] = []

    def add_message(event: Event, role: str, content: object) -> None:
        message_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{session_id}/{len(messages)}"))
        messages.append(
            {"id": message_id, "timestamp": clock.format_timestamp(event.time or now), "type": role, "content": content}
        )

    for event in events:
        if isinstance(event, Prompt):
            # A resume would remove a prompt that looks like a command, such as "/src/a.py is broken".
            add_message(
                event, "user", [{"text": f"Prompt: {event.text}" if format.is_ignored(event.text) else event.text}]
            )
        elif isinstance(event, Reply) and event.text.strip():
            add_message(event, "gemini", event.text)
        elif isinstance(event, Call):
            # The API requires a call to follow a user message, so it is attached to the preceding reply.
            if messages[-1]["type"] != "gemini":
                add_message(event, "gemini", "")
            messages[-1]["toolCalls"] = [parts.function_call(event)]
        elif isinstance(event, Result):
            (call,) = messages[-1]["toolCalls"]
            result = [parts.response_part(call, event)]
            call.update(result=result, resultDisplay=event.output, status="error" if event.failed else "success")
            add_message(event, "user", result)
    records = [build_header_record(clock.format_timestamp(now))]
    records += [build_message_record(parse_entry(message), rawjson.dumps(message)) for message in messages]
    return [*records, label(format.TITLE, title)] if title else records
