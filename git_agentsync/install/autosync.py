"""Turn autosync on and off: the script in `~/.agent-sync/autosync/`, and the hooks that make agents run it."""

import os
import shutil
import sys
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from git_agentsync.adapters.base import Adapter
from git_agentsync.adapters.common.dotfiles import ReadOnlyFile, is_shared
from git_agentsync.adapters.common.settings import SCRIPT, SHELL_FILE, HookCommand, Hooks
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import Git
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.state.jobs import Job, JobKind
from git_agentsync.state.report import EXPECTED_ERRORS, as_error
from git_agentsync.state.user import UserState
from git_agentsync.sync.stores import Stores
from git_agentsync.util import fs, shipped


class Settings(Struct):
    work: bool = False  # also send uncommitted work
    path: str = ""  # the user's PATH, for agents that are started with a bare one
    found: dict[str, list[str]] = field(default_factory=dict)  # what each file had before this machine added hooks


class Hooked(NamedTuple):
    """How one agent stands."""

    label: str
    hooks: Hooks
    error: AgentsyncError | None = None


def _file(name: str) -> Path:
    return user_folder() / "autosync" / name


def is_on() -> bool:
    """Go by the file that names the interpreter, without which the script does nothing."""
    return _file("python").exists()


def settings() -> Settings:
    try:
        return msgspec.json.decode(fs.read_file(_file("settings.json")), type=Settings)
    except msgspec.DecodeError:
        return Settings()


def is_job_enabled(job: Job) -> bool:
    """Return False for a job that only autosync requested, and that its settings no longer ask for."""
    return not job.is_automatic or (is_on() and (job.kind != JobKind.WORK or settings().work))


def get_notified_directory(clone_id: str) -> Path:
    """Return the directory in which the script records, per session, the notice that it has printed."""
    return _file("notified") / clone_id


def repair_installation() -> None:
    """Make autosync, if it is on, run this installation. While nothing has changed, this only reads three files."""
    if is_on():
        with suppress(*EXPECTED_ERRORS):  # `summary` reports a record that stays outdated
            _record_installation()


def _build_installation_record() -> bytes:
    """Return the lines from which the script learns the interpreter, the package and the PATH to search for both."""
    lines = [Path(sys.executable).as_posix(), (shipped.PACKAGE / "__init__.py").as_posix(), settings().path]
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _record_installation() -> None:
    if os.name == "nt" and not os.path.isfile(fs.read_file(_file(SHELL_FILE)).decode()):
        fs.write_file(_file(SHELL_FILE), _windows_shell().encode())
    if fs.read_file(_file(SCRIPT)) != (script := (shipped.HOOKS / SCRIPT).read_bytes()):
        fs.write_file(_file(SCRIPT), script, 0o700)
    if fs.read_file(_file("python")) != (record := _build_installation_record()):
        fs.write_file(_file("python"), record)


def is_installed(adapter: Adapter) -> bool:
    try:
        adapter.check()
    except AgentsyncError:
        return adapter.store.exists()
    return True


def agents(installed_only: bool = True) -> list[Hooked]:
    """Return each agent that can run the hook, once for each of its settings files."""
    stores, found = Stores(UserState()), {}
    for agent in stores.agents():
        for adapter in stores.adapters(agent):
            if (hooks := adapter.hooks(HookCommand(agent))) and (not installed_only or is_installed(adapter)):
                found[hooks.path] = Hooked(adapter.label, hooks)
    stores.remember()
    return list(found.values())


def _windows_shell() -> str:
    """Return the sh of Git for Windows, which is seldom on PATH."""
    folders = Path(Git().read_text("--exec-path")).parents
    shells = (folder / inner / "sh.exe" for folder in folders for inner in ("bin", "usr/bin"))
    if (shell := next(filter(Path.is_file, shells), None)) is None:
        raise AgentsyncError("git's sh.exe was not found", "install Git for Windows")
    return shell.as_posix()


def turn_on(work: bool) -> list[Hooked]:
    """Return the agents whose hooks were written, or could not be."""
    if not (wanted := agents()):
        raise AgentsyncError("no installed agent has hooks", "start an agent once, then try again")
    chosen, changed = Settings(work, os.environ.get("PATH", ""), settings().found), []
    for each in wanted:
        try:
            if not each.hooks.is_current():
                is_foreign = _is_from_another_machine(each.hooks, chosen.found)
                found = each.hooks.add(chosen.found.get(str(each.hooks.path), ()))
                chosen.found |= {} if is_foreign else {str(each.hooks.path): found}
                changed.append(each)
        except ReadOnlyFile as error:
            changed.append(each._replace(error=error))
        except EXPECTED_ERRORS as error:
            changed.append(each._replace(error=as_error(error, f"{each.label} does not autosync")))
    fs.write_file(_file("settings.json"), msgspec.json.encode(chosen), durable=True)
    # The hooks for a read-only file work as soon as the user has added them.
    if sum(bool(each.error) and not isinstance(each.error, ReadOnlyFile) for each in changed) < len(wanted):
        _record_installation()
    return changed


def turn_off(remove_shared: bool = False) -> tuple[list[Hooked], list[Hooked]]:
    """Return the agents whose hooks were removed or could not be, and those whose hooks other machines may use.

    The latter are removed only with `remove_shared`. A hook that stays has nothing to run.
    """
    found, changed, shared = settings().found, [], []
    for name in ("python", SCRIPT, SHELL_FILE):
        _file(name).unlink(missing_ok=True)
    shutil.rmtree(_file("notified"), ignore_errors=True)
    for each in agents(installed_only=False):
        try:
            if each.hooks.is_present():
                if not remove_shared and _may_serve_another_machine(each.hooks, found):
                    shared.append(each)
                    continue
                each.hooks.remove(found.get(str(each.hooks.path), ()))
                changed.append(each)
            found.pop(str(each.hooks.path), None)
        except EXPECTED_ERRORS as error:
            changed.append(each._replace(error=as_error(error, f"{each.label} keeps its hooks")))
    if _file("settings.json").exists():
        fs.write_file(_file("settings.json"), msgspec.json.encode(Settings(found=found)))
    return changed, shared


def _is_from_another_machine(hooks: Hooks, own_paths: Container[str]) -> bool:
    """Return whether the file has our hooks although it is not among the `own_paths` to which this machine wrote."""
    return str(hooks.path) not in own_paths and hooks.is_present()


def _may_serve_another_machine(hooks: Hooks, own_paths: Container[str]) -> bool:
    return _is_from_another_machine(hooks, own_paths) or is_shared(hooks.path, Path.home())


class Summary(Struct):
    on: bool
    work: bool = False
    agents: list[str] = field(default_factory=list)  # those that have the hooks
    faults: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # what the user must still do in an agent


def summary() -> Summary:
    found = Summary(is_on(), is_on() and settings().work)
    again = f"run `git agentsync autosync on{' --work' if found.work else ''}`"
    if not found.on:
        return found
    repair_installation()
    if fs.read_file(_file("python")) != _build_installation_record():
        found.faults.append(f"{_file('python')} names another installation, and cannot be updated; make it writable")
    for each in agents():
        try:
            fault = "" if each.hooks.is_current() else f"its hooks are missing, changed or turned off; {again}"
            if fault and each.hooks.uses_absolute_path(_file(SCRIPT)):
                fault = ""
                found.advice.append(f"{each.label}: its hooks work only on this machine; to share them, {again}")
        except EXPECTED_ERRORS as error:
            fault = as_error(error).cause
        if fault:
            found.faults.append(f"{each.label} does not autosync: {fault}")
        elif each.label not in found.agents:
            found.agents.append(each.label)
            found.advice += [f"{each.label}: {each.hooks.advice}"] if each.hooks.advice else []
    return found
