"""The global set-up's master key, and the key that it gives each project.

The master key's file is on a branch of the session repository. A project's key is derived from the master key and the
name of the project's ref, so it needs no passphrase, is the same on every machine, and opens no other project. It also
gets an ordinary key file under the same passphrase, which names that ref.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.core.layout import TRACKING
from git_agentsync.crypto import keyfile
from git_agentsync.crypto.cipher import DataKey
from git_agentsync.crypto.keyfile import WrappingKey
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import EMPTY_TREE, Git
from git_agentsync.git.objects import Packer
from git_agentsync.git.remote import Network, PushRejected, RefChange, RefConflict, Remote
from git_agentsync.git.repository import Repository
from git_agentsync.git.urls import redact_url
from git_agentsync.install import keys
from git_agentsync.install.remote import OUR_REFS
from git_agentsync.state import global_setup
from git_agentsync.state.clone import Clone
from git_agentsync.state.global_setup import GlobalSetup
from git_agentsync.state.report import Report
from git_agentsync.sync.workspace import opened
from git_agentsync.util import fs
from git_agentsync.util.clock import NO_DEADLINE, Deadline

BRANCH = "refs/heads/agentsync-keys"  # every server takes a branch


@contextmanager
def scratch_repository() -> Iterator[Repository]:
    fs.make_directory(global_setup.folder().parent)
    with tempfile.TemporaryDirectory(dir=global_setup.folder().parent, ignore_cleanup_errors=True) as folder:
        Git(folder).run("init", "-q", "--template=", "--object-format=sha1")
        repo = Repository(folder)
        try:
            yield repo
        finally:
            repo.objects.close()


class MasterKey:
    """Reads the session repository at once. Each method changes `setup`, and leaves saving it to the caller."""

    def __init__(self, scratch: Repository, setup: GlobalSetup) -> None:
        self._repo, self._setup = scratch, setup
        self._remote = Remote(Network(scratch.git, Path(scratch.git_dir), NO_DEADLINE), setup.remote)
        self.refs = self._remote.list_refs(*OUR_REFS)
        if BRANCH in self.refs:
            self._remote.fetch([f"+{BRANCH}:{TRACKING}keys"])
            self.refs[BRANCH] = scratch.list_refs(TRACKING)[f"{TRACKING}keys"]
        files, unusable = keys.find(scratch, None)
        self.file = next((file for file in files if file.fields.ref == BRANCH), None)
        if BRANCH in self.refs and not self.file:
            hint = "restore the branch agentsync-keys there, or choose another repository"
            raise next(
                iter(unusable), AgentsyncError(f"{redact_url(setup.remote)} has lost the master key's file", hint)
            )

    @property
    def is_held(self) -> bool:
        return bool(self.file and self._setup.secrets and self.file.is_signed_by(DataKey(self._setup.secrets[0])))

    def unlock(self, attempts: Iterable[str]) -> None:
        """Take the master key. `attempts` is not started if this machine has it already."""
        if not self.file:
            raise AgentsyncError(
                f"{redact_url(self._setup.remote)} has no global set-up",
                "check the URL; on the first machine, run `git agentsync init -g --remote URL FOLDER`",
            )
        self._setup.tip = self.refs[BRANCH]
        if self.is_held:
            return None
        for passphrase in attempts:
            if found := self.file.unwrap(wrapping := self.file.derive_wrapping_key(passphrase)):
                return self._keep(found, wrapping)
        raise AgentsyncError("wrong passphrase", "nothing was changed; try again, with the latest passphrase")

    def create(self, passphrase: str) -> None:
        """Make a master key, which replaces any that this machine has, and push its file."""
        if self.file and self.file.open(passphrase):
            raise AgentsyncError(
                "the new passphrase is the present one",
                "nothing was changed; choose another (scripts give it in AGENTSYNC_NEW_PASSPHRASE)",
            )
        key, wrapping, base = DataKey(os.urandom(32)), WrappingKey.generate(passphrase), self.refs.get(BRANCH)
        earlier: dict[DataKey, list[str]] = {DataKey(secret): [] for secret in self._setup.secrets}
        data = keyfile.create_key_file(key, wrapping, key.id, self._repo.get_setting("user.email"), earlier, ref=BRANCH)
        packer, removed = Packer(self._repo.git), [layout.get_key_path(self.file.id)] if self.file else []
        commit = packer.commit(None, base, EMPTY_TREE, {layout.get_key_path(key.id): packer.add(data)}, removed)
        try:
            self._remote.push(BRANCH, RefChange(commit, base))
        except (RefConflict, PushRejected) as error:
            reason = error.reason if isinstance(error, PushRejected) else "another machine wrote to it meanwhile"
            raise AgentsyncError(
                f"{redact_url(self._setup.remote)} did not take the key file: {reason}",
                "nothing was changed; try again",
            ) from None
        self._setup.tip = self.refs[BRANCH] = commit
        self._keep([key, *earlier], wrapping)

    def _keep(self, found: list[DataKey], wrapping: WrappingKey) -> None:
        setup = self._setup
        setup.secrets = list(dict.fromkeys([*(key.secret for key in found), *setup.secrets]))
        setup.salt, setup.wrapping = wrapping.salt, wrapping.secret


def _project_key(master: bytes, ref: str) -> DataKey:
    return DataKey(bytes.fromhex(DataKey(master).sign("project", ref.encode())))


def has_present_key(clone: Clone, setup: GlobalSetup) -> bool:
    return _project_key(setup.secrets[0], clone.remote_ref).id in clone.keyring.secrets


def give_keys(clone: Clone, setup: GlobalSetup, report: Report, deadline: Deadline = NO_DEADLINE) -> None:
    """Open a project's keys. If it has none under the present master key, make it, and retire the others."""
    ref, files = clone.remote_ref, keys.find(clone.repo, clone.remote_name)[0]
    derived = [_project_key(secret, ref) for secret in setup.secrets]
    found = [
        (file, [key, *(old for old in derived if old.id in file.fields.retires)])
        for file in files
        for key in derived
        if file.is_signed_by(key) and key.id not in clone.keyring.secrets
    ]
    if found:
        with opened(clone, report, timeout=deadline.remaining_seconds, deadline=deadline) as workspace:
            keys.adopt(clone.keyring, workspace.vault, found, files)
    if derived[0].id not in clone.keyring.secrets:
        with opened(clone, report, timeout=deadline.remaining_seconds, deadline=deadline) as workspace:
            wrapping, email = WrappingKey(setup.salt, setup.wrapping), clone.repo.get_setting("user.email")
            keys.create(clone.keyring, workspace.vault, wrapping, email, files, derived[0], ref)
    if clone.keyring.is_suspended:
        with opened(
            clone, report, timeout=deadline.remaining_seconds, deadline=deadline
        ):  # takes in the new key file, which retires the old key
            clone.keyring.set_suspended(False)
