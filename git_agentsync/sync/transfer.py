"""Fetch from and push to one destination. `push_policy` decides what follows each result.

The clone's lock is never held during network I/O. Every connection may be a password prompt, so none is made that can
be avoided.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from git_agentsync.errors import Deferred
from git_agentsync.git.command import EMPTY_TREE
from git_agentsync.git.objects import Packer
from git_agentsync.git.remote import (
    Interrupted,
    Network,
    PushRejected,
    RefChange,
    RefConflict,
    Remote,
    Unavailable,
    Unreachable,
)
from git_agentsync.git.urls import is_local_url
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import Destination
from git_agentsync.state.pending import PushState
from git_agentsync.state.report import Report, Topic, describe
from git_agentsync.state.tracking import prepare_fetch
from git_agentsync.sync import push_policy
from git_agentsync.sync.outbox import Outbox, Part
from git_agentsync.sync.push_policy import Accepted, Action, Attempt, Failure, Fetched, Result, Transition
from git_agentsync.sync.workspace import CloneWorkspace, opened, pending_of
from git_agentsync.util.clock import DAY_MS, NO_DEADLINE, Deadline, get_time_ms

_LARGE_PART = 1 << 20  # bytes


class BranchWouldBeFirst(Deferred):
    """The remote has no branch yet, and a forge makes the first one its default."""


class _PushFailed(Deferred):
    pass


class Transfer:
    """One run's exchange with one destination.

    `in_hook` means that git is waiting, and has just connected to the code's remote. A part that loses a race then goes
    to a side ref, and tidying is left to a later run.
    """

    def __init__(
        self,
        clone: Clone,
        report: Report,
        destination: Destination,
        deadline: Deadline = NO_DEADLINE,
        in_hook: bool = False,
    ) -> None:
        self._clone, self._report, self.destination = clone, report, destination
        self._deadline, self._in_hook = deadline, in_hook
        self._subject = (Topic.REMOTE, "", destination.tracking)
        network = Network(clone.repo.git, clone.folder, deadline, reachable=in_hook and not clone.is_separate)
        self._remote = Remote(network, destination.name, clone.repo.config, destination.refspecs)
        self._state = push_policy.create_state(PushState())
        self._plan: tuple[Outbox, Part | None] | None = None
        self._has_url_changed = False
        self._other_changes: Mapping[str, RefChange] = {}  # still to be tried with a part
        self._accepted_refs: set[str] = set()
        self.fetch_count = 0

    def fetch(self, *refspecs: str) -> bool:
        """Update the tracking refs, and those that `refspecs` name. Return whether the remote could be reached."""
        try:
            self._fetch(*refspecs)
        except Unreachable as error:
            with pending_of(self._clone, self._report, self._deadline.seconds) as pending:
                pending.post(self._subject, error, say_again=True)
            return False
        return True

    def plan(self, workspace: CloneWorkspace) -> bool:
        """Return whether `push` has anything to do. A caller with an open workspace saves `push` from opening one."""
        stored = workspace.pending.push_state(self.destination.tracking)
        stored.refused = {path: time for path, time in stored.refused.items() if time > get_time_ms() - DAY_MS}
        self._state = push_policy.create_state(stored)
        outbox = self._create_outbox(workspace)
        if not self.fetch_count and outbox.needs_fetch:
            self._state, self._plan = replace(self._state, action=Action.FETCH), (outbox, None)
            return True
        self._plan = self._plan_part(workspace, outbox)
        return self._plan[1] is not None

    def push(self, other_changes: Mapping[str, RefChange] = {}) -> bool:
        """Push all that the destination lacks, and `other_changes` in the same connection as the last part.

        Return whether the first of `other_changes` was accepted.
        """
        self._other_changes = other_changes
        try:
            self._push_parts()
        except (Unreachable, BranchWouldBeFirst, _PushFailed) as error:
            self._finish(error)
            if isinstance(error, BranchWouldBeFirst) and self._in_hook:
                raise
        return next(iter(other_changes), None) in self._accepted_refs

    def _push_parts(self) -> None:
        while self._plan is None or self._state.action == Action.FETCH:
            if self._plan:
                self._fetch()
            with opened(self._clone, self._report, timeout=self._deadline.seconds) as workspace:
                self.plan(workspace)
        (outbox, part), self._plan = self._plan, None
        while part:
            is_accepted = self._push_part(outbox, part)
            is_final = part.is_last and not (part.rewrites or outbox.state.refused) and len(outbox.tips) == 1
            if is_accepted and is_final and self._in_hook:
                self._finish(None)  # nothing is left for another plan to find
                return
            with opened(self._clone, self._report, timeout=self._deadline.seconds) as workspace:
                if self._state.race_count:  # after a fetched prune, a session that was continued here must go whole
                    incoming = set(workspace.pending.incoming())
                    workspace.exporter.export([local for local in workspace.exporter.due() if local.id in incoming])
                outbox, part = self._plan_part(workspace, self._create_outbox(workspace))

    def _push_part(self, outbox: Outbox, part: Part) -> bool:
        """Run the state machine until it asks for the next part. Return whether this one was accepted."""
        if part.ref == self.destination.branch and part.expected is None:
            self._require_other_branch()
        is_local = is_local_url(self.destination.url)
        attempt = Attempt(
            segments=tuple(blob for blob in part.blobs if blob.size),
            is_branch=part.ref == self.destination.branch,
            is_leftover=part.ref != outbox.ref,
            ref_exists=part.expected is not None,
            rewrites=part.rewrites,
            deletes_side_refs=bool(part.folded),
            may_use_side_ref=part.may_park and self._in_hook and not self.fetch_count and not is_local,
        )
        while True:
            result = self._perform_action(outbox, part)
            self._apply_transition(push_policy.next_state(self._state, attempt, result), result)
            if self._state.action == Action.PUSH:
                return isinstance(result, Accepted)

    def _perform_action(self, outbox: Outbox, part: Part) -> Result:
        if self._state.action == Action.FETCH:
            self._fetch()
            return Fetched(
                self._clone.repo.objects.resolve_oid(self.destination.tracking_ref(part.ref)) != part.expected
            )
        try:
            if self._state.action == Action.PUSH_SIDE_REF:
                self._push_to_side_ref(part, outbox.tips)
            else:
                self._upload_with_others(part)
                self._mark_checked()
        except (RefConflict, PushRejected, Interrupted, Unavailable) as error:
            return error
        return Accepted()

    def _apply_transition(self, transition: Transition, result: Result) -> None:
        self._state, destination = transition.state, self.destination
        reason = self._state.rejection_reason
        match self._state.failure, result:
            case Failure.CONNECTION, Unreachable() as error:
                raise error
            case Failure.CONTENTION, _:
                raise _PushFailed(
                    f"the ref on {destination.shown} kept changing or is locked", "run `git agentsync sync`"
                )
            case Failure.REJECTS_ALL, _:
                raise _PushFailed(
                    f"sessions do not travel: {destination.shown} takes neither our ref nor a branch ({reason})",
                    "send them elsewhere with `git agentsync init --ref --remote URL`, or in commits with "
                    "`init --commits`",
                )
            case _, Accepted() if reason:
                self._state = replace(self._state, rejection_reason="")
                self._report.notes.append(
                    f"{destination.shown} does not take {destination.ref} ({reason}), so sessions travel on "
                    f"the branch {destination.branch.removeprefix('refs/heads/')}"
                )
            case _, PushRejected() if transition.is_rewrite_rejected:
                self._report.notes.append(
                    f"{destination.shown} refuses a rewrite ({result.reason}), so its history keeps the ciphertext"
                )
            case _, PushRejected() if blob := transition.rejected_segment:
                self._state.stored.refused[blob.path] = get_time_ms()
                problem = Deferred(
                    f"{describe(blob.session)} is not sent: {destination.shown} refuses its segment {blob.name[:8]} "
                    f"of {blob.size:,} bytes ({result.reason})",
                    "have the server's limit raised and run `git agentsync sync`, or ignore the session",
                )
                with pending_of(self._clone, self._report) as pending:
                    pending.post((Topic.UPLOAD, *blob.session), problem)
        if transition.delay:  # with jitter, so that two clones that lost a race do not collide again
            self._deadline.sleep(transition.delay * (0.5 + os.urandom(1)[0] / 256))

    def _create_outbox(self, workspace: CloneWorkspace) -> Outbox:
        return Outbox(workspace.vault, self.destination, self._state.stored, self._clone.repo)

    def _plan_part(self, workspace: CloneWorkspace, outbox: Outbox) -> tuple[Outbox, Part | None]:
        """Choose the next part, or None if the destination lacks nothing, and save the stored state."""
        state, part = self._state, None
        self._clear_upload_problems(workspace, outbox)
        may_tidy = not state.was_rejected and (not self._in_hook or outbox.keeps_removed)
        if outbox.has_work or (may_tidy and outbox.has_side_refs):
            part = outbox.probe() if state.is_probing else outbox.next_part(state.was_rejected, state.keeps_history)
        elif may_tidy and not state.stored.keeps_leftover:
            part = outbox.leftover()
        if part is None:
            state.stored.part_size = 0
            workspace.pending.clear(self._subject)
        workspace.pending.set_push_state(self.destination.tracking, state.stored)
        return outbox, part

    def _clear_upload_problems(self, workspace: CloneWorkspace, outbox: Outbox) -> None:
        """Clear the problem of each session that no destination holds back any more."""
        if subjects := [subject for subject in workspace.pending.problems if subject[0] == Topic.UPLOAD]:
            others = (each.held for each in workspace.outboxes() if each.destination != self.destination)
            held = outbox.held.union(*others)
            for subject in subjects:
                if subject[1:] not in held:
                    workspace.pending.clear(subject)

    def _upload_with_others(self, part: Part) -> None:
        """Upload `part`. A failure that the other changes may have caused is repeated without them."""
        if part.is_last and self._other_changes:
            others, self._other_changes = self._other_changes, {}
            with suppress(PushRejected, Interrupted):
                return self._upload(part, others, thorough=True)
        return self._upload(part)

    def _upload(self, part: Part, others: Mapping[str, RefChange] = {}, thorough: bool = False) -> None:
        self._clone.require_right_ref(sends=bool(part.news))
        repo, tracking = self._clone.repo, self.destination.tracking_ref
        thorough = thorough or part.size > _LARGE_PART or part.rewrites
        others = {**{ref: RefChange("", tip) for ref, tip in part.folded.items()}, **others}
        change, is_shallow = RefChange(part.commit, part.expected), (repo.common_dir / "shallow").exists()
        self._accepted_refs |= self._remote.push(part.ref, change, others, thorough and not is_shallow)
        # Git has done this already, unless the remote's ref was up to date or the tracking ref was locked.
        if repo.objects.resolve_oid(tracking(part.ref)) != part.commit:
            repo.git.run("update-ref", tracking(part.ref), part.commit)
        for ref in part.folded:
            repo.git.run("update-ref", "-d", tracking(ref))
        self._report.sent |= part.news

    def _push_to_side_ref(self, part: Part, tips: dict[str, str]) -> None:
        """Push a part that lost a race to a side ref of this clone's own, which takes one connection instead of two.

        Every clone fetches the side refs, and the next push with new segments merges them into the ref. A side ref has
        only the part's own blobs, since the race may have been with a `forget`. If the ref is gone, it is restored.
        """
        side, added = f"{part.ref}-{self._clone.folder.name[:8]}", {blob.path: blob.oid for blob in part.blobs}
        commit = Packer(self._clone.repo.git).commit(None, None, EMPTY_TREE, added, [])
        side_part = part._replace(commit=commit, ref=side, expected=tips.get(side), folded={})
        self._upload(side_part, {part.ref: RefChange(part.commit, None)})
        self._state.stored.outdated_tip = part.expected or ""

    def _require_other_branch(self) -> None:
        """Raise BranchWouldBeFirst if the code's remote has no branch."""
        clone, name = self._clone, self.destination.name
        if clone.is_separate or (not self._has_url_changed and clone.repo.list_refs(f"refs/remotes/{name}/")):
            return
        if not self._remote.list_refs("refs/heads/*"):
            self._state.stored.uses_branch = False
            raise BranchWouldBeFirst(
                f"sessions wait: {self.destination.shown} takes only branches, and ours must not be its first",
                "push a branch of yours, and they follow",
            )

    def _fetch(self, *refspecs: str) -> None:
        self._clone.require_right_ref()
        prepare_fetch(self._clone)
        self._remote.fetch([*self.destination.refspecs, *refspecs])
        self.fetch_count += 1
        with pending_of(self._clone, self._report, self._deadline.seconds) as pending:
            if not self._state.race_count:
                self._state = replace(self._state, stored=pending.push_state(self.destination.tracking))
            self._mark_checked()
            pending.set_push_state(self.destination.tracking, self._state.stored)
            if not self._state.stored.refuses_all:
                pending.clear(self._subject)

    def _mark_checked(self) -> None:
        """Record that the tracking refs are current. What was stored about another URL is dropped."""
        target, stored = self.destination.target, self._state.stored
        if stored.target not in ("", target):
            stored, self._has_url_changed = PushState(), True
        self._state = replace(self._state, stored=replace(stored, target=target, checked=get_time_ms()))

    def _finish(self, error: Deferred | None) -> None:
        with pending_of(self._clone, self._report, self._deadline.seconds) as pending:
            if error:
                pending.post(self._subject, error, say_again=True)
            else:
                self._state.stored.part_size = 0
                pending.clear(self._subject)
            pending.set_push_state(self.destination.tracking, self._state.stored)
