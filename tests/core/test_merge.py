"""The merge, on graphs of segments made up here."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from git_agentsync.core.codec import MemorySegments, SegmentReader, SegmentWriter
from git_agentsync.core.graph import Graph
from git_agentsync.core.merge import merge_records, resolve_drops
from git_agentsync.core.model import Record
from git_agentsync.core.segments import Envelope
from tests.core.graphs import make_header, split_segments


def list_winners(**segments):
    """Each segment is a header and envelopes. Returns each record's id and the segment of its winning version."""
    merged = merge_records(*split_segments(segments))
    return [(key[1], choice.winner.segment) for key, choice in merged.items()]


def make_row(digest, time=0, finished=True):
    return Envelope("unheard-of", "row", digest, time, finished)


def test_a_version_beats_those_that_it_builds_on_whatever_the_clocks_say():
    assert list_winners(
        a=(make_header(time=9), make_row("1", 9)), b=(make_header("a", time=1), make_row("2", 1, finished=False))
    ) == [("row", "b")]


def test_between_concurrent_versions_the_finished_then_the_later_then_the_content():
    assert list_winners(a=(make_header(), make_row("1", 1)), b=(make_header(), make_row("2", 9, finished=False))) == [
        ("row", "a")
    ]
    assert list_winners(a=(make_header(), make_row("2", 1)), b=(make_header(), make_row("1", 2))) == [("row", "b")]
    assert list_winners(a=(make_header(), make_row("2", 1)), b=(make_header(), make_row("1", 1))) == [("row", "a")]


def test_a_missing_time_falls_back_to_the_segments():
    assert list_winners(a=(make_header(time=5), make_row("1")), b=(make_header(time=1), make_row("2", 4))) == [
        ("row", "a")
    ]


def test_the_tail_of_a_turn_comes_before_another_machines_continuation():
    segments = {"base": make_header(machine="a", unfinished=True), "other": make_header("base", machine="b", time=1)}
    assert Graph(segments | {"tail": make_header("base", machine="a", time=2)}).sort_topologically() == [
        "base",
        "tail",
        "other",
    ]


@st.composite
def graphs(draw):
    segments = {}
    for number in range(draw(st.integers(1, 9))):
        parents = draw(st.lists(st.sampled_from(sorted(segments)), unique=True, max_size=2)) if segments else []
        dropped = [("log", name) for name in draw(st.lists(st.sampled_from(parents), max_size=1))] if parents else []
        made = make_header(
            *parents, machine=draw(st.sampled_from("abc")), time=draw(st.integers(0, 3)), dropped=dropped
        )
        own = Envelope("log", str(number), compaction=draw(st.booleans()))
        segments[str(number)] = (
            made,
            own,
            make_row(draw(st.sampled_from("xyz")), draw(st.integers(0, 3)), draw(st.booleans())),
        )
    return segments


@settings(derandomize=True, max_examples=300, deadline=None)
@given(graphs(), st.randoms(use_true_random=False))
def test_any_graph_merges_the_same_everywhere_and_hides_nothing(segments, random):
    shuffled = dict(random.sample(list(segments.items()), len(segments)))
    assert list_winners(**segments) == list_winners(**shuffled)

    graph, envelopes = split_segments(segments)
    merged, dropped = merge_records(graph, envelopes), resolve_drops(graph, envelopes).dropped
    log = [name for stream, name in merged if stream == "log"]
    assert sorted(log) == sorted(name for name in segments if ("log", name) not in dropped)
    for position, name in enumerate(log):
        assert graph.get_lineage([name]) & set(log) <= set(log[: position + 1])
    hiding = [name for name in log if segments[name][1].compaction and not merged["log", name].stale]
    assert not hiding or set(log[: log.index(hiding[-1])]) <= graph.get_lineage(hiding[-1:])


@settings(derandomize=True, max_examples=500, deadline=None)
@given(graphs())
def test_a_record_is_dropped_exactly_if_some_rewind_met_no_other_machines_continuation(segments):
    graph, envelopes = split_segments(segments)

    def shown(names):
        return {name for stream, name in merge_records(graph.get_subgraph(names), envelopes) if stream == "log"}

    def built_on(record, rewind):
        return any(
            rewind not in graph.get_lineage([name])
            and name not in graph.get_lineage([rewind])
            and each.origin.machine != graph.live[rewind].origin.machine
            and record in shown(graph.get_lineage([name]))
            for name, each in graph.live.items()
        )

    rewinds = [(record, name) for name, each in graph.live.items() for _, record in each.dropped]
    assert segments.keys() - shown(segments) == {record for record, name in rewinds if not built_on(record, name)}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 200), max_size=8))
def test_records_of_any_size_come_back_from_their_segments(sizes):
    records = [Record("c", str(number), b'"%s"' % (b"x" * size)) for number, size in enumerate(sizes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("git_agentsync.core.segments.TARGET_SIZE", 40)
        patch.setattr("git_agentsync.core.segments.PART_SIZE", 30)
        chain = SegmentWriter(store := MemorySegments(), store.build_graph(), make_header())
        for record in records:
            chain.add(record)
        chain.close()
    graph = store.build_graph()
    assert all(each.size <= 42 for each in graph.live.values())
    assert (
        list(SegmentReader(store, graph).read_merged())
        == list(SegmentReader(store, graph).read_in_sequence(graph.sort_topologically()))
        == records
    )
