"""Have a repository join the global set-up, or leave it."""

import math
import shutil
from contextlib import nullcontext, suppress

from git_agentsync.console import format_count
from git_agentsync.core import layout
from git_agentsync.core.layout import TRACKING
from git_agentsync.core.model import SessionId
from git_agentsync.core.session import PROJECT_SESSION
from git_agentsync.engine import SyncEngine
from git_agentsync.errors import AgentsyncError, DeadlineExceeded, Deferred
from git_agentsync.git.repository import Repository
from git_agentsync.install import config, hooks, join_trigger, keys, remote
from git_agentsync.install.global_keys import BRANCH, give_keys, has_present_key, scratch_repository
from git_agentsync.install.membership import JOINED_SETTING, Standing, is_covered, is_member, standing
from git_agentsync.install.setup import activate
from git_agentsync.install.uninstall import close
from git_agentsync.state import global_setup, hookfiles, registry
from git_agentsync.state.clone import ADDRESS, FOUND, SENT, Clone
from git_agentsync.state.destinations import Destination
from git_agentsync.state.global_setup import GlobalSetup
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.pending import Owner
from git_agentsync.state.report import Report
from git_agentsync.sync import ignored_commits
from git_agentsync.sync.workspace import opened, pending_of
from git_agentsync.util.clock import NO_DEADLINE, Deadline
from git_agentsync.util.lock import LockTimeout, hold_lock
from git_agentsync.vault.catalog import NO_SESSION

_FORMER = "agentsync.formerref"  # the ref that it left by itself when its address changed
_KEPT = "refs/agentsync-kept/"  # for the vault of a project that was left with segments unsent


class Joining:
    """`seconds` limits each connection. `refs` are the session repository's, if they have just been listed.

    `deadline` limits the whole join. On DeadlineExceeded or LockTimeout, either `clone.is_joining` is still true, or
    the remaining steps are queued jobs.
    """

    def __init__(
        self,
        setup: GlobalSetup,
        seconds: float = math.inf,
        refs: dict[str, str] | None = None,
        deadline: Deadline = NO_DEADLINE,
    ) -> None:
        self._setup, self._seconds, self._refs, self._deadline = setup, seconds, refs, deadline

    @property
    def _timeout(self) -> float:
        """The seconds that the next connection or lock may take."""
        return min(self._seconds, self._deadline.remaining_seconds)

    def join(self, clone: Clone, report: Report, asked: bool = False, same_project: bool = False) -> Standing:
        """Join and import, unless the repository is to stay out. If it cannot yet, its hooks are set to try again.

        `asked` says that the user wants this very repository in, even if it has left or its remote is out of reach.
        """
        # A join that has gone on in the background may still be at work, or have finished since the clone was read.
        with hold_lock(global_setup.folder() / "joining" / clone.record.scope, self._timeout):
            clone.repo.reload_config()
            clone.reload()
            return self._join(clone, report, asked, same_project)

    def _join(self, clone: Clone, report: Report, asked: bool, same_project: bool) -> Standing:
        join_trigger.disable_trigger(clone.repo)
        _update_remote_url(clone, self._setup)
        if is_member(clone, self._setup) and not clone.is_joining:
            self._review_member(clone, report, asked, same_project)
        found = standing(clone, self._setup)
        if asked and found == Standing.LEFT:
            clone.repo.write_config("--unset-all", JOINED_SETTING)
            clone.hook_files.set_flag(hookfiles.JOINING, True)
            found = standing(clone, self._setup)
        if found in (Standing.WAITING, Standing.NO_REMOTE):
            clone.repo.require_supported()
            clone.hook_files.set_flag(hookfiles.JOINING, True)
            clone.register()
            config.repair(clone)
        if found == Standing.WAITING:
            found = self._enter(clone, report, asked, same_project)
        if found == Standing.OWN and clone.is_joining:
            hooks.remove(clone.repo, "")
        return found

    def _review_member(self, clone: Clone, report: Report, asked: bool, same_project: bool) -> None:
        """Give a member its keys again if `asked`, and deal with a change of its address."""
        repo, setup = clone.repo, self._setup
        if same_project and clone.has_new_address and clone.code_remote:
            repo.write_config(ADDRESS, clone.code_address)
        if asked and not (clone.keyring and has_present_key(clone, setup)):
            refspecs = Destination(setup.remote, setup.remote, clone.remote_ref).refspecs
            remote.connect(clone, setup.remote, self._timeout).fetch(refspecs)
            _is_global(repo, clone.remote_ref)
            give_keys(clone, setup, report)
            activate(clone, report)
        if same_project and repo.get_setting(_FORMER):
            _start_again(clone, disown=False)
        elif clone.keyring and clone.has_new_address and clone.code_remote and not repo.get_flag(SENT):
            repo.write_config(_FORMER, clone.remote_ref)
            _start_again(clone, disown=True)

    def _enter(self, clone: Clone, report: Report, asked: bool, same_project: bool) -> Standing:
        repo, setup, differences = clone.repo, self._setup, []

        def is_same(difference: str) -> bool:
            differences.append(difference)
            return same_project

        if self._refs is None:
            self._refs = remote.connect(clone, setup.remote, self._timeout).list_refs(*remote.OUR_REFS)
        if self._refs.get(BRANCH) != setup.tip:
            raise AgentsyncError(
                "the global passphrase was changed on another machine", "run `git agentsync unlock -g`"
            )
        former = repo.get_setting(_FORMER)
        ref = remote.choose_ref(clone, setup.remote, lambda: self._refs or {}, True, is_same)
        ref = former if former and same_project else ref
        destination = Destination(setup.remote, setup.remote, ref)
        is_there = bool({ref, destination.branch} & self._refs.keys())
        try:
            if remote.finds_sessions(clone, min(self._timeout, 20)):
                return Standing.OWN
        except Deferred as error:
            if isinstance(error, DeadlineExceeded) and self._timeout == math.inf:
                error = Deferred(f"{clone.code_remote} does not answer", "")
            if not (asked or is_there):
                hint = "it may have a set-up of its own; if not, `git agentsync unlock` there joins"
                raise error if isinstance(error, DeadlineExceeded) else Deferred(error.cause, hint) from None
        if is_there:
            remote.connect(clone, setup.remote, self._timeout).fetch(destination.refspecs)
        if not _is_global(repo, ref):
            repo.write_config(FOUND, "true")
            report.notes.append("this project has a passphrase of its own; run `git agentsync unlock --remote URL`")
            return Standing.OWN
        settings = {JOINED_SETTING: "true", "agentsync.ref": ref, "agentsync.remote": setup.remote}
        for name, value in {**settings, ADDRESS: clone.code_address}.items():
            repo.write_config(name, value)
        if not repo.objects.resolve_oid(layout.VAULT_REF):
            _rename_ref(repo, _kept(ref), layout.VAULT_REF)
        try:
            give_keys(clone, setup, report, self._deadline)
            activate(clone, report, self._deadline)
        except DeadlineExceeded, LockTimeout:
            clone.hook_files.set_flag(hookfiles.JOINING, True)
            raise
        global_setup.note_projects(clone.keyring.projects.values())
        if former and same_project:
            repo.write_config("--unset-all", _FORMER)
        elif former:
            report.notes.append(
                "the code's address has changed, so this is now a project of its own; "
                "if it has only moved, run `git agentsync unlock --same-project`"
            )
        if differences and not (same_project or is_there or former):
            report.notes.append(
                f"this project is kept apart from a project with {differences[0]}; if they are one, run "
                "`git agentsync uninstall` in it before you push, and then `git agentsync unlock --same-project`"
            )
        elif not is_there:  # the ref is made now, so that a shallow clone and a whole one cannot each name their own
            with suppress(DeadlineExceeded) if self._deadline is NO_DEADLINE else nullcontext():
                SyncEngine(clone, report, self._timeout).run(JobKind.PUSH)
            self._refs[ref] = ""
        return Standing.JOINED


def _update_remote_url(clone: Clone, setup: GlobalSetup) -> None:
    if is_member(clone, setup) and clone.remote_name != setup.remote:
        clone.repo.write_config("agentsync.remote", setup.remote)


def _is_global(repo: Repository, ref: str) -> bool:
    """Tell whether the fetched key files, if any, are the global set-up's. If not, drop what was fetched."""
    bound = {file.fields.ref for file in keys.find(repo, None)[0]}
    if bound <= {ref} or (ref in bound and "" in bound):
        return True
    _delete_refs(repo, TRACKING)
    if "" in bound:
        return False
    raise remote.swapped(ref)


def rekey(clone: Clone, setup: GlobalSetup, report: Report) -> None:
    """Bring a project under the present master key, here and in the session repository."""
    _update_remote_url(clone, setup)
    engine = SyncEngine(clone, report)
    engine.run(JobKind.FETCH)
    if not report.has_remote_problem:
        give_keys(clone, setup, report)
        engine.run(JobKind.PUSH)


def rekey_remotely(ref: str, setup: GlobalSetup, report: Report) -> None:
    """Do the same for a project that has no clone on this machine."""
    with scratch_repository() as repo:
        repo.write_config("agentsync.remote", setup.remote)
        repo.write_config("agentsync.ref", ref)
        (clone := Clone(repo)).register()
        try:
            remote.connect(clone, setup.remote).fetch(Destination(setup.remote, setup.remote, ref).refspecs)
            if _is_global(repo, ref):
                give_keys(clone, setup, report)
                SyncEngine(clone, report).run(JobKind.PUSH)
        finally:
            shutil.rmtree(clone.folder)


def leave(clone: Clone, report: Report, lock_only: bool) -> list[str]:
    """Lock or uninstall a clone, so that it does not join by itself. Return what `close` does."""
    repo, setup, is_all_sent = clone.repo, global_setup.load(), False
    has_joined = bool(setup and is_member(clone, setup))
    report.notes += [] if lock_only else ignored_commits.check_before_uninstall(clone)
    if has_joined and clone.keyring:
        is_all_sent = not (unsent := _sessions(clone)[1])
        if unsent:
            report.notes.append(
                f"not sent yet: {format_count(len(unsent), 'session')}; their ciphertext stays in this clone"
            )
    holders = close(clone, lock_only) if clone.hook_files.folder.is_dir() else []
    if not lock_only:
        _delete_refs(repo, layout.WORK_TRACKING)
    if has_joined and not lock_only:
        _drop_ref(clone, is_all_sent)
        repo.write_config("--unset-all", _FORMER, check=False)
    if clone.is_joining or (setup and not lock_only and (has_joined or is_covered(repo, setup))):
        repo.write_config(JOINED_SETTING, "false")
        clone.hook_files.set_flag(hookfiles.JOINING, False)
    return holders


def undo(clone: Clone, setup: GlobalSetup, report: Report) -> bool:
    """Take out of a repository all that the global set-up has put there. Return whether it had joined."""
    has_joined = is_member(clone, setup)
    if has_joined or clone.is_joining:
        leave(clone, report, lock_only=False)
        clone.repo.write_config("--unset-all", JOINED_SETTING)
    join_trigger.remove_overrides(clone.repo)
    return has_joined


def _sessions(clone: Clone) -> tuple[set[SessionId], set[SessionId]]:
    """Return the sessions that have segments, and those of them that are not all sent."""
    with opened(clone, Report(), read_only=True) as workspace:
        return set(workspace.pending.change_tokens()), workspace.unpushed() - {NO_SESSION}


def _start_again(clone: Clone, disown: bool) -> None:
    """Set a member back to waiting. With `disown`, the sessions that came from its ref will go to no other."""
    known, unsent = _sessions(clone)
    close(clone, lock_only=True)
    clone.hook_files.set_flag(hookfiles.JOINING, True)
    with pending_of(clone, Report()) as pending:
        pending.start_again()
        for session in known if disown else [s for s, owner in pending.owners().items() if owner == Owner.UNSURE]:
            if session[1] == PROJECT_SESSION:  # files that the agent goes on adding to, so the user must decide
                pending.set_owner(session, Owner.UNSURE if disown else Owner.THIS)
            elif disown and session not in unsent:
                pending.set_owner(session, Owner.OTHER)
    _drop_ref(clone, not unsent)
    clone.repo.write_config("--unset-all", JOINED_SETTING)
    clone.reload()
    clone.record.projects.clear()
    registry.save(clone.folder, clone.record)


def _drop_ref(clone: Clone, is_all_sent: bool) -> None:
    """Part a clone from its project's ref. A vault with unsent segments is put where no other set-up will send it."""
    repo = clone.repo
    if not is_all_sent:
        _rename_ref(repo, layout.VAULT_REF, _kept(clone.remote_ref))
    _delete_refs(repo, TRACKING, layout.VAULT_REF, layout.LATE_REF)
    for name in ("agentsync.remote", "agentsync.ref", ADDRESS, SENT):
        repo.write_config("--unset-all", name, check=False)


def _kept(ref: str) -> str:
    return _KEPT + ref.rpartition("/")[2]


def _rename_ref(repo: Repository, old: str, new: str) -> None:
    if oid := repo.list_refs(old).get(old):
        repo.git.run("update-ref", "--stdin", input=f"update {new} {oid}\ndelete {old}\n".encode())


def _delete_refs(repo: Repository, *prefixes: str) -> None:
    repo.git.run(
        "update-ref", "--stdin", input="".join(f"delete {ref}\n" for ref in repo.list_refs(*prefixes)).encode()
    )
