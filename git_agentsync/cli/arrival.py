"""Before `resume` starts the agent: say where the session was left, and bring the checkout to that point."""

import itertools
from pathlib import Path

from git_agentsync import console
from git_agentsync.cli import output
from git_agentsync.cli.prompts import offer
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import GitFailed
from git_agentsync.git.repository import describe_checkout
from git_agentsync.sessions.inventory import Entry, Inventory
from git_agentsync.sessions.machines import last_heard
from git_agentsync.sessions.resume import differences, switch
from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Report
from git_agentsync.state.user import UserState
from git_agentsync.util.text import to_single_line
from git_agentsync.work import receiving
from git_agentsync.work.applying import InTheWay
from git_agentsync.work.checkout import WorkCheckout
from git_agentsync.work.receiving import Work
from git_agentsync.work.sending import summary

_ONE_SYNC = 60_000  # milliseconds within which a turn and work count as sent together


def _ago(time: int) -> str:
    return "just now" if (age := output.age(time)) == "now" else f"{age} ago"


class Arrival:
    def __init__(self, clone: Clone, report: Report, entry: Entry, may_ask: bool) -> None:
        self._clone, self._report, self._entry, self._may_ask = clone, report, entry, may_ask
        self._checkout, self._machine = WorkCheckout(clone), UserState().machine
        self._here = describe_checkout(str(clone.repo.root))

    def say_last_heard(self, inventory: Inventory) -> None:
        """Name the other machines that the session has been on."""
        times = {each.machine: each.time for each in last_heard(entry.graph for entry in inventory.entries)}
        for heard in last_heard([self._entry.graph]):
            if heard.machine != self._machine:
                running = "; its turn was still running, so the end of it may be missing" if heard.running else ""
                console.print_message(f"{heard.hostname} was last heard from {_ago(times[heard.machine])}{running}")

    def prepare(self, asked: bool, folder: Path | None) -> Clone | None:
        """Bring the work or switch the branch, if the user wants that. Return the new worktree, if one was made."""
        headers = self._entry.graph.live.values()
        work = receiving.find(self._checkout, headers, self._report) if asked or self._may_ask else None
        if work is None and folder:
            raise AgentsyncError("no work was sent with this session", "run `git agentsync sync --work` where it is")
        if work and folder:
            return self._to_worktree(work, folder)
        if work and (receiving.is_news(self._checkout, work.snapshot) or (asked and self._was_discarded(work))):
            about = f"{work.snapshot.hostname} sent its work {_ago(work.snapshot.time)}: {summary(work.snapshot)}"
            if asked or (self._fits_session(work) and self._ask(f"{about}. Recreate it here?")):
                return self._bring(work, asked)
        elif work and self._checkout.last().continues(work.snapshot):
            self._compare(is_own=True)
            return None
        elif asked and not work:
            self._report.notes.append("no other checkout has sent work for this session; `sync --work` there does")
        self._compare(is_own=self._entry.graph.latest.origin.machine == self._machine, switches=asked and bool(work))
        return None

    def _fits_session(self, work: Work) -> bool:
        """Tell whether work is worth offering: the session has not moved on since, to this machine or to other code."""
        latest, snapshot = self._entry.graph.latest, work.snapshot
        if latest.time <= snapshot.time + _ONE_SYNC:
            return latest.branch in ("", snapshot.branch)
        return latest.origin.machine != self._machine and latest.commit == snapshot.commit

    def _was_discarded(self, work: Work) -> bool:
        return bool(work.snapshot.paths) and not self._here.uncommitted and self._here.commit == work.snapshot.commit

    def _bring(self, work: Work, asked: bool) -> Clone | None:
        try:
            receiving.bring(self._checkout, work, self._report)
        except InTheWay as error:
            folders = (Path(f"{self._clone.repo.root}-{number}") for number in itertools.count(2))
            folder = next(each for each in folders if not each.exists())
            if self._ask(f"It cannot go here: {error.cause}. Put it into a new worktree, {folder}?"):
                return self._to_worktree(work, folder)
            if asked:
                raise
        else:
            self._say_brought(work, "here")
        return None

    def _to_worktree(self, work: Work, folder: Path) -> Clone:
        clone = receiving.bring_to_worktree(self._checkout, work, self._report, folder)
        self._say_brought(work, f"in {folder}")
        return clone

    def _say_brought(self, work: Work, where: str) -> None:
        snapshot = work.snapshot
        console.print_message(
            f"the work that {snapshot.hostname} sent {_ago(snapshot.time)} is {where}: {summary(snapshot)}"
        )
        latest = self._entry.graph.latest
        if latest.branch not in ("", snapshot.branch):
            console.print_message(f"the session itself was last on the branch {latest.branch}")
        if latest.origin.machine != self._machine and latest.time > snapshot.time + _ONE_SYNC:
            console.print_message(f"the session went on after that, so {latest.origin.hostname} may have newer changes")

    def _compare(self, is_own: bool, switches: bool = False) -> None:
        there = self._entry.graph.latest
        for line in differences(self._clone, there, self._here, is_own):
            console.print_message(line)
        if there.branch not in ("", self._here.branch) and (switches or self._ask(f"Switch to {there.branch}?")):
            try:
                switch(self._clone, there.branch)
            except GitFailed as error:
                hint = f"if {there.branch} is only on {there.origin.hostname}, run `git agentsync sync --work` there"
                console.print_warning(AgentsyncError(error.cause, hint))
            else:
                console.print_message(f"switched to {there.branch}")

    def _ask(self, question: str) -> bool:
        return self._may_ask and offer(to_single_line(question), default=True)
