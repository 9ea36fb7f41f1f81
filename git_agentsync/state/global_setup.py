"""The set-up that `init -g` makes for all the repositories under some folders. It lives in `~/.agent-sync/global/`."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct, field

from git_agentsync.errors import Damaged
from git_agentsync.git.repository import find_git_dir
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.util import fs
from git_agentsync.util.lock import hold_lock
from git_agentsync.util.paths import Roots


class GlobalSetup(Struct):
    """The secrets are stored unencrypted, like a keyring's, since a `git clone` cannot ask for a passphrase."""

    remote: str  # the session repository's URL
    folders: list[str] = field(default_factory=list)
    secrets: list[bytes] = field(default_factory=list)  # the master key, and then those that it has replaced
    salt: bytes = b""
    wrapping: bytes = b""  # what Argon2 makes of the passphrase and the salt
    tip: str = ""  # the commit that holds the master key's file
    projects: set[str] = field(default_factory=set)  # the id of each project that has joined on this machine
    stale_refs: set[str] = field(default_factory=set)  # the projects that `passwd -g` has yet to give a new key
    former_remotes: set[str] = field(default_factory=set)  # earlier URLs of `remote`, which a clone may still have

    def save(self) -> None:
        fs.write_file(
            folder() / "setup.json", json.dumps(msgspec.to_builtins(self, order="sorted")).encode(), durable=True
        )

    def holds(self, root: Path) -> bool:
        return Roots(self.folders).contains(str(root))

    def covers(self, root: Path) -> bool:
        """Tell whether a checkout is under one of the folders, and neither hidden nor inside another repository."""
        if not (location := Roots(self.folders).locate(str(root))):
            return False
        top, names = location
        is_nested = any(os.path.lexists(os.path.join(top, *names[:end], ".git")) for end in range(1, len(names)))
        return not is_nested and not any(name.startswith(".") for name in names)

    def repositories(self) -> list[Path]:
        """Return the checkouts and git directories under the directories, and those that a symlink there leads to.

        Hidden directories, nested repositories and submodules are omitted.
        """
        found = set()
        for top in self.folders:
            for parent, directory_names, file_names in os.walk(top):
                path, names = Path(parent), {*directory_names, *file_names}
                is_repository = ".git" in names or {"HEAD", "objects", "refs"} <= names
                if is_repository and not find_git_dir(path).is_relative_to(find_git_dir(Path(top)) / "modules"):
                    found.add(path)
                is_leaf = is_repository and parent != top
                directory_names[:] = [] if is_leaf else [name for name in directory_names if not name.startswith(".")]
                for link in filter(os.path.islink, (path / name for name in directory_names)):
                    entries = [link / ".git"] if os.path.exists(link / ".git") else link.glob("[!.]*/.git")
                    found.update(entry.parent for entry in entries)
        return sorted(found)


def folder() -> Path:
    return user_folder() / "global"


def load() -> GlobalSetup | None:
    data = fs.read_file(path := folder() / "setup.json")
    try:
        return msgspec.convert(json.loads(data), GlobalSetup) if data else None
    except ValueError:
        raise Damaged(f"{path} is damaged", "delete it and run `git agentsync unlock -g --remote URL FOLDER`") from None


def note_projects(ids: Iterable[str]) -> None:
    """Record that projects have joined, as clones that are made side by side may do at the same moment."""
    with hold_lock(folder() / "lock"):
        if setup := load():
            setup.projects.update(ids)
            setup.save()
