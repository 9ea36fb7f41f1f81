"""Point every clone, the global set-up and autosync at this installation, after an upgrade or a move.

`~/.agent-sync/tool` names the installation that last did so. A hook reads it when the clone's own record is stale.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from git_agentsync import __version__, console
from git_agentsync.git.command import Git
from git_agentsync.git.repository import NoRepository, Repository
from git_agentsync.install import autosync, config, global_config, join_trigger
from git_agentsync.install.opening import open_clone
from git_agentsync.state import global_setup, hookfiles, registry
from git_agentsync.state.hookfiles import HookFiles, read_lines, user_folder
from git_agentsync.state.registry import CloneRecord
from git_agentsync.state.report import EXPECTED_ERRORS, as_error
from git_agentsync.util import fs
from git_agentsync.util.lock import hold_lock


def repair_outdated_setups() -> None:
    """Read one file if nothing has changed. A failure is printed, and does not stop the other repairs."""
    path = user_folder() / hookfiles.TOOL
    if not user_folder().is_dir() or not _is_outdated(read_lines(path)):
        return
    with _warning_on_error(str(user_folder())), hold_lock(user_folder() / "tool.lock"), _outside_repository():
        for name, repair in _list_repairs():
            with _warning_on_error(name):
                repair()
        fs.write_file(path, os.fsencode("".join(f"{line}\n" for line in config.tool_lines(user_folder()))))


def _is_outdated(tool_lines: list[str]) -> bool:
    """A second installation of the same version, such as a temporary one, does not replace one that still exists."""
    return tool_lines[2:3] != [__version__] or not all(map(os.path.isfile, tool_lines[:2]))


def _list_repairs() -> Iterator[tuple[str, Callable[[], object]]]:
    yield "the global set-up", _repair_global_setup
    for directory, record in registry.all_clones():
        if registry.exists(directory, record) and _is_outdated(HookFiles(Path(record.place)).read(hookfiles.TOOL)):
            yield record.place, partial(_repair_clone, record)
    yield "autosync", autosync.repair_installation


def _repair_global_setup() -> None:
    if (setup := global_setup.load()) and _is_outdated(HookFiles(global_setup.folder()).read(hookfiles.TOOL)):
        global_config.install(setup.folders)
        for root in setup.repositories():
            with suppress(NoRepository), closing((repo := Repository(root)).objects):
                if join_trigger.has_legacy_include(repo):
                    join_trigger.disable_trigger(repo)


def _repair_clone(record: CloneRecord) -> None:
    """The git directory of a submodule or a bare repository does not lead to a checkout, so try those as well."""
    for path in (record.place, *filter(os.path.isdir, record.folders)):
        with suppress(NoRepository), closing((clone := open_clone(path)).repo.objects):
            if clone.repo.common_dir == Path(record.place):
                config.repair(clone)
                return


@contextmanager
def _warning_on_error(name: str) -> Iterator[None]:
    try:
        yield
    except EXPECTED_ERRORS as error:
        console.print_warning(as_error(error, f"cannot update {name} for version {__version__}"))


@contextmanager
def _outside_repository() -> Iterator[None]:
    """Unset GIT_DIR and the like, which would direct every clone's git commands to the caller's repository."""
    names = Git().read_text("rev-parse", "--local-env-vars").split()
    saved = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved)
