"""Tell from running processes whether an agent is at work."""

import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from git_agentsync.util.paths import Roots

# On macOS, asking about a process that is just ending or belongs to the system raises the last two.
_UNAVAILABLE = (psutil.Error, OSError, SystemError)
_CLOCK_SLACK = 2  # seconds; a process's start is known only roughly


def is_running(pid: int, since: float, tick: int | None = None) -> bool:
    """Tell whether the process that had this id at the time `since` still runs. A younger one has only its number.

    `tick` is its start in Linux's clock ticks since boot, if known. Unlike a time, that holds when the clock is set.
    """
    try:
        process = psutil.Process(pid)
        same = process.create_time() <= since + _CLOCK_SLACK
        if sys.platform == "linux" and tick is not None:
            same = abs((process.create_time() - psutil.boot_time()) * os.sysconf("SC_CLK_TCK") - tick) < 2
        return same and process.status() != psutil.STATUS_ZOMBIE
    except (*_UNAVAILABLE, ValueError, OverflowError):
        return False  # the user's own processes can always be asked


def running(matches: Callable[[list[str]], bool]) -> Iterator[tuple[int, str, float, list[str]]]:
    """Yield the id, working directory, start time and command line of each process whose command line matches."""
    for process in psutil.process_iter():
        with suppress(*_UNAVAILABLE):
            if matches(argv := process.cmdline()):
                yield process.pid, process.cwd(), process.create_time(), argv


def running_script(program: str) -> Iterator[tuple[int, str, float, list[str]]]:
    """Yield what `running` does for a program whose path matches a pattern, also if Node or Bun runs it."""

    def matches(argv: list[str]) -> bool:
        if argv and re.fullmatch(r"(.*[\\/])?(node|nodejs|bun)(\.exe)?", argv[0]):
            argv = [word for word in argv[1:] if not word.startswith("-")]
        return bool(argv and re.fullmatch(program, argv[0]))

    return running(matches)


def with_launchers(pids: Iterable[int]) -> set[int]:
    """Return the ids of these processes and of all their ancestors."""
    found = set(pids)
    for pid in list(found):
        with suppress(*_UNAVAILABLE):
            found.update(parent.pid for parent in psutil.Process(pid).parents())
    return found


def holds_open(database: Path, *programs: str) -> bool:
    """Tell whether a process with one of these words in its name has the file open."""
    return any(holders(database, programs, time.time()))


def holders(
    database: Path, programs: Collection[str], since: float, pids: Collection[int] | None = None
) -> Iterator[psutil.Process]:
    """Yield the other processes that have run since that time and have the file open, chosen by id or else by name."""
    wanted = database.resolve()
    for process in psutil.process_iter():
        with suppress(*_UNAVAILABLE):
            chosen = any(word in process.name().lower() for word in programs) if pids is None else process.pid in pids
            old_enough = chosen and process.pid != os.getpid() and is_running(process.pid, since)
            if old_enough and any(Path(file.path) == wanted for file in process.open_files()):
                yield process


def works_in(process: psutil.Process, folders: list[str], servers: Collection[str]) -> bool:
    """Tell whether a process was started in one of the folders, or with a subcommand that makes it a server."""
    with suppress(*_UNAVAILABLE):
        return Roots(folders).contains(process.cwd()) or any(word in servers for word in process.cmdline())
    return False
