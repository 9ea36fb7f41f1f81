"""Walk history with pygit2 to find the commits that added each segment."""

from collections.abc import Iterator

import pygit2

from git_agentsync.core import layout
from git_agentsync.git.repository import Repository


class CommitHistory:
    def __init__(self, repo: Repository) -> None:
        # Given only the object database, libgit2 also reads repositories whose refs or index it does not know.
        self._repo, self._objects = repo, pygit2.Repository()
        self._objects.set_odb(pygit2.Odb(str(repo.common_dir / "objects")))

    def find_first_commits(self) -> dict[str, str]:
        """Return, for each segment on a branch, the oldest commit that added it."""
        output = self._repo.git.read_text(
            "rev-list", "--full-history", "--topo-order", "--branches", "--remotes", "--", layout.SESSIONS
        )
        return {name: commit for commit in output.split() for name in self.list_added_segments(commit)}

    def list_added_segments(self, commit_id: str) -> set[str]:
        """Return the segments that a commit has and none of its parents had."""
        commit = self._objects[commit_id].peel(pygit2.Commit)
        parents = [self._get_sessions_tree(parent) for parent in commit.parent_ids]
        return set(
            self._list_added_names(self._get_sessions_tree(commit.id), [tree for tree in parents if tree is not None])
        )

    def get_time_range(self, commit_id: str) -> tuple[int, int]:
        """Return the times of a commit's first parent and of the commit, in epoch milliseconds."""
        commit = self._objects[commit_id].peel(pygit2.Commit)
        parent = self._objects.get(commit.parent_ids[0]) if commit.parent_ids else None
        return (parent.peel(pygit2.Commit).author.time if parent else 0) * 1000, (commit.author.time + 1) * 1000

    def _get_sessions_tree(self, commit_id: pygit2.Oid) -> pygit2.Tree | None:
        try:
            entry_object = self._objects[commit_id].peel(pygit2.Tree)[layout.SESSIONS]
        except KeyError:  # also beyond the edge of a shallow clone
            return None
        return entry_object if isinstance(entry_object, pygit2.Tree) else None

    def _list_added_names(self, tree: pygit2.Tree | None, parent_trees: list[pygit2.Tree]) -> Iterator[str]:
        for entry in tree if tree is not None else ():
            name = entry.name or ""
            parent_entries = [each[name] for each in parent_trees if name in each]
            if isinstance(entry, pygit2.Tree):
                if all(each.id != entry.id for each in parent_entries):
                    yield from self._list_added_names(
                        entry, [each for each in parent_entries if isinstance(each, pygit2.Tree)]
                    )
            elif not parent_entries:
                yield name.removesuffix(".jsonl")
