"""Edit, stage and commit our own lines and files, and nothing of the user's."""

from collections.abc import Callable, Mapping

from git_agentsync.core import layout
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import GitFailed, join_with_nul
from git_agentsync.git.repository import Repository
from git_agentsync.util import fs

Edit = Callable[[bytes], bytes]


def require_can_commit(repo: Repository) -> None:
    if repo.has_operation_in_progress():
        raise AgentsyncError("a merge, rebase or bisection is under way", "finish or abort it, then try again")
    if not repo.git.run("var", "GIT_COMMITTER_IDENT", check=False):
        raise AgentsyncError("git does not know who you are", "set user.name and user.email, then try again")


def list_index_entries(repo: Repository, directory: str) -> dict[str, str]:
    """Return the blob of each path that the index has under a directory."""
    entries = (entry.partition("\t") for entry in repo.git.read_fields("ls-files", "-z", "--stage", "--", directory))
    return {path: meta.split()[1] for meta, _, path in entries}


def set_index_entries(
    repo: Repository, entries: Mapping[str, str], env: Mapping[str, str] | None = None, assume_unchanged: bool = False
) -> None:
    """Point index entries at these blobs. An empty one removes the entry."""
    others = [path for path in entries if not path.startswith(layout.SYNC_DIRECTORY)]
    staged = (
        repo.git.read_fields("--literal-pathspecs", "ls-files", "-z", "--stage", "--", *others, env=env)
        if others
        else []
    )
    modes = {entry.partition("\t")[2]: entry[:6] for entry in staged}
    lines = (f"{modes.get(path, '100644') if oid else 0} {oid or '0' * 40}\t{path}" for path, oid in entries.items())
    options = ["-c", "core.ignoreStat=true"] if assume_unchanged else []
    repo.git.run(*options, "update-index", "-z", "--index-info", input=join_with_nul(lines), env=env)


def stage_edits(repo: Repository, edits: Mapping[str, Edit]) -> None:
    """Apply `edits` to the working tree and the index separately, so that unstaged changes stay unstaged."""
    set_index_entries(repo, _write_edited_blobs(repo, ":0", edits))
    for name, edit in edits.items():
        path = repo.root / name
        before = fs.read_file(path)
        after = edit(before)
        if after and after != before:
            path.write_bytes(after)
        elif before and not after:
            path.unlink()
    repo.git.run("update-index", "-q", "--ignore-submodules", "--unmerged", "--refresh", check=False)


def commit_changes(repo: Repository, message: str, edits: Mapping[str, Edit], entries: Mapping[str, str]) -> bool:
    """Commit HEAD with only these changes. Return False if there are none."""
    changed = {path: oid for path, oid in entries.items() if (repo.objects.resolve_oid(f"HEAD:{path}") or "") != oid}
    if not (changed := changed | _write_edited_blobs(repo, "HEAD", edits)):
        return False
    index = repo.git_dir / "agentsync-index"
    env = {"GIT_INDEX_FILE": str(index)}
    settings = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", "-c", "core.fsmonitor=false")
    try:
        index.with_suffix(".lock").unlink(missing_ok=True)
        repo.git.run(*settings, "read-tree", repo.resolve_head(), env=env)
        set_index_entries(repo, changed, env)
        tree = repo.git.read_text(*settings, "write-tree", "--missing-ok", env=env)
        parent = repo.objects.resolve_oid("HEAD")
        options = [*(["-p", parent] if parent else []), *(["-S"] if repo.get_flag("commit.gpgsign") else [])]
        commit_id = repo.git.read_text("commit-tree", *options, "-m", message, tree, start_new_session=False)
        repo.git.run("update-ref", "-m", f"commit: {message}", "HEAD", commit_id, parent or "")
    except GitFailed as error:
        raise AgentsyncError(error.cause, "the changes are staged; put that right and commit them yourself") from None
    finally:
        index.unlink(missing_ok=True)
    return True


def _write_edited_blobs(repo: Repository, revision: str, edits: Mapping[str, Edit]) -> dict[str, str]:
    repo.objects.close()  # it reads the index only once
    entries = {}
    for name, edit in edits.items():
        before = repo.objects.read(f"{revision}:{name}") or b""
        if (after := edit(before)) != before:
            entries[name] = repo.git.read_text("hash-object", "-w", "--stdin", input=after) if after else ""
    return entries
