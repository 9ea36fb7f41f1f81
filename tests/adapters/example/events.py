"""Convert between Scribe's records and agent-independent events."""

from git_agentsync.adapters.common.records import label
from git_agentsync.adapters.jsonl.format import LOG, read_line_events
from git_agentsync.core.events import Call, Command, Prompt, Reply, Result, Summary
from git_agentsync.core.model import Record
from git_agentsync.util import rawjson


def read(records):
    return read_line_events(records, _parse_events)


def _parse_events(line):
    match line:
        case {"type": "user", "text": str(text)}:
            yield Prompt(text)
        case {"type": "assistant", "text": str(text)}:
            yield Reply(text)
        case {"type": "assistant", "calls": list(calls)}:
            for call in calls:
                meaning = (Command(call["input"]["command"]),) if call["tool"] == "shell" else ()
                yield Call(call["id"], call["tool"], call["input"], meaning)
        case {"type": "result", "call": str(call), "text": str(text)}:
            yield Result(call, text, bool(line.get("failed")))
        case {"type": "compaction", "text": str(text)}:
            yield Summary(text)


def compose(events, place, title):
    """Return the records of a session. The writer sets the parent ids and the header's fields."""
    lines = [_build_line(event) | {"id": str(index), "parent": None} for index, event in enumerate(events)]
    header = Record(LOG, "header", rawjson.dumps({"type": "session"}))
    return [header, *(Record(LOG, line["id"], rawjson.dumps(line)) for line in lines), label("title", title)]


def _build_line(event):
    if isinstance(event, Call):
        return {"type": "assistant", "calls": [{"id": event.id, "tool": event.name, "input": event.input}]}
    if isinstance(event, Result):
        return {"type": "result", "call": event.id, "text": event.output, "failed": event.failed}
    return {"type": "user" if isinstance(event, Prompt) else "assistant", "text": event.text}
