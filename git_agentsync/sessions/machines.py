"""Tell when each machine was last heard from, by the headers of its segments."""

from collections.abc import Iterable
from typing import NamedTuple

from git_agentsync.core.graph import Graph


class Heard(NamedTuple):
    hostname: str
    machine: str
    time: int  # of its latest export, by its own clock
    running: bool  # a turn was still running then


def last_heard(graphs: Iterable[Graph]) -> list[Heard]:
    """Return one for each machine, this one included, the latest first."""
    headers = (header for graph in graphs for header in graph.live.values() if header.origin.machine)
    latest, running = {}, {}
    # The segments of one export have one time, and only the last of them says whether the turn is running.
    for header in sorted(headers, key=lambda header: (header.time, header.running)):
        latest[header.origin.machine] = header
        if header.conversation:
            running[header.origin.machine] = header.running
    heard = (Heard(h.origin.hostname, machine, h.time, running.get(machine, False)) for machine, h in latest.items())
    return sorted(heard, key=lambda each: each.time, reverse=True)
