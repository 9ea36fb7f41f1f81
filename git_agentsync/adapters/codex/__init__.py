"""The adapter for OpenAI's Codex CLI. docs/agents/codex.md describes what is synced and how forks are merged.

Every push lists sessions, so the modules that listing does not need are imported lazily.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
lazy import hashlib
lazy import json

from git_agentsync.adapters.base import Adapter, AgentEnv, require_installed, uuid_from
from git_agentsync.adapters.codex import format
from git_agentsync.adapters.codex.store import Store, cache_search_path, index_sessions
from git_agentsync.adapters.common.settings import LONGEST_HOOK, USUAL_EVENTS, HookCommand, HookSettings
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.adapters.jsonl import lines
from git_agentsync.core.events import Event
from git_agentsync.core.model import Record
from git_agentsync.core.session import Cursor, FileBudget, LocalSession, Place, Reading, Update, Written
from git_agentsync.util import fs
lazy from git_agentsync.adapters.codex.events import compose_records, parse_events
lazy from git_agentsync.adapters.codex.reader import read_session
lazy from git_agentsync.adapters.codex.writer import preview_write, rollback_write, write_session
lazy from git_agentsync.adapters.jsonl.adapter import describe_untested

_SESSION_END_TIMEOUT = 3  # seconds; the maximum that Codex allows a SessionEnd hook


def _is_trusted(hooks: HookSettings, config_path: Path, windows: bool) -> bool:
    """Return whether `config_path` trusts the installed `Stop` entry. Trust in an earlier entry does not count.

    Codex runs a hook only while `config.toml` contains the hash of its entry, which `/hooks` records.
    """
    config = fs.read_file(config_path)
    for entry in hooks.list_installed_entries("Stop"):
        command = entry.get("commandWindows", entry["command"]) if windows else entry["command"]
        handler = {"type": "command", "command": command, "timeout": entry.get("timeout"), "async": False}
        identity = {"event_name": "stop", "hooks": [handler]}
        canonical = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        if hashlib.sha256(canonical.encode(errors="replace")).hexdigest().encode() in config:
            return True
    return False


class Codex(Adapter):
    label = "Codex"
    title_label = "title"
    variables = ("CODEX_HOME", "CODEX_SQLITE_HOME")
    cache_version = 3
    tried = Tried(
        "0.177.4",
        "session_meta response_item event_msg turn_context world_state token_usage_record compacted",
        version_at="payload.cli_version",
    )

    def __init__(self, env: AgentEnv) -> None:
        super().__init__(env)
        self.store = env.store or Path(env.variables.get("CODEX_HOME") or env.home / ".codex")
        self._store = Store(self.store, env)

    def check(self) -> str:
        cache_search_path(self.env)
        require_installed(self, "codex")
        index_path = self._store.database.index_path
        return f"rollout files, indexed in {index_path.name}" if index_path else "rollout files, not indexed yet"

    def untried(self) -> str:
        return describe_untested(self, "codex")

    def sessions(self, roots: Sequence[str] | None) -> Iterable[LocalSession]:
        return self._store.list_sessions(roots)

    def watched(self) -> list[str]:
        return self._store.list_watched_paths()

    def find(self, session_id: str) -> LocalSession | None:
        return self._store.find_session(session_id)

    def read(self, session: LocalSession, cursor: Cursor, budget: FileBudget | None = None) -> Reading:
        return read_session(self._store, session.id, cursor)

    def write(self, update: Update, journal: Path) -> Written:
        require_installed(self, "codex")
        return write_session(self._store, update, journal)

    def index(self, session_ids: Collection[str]) -> dict[str, str]:
        return index_sessions(self._store, self.env, session_ids)

    def preview(self, journal: Path) -> list[str]:
        return preview_write(journal)

    def rollback(self, session: LocalSession, journal: Path) -> None:
        rollback_write(self._store, journal)

    def resume_command(self, session_id: str) -> list[str]:
        return ["codex", "resume", session_id]

    def events(self, records: Iterable[Record]) -> Iterator[Event]:
        return parse_events(records)

    def new_id(self, seed: bytes) -> str:
        return uuid_from(seed)

    def latest_records(self, session: LocalSession) -> Iterable[Record]:
        return lines.read_backwards(session.location, format.MAIN) if session.location.endswith(".jsonl") else ()

    def compose(self, events: Sequence[Event], place: Place, title: str) -> list[Record]:
        return compose_records(events, place, title)

    def skills_folder(self) -> Path | None:
        return self.store / "skills"

    def hooks(self, command: HookCommand) -> HookSettings:
        entries = {
            event: {
                "type": "command",
                "command": command.posix(trigger),
                "commandWindows": command.powershell(trigger),
                "timeout": LONGEST_HOOK,
            }
            for event, trigger in USUAL_EVENTS.items()
        }
        entries["SessionEnd"]["timeout"] = _SESSION_END_TIMEOUT
        hooks = HookSettings(self.store / "hooks.json", entries)
        if not _is_trusted(hooks, self.store / "config.toml", command.windows):
            hooks.advice = "it runs the hooks only once you trust them in `/hooks`"
        return hooks
