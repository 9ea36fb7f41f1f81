"""Get git to tell us of each new repository under the folders of the global set-up.

The user's git configuration may be shared between machines, so it gains one constant include, which git ignores where
the file is missing. That file has this machine's conditional includes, one for each folder.

From git 2.54 they name a hook. An older git could get one only through `core.hooksPath`, which no repository can unset
again, and with which `pre-commit install` refuses to work. So it gets a filter that changes nothing, through
`core.attributesFile`. `join_trigger` disables both in a repository that has been checked.
"""

import os
import re
import shlex
import sys
from itertools import batched
from pathlib import Path

from git_agentsync.git.command import Git
from git_agentsync.install import config, join_trigger
from git_agentsync.state import global_setup
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.util import fs

# Conditional, so that it gets a section at the end: git would add a plain include to the user's [include] section.
_CONDITION, _INCLUDED_PATH = "gitdir:**/.git", "~/.agent-sync/global/gitconfig"
_INCLUDE = f"includeIf.{_CONDITION}.path"
INCLUDE_LINES = f'[includeIf "{_CONDITION}"]\n\tpath = {_INCLUDED_PATH}'
_GITDIR = "gitdir/i" if sys.platform in ("win32", "darwin") else "gitdir"


def install(folders: list[str]) -> None:
    """Write our own files, and the include unless the user's configuration is read-only: see `is_included`."""
    write_included_files(folders)
    if not is_included():
        _edit_global_config("--fixed-value", "--unset-all", _INCLUDE, _INCLUDED_PATH)
        _edit_global_config("--add", _INCLUDE, _INCLUDED_PATH)
    if is_included():
        _remove_legacy_includes()


def uninstall() -> None:
    """Leave the include itself, which other machines may need."""
    _remove_legacy_includes()
    _expand_path(_INCLUDED_PATH).unlink(missing_ok=True)


def is_included() -> bool:
    """Tell whether the configuration has our include, and before git 2.54 has it after any `core.attributesFile`."""
    git, include = _git(), f"{_INCLUDE.lower()}\n{_INCLUDED_PATH}"
    entries = git.read_fields("config", "-z", "--get-regexp", r"^(includeif\.|core\.attributesfile$)", check=False)
    entries = [entry for entry in entries if entry == include or entry.startswith("core.")]
    return include in entries and (entries[-1] == include or git.get_version() >= (2, 54))


def write_included_files(folders: list[str]) -> None:
    """Write them for this installation and the user's present attributes."""
    git, files = _git(), HookFiles(global_setup.folder())
    config.install_scripts(files, config.tool_lines(global_setup.folder()))
    command = f'state={shlex.quote(files.folder.as_posix())}; . "$state/hooks/join"'
    if git.get_version() >= (2, 54):
        trigger = {"hook.agentsync-join.command": command, "hook.agentsync-join.event": "post-index-change"}
    else:
        configured_paths = git.read_fields("config", "-z", "--get-all", "core.attributesFile", check=False)
        user_attributes = fs.read_file(_expand_path(join_trigger.select_user_attributes(configured_paths)))
        attributes_path = join_trigger.get_attributes_path()
        fs.write_file(Path(attributes_path), b"* filter=agentsync-join\n" + user_attributes)
        trigger = {"filter.agentsync-join.process": f"set -- filter; {command}", "core.attributesFile": attributes_path}
    _write_config(_get_trigger_path(), trigger)
    patterns = (re.sub(r"[][*?\\]", r"\\\g<0>", Path(folder).as_posix().rstrip("/")) for folder in folders)
    names = (f"includeIf.{_GITDIR}:{pattern}/**/.git.path" for pattern in patterns)
    _write_config(_expand_path(_INCLUDED_PATH), dict.fromkeys(names, _get_trigger_path().as_posix()))
    # A repository that still includes this file of release 2.0 runs the trigger again, which removes the include.
    (global_setup.folder() / "settled.gitconfig").unlink(missing_ok=True)


def _write_config(path: Path, settings: dict[str, str]) -> None:
    draft = fs.get_temporary_path(path, f".{os.getpid()}")
    fs.create_file(draft).close()
    for name, value in settings.items():
        _git().run("config", "--file", str(draft), name, value)
    fs.replace_file(draft, path)


def _remove_legacy_includes() -> None:
    """Remove the includes that release 2.0 wrote for this home directory. Those of other machines stay."""
    path = _get_trigger_path().as_posix()
    query = ("--fixed-value", "--get-regexp", r"^includeif\.", path)
    for name in _git().read_fields("config", "--global", "-z", "--name-only", *query, check=False):
        _edit_global_config("--fixed-value", "--unset-all", name, path)


def _edit_global_config(*arguments: str) -> None:
    """Change nothing if the file is read-only. Git checks only its directory, since it replaces the file."""
    listing = _git().read_fields("config", "--global", "-z", "--show-origin", "--list", check=False)
    paths = [origin.removeprefix("file:") for origin, _ in batched(listing, 2, strict=True)]
    if not paths or os.access(paths[-1], os.W_OK):
        _git().run("config", "--global", *arguments, check=False)


def _expand_path(path: str) -> Path:
    """Expand `~` as git does. On Windows its home directory can differ from Python's."""
    return Path(_git().read_text("-c", f"agentsync.path={path}", "config", "--type=path", "agentsync.path"))


def _git() -> Git:
    """Return git outside any repository, so that it reads only the user's and the system's configuration."""
    fs.make_directory(global_setup.folder())
    return Git(global_setup.folder(), {"GIT_DIR": (global_setup.folder() / "none").as_posix()})


def _get_trigger_path() -> Path:
    return global_setup.folder() / "new.gitconfig"
