"""The adapter for Gemini CLI, which keeps an append-only edit log for each session, in a directory for each project.

Every push lists sessions, so the modules that listing does not need are imported lazily.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from git_agentsync.adapters.base import Adapter, AgentEnv, require_installed, uuid_from
from git_agentsync.adapters.common.settings import HookCommand, HookSettings, Moment
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.adapters.gemini_cli.store import ProcessSnapshot, Store
from git_agentsync.core.events import Event
from git_agentsync.core.model import Record
from git_agentsync.core.session import Cursor, FileBudget, LocalSession, Place, Reading, Update, Written
lazy from git_agentsync.adapters.common.transaction import preview
lazy from git_agentsync.adapters.gemini_cli.events import compose_records, parse_events
lazy from git_agentsync.adapters.gemini_cli.reader import read_session
lazy from git_agentsync.adapters.gemini_cli.writer import rollback_write, write_session
lazy from git_agentsync.adapters.jsonl.adapter import describe_untested

_HOOKS: dict[str, Moment] = {
    "SessionStart": "start",
    "BeforeAgent": "progress",
    "AfterTool": "progress",
    "AfterAgent": "turn",
    "SessionEnd": "end",
}


class GeminiCli(Adapter):
    label = "Gemini CLI"
    title_label = "title"
    variables = ("GEMINI_CLI_HOME",)
    cache_version = 2
    tried = Tried(
        "0.72.0",
        "user gemini info error warning $set $patch $rewindTo",
        types_of=lambda line: [line.get("type"), *(name for name in line if name.startswith("$"))],
        package="@google/gemini-cli",
    )

    def __init__(self, env: AgentEnv) -> None:
        super().__init__(env)
        self.store = env.store or Path(env.variables.get("GEMINI_CLI_HOME") or env.home) / ".gemini"
        self._store, self._activity = Store(self.store, env.cache), ProcessSnapshot()

    def check(self) -> str:
        require_installed(self, "gemini")
        return "session logs as in release 0.72"

    def untried(self) -> str:
        return describe_untested(self, "gemini")

    def sessions(self, roots: Sequence[str] | None) -> Iterable[LocalSession]:
        self._activity = ProcessSnapshot()
        return self._store.list_sessions(roots)

    def watched(self) -> list[str]:
        return self._store.watched_paths

    def find(self, session_id: str) -> LocalSession | None:
        return self._store.find_session(session_id)

    def find_damaged_file(self, session_id: str) -> str | None:
        log_paths = sorted(self._store.get_log_paths(session_id))
        return next((path for path in log_paths if os.path.isfile(path) and not os.path.getsize(path)), None)

    def listed_as(self, directory: str) -> str:
        return self._store.projects.get_registered_spelling(directory)

    def read(self, session: LocalSession, cursor: Cursor, budget: FileBudget | None = None) -> Reading:
        self._store.require_migrated(session)
        return read_session(self._store, self._activity, session, cursor, budget)

    def write(self, update: Update, journal: Path) -> Written:
        self.check()
        if update.local:
            self._activity.require_closed(update.local)
        return write_session(self._store, update, journal)

    def preview(self, journal: Path) -> list[str]:
        return preview(journal)

    def rollback(self, session: LocalSession, journal: Path) -> None:
        ProcessSnapshot().require_closed(session)
        rollback_write(journal)

    def resume_command(self, session_id: str) -> list[str]:
        return ["gemini", "--resume", session_id]

    def events(self, records: Iterable[Record]) -> Iterator[Event]:
        return parse_events(records)

    def new_id(self, seed: bytes) -> str:
        return uuid_from(seed)

    def compose(self, events: Sequence[Event], place: Place, title: str) -> list[Record]:
        return compose_records(events, place.id, title)

    def skills_folder(self) -> Path | None:
        return self.store / "skills"

    def hooks(self, command: HookCommand) -> HookSettings:
        entries = {
            event: {"type": "command", "name": "git-agentsync", "command": command.native(trigger)}
            for event, trigger in _HOOKS.items()
        }
        return HookSettings(self.store / "settings.json", entries, disabled_by=(("hooksConfig", "enabled"), False))
