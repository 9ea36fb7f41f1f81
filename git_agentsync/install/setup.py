"""Set a clone up with a key, new or existing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from git_agentsync.core import layout
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import join_with_nul
from git_agentsync.git.remote import Unreachable
from git_agentsync.git.repository import Repository
from git_agentsync.install import config, keys, remote
from git_agentsync.sessions.remove import renew_tombstones
from git_agentsync.state import hookfiles
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import destinations
from git_agentsync.state.pending import PushState
from git_agentsync.state.report import Report
from git_agentsync.state.tracking import prepare_fetch
from git_agentsync.sync import worktree
from git_agentsync.sync.workspace import opened
from git_agentsync.util.clock import NO_DEADLINE, Deadline, get_time_ms
from git_agentsync.vault.git_vault import GitVault


class Questions(Protocol):
    """What setting up may ask the user. No lock is held meanwhile."""

    def attempts(self, required: bool) -> Iterator[str]:
        """Yield the passphrase, again after a wrong one if someone can be asked. If not `required`, perhaps never."""

    def new_passphrase(self) -> str: ...

    def is_same_project(self, difference: str) -> bool: ...


class Setup:
    """Looks at the repository and its remote first. Nothing is written until the passphrase has been accepted."""

    def __init__(
        self, clone: Clone, report: Report, questions: Questions, name: str | None = None, own_ref: bool = False
    ) -> None:
        self._clone, self._report, self._questions = clone, report, questions
        self._settings: dict[str, str] = {}
        self._unreachable: Unreachable | None = None
        repo = clone.repo
        repo.require_supported()
        if name:
            name = remote.resolve(clone, name)
            refs = partial(remote.connect(clone, name).list_refs, *remote.OUR_REFS)
            ref = remote.choose_ref(clone, name, refs, own_ref, questions.is_same_project)
            self._settings = {"agentsync.remote": name, "agentsync.ref": ref}
            repo.config |= {setting: [value] for setting, value in self._settings.items()}
        for destination in destinations(clone)[:1]:
            prepare_fetch(clone)
            try:
                remote.connect(clone, destination.name).fetch(destination.refspecs)
            except Unreachable as error:
                self._unreachable = error
                report.notes.append(f"{error.cause}; going on with what this clone has")
        files, self._unusable = keys.find(repo, clone.remote_name)
        self._files = [file for file in files if file.fields.ref in ("", clone.remote_ref)]
        if len(self._files) < len(files):
            self._unusable.append(remote.swapped(clone.remote_ref))

    @property
    def has_global_key(self) -> bool:
        return any(file.fields.ref and file.id in self._clone.keyring.usable_ids for file in self._files)

    @property
    def keys_exist(self) -> bool:
        return bool(self._files or self._unusable)

    def unlock(self) -> None:
        """Take the keys from the user's other clones, and ask for the passphrase only if that is not enough."""
        clone, files = self._clone, self._files
        if not files:
            raise (self._unusable[0] if self._unusable else self._unreachable) or AgentsyncError(
                "this repository has no agentsync key",
                "push from the machine where you ran `init`; if sessions go to another repository, add `--remote URL`",
            )
        found = keys.try_keyrings(files, clone.folder)
        held = {key.id for _, each in found for key in each} | clone.keyring.secrets.keys()
        closed = [file for file in files if file.id not in held and not clone.keyring.is_retired(file.id)]
        email = clone.repo.get_setting("user.email")
        required = not held or any(
            file.matches_email_hint(email) or held & file.fields.retires.keys() for file in closed
        )
        # Someone who unlocks a second time may have a passphrase that they share with a teammate.
        if required or (closed and clone.keyring):
            found += self._ask(required)
        self._install(lambda vault: keys.adopt(clone.keyring, vault, found, files))

    def create(self) -> None:
        clone, passphrase, had_key = self._clone, self._questions.new_passphrase(), bool(self._clone.keyring.usable_ids)
        if keys.try_passphrase([file for file in self._files if file.id in clone.keyring.secrets], passphrase):
            raise AgentsyncError(
                "the new passphrase is one that this repository already has",
                "nothing was changed; choose another (scripts give it in AGENTSYNC_NEW_PASSPHRASE)",
            )

        def create(vault: GitVault) -> None:
            if had_key:
                clone.keyring.get_current_id()  # a key that was retired meanwhile cannot name a successor
            keys.create(clone.keyring, vault, passphrase, clone.repo.get_setting("user.email"), self._files)

        self._install(create)

    def refresh(self) -> None:
        self._install(lambda vault: None)

    def _ask(self, required: bool) -> keys.Opened:
        for passphrase in self._questions.attempts(required):
            if found := keys.try_passphrase(self._files, passphrase):
                return found
        if not required:
            return []
        raise AgentsyncError(
            "wrong passphrase: it opens no key of this repository"
            + "".join(f"; {each.cause}" for each in self._unusable[:1]),
            "nothing was changed; try again, or start with a key of your own: `git agentsync init --new-key`",
        )

    def _install(self, open_keys: Callable[[GitVault], object]) -> None:
        clone = self._clone
        for name, value in self._settings.items():
            clone.repo.write_config(name, value)
        clone.register()
        with opened(clone, self._report) as workspace:
            config.repair(clone)
            open_keys(workspace.vault)
            for each in () if self._unreachable else destinations(clone)[:1]:
                if workspace.pending.push_state(each.tracking).target != each.target:
                    workspace.pending.set_push_state(each.tracking, PushState(each.target, get_time_ms()))
        activate(clone, self._report)


def activate(clone: Clone, report: Report, deadline: Deadline = NO_DEADLINE) -> None:
    """Put a clone's new keys to use, and import."""
    clone.hook_files.set_flag(hookfiles.JOINING, False)
    with opened(clone, report, timeout=deadline.remaining_seconds, deadline=deadline) as workspace:
        config.repair(clone, thorough=False)  # the hooks learn of the keys
        renew_tombstones(workspace.vault, workspace.user.forgotten, workspace.pending.change_tokens())
        for checkout in worktree.checkouts(clone.repo):
            _open_own_files(checkout)
            worktree.refresh(checkout, unlocked=True)
        if clone.is_active:
            workspace.importer.run(deadline=deadline, timeout=deadline.remaining_seconds)


def _open_own_files(repo: Repository) -> None:
    """Decrypt what the user keeps under our folder, which git would see no reason to write again."""
    names = (
        name
        for name in repo.git.read_fields("ls-files", "-z", layout.SYNC_DIRECTORY)
        if not layout.parse_segment_name(name)
    )
    files = {name: path for name in names if (path := repo.root / name).is_file() and path.resolve() == path}
    if sealed := [name for name, path in files.items() if worktree.is_sealed(path)]:
        for name in sealed:
            files[name].unlink()
        repo.git.run("checkout-index", "-u", "-z", "--stdin", input=join_with_nul(sealed))
