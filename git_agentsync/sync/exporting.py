"""Export what is new in local sessions into a vault."""

from collections.abc import Callable, Collection, Container
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from git_agentsync.console import Progress, format_count
from git_agentsync.core.model import SessionId
from git_agentsync.core.plan_export import Export, Exported
from git_agentsync.core.segments import Header, Segment
from git_agentsync.errors import AgentsyncError, DeadlineExceeded
from git_agentsync.git.repository import describe_checkout
from git_agentsync.state.pending import Owner, Pending
from git_agentsync.state.report import Report, Topic, as_error, describe
from git_agentsync.sync.last_prompt import last_prompt
from git_agentsync.sync.project import Project
from git_agentsync.sync.side_files import SideFileLimit, get_file_size
from git_agentsync.sync.stores import Local
from git_agentsync.util.clock import NO_DEADLINE, Deadline
from git_agentsync.vault.base import Vault


class Policy(Struct):
    """Which sessions go. By default, all."""

    cutoff: float = 0  # a session with no segments goes by itself only if it was active since then
    ignored: Container[SessionId] = ()
    forgotten: Container[SessionId] = ()
    is_automatic: bool = True  # False without a key, when no session is due


class _WouldWrite(Exception):
    pass


class _Gate:
    """Passes segments on to a vault until the deadline. With no deadline, it stops at the first."""

    def __init__(self, vault: Vault, deadline: Deadline | None, annotate: Callable[[Segment], None]) -> None:
        self._vault, self._deadline, self._annotate, self.load = vault, deadline, annotate, vault.load

    def add(self, segment: Segment) -> str:
        if self._deadline is None:
            raise _WouldWrite
        self._deadline.check()
        self._annotate(segment)
        return self._vault.add(segment)


class Exporter:
    def __init__(
        self, project: Project, vault: Vault, pending: Pending, report: Report, policy: Policy, machine: str
    ) -> None:
        self._project, self._vault, self._pending, self._report = project, vault, pending, report
        self.policy, self.machine = policy, machine
        self._checkout = cache(describe_checkout)
        self._progress = Progress("exporting")
        self.side_files = SideFileLimit(vault)
        self.has_held_back = False  # a call was still running, and can end with no change to its store

    def is_ignored(self, local: Local) -> bool:
        """Tell whether the user keeps a session here, or the one that the agent copied it from."""
        ignored, is_copy = self.policy.ignored, (local.agent, local.session.forked_from) in self.policy.ignored
        return local.id in ignored or (is_copy and self._pending.owners().get(local.id) != Owner.THIS)

    def due(self) -> list[Local]:
        """Return the sessions that go by themselves and may have changed."""
        tokens, incoming, found = self._pending.change_tokens(), set(self._pending.incoming()), []
        for local in self._project.all_sessions() if self.policy.is_automatic else ():
            has_changed = tokens.get(local.id) != local.session.change_token or local.id in incoming
            if has_changed and self.is_selected(local, tokens):
                found.append(local)
        return found

    def is_selected(self, local: Local, tracked: Container[SessionId]) -> bool:
        """Return whether the policy sends `local` without an `export`. `tracked` are the sessions with segments."""
        # Project files have no age limit. If there are none, `updated` is 0.
        updated = local.session.updated if local.session.conversation or not local.session.updated else 1 << 62
        return (local.id in tracked or updated >= self.policy.cutoff) and not self.is_ignored(local)

    def export_due(self, deadline: Deadline = NO_DEADLINE) -> None:
        self.export(self.due(), deadline=deadline)

    def export(
        self, sessions: Collection[Local], requested: bool = False, alias: str = "", deadline: Deadline = NO_DEADLINE
    ) -> set[SessionId]:
        """Return the sessions that were read to their end. An error holds back only its own session."""
        sessions = [local for local in sessions if local.id not in self.policy.forgotten]
        done: dict[SessionId, Exported] = {}
        if not sessions or not self._vault.can_write:
            return set()
        self._checkout.cache_clear()
        try:
            for local in self._progress.track(sessions, lambda local: local.session.size):
                deadline.check()
                if exported := self._attempt(local, requested, alias, deadline):
                    done[local.id] = exported
        finally:
            # Git first: the sync state must never know of a segment that git lacks.
            self._vault.save({name: header for each in done.values() for name, header in each.written.items()})
            for local in sessions:
                if local.id in done:
                    self._record(local, done[local.id], requested)
            self._pending.commit()
        return set(done)

    def preview(self, local: Local) -> str:
        """Return "unsent" if an export would write something, "running" if it would hold a call back, or nothing."""
        try:
            exported = self._attempt(local, False, "", None)
        except _WouldWrite:
            return "unsent"
        return "running" if exported and exported.end and exported.end.running else ""

    def _attempt(self, local: Local, requested: bool, alias: str, deadline: Deadline | None) -> Exported | None:
        session, vault = local.session, self._vault
        try:
            is_synced = session.conversation and vault.get_graph(local.id).live  # which settles whose it is
            if not (requested or is_synced) and (doubt := self._project.doubt(local)):
                raise doubt
            exported = Export(
                read=self.side_files.create_reader(local),
                change_token=session.change_token,
                graph=vault.get_graph(local.id),
                state=self._pending.state(local.id),
                segments=_Gate(vault, deadline, self._annotator(local)),
                template=self._template(local, alias),
                alias=alias,
                requested=requested,
                distrusted=vault.get_distrusted_segments(local.id),
                digest=local.adapter.digest,
                repair_record=local.adapter.repair_record,
                parse_events=local.adapter.events,
            ).run()
        except _WouldWrite, DeadlineExceeded:
            raise
        except Exception as error:
            self._pending.post((Topic.EXPORT, *local.id), as_error(error, f"{describe(local.id)} is not sent"))
            return None
        self._pending.clear((Topic.EXPORT, *local.id))
        if exported.end and (skipped := exported.end.skipped):
            cause = f"{describe(local.id)} goes without {format_count(len(skipped), 'file')}: {skipped[0].cause}"
            self._pending.post((Topic.SKIPPED, *local.id), AgentsyncError(cause, skipped[0].hint))
        elif exported.end:
            self._pending.clear((Topic.SKIPPED, *local.id))
        return exported

    def _annotator(self, local: Local) -> Callable[[Segment], None]:
        """Return what completes a session's new headers with the fields that are too dear to find for no segment."""
        prompt = ""

        def annotate(segment: Segment) -> None:
            nonlocal prompt
            header = segment.header
            header.file_size = get_file_size(segment) if header.conversation else 0
            self._progress.advance(header.size)
            if header.conversation and not header.original:
                if not (prompt := last_prompt(local.adapter, segment) or prompt):
                    graph = self._vault.get_graph(local.id)
                    prompt = graph.latest.last_prompt if graph.live else ""
                header.last_prompt = prompt
                header.branch, header.commit, header.uncommitted = self._checkout(header.origin.root)

        return annotate

    def _template(self, local: Local, alias: str) -> Header:
        session = local.session
        about = {"title": session.title, "updated": session.updated, "archived": session.archived}
        header = replace(
            self._vault.make_header(local.id),
            origin=self._project.origin(local, self.machine),
            conversation=session.conversation,
            **about,
        )
        if alias:  # the latest use of a name wins, even on a clock that is behind
            headers = (
                each for id in self._vault.list_aliased_sessions() for each in self._vault.get_graph(id).live.values()
            )
            header.time = max([header.time, *(each.time + 1 for each in headers if each.alias == alias)])
        return header

    def _record(self, local: Local, exported: Exported, requested: bool) -> None:
        self.has_held_back |= bool(exported.end and exported.end.running)
        if exported.end and exported.end.is_reset:
            self._report.notes.append(
                f"{local.session.location} was emptied or replaced, which is not a deletion, so the next import "
                "restores its files; to clear it everywhere, leave one empty file in it"
            )
        if requested:
            self._pending.set_owner(local.id, Owner.THIS)
        if exported.written or self._vault.get_graph(local.id).headers:
            self._pending.set_state(local.id, exported.state)
            if exported.state.incomplete or self._project.is_stranded(local):
                self._pending.set_incoming([local.id], True)
        if exported.written and local.id not in self._report.exported:
            self._report.exported.append(local.id)
