"""What segments note about the checkout and the turn, and what `resume`, `log` and `show --commit` make of it."""

import sys
import time

import pytest

from git_agentsync.adapters import ADAPTERS
from git_agentsync.core.graph import Graph
from git_agentsync.core.model import Origin
from git_agentsync.core.segments import Header, decode_header
from git_agentsync.sessions.machines import Heard, last_heard

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs a shell script or a pseudo-terminal")


def headers(machine):
    """Put the sessions into the branch, where they are readable, and return their headers, the oldest first."""
    machine.tool("export", "--all")
    found = [decode_header(path.read_bytes()) for path in machine.root.glob(".agent_sync/sessions/*/*.jsonl")]
    return sorted(found, key=lambda header: header.time)


@pytest.mark.parametrize("agent", sorted(ADAPTERS))
@pytest.mark.sample(2)
def test_a_segment_notes_the_checkout_and_the_last_prompt(world, agent):
    office = world.first("--commits", agent=agent)
    office.git("switch", "-c", "feature/登录")
    office.write("README", "changed\n"), office.write("new/a"), office.write("new/b")
    session = office.start("first")
    office.sim.turn(session, "second\n  " + "x" * 300)
    (header,) = headers(office)
    assert (header.branch, header.commit, header.uncommitted) == ("feature/登录", office.head(), 3)
    assert (header.last_prompt, header.running) == ("second " + "x" * 93, False)
    office.git("switch", "--detach")
    office.sim.rename(session, "renamed")
    header = headers(office)[-1]
    assert (header.branch, header.uncommitted, header.last_prompt[:6]) == ("", 3, "second")


def test_an_export_leaves_the_index_alone(office):
    office.start()
    (office.root / "README").touch()
    before = (office.root / ".git/index").stat()
    office.tool("sync")
    after = (office.root / ".git/index").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_each_machine_was_last_heard_at_its_latest_export():
    def graph(*made):
        common = {"format": "", "project": "", "agent": "", "session": ""}
        return Graph(
            {
                str(number): Header(origin=Origin(machine=machine, hostname=machine.upper()), **common, **fields)
                for number, (machine, fields) in enumerate(made)
            }
        )

    graphs = [
        graph(("a", {"time": 5, "running": True}), ("a", {"time": 5}), ("b", {"time": 1, "running": True})),
        graph(("b", {"time": 2}), ("a", {"time": 6, "conversation": False})),
    ]
    assert last_heard(graphs) == [Heard("A", "a", 6, True), Heard("B", "b", 2, False)]


def test_log_has_a_row_for_each_session_machine_and_day(office, home, session):
    first = office.json("log")[0]["size"]
    office.commit()
    office.sim.turn(session, "second")
    office.tool("sync")
    (row,) = office.json("log")
    assert row["commit"] == office.head() and row["size"] > first
    home.tool("sync")
    home.sim.turn(session, "third")
    home.tool("sync")
    assert [row["commit"] for row in home.json("log")] == [home.head(), office.head()]


@pytest.mark.parametrize("amend", [False, True])
def test_a_commit_is_not_credited_to_a_session_on_another_branch(office, amend):
    office.commit(None, None, f"--date={int(time.time()) - 100} +0000")
    office.git("worktree", "add", "-b", "other", "../other")
    office.at(office.root.parent / "other").start("elsewhere")
    office.start("here")
    office.commit(None, None, f"--date={int(time.time()) + 100} +0000")
    office.tool("sync")
    if amend:
        office.git("commit", "--amend", "-m", "reworded")
    steps = office.json("show", "--commit", "HEAD")["steps"]
    assert [step["text"] for step in steps if step["kind"] == "user"] == ["here"]


def at_terminal(machine, *answers, status=0):
    """Run `resume` at a terminal, with a stand-in agent that prints its folder, and return all that was shown."""
    from tests.support.terminal import Terminal  # importing it skips the whole module on Windows

    agent = machine.write("../bin/claude", '#!/bin/sh\necho "started in $PWD."\n', executable=True)
    terminal = Terminal(machine, "git", "agentsync", "resume", env={"PATH": f"{agent.parent}:{machine.env['PATH']}"})
    for answer in answers:
        terminal.answer("[Y/n]", answer)
    assert terminal.finish() == status, terminal.said
    return terminal.said


def test_resume_fetches_and_says_where_the_session_was_left(office, home):
    office.git("switch", "-c", "feature")
    office.commit(), office.write("new")
    session = office.start()
    office.sim.begin_turn(session, "second")
    office.tool("sync")
    said = home.tool("resume", "--print")
    assert session in said.out and home.prompts(session) == ["base", "second"]
    for words in (
        "was last heard from just now; its turn was still running",
        "the session was on the branch feature; this checkout is on main",
        f"was at commit {office.head()[:8]}; this checkout lacks it",
        "had 1 uncommitted file",
    ):
        assert words in said.err


def test_resume_goes_on_without_the_remote(world, home, session):
    world.remote.rename(world.folder / "away")
    said = home.tool("resume", "--print")
    assert session in said.out and "cannot reach" in said.err


@posix
def test_resume_does_not_wait_for_a_silent_remote(home, session):
    release = home.home / "release"
    home.git("config", "agentsync.wait", "0")
    home.git("config", "remote.origin.uploadpack", f"while [ ! -e '{release}' ]; do sleep 0.1; done; false")
    try:
        said = home.tool("resume", "--print")
    finally:
        release.touch()
    assert session in said.out and "origin does not answer" in said.err


@posix
def test_resume_says_so_if_a_fetch_that_it_waited_for_breaks(home, session):
    home.git("config", "agentsync.wait", "0")
    home.git("config", "remote.origin.uploadpack", "echo 'Counting objects: 1' >&2; sleep 3; false")
    said = home.tool("resume", "--print").err
    assert "origin does not answer" in said or "cannot reach" in said


@posix
@pytest.mark.default_wait
def test_a_terminal_is_asked_before_a_session_starts_without_its_newer_turns(office, home, session):
    office.sim.open(session, "idle")
    home.sim.turn(session, "home"), home.git("push")
    said = at_terminal(office, status=1)
    assert "is open in Claude Code" in said and "without its newer turns?" in said and "started in" not in said
    office.sim.close(session)
    assert "started in" in at_terminal(office) and office.prompts(session) == ["base", "home"]


@posix
@pytest.mark.default_wait
def test_a_terminal_is_offered_the_branch(office, home):
    office.git("switch", "-c", "feature")
    office.commit(), office.start(), office.git("push")
    assert "Switch to feature?" in at_terminal(home, "n") and home.head() != office.head()
    assert "started in" in at_terminal(home, "y") and home.head() == office.head()


@posix
def test_a_terminal_is_offered_the_work_and_then_a_worktree(office, home):
    office.start(), office.write("README", "office\n"), home.write("README", "home\n")
    office.tool("sync", "--work")
    assert f"started in {home.root}." in at_terminal(home, "n")
    assert f"started in {home.root}-2." in at_terminal(home, "y", "y")
    assert [(home.root / name).read_text() for name in ("README", "../app-2/README")] == ["home\n", "office\n"]
    assert "?" not in at_terminal(home).replace("Switch to main?", "")


@posix
def test_work_on_another_branch_than_the_sessions_is_not_offered(office, home):
    office.start(), office.tool("sync")
    office.git("switch", "-c", "next-task"), office.write("new")
    office.tool("sync", "--work")
    shown = at_terminal(home)
    assert "?" not in shown and "started in" in shown and home.is_clean()
