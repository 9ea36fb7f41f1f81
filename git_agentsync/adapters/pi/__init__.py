"""pi stores one JSON Lines file per session, in a directory named after the working directory."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common.settings import HookCommand, HookFile
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.adapters.jsonl.adapter import JsonlAdapter
from git_agentsync.adapters.pi.format import TYPES, PiFormat
from git_agentsync.adapters.pi.store import PiStore, SessionDirectories
from git_agentsync.core.session import LocalSession, Update, Written

# pi has no hooks in its settings, but loads extensions.
_EXTENSION = """\
export default (pi) => {
  pi.on("session_start", async (_, { cwd, sessionManager, ui }) => {
    const source = sessionManager.getEntries().some((entry) => entry.type === "message") ? "resume" : "new";
    const notice = await agentsync("start", cwd, { session_id: sessionManager.getSessionId(), source });
    if (notice) ui.notify(notice, "warning");
  });
  pi.on("before_agent_start", async (_, { cwd, sessionManager, ui }) => {
    const input = { hook_event_name: "UserPromptSubmit", session_id: sessionManager.getSessionId(), prompt: "" };
    const notice = await agentsync("progress", cwd, input);
    if (notice) ui.notify(notice, "warning");
  });
  pi.on("turn_start", (_, { cwd }) => void agentsync("progress", cwd));
  pi.on("agent_settled", async (_, { cwd }) => void (await agentsync("turn", cwd)));
  pi.on("session_shutdown", async (_, { cwd }) => void (await agentsync("end", cwd)));
};
"""


class Pi(JsonlAdapter):
    label = "pi"
    program = "pi"
    variables = ("PI_CODING_AGENT_DIR", "PI_CODING_AGENT_SESSION_DIR")
    cache_version = 2
    tried = Tried(
        "1.11.0",
        f"{TYPES} format-2 format-3",
        types_of=lambda line: [
            line.get("type"),
            f"format-{line['version']}" if type(line.get("version")) is int else None,
        ],
        package="@earendil-works/pi-coding-agent",
    )

    def __init__(self, env: AgentEnv) -> None:
        self._session_directories = SessionDirectories(env)
        super().__init__(env, PiStore(self._session_directories), PiFormat())

    def sessions(self, roots: Sequence[str] | None) -> Iterable[LocalSession]:
        self._session_directories.scan_checkouts(roots or ())
        return super().sessions(roots)

    def write(self, update: Update, journal: Path) -> Written:
        local, place = update.local, update.place
        log = Path(local.location) if local and local.directory == place.directory else self._store.get_log_path(place)
        self._session_directories.require_ignored(log, place.directory)
        return super().write(update, journal)

    def resume_command(self, session_id: str) -> list[str]:
        return ["pi", "--session", session_id]

    def skills_folder(self) -> Path | None:
        return self.store / "skills"

    def hooks(self, command: HookCommand) -> HookFile:
        return HookFile(self.store / "extensions" / "git-agentsync.js", command.javascript(_EXTENSION))
