"""Kills, full disks, races and damage: the store is as before or complete, and the next run finishes the job."""

import random
import shutil
import sqlite3
import sys
import threading
from pathlib import Path

import pytest

from git_agentsync.core import layout
from tests.support.machines import exchange
from tests.support.simulators.claude_code import whole_turn

KILLER = Path(__file__).parents[1] / "support/killer.py"
NEW = "thimble orchard cafe velvet"
posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals and limits")


def sweep(world, machine, *args, points, env=None):
    """Kill the command at so many of its steps, each time from the same start, and yield after each."""
    saved = shutil.copytree(world.folder, world.folder.with_name(f"{world.folder.name}-saved"), symlinks=True)

    def run(target):
        shutil.rmtree(world.folder)
        shutil.copytree(saved, world.folder, symlinks=True)
        process = machine.popen(sys.executable, "-P", KILLER, target, *args, env=env, start_new_session=True)
        return *process.communicate(), process.returncode

    printed, errors, status = run(0)
    assert status == 0, errors
    steps = range(1, int(printed.split()[-1]) + 1)
    assert len(steps) >= points
    for target in sorted(random.Random(1).sample(steps, points)):
        assert run(target)[-1] == -9
        yield


@posix
@pytest.mark.parametrize("init_options", [["--commits"]])
@pytest.mark.slow
def test_killed_during_export(world, office, home, session):
    office.sim.turn(session, "second")
    other = office.start("other")
    for _ in sweep(world, office, "export", "--push", points=40):
        office.tool("export", "--push")
        assert len(office.segments()) == len(office.segments(layout.TRACKING_REF)) == 3 and office.is_clean()
    home.git("pull")
    assert (home.prompts(session), home.prompts(other)) == (["base", "second"], ["other"])


@posix
@pytest.mark.parametrize(
    ("agent", "points"), [("claude-code", 40), ("codex", 25), ("gemini-cli", 20), ("opencode", 20)]
)
@pytest.mark.slow
def test_killed_during_import(world, agent, points):
    office = world.first("--ref", agent=agent)
    home = world.join("home", agent=agent)
    forked, extended = office.start(), office.start()
    exchange(office, home)
    home.sim.turn(forked, "home")
    for session in (forked, extended):
        office.sim.turn(session, "office")
    fresh = office.start()
    office.git("push")
    home.git("config", "agentsync.auto", "off")
    home.git("fetch")
    complete = {forked: ["base", "home", "office"], extended: ["base", "office"], fresh: ["base"]}
    before = {session: home.prompts(session) for session in home.listed()}
    for _ in sweep(world, home, "import", points=points):
        for session in {*home.listed(), *before}:
            assert sorted(home.prompts(session)) in (before.get(session), complete[session])
        home.tool("sync")
        assert {session: sorted(home.prompts(session)) for session in home.listed()} == complete
        assert len(home.segments(layout.TRACKING_REF)) == 6  # only the one turn made here has gone


@posix
@pytest.mark.slow
def test_killed_during_rollback(world, office, home, session):
    home.sim.turn(session, "home")
    before = home.sim.snapshot()
    office.sim.turn(session, "office")
    office.sim.compact(session, "summary")
    exchange(office, home)
    after = home.sim.path(session).read_bytes()
    for _ in sweep(world, home, "rollback", session, "-y", points=25):
        assert home.sim.path(session).read_bytes() in (after, *before.values())
        home.tool("rollback", session, "-y", status=None)
        home.git("pull")
        assert home.sim.snapshot() == before


@posix
@pytest.mark.slow
def test_killed_during_passwd(world, office, session):
    office.sim.turn(session, "second")
    for _ in sweep(world, office, "passwd", points=30, env={"AGENTSYNC_NEW_PASSPHRASE": NEW}):
        if len(office.git("ls-tree", layout.VAULT_REF, f"{layout.KEYS}/").out.splitlines()) == 2:
            office.tool("unlock", env={"AGENTSYNC_PASSPHRASE": NEW})
        office.tool("sync")
        assert len(office.segments(layout.TRACKING_REF)) == 2
    laptop = world.clone("laptop")
    laptop.tool("unlock", env={"AGENTSYNC_PASSPHRASE": NEW})
    assert laptop.prompts(session) == ["base", "second"]


@posix
def test_a_disk_that_fills_up(office, home, session):
    def with_little_room(machine, *args):
        return machine.run("sh", "-c", 'trap "" XFSZ; ulimit -f 400; exec git agentsync "$@"', "-", *args, status=1).err

    office.sim.turn(session, "large", output=random.Random(1).randbytes(400_000).hex())
    assert "agentsync: " in with_little_room(office, "export")
    office.git("push")
    home.git("config", "agentsync.auto", "off")
    home.git("pull")
    before = home.sim.snapshot()
    assert "too large" in with_little_room(home, "import")
    assert home.sim.snapshot() == before
    home.tool("import")
    assert home.prompts(session) == ["base", "large"]


def test_a_store_that_cannot_be_written(office, home):
    blocker = home.home / ".claude/projects"
    blocker.write_text("in the way")
    session = office.start()
    office.git("push")
    assert "is not imported" in home.git("pull").err and home.states() == {session: "deferred"}
    blocker.unlink()
    home.git("pull")
    assert home.listed() == [session]


@pytest.mark.slow
def test_a_locked_database(world):
    office = world.first(agent="opencode")
    home = world.join("home", agent="opencode")
    session = office.start()
    office.git("push")
    (database,) = home.home.rglob("opencode.db")
    holder = sqlite3.connect(database, isolation_level=None)
    holder.execute("BEGIN IMMEDIATE")
    assert "waits" in home.git("pull").err
    holder.close()
    home.git("pull")
    assert home.listed() == [session]


def test_two_of_our_processes_and_an_agent_at_once(office, home, session):
    turns = [f"turn {number}" for number in range(150)]
    agent = threading.Thread(target=lambda: [office.sim.chain(session, *whole_turn(prompt)) for prompt in turns])
    agent.start()
    while agent.is_alive():
        for process in [office.popen("git", "agentsync", "sync") for _ in range(2)]:
            assert process.wait() == 0, process.communicate()
            process.communicate()
    office.git("push")
    for process in [home.popen("git", "agentsync", "sync") for _ in range(2)]:
        said = process.communicate()
        assert process.returncode == 0, said
    assert home.prompts(session) == ["base", *turns]


def test_a_fetch_that_another_overtakes_is_made_again(office, home, session):
    office.sim.turn(session, "second")
    office.git("push")
    # The remote runs this as it packs, after the fetch has read the tracking ref and before it updates it.
    rival = f"git --git-dir='{home.root}/.git' -c core.hooksPath=/dev/null update-ref -d {layout.TRACKING_REF}"
    hook = home.write("../rival", f'#!/bin/sh\n{rival}\nexec "$@"\n', executable=True)
    home.git("config", "--global", "uploadpack.packObjectsHook", f"'{hook}'")
    home.tool("sync")
    assert home.prompts(session) == ["base", "second"]


@pytest.mark.parametrize("harm", ["changed", "missing", "newer"])
@pytest.mark.parametrize("init_options", [["--commits"]])
@pytest.mark.sample(1)
def test_one_bad_segment_holds_back_only_its_own_session(world, office, harm):
    session = office.start()
    office.commit()
    (first,) = office.segments()
    office.sim.turn(session, "second")
    other = office.start()
    office.commit()
    office.git("push", "--no-verify")
    stranger = world.clone("stranger")
    blob = bytearray((stranger.root / first).read_bytes())
    blob[len(layout.BLOB_MAGIC) if harm == "newer" else -1] ^= 2
    (stranger.root / first).write_bytes(blob) if harm != "missing" else (stranger.root / first).unlink()
    stranger.git("commit", "-am", "harm")
    stranger.git("push")

    home = world.clone("home")
    said = home.tool("unlock", status=0 if harm == "missing" else 1).err
    assert session[:8] in said and ("upgrade" in said) == (harm == "newer") and home.listed() == [other]
    exchange(office, home)
    assert home.prompts(session) == ["base", "second"] and home.json("status")["problems"] == []
