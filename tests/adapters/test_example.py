"""The example adapter of docs/adding-an-agent.md keeps the contract. It is registered for these tests only."""

import sys

import pytest

from git_agentsync.adapters import ADAPTERS
from tests.adapters import example
from tests.adapters.example import simulator
from tests.adapters.test_contract import *  # noqa: F403
from tests.support.helpers import settle, turns
from tests.support.permissions import GRANTING, MARKER, with_fields

pytestmark = pytest.mark.parametrize("agent", ["scribe"])


@pytest.fixture(autouse=True)
def register_adapter(monkeypatch):
    monkeypatch.setitem(ADAPTERS, "scribe", "scribe:Scribe")
    monkeypatch.setitem(sys.modules, "git_agentsync.adapters.scribe", example)
    monkeypatch.setitem(sys.modules, "tests.support.simulators.scribe", simulator)
    monkeypatch.setitem(GRANTING, "scribe", add_approvals)


def add_approvals(record):
    yield with_fields(record, approvals=MARKER) if b'"user"' in record.body else record


def test_a_format_that_does_not_mark_rewinds(pair, monkeypatch):
    monkeypatch.setattr(example.ScribeFormat, "marks_rewinds", False)
    a, b, session = pair
    base = a.sim.live(session)[-1]["id"]
    a.sim.turn(session, "mistake")
    settle(a, b)
    a.sim.chain(session, *simulator.whole_turn("again"), leaf=base)
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "again")

    old_leaf = a.sim.live(session)[-1]["id"]
    b.sim.turn(session, "imported")
    settle(b, a)
    a.sim.chain(session, *simulator.whole_turn("unaware"), leaf=old_leaf)
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "again", "imported", "unaware")


def test_a_linear_format(pair, monkeypatch):
    monkeypatch.setattr(example.ScribeFormat, "linked", False)
    monkeypatch.setattr(example.ScribeFormat, "build_trailer", lambda *_: ())
    monkeypatch.setattr(example.ScribeFormat, "set_parent", lambda self, raw, parent: raw)
    monkeypatch.setattr(simulator.Simulator, "live", lambda self, name: [n for n in self.lines(name) if "id" in n])
    a, b, session = pair
    a.sim.turn(session, "a1")
    b.sim.turn(session, "b1")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session)
    assert sorted(a.sim.model_sees(session)) == sorted(turns("base", "a1", "b1"))


def test_the_model_is_pointed_at_the_local_copy_of_a_side_file(pair):
    a, b, session = pair
    source_path, local_path = (machine.sim.path(session).with_suffix("") / "outputs" / "1.txt" for machine in (a, b))
    source_path.parent.mkdir(parents=True)
    source_path.write_text("long")
    a.sim.turn(session, "big", output=f"see {source_path}.")
    settle(a, b)
    assert b.sim.live(session)[-3]["text"] == f"see {local_path}."
    assert local_path.read_text() == "long"
