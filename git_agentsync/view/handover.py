"""Convert a session's events to a history that is valid for another agent's API and fits its context window."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from git_agentsync.core.events import Call, Event, Prompt, Reply, Result, Summary
from git_agentsync.util.rawjson import replace_surrogates
lazy from git_agentsync.view.steps import EventPair, pair_events, sanitize_json

MAX_CHARACTERS = 200_000  # characters: some 50,000 to 70,000 tokens of English and code
_NOTICE_CHARACTERS = 500

_MISSING_RESULT_TEXT = "No result was recorded: the call was interrupted."
_DEFAULT_PROMPT = "[This conversation was handed over from another session.]"


def prepare_history(events: Iterable[Event]) -> tuple[list[Event], str]:
    """Return events for `Adapter.compose`, and a truncation notice for the user (empty if nothing was removed)."""
    summary, pairs, notices = _collect_since_compaction(events)
    if count_characters(_flatten_pairs(pairs)) + len(summary) > MAX_CHARACTERS - _NOTICE_CHARACTERS:
        summary, pairs, truncation_notices = _truncate_history(summary, pairs)
        notices += truncation_notices

    notice = "; ".join(notices)
    history = _flatten_pairs(pairs)
    first_prompt = "\n\n".join(
        filter(None, [summary, notice and f"[This history was cut when it was handed over: {notice}.]"])
    )
    if first_prompt or not history or not isinstance(history[0], Prompt):
        history.insert(0, Prompt(first_prompt or _DEFAULT_PROMPT, time=history[0].time if history else 0))
    return history, notice and f"the history was cut: {notice}"


def count_characters(events: Iterable[Event]) -> int:
    """Return the number of characters in `events` that count toward `MAX_CHARACTERS`."""
    total = 0
    for event in events:
        if isinstance(event, Call):
            total += len(event.name) + len(_encode_json(event.input))
        else:
            total += len(event.output if isinstance(event, Result) else event.text)
    return total


def _encode_json(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)


def _flatten_pairs(pairs: Iterable[EventPair]) -> list[Event]:
    return [event for pair in pairs for event in (pair.event, pair.result) if event is not None]


def _collect_since_compaction(events: Iterable[Event]) -> tuple[str, list[EventPair], list[str]]:
    summary = ""
    pairs: list[EventPair] = []
    notices = []
    for index, pair in enumerate(pair_events(events)):
        match event := pair.event:
            case Summary() if event.text.strip():
                if pairs or summary:
                    notices = ["what came before the last compaction is replaced by its summary"]
                summary, pairs = replace_surrogates(event.text), []
            case Prompt() | Reply() if event.text.strip():
                pairs.append(_transform_pair(pair, replace_surrogates))
            case Call():
                pairs.append(
                    _transform_pair(_normalize_call(event, pair.result, f"handover_{index}"), replace_surrogates)
                )
    return summary, pairs, notices


def _normalize_call(call: Call, result: Result | None, call_id: str) -> EventPair:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)
    if not re.match(r"[A-Za-z_]", name):  # Gemini's rule
        name = f"tool_{name}"
    result = result or Result(call_id, _MISSING_RESULT_TEXT, failed=True, time=call.time, origin=call.origin)
    output = result.output if result.output.strip() else "(no output)"
    return EventPair(replace(call, id=call_id, name=name[:64]), replace(result, id=call_id, output=output))


def _transform_pair(pair: EventPair, transform: Callable[[str], str]) -> EventPair:
    def transform_fields[S: Struct](struct: S) -> S:
        fields = {name: value for name, value in asdict(struct).items() if name not in ("id", "name", "meaning")}
        return replace(struct, **sanitize_json(fields, transform))

    event = transform_fields(pair.event)
    if isinstance(event, Call):
        event.meaning = tuple(map(transform_fields, event.meaning))
    return EventPair(event, pair.result and transform_fields(pair.result))


def _truncate_history(summary: str, pairs: list[EventPair]) -> tuple[str, list[EventPair], list[str]]:
    truncated_summary = _truncate_text(summary, MAX_CHARACTERS // 4)
    capacity = MAX_CHARACTERS - _NOTICE_CHARACTERS - len(truncated_summary)
    truncated = [_truncate_pair(pair) for pair in pairs]
    kept_indexes = _select_latest(truncated, capacity)

    notices = []
    if dropped_count := len(pairs) - len(kept_indexes):
        notices.append(f"{dropped_count:,} of {len(pairs):,} messages and tool calls are left out, the earliest first")
    if truncated_count := (truncated_summary != summary) + sum(
        truncated[index] != pairs[index] for index in kept_indexes
    ):
        notices.append(f"{truncated_count:,} long {'text is' if truncated_count == 1 else 'texts are'} shortened")
    if notices:
        notices[-1] += f", to fit {MAX_CHARACTERS:,} characters"
    return truncated_summary, [truncated[index] for index in kept_indexes], notices


def _truncate_text(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = (limit - 50) // 2  # 50 characters are reserved for the marker
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"


def _truncate_pair(pair: EventPair) -> EventPair:
    """Truncate `pair` to about `MAX_CHARACTERS` / 4, so that the summary, a prompt and the last pair always fit."""
    limit = MAX_CHARACTERS // (20 if isinstance(pair.event, Call) else 4)
    truncated = _transform_pair(pair, partial(_truncate_text, limit=limit))
    if isinstance(truncated.event, Call) and len(text := _encode_json(truncated.event.input)) > 3 * limit:
        truncated.event.input = {"input": _truncate_text(text, limit)}
    return truncated


def _select_latest(pairs: list[EventPair], capacity: int) -> list[int]:
    """Return the indexes of the last whole turns within `capacity`, or else of the last prompt and its turn's end."""
    sizes = [count_characters(_flatten_pairs([pair])) for pair in pairs]
    prompt_indexes = [index for index, pair in enumerate(pairs) if isinstance(pair.event, Prompt)]

    def find_start(capacity: int) -> int:
        start = len(pairs)
        while start and (capacity := capacity - sizes[start - 1]) >= 0:
            start -= 1
        return start

    start = find_start(capacity)
    if start and prompt_indexes:
        if start > prompt_indexes[-1]:
            return [prompt_indexes[-1], *range(find_start(capacity - sizes[prompt_indexes[-1]]), len(pairs))]
        start = next(index for index in prompt_indexes if index >= start)
    return list(range(start, len(pairs)))
