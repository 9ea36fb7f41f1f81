"""What `hooks/agentsync-hook` starts: the worker, the check of a session that opens, and the reason for a stall."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from git_agentsync.adapters.common.notices import NOTICE_PREFIX
from git_agentsync.core.plan_import import is_pending
from git_agentsync.engine import SyncEngine
from git_agentsync.errors import DeadlineExceeded
from git_agentsync.hook import background, stalls, worker
from git_agentsync.install import autosync
from git_agentsync.install.opening import open_clone
from git_agentsync.state.clone import Clone
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.report import Report, as_error
from git_agentsync.state.user import UserState
from git_agentsync.sync.stores import Stores
from git_agentsync.sync.workspace import opened
from git_agentsync.util import rawjson
from git_agentsync.util.lock import LockTimeout
from git_agentsync.util.programs import exclude_current_directory

_LONGEST_CHECK = 6  # seconds, for the fetch and again for the lock, which together stay within `LONGEST_HOOK`

_CRASH_STATUS = 70  # EX_SOFTWARE; distinct from the status 1 of a failed import
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "SSH_ASKPASS_REQUIRE": "never", "GCM_INTERACTIVE": "0"}


def main() -> None:
    job, agent, place, *arguments = sys.argv[1:]
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):
        os.environ.pop(name, None)
    os.environ.update(_NO_PROMPTS)
    if job == "detach":  # where the shell has no setsid
        background.detach(f"from {__name__} import main; main()", "background-autosync", agent, place)
        return
    os.environ["PATH"] = os.pathsep.join([autosync.settings().path, os.environ.get("PATH", "")])
    exclude_current_directory()
    if job == "diagnose":
        print(stalls.diagnose(agent, Path(place), *arguments), end="")
        return
    try:
        stores = Stores(UserState())
        adapter = stores.adapter(agent)
        stores.remember()  # the worker may have been started by an agent with other variables
    except Exception as error:
        as_error(error)  # logs a bug; a bad configuration fails the round too, which reports it
        adapter = None
    if job != "check":
        try:
            worker.serve(Path(place))
        except Exception as error:
            as_error(error)  # logs a bug
            sys.exit(_CRASH_STATUS)
    elif adapter:
        given = rawjson.parse_object(sys.stdin.buffer.read()) or {}
        session_id = rawjson.as_str(given.get("session_id") or given.get("sessionId"))
        if notice := _check(open_clone(place), agent, session_id):
            print(json.dumps(adapter.hook_notice(NOTICE_PREFIX + notice)))


def _check(clone: Clone, agent: str, session_id: str) -> str:
    """Fetch, and return what the user should know about the session that the agent has loaded."""
    if not (clone.is_active and clone.remote_name):
        return ""
    report, wait, reached = Report(), min(clone.wait, _LONGEST_CHECK), False
    try:
        with suppress(LockTimeout):
            SyncEngine(clone, report, wait).run(JobKind.FETCH)
            reached = not report.has_remote_problem
    except DeadlineExceeded as late:
        os.chdir(clone.repo.root)
        background.start_worker(clone, late.process, late.log)
    command = f"`git agentsync resume {session_id}`"
    with suppress(LockTimeout), opened(clone, report, timeout=_LONGEST_CHECK) as workspace:
        session = agent, session_id
        graph = workspace.vault.get_graph(session)
        if session in workspace.user.ignored or not graph.live:
            return ""
        if is_pending(graph, workspace.pending.state(session)):
            return f"this session has newer turns from elsewhere, which are not loaded. Quit and run {command}."
        if reached:
            return ""
    return "the remote did not answer in time, so this session may have newer turns elsewhere."
