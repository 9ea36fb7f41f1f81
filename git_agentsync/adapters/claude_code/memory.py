"""Read and write the project's memory directory, which is synced as a session with files and no conversation."""

from collections.abc import Generator
from pathlib import Path

from msgspec import Struct, field

from git_agentsync.adapters.claude_code.store import get_memory_session, list_memory_files
from git_agentsync.adapters.common.placement import Placement
from git_agentsync.adapters.common.records import FILES, digest_of, file_content, side_files
from git_agentsync.adapters.common.transaction import Change
from git_agentsync.adapters.jsonl.lines import load_cursor
from git_agentsync.core.documents import make_deletion
from git_agentsync.core.model import DELETED, Record
from git_agentsync.core.session import Cursor, End, LocalSession, Reading, Update, Written
from git_agentsync.errors import AgentsyncError, ConcurrentWrite, Deferred
from git_agentsync.util.fs import get_inode_id
from git_agentsync.util.watch import get_change_token


class _Snapshot(Struct):
    """The cursor: the files as they were last read or written, by relative path."""

    tokens: dict[str, str]
    digests: dict[str, str] = field(default_factory=dict)
    inode_id: str = ""  # of the directory


def read_memory(session: LocalSession, cursor: Cursor) -> Reading:
    directory = Path(session.location)
    snapshot = load_cursor(cursor, _Snapshot)
    if tokens := load_cursor(cursor, dict[str, str]):  # the cursor of releases up to 2.0
        snapshot = _Snapshot(tokens)
    paths = list_memory_files(directory, include_copies=True)
    is_reset = snapshot is not None and _is_reset(directory, paths, snapshot)
    if snapshot is None or is_reset:
        snapshot = _Snapshot({})
    return Reading(not snapshot.inode_id, _read_changes(directory, paths, snapshot, is_reset))


def _is_reset(directory: Path, paths: dict[str, Path], snapshot: _Snapshot) -> bool:
    """Return whether `directory` was replaced, or lost several files and is empty. Neither counts as a deletion."""
    if any(snapshot.tokens.get(name) == get_change_token(path.lstat()) for name, path in paths.items()):
        return False
    if not snapshot.inode_id:
        return not snapshot.tokens.keys() <= paths.keys()
    return snapshot.inode_id != get_inode_id(directory) or (not paths and len(snapshot.tokens) > 1)


def _read_changes(
    directory: Path, paths: dict[str, Path], snapshot: _Snapshot, is_reset: bool
) -> Generator[Record, None, End]:
    files = list_memory_files(directory)
    skipped = [
        AgentsyncError(f"{path} is left out: it looks like a file-sync tool's conflict copy", "rename or delete it")
        for name, path in paths.items()
        if name not in files
    ]
    tokens, digests = {}, {}
    symlink_prefixes = tuple(f"{name}/" for name, path in paths.items() if path.is_symlink())
    for name, token in snapshot.tokens.items():
        # A file below a directory that has become a symlink is not listed, but does not count as deleted.
        if name in paths or name.startswith(symlink_prefixes):
            digests[name] = snapshot.digests.get(name, "")
            tokens[name] = token if digests[name] else ""
        else:
            yield make_deletion(name)
    for record in side_files(files.items(), tokens, skipped=skipped):
        if digests.get(record.id) != record.digest:
            digests[record.id] = record.digest
            yield record
    return End(_Snapshot(tokens, digests, get_inode_id(directory)), skipped=skipped, is_reset=is_reset)


def write_memory(directory: Path, update: Update, journal: Path) -> Written:
    current_session = get_memory_session(directory, update.place.root)
    snapshot: _Snapshot = read_memory(current_session, update.cursor).end().cursor if current_session else _Snapshot({})
    paths = list_memory_files(directory)
    if paths and update.local is None:
        raise Deferred(f"another project's sessions share {directory.parent}", "rename one of the project directories")
    if update.local and (current_session and current_session.change_token) != update.local.change_token:
        raise ConcurrentWrite
    latest_records = {record.id: record for record in update.records if record.stream == FILES}
    deleted_names = [
        name for name, record in latest_records.items() if record.digest == DELETED and name in snapshot.digests
    ]
    deleted_names = [name for name in deleted_names if name in paths and not paths[name].is_symlink()]
    placement, contents = Placement(), {}
    for name, record in latest_records.items():
        if record.digest != DELETED and placement.path(directory, name):
            content = file_content(record.body)
            if snapshot.digests.get(name) != digest_of(content):
                contents[name] = content
    if contents or deleted_names:
        _require_outside_git(directory)
    with Change(journal) as change:
        for name, content in contents.items():
            with change.write(directory / name) as file:
                file.write(content)
            snapshot.tokens[name], snapshot.digests[name] = "", digest_of(content)
        for name in deleted_names:
            change.remove(paths[name])
            del snapshot.tokens[name], snapshot.digests[name]
        change.commit()
    notes = [_describe_deletions(deleted_names)] if deleted_names else []
    if (session := get_memory_session(directory, update.place.root)) is None:  # every file was skipped or deleted
        session = LocalSession(update.place.id, update.place.root, "", 0, 0, "", str(directory), conversation=False)
        return Written(session, None, notes, placement.left_out)
    snapshot.inode_id = get_inode_id(directory)
    # A deleted file may have blocked the path of a new one. Without a cursor, the next import writes the missing files.
    return Written(session, None if deleted_names and placement.left_out else snapshot, notes, placement.left_out)


def _describe_deletions(names: list[str]) -> str:
    listed = ", ".join(sorted(names)[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
    return f"deleted from memory, as on another machine: {listed}; `git agentsync rollback memory` restores that"


def _require_outside_git(directory: Path) -> None:
    """Raise Deferred if `directory` links into a git working tree, where a modified file makes `git pull` fail."""
    if not (directory.is_symlink() or directory.parent.is_symlink()):
        return
    target = directory.resolve()
    if any((ancestor / ".git").exists() for ancestor in (target, *target.parents)):
        raise Deferred(
            f"{directory} is a link into a git working tree, whose files differ from the synced ones",
            "let git bring the files and run `git agentsync ignore memory`, or replace the link with a directory",
        )
    if directory.is_symlink() and not target.is_dir():
        raise Deferred(
            f"{directory} is a link to a directory that does not exist", "remove the link, or create that directory"
        )
