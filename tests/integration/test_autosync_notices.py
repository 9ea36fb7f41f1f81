"""What the agent shows while autosync cannot send turns, and how the hook finds an installation that has moved."""

import json
import math
import os
import sys
from contextlib import closing

import pytest

from git_agentsync.adapters.common.notices import NOTICE_PREFIX
from git_agentsync.errors import AgentsyncError
from git_agentsync.hook import stalls
from git_agentsync.hook.schedule import Schedule
from git_agentsync.hook.worker import Worker
from git_agentsync.install.opening import open_clone
from git_agentsync.state.jobs import JobKind, JobQueue
from git_agentsync.state.report import Report, Topic
from git_agentsync.sync.workspace import pending_of
from tests.integration.test_autosync import fire
from tests.support.autosync import stop, until

pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses shell scripts as programs")


@pytest.fixture
def machine(office, monkeypatch):
    """A machine with autosync on, whose home is also that of the test process."""
    office.tool("autosync", "on")
    monkeypatch.setenv("HOME", str(office.home))
    yield office
    stop(office)


def submit_prompt(machine, session_id="first"):
    """Run the hook for a prompt, and return its message for the user. A pending request suppresses a new worker."""
    (request := machine.state / "autosync-progress.0").touch()
    output = fire(machine, "UserPromptSubmit", hook_event_name="UserPromptSubmit", session_id=session_id, prompt="x")
    request.unlink()
    if not output:
        return ""
    message, specific = (json.loads(output)[name] for name in ("systemMessage", "hookSpecificOutput"))
    assert message.startswith(NOTICE_PREFIX) and specific["additionalContext"].startswith(message)
    assert specific["hookEventName"] == "UserPromptSubmit"
    return message


def run_round(machine, include_transient=False):
    """Run one round of the worker in this process."""
    with closing(JobQueue(machine.state)) as queue:
        queue.enqueue([JobKind.EXPORT, JobKind.PUSH], str(machine.root))
    Worker(machine.state).run_round()
    stalls.update_flags(machine.state, str(machine.root), include_transient)


def record_interpreter(machine, python, package=None, saved_path=""):
    path = machine.home / ".agent-sync/autosync/python"
    path.write_text(f"{python}\n{package or python}\n{saved_path}\n")
    return path


def test_a_changed_passphrase_is_shown_once_per_session_until_the_clone_is_unlocked(machine, home):
    machine.start()
    assert submit_prompt(machine) == ""
    home.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": (passphrase := "walrus 川 tundra pepper")})
    home.git("push")
    fire(machine, "SessionStart", source="startup")
    machine.wait_for_background()
    assert fire(machine, "PostToolUse", session_id="first", tool_name="Agent", tool_input={"prompt": "x"}) == ""
    assert "git agentsync unlock" in submit_prompt(machine) and submit_prompt(machine) == ""
    assert "passphrase" in submit_prompt(machine, "second")
    machine.passphrase = passphrase
    machine.tool("unlock")
    assert submit_prompt(machine, "third") == "" and not (machine.state / "stalled").exists()


def test_an_unreachable_remote_is_shown_only_after_the_grace_period_and_again_after_a_recovery(world, machine):
    for _ in range(2):
        machine.start()
        moved = world.remote.rename(world.folder / "moved")
        run_round(machine)
        assert submit_prompt(machine) == ""
        run_round(machine, include_transient=True)
        assert "origin" in submit_prompt(machine)
        moved.rename(world.remote)
        run_round(machine)
        assert not (machine.state / "stalled").exists()


def test_the_grace_period_starts_at_the_first_of_consecutive_failures():
    schedule, results = Schedule(), []
    for now, has_failed in ((0, True), (15, True), (35, True), (40, False), (45, True)):
        schedule.done(now, now, retry=has_failed)
        results.append(schedule.is_failing(now))
    assert results == [False, False, True, False, False] and schedule.due < math.inf


def test_each_new_cause_is_shown_in_an_open_session(machine):
    with pending_of(open_clone(machine.root), Report()) as pending:
        pending.post((Topic.EXPORT, "claude-code", "a"), AgentsyncError('cannot read "C:\\项\n%s', "restore it"))
        pending.post((Topic.STORE, "pi", ""), AgentsyncError("concerns another agent", "upgrade"))
        pending.post((Topic.IMPORT, "claude-code", "b"), AgentsyncError("is open", "close it"))
    stalls.update_flags(machine.state, str(machine.root), include_transient=False)
    assert submit_prompt(machine).endswith(': cannot read "C:\\项 %s; restore it.')

    machine.git("remote", "remove", "origin")
    assert "git remote add" in submit_prompt(machine)

    keyring = (keyring_path := machine.state / "keyring.json").read_bytes()
    keyring_path.write_text("{")
    (machine.state / "stalled").unlink()
    run_round(machine)
    assert "keyring.json is damaged" in submit_prompt(machine)

    keyring_path.write_bytes(keyring)
    machine.tool("lock")
    assert "locked" in submit_prompt(machine)
    machine.git("config", "agentsync.auto", "off")
    assert submit_prompt(machine, "second") == ""


def test_a_transfer_that_hangs_is_shown(machine):
    Worker(machine.state)._report_slow_round(str(machine.root))
    assert "has not finished" in submit_prompt(machine)
    run_round(machine)
    assert submit_prompt(machine, "second") == ""


def test_a_healthy_prompt_runs_no_python_and_a_failed_worker_is_shown(machine):
    log_path = machine.home / "log"
    python = machine.write("../python", f"#!/bin/sh\necho \"$5\" >>'{log_path}'\nexit 1\n", executable=True)
    record_interpreter(machine, python)
    assert submit_prompt(machine) == "" and not log_path.exists()
    fire(machine, "Stop")
    until((status_path := machine.state / "worker-status").exists)
    assert "fails to start" in submit_prompt(machine)

    record_interpreter(machine, sys.executable)
    assert submit_prompt(machine, "second") == "" and not status_path.exists()
    status_path.write_text("137\n")
    assert "status 137" in submit_prompt(machine)


@pytest.mark.parametrize("missing", ["python", "package"])
def test_a_moved_installation_is_found_on_the_saved_path_or_reported(machine, missing):
    expected = (machine.home / ".agent-sync/autosync/python").read_text()
    paths = {"python": "/bin/false", "package": "/bin/false", missing: "/nonexistent"}
    machine.write("git-agentsync", "#!/bin/sh\ntouch executed\n", executable=True)
    record_interpreter(machine, **paths, saved_path=":.")
    assert "install it again" in submit_prompt(machine) and not (machine.root / "executed").exists()
    record_path = record_interpreter(machine, **paths, saved_path=machine.env["PATH"])
    assert submit_prompt(machine, "second") == "" and record_path.read_text() == expected
