"""Find the clone around a folder, and bring its state up to date if it was copied or set up by an earlier release."""

import os
from contextlib import suppress
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.git.repository import NoRepository, Repository
from git_agentsync.install import config
from git_agentsync.state import hookfiles, registry
from git_agentsync.state.clone import Clone
from git_agentsync.sync import ignore_rules
from git_agentsync.util import fs
lazy from git_agentsync.install.upgrade import upgrade


def open_clone(folder: str | Path = ".", repo: Repository | None = None) -> Clone:
    clone = Clone(repo or Repository(folder))
    if clone.hook_files.are_outdated():
        upgrade(clone)
    elif clone.folder.is_dir() and _is_copy(clone):
        _separate(clone)
    return clone


def upgrade_notes(clone: Clone) -> list[str]:
    """Return, once, what the user of an upgraded clone must know if its commits used to get sessions.

    The upgrade itself cannot say it, since it often runs where nobody reads: in the filter, for an editor or a prompt.
    """
    if not clone.hook_files.read(hookfiles.UPGRADED):
        return []
    clone.hook_files.set_flag(hookfiles.UPGRADED, False)
    repo, key_ids = clone.repo, clone.keyring.secrets
    key_files = (
        f"{tip}:{layout.get_key_path(each)}" for tip in repo.list_refs("refs/heads").values() for each in key_ids
    )
    if ignore_rules.commits_carry(repo.root, key_ids) or not any(map(repo.objects.get_info, key_files)):
        return []
    return [
        "sessions now travel on their ref, and commits no longer get them unasked",
        "to keep them coming, run `git agentsync init --commits`",
        f"to take them out of the branch, run `git rm -r {layout.SESSIONS}` and commit",
    ]


def all_clones() -> list[Clone]:
    """Return each of the user's clones that is unlocked, and still where it was last used."""
    found = []
    for folder, record in registry.all_clones():
        checkouts = (path for path, stay in record.folders.items() if not stay.until and os.path.isdir(path))
        if registry.exists(folder, record) and (checkout := next(checkouts, None)):
            with suppress(NoRepository):
                found.append(Clone(Repository(checkout)))
    return [clone for clone in found if clone.keyring]


def _is_copy(clone: Clone) -> bool:
    """Tell whether the clone whose id this one has is still in its own place."""
    place = clone.record.place
    is_elsewhere = place != str(clone.repo.common_dir) and registry.exists(clone.folder, clone.record)
    return is_elsewhere and not os.path.samefile(place, clone.repo.common_dir)


def _separate(clone: Clone) -> None:
    """Give a copy of a clone a state of its own, with the same keys."""
    original = clone.folder
    clone.hook_files.write(hookfiles.PLACES, [])
    clone.register(renew=True)
    for name in ("keyring.json", "retired.json"):
        if (original / name).exists():
            fs.write_file(clone.folder / name, fs.read_file(original / name), durable=True)
    clone.reload()
    config.repair(clone)
