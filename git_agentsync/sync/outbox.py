"""Work out what a destination lacks, and cut it into parts that a server will take."""

import os
from functools import cached_property
from typing import NamedTuple

from git_agentsync.core.layout import TRACKING
from git_agentsync.core.model import SessionId
from git_agentsync.git.repository import Repository
from git_agentsync.git.urls import normalize_url
from git_agentsync.state.destinations import Destination
from git_agentsync.state.pending import PushState
from git_agentsync.util import fs
from git_agentsync.util.clock import DAY_MS, get_time_ms
from git_agentsync.vault.catalog import NO_SESSION, Blob
from git_agentsync.vault.git_vault import GitVault

PART_SIZE = 32 << 20
_PRUNABLE = 7 * DAY_MS  # a session that was idle for so long may have been pruned on another machine


def target_of(destination: Destination, state: PushState, tips: dict[str, str]) -> str:
    """Return the ref to push to: our own, or the branch if this clone or another has had to use that."""
    on_branch = state.uses_branch or (destination.branch in tips and destination.ref not in tips)
    return destination.branch if on_branch else destination.ref


class Part(NamedTuple):
    commit: str
    ref: str
    expected: str | None  # what the remote's ref is taken to be at
    blobs: list[Blob]
    news: set[SessionId]  # the sessions of which the destination has not had these blobs on any ref
    is_last: bool
    rewrites: bool
    folded: dict[str, str]  # the side refs that can go, with their tips
    may_park: bool = False  # whether it can go to a side ref, with no look at what the remote's ref has gained

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs)


class Outbox:
    def __init__(self, vault: GitVault, destination: Destination, state: PushState, repo: Repository) -> None:
        self._vault, self.destination, self.state, self._repo = vault, destination, state, repo
        self.tips = destination.tips(vault.ref.refs)
        self.ref = target_of(destination, state, self.tips)
        self.has_moved = state.target not in ("", destination.target)

    @property
    def is_unverified(self) -> bool:
        """Whether the tracking refs may be wrong: the URL has changed, or git's last fetch disagrees with them."""
        path = self._repo.git_dir / "FETCH_HEAD"
        if self.has_moved or self.ref not in self.tips or self.destination.tracking != TRACKING:
            return self.has_moved
        if not path.exists() or path.stat().st_mtime_ns // 1_000_000 < self.state.checked <= get_time_ms():
            return False
        lines = os.fsdecode(fs.read_file(path)).splitlines()
        ours = [
            line for line in lines if normalize_url(line.partition("' of ")[2]) == normalize_url(self.destination.url)
        ]
        name, tip = f"'{self.ref.removeprefix('refs/heads/')}' of ", self.tips[self.ref]
        return bool(ours) and not any(line.startswith(tip) and name in line for line in ours)

    @property
    def needs_fetch(self) -> bool:
        """Whether a push would be based on tracking refs that are, or may be, out of date."""
        is_outdated = self.has_work and self.tips.get(self.ref, "none") == self.state.outdated_tip
        return is_outdated or self.is_unverified

    @cached_property
    def _comparison(self) -> tuple[list[Blob], list[tuple[str, str]]]:
        return self._vault.ref.compare(None if self.has_moved else self.tips.get(self.ref))

    @cached_property
    def unsent(self) -> list[Blob]:
        """The blobs that are on none of the destination's refs."""
        others = [] if self.has_moved else [tip for ref, tip in self.tips.items() if ref != self.ref]
        lacking, versions = self._comparison[0], self._vault.ref.list_versions
        return [blob for blob in lacking if not any(blob.oid in versions(tip, blob.path, blob.oid) for tip in others)]

    @cached_property
    def held(self) -> set[SessionId]:
        """The sessions of which the destination has refused a segment."""
        return {blob.session for blob in self.unsent if blob.path in self.state.refused}

    @cached_property
    def _removed(self) -> list[str]:
        dead = self._vault.catalog.list_dead_blobs() if self._comparison[1] else {}
        return [each[0] for each in self._comparison[1] if each in dead and dead[each] not in self.held]

    @property
    def has_work(self) -> bool:
        is_missing = self.ref not in self.tips and len(self._comparison[0]) > len(self.unsent)
        has_news = any(blob.session not in self.held for blob in self.unsent)
        return is_missing or has_news or bool(self._removed)

    @property
    def keeps_removed(self) -> bool:
        """Whether another of the destination's refs still has blobs that a tombstone has removed."""
        return any(self._vault.ref.list_dead_paths(tip) for ref, tip in self.tips.items() if ref != self.ref)

    @property
    def has_side_refs(self) -> bool:
        """Whether there are side refs to merge into the ref, or to delete."""
        return len(self._comparison[0]) > len(self.unsent) or bool(self._folded())

    def probe(self) -> Part:
        """Return a part with no segments, which shows whether the destination takes the ref at all."""
        return self._part([blob for blob in self._comparison[0] if blob.session == NO_SESSION], False, True)

    def next_part(self, rebuild: bool, keep_history: bool) -> Part:
        """Return as many blobs as fit, each after those that it builds on.

        `rebuild` makes a new commit even where the vault's own would do. `keep_history` gives a removal a parent.
        """
        blobs, limit = [b for b in self._comparison[0] if b.session not in self.held], self.state.part_size or PART_SIZE
        if sum(blob.size for blob in blobs) <= limit:
            return self._part(blobs, True, rebuild or bool(self.held), keep_history)
        orders = (
            self._vault.get_graph(session).sort_topologically()
            for session in {blob.session for blob in blobs} - {NO_SESSION}
        )
        position = {name: number for order in orders for number, name in enumerate(order)}
        taken, size = [], 0
        for blob in sorted(blobs, key=lambda blob: (blob.session, position.get(blob.name, -1))):
            if size and size + blob.size > limit:
                break
            taken.append(blob)
            size += blob.size
        return self._part(taken, len(taken) == len(blobs), True, keep_history)

    def _part(self, blobs: list[Blob], is_last: bool, rebuild: bool, keep_history: bool = False) -> Part:
        base, ref = self.tips.get(self.ref), self._vault.ref
        removed = self._removed if is_last else []
        rewrites = bool(removed) and not keep_history
        if ref.tip and ref.is_based_on(base) and not rebuild:
            commit = ref.tip
        else:
            commit = ref.commit(base, {blob.path: blob.oid for blob in blobs}, removed, rewrites)
        sessions = {blob.session for blob in set(blobs).intersection(self.unsent)} - {NO_SESSION}
        news = {session for session in sessions if self._vault.get_graph(session).live}
        folded = {} if rebuild else self._folded()
        is_plain = is_last and bool(base) and not removed and self.ref == self.destination.ref
        return Part(
            commit, self.ref, base, blobs, news, is_last, rewrites, folded, is_plain and self._are_active(news, blobs)
        )

    def _are_active(self, sessions: set[SessionId], blobs: list[Blob]) -> bool:
        """Tell whether what these blobs continue is too recent for a prune, after which they would have no start."""
        new = {blob.name for blob in blobs}
        sent = (
            [h.updated for name, h in self._vault.get_graph(each).live.items() if name not in new] for each in sessions
        )
        return all(max(times) > get_time_ms() - _PRUNABLE for times in sent if times)

    def leftover(self) -> Part | None:
        """Return a rewrite of the ref or branch that this clone does not push to, if that has removed blobs."""
        for ref in {self.destination.ref, self.destination.branch}.intersection(self.tips) - {self.ref}:
            if removed := self._vault.ref.list_dead_paths(self.tips[ref]):
                commit = self._vault.ref.commit(self.tips[ref], {}, removed, rewrite=True)
                return Part(commit, ref, self.tips[ref], [], set(), True, True, {})
        return None

    def _folded(self) -> dict[str, str]:
        """Return the side refs whose every blob is on the remote's ref already, or was removed."""
        sides = {
            ref: tip for ref, tip in self.tips.items() if ref not in (self.destination.ref, self.destination.branch)
        }
        if not sides or len(self._comparison[0]) > len(self.unsent):
            return {}
        dead = self._vault.catalog.list_dead_blobs()
        return {ref: tip for ref, tip in sides.items() if all(each in dead for each in self._vault.ref.compare(tip)[1])}
