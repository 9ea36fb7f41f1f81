"""Decide which sessions are a clone's, by every folder that has been its checkout and by what each session says.

A folder alone does not tell: repositories take turns at one path, and one may be nested in another and then deleted.
Where the evidence conflicts, the session is held back until the user exports or ignores it.
"""

import os
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from pathlib import Path

from git_agentsync.core.model import SessionId
from git_agentsync.core.session import PROJECT_SESSION
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.repository import find_common_dir, get_creation_time
from git_agentsync.git.urls import get_project_address, matches_project_address, normalize_url
from git_agentsync.state import hookfiles, registry
from git_agentsync.state.clone import Clone
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.state.pending import Owner, Pending
from git_agentsync.state.registry import CloneRecord, Stay
from git_agentsync.state.report import Report, describe
from git_agentsync.state.user import UserState
from git_agentsync.sync.project import Project, is_nested
from git_agentsync.sync.stores import Local, Stores
from git_agentsync.util import paths
from git_agentsync.util.clock import get_time_ms


class CloneProject(Project):
    """Building one brings the clone's record up to date in memory; the caller saves it."""

    def __init__(self, clone: Clone, user: UserState, pending: Pending) -> None:
        self._repo, self._record, self._user = clone.repo, clone.record, user
        # Git still lists a worktree that was deleted by hand, even if another repository has taken its place.
        listed = (path for path in clone.repo.worktrees if not _has_other_repository(path, clone.repo.common_dir))
        self._checkouts = [*dict.fromkeys([str(clone.repo.root), *listed])]
        self._others = [(folder, record) for folder, record in registry.all_clones() if folder != clone.folder]
        self._record.projects |= set(clone.keyring.projects.values())
        urls = (url for name, urls in clone.repo.config.items() if _is_remote_url(name) for url in urls)
        # With the port too, to match the records that release 2.0 wrote for the project's other clones.
        self._record.addresses |= {each for url in urls for each in (normalize_url(url), get_project_address(url))}
        self._hook_files = clone.hook_files
        self._made: dict[str, int] = {}  # when each of the worktrees that came and went between two runs was made
        self._tracked, self._verdicts = pending.change_tokens(), pending.owners()
        # Until it has a key, a clone cannot tell the project's other clones from strangers.
        entered = self._update_folders(clone.hook_files.read(hookfiles.PLACES), pending) if clone.keyring else {}
        self._former = [
            path for path in self._record.folders if path not in self._checkouts and not self._is_twin(path)
        ]
        super().__init__(Stores(user), pending, [*self._checkouts, *self._former])
        for folder, rival in entered.items():
            self._judge_predecessors(folder, rival)

    def owns(self, local: Local) -> bool:
        if not (location := self._roots.locate(local.session.directory)):
            return False
        root, names = location
        verdict = Owner.THIS if self._is_tracked(local) else self._verdicts.get(local.id)
        if is_nested(root, names):
            if not verdict:  # noted now, since nothing will show it once the nested repository is deleted
                self._judge(local.id, Owner.NESTED)
            return False
        if verdict == Owner.NESTED:  # the folder may have become part of this repository since
            info = self._repo.objects.get_info(f"HEAD:{'/'.join(names)}")
            return info is not None and info.type == "tree"
        if root in self._former and not local.session.conversation:
            return False
        if root in self._former and not verdict:
            return _began(local) <= min(self._record.folders[root].until, self._taken_over(root) or get_time_ms())
        return verdict != Owner.OTHER

    def doubt(self, local: Local) -> AgentsyncError | None:
        session, verdict = local.session, self._verdicts.get(local.id)
        if verdict == Owner.THIS or self._is_tracked(local):
            return None
        root, names = self._roots.locate(session.directory) or ("", ())
        if session.remote:
            is_known = any(matches_project_address(each, session.remote) for each in self._record.addresses)
            reason = "" if is_known else "it names a remote that this repository has never had"
        elif session.commit:
            is_known = bool(self._repo.objects.get_info(session.commit)) or (self._repo.common_dir / "shallow").exists()
            reason = "" if is_known else "it names a commit that this repository does not have"
        elif verdict or (root in self._former and self._may_be_successors(root, local)):
            reason = "another repository may have been in its folder at the time"
        elif names and not os.path.isdir(session.directory) and not self._was_tracked(names):
            reason = "its folder is gone, and was never part of this repository"
        else:
            reason = ""
        hint = f"if it is this project's, run `git agentsync export {session.id}`; if not, `git agentsync ignore` it"
        return AgentsyncError(reason, hint) if reason else None

    def list_disowned(self) -> list[SessionId]:
        judged = [session for session, verdict in self._verdicts.items() if verdict == Owner.OTHER]
        found = filter(None, (self.stores.find(each) for each in judged if each[1] not in self.sessions(each[0])))
        return [
            local.id for local in found if local.session.conversation and self._roots.contains(local.session.directory)
        ]

    def reclaim(self, names: Iterable[str]) -> None:
        for session, verdict in list(self._verdicts.items()):
            if verdict in (Owner.OTHER, Owner.NESTED) and any(name and session[1].startswith(name) for name in names):
                self._judge(session, Owner.UNSURE)
                self._listed.pop(session[0], None)

    def _find_displaced(self, agent: str) -> dict[str, AgentsyncError]:
        errors = {}
        for session_id, change_token in self._pending.list_local_copies(agent).items():
            session = agent, session_id
            if session_id in self._listed[agent] or session_id == PROJECT_SESSION:
                continue
            if session in self._user.ignored or session in self._user.forgotten:
                continue
            local = self.stores.find(session)
            if path := self._find_damaged_file(session, local, change_token):
                errors[session_id] = AgentsyncError(
                    f"{describe(session)} is damaged: {path} no longer contains its conversation",
                    f"move that file away and run `git agentsync import {session_id}` to restore what was synced, "
                    f"or run `git agentsync ignore {session_id}`",
                )
            elif local is None or self._is_in_twin(local.session.directory):
                self._pending.mark_unlisted(session)  # so that each deleted session is looked for only once
            elif local.session.change_token != change_token:
                errors[session_id] = AgentsyncError(
                    f"{describe(session)} is not sent: it has changed, and {local.adapter.label} now files it under "
                    f"{local.session.directory}, which is not a directory of this project",
                    f"run `git agentsync import {session_id}` to move it back, or `git agentsync ignore {session_id}`",
                )
        return errors

    def _find_damaged_file(self, session: SessionId, local: Local | None, change_token: str) -> str | None:
        """Return the file of the unlisted `session`, unless it was deleted or moved. `local` is from `Stores.find`."""
        if local is None:
            file_paths = (adapter.find_damaged_file(session[1]) for adapter in self.stores.adapters(session[0]))
            return next(filter(None, file_paths), None)
        is_damaged = local.session.change_token != change_token and self.owns(local)
        return local.session.location if is_damaged else None

    def _is_in_twin(self, directory: str) -> bool:
        return any(self._is_twin(str(each)) for each in (Path(directory), *Path(directory).parents))

    def _may_be_successors(self, folder: str, local: Local) -> bool:
        """Tell whether a session in a former folder may be from after we left it, which no hook tells us of."""
        since, branch = self._record.folders[folder].since, local.session.branch
        lines = (
            line
            for path, other in self._others
            if not other.is_same_project(self._record)
            for line in hookfiles.read_lines(path / hookfiles.PLACES)
        )
        later = (time for place, time, _ in map(_parse_place, lines) if place == folder and time >= since - 1000)
        is_foreign = branch not in ("", "HEAD") and branch not in self._branches
        return (
            is_foreign
            or os.path.lexists(os.path.join(folder, ".git"))
            or any(time <= local.session.updated for time in later)
        )

    @cached_property
    def _branches(self) -> set[str]:
        """Every branch that this repository is known to have had."""
        return {
            ref.removeprefix("refs/heads/")
            for ref in [*self._repo.list_refs("refs/heads"), *self._hook_files.read(hookfiles.BRANCHES)]
        }

    def is_stranded(self, local: Local) -> bool:
        directory = local.session.directory
        root, names = self._roots.locate(directory) or ("", ())
        if root in self._former or not os.path.isdir(root):
            return True
        if local.id in self.wanted_here and root != self._checkouts[0]:
            return True
        # A link that was left at a checkout's old place leads here, but the agent now lists by the new one.
        return any(paths.get_relative_parts(directory, former) == names for former in self._former)

    def _home_of(self, conversation: bool) -> str:
        """Return the current checkout, or for a project's own files the main one, under which agents file them."""
        return self._checkouts[0] if conversation else self._repo.worktrees[0]

    def _has_folder(self, root: str, names: tuple[str, ...]) -> bool:
        # A pull imports before it merges, so the folder may so far exist only in what was fetched.
        fetched = (self._repo.objects.get_info(f"{tip}:{'/'.join(names)}") for tip in self._fetched_tips)
        return not is_nested(root, names) and (super()._has_folder(root, names) or any(fetched))

    @cached_property
    def _fetched_tips(self) -> list[str]:
        """FETCH_HEAD may be half written while a hook runs, so the upstream branch is asked too."""
        return [
            *self._repo.git.read_text("rev-parse", "-q", "--verify", "@{upstream}", check=False).split(),
            "FETCH_HEAD",
        ]

    def _was_tracked(self, names: tuple[str, ...]) -> bool:
        """Tell whether any commit had a file in a folder. A submodule has none."""
        path, git = "/".join(names), self._repo.git
        commits = git.read_text("--literal-pathspecs", "rev-list", "-2", "--all", "--reflog", "--", path).split()
        found = (self._repo.objects.get_info(f"{commit}{parent}:{path}") for commit in commits for parent in ("", "^"))
        return any(info and info.type == "tree" for info in found)

    def _is_tracked(self, local: Local) -> bool:
        return local.session.conversation and local.id in self._tracked

    def _judge(self, session: SessionId, verdict: Owner) -> None:
        self._verdicts[session] = verdict
        self._pending.set_owner(session, verdict)

    def _taken_over(self, folder: str) -> int:
        """Return when another repository was made in a former folder, if that was after this one came there."""
        made = get_creation_time(Path(folder)) if os.path.lexists(os.path.join(folder, ".git")) else 0
        return made if made > self._record.folders[folder].since else 0

    def _is_twin(self, folder: str) -> bool:
        """Tell whether a former folder now holds another clone of the same project, whose sessions those are."""
        there = HookFiles(find_common_dir(Path(folder))).clone_folder
        return any(path == there and record.is_same_project(self._record) for path, record in self._others)

    def _update_folders(self, noted: list[str], pending: Pending) -> dict[str, tuple[Path, CloneRecord] | None]:
        """Record the folders that the clone has entered or left.

        Return those that it has entered, each with the clone that was there before it, if one is known.
        """
        record, folders = self._record, self._record.folders
        if not folders:  # a new clone inherits the folders of the project's deleted ones
            for path, other in self._others:
                if other.is_same_project(record) and not registry.exists(path, other):
                    folders |= {
                        each: Stay(stay.since, stay.until or get_time_ms()) for each, stay in other.folders.items()
                    }
                    noted = [*hookfiles.read_lines(path / hookfiles.PLACES), *noted]
        entered: dict[str, tuple[Path, CloneRecord] | None] = {}
        known = set(folders)
        for folder, time, is_new in (place for place in map(_parse_place, noted) if place[0] not in self._checkouts):
            if folder not in folders or time + 1000 > folders[folder].until > 0:
                folders[folder] = Stay(time)
            if is_new and folder not in known and folder not in entered:
                entered[folder], self._made[folder] = None, time
        for folder in self._checkouts:
            others = [(path, other) for path, other in self._others if folder in other.folders]
            before = max(others, key=lambda each: each[1].folders[folder].since, default=None)
            ours = folders.get(folder)
            if not ours or ours.until or (before and before[1].folders[folder].since > ours.since):
                entered[folder], folders[folder] = before, Stay(get_time_ms())
        for folder, stay in folders.items():
            if folder not in self._checkouts and not stay.until:
                stay.until = get_time_ms()
                pending.set_incoming(self._tracked, True)  # their sessions are to follow
        record.place = str(self._repo.common_dir)
        return entered

    def _judge_predecessors(self, folder: str, before: tuple[Path, CloneRecord] | None) -> None:
        """Note the sessions in a folder that may be from before this clone came there."""
        if before and before[1].is_same_project(self._record):
            return
        arrived, theirs = self._made.get(folder) or get_creation_time(Path(folder)), {}
        if before:
            with closing(Pending(before[0] / "state.db", Report(), read_only=True)) as pending:
                theirs = pending.change_tokens()
            arrived = arrived if arrived > before[1].folders[folder].since else get_time_ms()
        # A session with no branch may be the one that made the repository, but not one that made a worktree.
        is_reused = before or folder != self._repo.worktrees[0]
        for local in self.all_sessions():
            if (self._roots.locate(local.session.directory) or [""])[0] != folder or self._is_tracked(local):
                continue
            if local.id in theirs and local.session.conversation:
                self._judge(local.id, Owner.OTHER)
            elif local.session.updated < arrived and (is_reused or local.session.branch not in ("", "HEAD")):
                self._judge(local.id, Owner.UNSURE)
        self._listed.clear()


def _parse_place(line: str) -> tuple[str, int, bool]:
    """Return a folder that a hook has run in, when it first did, and whether the worktree was made at that moment."""
    _, when, folder = line.split("\t", 2)
    seconds, _, is_new = when.partition(" ")
    return os.path.normpath(folder), int(seconds) * 1000, bool(is_new)


def _has_other_repository(folder: str, common_dir: Path) -> bool:
    """Tell whether a folder is the checkout of another repository. One whose repository has moved away is not."""
    theirs = find_common_dir(Path(folder))
    return theirs.exists() and not theirs.samefile(common_dir)


def _is_remote_url(setting: str) -> bool:
    return setting.startswith("remote.") and setting.endswith((".url", ".pushurl"))


def _began(local: Local) -> int:
    return min(local.session.created or local.session.updated, local.session.updated)
