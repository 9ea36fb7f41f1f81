"""Look at sessions over time: their exports, and the turns that led to a commit."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache

from msgspec.structs import replace

from git_agentsync.core.events import Event
from git_agentsync.core.segments import Header
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.repository import Repository
from git_agentsync.git.walk import CommitHistory
from git_agentsync.sessions.inventory import Entry, Inventory
from git_agentsync.util.clock import DAY_MS


def exports(repo: Repository, entries: Iterable[Entry]) -> list[tuple[Header, str | None]]:
    """Return a row for each session, machine and day, and for each alias, newest first.

    A row is the latest header with the size of them all. Its commit is the first that had that segment, or else the
    one that the checkout was at.
    """
    commits = CommitHistory(repo).find_first_commits()
    rows: dict[object, tuple[Header, str | None]] = {}
    segments = (each for entry in entries for each in entry.graph.live.items())
    for name, header in sorted(segments, key=lambda each: each[1].time, reverse=True):
        day = time.localtime(header.time / 1000)[:3]
        key = header.agent, header.session, header.origin.machine, day, header.alias
        row, _ = rows.setdefault(key, (replace(header, size=0), commits.get(name) or header.commit or None))
        row.size += header.size
    return list(rows.values())


def leading_to(inventory: Inventory, repo: Repository, revision: str, entries: list[Entry]) -> Iterator[Event]:
    """Return the turns that a commit added; if it added none, those made between its parent's time and its own.

    Sessions that were at work on another line of history are left out, unless all were.
    """
    commit = repo.git.read_text(
        "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}", check=False
    )
    if not commit:
        raise AgentsyncError(f"{revision!r} names no commit", "give a commit id, a branch or HEAD")
    walk = CommitHistory(repo)
    brought, (start, end) = walk.list_added_segments(commit), walk.get_time_range(commit)

    def added_by_commit(entry: Entry) -> Iterator[Event]:
        added = brought & entry.graph.live.keys()
        earlier = Counter(map(repr, inventory.events(entry, entry.graph.get_lineage(added) - added)))
        for event in inventory.events(entry, added):
            earlier[repr(event)] -= 1
            if earlier[repr(event)] < 0:
                yield event

    if brought:
        return (event for entry in reversed(entries) for event in added_by_commit(entry))
    recent = [entry for entry in reversed(entries) if entry.updated >= start - DAY_MS]  # clocks differ
    tied = _on_the_line_of(repo, commit, start, end, recent) or recent
    return (event for entry in tied for event in inventory.events(entry, None) if start <= event.time < end)


def _on_the_line_of(repo: Repository, commit: str, start: int, end: int, entries: list[Entry]) -> list[Entry]:
    """Return the sessions whose checkout was about to get a commit, or had it, when that time's turns were exported."""
    parents = repo.git.read_text("rev-parse", f"{commit}^@").split()
    tips = repo.list_refs("refs/heads", "refs/remotes")

    @cache
    def has(tip: str, wanted: str) -> bool:
        return repo.git.read_text("merge-base", "--end-of-options", tip, wanted, check=False) == wanted

    def is_tied(header: Header) -> bool:
        if not header.commit or has(header.commit, commit):
            return True
        branches = [tip for ref, tip in tips.items() if ref.endswith(f"/{header.branch}")]
        holders = [tip for tip in branches if has(tip, commit)]
        if header.commit in parents:
            return bool(holders) or not branches
        return any(not has(tip, header.commit) for tip in holders)  # an amendment or a rebase has replaced it

    def may_have_led(entry: Entry) -> bool:
        headers = sorted(entry.graph.live.values(), key=lambda header: header.time)
        during = [header for header in headers if start <= header.time < end]
        noted = during + [header for header in headers if header.time >= end][:1]
        return not noted or any(map(is_tied, noted))

    return [entry for entry in entries if may_have_led(entry)]
