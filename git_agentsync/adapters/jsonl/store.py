"""The interface through which an adapter defines the location of its agent's files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from git_agentsync.core.session import Place
from git_agentsync.util import clock


class Summary(Struct, array_like=True, gc=False):
    """The metadata that a listing needs from one log. It is cached, by field position, until the log changes."""

    directory: str = ""  # the agent's working directory on resume; empty if the log has none
    title: str = ""
    conversation: bool = True  # False while there is nothing to resume
    created: int = 0
    branch: str = ""
    forked_from: str = ""
    owner: str = ""  # for a sub-agent's log that is stored among the main logs: its session's id
    extra: str = ""  # adapter-specific data for `Store.list_files`
    matches: tuple[str, ...] = ()  # the matches of `Store.search_pattern`, latest last; set by the engine
    search_position: tuple[int, int] = (0, 0)  # the offset searched to, and the log's checksum at that offset
    commit: str = ""
    remote: str = ""
    id: str = ""  # the id in the log's header, if the agent identifies sessions by that and not by the file name


class Store(ABC):
    """Describes one store. Besides its main log, a session has files with machine-independent names."""

    side_files = ""  # a pattern for the names of files that are synced whole
    essential_files = ""  # a pattern for the side files that tool output must not displace: see `FileBudget`
    subagent_logs = ""  # a pattern for the names of sub-agents' logs
    search_pattern = b""  # a pattern with one group, applied to every line, e.g. for a title or a side file's name
    metadata_file = ""  # the name of a file in the log's directory that the summary also depends on
    has_header_ids = False  # `summarize` sets `Summary.id`
    identifies_open_sessions = True  # False: `find_pid` returns any process of the agent in the directory

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def list_directories(self) -> Iterable[str]:
        """List every directory that may contain logs, of any project."""

    @abstractmethod
    def get_session_id(self, directory: str, name: str) -> str | None:
        """Return the session id that `directory` and `name` encode, or None if the file is not a log."""

    @abstractmethod
    def summarize(self, path: str) -> Summary:
        """Summarize a log, reading as little as possible. Raise OSError or AgentsyncError if it is unreadable."""

    @abstractmethod
    def get_log_path(self, place: Place) -> Path:
        """Return the path of a new session's main log."""

    def list_watched_paths(self) -> list[str] | None:
        """Return the paths outside the log directories that a listing depends on. See `Adapter.watched`."""
        return None

    def apply_matches(self, summary: Summary) -> None:
        """Update a new `summary` from `summary.matches`."""
        return

    def infer_working_directory(self, directory: str, roots: Sequence[str]) -> str:
        """Return the working directory that the name of `directory` encodes, or "". Used for logs that name none."""
        return ""

    def list_files(self, log: str, summary: Summary, owned: Sequence[str]) -> dict[str, str]:
        """Return the paths of a session's other files by name, symlinks included. They are part of its change token.

        `owned` are the logs in the same directory whose `Summary.owner` is this session.
        """
        return {}

    def get_file_location(self, log: Path, name: str, place: Place) -> tuple[Path, str]:
        """Return the base directory and the `/`-separated relative path for a new side file or sub-agent's log."""
        return log.parent, f"{log.stem}/{name}"

    def read_labels(self, session_id: str, files: Mapping[str, str]) -> dict[str, Any]:
        """Return the labels that are stored outside the log."""
        return {}

    def render_label_files(self, place: Place, labels: Mapping[str, Any]) -> Mapping[str, bytes | None]:
        """Return the contents of the files that store the changed `labels`, by store-relative path. None deletes."""
        return {}

    def find_pid(self, session_id: str, directory: str) -> int | None:
        """Return the pid of a process that has the session open. An import is deferred until it exits."""
        return None

    def is_running(self, session_id: str, directory: str) -> bool:
        """Return whether the agent may currently be running a tool call of the session."""
        return self.find_pid(session_id, directory) is not None

    def get_retention(self) -> int | None:
        """Return the milliseconds after which the agent deletes an unmodified log, or None if it never does."""
        return None


def choose_import_time(updated: int, retention: int | None, other_times: Iterable[int] = ()) -> int:
    """Return the time for an imported session, so that it is neither the newest nor deleted as expired.

    That is `updated`, unless more than half of `retention` has elapsed since. The result is then half of `retention`
    ago or, if possible, before the newest of `other_times`, which the agent's "continue" should still select. All
    values are in milliseconds.
    """
    now = clock.get_time_ms()
    if retention is None or updated >= now - retention // 2:
        return updated
    newest = max((time for time in other_times if time > updated), default=now)
    return max(min(now - retention // 2, newest - 1000), now - retention * 9 // 10)
