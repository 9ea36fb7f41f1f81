"""OpenCode 1.19."""

import hashlib
import json
import re
import time
import uuid
from pathlib import Path, PureWindowsPath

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

PREFIXES = {"session": "ses", "message": "msg", "part": "prt"}
SUMS = ("input", "output", "reasoning", "cache_read", "cache_write")


def stored(directory):
    return PureWindowsPath(directory).as_posix() if "\\" in directory else directory


class Simulator(SqliteSimulator):
    program, shell = "opencode", "bash"
    message_order, part_order = "time_created, id", "id"
    migration = "20260622202450_simplify_session_input"
    model = ("lab", "scripted")
    _count = 0

    @property
    def path(self):
        return self.home / f".local/share/{self.program}/{self.program}.db"

    @property
    def assistant_fields(self):
        return {"mode": "build", "agent": "build", "providerID": self.model[0], "modelID": self.model[1]}

    def schema(self):
        return f"""
            create table project (
                id text primary key, worktree text not null, vcs text, name text, {TIMES}, sandboxes text not null
            );
            create table session (
                {SESSION_COLUMNS}, project_id text not null references project(id) on delete cascade, metadata text,
                cost real default 0 not null, {", ".join(f"tokens_{name} integer default 0 not null" for name in SUMS)},
                agent text, model text
            );
            {TABLES}
            create table session_message (
                id text primary key, session_id {OWNED}, type text not null, seq integer not null, {TIMES}, data text
            );
            create table session_share (session_id {OWNED} primary key, secret text not null);
            create table event_sequence (aggregate_id text primary key, seq integer not null, owner_id text);
            create table event (
                id text primary key, aggregate_id text not null references event_sequence on delete cascade,
                seq integer not null, type text not null, data text not null, unique (aggregate_id, seq)
            );
            create table migration (id text primary key, time_completed integer not null);
            insert into migration values ('20260127222353_first', 0), ('{self.migration}', 0)
        """

    def now(self):
        """A slow machine's adapter would share its clock, and so import nothing later than that clock's present.

        Here adapters run on the true clock. So a slow clock jumps past what they wrote, but never past the true time.
        """
        if self.clock_offset < 0:
            (latest,) = self.sql("select coalesce(max(time_created), 0) as time from message")
            if latest["time"] > self._last:
                self.clock_offset = max(self.clock_offset, min(0, latest["time"] / 1000 - time.time()))
                self._last = min(latest["time"], int(time.time() * 1000))
        return super().now()

    def new_id(self, kind):
        self._count += 1
        clock = (self._last * 0x1000 + self._count) % (1 << 48)
        return f"{PREFIXES[kind]}_{clock:012x}{uuid.uuid4().hex[:14]}"

    def log(self, session_id, kind, **data):
        self.insert("event_sequence", "on conflict do update set seq = seq + 1", aggregate_id=session_id, seq=0)
        (row,) = self.sql("select seq from event_sequence where aggregate_id = ?", session_id)
        event = {"id": uuid.uuid4().hex, "type": f"{kind}.1", "data": {"sessionID": session_id, **data}}
        self.insert("event", aggregate_id=session_id, **row, **event)

    def patch(self, session_id, **columns):
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self.sql(f"update session set {assignments} where id = ?", *columns.values(), session_id)
        self.log(session_id, "session.updated")

    def project(self, directory):
        """The project's id and worktree. The id is from a network `origin`, else remembered, else a root commit."""
        if not (found := self.git(directory, "rev-parse", "--show-toplevel", "--git-common-dir")):
            return "global", "/"
        note, url = Path(directory, found[1], self.program), "".join(self.git(directory, "remote", "get-url", "origin"))
        if remote := re.fullmatch(
            r"(?:(?:https?|ssh)://(?:.*@)?([^/:]+)(?::\d+)?/|\w+@([^/:]+):)(.+?)(?:\.git)?/?", url
        ):
            name = hashlib.sha1(f"git-remote:{(remote[1] or remote[2]).lower()}/{remote[3]}".encode()).hexdigest()
        elif note.exists():
            name = note.read_text().strip()
        elif not (name := min(self.git(directory, "rev-list", "--max-parents=0", "HEAD"), default="")):
            return "global", found[0]
        note.write_text(name)
        return name, found[0]

    def fork(self, session_id):
        """A copy with new ids and the old times. Nothing names the session that it came from."""
        source = self.session(session_id)
        fork = self.create(source["directory"])
        self.patch(fork, title=f"{source['title']} (fork #1)")
        for message in self.messages(session_id):
            parts = [{field: value for field, value in part.items() if field != "id"} for part in message.pop("parts")]
            self.add(fork, {field: value for field, value in message.items() if field != "id"}, *parts)
        return fork

    def create(self, directory, parent=None):
        times = dict.fromkeys(("time_created", "time_updated"), self.now())
        session_id = self.new_id("session")
        project, worktree = self.project(directory)
        self.insert("project", "on conflict do nothing", id=project, worktree=worktree, sandboxes=[], **times)
        self.insert(
            "session",
            id=session_id,
            project_id=project,
            parent_id=parent,
            slug="quiet-river",
            directory=stored(directory),
            title="New session - 2026-01-02T03:04:05.678Z",
            version="1.19.5",
            share_url="https://example.invalid/STAYS-BEHIND",
            workspace_id="wrk_STAYS-BEHIND",
            permission=[{"permission": "*", "pattern": "STAYS-BEHIND", "action": "allow"}],
            model={"id": self.model[1], "providerID": self.model[0], "variant": "default"},
            **times,
        )
        self.insert("session_share", session_id=session_id, secret="STAYS-BEHIND")
        self.log(session_id, "session.created")
        return session_id

    def user_fields(self, session_id):
        return {"agent": "build", "model": {"providerID": self.model[0], "modelID": self.model[1]}}

    def save_message(self, session_id, message_id, data):
        times = {"time_created": data["time"]["created"], "time_updated": self._last}
        self.insert("message", UPSERT, id=message_id, session_id=session_id, data=data, **times)
        self.log(session_id, "message.updated", info=data | {"id": message_id})

    def save_part(self, session_id, message_id, part_id, data):
        times = dict.fromkeys(("time_created", "time_updated"), self._last)
        self.insert("part", UPSERT, id=part_id, message_id=message_id, session_id=session_id, data=data, **times)
        self.log(session_id, "message.part.updated", part=data | {"id": part_id, "messageID": message_id})

    def prompt(self, session_id, *parts, **fields):
        with self.transaction():
            if revert := self.session(session_id)["revert"]:
                ids = [message["id"] for message in self.messages(session_id)]
                for message_id in ids[ids.index(json.loads(revert)["messageID"]) :]:
                    self.sql("delete from message where id = ?", message_id)
                    self.log(session_id, "message.removed", messageID=message_id)
            message_id = super().prompt(session_id, *parts, **fields)
            self.patch(session_id, revert=None, time_updated=self._last)
            order = "order by json_extract(data, '$.time.created') desc, id"
            query = f"select id from message where session_id = ? and json_valid(data) {order}"
            assert self.sql(f"{query} desc limit 1", session_id) == [{"id": message_id}], "the model is never called"
        return message_id

    def compact(self, session_id, summary):
        asked = self.prompt(session_id, {"type": "compaction", "auto": False})
        self.step(session_id, asked, text(summary), finish="stop", summary=True, mode="compaction")

    def undo(self, session_id):
        messages = self.messages(session_id)
        self.patch(session_id, revert=stringify({"messageID": messages[last_prompt(messages)]["id"]}))

    def redo(self, session_id):
        self.patch(session_id, revert=None)

    def rewind(self, session_id, prompt):
        self.undo(session_id)
        self.turn(session_id, prompt)

    def rename(self, session_id, title):
        self.patch(session_id, title=title)

    def delete(self, session_id):
        self.sql("delete from session where ? in (id, parent_id)", session_id)
        self.sql("delete from event_sequence where aggregate_id = ?", session_id)

    def listed(self, directory):
        in_a_project = "project_id in (select id from project)"  # which one is checked against the real OpenCode
        query = f"select id from session where {in_a_project} and parent_id is null and directory = ?"
        return [row["id"] for row in self.sql(query, stored(directory))]

    def history(self, session_id):
        messages = self.messages(session_id)
        summarised = {m["parentID"] for m in messages if m.get("summary") is True and m.get("finish")}
        boundaries = [
            index
            for index, message in enumerate(messages)
            if message["id"] in summarised and any(part["type"] == "compaction" for part in message["parts"])
        ]
        return messages[max(boundaries, default=0) :]

    def has_full_access(self, session_id):
        return '"allow"' in (self.session(session_id)["permission"] or "")
