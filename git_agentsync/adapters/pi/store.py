"""pi stores a session in `sessions/--<directory>--/<time>_<id>.jsonl`, or in the flat directory `sessionDir`.

A log can have any name. pi identifies it by the id in its header.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
lazy import subprocess

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common.folders import names_in
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.store import Store, Summary
from git_agentsync.adapters.pi.format import get_text, is_known_version
from git_agentsync.core.session import Place
from git_agentsync.errors import Damaged, Deferred
from git_agentsync.util import clock, rawjson
from git_agentsync.util.paths import is_same_directory
from git_agentsync.util.programs import find_program
lazy from git_agentsync.adapters.common.processes import running_script

_SCAN_INTERVAL = 3600  # seconds between scans of a checkout for subdirectories with their own settings
# pi renames its process, except on Windows.
_PROGRAM = r"(.*[\\/])?pi(-rpc|\.exe)?|.*[\\/]pi-coding-agent[\\/].*cli\.js"


class SessionDirectories:
    """Resolves pi's `sessionDir`. A project-level or relative setting depends on the working directory."""

    def __init__(self, env: AgentEnv) -> None:
        self._env, self._env_setting = env, env.variables.get("PI_CODING_AGENT_SESSION_DIR", "")
        self.root = env.store or self._expand_home(env.variables.get("PI_CODING_AGENT_DIR") or "~/.pi/agent")
        self._overridden: dict[str, bool] = env.cache.setdefault("own folder", {})  # a set, stored as a JSON object
        # By checkout: the interval number of its last scan.
        self._scan_periods: dict[str, int] = env.cache.setdefault("searched", {})
        self._roots: list[str] = []  # of the last scan

    def list_directories(self) -> list[str]:
        """Return the global session directory and the known project-level ones."""
        directories = [self._global_directory, *map(self._get_project_override, self._overridden)]
        return [str(directory) for directory in directories if directory]

    def resolve_directory(self, directory: str) -> Path | None:
        """Return the session directory for the working directory `directory`, or None if it is the default."""
        if override := self._get_project_override(directory):
            self._overridden[directory] = True
        return override or self._global_directory

    def scan_checkouts(self, roots: Sequence[str]) -> None:
        """Record the directories in `roots` that have their own session directory. pi has no index of them."""
        for directory in [path for path in self._overridden if not self._get_project_override(path)]:
            del self._overridden[directory]
        period = int(time.time() // _SCAN_INTERVAL)
        self._roots = list(filter(os.path.isabs, roots))
        for root in self._roots:
            is_due, self._scan_periods[root] = self._scan_periods.get(root) != period, period
            for directory in _walk_checkout(root) if is_due or self._is_relative else [root]:
                if (override := self._get_project_override(directory)) and override.is_dir():
                    self._overridden[directory] = True

    def list_settings_files(self) -> list[str] | None:
        """Return the settings files that were read, or None if a project has its own session directory."""
        if self._is_relative or any(map(self._get_project_override, [*self._roots, *self._overridden])):
            return None
        config_directories = (os.path.join(path, ".pi") for path in self._roots)
        return [os.path.join(directory, "settings.json") for directory in (str(self.root), *config_directories)]

    def require_ignored(self, log: Path, directory: str) -> None:
        """Raise Deferred if git does not ignore `log`, since `git add` would stage the plaintext transcript."""
        if log.parent != self._get_project_override(directory) or not (git := find_program("git")):
            return
        log = log.resolve()
        ancestor = next(parent for parent in log.parents if parent.is_dir())
        variables = {name: value for name, value in self._env.variables.items() if not name.startswith("GIT_")}
        command = [git, "-C", str(ancestor), "check-ignore", "-q", str(log.relative_to(ancestor))]
        if subprocess.run(command, env=variables, capture_output=True, check=False).returncode == 1:
            raise Deferred(
                f"pi's `sessionDir` is {log.parent}, which git does not ignore, so the transcript could be committed",
                "add that directory to .gitignore or .git/info/exclude, then run `git agentsync sync`",
            )

    @cached_property
    def _global_setting(self) -> str:
        return self._env_setting or _read_session_dir(self.root)

    @cached_property
    def _global_directory(self) -> Path | None:
        path = self._expand_home(self._global_setting)
        return path if path.is_absolute() else None

    @property
    def _is_relative(self) -> bool:
        return bool(self._global_setting) and not self._global_directory

    def _get_project_override(self, directory: str) -> Path | None:
        project_setting = "" if self._env_setting else _read_session_dir(os.path.join(directory, ".pi"))
        if not project_setting and not self._is_relative:
            return None
        return Path(os.path.normpath(directory / self._expand_home(project_setting or self._global_setting)))

    def _expand_home(self, path: str) -> Path:
        return self._env.home / path[2:] if path[:2] in ("~", "~/", "~\\") else Path(path)


def _walk_checkout(root: str) -> Iterator[str]:
    for directory, subdirectories, _ in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".") and name != "node_modules"]
        yield directory


def _read_session_dir(directory: str | Path) -> str:
    """Return `sessionDir` from the `settings.json` in `directory`, or an empty string."""
    with suppress(OSError, ValueError), open(os.path.join(directory, "settings.json"), "rb") as file:
        settings = rawjson.parse_object(file.read().removeprefix(b"\xef\xbb\xbf")) or {}
        return rawjson.as_str(settings.get("sessionDir"))
    return ""


class PiStore(Store):
    search_pattern = rb'\A(\{"type": ?"session_info".*)'
    has_header_ids = True
    identifies_open_sessions = False

    def __init__(self, session_directories: SessionDirectories) -> None:
        super().__init__(session_directories.root)
        self._session_directories = session_directories

    def list_directories(self) -> list[str]:
        default_directories = [os.path.join(self.root, "sessions", name) for name in names_in(self.root / "sessions")]
        return list(dict.fromkeys([*default_directories, *self._session_directories.list_directories()]))

    def list_watched_paths(self) -> list[str] | None:
        settings = self._session_directories.list_settings_files()
        return settings and [str(self.root / "sessions"), *settings]

    def get_session_id(self, directory: str, name: str) -> str | None:
        return _parse_filename_id(name) if name.endswith(".jsonl") else None

    def get_log_path(self, place: Place) -> Path:
        name = f"{re.sub('[:.]', '-', clock.format_timestamp(clock.get_time_ms()))}_{place.id}.jsonl"
        configured = self._session_directories.resolve_directory(place.directory)
        return (configured or self.root / "sessions" / _get_slug(place.directory)) / name

    def infer_working_directory(self, directory: str, roots: Sequence[str]) -> str:
        return next((root for root in roots if _get_slug(root) == os.path.basename(directory)), "")

    def summarize(self, path: str) -> Summary:
        summary = Summary(conversation=False)
        for entry in lines.read_head_and_tail(path):
            match entry:
                case {"type": "session", "cwd": str(directory)}:
                    summary.directory, summary.created = directory, clock.parse_timestamp(entry.get("timestamp"))
                    summary.forked_from = _read_session_id(rawjson.as_str(entry.get("parentSession")))
                    summary.id = summary.id or rawjson.as_str(entry.get("id"))
                    summary.conversation |= not is_known_version(entry)  # listed, so that reading it raises
                case {"type": "message", "message": dict(message)}:
                    summary.conversation = True
                    if message.get("role") == "user" and not summary.title:
                        summary.title = re.sub(r"(?s)^(\s*<(skill|file) .*?</\2>)*\s*", "", get_text(message))
        if summary.conversation and not summary.id:
            raise Damaged(f"{path} has no session header", "restore its first line, or remove the file")
        return summary

    def apply_matches(self, summary: Summary) -> None:
        title_entry = rawjson.parse_object(summary.matches[-1]) if summary.matches else None
        summary.title = rawjson.as_str((title_entry or {}).get("name")).strip() or summary.title

    def find_pid(self, session_id: str, directory: str) -> int | None:
        """Return the pid of any pi process in `directory`. pi takes no lock, and overwrites its argv."""
        return next((pid for pid, cwd in self._processes if is_same_directory(cwd, directory)), None)

    @cached_property
    def _processes(self) -> list[tuple[int, str]]:
        return [process[:2] for process in running_script(_PROGRAM)]


def _read_session_id(path: str) -> str:
    """Return the header id of the log at `path`, or the id in its name if it cannot be read."""
    header = None
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            header = rawjson.parse_object(lines.strip_line(file.readline(1 << 16)))
    return rawjson.as_str((header or {}).get("id")) or _parse_filename_id(re.split(r"[/\\]", path)[-1])


def _get_slug(directory: str) -> str:
    return "--{}--".format(re.sub(r"[/\\:]", "-", re.sub(r"^[/\\]", "", directory)))


def _parse_filename_id(name: str) -> str:
    return re.sub(r"^\d{4}-[\dT-]+Z_", "", name.removesuffix(".jsonl"))
