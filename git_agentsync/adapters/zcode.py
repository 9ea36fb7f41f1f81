"""ZCode: sessions in `db.sqlite`, ordered by a sequence number, where a rewind hides rows and deletes none.

This adapter follows ZCode's source. It has not been run against the application.
"""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from git_agentsync.adapters.base import AgentEnv, uuid_from
from git_agentsync.adapters.common import jsonc
from git_agentsync.adapters.common.folders import names_in
from git_agentsync.adapters.common.settings import USUAL_EVENTS, HookCommand, HookSettings
from git_agentsync.adapters.common.tried import Tried
from git_agentsync.adapters.sqlite import SqliteAdapter
from git_agentsync.adapters.sqlite.database import Database, Dialect, Row, RowsByTable
from git_agentsync.adapters.sqlite.format import Message, get_side_paths, parse_object
from git_agentsync.core.session import Place
from git_agentsync.errors import AgentsyncError
from git_agentsync.util import clock, rawjson
from git_agentsync.util.paths import is_same_directory
from git_agentsync.util.rawjson import as_dict, as_list, as_str
lazy from git_agentsync.adapters.common.processes import holders

_MODEL_ENTRY = "runtime/model_selection"


def compute_project_id(directory: str) -> str:
    """Return ZCode's id for `directory`. Siblings with non-ASCII names share one, so it never selects sessions."""
    slug = re.sub(r"[^a-z0-9._-]+", "-", directory.lower()).strip("-")[:80]
    return f"proj_{slug or 'default'}"


class ZCodeDialect(Dialect):
    label = "ZCode"
    migration_table = "schema_migration"
    oldest_schema = 22
    position = "sequence"
    message_order = "sequence is null, sequence, time_created, rowid"
    part_order = "sequence is null, sequence, time_created, id"
    part_prefix = "part"
    session_columns = ("slug", "title", "title_source", "version", "task_type", "trace_id", "time_created")
    label_columns: ClassVar = {"title": ("title", "title_source")}
    label_times: ClassVar = {"title": "time_title_updated"}
    tools: ClassVar = {"Bash": "run", "Write": "write", "Edit": "edit", "ApplyPatch": "patch", "AskUserQuestion": "ask"}
    tool_fields = ("file_path", "old_string", "new_string", "patch_text")
    side_directories = ("artifacts", "agents")
    essential_files = r"(?i)artifacts/.+\.(png|jpe?g|gif|webp|pdf)"  # attachments, which the model is sent
    # A fork has a parent too, but is a session of its own.
    owned_condition = (
        "s.task_type in ('subagent_child', 'selection_side_chat', 'workflow_child', 'nested_workflow_child')"
    )
    untitled_condition = "s.title_source = 'default'"

    def __init__(self, env: AgentEnv) -> None:
        def resolve_path(*choices: object) -> Path:
            text = next(filter(None, map(as_str, choices)))
            return env.home / text[2:] if text[:2] in ("~", "~/", "~\\") else Path(text)

        get_variable, storage = (
            env.variables.get,
            as_dict(jsonc.read(env.home / ".zcode/cli/config.json").get("storage")),
        )
        configured = (
            get_variable("ZCODE_SESSION_DB_PATH"),
            get_variable("ZCODE_SESSION_DB"),
            storage.get("sessionDbPath"),
        )
        store = resolve_path(*configured, "~/.zcode/cli/db/db.sqlite")
        if env.store:
            store = env.store / "db.sqlite" if env.store.is_dir() else env.store
        super().__init__(
            env, store, resolve_path(get_variable("ZCODE_STORAGE_DIR"), storage.get("dir"), "~/.zcode") / "cli"
        )
        self._spellings: dict[str, str] = {}

    def build_listed_condition(self, db: Database) -> str:
        conditions = [super().build_listed_condition(db)]
        if "time_deleted" in db.get_columns("session"):
            conditions.append("s.time_deleted is null")
        if db.get_columns("session_purge"):
            conditions.append("s.id not in (select session_id from session_purge)")
        return " and ".join(conditions)

    def build_change_query(self, db: Database) -> str:
        """Watch the last message's time. Saving a row raises the session's too, but not after a clock was set back."""
        last_message = "(select time_updated from message where session_id = s.id order by sequence desc limit 1)"
        return f"s.title_source, {last_message}"

    def get_provenance(self, db: Database, session_id: str, checkout: str) -> dict[str, str]:
        """Take the branch and the oldest commit, abbreviated, from the first prompt. Newer ones get rebased more."""
        query = "select cast(data as blob) from message where session_id = ? order by sequence limit 3"
        first = (rawjson.parse_object(data or b"") or {} for data in db.query_column(query, session_id))
        git = next(filter(None, (as_dict(as_dict(data.get("contextSnapshot")).get("envInfo")) for data in first)), {})
        commits = re.findall(r"(?m)^[0-9a-f]{7,40}(?= )", "\n".join(map(as_str, as_list(git.get("recentCommits")))))
        parent = db.query_value("select parent_id from session where id = ? and task_type = 'fork'", session_id)
        branch = re.sub(r"^HEAD$", "", rawjson.replace_surrogates(as_str(git.get("gitBranch"))))
        return {"branch": branch, "commit": "".join(commits[-1:]), "forked_from": as_str(parent)}

    def get_live_ids(self, ids: list[str], revert: Row) -> list[str]:
        target, kept = revert.get("targetMessageID"), revert.get("keptMessageIDs")
        index = {message_id: number for number, message_id in enumerate(ids)}
        if not target or (kept is None and target not in index):
            return ids
        before = ids[: index[target]] if kept is None else [message_id for message_id in kept if message_id in index]
        if cut := revert.get("branchCutAfterMessageID"):
            after = index.get(cut, len(ids)) + 1
        else:  # Older releases recorded the first message of the new branch.
            after = index.get(revert.get("createdMessageID", ""), len(ids))
        return list(dict.fromkeys(before + ids[after:]))

    def get_abandoned_ids(self, db: Database, session_id: str, ids: list[str], revert: Row) -> Iterable[str]:
        """Return what a rewind hides, unless its boundary row is lost: then it hides the turns made since as well."""
        boundary = revert.get("branchCutAfterMessageID") or revert.get("createdMessageID")
        return [] if boundary and boundary not in ids else sorted(set(ids).difference(self.get_live_ids(ids, revert)))

    def strip_local_fields(self, data: Row) -> None:
        for field in ("system", "tools"):
            data.pop(field, None)
        if data.get("mode", "plan") != "plan":
            data["mode"] = "build"
        # Retry and Edit resubmit a prompt in the mode that is recorded in it.
        for field in ("conversationInputIntent", "inputIntent") if "metadata" in data else ():
            intent = as_dict(as_dict(data["metadata"]).get(field))
            intent.pop("mode", None)
            intent.pop("planEnabled", None)

    def is_compaction(self, message: Message) -> bool:
        """Look for a boundary. The marker in the timeline has a part of the same type, but hides nothing."""
        parts = (parse_object(part.data) for part in message.parts if part.kind == "compaction")
        return any(part.get("compactBoundary") or not part.get("timelineStatus") for part in parts)

    def find_side_files(self, db: Database, session_id: str, part: bytes) -> Iterable[str]:
        names = list(get_side_paths(str(self.data_directory), self.side_directories).find_names(part))
        for owner, artifact in re.findall(rb"zcode-artifact://([\w-]+)/([\w.-]*[\w-])", part):
            directory = self.data_directory / "artifacts" / owner.decode()
            names += [
                f"artifacts/{directory.name}/{name}"
                for name in sorted(names_in(directory))
                if artifact.decode() in name
            ][:1]
        # A fork may refer to its parent's directory, but no path may lead into another project's.
        foreign = (
            "select 1 from session s, session own where s.id = ? and own.id = ? and s.directory != own.directory "
            f"and not (s.parent_id is own.id and {self.owned_condition})"
        )
        return [name for name in names if not db.query_value(foreign, name.split("/")[1], session_id)]

    def require_usable(self, db: Database, session_id: str) -> None:
        if db.get_columns("session_purge") and db.query_value(
            "select 1 from session_purge where session_id = ?", session_id
        ):
            raise AgentsyncError(
                "it was permanently deleted in ZCode here, which never accepts that id again",
                "ignore the session, or fork it on a machine that has it and sync the fork",
            )

    def parse_output(self, tool: str, output: str, metadata: Row) -> tuple[str, bool]:
        failed = metadata.get("providerIsError") is True
        return re.sub(r"\AExit code \d+\n?", "", output) if failed and tool == "Bash" else output, failed

    def is_open(self, db: Database, session_id: str) -> bool:
        """Return whether the session is loaded. Its history is then in memory, so its model would not see new rows."""
        return self.has_run_since(db, session_id, clock.get_time_ms())

    def has_run_since(self, db: Database, session_id: str, timestamp: int) -> bool:
        """Look for an owner that has the database open. A killed ZCode leaves its presence row, and ids are reused."""
        pids = None
        if db.get_columns("session_runtime_presence"):
            pids = db.query_column("select process_id from session_runtime_presence where session_id = ?", session_id)
            if not pids:
                return False
        return any(holders(self.store, ("zcode", "node"), timestamp / 1000, pids))

    def get_known_spelling(self, db: Database, directory: str) -> str:
        """Return a spelling of `directory` that ZCode knows, preferably the given one. It lists by exact strings."""
        if directory not in self._spellings:
            home = self.env.variables.get("ZCODE_DESKTOP_HOME_DIR") or self.env.home
            recent = as_list(jsonc.read(Path(home, ".zcode/v2/setting.json")).get("recentProjects"))
            used = db.query_column("select directory from session group by 1 order by max(time_updated) desc")
            known = list(filter(None, map(as_str, recent + used)))
            others = (
                spelling for spelling in known if directory not in known and is_same_directory(directory, spelling)
            )
            self._spellings[directory] = next(others, directory)
        return self._spellings[directory]

    def build_location_rows(self, db: Database, place: Place) -> RowsByTable:
        directory = self.get_known_spelling(db, place.directory)
        columns = {
            "project_id": compute_project_id(directory),
            "directory": directory,
            "path": directory,
            "time_deleted": None,
        }
        return {"session": columns}

    def hide_messages(self, order: list[str], hidden: Collection[str], revert: Row) -> tuple[list[str], Row]:
        visible_ids = [message_id for message_id in order if message_id not in hidden]
        if self.get_live_ids(order, revert) == visible_ids or not order:
            return order, revert
        return order, revert | {"keptMessageIDs": visible_ids, "branchCutAfterMessageID": order[-1]}

    def choose_model(self, db: Database, place: Place, prompt: Row, notes: list[str]) -> RowsByTable:
        """Copy the choice of a local session: one with the same model, or else the latest. With none, ZCode asks."""
        if db.query_value("select 1 from session_entry where session_id = ? and type = ?", place.id, _MODEL_ENTRY):
            return {}
        selection = as_dict(prompt.get("modelSelection"))
        for entry in db.query_rows(
            "select time_created, time_updated, data from session_entry where type = ? and json_valid(data) order by "
            "json_extract(data, '$.modelSelection.providerId') is ? and "
            "json_extract(data, '$.modelSelection.modelId') is ? desc, time_updated desc limit 1",
            _MODEL_ENTRY,
            selection.get("providerId"),
            selection.get("modelId"),
        ):
            names = {"id": f"{place.id}:runtime-model-selection", "session_id": place.id, "type": _MODEL_ENTRY}
            return {"session_entry": names | entry}
        return {}

    def get_import_notes(self) -> list[str]:
        """Ask for a restart of the desktop app, which fills its own index only when it first opens a directory."""
        index = Path(self.env.variables.get("ZCODE_DATA_BASE_DIR") or self.env.home, ".zcode/v2/tasks-index.sqlite")
        return ["restart the ZCode app to see it in the list"] if index.exists() else []

    def get_default_fields(self, place: Place) -> tuple[Row, Row, Row]:
        """Give a prompt an empty `model`, because older releases cannot open one without."""
        agent = {"agent": "zcode-agent"}
        return {"title_source": "custom"}, agent | {"model": {}}, agent | {"mode": "build"}


class ZCode(SqliteAdapter):
    dialect: ZCodeDialect
    label = ZCodeDialect.label
    variables = ("ZCODE_SESSION_DB_PATH", "ZCODE_SESSION_DB", "ZCODE_STORAGE_DIR")
    tried = Tried(
        "0.18.0",
        "text reasoning file tool agent subtask step-start step-finish snapshot patch retry compaction timeline",
    )

    def __init__(self, env: AgentEnv) -> None:
        super().__init__(ZCodeDialect(env))

    def watched(self) -> list[str]:
        return [*super().watched(), str(self.env.home / ".zcode/cli/config.json")]

    def listed_as(self, directory: str) -> str:
        # If the database cannot be read, the following write reports the error.
        with suppress(AgentsyncError), self.dialect.connections.open_snapshot(reuse_writer=True) as db:
            return self.dialect.get_known_spelling(db, directory)
        return directory

    def resume_command(self, session_id: str) -> list[str]:
        return ["zcode", "--resume", session_id]

    def new_id(self, seed: bytes) -> str:
        return f"sess_{uuid_from(seed)}"

    def skills_folder(self) -> Path:
        return self.env.home / ".zcode" / "skills"

    def hooks(self, command: HookCommand) -> HookSettings:
        entries = {
            event: {"type": "process", "command": command.argv(moment)[0], "args": command.argv(moment)[1:]}
            for event, moment in USUAL_EVENTS.items()
            if moment != "end"  # it has no such event
        }
        path = self.env.home / ".zcode" / "cli" / "config.json"
        return HookSettings(path, entries, section=("hooks", "events"), enabled_by=("hooks", "enabled"))
