"""Determine why a clone's turns are not being sent, for the notice that `hooks/agentsync-hook` prints in the agent.

The script runs Python at a prompt only while one of these files exists in the clone's state directory:

    stalled        a problem affects every agent
    stalled-AGENT  a problem affects this agent's store or one of its sessions
    worker-status  the exit status of a worker that failed
"""

import json
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from git_agentsync.adapters.common.notices import sanitize_notice
from git_agentsync.errors import AgentsyncError
from git_agentsync.install import autosync
from git_agentsync.install.opening import open_clone
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import destinations
from git_agentsync.state.report import EXPECTED_ERRORS, Report, Subject, Topic, as_error
from git_agentsync.sync.workspace import pending_of
from git_agentsync.util import fs
from git_agentsync.util.lock import LockTimeout

WORKER_SUBJECT = (Topic.AUTOSYNC, "", "")
_FLAG_FILE, _STATUS_FILE = "stalled", "worker-status"
_START_FAILURES = (1, 126, 127)  # exit statuses: an import failed, or the interpreter could not be executed
_LOCK_TIMEOUT = 3  # seconds
_MAX_LISTED = 3
_SESSION_TOPICS = (Topic.STORE, Topic.EXPORT, Topic.UPLOAD)


def update_flags(state_directory: Path, root: str, include_transient: bool) -> dict[Subject, AgentsyncError]:
    """Return the problems that keep turns from being sent, and set or clear the flag files accordingly.

    Failures that the worker retries count if `include_transient` is true, or the flag for every agent is already set.
    """
    flag_path = state_directory / _FLAG_FILE
    try:
        problems = _list_problems(root, include_transient or flag_path.exists())
    except LockTimeout:
        return {}
    except Exception as error:
        problems = {(Topic.FILE, "", type(error).__name__): as_error(error)}
    flag_paths = {flag_path.with_name(f"{_FLAG_FILE}-{agent}") if agent else flag_path for _, agent, _ in problems}
    obsolete_paths = set(state_directory.glob(f"{_FLAG_FILE}*")) - flag_paths
    for path in obsolete_paths:
        path.unlink(missing_ok=True)
    for path in flag_paths if state_directory.is_dir() else ():
        path.touch(0o600)
    if obsolete_paths or not problems:  # so that a problem which recurs is shown again
        shutil.rmtree(autosync.get_notified_directory(state_directory.name), ignore_errors=True)
    return problems


def clear_worker_status(state_directory: Path) -> None:
    (state_directory / _STATUS_FILE).unlink(missing_ok=True)


def record_worker_error(clone: Clone, error: AgentsyncError, report: Report) -> None:
    with suppress(AgentsyncError), pending_of(clone, report) as pending:
        pending.post(WORKER_SUBJECT, error)


def diagnose(agent: str, state_directory: Path, root: str) -> str:
    """Return the output of the script's `get_stall_reason`.

    The key depends on the subjects alone, since a cause may contain a duration that differs at each attempt.
    """
    exit_status = int(fs.read_file(state_directory / _STATUS_FILE) or 0)
    has_crashed = exit_status not in (0, *_START_FAILURES)  # those are over, since this process has started
    if has_crashed:
        error = AgentsyncError(f"the autosync worker exited with status {exit_status}", "run `git agentsync sync`")
        with suppress(*EXPECTED_ERRORS):  # `update_flags` reports why the clone cannot be opened
            record_worker_error(open_clone(root), error, Report())
    clear_worker_status(state_directory)
    all_problems = update_flags(state_directory, root, include_transient=has_crashed)
    if not (problems := {subject: error for subject, error in all_problems.items() if subject[1] in ("", agent)}):
        return ""
    reasons = [sanitize_notice(f"{error.cause}; {error.hint}") for error in problems.values()]
    if len(reasons) > _MAX_LISTED:
        reasons[_MAX_LISTED:] = [f"`git agentsync status` lists {len(reasons) - _MAX_LISTED} more"]
    return f"{zlib.crc32(ascii(sorted(problems)).encode()):08x} {json.dumps('. '.join(reasons))[1:-1]}"


def _list_problems(root: str, include_transient: bool) -> dict[Subject, AgentsyncError]:
    """Return the clone's standing problems, those that affect every session first. Raise if it cannot send at all."""
    clone = open_clone(root)
    if clone.auto == "off":
        return {}
    clone.require_unlocked()
    clone.require_remote()
    subjects: list[Subject] = [(Topic.KEY, "", "retired")]
    if include_transient:
        subjects += [WORKER_SUBJECT, *((Topic.REMOTE, "", each.tracking) for each in destinations(clone))]
        subjects += [(Topic.WORK, "", str(clone.repo.root))] if autosync.settings().work else []
    with pending_of(clone, Report(), _LOCK_TIMEOUT) as pending:
        subjects += [subject for subject in pending.problems if subject[0] in _SESSION_TOPICS]
        return {subject: pending.problems[subject] for subject in subjects if subject in pending.problems}
