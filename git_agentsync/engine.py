"""The sync engine: the one place that orders fetch, export, push and import, for hooks, commands and the worker.

A step is a job in the clone's table from before it starts until it has succeeded, so a killed run loses none.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager

from git_agentsync.errors import DeadlineExceeded, Deferred
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import destinations
from git_agentsync.state.jobs import Job, JobKind, JobQueue
from git_agentsync.state.report import Report, Topic, as_error
from git_agentsync.sync.workspace import CloneWorkspace, opened
from git_agentsync.util.clock import Deadline
from git_agentsync.util.lock import LockTimeout
lazy from git_agentsync import work
lazy from git_agentsync.git.remote import RefChange
lazy from git_agentsync.sync.transfer import Transfer
lazy from git_agentsync.work.snapshot import Snapshot

SESSION_JOBS = (JobKind.FETCH, JobKind.EXPORT, JobKind.IMPORT, JobKind.PUSH)
SENDING_JOBS = (JobKind.PUSH, JobKind.WORK)
_PER_CHECKOUT = (JobKind.IMPORT, JobKind.WORK)  # the others have the same result in every checkout of a clone


class SyncEngine:
    """Runs the jobs of one checkout.

    With a `timeout` in seconds, each lock and each network step gets that long, and an export or import twice as long;
    then DeadlineExceeded or LockTimeout is raised, and the jobs stay queued. `is_connected` means that the user's own
    git command has just connected to the code's remote.
    """

    def __init__(self, clone: Clone, report: Report, timeout: float = math.inf, is_connected: bool = False) -> None:
        self._clone, self._report, self._timeout, self._is_connected = clone, report, timeout, is_connected
        self._checkout = str(clone.repo.root)
        self._network_deadline = Deadline(timeout)
        self._transfers: list[Transfer] | None = None  # without those that a fetch did not reach
        self.fetch_refspecs: Sequence[str] = ()  # what else a fetch brings
        self.retries_rejected = False  # also push the segments that were rejected less than a day ago
        # The user asks for the work as it is now. That is no job, since a later run would send other files.
        self.sends_work = False
        self.on_workspace: Callable[[CloneWorkspace], None] | None = None  # called after the export, and any import
        self.sent_work: Snapshot | None = None

    def enqueue(self, *kinds: JobKind) -> None:
        with closing(JobQueue(self._clone.folder)) as queue:
            queue.enqueue(kinds, self._checkout)

    def run(self, *kinds: JobKind) -> list[Job]:
        """Queue and run jobs of these kinds. Return as `run_jobs` does."""
        self.enqueue(*kinds)
        return self.run_jobs(kinds)

    def run_jobs(self, kinds: Collection[JobKind]) -> list[Job]:
        """Run the queued jobs of these kinds. Return the queued jobs that were not attempted."""
        with closing(JobQueue(self._clone.folder)) as queue:
            queued = queue.list_jobs()
            jobs = [job for job in queued if job.kind in kinds and self._is_own(job)]
            queue.record_attempt(jobs)
            unfinished = list(jobs)

            def finish(*finished_kinds: JobKind) -> None:
                finished = [job for job in unfinished if job.kind in finished_kinds]
                errors = {job: cause for job in finished if (cause := self._get_error(job))}
                for job, cause in errors.items():
                    queue.record_error([job], cause)
                queue.remove(job for job in finished if job not in errors)
                unfinished[:] = [job for job in unfinished if job not in finished]

            try:
                self._run_steps({job.kind for job in jobs}, finish)
            except DeadlineExceeded, LockTimeout:
                raise
            except Exception as error:
                queue.record_error(unfinished, as_error(error).cause)
                raise
        return [job for job in queued if job not in jobs]

    def _run_steps(self, kinds: set[JobKind], finish: Callable[..., None]) -> None:
        """Import last, so that it delays no push. With nothing to push, one workspace serves export and import."""
        if JobKind.FETCH in kinds:
            self._fetch()
            finish(JobKind.FETCH)
        due, has_incoming = [], False
        if kinds - {JobKind.FETCH, JobKind.WORK}:
            with self._open_workspace() as (workspace, deadline):
                if JobKind.EXPORT in kinds:
                    workspace.exporter.export_due(deadline)
                due = self._plan_push(workspace) if JobKind.PUSH in kinds else []
                if JobKind.IMPORT in kinds and not due:
                    self._import(workspace, deadline, kinds)
                has_incoming = bool(workspace.pending.incoming() or workspace.pending.unindexed())
                if self.on_workspace:
                    self.on_workspace(workspace)
        finish(JobKind.EXPORT)
        fetch_count = sum(transfer.fetch_count for transfer in due)
        self._push(due, self.sends_work or JobKind.WORK in kinds)
        finish(*SENDING_JOBS)
        has_fetched = sum(transfer.fetch_count for transfer in due) > fetch_count
        if JobKind.IMPORT in kinds and due and (has_incoming or has_fetched):
            with self._open_workspace() as (workspace, deadline):
                self._import(workspace, deadline, kinds)
        finish(JobKind.IMPORT)

    def _fetch(self) -> None:
        """Fetch from every destination, or under a timeout only from the first."""
        self._network_deadline.restart()
        transfers = self._get_transfers()
        fetched = transfers if self._timeout == math.inf else transfers[:1]
        unreached = [transfer for transfer in fetched if not transfer.fetch(*self.fetch_refspecs)]
        self._transfers = [transfer for transfer in transfers if transfer not in unreached]

    @contextmanager
    def _open_workspace(self) -> Iterator[tuple[CloneWorkspace, Deadline]]:
        deadline = Deadline(2 * self._timeout)  # longer, since the user may resume right after a pull
        with opened(self._clone, self._report, timeout=self._timeout, deadline=deadline) as workspace:
            yield workspace, deadline

    def _import(self, workspace: CloneWorkspace, deadline: Deadline, kinds: set[JobKind]) -> None:
        is_user_push = self._is_connected and JobKind.PUSH in kinds  # which does not wait for a retry of indexing
        if workspace.pending.incoming() or not is_user_push:
            workspace.importer.run(deadline=deadline, timeout=self._timeout)

    def _plan_push(self, workspace: CloneWorkspace) -> list[Transfer]:
        """Return the transfers that have something to push."""
        if self.retries_rejected:
            workspace.pending.clear_rejections()
        return [transfer for transfer in self._get_transfers() if transfer.plan(workspace)]

    def _push(self, due: list[Transfer], with_work: bool) -> None:
        """Push the sessions and the work, in one connection if both go to the same destination."""
        self._network_deadline.restart()
        remaining = list(due)

        def push_with_sessions(changes: dict[str, RefChange]) -> bool:
            return remaining.pop(0).push(changes)

        if with_work:
            shares_push = bool(due) and due[0].destination == destinations(self._clone)[0]
            self.sent_work = work.send(
                self._clone, self._report, self.sends_work, push_with_sessions if shares_push else None
            )
        for transfer in remaining:
            transfer.push()

    def _get_transfers(self) -> list[Transfer]:
        if self._transfers is None:
            self._transfers = [
                Transfer(self._clone, self._report, destination, self._network_deadline, self._is_connected)
                for destination in destinations(self._clone)
            ]
        return self._transfers

    def _is_own(self, job: Job) -> bool:
        return job.checkout == self._checkout or job.kind not in _PER_CHECKOUT

    def _get_error(self, job: Job) -> str:
        """Return why `job` must stay queued, or "". The error of one session is a problem, and fails no job."""
        for (topic, _, _), problem in self._report.problems.items():
            if topic == Topic.REMOTE and job.kind in (JobKind.FETCH, JobKind.PUSH):
                return problem.error.cause
            if topic == Topic.WORK and job.kind == JobKind.WORK and isinstance(problem.error, Deferred):
                return problem.error.cause
        return ""
