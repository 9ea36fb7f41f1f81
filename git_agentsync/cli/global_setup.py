"""What init, unlock, passwd and uninstall do with -g, and the list of what the global set-up covers."""

import os
import shutil
from collections.abc import Sequence
from functools import partial

import click
from msgspec.structs import replace

from git_agentsync import console
from git_agentsync.cli import global_keys, output
from git_agentsync.cli.agents import offer_autosync
from git_agentsync.cli.running import attempt, say_imported, tell
from git_agentsync.console import format_count, track_progress
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.git.urls import get_project_address, normalize_url, redact_url
from git_agentsync.install import global_config, joining, keys, membership, remote
from git_agentsync.install.global_keys import MasterKey, scratch_repository
from git_agentsync.install.joining import Joining
from git_agentsync.install.membership import Standing, covered, standing
from git_agentsync.install.opening import all_clones
from git_agentsync.state import global_setup, registry
from git_agentsync.state.clone import Clone
from git_agentsync.state.global_setup import GlobalSetup
from git_agentsync.state.report import Report

_FIRST = "give the session repository and the folders: `git agentsync {} -g --remote URL FOLDER...`"


def set_up(url: str | None, folders: Sequence[str], may_create: bool) -> None:
    """Make or open the global set-up, add these folders to it, and have the repositories under them join."""
    setup, url = global_setup.load(), url and remote.absolute(url)
    if not setup and not (url and folders):
        cause = "the first set-up on a machine needs --remote and a folder"
        raise AgentsyncError(cause, _FIRST.format("init" if may_create else "unlock"))
    setup = setup or GlobalSetup(url or "")
    if url and url != setup.remote:
        _change_remote_url(setup, url)
    setup.folders = sorted({*setup.folders, *(os.path.realpath(os.path.expanduser(each)) for each in folders)})
    clones, report = list(covered(setup)), Report()
    for clone in clones:
        is_code = normalize_url(clone.code_url) == normalize_url(setup.remote)
        if (
            is_code
            and clone.repo.objects.resolve_oid("HEAD")
            and not clone.repo.objects.resolve_oid("HEAD:.agent_sync")
        ):
            raise AgentsyncError(
                f"{redact_url(setup.remote)} holds the code of {clone.repo.root}",
                "make a private repository for sessions",
            )
    refs = global_keys.open_master_key(setup, may_create, report)
    global_config.install(setup.folders)
    joiner = Joining(setup, refs=refs)
    for clone in track_progress(clones, "setting up"):
        attempt(clone, report, partial(joiner.join, clone))
    print_coverage(setup, clones)
    for path, reason in membership.list_skipped(setup, clones):
        console.print_message(f"{path} is skipped: {reason}")
    say_imported(report)
    if global_config.is_included():
        click.echo("New clones there join by themselves.")
    click.echo("Sessions of the last 7 days, and all new ones, go encrypted with each push.")
    click.echo("`git agentsync sessions -g` lists them, and `git agentsync sync -g` sends them.")
    offer_autosync()
    tell(report, tolerated=Deferred)


def _change_remote_url(setup: GlobalSetup, url: str) -> None:
    """Set `setup.remote` to another URL of the same repository. On another port, only the master key proves that."""
    if get_project_address(url) == get_project_address(setup.remote):
        with scratch_repository() as scratch:
            master = MasterKey(scratch, replace(setup, remote=url))
        if master.is_held or (master.file and normalize_url(url) == normalize_url(setup.remote)):
            setup.former_remotes = (setup.former_remotes | {setup.remote}) - {url}
            setup.remote = url
            return
    raise AgentsyncError(
        f"the global set-up here uses {redact_url(setup.remote)}, and {redact_url(url)} is another repository",
        "check the URL, or run `git agentsync uninstall -g` first",
    )


def unlock_member(clone: Clone, report: Report, same_project: bool) -> bool:
    """Unlock a clone through the global set-up, if that is the one it belongs to. Return whether it was."""
    setup = global_setup.load()
    found = setup and standing(clone, setup)
    if not setup or found == Standing.OWN:
        return False
    root = clone.repo.root
    if found != Standing.JOINED and not clone.repo.get_setting("agentsync.global") and not setup.holds(root):
        return False
    refs = global_keys.open_master_key(setup, False, report)
    found = Joining(setup, refs=refs).join(clone, report, asked=True, same_project=same_project)
    if found == Standing.NO_REMOTE:
        clone.require_remote()
    if found == Standing.MOVED:
        clone.require_right_ref()
    clone.reload()
    return found == Standing.JOINED and bool(clone.keyring.usable_ids)


def change_passphrase() -> None:
    global_keys.change_passphrase(_required())


def uninstall() -> None:
    setup, report = _required(), Report()
    left = [attempt(clone, report, partial(joining.undo, clone, setup)) for clone in covered(setup)]
    tell(report)  # the set-up stays until every repository is out of it
    for folder, record, keyring in keys.other_keyrings(global_setup.folder()):
        if setup.projects.intersection(keyring.projects.values()) and not registry.exists(folder, record):
            registry.forget_keys(folder)
    global_config.uninstall()
    shutil.rmtree(global_setup.folder())
    click.echo(
        f"Removed the global set-up and its keys, from this machine and {format_count(sum(map(bool, left)), 'clone')}."
    )
    click.echo("The session repository keeps its ciphertext, and the agents their sessions.")
    click.echo("The include in your global git configuration stays for machines that share it, and has no effect here.")


def join_waiting(report: Report) -> list[Clone]:
    """Have the covered repositories join that have not yet, and return every unlocked clone that has a remote."""
    if setup := global_setup.load():
        global_config.install(setup.folders)
        if setup.stale_refs:
            attempt(redact_url(setup.remote), report, partial(global_keys.open_master_key, setup, False))
        warn_if_include_is_missing()
        joiner = Joining(setup)
        for clone in covered(setup):
            attempt(clone, report, partial(joiner.join, clone))
    elif not all_clones():
        raise AgentsyncError("no project is set up on this machine", _FIRST.format("init"))
    return [clone for clone in all_clones() if clone.remote_name]


def print_coverage(setup: GlobalSetup, clones: Sequence[Clone]) -> None:
    click.echo(
        f"{redact_url(setup.remote)} serves the repositories under {', '.join(map(output.folder, setup.folders))}."
    )
    if setup.stale_refs:
        projects = format_count(len(setup.stale_refs), "project")
        click.echo(f"The change of passphrase has not reached {projects}. Run `git agentsync unlock -g`.")
    if clones:
        rows = [[output.folder(str(clone.repo.root)), standing(clone, setup)] for clone in clones]
        output.table(["FOLDER", "STANDING"], rows, ("FOLDER",))
    warn_if_include_is_missing()


def warn_if_include_is_missing() -> None:
    if not global_config.is_included():
        console.print_message(
            "new clones join only at `git agentsync sync -g` until your global git configuration ends with:"
        )
        click.echo(global_config.INCLUDE_LINES, err=True)


def is_member(clone: Clone) -> bool:
    return bool((setup := global_setup.load()) and membership.is_member(clone, setup))


def _required() -> GlobalSetup:
    if setup := global_setup.load():
        return setup
    raise AgentsyncError("this machine has no global set-up", _FIRST.format("unlock"))
