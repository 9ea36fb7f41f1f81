import os
import shlex
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import interpreter
from tests.support.machines import Machine, World
from tests.support.sampling import mark_unsampled_cases
from tests.support.snapshots import CachedWorld

# Their subject does not depend on git's version, so CI runs each of their cases with one git only.
GIT_INDEPENDENT_MODULES = {
    *("test_autosync", "test_former_folders", "test_jobs", "test_ownership", "test_removal"),
    *("test_browsing", "test_commands", "test_keys", "test_prompts", "test_rekeying", "test_resume", "test_shards"),
    *(
        "test_state",
        "test_autosync_notices",
        "test_shared_settings",
        "test_interrupted_passwd",
        "test_truthful_reports",
    ),
}
IS_LINUX = sys.platform == "linux"
START_TIME = psutil.Process().create_time()

# Real agents need a Linux network namespace.
collect_ignore = [] if IS_LINUX else ["real"]


def pytest_addoption(parser):
    parser.addoption("--no-fork-server", action="store_true", help="start a new interpreter for each command and hook")
    parser.addoption("--wait", metavar="SECONDS", help="agentsync.wait in the tests marked default_wait")


def pytest_configure():
    """Keep temporary files in memory, unless TMPDIR is set or the tmpfs is small or mounted noexec, as in Docker."""
    tmpfs = "/dev/shm"
    is_writable = IS_LINUX and "TMPDIR" not in os.environ and os.access(tmpfs, os.W_OK)
    if is_writable and not os.statvfs(tmpfs).f_flag & os.ST_NOEXEC and shutil.disk_usage(tmpfs).free > 2 << 30:
        tempfile.tempdir = tmpfs


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use more workers than cores, since many tests wait for a timer, a terminal or the disk."""
    return os.process_cpu_count() + 1


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config, specs):
    """Give each worker of `tests/real/run` a PID namespace, so that adapters do not detect another worker's agents."""
    if config.option.markexpr == "real":
        init = ["sh", "-c", '"$@"; exit', "-"]  # as PID 1, the shell reaps orphans
        for spec in specs:
            spec.python = shlex.join(["unshare", "--pid", "--kill-child", "--mount-proc", *init, sys.executable])


@pytest.fixture(scope="session", autouse=True)
def fast_interpreter(tmp_path_factory, pytestconfig):
    """Run the product in the environment of `support/interpreter.py`. Clones record `sys.executable`, so replace it."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        if IS_LINUX:
            python = interpreter.create_environment(tmp_path_factory.mktemp("venv"))
            patch.setattr(sys, "executable", str(python))
            if not pytestconfig.getoption("--no-fork-server"):
                patch.setattr(Machine, "fork_server_socket", stack.enter_context(interpreter.run_fork_server(python)))
        yield


@pytest.fixture(autouse=True)
def scratch_account(tmp_path_factory, monkeypatch):
    """No test sees the real home, git configuration or agent variables of the account that runs it."""
    kept = {"PATH", "SYSTEMROOT", "COMSPEC", "PATHEXT", "TEMP", "TMP", "TMPDIR", "PYTEST_CURRENT_TEST"}
    for name in list(os.environ):
        if name.upper() not in kept and not name.startswith("AGENTSYNC_TEST_"):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("account")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.chdir(home)


@pytest.fixture(scope="module")
def snapshots():
    """The set-up steps that this module's tests have recorded, by `agentsync.wait`."""
    return defaultdict(dict)


@pytest.fixture
def world(request, tmp_path, tmp_path_factory, snapshots, monkeypatch):
    """Every test's world has the same path while it runs. Afterwards its files are moved to `tmp_path`."""
    if request.node.get_closest_marker("default_wait"):
        monkeypatch.setattr(Machine, "wait_setting", request.config.getoption("--wait"))
        monkeypatch.setattr(Machine, "joins_background_jobs", True)
    if not IS_LINUX:
        yield World(tmp_path.resolve())
        return
    parent = tmp_path_factory.getbasetemp() / "running"
    (parent / "world").mkdir(parents=True)
    try:
        yield CachedWorld(parent / "world", snapshots[Machine.wait_setting])
    finally:
        kill_leftover_processes(parent)
        parent.rename(tmp_path / "finished")


def kill_leftover_processes(directory):
    """Kill the processes whose HOME is in `directory`, which would otherwise write into the next test's world."""
    while True:
        killed_count = 0
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.create_time() >= START_TIME and Path(process.environ().get("HOME", "")).is_relative_to(
                    directory
                ):
                    process.kill()
                    killed_count += 1
        if not killed_count:
            return
        time.sleep(0.01)


@pytest.fixture
def init_options():
    """The options of the office's `init`. A module or a test overrides this for another mode."""
    return []


@pytest.fixture
def office(world, init_options):
    return world.first(*init_options)


@pytest.fixture
def home(world, office):
    return world.join("home")


@pytest.fixture
def session(office, home):
    """A session that began at the office before a commit, and has reached home."""
    # Not cached: a restored file has a new ctime, so the product would treat the session as changed.
    started = office.start()
    office.commit()
    office.git("push")
    home.git("pull")
    return started


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "world" in item.fixturenames or item.path.parent.name == "integration":
            item.add_marker("git")
        if item.path.stem in GIT_INDEPENDENT_MODULES:
            item.add_marker("any_git")
    mark_unsampled_cases(items)
