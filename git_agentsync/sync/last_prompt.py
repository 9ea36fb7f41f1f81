"""Find the user's last words in a segment, for its header."""

from contextlib import suppress

from git_agentsync.adapters.base import Adapter
from git_agentsync.core.events import Prompt
from git_agentsync.core.model import Record
from git_agentsync.core.segments import Segment
from git_agentsync.util.text import to_single_line

_LONGEST = 100  # characters


def last_prompt(adapter: Adapter, segment: Segment) -> str:
    """Return one short line, or nothing. It reads back from the end, and so parses little more than the last turn."""
    end, step = len(segment.bodies), 8
    while end > 0:
        start = max(0, end - step)
        pairs = zip(segment.envelopes[start:end], segment.bodies[start:end], strict=True)
        records = [Record(e.stream, e.id, body, compaction=e.compaction) for e, body in pairs if e.parts == 1]
        with suppress(Exception):  # a record that cannot be shown must still be sent
            said = [event.text for event in adapter.events(records) if isinstance(event, Prompt)]
            if said:
                return shortened(said[-1])
        end, step = start, step * 2
    return ""


def shortened(prompt: str) -> str:
    return to_single_line(prompt.lstrip()[: 4 * _LONGEST])[:_LONGEST]
