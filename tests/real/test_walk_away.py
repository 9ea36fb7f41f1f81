"""Leave the real Claude Code open at the office, with uncommitted work and no push, and go on at home."""

import pytest

from tests.real.lab.drivers import claude_code
from tests.real.test_round_trip import replies, with_agents
from tests.support.autosync import stop, until

pytestmark = pytest.mark.real


@pytest.fixture
def machines(world):
    office = with_agents(world, world.first())
    both = office, with_agents(world, world.join("home"))
    for machine in both:
        machine.tool("autosync", "on", "--work")
    yield both
    for machine in both:
        stop(machine)


def has_all(observer, machine, session, reply):
    """Tell whether the remote has a turn, by a clone that only looks, and the work of a machine's draft."""
    said = observer.tool("resume", session, "--work", "--print", status=None)
    draft = observer.root / "draft.txt"
    is_current = (
        not said.returncode and draft.exists() and draft.read_text() == (machine.root / "draft.txt").read_text()
    )
    return is_current and reply in observer.sim.model_sees(session)


def resume(machine, session, prompt, shell):
    """Run `resume --work`, which starts the real agent, and have that take one turn."""
    agent = machine.real["claude-code"]
    with agent.bench(prompt, shell) as bench:
        starter = machine.write(
            "../starter/claude",
            f'#!/bin/sh\necho {prompt} | exec "{claude_code.CLAUDE}" "$@" --print --allowed-tools Bash\n',
            executable=True,
        )
        env = claude_code.settings(bench) | {"PATH": f"{starter.parent}:{machine.env['PATH']}"}
        said = machine.tool("resume", session, "--work", env=env)
    agent.request = bench.last_turn
    assert f"re: {prompt}" in said.out and "was last heard from" in said.err
    return agent


def test_the_conversation_and_the_work_go_home_and_come_back(world, machines):
    office, home = machines
    observer = world.join("observer")
    office.git("switch", "-c", "feature")
    office.commit("unpushed.txt", "committed-only\n")
    session = office.real["claude-code"].chat("first")
    with (
        office.real["claude-code"].bench("second", "echo office$((6*7)) > draft.txt") as bench,
        claude_code.terminal(bench, "--resume", session, "--allowed-tools", "Bash") as screen,
    ):
        screen.wait_for("first")
        screen.enter("second")
        screen.wait_for("re:")
        until(lambda: has_all(observer, office, session, "re: second"))

        here = resume(home, session, "third", "cat draft.txt unpushed.txt; echo home$((6*7)) >> draft.txt")
        assert screen.agent.poll() is None
    assert replies(here) == ["first", "second"] and r"office42\ncommitted-only" in here.saw
    assert home.git("status", "-sb").out == "## feature\n?? draft.txt\n" and "refs/heads/feature" not in world.refs()

    until(lambda: has_all(observer, home, session, "re: third"))
    there = resume(office, session, "fourth", "cat draft.txt")
    assert replies(there) == ["first", "second", "third"] and r"office42\nhome42" in there.saw
