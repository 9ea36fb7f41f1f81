"""Exports and imports planned for a made-up store, which is a list of turns."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from git_agentsync.core import plan_import
from git_agentsync.core.codec import MemorySegments
from git_agentsync.core.model import Record
from git_agentsync.core.plan_export import Export
from git_agentsync.core.session import Append, Create, End, LocalSession, Merge, Place, Reading, SyncState
from git_agentsync.errors import Damaged
from tests.core.graphs import list_ids, make_header


class Copy:
    def __init__(self, machine):
        self.machine, self.segments, self.state = machine, MemorySegments(), SyncState()
        self.turns, self.rewound, self.running = [], [], False

    def body(self, name):
        return b"0"

    def read(self, cursor):
        whole = cursor is None or self.turns[: len(cursor)] != cursor

        def records():
            yield from (Record("log", name, self.body(name)) for name in self.turns[0 if whole else len(cursor) :])
            return End(list(self.turns), list_ids(self.rewound) if whole else [], running=self.running)

        return Reading(whole, records())

    def rewind(self):
        self.rewound.append(self.turns.pop())

    def export(self):
        template = make_header(machine=self.machine)
        exported = Export(self.read, "token", self.segments.build_graph(), self.state, self.segments, template).run()
        self.state = exported.state
        return exported

    def fetch(self, *others):
        for other in others:
            self.segments.plaintexts |= other.segments.plaintexts

    def pull(self, *others):
        self.fetch(*others)
        local = LocalSession("s", "/", "title", 0, 0, "token") if self.turns else None
        if local:
            self.export()
        graph = self.segments.build_graph()
        update = plan_import.plan_update(graph, self.segments, Place("s", "/", "/"), local, self.state)
        records = list(update.records)
        assert all(record.body == self.body(record.id) for record in records)
        names = [record.id for record in records]
        self.turns = self.turns + names if isinstance(update, Append) else names
        self.rewound = [name for name in self.rewound if name not in self.turns]
        self.state = SyncState("token", list(self.turns), set(graph.live))
        return update


@pytest.fixture
def copies():
    a, b = Copy("a"), Copy("b")
    a.turns = ["s", "m"]
    a.export()
    assert isinstance(b.pull(a), Create)
    return a, b


def test_an_extension_is_appended_and_a_fork_merged(copies):
    a, b = copies
    a.turns.append("x")
    a.export()
    assert (type(b.pull(a)), b.turns) == (Append, list("smx"))
    a.turns.append("y")
    b.turns.append("z")
    a.export()
    assert (type(b.pull(a)), sorted(b.turns)) == (Merge, list("msxyz"))
    assert not plan_import.is_pending(b.segments.build_graph(), b.state)


def test_a_running_call_is_read_again_whatever_the_change_token_says(copies):
    a, _ = copies
    a.running = True
    assert a.export().state.change_token == ""
    a.running = False
    assert a.export().state.change_token == "token"


def test_a_copy_that_lost_its_state_does_not_seem_to_build_on_a_turn_that_it_dropped(copies):
    a, b = copies
    a.rewind()
    a.export()
    b.pull(a)
    b.state = SyncState()
    assert not b.export().written
    b.turns.append("y")
    b.export()
    a.pull(b)
    assert a.turns == ["s", "y"]


def test_a_store_that_still_shows_the_first_rewind_does_not_repeat_it(copies):
    """A release that did not spare such turns leaves a store like this."""
    a, b = copies
    a.rewind()
    a.export()
    b.turns.append("y")
    b.export()
    a.fetch(b)
    a.turns, a.state = ["s", "y"], SyncState()
    assert not a.export().written
    assert plan_import.is_pending(a.segments.build_graph(), a.state)
    a.pull()
    assert a.turns == list("smy")
    a.rewind()
    a.rewind()
    a.export()
    b.pull(a)
    assert b.turns == ["s"]


def test_an_undo_that_becomes_final_after_an_import_spares_what_that_built_on(copies):
    a, b = copies
    b.turns.append("y")
    b.export()
    a.pull(b)
    a.turns, a.rewound = list("syx"), ["m"]
    a.pull()
    b.pull(a)
    assert a.turns == b.turns == list("smyx")


STEPS = st.tuples(st.sampled_from(["turn", "turn", "rewind", "export", "fetch", "pull", "forget"]), st.integers(0, 2))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(STEPS, min_size=10, max_size=30))
def test_copies_converge_and_lose_only_turns_that_somebody_rewound(steps):
    copies = [Copy(machine) for machine in "abc"]
    copies[0].turns = ["start", "second"]
    copies[0].export()
    for copy in copies:
        copy.pull(*copies)
    said, rewound = {"start", "second"}, set()
    for number, (step, machine) in enumerate(steps):
        copy = copies[machine]
        if step == "turn":
            copy.turns.append(str(number))
            said.add(str(number))
        elif step == "rewind" and len(copy.turns) > 1:
            rewound.add(copy.turns[-1])
            copy.rewind()
        elif step == "export":
            copy.export()
        elif step in ("fetch", "pull"):
            getattr(copy, step)(*copies)
        elif step == "forget":
            copy.state = SyncState()
    for copy in copies:
        copy.export()
    for copy in copies:
        copy.pull(*copies)
    assert copies[0].turns == copies[1].turns == copies[2].turns
    assert len(set(copies[0].turns)) == len(copies[0].turns)
    assert said - rewound <= set(copies[0].turns)
    for copy in copies:
        copy.state = SyncState()
        assert not copy.export().written


@pytest.mark.parametrize("name", ["", "-rf", "../x", "a/b", "a b", "a\n", "x" * 201])
def test_an_id_that_is_no_plain_name_is_refused(name):
    with pytest.raises(Damaged):
        plan_import.require_safe_id(name)


def test_a_reading_keeps_its_end_and_has_none_after_an_error(copies):
    reading = copies[0].read(None)
    assert next(reading).id == "s"
    assert reading.end().cursor == reading.end().cursor == ["s", "m"]

    def failing():
        yield Record("log", "s", b"0")
        raise OSError

    reading = Reading(True, failing())
    with pytest.raises(OSError):
        list(reading)
    with pytest.raises(RuntimeError):
        reading.end()
