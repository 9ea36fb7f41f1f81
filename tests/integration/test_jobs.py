"""A step stays in the job table until it has succeeded, whichever run is killed."""

import os
import signal

import pytest

from git_agentsync.core import layout
from git_agentsync.engine import SyncEngine
from git_agentsync.install.opening import open_clone
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.report import Report
from git_agentsync.util.lock import LockTimeout, hold_lock
from tests.integration.test_autosync import arrives, fire
from tests.support.autosync import stop, until
from tests.support.machines import exchange

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs signals")


@pytest.fixture
def init_options():
    return ["--ref"]


def list_jobs(machine):
    return {job["kind"]: job for job in machine.json("status")["jobs"]}


def kill_worker(machine):
    pid = int((machine.state / "worker-pid").read_text())
    os.kill(pid, signal.SIGKILL)
    machine.wait_for_background()


def test_a_failed_push_stays_queued_with_its_attempts_and_its_error(world, office, home):
    session = office.start()
    moved = world.remote.rename(world.folder / "moved")
    for _ in range(2):
        office.tool("sync", status=1)
    jobs = list_jobs(office)
    assert jobs.keys() == {"fetch", "push"} and jobs["push"]["attempts"] == 2 and "origin" in jobs["push"]["last_error"]
    moved.rename(world.remote)
    office.git("push")
    home.git("pull")
    assert list_jobs(office) == {} and home.listed() == [session]


def test_a_pull_finishes_the_push_of_a_killed_sync(world, office, home, session):
    office.sim.turn(session, "second")
    world.refuse("touch pushing; until [ -e release ]; do sleep 0.05; done; true")
    process = office.popen("git", "agentsync", "sync", start_new_session=True, env={"AGENTSYNC_TEST_FORK_SERVER": None})
    until((world.remote / "pushing").exists)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    world.refuse("false")
    (world.remote / "release").touch()
    assert list_jobs(office).keys() == {"push", "import"}

    home.start()
    home.git("push")
    office.git("pull")
    office.wait_for_background()
    home.git("pull")
    assert list_jobs(office) == {} and home.prompts(session) == ["base", "second"]


def test_an_interrupted_sync_leaves_no_request_for_work_behind(world, office):
    office.git("config", "remote.origin.uploadpack", "touch .git/fetching; sleep 60; false")
    process = office.popen("git", "agentsync", "sync", "--work", start_new_session=True)
    until((office.root / ".git/fetching").exists)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    office.git("config", "--unset", "remote.origin.uploadpack")
    office.write("private.txt")
    office.git("push")
    office.wait_for_background()
    assert list_jobs(office) == {} and not any("/work/" in ref for ref in world.refs())


def test_a_blocked_import_does_not_hold_back_a_push(world, office, home, session):
    home.git("config", "agentsync.auto", "off")
    office.sim.turn(session, "incoming")
    exchange(office, home)
    home.git("config", "--unset", "agentsync.auto")
    home.start()
    tip, report = world.refs()[layout.VAULT_REF], Report()
    with pytest.MonkeyPatch.context() as patch, hold_lock(home.home / ".agent-sync/lock"), pytest.raises(LockTimeout):
        for name, value in home.env.items():
            patch.setenv(name, value)
        patch.setattr("git_agentsync.util.lock.TIMEOUT", 0)
        SyncEngine(open_clone(home.root), report).run(JobKind.EXPORT, JobKind.PUSH, JobKind.IMPORT)
    assert world.refs()[layout.VAULT_REF] != tip and list_jobs(home).keys() == {"import"}


def test_work_that_a_killed_worker_could_not_send_goes_at_the_next_start(world, office):
    office.tool("autosync", "on", "--work")
    office.write("draft.txt")
    moved = world.remote.rename(world.folder / "moved")
    fire(office, "Stop")
    until(lambda: list_jobs(office).get("work", {}).get("last_error"))
    kill_worker(office)
    moved.rename(world.remote)
    fire(office, "SessionStart", source="startup")
    until(lambda: any("/work/" in ref for ref in world.refs()))
    stop(office)


def test_a_progress_hook_replaces_a_killed_worker(office):
    office.tool("autosync", "on")
    pid_path = office.state / "worker-pid"
    fire(office, "PostToolUse")
    until(lambda: "push" in list_jobs(office))
    killed_pid = pid_path.read_text()
    kill_worker(office)
    until(lambda: not fire(office, "PostToolUse") and pid_path.exists() and pid_path.read_text() != killed_pid)
    stop(office)


def test_autosync_sends_a_turn_and_its_work_in_one_push(world, office, home, session):
    office.tool("autosync", "on", "--work")
    (hook := world.remote / "hooks/post-receive").write_text("#!/bin/sh\necho $(cut -d' ' -f3) >>pushes\n")
    hook.chmod(0o755)
    office.sim.turn(session, "second")
    office.write("draft.txt", "draft")
    fire(office, "Stop")
    arrives(home, session, "base", "second")
    stop(office)
    (refs,) = map(str.split, (world.remote / "pushes").read_text().splitlines())
    assert len(refs) == 2 and layout.VAULT_REF in refs
    home.tool("resume", "--work", "--print")
    assert (home.root / "draft.txt").read_text() == "draft"


def test_work_that_the_remote_rejects_holds_back_no_session(world, office, home, session):
    world.refuse('[ "${ref#*/work/}" != "$ref" ]')
    office.sim.turn(session, "second")
    office.write("draft.txt")
    office.tool("sync", "--work", status=1)
    home.git("pull")
    assert home.prompts(session) == ["base", "second"] and list_jobs(office) == {}


def test_rebuilding_a_lost_cache_continues_in_the_background(office, home, session):
    office.sim.turn(session, "second")
    office.lose_caches()
    office.git("config", "agentsync.wait", "0")
    office.git("push")
    office.wait_for_background()
    home.git("pull")
    assert home.prompts(session) == ["base", "second"] and list_jobs(office) == {}


def test_a_damaged_job_table_is_replaced(office, home, session):
    office.sim.turn(session, "second")
    (office.state / "jobs.db").write_bytes(b"damage" * 1000)
    office.git("push")
    home.git("pull")
    assert home.prompts(session) == ["base", "second"]
