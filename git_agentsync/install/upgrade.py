"""Move the state that release 1.0 kept in the git directory to the user's folder."""

import json
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.core.session import SyncState
from git_agentsync.install import config
from git_agentsync.state import hookfiles, registry
from git_agentsync.state.clone import Clone
from git_agentsync.state.pending import Owner, Pending
from git_agentsync.state.registry import Stay
from git_agentsync.state.report import Report
from git_agentsync.util import fs
from git_agentsync.util.clock import get_time_ms
from git_agentsync.util.lock import hold_lock


def upgrade(clone: Clone) -> None:
    """Copy the state, switch the hooks over, and only then delete the original. A run that is killed is repeated."""
    files, old = clone.hook_files, clone.hook_files.folder
    with hold_lock(old / "lock"):
        if files.are_outdated():  # or another run was first
            clone.register()
            _copy_state(clone)
            has_files = any(Path(root, layout.SESSIONS).is_dir() for root in clone.repo.worktrees)
            files.set_flag(hookfiles.READABLE, has_files and bool(clone.keyring))
            files.set_flag(hookfiles.UPGRADED, True)
            config.repair(clone)
            shutil.rmtree(old / "cache", ignore_errors=True)
            files.write(hookfiles.WAITING, [hookfiles.ANY_TIME])
            for cache in (hookfiles.user_folder() / "cache").glob("*.json"):
                cache.unlink(missing_ok=True)
            for git_dir in (clone.repo.common_dir, *clone.repo.common_dir.glob("worktrees/*")):
                with suppress(FileNotFoundError):
                    (git_dir / "agentsync-riding").replace(git_dir / hookfiles.STAGED)
                for name in ("agentsync-tended", "agentsync-touched"):
                    (git_dir / name).unlink(missing_ok=True)
            for name in ("keyring.json", "retired.json", "cutoff"):
                (old / name).unlink(missing_ok=True)
    clone.reload()


def _copy_state(clone: Clone) -> None:
    old = clone.hook_files.folder
    for name in ("keyring.json", "retired.json"):
        if data := fs.read_file(old / name):
            fs.write_file(clone.folder / name, data, durable=True)
    clone.reload()
    clone.record.cutoff = int(fs.read_file(old / "cutoff") or clone.record.cutoff)
    clone.record.folders |= {folder: Stay(get_time_ms()) for folder in clone.repo.worktrees}
    with closing(Pending(clone.folder / "state.db", Report())) as pending:
        with suppress(sqlite3.Error, ValueError):  # it was a cache, and may be missing or damaged
            _read_cache(old / "cache/cache.db", clone, pending)
        pending.commit()
    registry.save(clone.folder, clone.record)


def _read_cache(path: Path, clone: Clone, pending: Pending) -> None:
    """Keep what only the cache knew: what each session had applied, what awaits an index, and where the clone was."""
    if not path.exists():
        return
    with closing(sqlite3.connect(path)) as db:
        for agent, id, progress in db.execute("SELECT agent, id, progress FROM session"):
            fields = json.loads(progress)
            state = SyncState(applied=set(fields.get("held", ())), incomplete=fields.get("behind", False))
            pending.set_state((agent, id), state)
            pending.set_owner((agent, id), Owner.THIS)
        for (subject,) in db.execute("SELECT subject FROM notice WHERE subject LIKE 'finish %'"):
            agent, _, id = subject.removeprefix("finish ").partition("/")
            pending.set_unindexed([(agent, id)], True)
        for (place,) in db.execute("SELECT value FROM meta WHERE name = 'place'"):
            if (git_dir := Path(os.fsdecode(bytes.fromhex(place)))).name == ".git":
                clone.record.folders.setdefault(str(git_dir.parent), Stay(get_time_ms()))
