"""Pair tool calls with their results, and convert events to steps with a status and a risk."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from git_agentsync.core.events import Call, Command, Event, FileChange, Prompt, Question, Reply, Result, Summary
from git_agentsync.util.rawjson import replace_surrogates
from git_agentsync.view.risk import Risk, classify_command, classify_write

_MAX_JSON_DEPTH = 40
# An interrupted call has no result, and must not block the output of the remaining events.
_MAX_LOOKAHEAD = 500

Kind = Literal["user", "assistant", "summary", "cmd", "file", "q", "a", "tool"]
Status = Literal["ok", "failed"]


class Step(Struct):
    """A message or an action. Its strings are untrusted: escape control characters before displaying them."""

    kind: Kind
    time: int = 0  # epoch milliseconds, 0 if unknown
    machine: str = ""
    hostname: str = ""
    text: str = ""  # user, assistant, summary, q, a
    tool: str = ""  # the tool's name in the agent
    command: str = ""
    rationale: str = ""
    path: str = ""
    change: str = ""  # unified-diff lines
    deleted: bool = False
    input: dict[str, Any] | None = None  # tool
    output: str = ""
    status: Status | None = None  # None unless it is a call that has a result
    risk: Risk | None = None  # None unless it is a cmd or a file


def build_steps(events: Iterable[Event]) -> Iterator[Step]:
    for pair in pair_events(events, _MAX_LOOKAHEAD):
        match event := pair.event:
            case Prompt():
                yield _make_step("user", event, text=event.text)
            case Reply():
                yield _make_step("assistant", event, text=event.text)
            case Summary():
                yield _make_step("summary", event, text=event.text)
            case Call():
                yield from _convert_call(event, pair.result)
            case Result():
                yield _make_step("tool", event, output=event.output, status=_get_status(event))


def get_last_turns(steps: Iterable[Step], turn_count: int) -> list[Step]:
    """Return the steps of the last `turn_count` turns. A turn begins with a user prompt."""
    turns: deque[list[Step]] = deque([[]], maxlen=turn_count)
    for step in steps:
        if step.kind == "user":
            turns.append([])
        turns[-1].append(step)
    return [step for turn in turns for step in turn]


def _make_step(kind: Kind, event: Event, **fields: Any) -> Step:
    return Step(kind, event.time, event.origin.machine, event.origin.hostname, **fields)


def _get_status(result: Result) -> Status:
    return "failed" if result.failed else "ok"


def _convert_call(call: Call, result: Result | None) -> list[Step]:
    steps = [_convert_meaning(meaning, call) for meaning in call.meaning] or [
        _make_step("tool", call, input=call.input)
    ]
    steps = [replace(step, tool=call.name, status=_get_status(result) if result else None) for step in steps]
    if result and steps[-1].kind == "q" and not result.failed:
        steps.append(_make_step("a", result, text=result.output))
    elif result:
        steps[-1].output = result.output
    return steps


def _convert_meaning(meaning: Command | FileChange | Question, call: Call) -> Step:
    match meaning:
        case Command(line, rationale):
            return _make_step("cmd", call, command=line, rationale=rationale, risk=classify_command(line))
        case FileChange(path, diff, deleted):
            return _make_step(
                "file", call, path=path, change=diff, deleted=deleted, risk=classify_write(path, deleted=deleted)
            )
        case Question(text):
            return _make_step("q", call, text=text)


class EventPair(Struct):
    event: Event  # a Result only if it matches no pending call
    result: Result | None = None


def pair_events(events: Iterable[Event], max_lookahead: int | None = None) -> Iterator[EventPair]:
    """Yield events with their results, in order. A call followed by `max_lookahead` pairs gets no result."""
    queue: deque[EventPair] = deque()
    pending_calls: dict[str, EventPair] = {}
    for event in events:
        if isinstance(event, Result) and event.id in pending_calls:
            pending_calls.pop(event.id).result = event
        else:
            queue.append(EventPair(event))
            if isinstance(event, Call):
                pending_calls[event.id] = queue[-1]
        while queue:
            first = queue[0].event
            if isinstance(first, Call) and pending_calls.get(first.id) is queue[0]:
                if max_lookahead is None or len(queue) <= max_lookahead:
                    break
                del pending_calls[first.id]
            yield queue.popleft()
    yield from queue


def sanitize_json(value: Any, transform: Callable[[str], str] = replace_surrogates, depth: int = 0) -> Any:
    """Copy `value` with `transform` applied to strings, None for non-finite floats and "..." beyond the depth limit."""
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if not isinstance(value, dict | list | tuple):
        return value
    if depth >= _MAX_JSON_DEPTH:
        return "..."
    if isinstance(value, dict):
        return {replace_surrogates(key): sanitize_json(item, transform, depth + 1) for key, item in value.items()}
    return [sanitize_json(item, transform, depth + 1) for item in value]
