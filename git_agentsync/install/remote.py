"""Choose the sync remote, and this project's ref in a repository that several projects share."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable

from git_agentsync.core import layout
from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.git.remote import Network, Remote
from git_agentsync.git.urls import normalize_url, split_project_address
from git_agentsync.state.clone import FOUND, Clone
from git_agentsync.state.destinations import branch_for
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.util.clock import Deadline

OUR_REFS = ("refs/agentsync/*", "refs/heads/agentsync-*")
_REF = re.compile(r"refs/(?:agentsync/|heads/agentsync-)project-(\w+)-(\w+)")
_UNKNOWN = "none"


def connect(clone: Clone, name: str, seconds: float = math.inf) -> Remote:
    """Return a remote for a clone that may have no folder of its own yet."""
    return Remote(Network(clone.repo.git, user_folder(), Deadline(seconds)), name)


def finds_sessions(clone: Clone, seconds: float = math.inf) -> bool:
    """Ask the code's remote whether it has sessions, and remember it for the commands that make no connection."""
    name = clone.code_remote
    if found := bool(name and connect(clone, name, seconds).list_refs(layout.VAULT_REF, branch_for(layout.VAULT_REF))):
        clone.repo.write_config(FOUND, "true")
    return found


def swapped(ref: str) -> AgentsyncError:
    return Damaged(f"{ref} holds another project's sessions", "nothing was imported; have it put back on the server")


def project_refs(names: Iterable[str]) -> set[str]:
    return {_ref(match[1], match[2]) for match in map(_REF.match, names) if match}


def resolve(clone: Clone, remote: str) -> str:
    """Return a remote's name or URL, with a path made absolute."""
    return remote if remote in clone.repo.remotes else absolute(remote)


def absolute(remote: str) -> str:
    if os.path.exists(remote):
        return os.path.abspath(remote)
    if not re.search(r"[:/\\]", remote):
        raise AgentsyncError(f"there is no remote named {remote!r}", "give a URL, or one of the names in `git remote`")
    return remote


def choose_ref(
    clone: Clone, name: str, refs: Callable[[], Iterable[str]], own_ref: bool, is_same: Callable[[str], bool]
) -> str:
    """Return this project's ref on a remote. With `own_ref`, a remote other than the code's gets one for it alone.

    A ref is named for the code's address and first commit. If only one of the two agrees, it may be another project's,
    made from the same template or at the same address. `is_same` is then told what differs, and decides.
    """
    if name == clone.code_remote:
        return layout.VAULT_REF
    repo = clone.repo
    place = _fingerprint(clone.code_address)
    is_shallow = (repo.common_dir / "shallow").exists()
    first, *other_roots = [_UNKNOWN] if is_shallow else _roots(clone)
    matches = map(_REF.match, refs())
    there = sorted({(match[1], match[2]) for match in matches if match})
    # Release 2.0 included the port. If both refs exist, a clone keeps the one that its own URL gave it then.
    places = [_fingerprint(normalize_url(clone.code_url)), place]
    same_place = [each for own in places for each in there if each[0] == own != _UNKNOWN or each == (own, first)]
    same_start = [each for each in there if each[1] != _UNKNOWN and each[1] in (first, *other_roots)]
    candidates = [each for each in there if each in same_start or _UNKNOWN in (first, each[1])]
    found = next((each for each in same_place if each in candidates), None)
    found = found or _find_ref_with_port(clone.code_url, candidates)
    if not found and same_place and is_same("the same address, but another first commit"):
        found = same_place[0]
    elif not found and same_start and is_same("the same first commit, but another address"):
        found = same_start[0]
    if not found and not own_ref and name in repo.remotes:
        return layout.VAULT_REF
    if not found and place == first == _UNKNOWN:
        raise AgentsyncError("this project has no commit and no remote to know it by", "make a first commit")
    return _ref(*found or (place, first))


def _find_ref_with_port(url: str, candidates: list[tuple[str, str]]) -> tuple[str, str] | None:
    """Return the candidate that release 2.0 named for `url` with any port. Only a hash is stored, so try each port."""
    host, path = split_project_address(url)
    if not (host and candidates):
        return None
    by_fingerprint = {each[0]: each for each in reversed(candidates)}
    fingerprints = (_fingerprint(f"{host}/{port}/{path}") for port in range(1, 65536))
    return next(filter(None, map(by_fingerprint.get, fingerprints)), None)


def _ref(place: str, first: str) -> str:
    return f"refs/agentsync/project-{place}-{first}"


def _roots(clone: Clone) -> list[str]:
    """Return the fingerprints of HEAD's first commit, and then of those of the other branches."""
    roots = ("rev-list", "--max-parents=0")
    first = clone.repo.git.read_text(*roots, "--first-parent", "HEAD", check=False)
    return [*map(_fingerprint, [first, *clone.repo.git.read_text(*roots, "--branches", "--remotes").split()])]


def _fingerprint(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16] if text else _UNKNOWN
