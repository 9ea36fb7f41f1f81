"""Go on in the background with what takes too long for a hook."""

import os
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress

from git_agentsync import console
from git_agentsync.engine import SyncEngine
from git_agentsync.errors import DeadlineExceeded
from git_agentsync.state.clone import Clone
from git_agentsync.state.jobs import JobKind
from git_agentsync.util import windows
from git_agentsync.util.lock import LockTimeout


def start_in_background(clone: Clone, job: str, after: int = 0, log: str = "") -> None:
    """Run a job in a process that outlives this one and cannot prompt, once the process `after` has ended."""
    code = "from git_agentsync.hook import main; main()"
    detach(code, f"background-{job}", str(after), log)


def detach(code: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Run Python code in a process that has no terminal, and that outlives this one's."""
    argv, quiet = [sys.executable, "-E", "-P", "-c", code, *arguments], subprocess.DEVNULL
    env = {name: value for name, value in os.environ.items() if name != "GIT_INDEX_FILE"}

    def start(flags: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            argv, stdin=quiet, stdout=quiet, stderr=quiet, env=env, start_new_session=True, creationflags=flags
        )

    with suppress(PermissionError):  # on Windows, a job object may forbid leaving it
        return start(windows.CREATE_NEW_PROCESS_GROUP | windows.CREATE_NO_WINDOW | windows.CREATE_BREAKAWAY_FROM_JOB)
    return start(windows.CREATE_NEW_PROCESS_GROUP | windows.CREATE_NO_WINDOW)


def start_worker(clone: Clone, after: int = 0, log: str = "") -> None:
    """Have the clone's queued jobs run, once the process `after` has ended."""
    start_in_background(clone, "jobs", after, log)


def hand_over(clone: Clone, job: str, error: DeadlineExceeded | LockTimeout) -> None:
    late = error if isinstance(error, DeadlineExceeded) else DeadlineExceeded()
    start_in_background(clone, job, late.process, late.log)
    console.print_warning(late)


def run_within_timeout(clone: Clone, engine: SyncEngine, kinds: Collection[JobKind]) -> bool:
    """Run the queued jobs of `kinds`, and leave the rest to the worker. Return whether no job was left to it."""
    try:
        if not engine.run_jobs(kinds):
            return True
        start_worker(clone)
    except (DeadlineExceeded, LockTimeout) as error:
        hand_over(clone, "jobs", error)
    return False
