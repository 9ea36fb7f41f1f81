"""OpenCode 1.x: sessions in `opencode.db`, ordered by time, with a log of every change."""

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import ClassVar, NamedTuple
from urllib.parse import quote, urlsplit
lazy import hashlib

from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common import jsonc
from git_agentsync.adapters.common.folders import names_in
from git_agentsync.adapters.common.settings import HookCommand, HookFile
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.adapters.sqlite import SqliteAdapter
from git_agentsync.adapters.sqlite.database import Database, Dialect, Row, RowsByTable
from git_agentsync.adapters.sqlite.format import Message
from git_agentsync.core.session import Cursor, FileBudget, LocalSession, Place, Reading
from git_agentsync.errors import AgentsyncError, Deferred, NotInstalled, UnknownLayout
from git_agentsync.util import clock, paths, rawjson, watch
from git_agentsync.util.paths import Roots
from git_agentsync.util.programs import find_program
from git_agentsync.util.rawjson import as_dict, as_list, as_str
from git_agentsync.util.watch import get_change_token
lazy from git_agentsync.adapters.common.processes import holders, works_in

# The plug-in that runs the hook of `autosync`, because OpenCode has no hooks in its settings. No event reports that
# a session was opened, so the check for newer turns runs at its first prompt.
_PLUGIN = """\
export const GitAgentsync = async ({ client, directory }) => {
  const seen = new Set();
  const showNotice = (message) => {
    if (message) client.tui.showToast({ body: { message, variant: "warning", duration: 30000 } }).catch(() => {});
  };
  agentsync("start", directory);
  return {
    event: async ({ event }) => {
      if (event.type === "session.created") seen.add(event.properties.info.id);
      if (event.type === "session.idle") await agentsync("turn", directory);
      if (event.type === "permission.asked") await agentsync("progress", directory);
    },
    "chat.message": async ({ sessionID }) => {
      const input = { hook_event_name: "UserPromptSubmit", session_id: sessionID, prompt: "" };
      const notice = await agentsync("progress", directory, input);
      showNotice(notice);
      if (seen.has(sessionID)) return;
      seen.add(sessionID);
      const message = await agentsync("start", directory, { session_id: sessionID, source: "resume" });
      if (message) showNotice([notice, message].filter(Boolean).join(" ")); // a toast replaces the previous one
    },
    "tool.execute.after": async () => void agentsync("progress", directory),
    dispose: async () => void (await agentsync("end", directory)),
  };
};
"""


Model = tuple[str, str]  # the provider's id and the model's

# Git sets these for a hook, and they would redirect the git commands below to the hook's repository.
_REPOSITORY_VARIABLES = {"GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}

# The oldest migration at which OpenCode was seen to log every change. Before it the log may be switched off.
_LOGGING_SCHEMA = 20260622202450
_USAGE_COLUMNS = (
    "cost",
    "tokens_input",
    "tokens_output",
    "tokens_reasoning",
    "tokens_cache_read",
    "tokens_cache_write",
)
_OUTPUT_WRAPPER = r"\A\(no output\)(?=\Z|\n\n<)|\n\n<(bash|shell)_metadata>\n[^<]*</\1_metadata>\Z"
_LATEST_MESSAGE_SQL = (
    "select {} from message where session_id = ? and json_valid(data) and {} order by time_created desc, id desc"
)


class Settings:
    """Locates the directories and files that are named after `program`, by the XDG variables on every system."""

    def __init__(self, env: AgentEnv, program: str, *former_names: str) -> None:
        self._env, self._program, self._names = env, program, (program, *former_names)
        self.config, self._state = (
            self._get_xdg_directory("CONFIG", ".config"),
            self._get_xdg_directory("STATE", ".local/state"),
        )
        self.data = self._get_xdg_directory("DATA", ".local/share")
        self.database = self.data / (self._get_variable("DB") or f"{program}.db")
        if env.store:
            self.database = env.store / f"{program}.db" if env.store.is_dir() else env.store
            self.data = self.database.parent

    def list_models(self, place: Place) -> Iterator[Model]:
        """Yield the configured models in order of precedence, and then the recently used ones."""
        names = [f"{name}.{suffix}" for name in self._names for suffix in ("jsonc", "json")]
        subdirectories = [*(f".{name}" for name in self._names), ""]
        directories = [
            Path(parent, subdirectory) for parent in (place.directory, place.root) for subdirectory in subdirectories
        ]
        files = [directory / name for directory in directories for name in names]
        if custom := self._get_variable("CONFIG"):
            files.append(Path(custom))
        files += [self.config / name for name in (*names, "config.json")]
        for config in (jsonc.parse(self._get_variable("CONFIG_CONTENT")), *map(jsonc.read, files)):
            provider, _, name = as_str(config.get("model")).partition("/")
            if name and "{" not in provider + name:  # `{env:NAME}` and the like are for OpenCode to fill in
                yield provider, name
        for model in map(as_dict, as_list(jsonc.read(self._state / "model.json").get("recent"))):
            if (provider := as_str(model.get("providerID"))) and (name := as_str(model.get("modelID"))):
                yield provider, name

    def _get_variable(self, name: str) -> str:
        return self._env.variables.get(f"{self._program.upper()}_{name}", "")

    def _get_xdg_directory(self, kind: str, default: str) -> Path:
        return Path(self._env.variables.get(f"XDG_{kind}_HOME") or self._env.home / default, self._program)


class Repository(NamedTuple):
    """The facts about a git repository from which OpenCode derives its project, by which it lists sessions."""

    worktree: str = "/"
    remote_id: str | None = None
    cached_id: str = ""  # the id that OpenCode has cached in the git directory
    root_commits: tuple[str, ...] = ()

    @property
    def project_id(self) -> str:
        return self.remote_id or self.cached_id or min(self.root_commits, default="global")

    def is_commit_id(self, project_id: str) -> bool:
        """Return whether `project_id`, recorded for this repository's directory, is a commit.

        An id derived from a remote has the same form. So one that is not a root commit here counts only if projects are
        named after commits, and then shows that the directory held another repository.
        """
        by_commit = self.root_commits and not self.remote_id and project_id != self.cached_id
        return bool(by_commit) or project_id in self.root_commits


def compute_remote_id(url: str) -> str | None:
    """Return the project id for a remote's URL, or None if the remote is on this machine."""
    host = path = ""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*:", url):
        # Whatever starts like a scheme is a URL to OpenCode, so `host:path` without a user has no host.
        try:
            parts = urlsplit(url)
            if parts.scheme != "file":
                host, path = parts.hostname or "", quote(parts.path, safe="/%!$&'()*+,:;=@[]|")
        except ValueError:
            return None
    elif match := re.fullmatch(r"(?:[^@/:]+@)?([^/:]+):(.+)", url):
        host, path = match.groups()
    path = re.sub(r"\.git/?$", "", path.lstrip("/")).rstrip("/")
    if not host or not path:
        return None
    return hashlib.sha1(f"git-remote:{host.lower()}/{path}".encode(), usedforsecurity=False).hexdigest()


def inspect_repository(env: AgentEnv, directory: str, program: str) -> Repository:
    """Query git about the repository that contains `directory`, if any."""
    if not os.path.isdir(directory):
        return Repository()
    if (git_path := find_program("git")) is None:
        raise Deferred(f"git is needed to find {program}'s project", "put git on the PATH")
    variables = {name: value for name, value in env.variables.items() if name not in _REPOSITORY_VARIABLES}

    def run_git(*arguments: str) -> list[str]:
        result = subprocess.run(
            [git_path, "-C", directory, *arguments], env=variables, capture_output=True, check=False
        )
        return [] if result.returncode else os.fsdecode(result.stdout).splitlines()

    locations = run_git("rev-parse", "--show-toplevel", "--git-common-dir")
    if len(locations) != 2:
        return Repository()
    id_file = Path(directory, locations[1], program)
    return Repository(
        locations[0],
        compute_remote_id("".join(run_git("remote", "get-url", "origin")).strip()),
        id_file.read_text(encoding="utf-8", errors="replace").strip() if id_file.is_file() else "",
        tuple(run_git("rev-list", "--max-parents=0", "HEAD")),
    )


class OpenCodeDialect(Dialect):
    label = "OpenCode"
    program: ClassVar[str] = "opencode"
    former_names: ClassVar[tuple[str, ...]] = ()  # names under which a fork still reads settings
    default_agent: ClassVar[str] = "build"
    migration_table = "migration"
    newer_table = "session_v2"
    position = "time_created"
    message_order = "time_created, id"
    part_order = "id"
    part_prefix = "prt"
    session_columns = ("slug", "title", "version", "time_created")
    label_columns: ClassVar = {"title": ("title",), "archived": ("time_archived",)}
    tools: ClassVar = {"bash": "run", "write": "write", "edit": "edit", "question": "ask"}
    tools |= {"apply_patch": "patch", "patch": "patch"}
    tool_fields = ("filePath", "oldString", "newString", "patchText")
    side_directories = ("tool-output",)
    owned_condition = "s.parent_id is not null"
    untitled_condition = "s.title glob 'New session - ????-??-??T*Z'"

    def __init__(self, env: AgentEnv, settings: Settings) -> None:
        super().__init__(env, settings.database, settings.data)
        self._models = cache(lambda root, directory: list(settings.list_models(Place("", root, directory))))
        self._repository = cache(partial(inspect_repository, env, program=self.program))

    def build_change_query(self, db: Database) -> str:
        logged = (
            "(select seq from event_sequence where aggregate_id = s.id)" if db.get_columns("event_sequence") else "0"
        )
        archived = "s.time_archived" if "time_archived" in db.get_columns("session") else "0"
        last_message = "(select time_updated from message where session_id = s.id order by time_created desc limit 1)"
        return f"{logged}, {archived}, {last_message}"

    def get_provenance(self, db: Database, session_id: str, checkout: str) -> dict[str, str]:
        """Trace a fork by the times of the messages that it copied, because it names no parent."""
        start_time = db.query_value("select min(time_created) from message where session_id = ?", session_id)
        query = (
            "select s.id from session own cross join session s using (project_id) where own.id = ? "
            "and own.time_created > ? and s.time_created < own.time_created "
            "and ? = (select min(time_created) from message where session_id = s.id) "
            "order by own.title like s.title || ' (fork #%' desc, s.time_created"
        )
        parent = db.query_value(query, session_id, start_time, start_time)
        project_id = str(db.query_value("select project_id from session where id = ?", session_id))
        return {"forked_from": parent or "", "commit": project_id if self._is_commit(project_id, checkout) else ""}

    def _is_commit(self, project_id: str, checkout: str) -> bool:
        """Return whether `project_id` is a commit. The result is cached until the checkout's git config changes."""
        git = Path(checkout, ".git")
        if not re.fullmatch(r"[0-9a-f]{40}", project_id):
            return False
        known, name = self.env.cache.setdefault("commits", {}), f"{project_id} {checkout}"
        with suppress(OSError, Deferred):
            token = get_change_token((git / "config" if git.is_dir() else git).stat())
            if known.get(name, [""])[0] != token:
                known[name] = [token, inspect_repository(self.env, checkout, self.program).is_commit_id(project_id)]
            return bool(known[name][1])
        return False

    def get_live_ids(self, ids: list[str], revert: Row) -> list[str]:
        marker = revert.get("messageID")
        return ids[: ids.index(marker)] if marker in ids else ids

    def get_abandoned_ids(self, db: Database, session_id: str, ids: list[str], revert: Row) -> Iterable[str]:
        """Return what the log shows as removed. An undo can be redone until the next prompt deletes its rows."""
        if not db.get_columns("event"):
            return []
        return db.query_column(
            "select json_extract(data, '$.messageID') as removed from event where aggregate_id = ? "
            "and type glob 'message.removed*' and not exists (select 1 from message where id = removed)",
            session_id,
        )

    def get_removed_part_ids(self, db: Database) -> Collection[str]:
        query = "select json_extract(data, '$.partID') from event where type glob 'message.part.removed*'"
        return db.query_column(query) if db.get_columns("event") else ()

    def get_log_position(self, db: Database, session_id: str) -> int | None:
        if not db.get_columns("event_sequence") or db.get_migration(self.migration_table) < _LOGGING_SCHEMA:
            return None
        last: int | None = db.query_value("select seq from event_sequence where aggregate_id = ?", session_id)
        return -1 if last is None else last

    def get_changes_since(self, db: Database, session_id: str, position: int) -> set[str] | None:
        # A prompt's row is rewritten after every step, but only for its summary, which is not synced.
        changed_ids = db.query_column(
            """
            select case
                when type glob 'message.updated*'
                then iif(json_extract(data, '$.info.role') = 'user', null, json_extract(data, '$.info.id'))
                when type glob 'message.*'
                then coalesce(json_extract(data, '$.part.messageID'), json_extract(data, '$.messageID'), '')
            end from event where aggregate_id = ? and seq > ?
            """,
            session_id,
            position,
        )
        return (
            set(changed_ids) - {None} if self.get_log_position(db, session_id) == position + len(changed_ids) else None
        )

    def strip_local_fields(self, data: Row) -> None:
        if data.get("role") == "user":
            for field in ("system", "tools", "summary"):
                data.pop(field, None)

    def is_compaction(self, message: Message) -> bool:
        return message.data.get("summary") is True or any(part.kind == "compaction" for part in message.parts)

    awaits_summary = is_compaction

    def find_side_files(self, db: Database, session_id: str, part: bytes) -> Iterable[str]:
        """Return only a call's own output: all projects share the directory, and a command may print any path in it."""
        return [f"tool-output/{name.decode()}" for name in re.findall(rb'"outputPath":"[^"]*?(tool_\w+)"', part)]

    def require_usable(self, db: Database, session_id: str) -> None:
        query = "select 1 from session_message where session_id = ? and type in ('user', 'assistant')"
        is_v2 = db.get_columns("session_v2") and db.query_value("select 1 from session_v2 where id = ?", session_id)
        if is_v2 or (db.get_columns("session_message") and db.query_value(query, session_id)):
            raise AgentsyncError(
                f"{self.label} keeps this session in its version 2 tables, which this release does not know",
                "upgrade git-agentsync, or ignore the session",
            )

    def require_writable(self, db: Database) -> None:
        """Refuse a database that version 2 has upgraded, unless version 1 has written a session since version 2 did.

        Version 2 reads the old tables only during the upgrade. Only version 1 logs events, and an import logs none.
        """
        if not db.get_columns("session_v2"):
            return
        logged = "select max(time_updated) from session s where exists (select 1 from event where aggregate_id = s.id)"
        last_v1_time = db.query_value(logged) if db.get_columns("session") and db.get_columns("event") else 0
        if (last_v1_time or 0) <= (db.query_value("select max(time_updated) from session_v2") or 0):
            raise UnknownLayout(
                f"{self.label} 2's database {self.store}",
                f"nothing was changed; upgrade git-agentsync, or start a session in {self.label} 1 to go back to it",
            )

    def parse_output(self, tool: str, output: str, metadata: Row) -> tuple[str, bool]:
        if tool == "bash":
            return re.sub(_OUTPUT_WRAPPER, "", output), metadata.get("exit", 0) != 0
        answers = metadata.get("answers")
        if tool == "question" and isinstance(answers, list):
            return "\n".join(", ".join(map(str, choices)) for choices in answers if isinstance(choices, list)), False
        return output, False

    def is_open(self, db: Database, session_id: str) -> bool:
        """Return whether a turn is in progress. An idle OpenCode is safe: it rereads the rows for every step."""
        unfinished = "iif(json_extract(data, '$.time.completed') is null, time_created, 0)"
        start_time = db.query_value(
            _LATEST_MESSAGE_SQL.format(unfinished, "json_extract(data, '$.role') = 'assistant'"), session_id
        )
        if db.get_columns("event"):
            # An import can end in a prompt too, but only one that was typed here is the last message in the log.
            logged = "from event where aggregate_id = ? and type glob 'message.updated*' order by seq desc limit 1"
            is_local_prompt = (
                f"json_extract(data, '$.role') = 'user' and id = (select json_extract(data, '$.info.id') {logged})"
            )
            start_time = (
                db.query_value(
                    _LATEST_MESSAGE_SQL.format(f"iif({is_local_prompt}, time_created, 0)", 1), session_id, session_id
                )
                or start_time
            )
        return bool(start_time) and self.has_run_since(db, session_id, start_time)

    def has_run_since(self, db: Database, session_id: str, timestamp: int) -> bool:
        """Look for a server, which may serve any directory, or an OpenCode that was started in this project."""
        query = "select directory, worktree from session join project on project.id = project_id where session.id = ?"
        directories = [directory for row in db.execute(query, [session_id]) for directory in row if directory != "/"]
        running = holders(self.store, [self.program], timestamp / 1000)
        return any(works_in(process, directories, servers=("serve", "web", "acp")) for process in running)

    def build_location_rows(self, db: Database, place: Place) -> RowsByTable:
        repository = self._repository(place.directory if os.path.isdir(place.directory) else place.root)
        project_id, worktree = repository.project_id, repository.worktree
        directory, path = (
            paths.parse_path(place.directory).as_posix(),
            "/".join(paths.get_relative_parts(place.directory, worktree) or ()),
        )
        rows: RowsByTable = {"session": {"project_id": project_id, "directory": directory, "path": path}}
        if not db.query_value("select 1 from project where id = ?", project_id):
            row = {"id": project_id, "worktree": paths.parse_path(worktree).as_posix(), "sandboxes": "[]"}
            times = dict.fromkeys(("time_created", "time_updated"), clock.get_time_ms())
            rows["project"] = db.filter_columns("project", {**row, **times, "vcs": None if worktree == "/" else "git"})
        return rows

    def hide_messages(self, order: list[str], hidden: Collection[str], revert: Row) -> tuple[list[str], Row]:
        """Order the undone messages last, because the next prompt deletes everything from the marker on."""
        undone = sorted((message_id for message_id in order if message_id in hidden), key=revert["messageID"].__ne__)
        return [message_id for message_id in order if message_id not in hidden] + undone, revert

    def choose_model(self, db: Database, place: Place, prompt: Row, notes: list[str]) -> RowsByTable:
        """Keep the session's own model if it is known here, and else take the one that a new session would get.

        OpenCode refuses to resume a session whose model is not set up on this machine.
        """
        if "model" not in db.get_columns("session") or db.query_value(
            "select model from session where id = ?", place.id
        ):
            return {}
        recorded = as_dict(prompt.get("model"))
        session_model = recorded.get("providerID"), recorded.get("modelID")
        query = "select cast(model as blob) from session where model is not null group by 1"
        stored = filter(None, map(rawjson.parse_object, db.query_column(f"{query} order by max(time_updated) desc")))
        used = [(model.get("providerID"), model.get("id")) for model in stored]
        known = [model for model in (*self._models(place.root, place.directory), *used) if all(model)]
        if not known:
            notes.append(f"{self.label} has no model here yet: if the session's own is not set up, pass --model")
            return {}
        provider, name = session_model if session_model in known else known[0]
        model = rawjson.dumps({"id": name, "providerID": provider, "variant": "default"})
        return {"session": {"model": model.decode()}}

    def get_default_fields(self, place: Place) -> tuple[Row, Row, Row]:
        """Name a model, or OpenCode cannot list the messages. The session's own column decides which one resumes."""
        provider, name = next(iter(self._models(place.root, place.directory)), ("unknown", "unknown"))
        model = {"providerID": provider, "modelID": name}
        agent = self.default_agent
        return {}, {"agent": agent, "model": model}, {"agent": agent, "mode": agent, **model}

    def get_usage(self, data: Row) -> Row:
        if not isinstance(tokens := data.get("tokens"), dict):
            return {}
        cached = as_dict(tokens.get("cache"))
        counts = *map(tokens.get, ("input", "output", "reasoning")), cached.get("read"), cached.get("write")
        return {
            name: amount for name, amount in zip(_USAGE_COLUMNS, (data.get("cost"), *counts), strict=True) if amount
        }


def _describe_json_session(path: Path) -> LocalSession | None:
    """Describe a session file of the JSON store. Return None for a sub-agent's, and for any other file."""
    match jsonc.read(path):
        case {"id": str(session_id), "directory": str(directory), "time": {"updated": int(updated)}} as info:
            if session_id == path.stem and not info.get("parentID"):
                title = rawjson.replace_surrogates(as_str(info.get("title"))) or session_id
                return LocalSession(session_id, directory, title, updated, 0, "unsupported", str(path))
    return None


class OpenCode(SqliteAdapter):
    dialect_class: type[OpenCodeDialect] = OpenCodeDialect
    label = dialect_class.label
    variables = ("XDG_DATA_HOME", "OPENCODE_DB")
    tried = Tried(
        "1.19.5", "text reasoning file tool agent subtask step-start step-finish snapshot patch retry compaction"
    )

    def __init__(self, env: AgentEnv) -> None:
        self._settings = Settings(env, self.dialect_class.program, *self.dialect_class.former_names)
        self._json_store = self._settings.data / "storage" / "session"
        self._json_directories: list[Path] = []  # the unmigrated ones, as of the last listing
        super().__init__(self.dialect_class(env, self._settings))

    def sessions(self, roots: Sequence[str] | None) -> list[LocalSession]:
        sessions, root_set = super().sessions(roots), Roots(roots)
        self._json_directories = self._list_unmigrated_directories()
        files = (directory / name for directory in self._json_directories for name in names_in(directory))
        json_sessions = filter(None, map(_describe_json_session, files))
        return [*sessions, *(session for session in json_sessions if root_set.contains(session.directory))]

    def watched(self) -> list[str]:
        return [*super().watched(), str(self._json_store), *map(watch.make_tree_path, self._json_directories)]

    def read(self, session: LocalSession, cursor: Cursor, budget: FileBudget | None = None) -> Reading:
        if session.location:
            raise UnknownLayout(
                f"{session.location}, from an older {self.label},",
                f"export it with that release, upgrade {self.label} and import it there, or ignore the session",
            )
        return super().read(session, cursor, budget)

    def _list_unmigrated_directories(self) -> list[Path]:
        """Return the project directories of the JSON store, which preceded the database, that were never migrated.

        The migration leaves the files in place, and the user may since have deleted any session from the database. So
        a directory counts only if the database has none of its sessions, and no project that is as old as it.
        """
        directories = [path for name in names_in(self._json_store) if (path := self._json_store / name).is_dir()]
        if not directories:
            return []
        with suppress(NotInstalled), self.dialect.connections.open_snapshot(reuse_writer=True) as db:
            if not (db.get_columns("session") and db.get_columns("project")):
                return []
            creation_time = (
                db.query_value("select min(cast(time_created as integer)) from project") or clock.get_time_ms()
            )
            query = "select 1 from session where id = ?"
            return [
                directory
                for directory in directories
                if directory.stat().st_mtime * 1000 < creation_time
                and not any(
                    db.query_value(query, rawjson.replace_surrogates(Path(name).stem)) for name in names_in(directory)
                )
            ]
        return directories

    def resume_command(self, session_id: str) -> list[str]:
        return [self.dialect_class.program, "--session", session_id]

    def new_id(self, seed: bytes) -> str:
        return f"ses_{seed.hex()[:26]}"

    def skills_folder(self) -> Path:
        return self._settings.config / "skills"

    def hooks(self, command: HookCommand) -> HookFile:
        hooks = HookFile(self._settings.config / "plugins" / "git-agentsync.js", command.javascript(_PLUGIN))
        if not (self._settings.config / "node_modules").is_dir():
            hooks.advice = "start it once online: with any plug-in, it waits for a download from npm"
        return hooks
