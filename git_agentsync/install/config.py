"""What makes git call us in one clone: the scripts, the filter, the private rules, the fetch refspecs and the hooks."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from git_agentsync import __version__
from git_agentsync.core import layout
from git_agentsync.install import hooks, join_trigger
from git_agentsync.state import hookfiles
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import get_user_refspecs, is_fetched_by_git
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.sync import ignore_rules
from git_agentsync.util import fs, shipped

Fault = tuple[str, Callable[[], object]]  # what is wrong, and its repair

_SETTINGS = {
    "filter.agentsync.process": "set -- process; " + hooks.command("filter"),
    "filter.agentsync.required": "true",
    "diff.agentsync.binary": "true",  # so that no diff or grep prints a transcript
    "diff.agentsync.textconv": "",
    "diff.agentsync.cachetextconv": "",
}


def tool_lines(folder: Path) -> list[str]:
    paths = [Path(sys.executable), shipped.PACKAGE / "__init__.py"]
    return [*(path.as_posix() for path in paths), __version__, folder.as_posix()]


def faults(clone: Clone, thorough: bool = True) -> Iterator[Fault]:
    """Yield what is not as it should be. Unless `thorough`, look at scripts and hooks only after an upgrade."""
    repo, files = clone.repo, clone.hook_files
    tool = tool_lines(clone.folder)
    thorough = thorough or files.read(hookfiles.TOOL) != tool or hooks.has_stale_hooks_path(repo)
    scripts = shipped.HOOKS.iterdir() if thorough else ()
    is_stale = any(fs.read_file(files.folder / "hooks" / each.name) != each.read_bytes() for each in scripts)
    if is_stale or files.read(hookfiles.TOOL) != tool:
        yield "the hook scripts belong to another installation", partial(install_scripts, files, tool)
    named = clone.remote_name if clone.remote_name in repo.remotes else None
    facts = {
        hookfiles.SOURCE: [named or "-", "" if is_fetched_by_git(clone) else "1"],
        hookfiles.PROJECTS: sorted(files.projects.union(clone.keyring.projects.values())),
        hookfiles.UNLOCKED: ["1"] if clone.keyring else files.read(hookfiles.UNLOCKED),
    }
    for name, lines in facts.items():
        if files.read(name) != lines:
            yield f"the hooks' file {name!r} is out of date", partial(files.write, name, lines)
    for name, value in _SETTINGS.items():
        if repo.get_setting(name) != value:
            change = ("--replace-all", name, value) if value else ("--unset-all", name)
            yield f"{name} is not set as it should be", partial(repo.write_config, *change, check=bool(value))
    for name, rules in ignore_rules.private_rules().items():
        content = fs.read_file(repo.common_dir / name)
        if (wanted := ignore_rules.with_lines(content, rules)) != content:
            yield f"{name} lacks our lines", partial(fs.write_file, repo.common_dir / name, wanted, 0o644)
    yield from _refspec_faults(clone)
    if join_trigger.has_legacy_include(repo):
        yield "the configuration has an include of release 2.0", partial(join_trigger.disable_trigger, repo)
    if thorough and not hooks.are_installed(repo):
        yield "git does not run our hooks", partial(hooks.install, repo)


def repair(clone: Clone, thorough: bool = True) -> list[str]:
    _record_git_directory(clone)
    repaired = []
    for fault, fix in faults(clone, thorough):
        fix()
        repaired.append(fault)
    return repaired


def _record_git_directory(clone: Clone) -> None:
    """Record which clone owns the keys, so that `hooks/remove` can tell a copy from a clone that was moved."""
    path, line = clone.folder / "git-directory", os.fsencode(f"{clone.repo.common_dir.as_posix()}\n")
    if clone.folder.is_dir() and fs.read_file(path) != line:
        fs.write_file(path, line)


def _refspec_faults(clone: Clone) -> Iterator[Fault]:
    repo = clone.repo
    for remote in repo.remotes:
        name, is_sync_remote = f"remote.{remote}.fetch", remote == clone.remote_name and not clone.is_separate
        expected = get_user_refspecs() if is_sync_remote else []
        actual = [refspec for refspec in repo.config.get(name, ()) if layout.TRACKING in refspec]
        if set(actual) != set(expected):
            fault = f"a pull from {remote} does not fetch sessions" if expected else f"{remote} is not the sync remote"
            yield fault, partial(_replace_refspecs, clone, name, expected)


def _replace_refspecs(clone: Clone, setting: str, refspecs: list[str]) -> None:
    clone.repo.write_config("--unset-all", setting, layout.TRACKING, check=False)
    for refspec in refspecs:
        clone.repo.write_config("--add", setting, refspec)


def install_scripts(files: HookFiles, tool: list[str]) -> None:
    folder, names = files.folder / "hooks", [script.name for script in shipped.HOOKS.iterdir()]
    for name in names:
        fs.write_file(folder / name, (shipped.HOOKS / name).read_bytes(), 0o700)
    for path in folder.iterdir():
        if path.name not in names and not path.name.startswith("."):  # which is the draft of another run
            path.unlink(missing_ok=True)
    files.write(hookfiles.TOOL, tool)
