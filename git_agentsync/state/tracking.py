"""Copy what the user's `git fetch` brought into our tracking refs.

A fetch fails with "cannot lock ref" if another process updates one of its refs meanwhile. So git's own fetch writes
only under `FETCHED`, and our fetches and pushes write only the tracking refs. A ref under `FETCHED` is newer than its
tracking ref exactly if it has changed since it was last copied.
"""

from collections.abc import Callable

from git_agentsync.core.layout import FETCHED, TRACKING
from git_agentsync.errors import AgentsyncError
from git_agentsync.state import hookfiles
from git_agentsync.state.clone import Clone


def merge_fetched_refs(clone: Clone, refs: dict[str, str], read_only: bool = False) -> dict[str, str]:
    """Return `refs` with each changed ref under `FETCHED` in place of its tracking ref, and without the others there.

    Unless `read_only`, also update the tracking refs in git.
    """
    fetched = {ref: oid for ref, oid in refs.items() if ref.startswith(FETCHED)}
    copied = _read_copied(clone)
    changed = () if clone.is_separate else {ref for ref, _ in fetched.items() ^ copied.items()}
    updates = {TRACKING + ref.removeprefix(FETCHED): fetched.get(ref, "") for ref in changed}
    if fetched != copied and not read_only and _update_refs(clone, updates, refs):
        _write_copied(clone, fetched)
    return {ref: oid for ref, oid in (refs | updates).items() if oid and ref not in fetched}


def prepare_fetch(clone: Clone) -> None:
    """Call before a fetch of ours, so that an older fetch of the user's cannot later replace its result."""
    if not clone.is_separate:
        merge_fetched_refs(clone, clone.repo.list_refs(TRACKING))


def delete_fetched_refs(clone: Clone, is_obsolete: Callable[[str], bool]) -> None:
    """Delete each ref under `FETCHED` that is behind its tracking ref and whose commit `is_obsolete`.

    This is the only write of ours there. Without it a forgotten segment would stay reachable, and a mirror push would
    send it again.
    """
    copied = _read_copied(clone)
    obsolete = {
        ref: ""
        for ref, oid in copied.items()
        if oid != clone.repo.objects.resolve_oid(TRACKING + ref.removeprefix(FETCHED)) and is_obsolete(oid)
    }
    if obsolete and _update_refs(clone, obsolete, copied):
        _write_copied(clone, {ref: oid for ref, oid in copied.items() if ref not in obsolete})


def _read_copied(clone: Clone) -> dict[str, str]:
    return {ref: oid for ref, _, oid in (line.partition(" ") for line in clone.hook_files.read(hookfiles.FETCHED))}


def _write_copied(clone: Clone, refs: dict[str, str]) -> None:
    clone.hook_files.write(hookfiles.FETCHED, (f"{ref} {oid}" for ref, oid in refs.items()))


def _update_refs(clone: Clone, updates: dict[str, str], current: dict[str, str]) -> bool:
    """Apply `updates`, in which an empty object id deletes. Return False if a concurrent fetch of ours holds a ref."""
    commands = "".join(
        f"update {ref} {oid}\n" if oid else f"delete {ref}\n"
        for ref, oid in updates.items()
        if oid != current.get(ref, "")
    )
    try:
        if commands:
            clone.repo.git.run("update-ref", "--stdin", input=commands.encode())
    except AgentsyncError:
        return False
    return True
