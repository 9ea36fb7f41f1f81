"""Find an ignored session in commits that are about to leave, with or without the key."""

from collections.abc import Sequence

from git_agentsync.core import layout
from git_agentsync.core.model import SessionId
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.repository import Repository
from git_agentsync.state import hookfiles
from git_agentsync.state.clone import Clone
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.state.pending import Pending
from git_agentsync.state.report import Report, describe
from git_agentsync.state.user import UserState
from git_agentsync.sync.guard import Commits, RefUpdate, undo_steps
from git_agentsync.sync.workspace import opened, pending_of

type _Segment = tuple[str, str]  # a path and an object id


def may_hold_ignored(repo: Repository, commits: Commits) -> bool:
    """Return whether `commits` need a check. It reads none of the clone's state, which may be damaged."""
    has_flag = HookFiles(repo.common_dir).read(hookfiles.IGNORED)
    return bool(commits.segments and (has_flag or list(UserState().ignored)))


def find(clone: Clone, report: Report, commits: Commits, updates: Sequence[RefUpdate] = ()) -> AgentsyncError | None:
    """Return which of `commits` holds an ignored session or cannot be checked, if any, and what to do about it."""
    if not may_hold_ignored(clone.repo, commits):
        return None
    held = (_find_with_key if clone.keyring else _find_without_key)(clone, report, commits.segments)
    if not held:
        return None
    known = {segment: session for segment, session in held.items() if session}
    commit = commits.first_with(list(known or held))
    if not known:
        cause = f"commit {commit} may hold an ignored session, and this clone has no key to check that"
        return AgentsyncError(cause, "run `git agentsync unlock`")
    session = next(iter(known.values()))
    users = ("--ignore-missing", "--not", "HEAD", "--branches", "--tags", "--")
    if not clone.repo.git.run("rev-list", "-1", commit, *users, check=False):
        steps = f"{undo_steps(clone.repo, commit, updates)}, `git agentsync ignore {session[1]}` and `git commit`"
        hint = f"run {steps}" if clone.keyring else f"run `git agentsync unlock`, {steps}"
    else:  # a mirror push of the vault's ref, from which opening an unlocked clone removes the session
        hint = "it has now been taken out" if clone.keyring else "run `git agentsync unlock`, which takes it out"
    return AgentsyncError(f"commit {commit} holds the ignored {describe(session)}", hint)


def check_before_uninstall(clone: Clone) -> list[str]:
    """Return a warning about an unpushed commit that nothing stops once the push guard is removed."""
    try:
        found = find(clone, Report(), Commits(clone.repo, ["--branches", "--not", "--remotes"]))
    except AgentsyncError as error:  # nothing may prevent the removal of the keys
        return [f"the unpushed commits could not be checked for ignored sessions: {error.cause}"]
    return [f"{found.cause}; a push would now send it. To keep it here, unlock, {found.hint}"] if found else []


def _find_with_key(clone: Clone, report: Report, segments: Sequence[_Segment]) -> dict[_Segment, SessionId | None]:
    """Return the segments of ignored sessions, also of those under a key that is retired or no longer open."""
    with opened(clone, report) as workspace:
        catalog, held = workspace.vault.catalog, dict[_Segment, SessionId | None]()
        catalog.verify_and_add(catalog.find_new_blobs(segments))
        applied = _map_applied_segments(workspace.pending, list(workspace.user.ignored))
        for path, oid in segments:
            if blob := catalog.get_trusted_blob(path, oid):
                if not workspace.vault.ref.get_sendable_blob(path, oid):
                    held[path, oid] = blob.session
            elif path in applied and not catalog.is_dead(path, oid):
                held[path, oid] = applied[path]
        return held


def _find_without_key(clone: Clone, report: Report, segments: Sequence[_Segment]) -> dict[_Segment, SessionId | None]:
    """Return the segments that the sync state does not attribute to a session that may leave. None means unknown."""
    if not (clone.folder / "state.db").exists():
        return dict.fromkeys(segments)
    ignored = UserState(clone.record.scope).ignored
    with pending_of(clone, report) as pending:
        sessions = list(pending.change_tokens())
        if sessions and not any(session in ignored for session in sessions):
            return {}
        applied = _map_applied_segments(pending, sessions)
    owners = {segment: applied.get(segment[0]) for segment in segments}
    return {segment: session for segment, session in owners.items() if session is None or session in ignored}


def _map_applied_segments(pending: Pending, sessions: Sequence[SessionId]) -> dict[str, SessionId]:
    """Return, by path, the session of each segment that one of `sessions` has applied."""
    return {layout.get_segment_path(name): session for session in sessions for name in pending.state(session).applied}
