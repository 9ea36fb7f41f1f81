"""Put whole sessions into the index, under `.agent_sync/`, for `export` and for the commits of `init --commits`."""

import os
from collections.abc import Collection, Iterable

from git_agentsync.core import layout
from git_agentsync.core.model import SessionId
from git_agentsync.git.commits import commit_changes, list_index_entries
from git_agentsync.git.objects import list_changes
from git_agentsync.git.repository import Repository
from git_agentsync.state import hookfiles
from git_agentsync.sync import worktree
from git_agentsync.sync.project import Project
from git_agentsync.sync.stores import Local
from git_agentsync.util import fs
from git_agentsync.util.paths import is_same_directory
from git_agentsync.vault.catalog import NO_SESSION
from git_agentsync.vault.git_vault import GitVault


def branch_is_set_up(repo: Repository, key_ids: Iterable[str]) -> bool:
    """Tell whether the index has the file of one of these keys."""
    return any(repo.objects.get_info(f":0:{layout.get_key_path(key_id)}") for key_id in key_ids)


def is_ordinary_commit(repo: Repository) -> bool:
    """Tell a plain, `-a` or `--amend` commit from a partial one, whose own index would leave the real one dirty."""
    index = os.path.basename(os.environ.get("GIT_INDEX_FILE", "index"))
    return index in ("index", "index.lock") and repo.is_in_checkout


def gained_a_turn(
    repo: Repository, project: Project, vault: GitVault, machine: str, just_exported: Collection[SessionId]
) -> set[SessionId]:
    """Return the sessions that gained a turn in this checkout since its last commit. Imported turns do not count.

    A commit that cannot carry sessions, such as a partial one, leaves their turns to the next on the same branch.
    """
    note = repo.git_dir / hookfiles.COMMITTED
    if note.exists():
        since = note.stat().st_mtime_ns // 1_000_000
        just_exported = just_exported if note.read_bytes() == fs.read_file(repo.git_dir / "HEAD") else ()
    else:
        since = 1000 * int(repo.git.read_text("log", "-1", "--no-show-signature", "--format=%ct", check=False) or 0)

    def has_gained(local: Local) -> bool:
        headers = vault.get_graph(local.id).live.values() if local.session.updated > since else ()
        is_new = local.id in just_exported or any(h.origin.machine == machine and h.updated > since for h in headers)
        return is_new and is_same_directory(project.root_of(local.session.directory), str(repo.root))

    return {local.id for local in project.all_sessions() if local.session.conversation and has_gained(local)}


def sessions_in_index(repo: Repository, vault: GitVault) -> set[SessionId]:
    dead, entries = vault.catalog.list_dead_blobs(), list_index_entries(repo, layout.SESSIONS).items()
    blobs = (vault.catalog.get_trusted_blob(*entry) for entry in entries)
    return {blob.session for blob in blobs if blob} | {dead[entry] for entry in entries if entry in dead}


def stage(repo: Repository, vault: GitVault, sessions: Collection[SessionId], for_hook: bool = False) -> set[SessionId]:
    """Add the segments of these sessions, and our key files, to the index. Return the sessions that it added to."""
    if not sessions:
        return set()
    catalog, staged = vault.catalog, list_index_entries(repo, layout.SYNC_DIRECTORY)
    paths = [
        *catalog.list_key_files(),
        *(layout.get_segment_path(name) for each in sessions for name in vault.get_graph(each).headers),
    ]
    missing = (path for path in paths if not catalog.get_trusted_blob(path, staged.get(path, "")))
    blobs = [blob for path in missing if (blob := vault.ref.get_sendable_blob(path, catalog.get_oid(path)))]
    note = repo.git_dir / hookfiles.STAGED
    if not for_hook:
        note.unlink(missing_ok=True)  # the user has now asked for what is staged
    elif added := [blob.path for blob in blobs if blob.path not in staged]:
        fs.write_file(note, fs.read_file(note) + "".join(f"{path}\n" for path in added).encode())
    worktree.put(repo, {blob.path: blob.oid for blob in blobs})
    return {blob.session for blob in blobs} - {NO_SESSION}


def unstage_dead(repo: Repository, vault: GitVault) -> None:
    """Take the segments that tombstones have removed out of the index."""
    dead = vault.catalog.list_dead_blobs()
    worktree.put(
        repo, {path: "" for path, oid in list_index_entries(repo, layout.SESSIONS).items() if (path, oid) in dead}
    )


def commit_staged(repo: Repository, message: str) -> bool:
    """Commit the staged segments and key files, and nothing else."""
    staged = list_changes(repo.git, "diff-index", "--cached", repo.resolve_head(), "--", layout.SESSIONS, layout.KEYS)
    made = commit_changes(repo, message, {}, {each.path: each.new for each in staged})
    fs.write_file(repo.git_dir / hookfiles.COMMITTED, fs.read_file(repo.git_dir / "HEAD"))
    return made
