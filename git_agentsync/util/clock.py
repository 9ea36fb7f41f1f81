"""Timestamps, which are epoch milliseconds everywhere, and deadlines."""

import math
import time
lazy import datetime

from git_agentsync.errors import DeadlineExceeded

DAY_MS = 86_400_000


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def parse_timestamp(timestamp: object) -> int:
    """Convert an ISO 8601 string to epoch milliseconds. Return 0 for any other value."""
    if not isinstance(timestamp, str):
        return 0
    try:
        return max(0, round(datetime.datetime.fromisoformat(timestamp).timestamp() * 1000))
    except ValueError, OverflowError, OSError:
        return 0


def format_timestamp(time_ms: int) -> str:
    """Format `time_ms` like JavaScript's `toISOString`: `2026-01-02T03:04:05.678Z`."""
    utc = datetime.datetime.fromtimestamp(time_ms / 1000, datetime.UTC)
    return utc.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._end = time.monotonic() + self.seconds

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > self._end

    @property
    def remaining_seconds(self) -> float:
        return max(0, self._end - time.monotonic())

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until the deadline if that is sooner."""
        time.sleep(min(seconds, self.remaining_seconds))

    def check(self) -> None:
        if self.has_passed:
            raise DeadlineExceeded


NO_DEADLINE = Deadline()
