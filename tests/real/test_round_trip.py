"""Every real agent, through the installed command and plain git: judged by what it lists and sends to its model."""

import os
import re

import pytest

from tests.real.lab import AGENTS, RealAgent, agents_on_path
from tests.support.machines import GIT, exchange

pytestmark = pytest.mark.real


def with_agents(world, machine):
    """Adds `real`, the agents by name, and puts their commands on the machine's PATH."""
    machine.env["PATH"] += os.pathsep + agents_on_path(world.folder / "bin")
    machine.real = {name: RealAgent(name, machine.home, machine.root) for name in AGENTS}
    return machine


@pytest.fixture
def machines(world):
    office = with_agents(world, world.first())
    return office, with_agents(world, world.join("home"))


def replies(agent):
    """What the model had answered before, in the order in which it was sent."""
    return re.findall(r"\bre: (\w+)", agent.saw)


@pytest.mark.parametrize("name", AGENTS)
def test_push_pull_resume_and_fork(machines, name):
    office, home = machines
    there, here = office.real[name], home.real[name]
    own = here.chat("own")
    session = there.chat("first", shell="echo one")
    office.commit()
    there.chat("second", session)
    exchange(office, home)
    assert sorted(here.listed()) == sorted([own, session])

    here.chat("home", session, shell="pwd > where.txt")
    assert replies(here) == ["first", "second"] and (home.root / "where.txt").read_text().strip() == str(home.root)
    there.chat("office", session, shell="echo two")
    exchange(home, office)
    assert "agentsync: sent" not in office.git("push").err + home.git("push").err
    for agent in (there, here):
        agent.chat("probe", session)
        assert replies(agent)[:2] == ["first", "second"] and sorted(replies(agent)[2:]) == ["home", "office"]

    steps = home.json("show", session)["steps"][:3]
    assert [(step["kind"], step.get("text") or step["command"]) for step in steps] == [
        ("user", "first"),
        ("cmd", "echo one"),
        ("assistant", "re: first"),
    ]
    assert (steps[1]["output"].strip(), steps[1]["status"], steps[1]["risk"]) == ("one", "ok", "readOnly")
    assert not re.findall(r".*unknown record types.*", home.tool("doctor").out)


@pytest.mark.parametrize("source", AGENTS)
def test_continuing_in_another_agent(machines, source):
    """Each agent is the source once and the target once. All pairs go through the same neutral events."""
    office, _ = machines
    session = office.real[source].chat("first", shell="echo printed$((6*7))")
    target = list(AGENTS)[list(AGENTS).index(source) - 1]
    agent = office.real[target]
    agent.chat("own")
    words = office.tool("resume", session, "--in", target, "--print").out.split()
    (made,) = set(agent.listed()) & set(words)
    agent.chat("probe", made)
    assert replies(agent) == ["first"] and "printed42" in agent.saw


def test_claude_code_pushes_in_the_middle_of_its_own_turn(machines):
    office, home = machines
    there, here = office.real["claude-code"], home.real["claude-code"]
    session = there.chat("first")
    there.chat("pushing", session, shell=f"{GIT} push")
    home.git("pull")
    here.chat("home", session)
    assert "pushing" in here.saw and replies(here) == ["first"]
    exchange(office, home)
    for agent in (there, here):
        agent.chat("probe", session)
        assert replies(agent) == ["first", "pushing", "home"] and "agentsync: sent 1 session" in agent.saw


@pytest.mark.parametrize("both", [False, True])
def test_claude_code_forks_with_compaction(machines, both):
    office, home = machines
    there, here = office.real["claude-code"], home.real["claude-code"]
    session = there.chat("first")
    exchange(office, home)
    for agent, side in ((there, "office"), (here, "home")):
        agent.chat(f"{side}1", session, shell="echo x")
        if both or agent is here:
            agent.chat("/compact", session)
        agent.chat(f"{side}2", session)
    exchange(office, home)
    for agent in (there, here):
        agent.chat("probe", session)
        # The reply to home1 is the message that the compaction kept.
        assert replies(agent) == ["home1", "home2", "office1", "office2"] and "re: /compact" in agent.saw


def test_claude_code_keeps_what_a_compaction_kept(machines):
    """The kept stretch may include a stored system prompt, which stays behind."""
    office, home = machines
    there, here = office.real["claude-code"], home.real["claude-code"]
    session = there.chat("first")
    there.chat("second", session, shell="echo x")
    there.chat("/compact", session)
    snapshot = next(line["uuid"] for line in office.sim.lines(session) if "systemPrompt" in line.get("attachment", {}))
    path = office.sim.path(session)
    path.write_bytes(re.sub(rb'("(?:uuids|allUuids)":\[)', rb'\1"%s",' % snapshot.encode(), path.read_bytes()))
    exchange(office, home)
    for agent in (there, here):
        agent.chat("probe", session)
    assert replies(here) == replies(there) == ["second"]


def test_claude_code_keeps_a_rewound_turn_that_the_other_side_built_on(machines):
    office, home = machines
    there, here = office.real["claude-code"], home.real["claude-code"]
    session = there.chat("first")
    (kept,) = [line["uuid"] for line in office.sim.lines(session) if line["type"] == "assistant"]
    there.chat("mistake", session, shell="echo x")
    exchange(office, home)
    with there.bench("office") as bench:
        there.driver.chat(bench, session, "--resume-session-at", kept)
    here.chat("home", session)
    exchange(office, home)
    for agent in (there, here):
        agent.chat("probe", session)
        assert sorted(replies(agent)) == ["first", "home", "mistake", "office"]


def test_claude_code_gets_local_paths_and_none_of_the_sources_prompt(machines):
    office, home = machines
    session = office.real["claude-code"].chat("first", shell="seq 1 30000")
    exchange(office, home)
    here = home.real["claude-code"]
    here.chat("probe", session)
    (saved,) = set(re.findall(r"saved to: (.+?\.txt)", here.saw))
    assert saved.startswith(str(home.home)) and os.path.getsize(saved) > 100_000
    assert str(office.home / ".claude") not in here.saw


def test_claude_code_offers_the_skill(machines):
    office, _ = machines
    office.tool("skill", "install")
    there = office.real["claude-code"]
    there.chat("first")
    assert "git-agentsync: Bring over" in there.saw
