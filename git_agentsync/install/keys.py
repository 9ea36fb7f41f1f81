"""Find, open, make and replace a repository's keys."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.crypto import keyfile
from git_agentsync.crypto.cipher import DataKey
from git_agentsync.crypto.keyfile import KeyFile, WrappingKey
from git_agentsync.crypto.keyring import Keyring
from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.git.repository import Repository
from git_agentsync.state import registry
from git_agentsync.state.registry import CloneRecord
from git_agentsync.vault.git_vault import GitVault
from git_agentsync.vault.ref import list_source_refs, list_source_trees

Opened = list[tuple[KeyFile, list[DataKey]]]  # each file with its own key, and then the earlier ones
_MOST_TRIED = 64


def find(repo: Repository, remote: str | None) -> tuple[list[KeyFile], list[AgentsyncError]]:
    """Return every version of every key file in reach, this user's first, and why any others cannot be used."""
    blobs = {}
    folders = (
        repo.objects.get_info(f"{tree}:keys")
        for tree in list_source_trees(repo, list_source_refs(repo, remote).values())
    )
    for folder in {info.oid for info in folders if info and info.type == "tree"}:
        for entry in repo.git.read_fields("ls-tree", "-z", "--long", folder):
            meta, _, name = entry.partition("\t")
            _, kind, oid, length = meta.split()
            if kind == "blob" and layout.parse_key_id(f"{layout.KEYS}/{name}"):
                blobs[oid] = name, int(length)
    files, errors = [], []
    for oid, (name, size) in blobs.items():
        try:
            if size > layout.MAX_KEY_FILE:
                raise Damaged("it is too large")
            files.append(KeyFile(repo.objects.read(oid) or b""))
        except AgentsyncError as error:
            errors.append(AgentsyncError(f"{layout.KEYS}/{name} cannot be used: {error.cause}", error.hint))
    email = repo.get_setting("user.email")
    return sorted(files, key=lambda file: (not file.matches_email_hint(email), file.id)), errors


def try_passphrase(files: list[KeyFile], passphrase: str) -> Opened:
    return [(file, keys) for file in files[:_MOST_TRIED] if (keys := file.open(passphrase))]


def other_keyrings(own_folder: Path) -> Iterable[tuple[Path, CloneRecord, Keyring]]:
    """Yield the keyring of each of the user's other clones, deleted ones included."""
    for folder, record in registry.all_clones():
        with suppress(Damaged):
            if folder != own_folder and (keyring := Keyring(folder)):
                yield folder, record, keyring


def try_keyrings(files: list[KeyFile], own_folder: Path) -> Opened:
    """Return the keys of these files that another clone on this machine has open, and that are not retired there."""
    opened = []
    for _, _, keyring in other_keyrings(own_folder):
        for file in files:
            if file.id in keyring.usable_ids and (key := keyring.get(file.id)) and file.is_signed_by(key):
                opened.append((file, [key, *filter(None, map(keyring.get, file.fields.retires))]))
    return opened


def adopt(keyring: Keyring, vault: GitVault, opened: Opened, files: list[KeyFile]) -> None:
    """Keep these keys, and have every blob and session looked at again with them."""
    vault.ref.invalidate_catalog()
    for file, keys in opened:
        keyring.add(keys, file.fields.project)
    for file in files:
        keyring.record_retirements(file)


def create(
    keyring: Keyring,
    vault: GitVault,
    passphrase: str | WrappingKey,
    email: str,
    files: list[KeyFile],
    derived: DataKey | None = None,
    ref: str = "",
) -> None:
    """Make a data key, or take one. It succeeds all that are open here, and gives up this user's that are not."""
    key = derived or DataKey(os.urandom(32))
    earlier = {
        old: vault.catalog.list_segments_by_key(old.id) for old in filter(None, map(keyring.get, keyring.secrets))
    }
    locked = {file.id for file in files if file.matches_email_hint(email)}
    lost = (keyring.abandoned if keyring else locked) - keyring.secrets.keys()
    project = min(keyring.projects.values(), default=key.id if derived else os.urandom(8).hex())
    data = keyfile.create_key_file(key, passphrase, project, email, earlier, lost, ref)
    # The file is in git before the key is used, so that nothing is ever written that only this clone could read.
    vault.ref.add_key_file(key.id, data)
    adopt(keyring, vault, [(file := KeyFile(data), [key])], [*files, file])
