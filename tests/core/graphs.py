"""Make up graphs of segments."""

from git_agentsync.core.graph import Graph
from git_agentsync.core.model import Origin
from git_agentsync.core.segments import FORMAT, Envelope, Header


def make_header(*parents, machine="", **fields):
    return Header(
        format=FORMAT,
        project="0",
        agent="any",
        session="s",
        parents=list(parents),
        origin=Origin(machine=machine),
        **fields,
    )


def split_segments(segments):
    """Turn segments, each a header followed by envelopes, into a graph and its envelopes."""
    return Graph({name: each[0] for name, each in segments.items()}), {
        name: each[1:] for name, each in segments.items()
    }


def list_ids(names):
    """Return the ids of the log's records, each named by one letter."""
    return [("log", name) for name in names]


def make_segment(machine, parents="", adds="", drops="", restores=""):
    """Return a segment whose parents and records are each named by one letter."""
    made = make_header(*parents, machine=machine, dropped=list_ids(drops), restored=list_ids(restores))
    return (made, *(Envelope("log", name) for name in adds))
