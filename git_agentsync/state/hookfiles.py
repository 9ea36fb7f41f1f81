"""The files in the git directory that the shell hooks and Python share. docs/architecture.md describes each.

None holds a key or anything of a session. They let a hook see, without starting Python, that it has nothing to do.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from git_agentsync.util import fs

# In the common git directory, under `agentsync/`.
ID, TOOL, SOURCE, PROJECTS, PLACES = "id", "tool", "source", "projects", "places"
BRANCHES = "branches"
FETCHED = "fetched"  # each ref under `layout.FETCHED`, and its object id when it was last copied
UNLOCKED, READABLE, CHAINED = "unlocked", "readable", "chained"
IGNORED = "ignored"  # the clone has segments of an ignored session
UPGRADED = "upgraded"  # from release 1.0, and the user has yet to be told what that changes
JOINING = "joining"  # the clone is to join the global set-up as soon as it can
SEEN, WAITING = "cache/seen", "cache/waiting"
ANY_TIME = "/"  # as a line of WAITING: a path that always exists

# In each checkout's own git directory.
COMMITTED, STAGED, GUARDED = "agentsync-committed", "agentsync-staged", "agentsync-guarded"


def user_folder() -> Path:
    """Return `~/.agent-sync`. On Windows it is in the profile folder, like the agents' stores, not in git's HOME."""
    return Path.home() / ".agent-sync"


def read_lines(path: Path) -> list[str]:
    return os.fsdecode(fs.read_file(path)).split("\n")[:-1]


class HookFiles:
    """Each file is a list of lines. A flag is a file with the one line `1`."""

    def __init__(self, common_dir: Path) -> None:
        self.folder = common_dir / "agentsync"

    @property
    def clone_folder(self) -> Path:
        """Where this clone's keys and state are kept, outside the clone."""
        clone_id = "".join(self.read(ID))
        return user_folder() / "clones" / (clone_id if clone_id.isalnum() else "none")

    @property
    def projects(self) -> set[str]:
        """The ids by which readable segments are known as this project's. They are no secret, and outlive `lock`."""
        return set(fs.read_file(self.folder / PROJECTS).decode().split())

    def are_outdated(self) -> bool:
        """Tell whether release 1.0's files are still here. Its `tool` does not name the clone's folder."""
        return 0 < len(self.read(TOOL)) < 4 or (self.folder / "cutoff").exists()

    def read(self, name: str) -> list[str]:
        return read_lines(self.folder / name)

    def write(self, name: str, lines: Iterable[str]) -> None:
        """Replace a file's lines. With none, delete the file."""
        if (lines := list(lines)) == self.read(name) and lines:
            return
        if lines:
            fs.write_file(self.folder / name, os.fsencode("".join(f"{line}\n" for line in lines)), durable=name == ID)
        else:
            (self.folder / name).unlink(missing_ok=True)

    def set_flag(self, name: str, value: bool) -> None:
        self.write(name, ["1"] if value else [])
