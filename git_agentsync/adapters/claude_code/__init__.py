"""Claude Code stores one JSON Lines transcript per session, in a directory named after the working directory.

Every push lists sessions, so modules that only reading or writing needs are imported lazily.
"""

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.claude_code.format import ClaudeFormat
from git_agentsync.adapters.claude_code.store import ClaudeStore, get_memory_session
from git_agentsync.adapters.common.settings import LONGEST_HOOK, USUAL_EVENTS, HookCommand, HookSettings, Moment
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.adapters.jsonl.adapter import JsonlAdapter
from git_agentsync.core.session import PROJECT_SESSION, Cursor, FileBudget, LocalSession, Reading, Update, Written
from git_agentsync.util import watch
from git_agentsync.util.paths import Roots
lazy from git_agentsync.adapters.claude_code import memory


class ClaudeCode(JsonlAdapter):
    label = "Claude Code"
    title_label = "custom-title"
    program = "claude"
    variables = ("CLAUDE_CONFIG_DIR", "CLAUDE_CODE_PROJECT_DIR_NAME")
    cache_version = 2
    tried = Tried(
        "2.1.358",
        """user assistant attachment system progress summary last-prompt custom-title ai-title agent-name tag mode
        permission-mode cost-state tools-used atis-latch api-request-route worktree-state relocated queue-operation
        call-started file-history-snapshot file-history-delta api-request api-request-shape api-request-blob""",
    )
    _store: ClaudeStore

    def __init__(self, env: AgentEnv) -> None:
        super().__init__(env, ClaudeStore(env), ClaudeFormat())

    def sessions(self, roots: Sequence[str] | None) -> Iterable[LocalSession]:
        sessions = self._listing.list_sessions(roots)
        if roots:
            directory = self._get_memory_directory(roots[0])
            self._listing.watched_paths.append(watch.make_tree_path(directory))
            # Slugs can collide, and memory in a directory shared with another project may belong to that project.
            is_exclusive = all(map(Roots(roots).contains, self._listing.get_working_directories(str(directory.parent))))
            if is_exclusive and (memory_session := get_memory_session(directory, roots[0])):
                sessions.append(memory_session)
        return sessions

    def read(self, session: LocalSession, cursor: Cursor, budget: FileBudget | None = None) -> Reading:
        if session.conversation:
            return super().read(session, cursor, budget)
        return memory.read_memory(session, cursor)

    def write(self, update: Update, journal: Path) -> Written:
        if update.place.id != PROJECT_SESSION:
            return super().write(update, journal)
        self.check()
        directory = Path(update.local.location) if update.local else self._get_memory_directory(update.place.root)
        return memory.write_memory(directory, update, journal)

    def listed_as(self, directory: str) -> str:
        """Return the real path. On macOS Claude Code normalizes it to NFC, whichever form the file system returns."""
        real_path = super().listed_as(directory)
        return unicodedata.normalize("NFC", real_path) if sys.platform == "darwin" else real_path

    def skills_folder(self) -> Path | None:
        return self.store / "skills"

    def hooks(self, command: HookCommand) -> HookSettings:
        events: dict[str, Moment] = {**USUAL_EVENTS, "Notification": "progress"}
        entries = {  # on Windows, Claude Code runs hooks in Git Bash
            event: {"type": "command", "command": command.posix(moment, git_bash=True), "timeout": LONGEST_HOOK}
            for event, moment in events.items()
        }
        return HookSettings(self.store / "settings.json", entries, disabled_by=(("disableAllHooks",), True))

    def _get_memory_directory(self, root: str) -> Path:
        """Return the memory directory of the main checkout `root`, which its subdirectories and worktrees share."""
        return self._store.get_project_directory(root) / "memory"
