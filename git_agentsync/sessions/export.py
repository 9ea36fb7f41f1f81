"""The `export` command: put sessions into the vault, and whole into the branch if it has the set-up."""

from collections.abc import Iterator, Sequence

from git_agentsync.console import format_count
from git_agentsync.core.model import SessionId
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import REENTRY_VARIABLE
from git_agentsync.git.repository import Repository
from git_agentsync.sessions import selection
from git_agentsync.sessions.inventory import Entry, Inventory
from git_agentsync.state.report import Report
from git_agentsync.sync import staging, worktree
from git_agentsync.sync.workspace import CloneWorkspace


def export(
    workspace: CloneWorkspace, report: Report, names: Sequence[str], everything: bool, agent: str | None, alias: str
) -> set[SessionId]:
    """Return the sessions that were added to the index.

    With neither names nor `everything`, take those with a new turn, and bring those that the branch has up to date.
    """
    repo, vault, exporter = workspace.clone.repo, workspace.vault, workspace.exporter
    workspace.project.reclaim(names)
    inventory = Inventory(workspace.project, vault, workspace.pending, agent)
    entries = selection.to_export(inventory, names, exporter.policy) if names else inventory.entries
    if alias and not entries[0].local:
        raise AgentsyncError(
            f"{entries[0].id} is not on this machine", f"run `git agentsync import {entries[0].id}` first"
        )
    due = {local.id for local in exporter.due()}
    here = [each.local for each in entries if each.local and (names or everything or each.session in due)]
    exporter.export([each for each in here if names or not exporter.is_ignored(each)], bool(names), alias)
    if everything:
        report.notes += _describe_left_out(workspace, entries, agent)
    if not staging.branch_is_set_up(repo, workspace.clone.keyring.secrets):
        return set()
    wanted = {entry.session for entry in entries if vault.get_graph(entry.session).live}
    if not names and not everything:
        gained = staging.gained_a_turn(repo, workspace.project, vault, workspace.user.machine, report.exported)
        wanted &= gained | set(report.exported) | staging.sessions_in_index(repo, vault)
    added = staging.stage(repo, vault, wanted)
    if (obstacle := worktree.refresh(repo, unlocked=True)) and wanted:
        report.notes.append(f"the files stay encrypted on disk: {obstacle}")
    return added


def _describe_left_out(workspace: CloneWorkspace, entries: Sequence[Entry], agent: str | None) -> Iterator[str]:
    """Yield a note for each kind of local session that `--all` leaves out and that no problem names."""
    local_sessions = [entry.local for entry in entries if entry.local]
    kinds = {
        "ignored; `git agentsync ignore --undo ID` lets one travel": [
            local.id for local in local_sessions if workspace.exporter.is_ignored(local)
        ],
        "forgotten": [local.id for local in local_sessions if local.id in workspace.user.forgotten],
        "another project's; if one is this project's, run `git agentsync export ID`": [
            session for session in workspace.project.list_disowned() if agent in (None, session[0])
        ],
    }
    for reason, sessions in kinds.items():
        if sessions:
            ids = ", ".join(session_id for _, session_id in sessions[:10]) + (", ..." if sessions[10:] else "")
            yield f"{format_count(len(sessions), 'session')} ({ids}) left out as {reason}"


def push_branch(repo: Repository, remote: str) -> None:
    """Push as the user would, hooks included."""
    tracked = repo.git.run("rev-parse", "-q", "--verify", "@{upstream}", check=False)
    arguments = ["push", *([] if tracked else ["-u", remote, "HEAD"])]
    if repo.git.start(*arguments, env={REENTRY_VARIABLE: ""}, hooks=True, stdin=None, stdout=None, stderr=None).wait():
        raise AgentsyncError(
            "the sessions are committed, but git could not push the branch", "see its message above, then `git push`"
        )
