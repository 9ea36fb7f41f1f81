"""What every registered adapter must do. A new adapter inherits these by being registered."""

import builtins
import io
import json
import os
import random
import sqlite3
import stat
import sys
from contextlib import closing

import pytest

from git_agentsync import adapters
from git_agentsync.adapters import ADAPTERS
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.core import events
from git_agentsync.core.session import Create, Merge, Place
from git_agentsync.errors import NotInstalled
from git_agentsync.util import paths
from tests.support import permissions
from tests.support.helpers import assert_branches, settle, share, turns

pytestmark = pytest.mark.parametrize("agent", sorted(ADAPTERS))


def test_session_moves_into_a_store_in_use(station):
    a, b = station("a"), station("b")
    own = b.sim.start(b.root, "own")
    session = share(a, b)
    assert sorted(b.sim.listed(b.root)) == sorted([own, session])
    assert b.sim.model_sees(session) == turns("base")
    assert b.sim.model_sees(own) == turns("own")


@pytest.mark.skipif(sys.platform == "win32", reason="spells one machine's paths in the other system's way")
@pytest.mark.parametrize("roots", [("C:\\dev\\my app", "/home/me/应用"), ("/Users/me/app", "D:\\项目\\app v2")])
def test_session_in_a_subdirectory_moves_between_systems(station, roots):
    a, b = station("a", roots[0]), station("b", roots[1])
    prompt = f"open {roots[0]}"
    session = a.sim.start(str(paths.parse_path(a.root) / "src" / "web"), prompt)
    settle(a, b)
    assert b.sim.listed(str(paths.parse_path(b.root) / "src" / "web")) == [session]
    assert b.sim.model_sees(session) == turns(prompt)
    b.sim.turn(session, "back")
    settle(b, a)
    assert a.sim.model_sees(session) == turns(prompt, "back")


def test_other_projects_stay_behind(station, tmp_path):
    a, b = station("a", tmp_path / "项目"), station("b")
    for neighbour in ("应用", "项目2", ""):
        a.sim.start(str(tmp_path / neighbour), "private")
    session = share(a, b)
    assert list(a.hub) == [session]


def test_only_the_conversation_travels(pair):
    a, b, session = pair
    assert a.sim.has_full_access(session)
    assert not b.sim.has_full_access(session)
    assert not any(b"STAYS-BEHIND" in plaintext for plaintext in a.hub[session].values())


@pytest.mark.parametrize("merging", [False, True])
def test_permissions_in_records_are_not_imported(station, agent, tmp_path, merging):
    a, b = station("a"), station("b")
    session = share(a, b) if merging else share(a)
    a.sim.turn(session, "more")
    a.push()
    records, place = permissions.with_permissions(agent, a.records(session)), Place(session, b.root, b.root)
    assert any(permissions.MARKER.encode() in record.body for record in records)
    adapter = b.adapter
    update = Merge(place, session, records, adapter.find(session)) if merging else Create(place, session, records)
    adapter.write(update, tmp_path / "journal")
    stored = b"".join(path.read_bytes() for path in b.home.rglob("*") if path.is_file())
    assert [trace for trace in permissions.TRACES if trace.encode() in stored] == []
    assert not b.sim.has_full_access(session)
    assert b.sim.model_sees(session) == turns("base", "more")


def respace(store):
    """Write each JSON line and row of a store again, with spaces and with escapes for all that is not ASCII."""
    if store.is_dir():
        for path in store.rglob("*.jsonl"):
            path.write_bytes(
                b"".join(json.dumps(json.loads(line)).encode() + b"\n" for line in path.read_bytes().splitlines())
            )
        return
    with closing(sqlite3.connect(store)) as db, db:
        db.create_function("respaced", 1, lambda text: json.dumps(json.loads(text)))
        for table in ("message", "part"):
            db.execute(f"update {table} set data = respaced(data)")


@pytest.mark.parametrize("cache", ["kept", "lost"])
@pytest.mark.parametrize("side", [0, 1], ids=["source", "receiver"])
@pytest.mark.sample(9)
def test_a_record_written_again_with_other_spacing_is_the_same_record(pair, side, cache):
    a, b, session = pair
    a.sim.turn(session, "第二")
    settle(a, b)
    each = pair[side]
    before = each.sim.snapshot()
    respace(each.adapter.store)
    assert each.sim.snapshot() != before
    if cache == "lost":
        each.lose_cache()
    assert each.push() == 0
    each.sim.turn(session, "third")
    settle(a, b)
    assert_settled((a, b), session, turns("base", "第二", "third"))


def test_importing_twice_equals_once_and_echoes_nothing(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    b.sim.turn(session, "b1")
    a.sim.rename(session, "a title")
    settle(a, b)
    for each in (a, b):
        before = each.sim.snapshot()
        assert each.push() == 0
        each.lose_cache()
        each.pull()
        assert each.push() == 0
        assert each.sim.snapshot() == before


def test_a_turn_costs_its_own_size_also_after_an_import(pair):
    a, b, session = pair
    a.sim.turn(session, "big", output="x" * 300_000)
    settle(a, b)
    for each in (a, b):
        each.sim.turn(session, "small")
        reading = each.adapter.read(each.adapter.find(session), each.state(session).cursor)
        assert 0 < sum(len(record.body) for record in reading) < 30_000
        assert not reading.whole


def test_a_session_that_two_machines_pruned_and_continued_keeps_its_start_first(station):
    a, b = station("a"), station("b", clock_offset=-86400)
    session = share(a, b)
    for each in (a, b):
        each.sim.turn(session, f"{each.home.name}1")
        each.prune(session)
    a.sim.turn(session, "a2")
    a.push()
    b.fetch()
    b.sim.turn(session, "b2")
    settle(b, a)
    for each in (a, b):
        assert_branches(each.sim.model_sees(session), turns("base"), turns("a1", "a2"), turns("b1", "b2"))


def test_a_compaction_from_before_a_prune_hides_no_turn_of_the_new_start(pair):
    a, b, session = pair
    a.sim.compact(session, "summary")
    for each in (a, b):
        each.prune(session)
    b.sim.turn(session, "b1")
    b.push()
    a.fetch()
    a.sim.turn(session, "a1")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == ["summary", *turns("a1", "b1")]


@pytest.mark.sample(3)
def test_forks_over_rounds_and_three_machines(station):
    a, b, c = station("a"), station("b", clock_offset=3600), station("c", clock_offset=-86400)
    session = share(a, b, c)
    said = []
    for number in range(3):
        branches = []
        for each in (a, b, c):
            branches.append([f"{each.home.name}{number}{step}" for step in "xy"])
        for step in range(2):
            for each, branch in zip((a, b, c), branches, strict=True):
                each.sim.turn(session, branch[step])
        settle(a, b, c)
        said += [turns(*branch) for branch in branches]
        for each in (a, b, c):
            assert_branches(each.sim.model_sees(session), turns("base"), *said)


@pytest.mark.parametrize("compacts_first", [True, False])
@pytest.mark.sample(9)
def test_compaction_on_one_side_hides_nothing_of_the_other(pair, station, compacts_first):
    a, b, session = pair
    a.sim.turn(session, "a1")
    b.sim.turn(session, "b1")
    a.sim.compact(session, "summary of a")
    a.sim.turn(session, "a2")
    settle(*((a, b) if compacts_first else (b, a)))
    fresh = station("c")
    fresh.pull()
    for each in (a, b, fresh):
        seen = each.sim.model_sees(session)
        assert [seen.count(text) for text in turns("a2", "b1")] == [1] * 4
        assert "summary of a" in seen or (seen.count("a1"), seen.count("base")) == (1, 1)
        assert each.push() == 0


def test_compaction_on_both_sides_hides_nothing(pair, station):
    a, b, session = pair
    for each in (a, b):
        each.sim.turn(session, f"{each.home.name}1")
        each.sim.compact(session, f"summary of {each.home.name}")
        each.sim.turn(session, f"{each.home.name}2")
    settle(a, b)
    fresh = station("c")
    fresh.pull()
    for each in (a, b, fresh):
        seen = each.sim.model_sees(session)
        for side in "ab":
            assert seen.count(f"{side}2") == 1
            assert f"summary of {side}" in seen or seen.count(f"{side}1") == 1
        each.lose_cache()
        assert each.push() == 0


@pytest.fixture
def mistaken(pair):
    """Two machines that both have a turn to rewind."""
    a, b, session = pair
    a.sim.turn(session, "mistake")
    settle(a, b)
    return pair


def assert_settled(machines, session, start, *branches):
    """Assert what every model sees, and that a machine with no cache has nothing to add to it."""
    for _ in range(2):
        for each in machines:
            assert_branches(each.sim.model_sees(session), start, *branches)
            each.lose_cache()
            assert each.push() == 0
        settle(*machines)


def test_a_rewound_turn_is_dropped_everywhere(mistaken, station):
    a, b, session = mistaken
    a.sim.rewind(session, "a1")
    settle(a, b)
    b.sim.turn(session, "b1")
    settle(a, b, fresh := station("c"))
    assert_settled((a, b, fresh), session, turns("base", "a1", "b1"))


@pytest.mark.parametrize("arrival", ["together", "rewind first", "continuation first"])
@pytest.mark.parametrize("author", [0, 1])
@pytest.mark.sample(9)
def test_a_rewind_spares_a_turn_that_another_machine_built_on(mistaken, station, author, arrival):
    rewinder, builder, session = mistaken[author], mistaken[1 - author], mistaken[2]
    rewinder.sim.rewind(session, "instead")
    builder.sim.turn(session, "built on it")
    third = station("c")
    if arrival != "together":
        first, second = (rewinder, builder) if arrival == "rewind first" else (builder, rewinder)
        first.push()
        third.pull()
        second.pull()
        assert builder.sim.model_sees(session)[:4] == turns("base", "mistake")
    settle(rewinder, builder, third)
    branches = turns("mistake"), turns("instead"), turns("built on it")
    assert_settled((rewinder, builder, third), session, turns("base"), *branches)
    for each in (rewinder, builder, third):
        seen = each.sim.model_sees(session)
        assert seen.index("mistake") < seen.index("built on it")


def test_a_rename_does_not_build_on_a_turn(mistaken):
    a, b, session = mistaken
    a.sim.rewind(session, "a1")
    b.sim.rename(session, "a title")
    settle(a, b)
    assert_settled((a, b), session, turns("base", "a1"))


@pytest.mark.parametrize("fetched", [False, True])
@pytest.mark.sample(9)
def test_a_turn_that_both_machines_rewound_stays_dropped(mistaken, fetched):
    a, b, session = mistaken
    a.sim.rewind(session, "a1")
    b.sim.rewind(session, "b1")
    if fetched:
        a.push()
        b.fetch()
    settle(a, b)
    assert_settled((a, b), session, turns("base"), turns("a1"), turns("b1"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sample(9)
def test_machines_that_rewind_at_random_converge_and_lose_no_other_turn(station, seed):
    machines = [station("a"), station("b", clock_offset=3600), station("c", clock_offset=-86400)]
    session, choose, kept = share(*machines), random.Random(seed).choice, {"base"}
    for number in range(22):
        each, step = choose(machines), choose(["turn", "rewind", "push", "pull", "push", "pull", "lose_cache"])
        if step in ("turn", "rewind"):
            if step == "rewind" and len(seen := each.sim.model_sees(session)) > 2:
                kept.discard(seen[-2])
                each.sim.rewind(session, f"prompt {number}")
            else:
                each.sim.turn(session, f"prompt {number}")
            kept.add(f"prompt {number}")
        else:
            getattr(each, step)()
    settle(*machines)
    prompts = set(machines[0].sim.model_sees(session)[2::2])
    assert kept <= prompts | {"base"}
    assert_settled(machines, session, turns("base"), *map(turns, prompts))


def test_push_in_the_middle_of_a_call(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "push it")
    a.push()
    b.pull()
    assert b.sim.model_sees(session) == [*turns("base"), "push it"]
    b.sim.turn(session, "b1")
    b.push()
    a.sim.end_turn(session, "push it")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "push it", "b1")


def test_the_later_title_wins(pair):
    a, b, session = pair
    for writer, title in ((a, "first"), (b, "第二"), (a, "first")):
        writer.sim.rename(session, title)
        settle(a, b)
        assert [each.adapter.find(session).title for each in (a, b)] == [title, title]


def test_rollback_restores_the_store(pair):
    a, b, session = pair
    b.sim.turn(session, "b1")
    a.sim.turn(session, "a1")
    a.push()
    before = b.sim.snapshot()
    b.pull()
    assert b.sim.snapshot() != before
    assert b.adapter.preview(b.journals[-1])
    for _ in range(2):
        b.adapter.rollback(b.adapter.find(session), b.journals[-1])
        assert b.sim.snapshot() == before


def test_rollback_of_a_first_import_removes_the_session(pair):
    _, b, session = pair
    b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.sim.listed(b.root) == []
    assert b.adapter.find(session) is None


def test_torn_and_awkward_input(pair):
    a, b, session = pair
    a.sim.tear(session)
    a.push()
    b.sim.tear(session)
    awkward = 'line\u2028break \u0085 nul\x00 "cwd":"/x" 😀'
    a.sim.turn(session, awkward, output="half \ud83d emoji")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", awkward)


@pytest.mark.sample(2)
def test_a_record_larger_than_a_segment(pair):
    a, b, session = pair
    output = os.urandom(5 << 20).hex()
    a.sim.turn(session, "large", output=output)
    settle(a, b)
    assert max(map(len, a.hub[session].values())) < 5 << 20
    stored = b.adapter.read(b.adapter.find(session), None)
    assert any(output in e.output for e in b.adapter.events(stored) if isinstance(e, events.Result))


def test_a_deleted_copy_shrinks_nobody(pair):
    a, b, session = pair
    b.sim.delete(session)
    settle(b, a)
    assert a.sim.model_sees(session) == turns("base")
    assert b.sim.listed(b.root) == []


def test_an_agent_that_is_not_installed_is_left_alone(station):
    a, b = station("a"), station("b", installed=False)
    a.sim.start(a.root, "base")
    a.push()
    with pytest.raises(NotInstalled):
        b.pull()
    assert list(b.home.iterdir()) == []


def test_a_copy_is_a_session_of_its_own(pair):
    a, _, session = pair
    copy = a.adapter.new_id(bytes(range(16)))
    a.copy(session, copy)
    a.sim.turn(copy, "only in the copy")
    assert sorted(a.sim.listed(a.root)) == sorted([session, copy])
    assert a.sim.model_sees(copy) == turns("base", "only in the copy")
    assert a.sim.model_sees(session) == turns("base")


def test_session_follows_a_checkout_that_moved(pair, tmp_path):

    a, _, session = pair
    moved, adapter = str(tmp_path / "moved"), a.adapter
    adapter.write(a.plan(session, moved), tmp_path / "j")
    assert (a.sim.listed(a.root), a.sim.listed(moved)) == ([], [session])
    assert a.sim.model_sees(session) == turns("base")


def test_records_read_as_neutral_events(pair):
    a, b, session = pair
    a.sim.turn(session, "second", output="printed")
    a.sim.compact(session, "the summary")
    settle(a, b)
    prompt, call, result, reply, summary = list(b.adapter.events(b.records(session)))[-5:]
    assert (prompt.text, reply.text, summary.text) == ("second", "re: second", "the summary")
    assert (type(prompt), type(reply), type(summary)) == (events.Prompt, events.Reply, events.Summary)
    assert [meaning.line for meaning in call.meaning] == ["echo second"]
    assert (result.id, result.output, result.failed) == (call.id, "printed", False)
    assert prompt.origin.root == a.root


def test_a_composed_session_resumes(station, tmp_path):
    a = station("a")
    adapter = a.adapter
    place = Place(adapter.new_id(bytes(16)), a.root, a.root)
    said = [
        events.Prompt("list files"),
        events.Call("call_1", "shell", {"command": "ls"}, (events.Command("ls"),)),
        events.Result("call_1", "a.txt"),
        events.Reply("One file."),
    ]
    adapter.write(Create(place, place.id, adapter.compose(said, place, "A title")), tmp_path / "journal")
    assert a.sim.listed(a.root) == [place.id]
    assert a.sim.model_sees(place.id) == ["list files", "One file."]
    again = list(adapter.events(adapter.read(adapter.find(place.id), None)))
    assert [type(event) for event in again] == [type(event) for event in said]
    assert place.id in adapter.resume_command(place.id)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
def test_what_an_import_creates_is_private(station):
    a, b = station("a"), station("b")
    before = set(b.home.rglob("*"))
    share(a, b)
    created = {path for path in b.home.rglob("*") if not path.name.endswith(("-wal", "-shm"))} - before
    assert [path for path in created | set(b.journals[-1].iterdir()) if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_the_registry_knows_every_trace_of_a_store(station, agent):
    machine = station("a", installed=False)
    assert adapters.may_have_store(agent, machine.home, []) == (agent not in adapters.TRACES)
    assert all(adapters.may_have_store(agent, machine.home, [name]) for name in machine.adapter.variables)
    machine.sim.install()
    assert adapters.may_have_store(agent, machine.home, [])


def test_a_listing_looks_only_at_what_is_watched(station, agent, monkeypatch):
    a = station("a")
    a.sim.start(a.root, "ours")
    a.sim.start(str(paths.parse_path(a.root).with_name("elsewhere")), "theirs")
    env, seen = AgentEnv(a.home, {}), set()
    adapters.load(agent, env).sessions([a.root])

    def noting(function):
        return lambda path, *args, **options: seen.add(str(path)) or function(path, *args, **options)

    with monkeypatch.context() as patch:
        for module, name in ((os, "stat"), (os, "listdir"), (os, "scandir"), (io, "open"), (builtins, "open")):
            patch.setattr(module, name, noting(getattr(module, name)))
        adapter = adapters.load(agent, env)
        assert len(adapter.sessions([a.root])) == 1
    if (watched := adapter.watched()) is None:
        pytest.skip("every push lists this store")
    trees = tuple(path for path in watched if path.endswith(os.sep))
    files = {path for path in seen if path.startswith(str(a.home)) and not os.path.isdir(path)}
    assert {path for path in files - set(watched) if not (path + os.sep).startswith(trees)} == set()
