"""Send a checkout's work to the sync remote, and remove from there the work that it supersedes."""

import platform
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from git_agentsync.console import format_count
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.git.remote import Network, PushRejected, RefChange, RefConflict, Remote, Unreachable
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import Destination, destinations
from git_agentsync.state.report import EXPECTED_ERRORS, Problem, Report, Topic, as_error
from git_agentsync.state.user import UserState
from git_agentsync.sync import ignored_commits
from git_agentsync.sync.guard import Commits
from git_agentsync.sync.outbox import target_of
from git_agentsync.sync.workspace import pending_of
from git_agentsync.util import fs
from git_agentsync.util.clock import NO_DEADLINE, get_time_ms
from git_agentsync.util.lock import hold_lock
from git_agentsync.work.capture import TOO_LARGE, capture
from git_agentsync.work.checkout import WorkCheckout, place_id
from git_agentsync.work.refs import BRANCH, LAST_SENT, REF, Sent, WorkRefs, tracking_ref
from git_agentsync.work.snapshot import Snapshot

_ATTEMPTS = 3
_MOST_NAMED = 10

type Carrier = Callable[[dict[str, RefChange]], bool]  # adds changes to another push; True if the first was accepted


def send(clone: Clone, report: Report, asked: bool = False, carrier: Carrier | None = None) -> Snapshot | None:
    """Send the current checkout's work, and return it if it was new. A failure becomes a problem of the clone's.

    If the user `asked` for it just now, unchanged work is sent again where the remote has lost it. The first attempt
    goes through `carrier`, if one is given.
    """
    subject, sent, error = (Topic.WORK, "", str(clone.repo.root)), None, None
    checkout = WorkCheckout(clone)
    if folder := checkout.private_folder():  # not kept as a problem, since nothing would ever clear it
        cause = f"no work is sent from a checkout that contains {folder}, since keys and logins would go with it"
        hint = "its sessions still go; commit and push the files instead"
        if asked:
            report.problems[subject] = Problem(AgentsyncError(cause, hint), False)
        else:
            report.notes.append(f"{cause}; {hint}")
        return None
    try:
        # Of two runs at once, the one with the older snapshot could otherwise push last.
        with hold_lock(checkout.folder / "sending.lock"), closing(clone.repo.objects):
            for destination in destinations(clone)[:1]:
                clone.require_right_ref()
                sent = _Sender(checkout, destination, report, asked).run(carrier)
    except EXPECTED_ERRORS as failure:
        error = as_error(failure, "the uncommitted work is not sent")
        if isinstance(failure, Unreachable):
            error.hint = "run `git agentsync sync --work` when it can be reached"
    with pending_of(clone, report) as pending:
        pending.keep_only(Topic.WORK, "", clone.repo.worktrees)
        if error:
            pending.post(subject, error, say_again=True)
        else:
            pending.clear(subject)
    return sent


def summary(snapshot: Snapshot) -> str:
    amounts = {"unpushed commit": snapshot.commits, "uncommitted file": len(snapshot.paths)}
    what = " and ".join(format_count(number, noun) for noun, number in amounts.items() if number) or "no changes"
    return f"{what} on {snapshot.branch or 'a detached HEAD'}"


def named(items: list[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def left_out(snapshot: Snapshot) -> str:
    """Name what a snapshot lacks, or return nothing."""
    return named([*snapshot.remarks, *(f"{path} ({reason})" for path, reason in snapshot.left.items())])


class _NotCarried(Exception):
    pass


class _Sender:
    def __init__(self, checkout: WorkCheckout, destination: Destination, report: Report, asked: bool) -> None:
        self._checkout, self._destination, self._report, self._asked = checkout, destination, report, asked
        self._clone, self._refs = checkout.clone, WorkRefs(checkout.clone)
        self._remote = Remote(
            Network(checkout.git, self._clone.folder, NO_DEADLINE), destination.name, checkout.repo.config
        )
        self._key = self._clone.keyring.get_current_key()
        self._ref = self._choose_ref()

    def run(self, carrier: Carrier | None) -> Snapshot | None:
        if carrier:
            with suppress(_NotCarried):
                return self._attempt(carrier)
            self._ref = self._choose_ref()  # the sessions may have moved to a branch
        for _ in range(_ATTEMPTS):
            try:
                return self._attempt()
            except RefConflict:  # mostly, the machine that continued this work has removed its ref
                self._remote.fetch(self._refs.refspecs)
            except PushRejected as refusal:
                hint = "lower agentsync.workLimit" if refusal.too_large else "commit and push it instead"
                raise AgentsyncError(f"{self._destination.shown} refuses it ({refusal.reason})", hint) from None
        raise Deferred(f"its ref on {self._destination.shown} kept changing", "run `git agentsync sync --work`")

    def _choose_ref(self) -> str:
        destination = self._destination
        with pending_of(self._clone, self._report) as pending:
            tips = destination.tips(self._checkout.repo.list_refs(destination.tracking))
            on_branch = target_of(destination, pending.push_state(destination.tracking), tips) == destination.branch
        return self._refs.name(BRANCH if on_branch else REF, self._key, self._checkout.id)

    def _attempt(self, carrier: Carrier | None = None) -> Snapshot | None:
        checkout, target = self._checkout, f"{self._destination.target} {self._ref}".encode(errors="replace")
        target_file = checkout.folder / f"{checkout.id}.target"
        with checkout.locked():
            last = checkout.last()
            snapshot = capture(checkout, last)
        if missing := left_out(snapshot):
            advice = "; agentsync.workLimit sets the limit" if TOO_LARGE in missing else ""
            self._report.notes.append(f"the work goes without {missing}{advice}")
        is_unchanged = last.seen and snapshot.is_like(last) and fs.read_file(target_file) in (b"", target)
        if is_unchanged and (not self._asked or self._is_on_remote(last)):
            return None
        self._require_no_ignored_session(snapshot)
        snapshot.time, snapshot.hostname = max(get_time_ms(), last.seen.get(checkout.id, 0) + 1), platform.node()
        snapshot.seen = last.seen | {checkout.id: snapshot.time}
        self._push(snapshot, carrier)
        with checkout.locked():
            fs.write_file(target_file, target)
            if checkout.last() == last:
                checkout.remember(snapshot)
        return snapshot

    def _require_no_ignored_session(self, snapshot: Snapshot) -> None:
        if not snapshot.commits:
            return
        commits = Commits(self._checkout.repo, [], [snapshot.commit, *(f"^{oid}" for oid in snapshot.needs)])
        if error := ignored_commits.find(self._clone, self._report, commits):
            raise error

    def _is_on_remote(self, snapshot: Snapshot) -> bool:
        """Ask the remote whether it has this work, or work that continues it."""
        self._remote.fetch(self._refs.refspecs)
        for sent in self._refs.listed():
            with suppress(AgentsyncError):
                if self._refs.read(sent).continues(snapshot):
                    return True
        return False

    def _push(self, snapshot: Snapshot, carrier: Carrier | None) -> None:
        checkout, listed = self._checkout, list(self._refs.listed())
        tip = next((sent.tip for sent in listed if sent.ref == self._ref), None)
        dead = {sent.ref: sent.tip for sent in self._superseded(listed, snapshot)}
        thorough = not (checkout.repo.common_dir / "shallow").exists()
        earlier = [*dead.values(), *filter(None, [tip])]
        commit = self._refs.write(snapshot, self._key, checkout.id, earlier, None)
        deletions = {ref: RefChange("", dead_tip) for ref, dead_tip in dead.items()}
        try:
            if not carrier:
                self._remote.push(self._ref, RefChange(commit, tip), deletions, thorough)
            elif not carrier({self._ref: RefChange(commit, tip), **deletions}):
                raise _NotCarried
        except PushRejected as refusal:
            if refusal.too_large or not (tip or dead):
                raise
            commit, dead = self._refs.write(snapshot, self._key, checkout.id, earlier, tip), {}
            self._remote.push(self._ref, RefChange(commit, tip), thorough=thorough)
            self._report.notes.append(
                f"{self._destination.shown} refuses to drop earlier work ({refusal.reason}), so it keeps the ciphertext"
            )
        updates = [f"update {ref} {commit}\n" for ref in (tracking_ref(self._ref), LAST_SENT)]
        updates += (f"delete {tracking_ref(ref)}\n" for ref in dead)
        checkout.git.run("update-ref", "--stdin", input="".join(updates).encode())

    def _superseded(self, listed: list[Sent], snapshot: Snapshot) -> Iterator[Sent]:
        """Yield what a snapshot continues, this checkout's work under other names, and removed worktrees' work."""
        machine, own = UserState().machine, self._checkout.id
        places = {place_id(machine, root) for root in self._checkout.repo.worktrees}
        for sent in listed:
            if sent.ref == self._ref:
                continue
            with suppress(AgentsyncError):
                is_removed = sent.checkout[8:] == own[8:] and sent.checkout[:8] not in places
                is_old = self._clone.keyring.is_retired(sent.key.id) and sent.checkout in snapshot.seen
                if sent.checkout == own or is_removed or is_old or snapshot.continues(self._refs.read(sent)):
                    yield sent
