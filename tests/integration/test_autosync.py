"""`autosync`, with the hooks run as Claude Code runs them."""

import json
import math
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest

from git_agentsync.hook.schedule import Schedule
from tests.support.autosync import stop, until
from tests.support.machines import BARE_PATH

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs process groups or a script as a program")
SH = shutil.which("sh")


@pytest.fixture
def on(office):
    office.tool("autosync", "on")
    yield office
    stop(office)


def settings(machine):
    return machine.home / ".claude/settings.json"


def command(machine, event):
    return json.loads(settings(machine).read_text("utf-8"))["hooks"][event][-1]["hooks"][0]["command"]


def fire(machine, event, env=None, **given):
    """Run a hook, and return what it printed."""
    env = {"PATH": BARE_PATH} | (env or {})
    hook = machine.popen(SH, "-c", command(machine, event), stdin=subprocess.PIPE, env=env)
    printed, complaint = hook.communicate(json.dumps(given))
    assert (hook.returncode, complaint) == (0, "")
    return printed


def arrives(home, session, *prompts):
    def has_arrived():
        home.git("pull")
        return session in home.listed() and home.prompts(session) == list(prompts)

    until(has_arrived)


def requests(machine):
    return list(machine.home.glob(".agent-sync/clones/*/autosync*"))


def problems(machine):
    return [each["cause"] for each in machine.json("status")["problems"] if "under way" not in each["cause"]]


@pytest.mark.parametrize("event", ["Stop", "SessionEnd"])
@pytest.mark.sample(1)
def test_a_turn_goes_by_itself_also_if_it_lands_after_the_hook(world, on, home, event):
    session = on.start()
    (on.root / "src").mkdir()
    pushing, release = world.remote / "pushing", world.remote / "release"
    world.refuse("touch pushing; until [ -e release ]; do sleep 0.1; done; false")
    try:
        assert fire(on.at(on.root / "src"), event, env={"PATH": "/nowhere"} if os.name != "nt" else {}) == ""
        until(pushing.exists)
        on.sim.turn(session, "late")
    finally:
        release.touch()
    arrives(home, session, "base", "late")


@pytest.mark.slow
def test_a_turn_that_is_still_running_goes_and_its_calls_share_one_request(on, home):
    session = on.start()
    for _ in range(5):
        fire(on, "PostToolUse", tool_response="x" * 300_000)
    assert len(list(on.state.glob("autosync-progress.*"))) <= 1
    arrives(home, session, "base")


def test_a_burst_of_turns_is_sent_in_few_rounds_and_the_last_is_followed_up():
    schedule, rounds = Schedule(), []
    for now in (tick / 10 for tick in range(600)):
        if now <= 3:
            schedule.request("turn", now)
        if now >= schedule.due:
            rounds.append(now)
            schedule.done(now, now, retry=False)
    assert rounds == [0, 2, 4, 6, 9, 19] and schedule.due == math.inf


def test_retries_back_off_and_end_and_a_new_turn_does_not_wait_for_them():
    schedule, rounds = Schedule(), []
    schedule.request("turn", 0)
    while schedule.due < math.inf:
        rounds.append(schedule.due)
        schedule.done(rounds[-1], rounds[-1], retry=True)
    assert rounds[:5] == [0, 5, 15, 35, 75] and 3600 < rounds[-1] < 4000
    schedule.request("turn", 5000)
    schedule.done(5000, 5000, retry=True)
    schedule.request("turn", 5003)
    assert schedule.due == 5003


def test_being_offline_shows_in_status_and_is_made_up_for(world, on, home):
    session = on.start()
    away = world.remote.rename(world.folder / "away")
    fire(on, "Stop")
    until(lambda: problems(on))
    away.rename(world.remote)
    arrives(home, session, "base")
    until(lambda: not problems(on))
    assert "autosync" not in on.git("push").err


@posix_only
def test_a_worker_that_is_retrying_takes_the_ssh_agent_of_a_later_login(on, home):
    session = on.start()
    on.git("config", "remote.origin.receivepack", '[ "$SSH_AUTH_SOCK" = later ] && git receive-pack')
    fire(on, "Stop", env={"SSH_AUTH_SOCK": "ended"})
    until(lambda: problems(on))
    fire(on, "Stop", env={"SSH_AUTH_SOCK": "later"})
    arrives(home, session, "base")


def test_the_next_push_says_that_it_failed(world, on):
    on.start()
    away = world.remote.rename(world.folder / "away")
    fire(on, "Stop")
    until(lambda: problems(on))
    stop(on)
    away.rename(world.remote)
    said = on.git("push").err
    assert "in the background had failed: " in said and "sent 1 session" in said
    assert "autosync" not in on.git("push").err


def test_an_error_of_the_worker_stays_until_a_sync(on):
    (config := on.home / ".agent-sync/config.json").write_text("{")
    fire(on, "Stop")
    until((on.state / "unsaid").exists)
    (on.home / ".agent-sync/autosync/python").unlink()
    on.wait_for_background()
    config.unlink()
    assert "config.json" in on.git("push").err and "config.json" in problems(on)[0]
    on.tool("sync")
    assert not problems(on)


@posix_only
def test_it_never_prompts(world, on):
    asked, called = on.home / "asked", on.home / "called"
    askpass = on.write("../askpass", f"#!/bin/sh\ntouch '{asked}'\n", executable=True)
    ssh = f"#!/bin/sh\necho url=https://example.invalid | git credential fill\necho $SSH_ASKPASS_REQUIRE >'{called}'\n"
    on.git("config", "core.sshCommand", shlex.quote(str(on.write("../ssh", ssh + "exit 1\n", executable=True))))
    on.git("config", "core.askPass", askpass)
    on.git("remote", "set-url", "origin", "example.invalid:app.git")
    on.start()
    fire(on, "Stop", env={"GIT_ASKPASS": str(askpass)})
    until(lambda: problems(on))
    stop(on)
    assert called.read_text() == "never\n" and not asked.exists()


@posix_only
@pytest.mark.parametrize("has_setsid", [True, False])
def test_it_outlives_the_agents_process_group(on, home, has_setsid):
    session, line = on.start(), command(on, "SessionEnd")
    if not has_setsid:  # as on macOS, whose sh is bash
        line = "command() { false; }; export -f command; bash " + line
    hook = on.popen(shutil.which("bash"), "-c", line, start_new_session=True)
    hook.communicate()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(hook.pid, signal.SIGKILL)
    arrives(home, session, "base")


def test_a_worktree_sends_also_if_it_goes_with_its_session(on, home):
    on.git("worktree", "add", "-b", "side", "../side")
    side = on.at(on.root.parent / "side")
    session = side.start()
    fire(side, "SessionEnd")
    until(lambda: not list(on.state.glob("autosync-end.*")))
    on.git("worktree", "remove", "--force", "../side")
    arrives(home, session, "base")


@posix_only
@pytest.mark.parametrize("where", ["no repository", "not set up", "locked", "off", "another account's"])
def test_no_python_starts_where_there_is_nothing_to_do(world, on, where):
    machine = on
    if where == "locked":
        on.tool("lock")
    elif where == "off":
        on.git("config", "agentsync.auto", "off")
        assert "not for this clone, which has agentsync.auto = off" in on.tool("status").out
    elif where == "another account's":
        machine = on.at(world.join("other").root)
    else:
        machine = on.at(on.root.parent)
        if where == "not set up":
            machine.git("init")
    started = on.home / "started"
    python = on.write("../python", f"#!/bin/sh\ntouch '{started}'\n", executable=True)
    (on.home / ".agent-sync/autosync/python").write_text(f"{python}\n")
    for event in ("SessionStart", "UserPromptSubmit", "Stop", "SessionEnd"):
        assert fire(machine, event, source="resume", session_id="x") == ""
    assert not requests(on) and not started.exists()


def test_a_hook_whose_script_is_gone_does_not_disturb_the_agent(on):
    shutil.rmtree(on.home / ".agent-sync/autosync")
    assert fire(on, "Stop") == "" and not requests(on)


def test_an_agent_that_starts_fetches(on, home):
    session = home.start()
    home.git("push")
    assert fire(on, "SessionStart", source="startup") == ""
    until(lambda: on.listed() == [session])


def test_a_session_with_newer_turns_elsewhere_says_so_as_it_opens(world, on, home, session):
    assert fire(on, "SessionStart", source="resume", session_id=session) == ""
    stop(on)
    on.tool("autosync", "on")
    home.sim.turn(session, "home")
    home.git("push")
    notice = json.loads(fire(on, "SessionStart", source="resume", session_id=session))
    assert f"git agentsync resume {session}" in notice["systemMessage"]
    assert notice["hookSpecificOutput"]["additionalContext"] == notice["systemMessage"]


@posix_only
def test_a_remote_that_does_not_answer_holds_no_session_up(on, session):
    release = on.home / "release"
    ssh = on.write("../ssh", f"#!/bin/sh\nuntil [ -e '{release}' ]; do sleep 0.1; done\n", executable=True)
    on.git("config", "core.sshCommand", shlex.quote(str(ssh)))
    on.git("config", "agentsync.wait", "0.5")
    on.git("remote", "set-url", "origin", "example.invalid:app.git")
    try:
        assert "may have newer turns" in fire(on, "SessionStart", source="resume", session_id=session)
    finally:
        release.touch()


@pytest.mark.slow
def test_work_goes_only_while_it_is_asked_for(world, on, home):
    def turn_without_work(prompt):
        on.write("draft.txt", prompt)
        started = on.start(prompt)
        fire(on, "Stop")
        on.wait_for_background()
        arrives(home, started, prompt)

    turn_without_work("before")
    assert not [ref for ref in world.refs() if "work" in ref]
    on.tool("autosync", "on", "--work")
    on.write("draft.txt", "asked")
    fire(on, "Stop")
    until(lambda: [ref for ref in world.refs() if "work" in ref])
    on.tool("autosync", "on", "--no-work")
    turn_without_work("after")
    home.tool("resume", "--work", "--print")
    assert (home.root / "draft.txt").read_text() == "asked"


def test_it_says_what_is_on(office):
    assert "Autosync is off" in office.tool("autosync").out and "Autosync is off" in office.tool("status").out
    assert "sessions and uncommitted work go" in office.tool("autosync", "on", "--work").out
    office.tool("unlock")
    expected = {"on": True, "work": True, "agents": ["Claude Code"], "faults": [], "advice": []}
    assert office.json("status")["autosync"] == expected
    assert "no longer sent" in office.tool("autosync", "on", "--no-work").out
    assert "sessions go after every turn.\nAgents: Claude Code" in office.tool("status").out
    settings(office).write_text("{}")
    assert "Claude Code does not autosync" in office.tool("autosync").out
    office.tool("autosync", "off", "--work", status=2)


def test_a_settings_file_that_cannot_be_edited_is_named_and_the_others_are(office):
    settings(office).write_text('{"model": ')
    (gemini := office.home / ".gemini/settings.json").parent.mkdir()
    gemini.write_text(theirs := '{\n  // mine\n  "hooks": {}, /* too */\n}\n')
    said = office.tool("autosync", "on", status=1)
    assert str(settings(office)) in said.err and "Agents: Gemini CLI" in said.out
    office.tool("autosync", "on", status=1)
    office.tool("autosync", "off")
    assert (settings(office).read_text(), gemini.read_text()) == ('{"model": ', theirs)


@posix_only
@pytest.mark.parametrize(("answer", "is_on"), [("y", True), ("n", False)])
def test_unlock_offers_it_at_a_terminal(world, office, answer, is_on):
    machine = world.clone("home")
    ours, theirs = os.openpty()
    with open(ours, "wb", 0) as keyboard, open(theirs, "rb", 0) as terminal:
        keyboard.write(f"{answer}\n".encode())
        unlock = machine.popen("git", "agentsync", "unlock", stdin=terminal, stderr=terminal)
        unlock.communicate()
    assert unlock.returncode == 0 and machine.json("status")["autosync"]["on"] is is_on
    assert not settings(office).exists()  # its `init` had no terminal
