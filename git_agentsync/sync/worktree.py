"""Keep the segment files of a working tree right: readable or sealed as the project allows, and guarded.

libgit2 runs no filter, so its "stage all" would store a readable segment as soon as the file was touched. Marking
segments assume-unchanged stops that. Git, though, will not remove a marked file that it has not seen since the file was
touched or copied, so such a file is written again from its blob.
"""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.git.command import join_with_nul
from git_agentsync.git.commits import set_index_entries
from git_agentsync.git.objects import list_changes
from git_agentsync.git.repository import Repository
from git_agentsync.state import hookfiles
from git_agentsync.sync import packaging
from git_agentsync.util import fs


def checkouts(repo: Repository) -> list[Repository]:
    """Return the checkouts that have our folder."""
    roots = [Path(root) for root in repo.worktrees if Path(root, layout.SYNC_DIRECTORY).is_dir()]
    return [repo if root == repo.root else Repository(root) for root in roots]


def put(repo: Repository, entries: Mapping[str, str]) -> None:
    """Set index entries under `.agent_sync/` to these blobs. An empty one removes the entry and its file.

    New entries are marked, so that git does not miss their files until `refresh` writes them.
    """
    if not entries:
        return
    is_sparse = repo.get_flag("core.sparsecheckout")
    set_index_entries(repo, entries, assume_unchanged=not is_sparse)
    if is_sparse:
        _update_index(repo, "--skip-worktree", [path for path, oid in entries.items() if oid])
    for path, oid in entries.items():
        if not oid or layout.parse_segment_name(
            path
        ):  # git would take a file that it has not written for a changed one
            _delete(repo.root / path)


def refresh(repo: Repository, unlocked: bool) -> str:
    """Write, open or seal, and mark the files. Return why they are sealed, if the clone is unlocked and they are."""
    folder, note = repo.root / layout.SYNC_DIRECTORY, repo.git_dir / hookfiles.GUARDED
    if folder.is_symlink() or (repo.git_dir / "index.lock").exists() or not _settle_staged(repo):
        return ""
    flags = {
        entry[2:]: entry[0] for entry in repo.git.read_fields("ls-files", "-z", "-v", layout.SESSIONS, layout.KEYS)
    }
    segments = {path: flag == "h" for path, flag in flags.items() if flag in "hH" and layout.parse_segment_name(path)}
    key_files = [path for path, flag in flags.items() if flag == "h" and layout.parse_key_id(path)]
    obstacle = packaging.obstacle(repo.git, repo.root) if unlocked else ""
    readable = unlocked and not obstacle
    state = os.fsencode(f"{repo.root.as_posix()}\n{'readable' if readable else 'sealed'}\n")
    checked = note.stat().st_mtime_ns if fs.read_file(note) == state else 0
    outdated = [path for path, marked in segments.items() if _is_outdated(repo.root / path, marked, readable, checked)]
    if outdated or key_files:
        for path in outdated:
            _delete(repo.root / path)
        repo.git.run("checkout-index", "-f", "-u", "-z", "--stdin", input=join_with_nul([*outdated, *key_files]))
    wrong = [path for path, marked in segments.items() if marked != readable and (repo.root / path).exists()]
    _update_index(repo, "--assume-unchanged", wrong if readable else [])
    _update_index(repo, "--no-assume-unchanged", key_files if readable else [*wrong, *key_files])
    if not readable:  # `git reset` leaves untracked copies of what the vault has
        for file in readable_segments(repo.root):
            if file.relative_to(repo.root).as_posix() not in flags:
                _delete(file)
    if folder.is_dir():
        folder.chmod(0o700)
    fs.write_file(note, state)
    return obstacle


def readable_segments(root: Path) -> list[Path]:
    files = (root / layout.SESSIONS).glob("*/*.jsonl")
    return [
        file for file in files if layout.parse_segment_name(file.relative_to(root).as_posix()) and not is_sealed(file)
    ]


def is_sealed(file: Path) -> bool:
    with file.open("rb") as stream:
        return layout.is_encrypted(stream.read(len(layout.BLOB_MAGIC)))


def _is_outdated(file: Path, marked: bool, readable: bool, checked: int) -> bool:
    """Tell whether a file is missing, was touched since the last check, or is in the wrong form."""
    if not file.is_file():
        return marked
    status = file.stat()
    return max(status.st_ctime_ns, status.st_mtime_ns) > checked and (marked or is_sealed(file) == readable)


def _settle_staged(repo: Repository) -> bool:
    """Unstage what `pre-commit` staged for a commit that was given up, once the user's own changes are unstaged too.

    Return False while those are still staged. The files are written only after the commit, so no linter meets them.
    """
    note = repo.git_dir / hookfiles.STAGED
    if not note.exists():
        return True
    staged = [
        each.path
        for each in list_changes(repo.git, "diff-index", "--cached", "--ita-invisible-in-index", repo.resolve_head())
    ]
    ours = set(note.read_text(encoding="ascii").split()).intersection(staged)
    if ours and len(ours) < len(staged):
        return False
    put(repo, dict.fromkeys(ours, ""))
    note.unlink()
    return True


def _update_index(repo: Repository, option: str, paths: Collection[str]) -> None:
    if paths:
        repo.git.run("update-index", option, "-z", "--stdin", input=join_with_nul(paths))


def _delete(file: Path) -> None:
    if file.parent.resolve() == file.parent:  # never through a link that a commit has brought
        file.unlink(missing_ok=True)
