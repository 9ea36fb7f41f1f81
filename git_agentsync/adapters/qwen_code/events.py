"""Convert between Qwen Code's records and agent-independent events."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from git_agentsync.adapters.common import parts
from git_agentsync.adapters.common.parts import Json
from git_agentsync.adapters.common.records import label
from git_agentsync.adapters.jsonl.format import LOG, read_line_events
from git_agentsync.adapters.qwen_code.format import get_message_parts
from git_agentsync.adapters.qwen_code.store import get_prompt_text
from git_agentsync.core.events import Call, Event, Prompt, Reply, Result, Summary
from git_agentsync.core.model import Record
from git_agentsync.core.session import Place
from git_agentsync.util import clock, rawjson


def read(records: Iterable[Record]) -> Iterator[Event]:
    return read_line_events(records, partial(_parse_events, unanswered={}))


def _parse_events(line: Json, unanswered: dict[str, str]) -> Iterator[Event]:
    content = get_message_parts(line)
    match line:
        case {"type": "user"} if line.get("subtype") in (None, "mid_turn_user_message"):
            if text := get_prompt_text(line):
                yield Prompt(text)
        case {"type": "assistant"}:
            if (text := parts.text_of(content)).strip():
                yield Reply(text)
            yield from (parts.call_of(call, unanswered) for call in parts.fields(content, "functionCall"))
        case {"type": "tool_result"}:
            yield from parts.results_of(parts.fields(content, "functionResponse"), unanswered)
        # `/compress-fast` only shortens outputs, and has no summary for the model to acknowledge.
        case {"systemPayload": {"compressedHistory": [{"parts": summary}, {"parts": answer}, *_]}}:
            if parts.text_of(answer).startswith(parts.ACKNOWLEDGEMENT):
                yield Summary(parts.text_of(summary).rsplit("\n\nResume the prior task", 1)[0])


def compose(events: Sequence[Event], place: Place, title: str) -> list[Record]:
    """Return the records of a session. The writer sets their parent ids, session id and directory."""
    lines: list[Json] = []

    def append_line(event: Event, kind: str, part: Json, **rest: object) -> None:
        name = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{place.id}/{len(lines)}"))
        head = {
            "uuid": name,
            "parentUuid": None,
            "timestamp": clock.format_timestamp(event.time or clock.get_time_ms()),
        }
        message = {"role": "model" if kind == "assistant" else "user", "parts": [part]}
        lines.append(head | {"type": kind, "message": message} | rest)

    for event in events:
        if isinstance(event, Call) and lines[-1]["type"] == "assistant":
            get_message_parts(lines[-1]).append({"functionCall": parts.function_call(event)})
        elif isinstance(event, Call):
            append_line(event, "assistant", {"functionCall": parts.function_call(event)})
        elif isinstance(event, Result):
            display_result = {
                "callId": event.id,
                "status": "error" if event.failed else "success",
                "resultDisplay": event.output,
            }
            call = get_message_parts(lines[-1])[-1]["functionCall"]
            append_line(event, "tool_result", parts.response_part(call, event), toolCallResult=display_result)
        elif event.text.strip():
            append_line(event, "user" if isinstance(event, Prompt) else "assistant", {"text": event.text})
    records = [Record(LOG, line["uuid"], rawjson.dumps(line)) for line in lines]
    return [*records, label("title", title)] if title else records
