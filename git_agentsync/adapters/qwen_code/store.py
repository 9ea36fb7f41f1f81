"""Qwen Code stores a session in `projects/<slug of its working directory>/chats/<id>.jsonl`."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath
lazy import hashlib

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common.folders import names_in, plain_files
from git_agentsync.adapters.common.parts import Json, text_of
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.store import Store, Summary
from git_agentsync.core.session import Place
from git_agentsync.errors import UnknownLayout
from git_agentsync.util import clock, paths, rawjson, watch
from git_agentsync.util.paths import is_same_directory
from git_agentsync.util.rawjson import as_dict, as_str
lazy from git_agentsync.adapters.common.processes import is_running, running_script, with_launchers

_OUTPUT = r"(?:[\w-]+\.output|tool-results/[\w.-]+\.txt)"
_PATH_TEMPLATES = {"plan.md": "plans/{}.md", "todos.json": "todos/{}.json"}
_PROGRAM = r"(.*[\\/])?qwen(\.\w+)?|.*[\\/]qwen-code[\\/].*\.js"


class QwenStore(Store):
    side_files = rf"outputs/{_OUTPUT}|subagents/[^/]+\.meta\.json|plan\.md|todos\.json"
    essential_files = r"(?!outputs/).+"
    subagent_logs = r"subagents/[^/]+\.jsonl"
    search_pattern = rb"tmp[/\\]+[0-9a-f]{64}[/\\]+([\w-]+\.output|tool-results[/\\]+[\w.-]+\.txt)"

    def __init__(self, env: AgentEnv) -> None:
        home, runtime = (
            re.sub(r"^~(?=$|[/\\])", ".", env.variables.get(f"QWEN_{n}", "")) for n in ("HOME", "RUNTIME_DIR")
        )
        self.home = env.store or env.home / (home or ".qwen")
        super().__init__(env.home / runtime if runtime and not env.store else self.home)
        self._process_finder = _ProcessFinder(self.home / "sessions")

    def list_directories(self) -> Iterable[str]:
        projects = self.root / "projects"
        chats = [os.path.join(projects, name, "chats") for name in names_in(projects)]
        return [*chats, *filter(os.path.isdir, (os.path.join(directory, "archive") for directory in chats))]

    def list_watched_paths(self) -> list[str]:
        side_directories = (
            watch.make_tree_path(base, name) for base in (self.root, self.home) for name in ("tmp", "plans", "todos")
        )
        return [watch.make_tree_path(self.root, "projects"), *dict.fromkeys(side_directories)]

    def get_session_id(self, directory: str, name: str) -> str | None:
        return name.removesuffix(".jsonl") if re.fullmatch(r"[0-9a-fA-F-]{32,36}\.jsonl", name) else None

    def get_log_path(self, place: Place) -> Path:
        return self.root / "projects" / _get_slug(place.directory) / "chats" / f"{place.id}.jsonl"

    def infer_working_directory(self, directory: str, roots: Sequence[str]) -> str:
        return next((root for root in roots if _get_slug(root) == _get_project_directory(directory).name), "")

    def summarize(self, path: str) -> Summary:
        summary, prompt, slug = Summary(conversation=False), "", _get_project_directory(os.path.dirname(path)).name
        for line in lines.read_head_and_tail(path):
            if line.get("subtype") == "managed_session_header_v1":  # its turns are in events that are not synced
                raise UnknownLayout(f"the managed session {path}")
            directory = as_str(line.get("cwd"))
            # `/cd` moves the log to another slug.
            if not summary.directory or _get_slug(summary.directory) != slug == _get_slug(directory):
                summary.directory = directory
            summary.created = summary.created or clock.parse_timestamp(line.get("timestamp"))
            summary.branch = as_str(line.get("gitBranch")) or summary.branch
            summary.forked_from = summary.forked_from or as_str(as_dict(line.get("forkedFrom")).get("sessionId"))
            summary.conversation = summary.conversation or "message" in line
            summary.title = as_str(as_dict(line.get("systemPayload")).get("customTitle")) or summary.title
            if line.get("type") == "user" and not line.get("subtype") and prompt[:1] in ("", "/"):
                prompt = get_prompt_text(line) or prompt
        summary.title, summary.extra = summary.title or prompt, get_output_directory(summary.directory)
        return summary

    def list_files(self, log: str, summary: Summary, owned: Sequence[str]) -> dict[str, str]:
        """Return the side files. A project's sessions share one output directory, so only referenced outputs count."""
        session_id, outputs = Path(log).stem, (re.sub(r"[/\\]+", "/", name) for name in summary.matches)
        relative_paths = {f"outputs/{name}": f"{summary.extra}/{name}" for name in outputs}
        relative_paths |= {name: template.format(session_id) for name, template in _PATH_TEMPLATES.items()}
        candidates = {name: str(self._get_base_directory(name) / path) for name, path in relative_paths.items()}
        file_paths = {name: path for name, path in candidates.items() if os.path.lexists(path)}
        subagent_directory = _get_project_directory(os.path.dirname(log)) / "subagents" / session_id
        subagents = plain_files(subagent_directory, "subagents/", links=True)
        return file_paths | {name: entry.path for name, entry in subagents}

    def get_file_location(self, log: Path, name: str, place: Place) -> tuple[Path, str]:
        group, _, rest = name.partition("/")
        if group == "subagents":
            return _get_project_directory(str(log.parent)), f"subagents/{place.id}/{rest}"
        relative_path = (
            f"{get_output_directory(place.directory)}/{rest}" if rest else _PATH_TEMPLATES[name].format(place.id)
        )
        return self._get_base_directory(name), relative_path

    def find_pid(self, session_id: str, directory: str) -> int | None:
        log = self.get_log_path(Place(session_id, directory, directory))
        return self._process_finder.find_pid(log, directory) if log.exists() else None

    def _get_base_directory(self, name: str) -> Path:
        return self.home if name == "plan.md" else self.root


def get_prompt_text(line: Json) -> str:
    """Return the user's input in `line`, without the text that hooks and editors injected."""
    display_text = as_str(as_dict(line.get("systemPayload")).get("displayText"))
    injected = r"(?s)<(system-reminder|qwen:user-prompt-submit-context)>.*?</\1>\s*"
    return display_text or re.sub(injected, "", text_of(as_dict(line.get("message")).get("parts")))


def get_output_directory(directory: str) -> str:
    """Return the store-relative directory for the large tool outputs of the sessions in `directory`."""
    return f"tmp/{hashlib.sha256(rawjson.replace_surrogates(_normalize_case(directory)).encode()).hexdigest()}"


def _normalize_case(directory: str) -> str:
    return directory.lower() if isinstance(paths.parse_path(directory), PureWindowsPath) else directory


@lru_cache(maxsize=64)  # `summarize` calls this for each line
def _get_slug(directory: str) -> str:
    """Return the name below `projects/` for `directory`. A character of two UTF-16 code units becomes two dashes."""
    return re.sub(r"[^a-zA-Z0-9]", lambda match: "--" if match[0] > "\uffff" else "-", _normalize_case(directory))


def _get_project_directory(directory: str) -> Path:
    return Path(directory).parents[1 if os.path.basename(directory) == "archive" else 0]


class _ProcessFinder:
    """Finds the process that has a session open. Qwen Code registers terminal and editor sessions, not headless runs.

    The process table is scanned once per instance, for a batch of reads and writes.
    """

    def __init__(self, registry: Path) -> None:
        self._registry = registry

    def find_pid(self, log: Path, directory: str) -> int | None:
        """Return the pid that registered the session, or else that of a headless run that may be writing `log`."""
        if registered_pid := self._read_registry().get(log.stem):
            return registered_pid
        for pid, cwd, start_time, argv in self._headless_processes:
            if is_same_directory(cwd, directory) and (log.stem in argv or start_time <= log.stat().st_mtime):
                return pid
        return None

    def _read_registry(self) -> dict[str, int]:
        pids: dict[str, int] = {}
        for name in names_in(self._registry):
            with suppress(OSError):
                match rawjson.parse_object((self._registry / name).read_bytes()):
                    case {"pid": int(pid), "sessionId": str(session_id), "startedAt": int(start_time)}:
                        pids |= {session_id: pid} if is_running(pid, start_time / 1000) else {}
        return pids

    @cached_property
    def _headless_processes(self) -> list[tuple[int, str, float, list[str]]]:
        registered = with_launchers(self._read_registry().values())
        return [process for process in running_script(_PROGRAM) if process[0] not in registered]
