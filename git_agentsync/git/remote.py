"""Fetch and push refs under a deadline, with the user's credentials and without their hooks, and classify failures."""

import math
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import termios

lazy import psutil

from git_agentsync import console
from git_agentsync.errors import DeadlineExceeded, Deferred
from git_agentsync.git.command import Git, GitFailed
from git_agentsync.git.urls import redact_url
from git_agentsync.util import fs, windows
from git_agentsync.util.clock import Deadline

_STALL_TIMEOUT = 120  # seconds without output after which a transfer is given up
_LOGIN_TIMEOUT = 10  # seconds at a terminal for a user name or a security key, neither of which turns its echo off
_PROGRESS = re.compile(r"(?:Writing|Receiving|Unpacking|Counting|Enumerating) objects:[^\r\n]*")


class TransferResult(NamedTuple):
    status: int
    output: str  # standard output and standard error together


class Network:
    """Runs transfers under one deadline. `log_directory` is a private directory for their output.

    Under a deadline, git may ask for a password only if `reachable`: the user's own command has just talked to the same
    remote, so that a slow start is more likely a prompt than a dead server.
    """

    def __init__(self, git: Git, log_directory: Path, deadline: Deadline, reachable: bool = False) -> None:
        self._git, self._log_directory, self._deadline = git, log_directory, deadline
        self._may_prompt = reachable or deadline.seconds == math.inf

    def run(self, *args: str, env: Mapping[str, str]) -> TransferResult:
        """Raise DeadlineExceeded at the deadline, and leave the transfer running unless it may be at a prompt."""
        self._deadline.check()
        is_interactive, start_time = self._may_prompt and sys.stderr.isatty(), time.monotonic()
        # Some terminals, such as Emacs's, never echo. Only an echo that goes off now shows a password prompt.
        had_echo = is_interactive and not _is_echo_off()
        env = {"LC_ALL": "C", **env} | ({} if is_interactive else {"GIT_TERMINAL_PROMPT": "0"})
        log = self._log_directory / f"transfer-{os.urandom(4).hex()}.log"
        # The output goes to a file, since a pipe would kill a transfer that outlives this process.
        with fs.create_file(log) as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            options["creationflags"] = (
                0 if is_interactive else windows.CREATE_NEW_PROCESS_GROUP | windows.CREATE_NO_WINDOW
            )
            process = self._git.start(*args, env=env, hooks=False, start_new_session=not is_interactive, **options)
        waiter = threading.Thread(target=process.wait, daemon=True)  # `wait` with a timeout polls, and so is late
        waiter.start()
        progress: list[str] = []
        while _poll_thread(waiter):
            progress = _PROGRESS.findall(os.fsdecode(fs.read_file(log)[-4096:])) or progress
            is_logging_in = time.monotonic() - start_time < _LOGIN_TIMEOUT
            if (
                is_interactive
                and not progress
                and (is_logging_in or (had_echo and _is_echo_off() and not _is_stalled(log)))
            ):
                self._deadline.restart()
            elif self._deadline.has_passed:
                console.show_activity("")
                if is_interactive and not progress:
                    _terminate_process_tree(process.pid)
                raise DeadlineExceeded(process.pid, str(log))
            elif _is_stalled(log):
                _terminate_process_tree(process.pid)
                log.write_text(f"fatal: no answer for {_STALL_TIMEOUT} seconds", encoding="utf-8")
            elif progress and time.monotonic() - start_time > 1:
                console.show_activity(progress[-1])
        if progress:
            console.show_activity("")
        output = os.fsdecode(fs.read_file(log))
        with suppress(OSError):  # on Windows, an ssh that lingers has it open
            log.unlink()
        return TransferResult(process.returncode, output)


def wait_for_process(process: int, log: Path | None) -> None:
    """Wait for `process` to exit. If it is a transfer with a `log`, terminate it when the log stalls."""
    with suppress(psutil.NoSuchProcess, ValueError):
        watched = psutil.Process(process or -1)
        while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            if log and _is_stalled(log):
                _terminate_process_tree(process)
            time.sleep(0.05)
    if log:
        with suppress(OSError):  # as above
            log.unlink()


def is_transferring(log_directory: Path) -> bool:
    """Return whether a transfer of any run is in progress."""
    return not all(map(_is_stalled, log_directory.glob("transfer-*.log")))


def _poll_thread(thread: threading.Thread) -> bool:
    thread.join(0.1)
    return thread.is_alive()


def _is_stalled(log: Path) -> bool:
    return not log.exists() or time.time() - log.stat().st_mtime > _STALL_TIMEOUT


def _terminate_process_tree(process: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process)
        for each in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.terminate()


def _is_echo_off() -> bool:
    if sys.platform == "win32":
        return False
    return not termios.tcgetattr(sys.stderr)[3] & termios.ECHO


_MAX_FETCH_ATTEMPTS = 4
_PUSH_REMOTE = "agentsync-push"
_NOT_COPIED = ("fetch", "push", "mirror", "promisor", "partialclonefilter")  # a remote helper may read any other key
# Only a failure needs these patterns, so they are not compiled at each start.
_LOCKED = "failed to update ref|cannot lock ref|incorrect old value|reference already exists"
_MOVED = r"\[rejected\]"  # by git itself, which saw the ref elsewhere
_TOO_LARGE = r"(?i)HTTP 413|error: 413|exceeds|too large|too big|size limit"
_TRANSIENT = (
    r"(?i)fatal error in commit_refs|internal (server|api) (error|unreachable)|temporarily|unavailable|try again later"
    r"|timed out|too many requests|rate limit|no space left"
)
_FORBIDDEN = r"RPC failed; HTTP 4(03|22)"
_REASON = r"(?m)^(?:remote:|error: RPC failed;) *(?!Resolving deltas|Total |Processing |Checking )(\S.*)"


class Unreachable(Deferred):
    """The remote did not answer."""


class Interrupted(Unreachable):
    """The connection broke during the upload."""


class Unavailable(Unreachable):
    """The server rejected the push because of a transient internal error."""


class RefConflict(Exception):
    """The ref is not where it was expected. If `certain` is false, it may only have been locked."""

    def __init__(self, certain: bool) -> None:
        self.certain = certain


class PushRejected(Exception):
    """The remote rejected the push."""

    def __init__(self, reason: str, too_large: bool = False) -> None:
        self.reason, self.too_large = reason, too_large


class RefChange(NamedTuple):
    commit: str  # "" deletes the ref
    expected: str | None  # the commit that the ref must still be at, or None if it must be absent


class Remote:
    """`name` is a remote's name, or a URL.

    To push by name, `config` must be the repository's configuration. A push updates only the local refs that
    `tracking_refspecs` give.
    """

    def __init__(
        self, network: Network, name: str, config: Mapping[str, list[str]] = {}, tracking_refspecs: Sequence[str] = ()
    ) -> None:
        self._network, self._name, self._config, self._tracking_refspecs = network, name, config, tracking_refspecs

    def list_refs(self, *patterns: str) -> dict[str, str]:
        result = self._require_success("ls-remote", self._run("ls-remote", "--", self._name, *patterns))
        return {ref: oid for oid, ref in re.findall(r"^([0-9a-f]{40})\t(\S+)", result.output, re.MULTILINE)}

    def fetch(self, refspecs: list[str]) -> None:
        """Fetch by patterns, with which a ref that is not there is no error, and is pruned here."""
        isolation_options = ("--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-maintenance")
        # With its filter, a partial clone would come back for the blobs later, under the lock and with no deadline.
        ref_options = ("--prune", "--no-prune-tags", "--refmap=", "--no-filter")
        for _ in range(_MAX_FETCH_ATTEMPTS):
            outcome = self._run("fetch", "--progress", *isolation_options, *ref_options, "--", self._name, *refspecs)
            has_lock_conflict = outcome.status and re.search(
                _LOCKED, outcome.output
            )  # by another fetch of this clone's
            if not has_lock_conflict:
                break
        self._require_success("fetch", outcome)

    def push(
        self, ref: str, change: RefChange, others: Mapping[str, RefChange] = {}, thorough: bool = False
    ) -> set[str]:
        """Apply `change` to `ref`, or raise. Also try the `others`, and return the refs that were accepted.

        Git leaves out only the blobs of the commit's own ancestors, unless it takes the clone to be shallow. With
        `thorough`, an empty list of shallow commits makes it leave out those of all the remote's refs too.
        """
        isolation_options = ("--no-verify", "--no-follow-tags", "--no-signed", "--recurse-submodules=no")
        changes = {ref: change, **others}
        leases = [f"--force-with-lease={name}:{each.expected or ''}" for name, each in changes.items()]
        refspecs = [f"{each.commit}:{name}" for name, each in changes.items()]
        command = ("push", "--porcelain", "--progress", *isolation_options, *leases, "--", _PUSH_REMOTE, *refspecs)
        options, env = self._define_push_remote()
        outcome = self._run(*options, *command, env=env | ({"GIT_SHALLOW_FILE": os.devnull} if thorough else {}))
        lines = re.findall(r"(?m)^(.)\t[^:\t]*:(\S+)\t(.*)", outcome.output)
        accepted = {name for flag, name, _ in lines if flag != "!"}
        if not outcome.status or ref in accepted:
            return accepted
        ref_status = next((text for _, name, text in lines if name == ref and "remote failure" not in text), "")
        if re.search(_MOVED, ref_status) or re.search(_LOCKED, ref_status):
            raise RefConflict(certain=bool(re.search(_MOVED, ref_status)))
        reasons = [reason.strip() for reason in re.findall(_REASON, outcome.output.replace("\r", "\n"))]
        too_large = bool(re.search(_TOO_LARGE, " ".join(reasons)))
        reason = " ".join(filter(None, [*reasons[:3], ref_status]))[:300]
        if ref_status and re.search(_TRANSIENT, reason) and not too_large:
            raise Unavailable(
                f"{redact_url(self._name)} has a server error: {reason}", "run `git agentsync sync` later"
            )
        if ref_status or too_large or re.search(_FORBIDDEN, outcome.output):
            raise PushRejected(reason, too_large)
        raise self._describe_failure(
            "push", outcome, Interrupted if "Writing objects" in outcome.output else Unreachable
        )

    def _define_push_remote(self) -> tuple[list[str], dict[str, str]]:
        """Return the git options and variables that define `_PUSH_REMOTE` as this remote, without its refspecs.

        A push by the remote's own name would update the refs that a concurrent fetch of the user's writes, and so make
        that fail. The values are passed in the environment because a URL may hold a password.
        """
        settings = [
            (key, value)
            for name, values in self._config.items()
            for section, _, key in [name.rpartition(".")]
            if section == f"remote.{self._name}" and key not in _NOT_COPIED
            for value in values
        ]
        settings += [] if "url" in dict(settings) else [("url", self._name)]
        settings += [("fetch", refspec) for refspec in self._tracking_refspecs]
        options, env = [], {}
        for index, (key, value) in enumerate(settings):
            env[variable := f"AGENTSYNC_REMOTE_{index}"] = value
            options.append(f"--config-env=remote.{_PUSH_REMOTE}.{key}={variable}")
        return options, env

    def _run(self, *args: str, env: Mapping[str, str] | None = None) -> TransferResult:
        # Ciphertext neither compresses nor has deltas.
        settings = ["-c", "pack.window=0", "-c", "core.compression=0", "-c", "pack.compression=0"]
        return self._network.run(*settings, *args, env=env or {})

    def _require_success(self, command: str, outcome: TransferResult) -> TransferResult:
        if outcome.status:
            raise self._describe_failure(command, outcome, Unreachable)
        return outcome

    def _describe_failure(self, command: str, outcome: TransferResult, error_type: type[Unreachable]) -> Unreachable:
        reason = GitFailed(command, os.fsencode(outcome.output)).cause
        return error_type(
            f"cannot reach {redact_url(self._name)}: {reason}", "run `git agentsync sync` when it can be reached"
        )
