"""Keeping sessions out of the repository, and taking them out again."""

import os
import time

import pytest

from git_agentsync.core import layout
from tests.support.machines import exchange


def age(machine, session, days=100):
    os.utime(machine.sim.path(session), (time.time() - days * 86400,) * 2)


def prune_offline(world, machine):
    url = machine.git("config", "remote.origin.url").out.strip()
    machine.git("config", f"url.{world.folder / 'nowhere'}.insteadOf", url)
    machine.tool("prune", "--older-than", "90d", "-y")
    machine.git("config", "--remove-section", f"url.{world.folder / 'nowhere'}")
    (machine.state / "jobs.db").unlink()  # or the next pull would finish the queued push


@pytest.mark.default_wait
def test_ignore_keeps_a_session_here(world, office, home):
    kept, exported = office.start(), office.start()
    office.tool("export", exported)
    office.tool("ignore", kept, exported)
    assert "ignored" in office.refused("export", kept)
    office.commit()
    office.tool("export", "--all", "--push")
    assert office.segments() == office.segments(layout.TRACKING_REF) == [] and office.is_clean()
    office.tool("ignore", "--undo", exported)
    exchange(office, home)
    assert home.prompts(exported) == ["base"] and office.states() == {kept: "ignored", exported: "synced"}


def test_ignoring_a_session_that_is_in_a_commit(office, home):
    office.git("switch", "-c", "topic")
    session = office.start()
    office.tool("export", session)
    office.commit()
    office.git("switch", "main")
    assert "forget" in office.tool("ignore", session).err
    assert "`git switch topic`" in office.git("push", "origin", "topic", status=1).err
    office.git("branch", "-D", "topic")
    office.commit()
    exchange(office, home)
    assert home.listed() == []


@pytest.mark.default_wait
def test_a_prune_strands_no_unsent_turn_when_the_cache_is_lost(world):
    office = world.first("--ref")
    session = office.start()
    office.git("push")
    home = world.join("home")
    home.sim.turn(session, "unsent")
    office.tool("prune", "--older-than", "0h", "-y")
    home.tool("lock")
    home.tool("unlock")
    exchange(home, office)
    assert office.prompts(session) == ["base", "unsent"]


@pytest.mark.parametrize("mode", [["--commits"], ["--ref"]])
@pytest.mark.default_wait
@pytest.mark.sample(1)
def test_forget_is_for_good_and_touches_no_store(world, mode):
    office = world.first(*mode)
    home = world.join("home")
    session, other = office.start(), office.start()
    office.commit()
    exchange(office, home)
    assert "-y" in office.refused("forget", session)
    said = office.tool("forget", session, "-y").out
    assert ("still hold the ciphertext" in said) == (mode == ["--commits"]) and office.is_clean()
    home.sim.turn(session, "unaware")
    home.commit()
    for _ in range(2):
        exchange(office, home)
        home.commit()
        exchange(home, office)
    assert world.join("laptop").listed() == [other]
    assert len(home.segments(layout.TRACKING_REF)) == 2
    assert (office.prompts(session), home.prompts(session)) == (["base"], ["base", "unaware"])
    assert home.states()[session] == "forgotten"


@pytest.mark.default_wait
def test_prune_frees_the_space_and_a_continued_session_travels_whole(world):
    office = world.first("--ref")
    old, recent = office.start("old"), office.start("recent")
    office.sim.turn(old, "large", output=os.urandom(300_000).hex())
    age(office, old)
    office.tool("export", "--all", "--push")
    home = world.join("home")
    assert office.json("status")["bytes"] > 300_000
    assert "Removed 1 session" in home.tool("prune", "--older-than", "90d", "-y").out
    office.tool("lock")
    office.tool("unlock")
    exchange(office, home)
    world.on_remote("gc", "--prune=now", "--quiet")
    assert world.size() < 20_000 and office.json("status")["bytes"] < 20_000
    assert world.join("laptop").listed() == [recent]
    home.sim.turn(old, "again")
    exchange(home, office)
    assert world.join("fourth").prompts(old) == office.prompts(old) == ["old", "large", "again"]


def test_a_race_of_pushes_and_a_prune_loses_no_live_turn(world):
    office = world.first("--ref")
    old, recent = office.start("old"), office.start("recent")
    age(office, old)
    office.tool("export", "--all", "--push")
    home, laptop = world.join("home"), world.join("laptop")
    for machine in (home, laptop):
        for session in (old, recent):
            machine.sim.turn(session, machine.home.name)
    racing = [office.popen("git", "agentsync", "prune", "--older-than", "90d", "-y")]
    racing += [machine.popen("git", "push") for machine in (home, laptop)]
    for process in racing:
        assert "agentsync: the ref" not in process.communicate()[1] and process.returncode == 0
    exchange(office, home, laptop)
    exchange(office, home, laptop)
    for machine in (office, home, laptop, world.join("fresh")):
        assert sorted(machine.prompts(old)) == ["home", "laptop", "old"]
        assert sorted(machine.prompts(recent)) == ["home", "laptop", "recent"]


def with_an_old_session(world):
    """Return two machines, and a session on both that is old enough to prune."""
    office = world.first("--ref")
    old = office.start("old")
    age(office, old)
    office.tool("export", "--all", "--push")
    home = world.join("home")
    return office, home, old


@pytest.mark.parametrize("order", ["prune first", "push first"])
@pytest.mark.default_wait
@pytest.mark.sample(1)
def test_a_prune_and_a_push_that_did_not_know_of_each_other(world, order):
    office, home, old = with_an_old_session(world)
    home.sim.turn(old, "continued")
    home.tool("export")
    prune_offline(world, office)
    exchange(*((office, home) if order == "prune first" else (home, office)))
    exchange(home, office)
    assert world.join("fresh").prompts(old) == office.prompts(old) == ["old", "continued"]


@pytest.mark.default_wait
def test_forgetting_memory_says_that_it_never_syncs_again(office):
    (office.sim.folder(office.root) / "memory").mkdir(parents=True)
    (office.sim.folder(office.root) / "memory/MEMORY.md").write_text("a note")
    office.git("push")
    preview = office.tool("forget", "memory", status=1).out
    assert "memory for good, on every machine" in preview and "git agentsync ignore memory" in preview


@pytest.mark.parametrize("order", ["prune first", "push first"])
@pytest.mark.default_wait
@pytest.mark.sample(1)
def test_a_turn_that_crosses_a_prune_needs_no_copy_to_get_its_start_back(world, order):
    office, image = world.first("--ref"), os.urandom(100_000).hex()
    old = office.start("old")
    office.sim.turn(old, "look", output=image)
    age(office, old)
    office.tool("export", "--all", "--push")
    home = world.join("home")
    home.sim.turn(old, "again", output=image)
    home.tool("export")
    for machine in (office, home):
        machine.sim.delete(old)
    prune_offline(world, office)
    for machine in (office, home) if order == "prune first" else (home, office):
        machine.git("push")
    fresh = world.join("fresh")
    assert fresh.prompts(old) == ["old", "look", "again"]
    assert fresh.sim.path(old).read_text().count(image) >= 2


@pytest.fixture
def crossed(world):
    """Two machines, and a session that the second has continued and pushed while the first pruned it."""
    office, home, old = with_an_old_session(world)
    home.sim.turn(old, "again")
    home.git("push")
    prune_offline(world, office)
    return office, home, old


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.default_wait
@pytest.mark.sample(1)
def test_a_machine_that_ignores_a_session_leaves_the_turn_that_crossed_a_prune(world, crossed, when):
    office, home, old = crossed
    steps = [("agentsync", "ignore", old), ("pull",)]
    for step in steps if when == "before" else reversed(steps):
        office.git(*step)
    office.git("push")
    fresh = world.join("fresh")
    assert "its start was pruned" in fresh.tool("status").said
    exchange(home)
    exchange(home, fresh)
    assert fresh.prompts(old) == ["old", "again"]


def test_a_machine_whose_key_was_retired_removes_nothing(world, crossed):
    office, home, old = crossed
    office.git("pull")
    home.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": "thimble orchard velvet"})
    home.git("push")
    assert "passphrase was changed" in office.git("push").err
    fresh = world.clone("fresh")
    fresh.tool("unlock", env={"AGENTSYNC_PASSPHRASE": "thimble orchard velvet"})
    assert fresh.prompts(old) == ["old", "again"]


@pytest.mark.default_wait
def test_ignoring_one_projects_memory_spares_anothers(world, office, home):
    other = office.at(office.write("../other/file").parent.resolve())
    other.git("init")
    other.tool("init", "--ref")
    for machine in (office, other):
        (machine.sim.folder(machine.root) / "memory").mkdir(parents=True)
        (machine.sim.folder(machine.root) / "memory/MEMORY.md").write_text("a note")
    other.tool("ignore", "memory")
    assert "Nothing new" in other.tool("export").out
    exchange(office, home)
    assert (home.sim.folder(home.root) / "memory/MEMORY.md").read_text() == "a note"
