"""ZCode as its source describes it, at migration 0026 or, with `migration = 22`, at 0022."""

import json
import re
import uuid

from tests.support.simulators.sqlite import (
    OWNED,
    SESSION_COLUMNS,
    TABLES,
    TIMES,
    UPSERT,
    SqliteSimulator,
    last_prompt,
    stringify,
    text,
)

MIGRATIONS = {
    1: "0001_base_session_store",
    21: "0021_older",
    22: "0022_backfilled_session_reasoning",
    23: "0023_session_soft_delete_outcome",
    25: "0025_session_permanent_deletion",
    26: "0026_dwf_run_parent_session_index",
}


def numbering(table, scope):
    return f"""
        alter table {table} add column sequence integer;
        create index {table}_sequence_idx on {table}({scope}, sequence, time_created, id);
        create trigger {table}_sequence_autofill after insert on {table} when new.sequence is null begin
            update {table}
            set sequence = 1 + ifnull((select max(sequence) from {table} where {scope} = new.{scope}), -1)
            where id = new.id;
        end;
    """


def purge_guard(table, column):
    return f"""
        create trigger purge_{table}_{column} before insert on {table}
        when new.{column} in (select session_id from session_purge)
        begin select raise(abort, 'session-data.deleting'); end;
    """


class Simulator(SqliteSimulator):
    program, shell = "zcode", "Bash"
    tables = (*SqliteSimulator.tables, "session_entry")
    message_order = "sequence is null, sequence, time_created, rowid"
    part_order = "sequence is null, sequence, time_created, id"
    migration = 26
    model = ("zai", "glm")

    @property
    def path(self):
        return self.home / ".zcode/cli/db/db.sqlite"

    @property
    def assistant_fields(self):
        return {"mode": "yolo", "agent": "zcode-agent", "providerId": self.model[0], "modelId": self.model[1]}

    def schema(self):
        script = f"""
            create table session (
                {SESSION_COLUMNS}, project_id text not null, task_type text not null default 'interactive',
                title_source text not null default 'first_input'
                    check (title_source in ('default', 'first_input', 'generated', 'custom')),
                title_message_id text, time_title_updated integer, trace_id text
            );
            {TABLES}
            {numbering("message", "session_id")}
            {numbering("part", "message_id")}
            create index part_session_message_sequence_idx on part(session_id, message_id, sequence);
            create table session_entry (
                id text primary key, session_id {OWNED}, type text not null, {TIMES}, data text not null
            );
            create index session_entry_session_type_idx on session_entry(session_id, type);
            create table permission (project_id text primary key, {TIMES}, data text not null);
            create table schema_migration (
                id text primary key, checksum text not null, app_version text, time_applied integer not null
            );
        """
        if self.migration >= 23:
            script += "alter table session add time_deleted integer; alter table session add last_outcome text;"
        if self.migration >= 25:
            script += f"""
                create table session_purge (
                    session_id text primary key, root_id text not null, operation_id text not null,
                    retained_artifacts text not null, workspace_path text not null, workspace_identity text,
                    state text not null check (state in ('deleting', 'deleted'))
                );
                create table session_runtime_presence (
                    session_id text not null, owner_id text not null, process_id integer not null,
                    primary key (session_id, owner_id)
                );
                {purge_guard("session", "id")} {purge_guard("session", "parent_id")}
                {purge_guard("message", "session_id")} {purge_guard("part", "session_id")}
            """
        applied = (f"('{name}', 'x', '99.0.0', 0)" for number, name in MIGRATIONS.items() if number <= self.migration)
        return f"{script} insert into schema_migration values {', '.join(applied)}"

    def new_id(self, kind):
        if kind == "session":
            return f"sess_{uuid.uuid4()}"
        return f"{'msg' if kind == 'message' else 'part'}_{self._last:x}_{uuid.uuid4()}"

    def create(self, directory, parent=None):
        session_id, times = self.new_id("session"), dict.fromkeys(("time_created", "time_updated"), self.now())
        project = "proj_" + ("-".join(filter(None, re.split(r"[^a-z0-9._-]", directory.lower())))[:80] or "session")
        self.insert(
            "session",
            id=session_id,
            project_id=project,
            parent_id=parent,
            task_type="subagent_child" if parent else "interactive",
            slug=session_id,
            directory=directory,
            path=directory,
            title="New task",
            title_source="default",
            version="0.18.0",
            share_url="https://example.invalid/STAYS-BEHIND",
            permission={"mode": "yolo"},
            **times,
        )
        self.insert("permission", "on conflict do nothing", project_id=project, data={"allow": "STAYS-BEHIND"}, **times)
        entries = {
            "execution_state": {"mode": "yolo"},
            "prompt_snapshot": {"system": "STAYS-BEHIND"},
            "model_selection": {"modelSelection": self.user_fields(session_id)["modelSelection"]},
        }
        for kind, data in entries.items():
            entry_id = f"{session_id}:runtime-{kind.replace('_', '-')}"
            self.insert("session_entry", id=entry_id, session_id=session_id, type=f"runtime/{kind}", data=data, **times)
        return session_id

    def user_fields(self, session_id):
        provider, name = self.model
        return {
            "agent": "zcode-agent",
            "modelSelection": {"providerId": provider, "modelId": name},
            "model": {"providerID": provider, "modelID": name},
        }

    def prompt(self, session_id, *parts, **fields):
        """Each prompt notes the mode that it was submitted in, and the first one the state of the checkout."""
        intent = {"kind": "sendText", "mode": "yolo", "planEnabled": False}
        fields.setdefault("metadata", {"conversationInputIntent": intent, "inputIntent": intent})
        if not self.sql("select 1 from message where session_id = ? limit 1", session_id):
            directory = self.session(session_id)["directory"]
            environment = {"cwd": directory, "recentCommits": self.git(directory, "log", "--oneline", "-5")}
            environment["gitBranch"] = "".join(self.git(directory, "rev-parse", "--abbrev-ref", "HEAD"))
            fields["contextSnapshot"] = {"envInfo": environment}
        return super().prompt(session_id, *parts, **fields)

    def run(self, session_id):
        process = super().run(session_id)
        if self.migration >= 25:
            self.insert(
                "session_runtime_presence", session_id=session_id, owner_id=uuid.uuid4().hex, process_id=process.pid
            )
        return process

    def fork(self, session_id):
        fork = self.start(self.session(session_id)["directory"], "forked", parent=session_id)
        self.sql("update session set task_type = 'fork' where id = ?", fork)
        return fork

    def touch(self, session_id, time):
        self.sql("update session set time_updated = max(time_updated, ?) where id = ?", time, session_id)

    def save_message(self, session_id, message_id, data):
        created = data["time"]["created"]
        updated = data["time"].get("completed", self._last) if data["role"] == "assistant" else created
        row = {"id": message_id, "session_id": session_id, "time_created": created, "time_updated": updated}
        self.insert("message", UPSERT, data=data, **row)
        self.touch(session_id, updated)

    def save_part(self, session_id, message_id, part_id, data):
        row = {"id": part_id, "message_id": message_id, "session_id": session_id, "data": data}
        self.insert("part", UPSERT, time_created=self._last, time_updated=self._last, **row)
        self.touch(session_id, self._last)

    def compact(self, session_id, summary):
        last = self.branch(session_id)[-1]["id"]
        marker = {"type": "compaction", "auto": False, "timelineStatus": "completed"}
        self.step(session_id, last, marker, finish="completed", semantics={"providerVisibility": "hidden"})
        boundary = {"type": "compaction", "auto": False, "compactBoundary": {"lastSummarizedMessageId": last}}
        self.prompt(session_id, text(summary, synthetic=True), boundary, summary={"body": summary, "diffs": []})

    def undo(self, session_id):
        branch = self.branch(session_id)
        ids, target = [message["id"] for message in branch], last_prompt(branch)
        revert = {
            "kind": "conversation_rewind",
            "messageID": ids[target],
            "targetMessageID": ids[target],
            "keptMessageIDs": ids[:target],
            "branchCutAfterMessageID": self.messages(session_id)[-1]["id"],
        }
        self.sql("update session set revert = ? where id = ?", stringify(revert), session_id)

    def rewind(self, session_id, prompt):
        self.undo(session_id)
        self.turn(session_id, prompt)

    def rename(self, session_id, title):
        statement = "update session set title = ?, title_source = 'custom', time_title_updated = ? where id = ?"
        self.sql(statement, title, self.now(), session_id)

    def delete(self, session_id):
        self.sql("update session set time_deleted = ? where id = ?", self.now(), session_id)

    def listed(self, directory):
        rows = self.sql("select * from session where directory = ? and workspace_id is null", directory)
        kinds = ("interactive", "fork", "workflow_parent")
        return [row["id"] for row in rows if row["task_type"] in kinds and not row.get("time_deleted")]

    def branch(self, session_id):
        messages = {message["id"]: message for message in self.messages(session_id)}
        ids, revert = list(messages), json.loads(self.session(session_id)["revert"] or "{}")
        if revert:
            cut = revert["branchCutAfterMessageID"]
            ids = [each for each in revert["keptMessageIDs"] if each in ids] + (
                ids[ids.index(cut) + 1 :] if cut in ids else []
            )
        return [messages[each] for each in ids]

    def history(self, session_id):
        branch = self.branch(session_id)
        starts = [n for n, message in enumerate(branch) if any("compactBoundary" in part for part in message["parts"])]
        return branch[max(starts, default=0) :]

    def has_full_access(self, session_id):
        entries = self.sql("select data from session_entry where session_id = ?", session_id)
        return "yolo" in f"{self.session(session_id)['permission']}{entries}{self.messages(session_id)}"
