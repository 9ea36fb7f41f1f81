"""Find the git command that started a hook. Only its command line tells whether a push is a dry run."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

lazy import psutil

from git_agentsync.util import fs

_HAS_PROC = sys.platform == "linux"


class Parent(NamedTuple):
    process: int = 0
    is_dry_run: bool = False


def find_parent_git() -> Parent:
    for process, words in _list_ancestors():
        if words and re.search(r"(^|[\\/])git(-push)?(\.exe)?$", words[0]):
            arguments = words[words.index("push") + 1 :] if "push" in words else words[1:]
            return Parent(process, has_dry_run_option(arguments))
    return Parent()


def _list_ancestors() -> Iterator[tuple[int, list[str]]]:
    """Yield the id and the command line of each process above this one."""
    if _HAS_PROC:  # reading it saves the 12 ms that psutil takes to import, at every push of a turn
        pid = os.getppid()
        while status := fs.read_file(Path(f"/proc/{pid}/stat")):
            yield pid, os.fsdecode(fs.read_file(Path(f"/proc/{pid}/cmdline"))).split("\0")[:-1]
            pid = int(status.rpartition(b")")[2].split()[1])
        return
    process = psutil.Process().parent()
    while process:
        with suppress(psutil.Error, OSError, SystemError):  # macOS raises the last two
            yield process.pid, process.cmdline()
        process = process.parent()


def has_dry_run_option(arguments: Sequence[str]) -> bool:
    is_dry_run, words = False, iter(arguments)
    for word in words:
        if word == "--":
            break
        if re.match(r"-[^-o]*n", word) or (len(word) > 3 and "--dry-run".startswith(word)):
            is_dry_run = True
        elif len(word) > 6 and "--no-dry-run".startswith(word):
            is_dry_run = False
        if re.fullmatch(r"-[^-o]*o|--push-option|--repo|--receive-pack|--exec", word):
            next(words, None)
    return is_dry_run
