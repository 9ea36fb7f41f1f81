"""The vault's ref, and the source refs and trees that its blobs come from.

The ref is always one commit: what the remote's ref had when it was last fetched, plus what is ours and not there yet,
less what tombstones have removed. Teammates' blobs are only ever carried along from the remote, so that none comes back
after its owner has removed it.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from git_agentsync.core import layout
from git_agentsync.core.layout import TRACKING
from git_agentsync.git.command import EMPTY_TREE
from git_agentsync.git.objects import Packer, list_changes
from git_agentsync.git.repository import Repository
from git_agentsync.state.cache import Cache
from git_agentsync.state.user import SessionSet
from git_agentsync.util.clock import Deadline
from git_agentsync.vault.catalog import Blob, Catalog


def list_source_refs(repo: Repository, remote: str | None) -> dict[str, str]:
    """Return the vault's refs, our tracking refs and the sync remote's branches."""
    branches = [f"refs/remotes/{remote}/"] if remote in repo.remotes else []
    return repo.list_refs(layout.VAULT_REF, layout.LATE_REF, TRACKING, *branches)


def list_source_trees(repo: Repository, commits: Iterable[str]) -> list[str]:
    """Return the distinct `.agent_sync` trees of these commits and of HEAD."""
    found = (repo.objects.get_info(f"{commit}:{layout.SYNC_DIRECTORY}") for commit in dict.fromkeys([*commits, "HEAD"]))
    return list(dict.fromkeys(info.oid for info in found if info and info.type == "tree"))


class _Difference(NamedTuple):
    """The blobs that only a commit has, and those that only the ref has. Each maps (path, id) to a location."""

    theirs: dict[tuple[str, str], str]
    ours: dict[tuple[str, str], str]


class VaultRef:
    """`refs` are the source refs, and `base` is the tip of the remote's ref."""

    def __init__(
        self,
        repo: Repository,
        cache: Cache,
        catalog: Catalog,
        ignored: SessionSet,
        refs: dict[str, str],
        base: str | None,
    ) -> None:
        self._repo, self._cache, self._catalog, self._ignored = repo, cache, catalog, ignored
        self.refs, self._base = refs, base
        self.tip = refs.get(layout.VAULT_REF)
        self.trees = list_source_trees(repo, refs.values())

    def scan(self, deadline: Deadline) -> None:
        """Add the new blobs of every source to the catalog. Only the cache changes."""
        own_tree = self._get_own_tree() or EMPTY_TREE
        if self._cache.get("state") != self._get_state_token():
            # The cache is new, a run ended between git and the cache, or the ignore list changed what is sent.
            self._catalog.clear()
            self._cache.set("base", "unknown")
            self._scan_tree(own_tree, EMPTY_TREE, deadline, is_own=True)
        for tree in self.trees:
            if tree != own_tree and not self._catalog.has_scanned(tree):
                self._scan_tree(tree, own_tree, deadline)
        self._cache.set("state", self._get_state_token())
        self._cache.commit()

    def invalidate_catalog(self) -> None:
        """Force every blob to be verified again, since a change of keys may change which are trusted."""
        self._cache.set("state", "")
        self._cache.commit()

    @property
    def is_catalog_new(self) -> bool:
        return self._cache.get("base") == "unknown"

    def merge_arrivals(self) -> None:
        """Add the catalog's arrivals to the ref, and put the ref on top of the remote's."""
        has_arrived_sessions = bool(self._catalog.list_arrived_sessions())
        if (arrivals := self._catalog.pop_arrivals()) or has_arrived_sessions or self._cache.get("base") != self._base:
            self.extend(arrivals)

    def extend(self, blobs: Iterable[Blob], packer: Packer | None = None) -> None:
        """Write the ref with these blobs in it, and then commit the cache, which must never know more than git.

        The blobs are the packer's, or else are left out if git has lost them.
        """
        base, catalog = self._base, self._catalog
        difference = self._diff_commits(base, self.tip)
        added, base_only = (
            {blob.path: blob.oid for blob in self._list_missing_blobs(base, difference)},
            difference.theirs,
        )
        for blob in blobs:
            should_add = (blob.path, blob.oid) not in base_only and self.get_sendable_blob(blob.path, blob.oid)
            if should_add and not self._has_version(base, blob) and (packer or self._repo.objects.get_info(blob.oid)):
                catalog.assign_shard(blob)
                added[blob.path] = blob.oid
        if catalog.pop_removal_flag():  # otherwise the ref has no dead blob, so the difference shows them all
            base_only = self._diff_commits(base, None).theirs
        removed = [path for path, oid in base_only if path not in added and catalog.is_dead(path, oid)]
        unsent = (each for each in difference.ours if each[0] not in added)
        self._set_late_ref(self._late_blobs | {path: oid for path, oid in unsent if catalog.is_late(path, oid)})
        # Only we write this ref, and we hold the clone's lock, so a lock file on it is left from a crash.
        (self._repo.common_dir / f"{layout.VAULT_REF}.lock").unlink(missing_ok=True)
        if added or removed:
            self.tip = self.commit(base, added, removed, bool(removed), layout.VAULT_REF, packer)
        else:
            if packer:
                packer.close()
            if self.tip != base:
                self._repo.git.run("update-ref", *([layout.VAULT_REF, base] if base else ["-d", layout.VAULT_REF]))
            self.tip = base
        self._set_late_ref({path: oid for path, oid in self._late_blobs.items() if catalog.is_late(path, oid)})
        if own_tree := self._get_own_tree():
            self.trees.append(own_tree)
            self._catalog.set_scanned(own_tree)
        self._cache.set("state", self._get_state_token())
        self._cache.set("base", base)
        self._cache.commit()

    def add_key_file(self, key_id: str, data: bytes) -> None:
        """Put the file of a key that is not in use yet into the ref."""
        packer = Packer(self._repo.git)
        self.tip = self.commit(
            self.tip, {layout.get_key_path(key_id): packer.add(data)}, [], False, layout.VAULT_REF, packer
        )

    def commit(
        self,
        base: str | None,
        added: Mapping[str, str],
        removed: Sequence[str],
        rewrite: bool,
        ref: str | None = None,
        packer: Packer | None = None,
    ) -> str:
        """Commit these changes, by path, to `base`. A rewrite has no parent, so removed blobs become unreachable."""
        tree, packer = (
            (base and self._repo.objects.resolve_oid(f"{base}^{{tree}}")) or EMPTY_TREE,
            packer or Packer(self._repo.git),
        )
        blobs_by_location, removed_paths = (
            {self._catalog.get_location(path, oid): oid for path, oid in added.items()},
            set(removed),
        )
        if blobs_by_location.keys() != added.keys():
            blobs_by_location[layout.NOTICE_PATH] = packer.add(layout.NOTICE)
        existing = list_changes(self._repo.git, "diff-tree", EMPTY_TREE, tree) if removed_paths else ()
        removed_locations = [
            location for location, _, _ in existing if layout.get_canonical_path(location) in removed_paths
        ]
        return packer.commit(ref, None if rewrite else base, tree, blobs_by_location, removed_locations)

    def list_versions(self, commit: str, path: str, oid: str) -> list[str]:
        """Return what a commit has at a blob's path, and in the shard where that blob was last seen."""
        found = (
            self._repo.objects.resolve_oid(f"{commit}:{location}")
            for location in {path, self._catalog.get_location(path, oid)}
        )
        return [each for each in found if each]

    def is_based_on(self, base: str | None) -> bool:
        """Return whether the ref's commit was made on top of this one."""
        return base == self._base == self._cache.get("base")

    def compare(self, commit: str | None) -> tuple[list[Blob], list[tuple[str, str]]]:
        """Return the sendable blobs that `commit` lacks, and the path and id of those that only it has."""
        if self.tip is None:
            return [], []
        difference = self._diff_commits(commit, self.tip)
        paths = {path for path, _ in difference.ours}
        return self._list_missing_blobs(commit, difference), [
            each for each in difference.theirs if each[0] not in paths
        ]

    def list_dead_paths(self, commit: str) -> list[str]:
        """Return the paths of the blobs in `commit` that a tombstone has removed."""
        dead = self._catalog.list_dead_blobs()
        return [each[0] for each in (self.compare(commit)[1] if dead else ()) if each in dead]

    def get_sendable_blob(self, path: str, oid: str) -> Blob | None:
        """Return the blob if this clone may send it. Of an ignored session, only tombstones are sent."""
        blob = self._catalog.get_trusted_blob(path, oid)
        if (
            blob
            and blob.session in self._ignored
            and not self._catalog.get_graph(blob.session).headers[blob.name].tombstone
        ):
            return None
        return blob

    @cached_property
    def _late_blobs(self) -> dict[str, str]:
        """The id of each blob on LATE_REF, by path."""
        return dict(self._diff_commits(None, self.refs.get(layout.LATE_REF)).ours.keys())

    def _set_late_ref(self, blobs: dict[str, str]) -> None:
        """Keep `blobs` reachable, since they leave the vault's ref before the export can copy them to a current key."""
        if blobs == self._late_blobs:
            return
        (self._repo.common_dir / f"{layout.LATE_REF}.lock").unlink(missing_ok=True)
        if blobs:
            Packer(self._repo.git).commit(layout.LATE_REF, None, EMPTY_TREE, blobs, ())
        else:
            self._repo.git.run("update-ref", "-d", layout.LATE_REF)
        self._late_blobs = blobs

    def _diff_commits(self, commit: str | None, tip: str | None) -> _Difference:
        found = _Difference({}, {})
        if commit != tip:
            for location, old, new in list_changes(
                self._repo.git, "diff-tree", commit or EMPTY_TREE, tip or EMPTY_TREE
            ):
                path = layout.get_canonical_path(location) or location
                if old:
                    found.theirs[path, old] = location
                if new:
                    found.ours[path, new] = location
        return found

    def _list_missing_blobs(self, commit: str | None, difference: _Difference) -> list[Blob]:
        """Return the sendable blobs of which `commit` has no authentic version at any location."""
        paths, catalog, missing = {path for path, _ in difference.ours}, self._catalog, []
        existing = {path for path, oid in difference.theirs if path in paths and catalog.get_trusted_blob(path, oid)}
        for (path, oid), location in difference.ours.items():
            if path not in existing and (blob := self.get_sendable_blob(path, oid)):
                # The ref may have it twice, and the commit once, where it would be put again.
                is_copy = (
                    commit
                    and location != catalog.get_location(path, oid)
                    and oid in self.list_versions(commit, path, oid)
                )
                missing += [] if is_copy else [blob]
        return missing

    def _has_version(self, commit: str | None, blob: Blob) -> bool:
        """Return whether a commit has this segment or key file, even if as another authentic blob."""
        versions = self.list_versions(commit, blob.path, blob.oid) if commit else ()
        return any(self._catalog.get_trusted_blob(blob.path, oid) for oid in versions)

    def _get_own_tree(self) -> str | None:
        return self.tip and self._repo.objects.resolve_oid(f"{self.tip}:{layout.SYNC_DIRECTORY}")

    def _get_state_token(self) -> str:
        return ascii([self.tip, *self._ignored])

    def _scan_tree(self, tree: str, known: str, deadline: Deadline, is_own: bool = False) -> None:
        found = list_changes(self._repo.git, "diff-tree", known, tree)
        new = self._catalog.find_new_blobs(
            (f"{layout.SYNC_DIRECTORY}/{location}", oid) for location, _, oid in found if oid
        )
        _fetch_missing_blobs(self._repo, [oid for _, oid, _ in new])
        # Key files sort first, so a retirement is known before the segments that it bears on.
        self._catalog.verify_and_add(new, are_in_ref=is_own, deadline=deadline)
        self._catalog.set_scanned(tree)


def _fetch_missing_blobs(repo: Repository, oids: Sequence[str]) -> None:
    """Fetch blobs together, for each of which a partial clone would otherwise make a round trip."""
    for remote in repo.remotes if len(oids) > 1 else ():
        if repo.get_flag(f"remote.{remote}.promisor"):
            options = ("--no-tags", "--no-write-fetch-head", "--recurse-submodules=no", "--filter=blob:none", "--stdin")
            fetch = ("-c", "fetch.negotiationAlgorithm=noop", "fetch", remote, *options)
            repo.git.run(*fetch, input="\n".join(oids).encode(), check=False, start_new_session=False)
