"""Import sessions from a vault into the agents' stores. Pulls, portable files and conversions all come this way."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from git_agentsync.adapters import ADAPTERS
from git_agentsync.adapters.base import Adapter
from git_agentsync.console import Progress, format_count
from git_agentsync.core import plan_import
from git_agentsync.core.codec import SegmentReader
from git_agentsync.core.graph import Graph
from git_agentsync.core.model import Record, SessionId
from git_agentsync.core.session import Append, SyncState, Update, Written
from git_agentsync.errors import AgentsyncError, Deferred, NotInstalled
from git_agentsync.state.hookfiles import ANY_TIME
from git_agentsync.state.journal import Journals
from git_agentsync.state.pending import Pending
from git_agentsync.state.report import Report, Topic, as_error, describe
from git_agentsync.state.user import UserState
from git_agentsync.sync.exporting import Exporter
from git_agentsync.sync.project import Project
from git_agentsync.sync.stores import Local
from git_agentsync.util.clock import NO_DEADLINE, Deadline
from git_agentsync.util.lock import TIMEOUT
from git_agentsync.vault.base import Vault


class Request(Struct, frozen=True):
    """What the user asked of an import, beyond what a pull does."""

    restore: bool = False  # bring back what was rolled back or deleted here
    named: bool = False  # also move a session from another checkout, and take segments under a retired key
    snapshots: Mapping[SessionId, str] = {}  # import only up to this segment, which carries an alias
    force_schema: bool = False
    dry_run: bool = False


_PULL = Request()


def copy_id(adapter: Adapter, segment: str) -> str:
    """Return the id of the session that an outgrown alias becomes. It is always the same, so twice equals once."""
    return adapter.new_id(bytes.fromhex(segment))


class Importer:
    def __init__(
        self, project: Project, vault: Vault, pending: Pending, report: Report, exporter: Exporter, user: UserState
    ) -> None:
        self._project, self._vault, self._pending, self._report = project, vault, pending, report
        self._exporter, self._user = exporter, user
        self._exported: set[SessionId] = set()
        self._progress = Progress("importing")

    def run(
        self,
        sessions: Sequence[SessionId] | None = None,
        request: Request = _PULL,
        deadline: Deadline = NO_DEADLINE,
        timeout: float = TIMEOUT,
    ) -> None:
        """Import these sessions, or all that are incoming. An error holds back only its own session.

        `timeout` is how long to wait for another clone that is writing to the stores.
        """
        wanted = self._pending.incoming() if sessions is None else sessions
        wanted = [session for session in wanted if session not in self._exporter.policy.ignored]
        absent: dict[str, list[NotInstalled]] = defaultdict(list)
        if wanted and self._vault.can_write:
            with self._user.writing(timeout):
                self._import_all(wanted, request, deadline, absent)
        for agent in ADAPTERS if sessions is None else list(absent):
            if errors := absent[agent]:
                error = NotInstalled(
                    f"{format_count(len(errors), 'session')} not imported: {errors[0].cause}", errors[0].hint
                )
                self._pending.post(
                    (Topic.AGENT, agent, ""), error, self._project.stores.adapter(agent).store.as_posix()
                )
            else:
                self._pending.clear((Topic.AGENT, agent, ""))
        if not request.dry_run:
            self.index()

    def create(self, agent: str, adapter: Adapter, update: Update, keep_here: bool) -> Local:
        """Write a session that is made from another, such as a conversion."""
        with self._user.writing():
            written = self._write((agent, update.place.id), adapter, update, (), keep_here)
        self.index()
        return Local(agent, adapter, written.session)

    def keeps_here(self, session: SessionId, local: Local | None) -> bool:
        """Tell whether what is made from a session must be ignored, because the session itself does not travel."""
        is_held = local is not None and (
            not self._exporter.is_selected(local, self._pending.change_tokens()) or bool(self._project.doubt(local))
        )
        return is_held or session in self._user.ignored or session in self._user.forgotten

    def index(self) -> None:
        """Have each agent's own list show the sessions that were written, in this run or an earlier one."""
        unindexed, stores = self._pending.unindexed(), self._project.stores
        for agent in {agent for agent, _ in unindexed} & ADAPTERS.keys():
            ids, adapters = [id for name, id in unindexed if name == agent], stores.adapters(agent)
            left: dict[str, str] = {}
            for adapter in adapters:
                left |= adapter.index(ids if len(adapters) == 1 else [id for id in ids if adapter.find(id)])
            self._pending.set_unindexed(((agent, id) for id in ids if id not in left), False)
            errors = {id: Deferred(message, "`git agentsync sync` tries again") for id, message in left.items()}
            self._pending.replace(Topic.INDEX, agent, errors)
        self._pending.commit()

    def _import_all(
        self, sessions: list[SessionId], request: Request, deadline: Deadline, absent: dict[str, list[NotInstalled]]
    ) -> None:
        agents = {agent for agent, _ in sessions} & ADAPTERS.keys()
        here = {local.id: local for local in self._project.all_sessions(agents)}
        self._export([here[session] for session in sessions if session in here], request)
        new = (session for session in sessions if session not in here and not self._pending.state(session).applied)
        self._vault.prefetch(
            [name for session in new for name in self._vault.get_graph(session, request.named).sort_topologically()]
        )
        for session in self._progress.track(sessions, self._size):
            deadline.check()
            try:
                self._import(session, here.get(session), request)
            except NotInstalled as error:
                absent[session[0]].append(error)
            except Exception as error:
                verdict = "waits" if isinstance(error, Deferred) else "is not imported"
                self._pending.post(
                    (Topic.IMPORT, *session), as_error(error, f"{describe(session)} {verdict}"), ANY_TIME
                )
            else:
                self._pending.set_incoming([session], False)
                self._pending.clear((Topic.IMPORT, *session))

    def _size(self, session: SessionId) -> int:
        return sum(header.size for header in self._vault.get_graph(session).live.values())

    def _counted(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self._progress.advance(len(record.body))
            yield record

    def _import(self, session: SessionId, local: Local | None, request: Request) -> None:
        graph, state = self._vault.get_graph(session, request.named), self._pending.state(session)
        if graph.live and session not in self._exporter.policy.forgotten:
            plan_import.require_safe_id(session[1])
            declined = not request.restore and Journals(self._user, session).declines(graph.live.keys() - state.applied)
            has_news = plan_import.is_pending(graph, state) and not declined
            stray = self._project.stores.find(session) if local is None and graph.latest.conversation else None
            if stray and os.path.isdir(stray.session.directory) and not request.named:
                if has_news:
                    self._require_current(stray, graph)
            elif stray:  # its checkout is gone, or the user wants it here
                self._export([stray], request)
                self._apply(session, stray, request)
            elif (
                has_news
                or session in request.snapshots
                or (request.restore and local is None)
                or self._retries_files(session, request)
                or (local and not declined and self._project.is_stranded(local))
            ):
                self._apply(session, local, request)
        late = self._vault.get_distrusted_segments(session) - graph.pruned - state.applied
        if late and not (request.named or graph.is_forgotten):
            raise Deferred(
                f"{format_count(len(late), 'segment')} of it came under a retired key",
                f"unlock and push on that machine, or trust them with `git agentsync import {session[1]}`",
            )

    def _retries_files(self, session: SessionId, request: Request) -> bool:
        """Tell whether the user has named a session of which files were left out, so that all of it is written."""
        return request.named and (Topic.UNWRITTEN, *session) in self._pending.problems

    def _require_current(self, local: Local, graph: Graph) -> None:
        """Raise Deferred if the copy in another checkout of this machine lacks synced records."""
        there = {(record.stream, record.id) for record in local.adapter.read(local.session, None)}
        reader = SegmentReader(self._vault, graph)
        synced = {(e.stream, e.id) for each in reader.load_envelopes().values() for e in each if not e.compaction}
        if synced - reader.list_dropped_records() - there:
            raise Deferred(
                f"it belongs to another checkout here, {local.session.directory}",
                f"pull there, or move it to this one with `git agentsync import {local.session.id}`",
            )

    def _apply(self, session: SessionId, local: Local | None, request: Request) -> None:
        if local and session not in self._exported and not request.dry_run:
            raise Deferred("the copy here could not be exported first", "see the message about that")
        graph, state = self._vault.get_graph(session, request.named), self._pending.state(session)
        adapter = local.adapter if local else self._project.adapter_for_new(session[0])
        target, snapshot = session, request.snapshots.get(session)
        later = graph.live.keys() - graph.get_lineage([snapshot]) if snapshot else set()
        if snapshot and local and any(graph.live[name].size for name in later & state.applied):
            target, local, state = (session[0], copy_id(adapter, snapshot)), None, SyncState()
            self._report.notes.append(f"the session has moved on since that alias, so its copy is {target[1]}")
            if adapter.find(target[1]):
                return
        graph = graph.get_subgraph(graph.live.keys() - later)
        place = self._project.place(adapter, target[1], graph.latest.origin, graph.latest.conversation, local)
        known = SyncState() if self._retries_files(session, request) else state
        update = plan_import.plan_update(graph, self._vault, place, local.session if local else None, known)
        update.force_schema, update.records = request.force_schema, self._counted(update.records)
        self._exporter.side_files.protect_unsent(target, update)
        if request.dry_run:
            if not request.force_schema:
                adapter.check()
            self._report.imported.append(target)
        elif target != session:
            title = f"[{graph.live[snapshot or ''].alias}] {graph.latest.title}"
            update.records = chain(update.records, adapter.title_records(title))
            self._write(target, adapter, update, graph.live, self.keeps_here(session, None))
        else:
            self._update(session, adapter, update, state, set(graph.live))
            Journals(self._user, session).decline(later)

    def _update(
        self, session: SessionId, adapter: Adapter, update: Update, state: SyncState, applied: set[str]
    ) -> None:
        # If this run is killed after the write, the next must finish it, and not take what it added for new turns.
        self._pending.set_state(session, replace(state, change_token="", cursor=None, incomplete=True))
        try:
            written = self._write(session, adapter, update, applied)
        except AgentsyncError:
            self._pending.set_state(session, state)
            raise
        # Segments that were taken on trust are due to be written anew, under the current key.
        must_read = written.cursor is None or self._vault.get_distrusted_segments(session) & applied
        token = "" if must_read else written.session.change_token
        self._pending.set_state(session, SyncState(token, written.cursor, applied))

    def _write(
        self, session: SessionId, adapter: Adapter, update: Update, segments: Iterable[str], keep_here: bool = False
    ) -> Written:
        if keep_here:
            self._user.ignored.add(session)
            self._report.notes.append(
                f"the new session {session[1]} stays on this machine, like the one it is made from; "
                f"`git agentsync ignore --undo {session[1]}` lets it travel"
            )
        self._pending.set_unindexed([session], True)
        self._pending.commit()
        written, changed = Journals(self._user, session).write(adapter, update, segments)
        self._project.sessions(session[0])[session[1]] = Local(session[0], adapter, written.session)
        self._report.notes += written.notes
        self._note_left_out(session, written.left_out, is_whole=not isinstance(update, Append))
        if changed:
            self._report.imported.append(session)
        return written

    def _note_left_out(self, session: SessionId, reasons: list[str], is_whole: bool) -> None:
        """Keep the files that were not written in `status`. An append adds to those of earlier imports."""
        subject = Topic.UNWRITTEN, *session
        if is_whole and not reasons:
            self._pending.clear(subject)
        earlier = None if is_whole else self._pending.problems.get(subject)
        if new := [each for each in reasons if not (earlier and each in earlier.cause)]:
            listed = "; ".join(new[:3]) + (f"; and {len(new) - 3} more" if new[3:] else "")
            cause = f"{earlier.cause}; {listed}" if earlier else f"{describe(session)} lacks files here: {listed}"
            hint = f"the repository keeps each; `git agentsync import {session[1]}` tries again"
            self._pending.post(subject, Deferred(cause, hint))

    def _export(self, sessions: list[Local], request: Request) -> None:
        """Export local turns first, so that each segment says truly what its author had seen."""
        if not request.dry_run:
            self._exported |= self._exporter.export(sessions)
