"""Find plaintext that is about to enter a commit or leave for a remote."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from git_agentsync.core import layout
from git_agentsync.core.layout import TRACKING
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.repository import Repository
from git_agentsync.git.urls import normalize_url

_IN_FOLDER = re.compile(rf"(^|/){re.escape(layout.SYNC_DIRECTORY)}/")


class Leak(AgentsyncError):
    pass


class RefUpdate(NamedTuple):
    """A line of the input to `pre-push`."""

    local_ref: str
    local: str
    remote_ref: str
    remote: str


def is_leak(path: str, data: bytes, projects: Collection[str]) -> bool:
    """Tell whether a file is a readable segment, or is under our folder and neither ciphertext nor a key file."""
    if not data or layout.is_encrypted(data):
        return False
    if _IN_FOLDER.search(path) and not (layout.parse_key_id(path) and b'"agentsync-key"' in data[:256]):
        return True
    return not layout.find_plaintext_projects(data).isdisjoint(projects)


def check_staged(repo: Repository, staged: Iterable[tuple[str, str]], projects: Collection[str]) -> None:
    if paths := [path for path, _ in leaks(repo, staged, projects)]:
        ours = paths[0].startswith(f"{layout.SYNC_DIRECTORY}/")
        cure = "git agentsync doctor --fix" if ours else f"git rm --cached -- {shlex.quote(paths[0])}"
        raise Leak(f"{named(paths)} would be committed unencrypted", f"run `{cure}`, then commit again")


class Commits:
    """The commits that these `rev-list` arguments and revisions select, and the path and id of each object in them."""

    def __init__(self, repo: Repository, arguments: list[str], revisions: Iterable[str] = ()) -> None:
        self._repo, self._arguments = repo, ["--stdin", *arguments]
        self._input = "".join(f"{revision}\n" for revision in revisions).encode()
        listed = repo.git.run("rev-list", "--objects", "--missing=allow-promisor", *self._arguments, input=self._input)
        objects = (os.fsdecode(line).partition(" ") for line in listed.split(b"\n"))
        self.objects = [(path, oid) for oid, _, path in objects if path]

    @property
    def segments(self) -> list[tuple[str, str]]:
        """The path and id of each segment, also of one in a shard."""
        return [
            (path, oid)
            for place, oid in self.objects
            if layout.parse_segment_name(path := layout.get_canonical_path(place) or "")
        ]

    def first_with(self, blobs: Sequence[tuple[str, str]]) -> str:
        finding = [f"--find-object={oid}" for _, oid in blobs[-200:]]
        log = ("log", "--root", "-m", "-s", "--no-show-signature", "--format=%h", "--topo-order")
        return [*self._repo.git.read_text(*log, *finding, *self._arguments, input=self._input).split()[-1:], "COMMIT"][
            0
        ]


def outgoing(repo: Repository, url: str, updates: Sequence[RefUpdate], had_plaintext: bool) -> Commits | None:
    """Return the commits that a push may send.

    A clone that has never had readable files cannot have made a leak, so whatever any remote has is passed over there.
    """
    tips = [each.local for each in updates if each.local.strip("0")]
    there = [f"^{each.remote}" for each in updates if each.remote.strip("0") and repo.objects.get_info(each.remote)]
    same = [
        name
        for name in repo.remotes
        if url == name or normalize_url(repo.get_setting(f"remote.{name}.url")) == normalize_url(url)
    ]
    known = [f"--remotes={name}" for name in same] if had_plaintext else ["--remotes"]
    return Commits(repo, ["--not", *known, f"--glob={TRACKING}*"], [*tips, *there]) if tips else None


def check_outgoing(repo: Repository, commits: Commits, updates: Sequence[RefUpdate], projects: Collection[str]) -> None:
    if found := leaks(repo, commits.objects, projects):
        commit, what = commits.first_with(found), named([path for path, _ in found])
        steps = f"{undo_steps(repo, commit, updates)}, `git agentsync doctor --fix` and `git commit`"
        raise Leak(f"nothing was pushed: commit {commit} holds {what} unencrypted", f"run {steps}, then push again")


def undo_steps(repo: Repository, commit: str, updates: Sequence[RefUpdate] = ()) -> str:
    """Return the commands that undo a commit and those after it, on the branch that has it and on no other."""
    listed = repo.git.read_text(
        "for-each-ref", f"--contains={commit}", "--format=%(refname)", "refs/heads", check=False
    )
    current = repo.git.read_text("symbolic-ref", "-q", "HEAD", check=False)
    pushed = [current if each.local_ref == "HEAD" else each.local_ref for each in updates]
    branch = next((ref for ref in [*pushed, current, *listed.split()] if ref in listed.split()), None)
    if branch and branch == current:
        return f"`git reset --soft {commit}^`"
    where = shlex.quote(branch.removeprefix("refs/heads/")) if branch else f"--detach {commit}"
    return f"`git switch {where}`, `git reset --soft {commit}^`"


def leaks(repo: Repository, blobs: Iterable[tuple[str, str]], projects: Collection[str]) -> list[tuple[str, str]]:
    found = []
    for path, oid in blobs:
        info = repo.objects.get_info(oid)
        if info and info.type == "blob" and is_leak(path, repo.objects.read_prefix(oid, layout.MAX_SEGMENT), projects):
            found.append((path, oid))
    return found


def named(paths: Sequence[str]) -> str:
    return paths[0] + (f" (and {len(paths) - 1} more)" if len(paths) > 1 else "")
