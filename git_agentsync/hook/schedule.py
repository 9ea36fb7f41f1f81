"""When the worker runs its next round, and how often autosync may push to one repository."""

import math
import os
import time
import zlib
from collections.abc import Iterator, Sequence

from git_agentsync.git.urls import normalize_url
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.util import fs
from git_agentsync.util.lock import hold_lock

HANDED_OVER = "hook"  # the moment of a request by a git hook that ran out of time

# All in seconds.
_MIN_INTERVAL = 2  # from the start of one round to the next, so that a burst of turns makes few pushes
_PROGRESS_DELAY = 20  # before a turn that is still running is sent
_FOLLOW_UP_DELAYS = (2, 3, 10)  # agents run their hooks before the answer is on disk
_RETRY_DELAYS = (5, 10, 20, 40, 80, 160, *(300 for _ in range(11)))  # about an hour, not counting suspension
_GRACE_PERIOD = 30  # for which rounds must keep failing before the agent shows it
_WINDOW = 60
_MAX_PUSHES = 6  # per window and repository, as GitHub recommends
_BURST_PUSHES = 3  # after so many in a window the rest are spaced evenly, so that no turn waits for most of a window


class Schedule:
    """Decides when the next round is due. Times are those of a monotonic clock."""

    def __init__(self) -> None:
        self.due = math.inf
        self._last = -math.inf
        self._failing_since = math.inf
        self._follow_ups: Iterator[int] = iter(())
        self._retries = iter(_RETRY_DELAYS)

    def request(self, moment: str, now: float) -> None:
        self._retries = iter(_RETRY_DELAYS)
        if moment == "progress":
            self.due = min(self.due, now + _PROGRESS_DELAY)
        elif moment == HANDED_OVER:
            self.due = now
        else:
            self.due = min(self.due, max(now, self._last + _MIN_INTERVAL))
            self._follow_ups = iter(() if moment == "start" else _FOLLOW_UP_DELAYS)

    def done(self, started: float, now: float, retry: bool) -> None:
        self._last, self.due = started, now + next(self._retries if retry else self._follow_ups, math.inf)
        self._failing_since = min(self._failing_since, started) if retry else math.inf

    def postpone(self, until: float) -> None:
        self.due = until

    def cancel(self) -> None:
        self.due = math.inf

    def is_failing(self, now: float) -> bool:
        """Return whether every round has failed for longer than a transient failure lasts."""
        return now - self._failing_since >= _GRACE_PERIOD


def get_push_delay(push_times: Sequence[float], now: float) -> float:
    """Return the seconds until another push is allowed, given the sorted times of the earlier ones."""
    recent = [each for each in push_times if now - _WINDOW < each <= now]
    if len(recent) >= _MAX_PUSHES:
        return recent[-_MAX_PUSHES] + _WINDOW - now
    return max(0, recent[-1] + _WINDOW / _MAX_PUSHES - now) if len(recent) >= _BURST_PUSHES else 0


class PushLimiter:
    """Counts autosync's pushes to the repositories at `urls`, across all of this user's clones."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._directory = user_folder() / "autosync" / "pushes"
        self._prefixes = [f"{zlib.crc32(os.fsencode(normalize_url(url))):08x}-" for url in urls]
        self._reserved: list[str] = []  # file names, each ending in the time of a push

    def reserve(self) -> float:
        """Count a push and return 0, or return the seconds until one is allowed."""
        if not self._prefixes:
            return 0
        with hold_lock(self._directory / "lock"):
            now = time.time()
            delay = max(get_push_delay(self._list_times(prefix, now), now) for prefix in self._prefixes)
            self._reserved = [] if delay else [f"{prefix}{now}" for prefix in self._prefixes]
            for name in self._reserved:
                fs.write_file(self._directory / name, b"")
        return delay

    def release(self) -> None:
        """Undo `reserve`, after a round that had nothing to push."""
        for name in self._reserved:
            (self._directory / name).unlink(missing_ok=True)

    def _list_times(self, prefix: str, now: float) -> list[float]:
        times = {path: float(path.name.removeprefix(prefix)) for path in self._directory.glob(f"{prefix}*")}
        for path in (path for path, each in times.items() if abs(now - each) > _WINDOW):
            path.unlink(missing_ok=True)
        return sorted(times.values())
