"""The places that a clone pushes its vault to, and the names of our refs there and here."""

import os
import zlib
from typing import NamedTuple

from git_agentsync.core.layout import FETCHED, TRACKING, VAULT_REF
from git_agentsync.git.urls import normalize_url, redact_url
from git_agentsync.state.clone import Clone


def branch_for(ref: str) -> str:
    """Return the branch that stands in for a ref on a remote that takes only branches."""
    return "refs/heads/agentsync-" + ref.rpartition("/")[2]


class Destination(NamedTuple):
    name: str  # what git is told: the remote's name, or one of its push URLs
    url: str
    ref: str
    tracking: str = TRACKING  # the prefix of its tracking refs

    @property
    def shown(self) -> str:
        return redact_url(self.name)

    @property
    def target(self) -> str:
        return f"{redact_url(self.url)} {self.ref}"

    @property
    def branch(self) -> str:
        return branch_for(self.ref)

    @property
    def refspecs(self) -> list[str]:
        """Patterns, so that a ref which the remote lacks is no error. The first also matches the side refs."""
        return [f"+{self.ref}*:{self.tracking}sessions*", f"+{self.branch}*:{self.tracking}branch*"]

    def tracking_ref(self, ref: str) -> str:
        return self.tracking + ("branch" if ref == self.branch else "sessions" + ref.removeprefix(self.ref))

    def tips(self, refs: dict[str, str]) -> dict[str, str]:
        """Return what this destination's refs were last seen at, by their names there, given this clone's refs."""
        sessions = f"{self.tracking}sessions"
        found = {self.ref + ref.removeprefix(sessions): oid for ref, oid in refs.items() if ref.startswith(sessions)}
        branch = refs.get(self.tracking_ref(self.branch))
        return found | ({self.branch: branch} if branch else {})


def get_user_refspecs() -> list[str]:
    """Return the refspecs by which the user's own `git fetch` brings the sessions from the code's remote."""
    return Destination("", "", VAULT_REF, FETCHED).refspecs


def destinations(clone: Clone) -> list[Destination]:
    """Return one for each push URL of the sync remote, the one that it also fetches from first."""
    name, config = clone.remote_name, clone.repo.config
    if not name:
        return []
    fetch_urls = config.get(f"remote.{name}.url", [name])
    urls, found = config.get(f"remote.{name}.pushurl", fetch_urls), {}
    if name in clone.repo.remotes and any(setting.endswith(".pushinsteadof") for setting in config):
        fetch_urls, urls = clone.repo.list_urls(name), clone.repo.list_urls(name, "--push")
    for url in urls:
        is_fetched = normalize_url(url) == normalize_url(fetch_urls[0])
        tracking = TRACKING if is_fetched else f"{TRACKING}{zlib.crc32(os.fsencode(normalize_url(url))):08x}/"
        found[tracking] = Destination(name if is_fetched and len(urls) == 1 else url, url, clone.remote_ref, tracking)
    return sorted(found.values(), key=lambda destination: destination.tracking != TRACKING)


def is_fetched_by_git(clone: Clone) -> bool:
    """Tell whether a plain `git fetch` brings what this clone pushes."""
    return not clone.is_separate and all(each.tracking == TRACKING for each in destinations(clone)[:1])
