"""Where Kilo differs from OpenCode."""

import json
from pathlib import Path

import pytest

from tests.support.helpers import settle, share, turns
from tests.support.simulators.sqlite import text

pytestmark = pytest.mark.parametrize("agent", ["kilo"])


@pytest.fixture
def skewed(station):
    """Two machines that have a session. The first one's clock is an hour ahead."""
    a, b = station("a", clock_offset=3600), station("b")
    return a, b, share(a, b)


def test_turns_from_a_clock_that_is_ahead_are_visible_and_exported_unchanged(skewed):
    a, b, session = skewed
    for machine, prompt in ((b, "b1"), (a, "a1"), (b, "b2")):
        machine.sim.turn(session, prompt)
        settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "b1", "a1", "b2")
    ids = [message["id"] for message in b.sim.messages(session)]
    assert ids == sorted(ids)
    b.lose_cache()
    assert b.push() == 0


def test_a_backdated_turn_can_be_undone_on_either_machine(skewed):
    a, b, session = skewed
    for machine in (a, b):
        a.sim.turn(session, "mistake")
        settle(a, b)
        machine.sim.rewind(session, f"instead {machine.home.name}")
        settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "instead a", "instead b")


def test_a_compaction_names_the_first_kept_message_as_each_machine_stores_it(skewed):
    a, b, session = skewed
    asked = b.sim.prompt(session, {"type": "compaction", "tail_start_id": b.sim.messages(session)[0]["id"]})
    b.sim.step(session, asked, text("summary"), finish="stop", summary=True)
    settle(b, a)
    b.sim.delete(session)
    b.pull(restore=True)
    for machine in (a, b):
        first, *_, compaction, _ = machine.sim.messages(session)
        assert compaction["parts"][0]["tail_start_id"] == first["id"]


@pytest.mark.parametrize("name", ["kilo.json", "opencode.jsonc", ".kilo/kilo.jsonc", ".kilocode/kilo.json"])
def test_the_model_comes_from_settings_under_any_of_its_names(station, name):
    a, b = station("a"), station("b")
    Path(b.root, name).parent.mkdir(parents=True, exist_ok=True)
    Path(b.root, name).write_text('{"model": "here/local"}')
    assert json.loads(b.sim.session(share(a, b))["model"])["id"] == "local"
