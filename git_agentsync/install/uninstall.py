"""Lock a clone, or take the tool out of it."""

from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.repository import Repository
from git_agentsync.install import config, hooks, keys
from git_agentsync.state import registry
from git_agentsync.state.clone import Clone
from git_agentsync.sync import worktree
from git_agentsync.util.lock import hold_lock


def close(clone: Clone, lock_only: bool) -> list[str]:
    """Forget the keys and leave only ciphertext; unless `lock_only`, also remove the hooks and the filter.

    Return the checkouts of the user's other clones that still have one of the keys.
    """
    config.repair(clone, thorough=False)
    with hold_lock(clone.hook_files.folder / "lock"):
        checkouts = worktree.checkouts(clone.repo) if clone.keyring else []
        # A copy lists the original's linked worktrees.
        checkouts = [checkout for checkout in checkouts if checkout.common_dir.samefile(clone.repo.common_dir)]
        for path in [path for checkout in checkouts for path in _own_files(checkout)]:
            path.unlink()
    clone.repo.objects.close()
    hooks.remove(clone.repo, "lock" if lock_only else "")
    holders = []
    for folder, record, keyring in keys.other_keyrings(clone.folder):
        if keyring.secrets.keys() & clone.keyring.secrets.keys():
            if registry.exists(folder, record):
                holders.append(next((path for path, stay in record.folders.items() if not stay.until), record.place))
            else:
                registry.forget_keys(folder)
    return holders


def _own_files(repo: Repository) -> list[Path]:
    """Return what the user keeps under our folder. It is checked out again as ciphertext, so it must be in git."""
    others = repo.git.read_fields("ls-files", "-z", "--others", "--modified", layout.SYNC_DIRECTORY)
    if unsaved := [name for name in others if not layout.parse_segment_name(name) and (repo.root / name).exists()]:
        raise AgentsyncError(
            f"{repo.root / unsaved[0]} has content that is not in git",
            "`git add` it or move it away; nothing was changed",
        )
    tracked = repo.git.read_fields("ls-files", "-z", layout.SYNC_DIRECTORY)
    own = (
        repo.root / name for name in tracked if not layout.parse_segment_name(name) and not layout.parse_key_id(name)
    )
    return [path for path in own if path.is_file()]
