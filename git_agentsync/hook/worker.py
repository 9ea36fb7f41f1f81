"""The background worker: it runs the jobs of one clone that autosync requests or that a hook had no time for.

A shell script cannot write to the job table, so it leaves a request file `autosync-MOMENT.PID` in the clone's state
directory. That names the SSH agent's socket, and then the checkout. One worker at a time serves a clone, and exits when
no round is due.
"""

import math
import os
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from git_agentsync.engine import SENDING_JOBS, SESSION_JOBS, SyncEngine
from git_agentsync.errors import AgentsyncError
from git_agentsync.hook import stalls, unsaid
from git_agentsync.hook.schedule import HANDED_OVER, PushLimiter, Schedule
from git_agentsync.install import autosync, hooks
from git_agentsync.install.opening import open_clone
from git_agentsync.state import registry
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import destinations
from git_agentsync.state.jobs import Job, JobKind, JobQueue
from git_agentsync.state.report import Report, as_error
from git_agentsync.sync.workspace import CloneWorkspace
from git_agentsync.util import fs
from git_agentsync.util.lock import LockTimeout, hold_lock

_POLL_INTERVAL = 0.1  # seconds
_SLOW_ROUND = 300  # seconds after which a round that is still running counts as a failure
_REQUESTS, _PID_FILE = "autosync-*.*", "worker-pid"
_SEND = (JobKind.EXPORT, JobKind.PUSH)
_JOBS_BY_MOMENT = {
    "start": SESSION_JOBS,
    "progress": _SEND,
    "turn": (*_SEND, JobKind.WORK),
    "end": (*_SEND, JobKind.WORK, JobKind.IMPORT),
}


def serve_handed_over_jobs(clone: Clone) -> None:
    """Run the clone's queued jobs now, in this process or in the worker that is already running."""
    request = f"{os.environ.get('SSH_AUTH_SOCK', '')}\n{clone.repo.root}\n"
    fs.write_file(clone.folder / f"autosync-{HANDED_OVER}.{os.getpid()}", os.fsencode(request))
    clone.repo.objects.close()
    serve(clone.folder)


def serve(state_directory: Path) -> None:
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):
        os.environ.pop(name, None)
    os.chdir(state_directory.parent)  # Windows cannot delete a checkout that is a process's current directory
    with suppress(LockTimeout):
        # A worker that finds the lock taken may exit, since its holder looks for requests again after releasing it.
        while any(map(fs.read_file, state_directory.glob(_REQUESTS))):
            with hold_lock(state_directory / "worker.lock", timeout=0.5):
                autosync.repair_installation()
                if os.name != "nt":  # by this, the script tells a killed worker from a waiting one
                    fs.write_file(state_directory / _PID_FILE, b"%d\n" % os.getpid())
                Worker(state_directory).run()
                (state_directory / _PID_FILE).unlink(missing_ok=True)


class Worker:
    def __init__(self, state_directory: Path) -> None:
        self._directory, self._schedule = state_directory, Schedule()
        self._progress_requests: set[Path] = set()  # kept until their round, so that the script adds no others
        self._follow_ups: dict[str, set[JobKind]] = {}  # by checkout: what each later round repeats

    def run(self) -> None:
        while self._take_requests():
            if time.monotonic() < self._schedule.due:
                time.sleep(_POLL_INTERVAL)
            else:
                self.run_round()
        self._remove_progress_requests()

    def run_round(self) -> None:
        started = time.monotonic()
        self._remove_progress_requests()
        jobs = self._list_runnable_jobs()
        checkouts = list(dict.fromkeys(job.checkout for job in jobs))
        delay = 0.0
        for checkout in checkouts:
            watchdog = threading.Timer(_SLOW_ROUND, self._report_slow_round, [checkout])
            watchdog.start()
            try:
                delay = max(delay, self._run_checkout(checkout, jobs))
            finally:
                watchdog.cancel()
        with closing(JobQueue(self._directory)) as queue:
            has_failed = any(job.last_error for job in queue.list_jobs())
        now = time.monotonic()
        if delay:
            self._schedule.postpone(now + delay)
        else:
            self._schedule.done(started, now, retry=has_failed)
        stalls.clear_worker_status(self._directory)
        if checkouts and autosync.is_on():
            stalls.update_flags(self._directory, checkouts[-1], self._schedule.is_failing(now))

    def _take_requests(self) -> bool:
        """Move new requests into the job table. Return whether a round is scheduled."""
        if not (is_on := autosync.is_on()):
            self._schedule.cancel()
        for path in set(self._directory.glob(_REQUESTS)) - self._progress_requests:
            if not (request := os.fsdecode(fs.read_file(path))):
                continue  # the script has yet to write it
            socket, _, root = request.removesuffix("\n").partition("\n")
            moment, checkout = path.stem.removeprefix("autosync-"), os.path.normpath(root)
            if socket:  # the login that started this worker may have ended since
                os.environ["SSH_AUTH_SOCK"] = socket
            if is_on and (kinds := _JOBS_BY_MOMENT.get(moment)):
                with closing(JobQueue(self._directory)) as queue:
                    has_work = autosync.settings().work
                    queue.enqueue([kind for kind in kinds if has_work or kind != JobKind.WORK], checkout, True)
                # An agent may write its answer after the hook, and may still have had a closing session open.
                self._follow_ups.setdefault(checkout, set()).update({*_SEND, JobKind.IMPORT}.intersection(kinds))
            if is_on or moment == HANDED_OVER:
                self._schedule.request(moment, time.monotonic())
            if moment == "progress":
                self._progress_requests.add(path)
            else:
                path.unlink(missing_ok=True)
        return self._schedule.due < math.inf

    def _remove_progress_requests(self) -> None:
        while self._progress_requests:
            self._progress_requests.pop().unlink(missing_ok=True)

    def _list_runnable_jobs(self) -> list[Job]:
        """Queue the follow-ups, drop what autosync no longer asks for, and move the jobs of removed worktrees."""
        with closing(JobQueue(self._directory)) as queue:
            for checkout, kinds in self._follow_ups.items():
                queue.enqueue(kinds, checkout, is_automatic=True)
            queue.remove(job for job in queue.list_jobs() if not autosync.is_job_enabled(job))
            for job in queue.list_jobs():
                if not os.path.exists(os.path.join(job.checkout, ".git")):
                    if job.kind != JobKind.WORK and (record := registry.load(self._directory)):
                        queue.enqueue([job.kind], os.path.dirname(record.place), job.is_automatic)
                    queue.remove([job])
            return queue.list_jobs()

    def _run_checkout(self, checkout: str, jobs: list[Job]) -> float:
        """Run the jobs of `checkout`. Return the seconds for which the push limit has postponed some, or 0."""
        try:
            clone = open_clone(checkout)
            is_runnable = clone.folder == self._directory and clone.is_active
        except AgentsyncError, OSError:
            is_runnable = False
        if not is_runnable:  # `stalls` says why, and what is unsent is found again by the next push
            with closing(JobQueue(self._directory)) as queue:
                queue.remove(job for job in jobs if job.checkout == checkout)
            return 0
        report, delay = Report(), 0.0
        is_limited = all(job.is_automatic for job in jobs if job.kind in SENDING_JOBS)
        try:
            hooks.repair_hooks_path(clone.repo)
            engine = SyncEngine(clone, report)
            engine.on_workspace = _clear_worker_error
            limiter = PushLimiter([destination.url for destination in destinations(clone) if is_limited])
            delay = limiter.reserve()
            engine.run_jobs(set(JobKind).difference(SENDING_JOBS if delay else ()))
            if not (report.sent or engine.sent_work or report.has_remote_problem):
                limiter.release()
        except Exception as error:
            stalls.record_worker_error(clone, as_error(error, "a background sync failed"), report)
        unsaid.note(clone, report)
        return delay

    def _report_slow_round(self, checkout: str) -> None:
        """Record a transfer that neither ends nor fails. A round that succeeds clears the problem."""
        cause = f"a transfer has not finished after {_SLOW_ROUND // 60} minutes"
        error = AgentsyncError(cause, "check the connection to the remote")
        stalls.record_worker_error(open_clone(checkout), error, Report())
        stalls.update_flags(self._directory, checkout, include_transient=True)


def _clear_worker_error(workspace: CloneWorkspace) -> None:
    workspace.pending.clear(stalls.WORKER_SUBJECT)
