"""Print messages and progress on standard error."""

import io
import sys
import time
from collections.abc import Callable, Collection, Iterator

from git_agentsync.errors import AgentsyncError
from git_agentsync.util.text import to_single_line


def use_utf8() -> None:
    """Write UTF-8 whatever the locale says, as git does."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def print_message(text: str) -> None:
    """Print one line. Control characters are escaped, since messages include names from other machines."""
    print(f"agentsync: {to_single_line(text)}", file=sys.stderr)


def print_error(error: AgentsyncError) -> None:
    print_message(f"error: {error.cause}")
    print_message(f"hint: {error.hint}")


def print_warning(error: AgentsyncError) -> None:
    print_message(f"{error.cause}; {error.hint}")


def show_activity(text: str) -> None:
    """Show a transient status line if stderr is a terminal. An empty `text` clears it."""
    if sys.stderr.isatty():
        line = f"agentsync: {to_single_line(text)}"[:79] if text else ""
        print(f"\r{line:79}\r", end="", file=sys.stderr, flush=True)


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Progress:
    """Shows the completed share of the items' total size, after the first second."""

    def __init__(self, label: str) -> None:
        self._label, self._next_update, self._is_shown = label, 0.0, False
        self._done = self._end = self._total = 0  # `_end` is how much is done after the current item
        self._position = ""

    def track[T](self, items: Collection[T], size: Callable[[T], int]) -> Iterator[T]:
        """Yield the items. While one is worked on, `advance` can report parts of it."""
        sizes = [size(item) for item in items]
        self._end, self._total, self._next_update = 0, sum(sizes), time.monotonic() + 1
        try:
            for number, item in enumerate(items):
                self._done, self._end, self._position = self._end, self._end + sizes[number], f"{number}/{len(items)}"
                self.advance(0)
                yield item
        finally:
            self._total = 0
            if self._is_shown:
                self._is_shown = False
                show_activity("")

    def advance(self, size: int) -> None:
        self._done += size
        if self._total and time.monotonic() > self._next_update:
            show_activity(f"{self._label}: {100 * min(self._done, self._end) // self._total}% ({self._position})")
            self._next_update, self._is_shown = time.monotonic() + 0.1, True


def track_progress[T](items: Collection[T], label: str) -> Iterator[T]:
    """Yield the items, and show how many are done once they have taken a second."""
    return Progress(label).track(items, lambda _: 1)
