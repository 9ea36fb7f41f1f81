"""`autosync` with real agents: their hooks fire, and a turn goes while the agent is still open."""

import json
from contextlib import contextmanager

import pytest

from tests.real.lab import AGENTS
from tests.real.lab.drivers import claude_code, codex, gemini_cli, opencode
from tests.real.test_round_trip import replies, with_agents
from tests.support.autosync import stop, until

pytestmark = pytest.mark.real
NOTICE = "this session has newer turns from elsewhere"


@pytest.fixture
def office(world):
    machine = with_agents(world, world.first())
    yield machine
    stop(machine)


@pytest.fixture
def home(world, office):
    machine = with_agents(world, world.join("home"))
    with machine.real["codex"].bench() as bench:
        codex.command(bench)  # writes the settings that name its provider
    return machine


def turn_on(machine):
    """Turn autosync on, and trust its hooks in Codex as `/hooks` does."""
    for program in ("opencode", "kilo"):  # with a plug-in, they wait for npm unless an earlier start was online
        (folder := machine.home / ".config" / program / "node_modules").mkdir(parents=True, exist_ok=True)
        packages = {"": {"dependencies": {"@opencode-ai/plugin": "*", "@kilocode/plugin": "*"}}}
        folder.with_name("package-lock.json").write_text(json.dumps({"packages": packages}))
    with machine.real["codex"].bench() as bench:
        codex.command(bench)
        assert "trust them" in machine.tool("autosync", "on").out
        with codex.app_server(bench) as call:
            (listed,) = call("hooks/list", cwds=[str(machine.root)])["data"]
    assert listed["hooks"] and not listed["warnings"]
    with (machine.home / ".codex/config.toml").open("a") as config:
        for hook in listed["hooks"]:
            config.write(f'[hooks.state.{json.dumps(hook["key"])}]\ntrusted_hash = "{hook["currentHash"]}"\n')
    assert "trust them" not in machine.tool("autosync").out


@contextmanager
def left_open(name, bench, session):
    """Take a turn in an agent that stays open."""
    if name == "claude-code":
        with claude_code.terminal(bench, "--resume", session) as screen:
            screen.wait_for("first")
            screen.enter(bench.prompt)
            screen.wait_for("re:")
            yield
    elif name == "gemini-cli":
        with gemini_cli.terminal(bench, session) as press:
            press(bench.prompt, bench.prompt)
            press("\r", f"re: {bench.prompt}")
            yield
    elif name == "codex":
        with codex.app_server(bench) as call:
            call("thread/resume", threadId=session)
            call("turn/start", "turn/completed", threadId=session, input=[{"type": "text", "text": bench.prompt}])
            yield
    else:
        with opencode.serving(bench) as server:
            server.chat(bench.prompt, session)
            yield


@pytest.mark.parametrize("name", AGENTS)
def test_the_agent_runs_the_hook_at_every_moment(office, name):
    office.real[name].chat("earlier")  # an agent with a database counts as installed once it has run
    turn_on(office)
    log = office.home / "moments"
    (office.home / ".agent-sync/autosync/agentsync-hook").write_text(
        f'#!/bin/sh\ncat >/dev/null\n[ ! -d .git ] || echo "$2" >>{log}\n'
    )
    office.real[name].chat("first", shell="echo one")
    moments = log.read_text().split()
    at_exit = set() if name == "qwen-code" else {"end"}  # it has none after a prompt on the command line
    assert set(moments) == {"start", "progress", "turn"} | at_exit and moments.count("progress") >= 2


@pytest.mark.parametrize("name", ["claude-code", "codex", "gemini-cli", "opencode"])
def test_a_turn_goes_while_the_agent_is_left_open(office, home, name):
    there, here = office.real[name], home.real[name]
    here.chat("own")
    session = there.chat("first")
    turn_on(office)

    def has_arrived():
        home.git("pull")
        return "re: second" in home.tool("show", session, status=None).out

    with there.bench("second") as bench, left_open(name, bench, session):
        until(has_arrived)
    here.chat("probe", session)
    assert replies(here) == ["first", "second"]


@pytest.mark.parametrize("name", ["claude-code", "codex", "gemini-cli", "qwen-code"])
def test_a_stale_session_says_so_and_loses_nothing(office, home, name):
    there, here = office.real[name], home.real[name]
    session = there.chat("first")
    office.git("push")
    home.git("pull")
    here.chat("home", session)
    home.git("push")
    turn_on(office)
    there.chat("office", session)
    assert NOTICE in there.saw and replies(there) == ["first"]
    if name == "qwen-code":  # no hook says that it has closed
        office.tool("sync")
    until(lambda: office.states()[session] == "synced")
    there.chat("probe", session)
    assert sorted(replies(there)) == ["first", "home", "office"]


def test_claude_code_shows_the_notice_to_the_user(office, home):
    there = office.real["claude-code"]
    session = there.chat("first")
    office.git("push")
    home.git("pull")
    home.real["claude-code"].chat("home", session)
    home.git("push")
    office.tool("autosync", "on")
    with there.bench() as bench, claude_code.terminal(bench, "--resume", session) as screen:
        assert "agentsync" in screen.wait_for("newer")
