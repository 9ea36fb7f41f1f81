"""Where keys and state live, what survives damage, and what `status` says of it."""

import os
import shutil
import sys

import pytest

from tests.support.machines import Machine, exchange
from tests.support.simulators import simulator

NO_PASSPHRASE = {"AGENTSYNC_PASSPHRASE": None}


def second_clone(world, machine):
    second = machine.at(machine.home / "second")
    machine.git("clone", world.remote.as_uri(), second.root)
    second.tool("unlock", env=NO_PASSPHRASE)
    return second


def files_of(*folders):
    found = (path for folder in folders for path in folder.rglob("*") if path.is_file() and "cache" not in path.parts)
    return {path: path.read_bytes() for path in found}


def test_a_copy_of_the_folder_opens_nothing(world, office, session):
    office.tool("search", "base")
    stranger = Machine(world.folder / "stranger", "app")
    shutil.copytree(office.root, stranger.root, dirs_exist_ok=True)
    assert "locked" in stranger.refused("import", "--all", env=NO_PASSPHRASE) and stranger.listed() == []
    assert stranger.git("push").err.count("agentsync:") == 1


def test_a_second_clone_needs_no_passphrase_and_lock_names_it(world, office, session):
    second = second_clone(world, office)
    assert str(second.root) in office.tool("lock").err
    office.tool("unlock", env=NO_PASSPHRASE)
    shutil.rmtree(second.root)
    assert office.tool("uninstall").err == ""
    kept = b"".join(path.read_bytes() for path in (office.home / ".agent-sync").rglob("*") if path.is_file())
    assert not list(office.home.rglob("keyring.json")) and b"base" not in kept
    assert "AGENTSYNC_PASSPHRASE" in office.refused("unlock", env=NO_PASSPHRASE)


def test_a_copy_on_the_same_machine_has_a_state_of_its_own(office, session):
    copy = office.at(shutil.copytree(office.root, office.home / "copy"))
    own = copy.start()
    copy.git("push")
    assert copy.state != office.state and (copy.listed(), office.listed()) == ([own], [session])
    copy.tool("lock")
    assert office.states()[session] == "synced"


@pytest.mark.parametrize("harm", ["a zeroed page", "one byte", "cut short"])
@pytest.mark.sample(1)
def test_damaged_caches_rebuild_themselves(office, home, session, harm):
    home.tool("search", "base")
    caches = [path for path in home.home.glob(".agent-sync/**/cache/*") if path.suffix in (".db", ".json")]
    assert len(caches) >= 3
    for path in caches:
        data = path.read_bytes()
        damaged = {"a zeroed page": data[:4096] + bytes(4096) + data[8192:], "cut short": data[: len(data) // 2]}
        path.write_bytes(damaged.get(harm) or data.replace(session[:8].encode(), b"f" * 8))
    office.sim.turn(session, "more")
    exchange(office, home)
    assert home.prompts(session) == ["base", "more"] and home.states() == {session: "synced"}
    assert [each["id"] for each in home.json("search", "more")] == [session]


def test_a_lost_cache_brings_no_deleted_session_back(world, home, session):
    home.sim.delete(session)
    before = world.refs()
    home.lose_caches()
    exchange(home)
    home.tool("lock")
    home.tool("unlock")
    assert home.listed() == [] and world.refs() == before


def test_listing_and_reading_change_nothing(office, home, session):
    home.git("config", "agentsync.auto", "off")
    office.sim.turn(session, "fetched")
    home.start("unsent")
    exchange(office, home)
    home.git("config", "--unset", "agentsync.auto")
    folders = home.root, home.home / ".agent-sync", home.home / ".claude"
    before = files_of(*folders)
    assert home.states()[session] == "incoming" and "fetched" in home.tool("show", session).out
    for command in (["search", "fetched"], ["log"], ["sessions", "-g"]):
        home.tool(*command)
    assert files_of(*folders) == before


def test_sessions_g_knows_what_is_synced(office, session):
    unsent = office.start()
    listed = office.at(office.home).json("sessions", "-g")
    assert {each["id"]: each["state"] for each in listed} == {session: "synced", unsent: "unsent"}


def test_status_recommends_no_sync_that_changes_nothing(world, office, home, session):
    gemini = simulator("gemini-cli", home.home)
    gemini.install()
    gemini.start(str(home.root), "for an agent that the office lacks")
    office.sim.begin_turn(session, "running")
    exchange(home, office)
    second = second_clone(world, office)
    assert (office.states()[session], second.states()[session]) == ("running", "elsewhere")
    for machine in (office, second):
        assert "`git agentsync sync` sends" not in machine.tool("status").out
    assert "Nothing is waiting" not in office.tool("status").out
    office.sim.close(session)  # the agent is killed in the call, and the transcript does not change
    assert office.states()[session] == "unsent" and "sent 1 session" in office.git("push").err


def test_resume_gives_the_reason_of_the_right_agent(office, home):
    sessions = {}
    for agent in ("gemini-cli", "opencode"):
        sim = simulator(agent, office.home)
        sim.install()
        sessions[agent] = sim.start(str(office.root), "hello")
    exchange(office, home)
    said = home.refused("resume", sessions["opencode"], "--print")
    assert "OpenCode" in said and "Gemini" not in said


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks and sparse files")
def test_files_and_sessions_that_are_left_out_are_named_and_hold_nothing_back(office, home, session):
    folder = office.sim.path(session).with_suffix("") / "tool-results"
    folder.mkdir(parents=True)
    (folder / "linked.txt").symlink_to(office.root / "README")
    unreadable = office.start()
    for path in (folder / "big.txt", office.sim.path(unreadable)):
        path.touch()
        os.truncate(path, 257 << 20)
    office.sim.turn(session, "more")
    assert unreadable[:8] in office.tool("status").out
    exchange(office, home)
    assert "without 2 files" in office.tool("status").out
    assert home.prompts(session) == ["base", "more"] and office.states() == {session: "synced", unreadable: "deferred"}


def test_a_bug_in_a_hook_leaves_a_traceback_without_the_transcript(office, session):
    office.sim.turn(session, "a needle")
    code = (
        "import git_agentsync.core.segments as s, git_agentsync.hook as h\n"
        "def encode(segment): raise ValueError(segment.bodies)\n"
        "s.encode = encode; h.main()"
    )
    process = office.popen(sys.executable, "-c", code, "pre-push", "origin", "url")
    said, log = process.communicate()[1], office.home / ".agent-sync/errors.log"
    assert process.returncode == 0 and "unexpected ValueError" in said and str(log) in said
    assert "in encode" in log.read_text() and "needle" not in said + log.read_text()
