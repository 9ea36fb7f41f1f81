"""What must stay on this machine does so also when the clone is locked, damaged or interrupted."""

import json
import os
import time

import pytest

from tests.support.machines import exchange
from tests.support.simulators import simulator

DAY = 86400


def backdate(machine, session, days):
    os.utime(machine.sim.path(session), (time.time() - days * DAY,) * 2)


def find_files_with(machine, text):
    files = (path for path in (machine.home / ".agent-sync").rglob("*") if path.is_file())
    return [path.name for path in files if text.encode() in path.read_bytes()]


def remove_interpreter(machine):
    machine.tool("lock")
    (machine.root / ".git/agentsync/hooks/common.sh").open("a").write("can_run() { false; }\n")


DAMAGE = {
    "locked": lambda machine: machine.tool("lock"),
    "empty keyring": lambda machine: (machine.state / "keyring.json").write_text(""),
    "no keyring": lambda machine: (machine.state / "keyring.json").unlink(),
    "damaged record": lambda machine: (machine.state / "clone.json").write_text("{"),
    "no state": lambda machine: (machine.tool("lock"), (machine.state / "state.db").unlink()),
    "another account": lambda machine: (machine.home / ".agent-sync").rename(machine.home / "moved"),
    "no interpreter": remove_interpreter,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.sample(3)
def test_a_commit_with_an_ignored_session_is_not_pushed_without_the_key(world, office, damage):
    session, refs = office.start(), world.refs()
    office.tool("export", session)
    office.commit()
    office.tool("ignore", session)
    DAMAGE[damage](office)
    office.git("push", status=1)
    assert world.refs() == refs


def test_a_locked_clone_pushes_other_sessions_and_stops_one_that_is_ignored_later(world, office):
    public, private, later = office.start(), office.start(), office.start()
    office.tool("export", public, private)
    office.tool("ignore", private)
    office.commit()
    first_commit = office.head()
    office.tool("export", later)
    office.commit()
    office.tool("lock")
    office.git("push", "origin", f"{first_commit}:main")
    office.tool("ignore", later)
    assert later[:8] in office.git("push", status=1).err
    assert world.refs()["refs/heads/main"] == first_commit


@pytest.mark.parametrize("reason", ["old", "old and locked", "auto=exported"])
@pytest.mark.sample(1)
def test_the_conversion_of_a_local_session_stays_local(office, home, reason):
    for machine in (office, home):
        simulator("gemini-cli", machine.home).install()
    session = office.start()
    if reason == "auto=exported":
        office.git("config", "agentsync.auto", "exported")
    else:
        backdate(office, session, 30)
    if "locked" in reason:
        office.tool("lock")
    office.tool("resume", session, "--in", "gemini-cli", "--print")
    office.tool("unlock")
    exchange(office, home)
    assert sorted(office.states().values()) == ["ignored", "local"] and home.states() == {}


@pytest.mark.parametrize(("auto", "expected"), [("all", "synced"), ("exported", "local")])
def test_the_conversion_of_a_synced_session_follows_agentsync_auto(office, session, auto, expected):
    simulator("gemini-cli", office.home).install()
    office.git("config", "agentsync.auto", auto)
    office.tool("resume", session, "--in", "gemini-cli", "--print")
    office.git("push")
    assert [state for each, state in office.states().items() if each != session] == [expected]


@pytest.mark.parametrize("is_synced", [False, True])
def test_no_cache_quotes_a_deleted_session(office, is_synced):
    office.git("config", "agentsync.auto", "all" if is_synced else "exported")
    deleted, _ = office.start("deleted-prompt"), office.start("kept-prompt")
    for command in (["sessions"], ["search", "prompt"], ["search", "-g", "prompt"], ["sync"]):
        office.tool(*command)
    office.at(office.home).tool("search", "-g", "prompt")
    assert {"prompts.json", "search.db"} <= set(find_files_with(office, "deleted-prompt"))
    if is_synced:
        office.tool("forget", deleted, "-y")
    office.sim.delete(deleted)
    office.git("push")
    assert find_files_with(office, "deleted-prompt") == []
    assert {"prompts.json", "search.db"} <= set(find_files_with(office, "kept-prompt"))


def test_a_wrong_clock_neither_holds_back_new_sessions_nor_sends_old_ones(world):
    office = world.clone("office")
    office.commit()
    old = office.start()
    backdate(office, old, 30)
    office.tool("init", "--ref")
    record_path = office.state / "clone.json"
    record = json.loads(record_path.read_text())
    new = office.start()

    record["cutoff"] += 365 * DAY * 1000  # the clock was a year ahead at `init`
    record_path.write_text(json.dumps(record))
    office.git("push")
    assert office.states() == {old: "local", new: "synced"}

    # With the clock set back, what `init` excluded looks recent.
    backdate(office, old, 1)
    record["newest_excluded"] += 29 * DAY * 1000 + 60_000
    record_path.write_text(json.dumps(record))
    assert office.states() == {old: "local", new: "synced"}
