"""What the shell hooks start when there may be work: `main` with a job's name. Only a leak fails the git command.

The guards and the idle check come first, and need few imports. `jobs` is imported only once they have passed.
"""

import os
import sys

from git_agentsync import console
from git_agentsync.git.repository import Repository
from git_agentsync.hook import guards
from git_agentsync.hook.idle import IdleCheck
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.sync.guard import Leak, RefUpdate
from git_agentsync.util.programs import exclude_current_directory
lazy from git_agentsync.crypto.keyring import Keyring
lazy from git_agentsync.hook import jobs, messages
lazy from git_agentsync.install.opening import open_clone
lazy from git_agentsync.sync import worktree

_LEAK, _UNCHECKED = 3, 4  # exit statuses


def main() -> None:
    name, *arguments = sys.argv[1:]
    status = 0
    sys.setswitchinterval(0.0005)  # the thread that encrypts needs the interpreter often, and briefly
    console.use_utf8()
    exclude_current_directory()
    try:
        status = _before_push(*arguments) if name == "pre-push" else _run(name, arguments)
    except Leak as leak:
        console.print_error(leak)
        status = _LEAK
    except Exception as error:
        _warn(error)
    sys.stderr.flush()
    os._exit(status)  # git is waiting, and everything is closed


def _before_push(target: str, url: str) -> int:
    updates = [RefUpdate(*line.rsplit(" ", 3)) for line in os.fsdecode(sys.stdin.buffer.read()).splitlines()]
    try:  # the guard needs neither a checkout nor the keys
        repo, outgoing = guards.check_push(url, updates)
        if outgoing and outgoing.segments:
            guards.check_ignored(repo, outgoing, updates)
    except Leak:
        raise
    except Exception as error:
        _warn(error)
        return _UNCHECKED
    idle = IdleCheck(repo)
    if (outgoing and outgoing.segments) or not idle.holds():
        jobs.before_push(repo, target, url, updates, idle)
    return 0


def _run(name: str, arguments: list[str]) -> int:
    if name == "probe":
        console.print_message("probe answered")
        return 0
    repo = Repository()
    if name == "files":
        _refresh_files(repo)
    elif name != "pre-commit" or guards.check_commit(repo):
        jobs.run(name, repo, arguments)
    return 0


def _refresh_files(repo: Repository) -> None:
    """Bring the segment files up to date, which takes the key and nothing else of the clone's state."""
    files = HookFiles(repo.common_dir)
    if files.are_outdated():
        open_clone(repo=repo)  # moves the keys of a clone that an earlier release set up
    if repo.has_checkout and Keyring(files.clone_folder):
        worktree.refresh(repo, unlocked=True)


def _warn(error: Exception) -> None:
    messages.warn(error)
