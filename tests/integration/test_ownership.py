"""Which sessions are a project's: all of its own, wherever it has been, and no other project's."""

import json
import os
import shutil
import sys

import pytest

from tests.support.machines import World, exchange
from tests.support.simulators import simulator

links = pytest.mark.skipif(sys.platform == "win32", reason="symlinks")


def installed(agent, *machines):
    sims = [simulator(agent, machine.home) for machine in machines]
    for sim in sims:
        sim.install()
    return sims


def other_repository(machine, root):
    other = machine.at(root)
    root.mkdir(parents=True)
    other.git("init")
    other.git("remote", "add", "origin", "https://forge.invalid/other.git")
    other.commit()
    return other


def problems(machine):
    return " ".join(each["cause"] for each in machine.json("status")["problems"])


@pytest.mark.parametrize("place", ["../fix", ".claude/worktrees/fix"])
@pytest.mark.parametrize("ending", ["removed", "moved and removed", "deleted"])
@pytest.mark.sample(1)
@pytest.mark.default_wait
def test_the_sessions_of_a_worktree_that_is_gone(office, home, place, ending):
    root = (office.root / place).resolve()
    office.git("worktree", "add", root)
    session = office.at(root).start("in the worktree")
    if ending == "moved and removed":
        office.git("worktree", "move", root, root := office.home / "elsewhere")
    shutil.rmtree(root) if ending == "deleted" else office.git("worktree", "remove", root)
    exchange(office, home)
    home.sim.turn(session, "at home")
    exchange(home, office)
    assert office.listed() == home.listed() == [session] and office.prompts(session) == ["in the worktree", "at home"]


@pytest.mark.default_wait
def test_a_checkout_that_moves_twice_before_it_pushes(office, home):
    first = office.start("first place")
    office = office.at(office.root.rename(office.home / "second"))
    office.commit()
    second = office.start("second place")
    office = office.at(office.root.rename(office.home / "third"))
    exchange(office, home)
    assert sorted(office.listed()) == sorted(home.listed()) == sorted([first, second])


@pytest.mark.parametrize("same_place", [False, True])
@pytest.mark.default_wait
def test_a_new_clone_sends_what_a_deleted_one_had_not(world, office, home, same_place):
    session = office.start("never pushed")
    shutil.rmtree(office.root)
    again = office if same_place else office.at(office.home / "again")
    again.root.mkdir()
    again.git("clone", world.remote.as_uri(), ".")
    again.tool("unlock")
    exchange(again, home)
    assert again.listed() == home.listed() == [session]


@links
@pytest.mark.default_wait
def test_a_link_left_at_the_old_place(office, home, session):
    moved = office.at(office.root.rename(office.home / "moved"))
    office.root.symlink_to(moved.root)
    office.sim.turn(session, "more")
    exchange(moved, home)
    assert moved.listed() == [session] and home.prompts(session) == ["base", "more"]


@links
@pytest.mark.parametrize("agent", ["claude-code", "zcode"])
@pytest.mark.default_wait
def test_a_folder_that_was_opened_by_another_spelling(office, home, agent):
    here, there = installed(agent, office, home)
    for machine in (office, home):
        (machine.home / "link").symlink_to(machine.root.parent)
    linked = str(home.home / "link/app")
    own = there.start(linked, "own")
    session = here.start(str(office.home / "link/app"), "through a link")
    exchange(office, home)
    assert session in there.listed(linked if agent == "zcode" else str(home.root)) and "own" in here.model_sees(own)


@pytest.mark.default_wait
def test_a_store_that_a_variable_named_once(office, home):
    session, profile = office.start(), office.home / ".claude-work"
    office.sim.root = office.sim.root.rename(profile)
    (office.home / ".claude").mkdir()
    office.git("push", env={"CLAUDE_CONFIG_DIR": str(profile)})
    office.sim.turn(session, "more")
    theirs = home.start()
    exchange(home, office, home)
    assert home.prompts(session) == ["base", "more"] and sorted(office.listed()) == sorted([session, theirs])
    assert f"CLAUDE_CONFIG_DIR={profile}" in office.tool("resume", session, "--print").out


@pytest.mark.parametrize("decision", ["export", "ignore"])
def test_a_session_that_names_another_repository_is_held_back(office, home, decision):
    codex, _ = installed("codex", office, home)
    parked = office.root.rename(office.home / "parked")
    other_repository(office, office.root)
    session = codex.start(str(office.root), "for another client")
    shutil.rmtree(office.root)
    parked.rename(office.root)
    assert "names a remote" in office.git("push").err and session[:8] in problems(office)
    home.git("pull")
    assert home.states() == {}
    office.tool(decision, session)
    exchange(office, home)
    assert (session in home.states()) == (decision == "export") and problems(office) == ""


@pytest.mark.default_wait
def test_two_projects_that_take_turns_at_one_path(world, office, home):
    mine = office.start("mine")
    office.git("push")
    parked = office.root.rename(office.home / "parked")
    other = other_repository(office, office.root)
    other.tool("init", "--ref")
    exported = other.start("theirs")
    other.tool("export", exported)
    unsent = other.start("theirs too")
    assert sorted(other.states()) == sorted([exported, unsent])
    shutil.rmtree(office.root)
    parked.rename(office.root)
    exchange(office, home)
    later = office.start("mine again")
    exchange(office, home)
    assert sorted(home.listed()) == sorted([mine, later]) and unsent[:8] in problems(office)


@pytest.mark.default_wait
def test_sessions_from_before_the_clone_was_made_are_held_back(world):
    office = world.clone("office")
    earlier, before_git = office.start("an earlier repository"), office.start("before there was a repository")
    path = office.sim.path(earlier)
    path.write_text("".join(json.dumps(line | {"gitBranch": "main"}) + "\n" for line in office.sim.lines(earlier)))
    for session in (earlier, before_git):
        os.utime(office.sim.path(session), (path.stat().st_mtime - 3600,) * 2)
    assert "held back" in office.tool("init").err
    office.git("push")
    assert world.join("home").listed() == [before_git] and earlier[:8] in problems(office)


@pytest.mark.parametrize("seen", [False, True])
@pytest.mark.default_wait
def test_a_nested_repository_that_was_deleted(office, home, seen):
    office.commit("src/file")
    ours = office.at(office.root / "src").start("a folder that was tracked")
    theirs = other_repository(office, office.root / "vendor").start("another project")
    if seen:
        office.git("push")
    shutil.rmtree(office.root / "vendor")
    office.git("rm", "-r", "src")
    office.commit()
    exchange(office, home)
    assert list(home.states()) == [ours] and (theirs[:8] in problems(office)) != seen


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.default_wait
def test_another_project_in_a_removed_worktrees_place(office, home, by_hand):
    root = office.home / "scratch"
    office.git("worktree", "add", root)
    ours = office.at(root).start("ours")
    shutil.rmtree(root) if by_hand else office.git("worktree", "remove", root)
    other_repository(office, root).start("theirs")
    exchange(office, home)
    assert home.listed() == [] and ours[:8] in problems(office)
    assert len(office.states()) == 1


@pytest.mark.default_wait
def test_two_projects_from_one_template_stay_apart(world):
    private = world.bare("private.git")
    office = world.first("--ref", "--remote", private)
    first = office.start()
    office.git("push")
    second_world = World(world.folder / "second")
    office.git("push", "--no-verify", second_world.remote, "main")
    second = second_world.clone("home")
    assert "another address" in second.tool("init", "--ref", "--remote", private).err
    own = second.start()
    second.git("push")
    office.git("pull")
    assert (office.listed(), second.listed(), len(world.refs(private))) == ([first], [own], 2)


@pytest.mark.parametrize("init_options", [[], ["--ref"]])
@pytest.mark.parametrize("ignored_from", ["here", "another clone"])
@pytest.mark.sample(2)
def test_an_ignored_session_does_not_leave_in_a_mirror_push(world, office, home, ignored_from):
    session = office.start()
    office.tool("export")
    if ignored_from == "here":
        office.tool("ignore", session)
    else:
        (office.home / ".agent-sync/ignored/claude-code").mkdir(parents=True)
        (office.home / ".agent-sync/ignored/claude-code" / session).touch()
        assert "ignored" in office.git("push", "--mirror", status=1).err
    office.git("push", "--mirror")
    office.wait_for_background()
    home.git("pull")
    assert home.listed() == []


@pytest.mark.default_wait
def test_what_is_made_from_an_ignored_session_stays_too(world, office, home):
    installed("gemini-cli", office, home)
    session = office.start()
    office.tool("export", session, "--alias", "early")
    office.sim.turn(session, "later")
    office.tool("ignore", session)
    assert "stays on this machine" in office.tool("resume", session, "--in", "gemini-cli", "--print").err
    assert "ignored" in office.refused("export", session, "-o", world.folder / "out.json", "--plain", "-y")
    assert "ignored" in office.refused("export", session, "--alias", "again")
    office.tool("resume", "early", "--print", status=None)
    fork = office.start()
    lines = (line | {"forkedFrom": {"sessionId": session}} for line in office.sim.lines(fork))
    office.sim.path(fork).write_text("".join([json.dumps(line) + "\n" for line in lines]))
    office.tool("export", "--all")
    office.commit()
    exchange(office, home)
    assert home.states() == {} and set(office.states().values()) == {"ignored"}


@pytest.mark.parametrize("when", ["before", "after", "after, and set up"])
@pytest.mark.default_wait
@pytest.mark.sample(1)
def test_two_repositories_that_use_one_path_for_their_worktrees(office, home, when):
    def visit(machine, branch):
        machine.git("worktree", "add", "-b", branch, root := office.home / "wt")
        session = machine.at(root).start(branch)
        if when == "after":
            lines = [json.dumps(line | {"gitBranch": branch}) + "\n" for line in machine.sim.lines(session)]
            machine.sim.path(session).write_text("".join(lines))
        machine.git("worktree", "remove", root)
        machine.git("branch", "-D", branch)
        return session

    other = other_repository(office, office.home / "other")
    if when == "before":
        theirs = visit(other, "theirs")
        os.utime(office.sim.path(theirs), (office.sim.path(theirs).stat().st_mtime - 60,) * 2)
    ours = visit(office, "ours")
    if when != "before":
        if "set up" in when:
            other.tool("init", "--ref")
        theirs = visit(other, "theirs")
    exchange(office, home)
    assert theirs not in home.listed() and theirs[:8] in problems(office)
    assert ours in home.listed() or ("set up" in when and ours[:8] in problems(office))


@pytest.mark.default_wait
def test_a_folder_that_was_a_repository_for_a_while(office, home):
    office.write("web/index.html")
    session = office.at(office.root / "web").start()
    office.git("init", "web")
    office.git("push")
    shutil.rmtree(office.root / "web/.git")
    office.commit("web/index.html")
    assert session[:8] in problems(office)
    office.tool("ignore", session)
    assert office.states() == {}
    office.tool("export", session[:8])
    exchange(office, home)
    assert list(home.states()) == [session]
