"""What a run did, and what it could not do."""

import sqlite3
import time
from contextlib import suppress
from enum import StrEnum
lazy import traceback

from msgspec import Struct, field

from git_agentsync import __version__
from git_agentsync.core.model import SessionId
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.util import fs, windows

# What the machine, rather than a bug, can make go wrong.
EXPECTED_ERRORS = (AgentsyncError, OSError, sqlite3.Error)
_LOG_SIZE = 1 << 17


class Topic(StrEnum):
    """What a problem is about. Each comment says what its subject's name is."""

    EXPORT = "export"  # a session's id
    IMPORT = "import"  # a session's id
    SKIPPED = "skipped"  # the id of a session whose side files were left out
    UNWRITTEN = "unwritten"  # the id of a session whose side files could not all be written here
    INDEX = "index"  # the id of a session that its agent has not indexed
    UPLOAD = "upload"  # the id of a session of which the remote refuses a segment
    STORE = "store"  # empty: an agent's store cannot be listed
    AGENT = "agent"  # empty: an agent is not installed
    KEY = "key"  # "retired" or "locked"
    BLOB = "blob"  # a path under .agent_sync/
    REMOTE = "remote"  # a destination's tracking ref
    AUTOSYNC = "autosync"  # empty: the worker met an error
    WORK = "work"  # the checkout whose uncommitted work is not sent
    FILE = "file"  # a portable file's or a settings file's path


Subject = tuple[Topic, str, str]  # a topic, an agent's name or nothing, and a name


class Problem(Struct):
    error: AgentsyncError
    repeated: bool = False  # it has been said before, and still stands


class Report(Struct):
    exported: list[SessionId] = field(default_factory=list)
    imported: list[SessionId] = field(default_factory=list)
    sent: set[SessionId] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    problems: dict[Subject, Problem] = field(default_factory=dict)

    @property
    def has_remote_problem(self) -> bool:
        return any(topic == Topic.REMOTE for topic, _, _ in self.problems)


def describe(session: SessionId) -> str:
    return f"{session[0]} session {session[1][:13]}"


def as_error(error: Exception, context: str = "") -> AgentsyncError:
    """Word any exception as a cause and a next step, with `context` before the cause. A bug's traceback is logged."""
    cause, hint = f"a database cannot be used: {error}", "check free space and permissions, then try again"
    if isinstance(error, AgentsyncError):
        if not context:
            return error
        cause, hint = error.cause, error.hint
    elif isinstance(error, OSError):
        path = error.filename2 or error.filename  # of a renaming, the target
        cause, hint = (
            f"{error.strerror or error}" + (f": {path}" if path else ""),
            windows.get_error_hint(error) or hint,
        )
    elif not isinstance(error, sqlite3.Error):
        cause, hint = f"unexpected {type(error).__name__}", f"please report this, with the traceback in {_log(error)}"
    worded = (Deferred if isinstance(error, Deferred) else AgentsyncError)(
        f"{context}: {cause}" if context else cause, hint
    )
    worded.__cause__ = error
    return worded


def _log(error: Exception) -> str:
    """Append a traceback to the private log, and return its path. The message, which may quote a transcript, is not."""
    path = user_folder() / "errors.log"
    heading = f"{time.strftime('%Y-%m-%d %H:%M:%S')} git-agentsync {__version__}: {type(error).__name__}\n"
    entry = heading + "".join(traceback.format_tb(error.__traceback__))
    with suppress(OSError):
        fs.write_file(path, fs.read_file(path)[-_LOG_SIZE:] + entry.encode("utf-8", "replace"))
    return str(path)
