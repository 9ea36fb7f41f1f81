"""A push with nothing to do ends early, and no change is mistaken for nothing."""

import os
import sys
import time

import pytest

from git_agentsync.adapters import ADAPTERS
from git_agentsync.core import layout


def is_idle(machine, *options, env=None):
    """Push, and tell whether the hook ended early. One that does its work in full writes the note again."""
    note = machine.state / "cache/idle"
    before = note.exists() and note.stat().st_mtime_ns
    machine.git("push", *options, env=env)
    return bool(before) and note.stat().st_mtime_ns == before


def settle(machine):
    """Age the folders, since one that has just changed is watched in another way, and push until that is noted."""
    for path in machine.home.rglob("*"):
        if path.is_dir():
            os.utime(path, (time.time() - 60,) * 2)
    assert any(is_idle(machine) for _ in range(5))


@pytest.mark.parametrize("agent", ADAPTERS)
@pytest.mark.sample(1)
def test_a_turn_and_a_new_session_go_after_idle_pushes(world, agent):
    office = world.first(agent=agent)
    home = world.join("home", agent=agent)
    settle(office)
    session = office.start()
    assert "sent 1 session" in office.git("push").err
    settle(office)
    office.sim.turn(session, "second")
    assert "sent 1 session" in office.git("push").err
    settle(office)
    (office.root / "docs").mkdir()
    other = office.sim.start(str(office.root / "docs"), "below")
    assert "sent 1 session" in office.git("push").err
    home.git("pull")
    assert (home.prompts(session), home.prompts(other)) == (["base", "second"], ["below"])


def test_the_push_after_a_turn_is_idle_whatever_happens_to_the_code(office, session):
    settle(office)
    office.sim.turn(session, "second")
    office.git("push")
    office.commit()
    assert is_idle(office)
    office.git("pull")
    assert is_idle(office)


def test_another_project_s_turn_leaves_a_push_idle(office, session):
    other = office.sim.start(str(office.home / "elsewhere"), "other")
    settle(office)
    office.sim.turn(other, "more")
    assert is_idle(office)


def test_a_turn_goes_after_a_dry_run(office, session):
    settle(office)
    office.sim.turn(session, "second")
    for _ in range(3):
        office.git("push", "--dry-run")
    assert "sent 1 session" in office.git("push").err


def test_a_session_goes_once_it_is_no_longer_ignored(office, session):
    office.tool("ignore", session)
    office.sim.turn(session, "second")
    settle(office)
    (office.home / ".agent-sync/ignored/claude-code" / session).unlink()  # as another clone's command would
    assert "sent 1 session" in office.git("push").err


def test_a_store_that_a_variable_names_is_looked_at(office, session):
    settle(office)
    assert not is_idle(office, env={"CLAUDE_CONFIG_DIR": str(office.home / "second-account")})


def test_a_new_destination_gets_the_sessions(world, office, session):
    settle(office)
    mirror = world.bare("mirror.git")
    office.git("config", "--add", "remote.origin.url", mirror.as_uri())
    office.git("push")
    assert layout.VAULT_REF in world.refs(mirror)


@pytest.mark.parametrize("fetch", [["fetch"], ["fetch", "--prune"]])
def test_a_ref_that_the_remote_has_lost_is_sent_again(world, office, session, fetch):
    office.git("fetch")
    settle(office)
    world.on_remote("update-ref", "-d", layout.VAULT_REF)
    office.git(*fetch)
    office.git("push")
    assert layout.VAULT_REF in world.refs()


def test_plaintext_is_refused_after_idle_pushes(office, session):
    settle(office)
    project = (office.root / ".git/agentsync/projects").read_text().strip()
    office.commit("saved.diff", f'+{{"format":"agentsync-segment","version":1,"project":"{project}"}}\n')
    assert "unencrypted" in office.git("push", status=1).err


@pytest.mark.parametrize("harm", [b"", b"\xff\0\0\n\0\0\0\0\0", b"0\n/\0\0/\0\0/dev"])
@pytest.mark.sample(1)
def test_a_damaged_note_costs_only_time(office, session, harm):
    settle(office)
    (office.state / "cache/idle").write_bytes(harm)
    office.sim.turn(session, "second")
    assert office.git("push", "-q").err == "agentsync: sent 1 session\n"


def test_an_idle_push_loads_no_library(office):
    loaded = office.run(sys.executable, "-c", "import sys, git_agentsync.hook; print(*sys.modules)").out.split()
    assert "git_agentsync.hook.idle" in loaded
    assert not {"msgspec", "sqlite3", "json", "psutil", "git_agentsync.adapters"} & set(loaded)
