"""Large strings that repeat are stored once, and come back byte for byte."""

import json
import random

import pytest
from msgspec.structs import replace

from git_agentsync.core import codec, plan_import, segments
from git_agentsync.core.codec import MemorySegments, SegmentReader, SegmentWriter
from git_agentsync.core.model import MAX_RECORD, Record
from git_agentsync.core.rewrite import revive_segments
from git_agentsync.core.segments import Segment, Span
from git_agentsync.core.session import SyncState
from git_agentsync.errors import Damaged, Deferred
from tests.core.graphs import make_header
from tests.core.test_plans import Copy

IMAGE = "i" * codec.LARGE_VALUE_SIZE


@pytest.fixture
def small(monkeypatch):
    """Shrink the sizes, so that short bodies have large values and parts."""
    monkeypatch.setattr(codec, "LARGE_VALUE_SIZE", 20)
    monkeypatch.setattr(segments, "TARGET_SIZE", 200)
    monkeypatch.setattr(segments, "PART_SIZE", 150)


def write_segments(store, parents, *contents):
    """Export a record for each content. Return the last segment's name."""
    writer = SegmentWriter(store, store.build_graph(), make_header(*parents))
    for number, content in enumerate(contents):
        writer.add(Record("log", f"{len(store.plaintexts)}-{number}", json.dumps(content).encode()))
    writer.close()
    return list(writer.written)[-1]


def read_records(store):
    return [json.loads(record.body) for record in SegmentReader(store, store.build_graph()).read_merged()]


def strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.items() if isinstance(value, dict) else [value]:
            for item in each:
                yield from strings(item)


@pytest.mark.parametrize("seed", range(40))
def test_any_history_comes_back_and_holds_each_value_once(small, seed):
    rng, store = random.Random(seed), MemorySegments()
    pool = ["".join(rng.choices('ab"\\\n橋\udc80,', k=rng.choice([0, 3, 9, 14, 60]))) for _ in range(8)]
    pool += ["x" * 19, "y" * 20, "z" * 21, "\\" * 10, '"' * 10, "w" * 500]

    def content(depth=0):
        kind = rng.randrange(5 if depth < 3 else 3)
        if kind < 3:
            return rng.choice(pool) if kind else list(range(rng.randrange(15)))
        items = [content(depth + 1) for _ in range(rng.randrange(5))]
        return items if kind == 3 else {rng.choice(pool): item for item in items}

    seen = {}  # by the last segment of an export, all that it and its ancestors were given
    for _ in range(8):
        parents = rng.sample(list(seen), min(len(seen), rng.choice([1, 1, 2])))
        contents, before = [content() for _ in range(rng.randint(1, 4))], store.build_graph()
        last = write_segments(store, parents, *contents)
        graph = store.build_graph()
        inherited = [each for parent in parents for each in seen[parent]]
        seen[last] = inherited + contents
        large = {text for text in strings(contents) if len(json.dumps(text)) - 2 >= codec.LARGE_VALUE_SIZE}
        holds = [value for name in graph.live.keys() - before.live.keys() for value in graph.live[name].holds]
        assert len(holds) == len(large - set(strings(inherited)))
        bodies = {
            record.body for record in SegmentReader(store, graph.get_subgraph(graph.get_lineage([last]))).read_merged()
        }
        assert bodies == {json.dumps(each).encode() for each in seen[last]}
    for name, plaintext in store.plaintexts.items():
        segment = store.load(name)
        assert (segment.header.version == 2) == any(envelope.refers for envelope in segment.envelopes)
        assert all(json.loads(line) is not None for line in plaintext.splitlines())


def test_a_repeat_costs_little_and_reads_no_earlier_segment():
    store = MemorySegments()
    first = write_segments(store, [], [IMAGE])
    store.load = None
    second = write_segments(store, [first], {"kept": [IMAGE, IMAGE]})
    del store.load
    assert len(store.plaintexts[second]) < 600 and store.build_graph().live[second].size > 2 * codec.LARGE_VALUE_SIZE
    assert read_records(store) == [[IMAGE], {"kept": [IMAGE, IMAGE]}]


@pytest.mark.parametrize(
    ("position", "field", "change", "cause"),
    [
        (0, "holds", lambda span: [replace(span, at=0)], "not what its record says"),
        (0, "holds", lambda span: [span, span], "not what its record says"),
        (1, "refers", lambda span: [replace(span, hash="0")], "missing"),
        (1, "refers", lambda span: [replace(span, size=1)], "does not fit"),
        (1, "refers", lambda span: [replace(span, at=99)], "does not fit"),
        (1, "refers", lambda span: [span, replace(span, at=0)], "does not fit"),
        (1, "refers", lambda span: [span] * (MAX_RECORD // span.size), "larger than 256 MiB"),
        (1, "refers", lambda span: [span, Span(2, -MAX_RECORD, span.hash)], "malformed"),
    ],
)
def test_what_is_put_back_is_verified_and_bounded(position, field, change, cause):
    store = MemorySegments()
    segment = store.load(write_segments(store, [], [IMAGE], [IMAGE]))
    envelope = segment.envelopes[position]
    setattr(envelope, field, change(*getattr(envelope, field)))
    with pytest.raises(Damaged, match=cause):
        read_records(MemorySegments([segments.encode(segment)]))


class Painter(Copy):
    """A copy whose turns show a picture for each capital in their names."""

    def body(self, name):
        return json.dumps([letter * codec.LARGE_VALUE_SIZE for letter in name if letter.isupper()]).encode()

    def say(self, *turns):
        self.turns += turns
        self.export()

    def prune(self):
        tombstone = make_header(tombstone="prune", pruned=sorted(self.segments.build_graph().live))
        self.segments.add(Segment(tombstone, [], []))

    def collect_garbage(self):
        for name in self.segments.build_graph().dead:
            del self.segments.plaintexts[name]

    def revive(self):
        return revive_segments(self.segments.build_graph(), self.segments)


@pytest.fixture
def painters(small):
    copies = [Painter(machine) for machine in "abc"]
    copies[0].say("start", "X")
    for copy in copies[1:]:
        copy.pull(copies[0])
    return copies


@pytest.mark.parametrize("has_state", [True, False])
def test_a_value_that_was_pruned_for_good_is_sent_again_by_who_repeated_it(painters, has_state):
    a, b, c = painters
    a.say("Y")
    b.pull(a)
    b.say("Y again")
    a.prune()
    for copy in (c, b):
        copy.fetch(a, b)
        copy.collect_garbage()
        assert not copy.revive()
    c.say("more")  # gives the session a new start, which lacks the picture
    with pytest.raises(Deferred, match="pruned"):
        plan_import.require_complete(c.segments.build_graph())
    assert not c.export().written
    b.state = b.state if has_state else SyncState()
    b.pull(c)
    c.pull(b)
    assert sorted(c.turns) == sorted(b.turns) == ["X", "Y", "Y again", "more", "start"]
    assert not b.export().written and not c.export().written


def test_machines_that_revive_a_session_write_the_same_segments(painters):
    a, b, c = painters
    b.say("X again")
    a.prune()
    a.fetch(b)
    b.fetch(a)
    assert a.revive() == b.revive() != {} == a.revive()
    a.collect_garbage()
    c.pull(a)
    assert c.turns == ["start", "X", "X again"] and not c.export().written


def test_a_session_is_revived_after_its_copies_were_pruned_too(painters):
    a, b, c = painters
    b.say("X from b")
    c.say("X from c")
    for late in (b, c):
        a.prune()
        a.fetch(late)
        assert a.revive()
    fresh = Painter("d")
    fresh.pull(a)
    assert fresh.turns == ["start", "X", "X from c"]


@pytest.mark.parametrize("seed", range(60))
def test_no_reference_dangles_through_prunes_rewinds_and_forks(painters, seed):
    rng, rewound = random.Random(seed), set()
    for number in range(30):
        copy, other = rng.sample(painters, 2)
        step = rng.choice(
            ["say", "say", "say", "rewind", "pull", "pull", "fetch", "prune", "collect", "revive", "lose"]
        )
        if step == "say":
            copy.say(f"{rng.choice('XYZ')}{number}")
        elif step == "rewind" and len(copy.turns) > 1:
            rewound.add(copy.turns[-1])
            copy.rewind()
        elif step == "pull":
            pull_if_whole(copy, other)
        elif step == "fetch":
            copy.fetch(other)
        elif step == "lose":
            copy.state = SyncState()
        elif step in ("prune", "collect", "revive"):
            {"prune": copy.prune, "collect": copy.collect_garbage, "revive": copy.revive}[step]()
    wanted = {turn for copy in painters for turn in copy.turns} - rewound
    for copy in painters:
        copy.fetch(*painters)
        copy.say(f"X{copy.machine}")
    for copy in painters * 3:
        pull_if_whole(copy, *painters)
    fresh = Painter("d")
    fresh.pull(*painters)
    assert wanted <= set(fresh.turns) and not any(copy.export().written for copy in painters)


def pull_if_whole(copy, *others):
    copy.fetch(*others)
    copy.export()
    graph = copy.segments.build_graph()
    if not (graph.is_rootless or graph.dangling or graph.missing):
        copy.pull()
