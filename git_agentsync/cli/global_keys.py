"""Open or replace the global master key, and bring every project under it."""

from functools import partial

import click

from git_agentsync.cli import prompts
from git_agentsync.cli.running import attempt, tell
from git_agentsync.console import format_count, track_progress
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.remote import Unreachable
from git_agentsync.install import joining, remote
from git_agentsync.install.global_keys import MasterKey, has_present_key, scratch_repository
from git_agentsync.install.membership import covered, is_member
from git_agentsync.install.setup import activate
from git_agentsync.state.clone import Clone
from git_agentsync.state.global_setup import GlobalSetup
from git_agentsync.state.report import Report


def open_master_key(setup: GlobalSetup, may_create: bool, report: Report) -> dict[str, str]:
    """Give this machine and its projects the present keys. Return the session repository's refs."""
    with scratch_repository() as scratch:
        master = MasterKey(scratch, setup)
        if may_create and not master.file:
            master.create(prompts.new_passphrase(prompts.PASSPHRASE))
        else:
            master.unlock(prompts.passphrase_attempts())
    _rekey_projects(setup, report)
    return master.refs


def change_passphrase(setup: GlobalSetup) -> None:
    """Replace the master key. From before it is pushed, no clone here encrypts until it has its new key."""
    report = Report()
    with scratch_repository() as scratch:
        if not (master := MasterKey(scratch, setup)).is_held:
            raise AgentsyncError("the passphrase was changed on another machine", "run `git agentsync unlock -g`")
        passphrase = prompts.new_passphrase(prompts.NEW_PASSPHRASE, prompts.PASSPHRASE)
        members, earlier_stale_refs = _list_members(setup), setup.stale_refs
        refs = remote.project_refs(master.refs) | {clone.remote_ref for clone in members}
        _set_stale(setup, members, refs)
        try:
            master.create(passphrase)
        except Unreachable as error:  # the push may have arrived
            raise AgentsyncError(error.cause, "run `git agentsync unlock -g`; nothing is sent until then") from None
        except AgentsyncError:
            _set_stale(setup, members, earlier_stale_refs)
            raise
    _rekey_projects(setup, report)
    if setup.stale_refs:
        report.notes.append("some projects still have the old key; when that is put right, run `unlock -g`")
    else:
        projects = format_count(len(refs), "project")
        click.echo(f"Changed for {projects}. The old passphrase opens what was written until now, and nothing after.")
    click.echo("Run `git agentsync unlock -g` on your other machines.")
    tell(report)


def _set_stale(setup: GlobalSetup, members: list[Clone], refs: set[str]) -> None:
    """Record that the projects on `refs` need a new key, and suspend each clone that lacks or will lack its key."""
    for clone in members:
        clone.keyring.set_suspended(clone.remote_ref in refs or not has_present_key(clone, setup))
    setup.stale_refs = set(refs)
    setup.save()


def _rekey_projects(setup: GlobalSetup, report: Report) -> None:
    """Save `setup`, and give a key under its master key to each project that lacks one, with a clone here or not."""
    members = _list_members(setup)
    _set_stale(setup, members, setup.stale_refs)
    for clone in track_progress([each for each in members if each.keyring.is_suspended], "changing keys"):
        if attempt(clone, report, partial(_rekey_clone, clone, setup)):
            _finish_ref(setup, clone.remote_ref)
    for ref in track_progress(sorted(setup.stale_refs - {clone.remote_ref for clone in members}), "changing keys"):
        if attempt(ref, report, partial(_rekey_ref, ref, setup)):
            _finish_ref(setup, ref)


def _rekey_clone(clone: Clone, setup: GlobalSetup, report: Report) -> bool:
    joining.rekey(clone, setup, report)
    is_pushed = not report.has_remote_problem
    activate(clone, report)
    return is_pushed


def _rekey_ref(ref: str, setup: GlobalSetup, report: Report) -> bool:
    joining.rekey_remotely(ref, setup, report)
    return not report.has_remote_problem


def _finish_ref(setup: GlobalSetup, ref: str) -> None:
    if ref in setup.stale_refs:
        setup.stale_refs.remove(ref)
        setup.save()


def _list_members(setup: GlobalSetup) -> list[Clone]:
    return [clone for clone in covered(setup) if clone.keyring and is_member(clone, setup) and not clone.is_joining]
