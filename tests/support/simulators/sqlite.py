"""What the OpenCode and ZCode simulators share: their `session`, `message`, `part` and `todo` tables."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
import weakref
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.support.in_memory import Station

OWNED = "text not null references session(id) on delete cascade"
TIMES = "time_created integer not null, time_updated integer not null"
UPSERT = "on conflict (id) do update set data = excluded.data, time_updated = excluded.time_updated"
SESSION_COLUMNS = f"""
    id text primary key, workspace_id text, parent_id text, slug text not null, directory text not null, path text,
    title text not null, version text not null, share_url text, summary_additions integer, summary_deletions integer,
    summary_files integer, summary_diffs text, revert text, permission text, {TIMES}, time_compacting integer,
    time_archived integer
"""
TABLES = f"""
    create table message (id text primary key, session_id {OWNED}, {TIMES}, data text not null);
    create table part (
        id text primary key, message_id text not null references message(id) on delete cascade,
        session_id text not null, {TIMES}, data text not null
    );
    create table todo (
        session_id {OWNED}, content text not null, status text not null, priority text not null,
        position integer not null, {TIMES}, primary key (session_id, position)
    );
    create index session_project_idx on session(project_id);
    create index session_parent_idx on session(parent_id);
    create index message_session_time_created_id_idx on message(session_id, time_created, id);
    create index part_message_id_id_idx on part(message_id, id);
    create index part_session_idx on part(session_id);
"""


def stringify(value):
    """As JavaScript does it: only a lone surrogate is escaped."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace").decode()


class SqliteSimulator:
    """A subclass gives `program`, `path`, `schema`, `shell`, the two orders, `create`, `new_id` and the `save_`s."""

    tables = ("session", "message", "part", "todo")

    def __init__(self, home, clock_offset=0):
        self.home, self.clock_offset, self._last, self._db = home, clock_offset, 0, None
        self._running = {}

    def install(self):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript(f"pragma synchronous = off; pragma journal_mode = wal; begin; {self.schema()}; commit")

    @contextmanager
    def transaction(self):
        if self._db:
            yield self._db
            return
        with closing(sqlite3.connect(self.path)) as self._db:
            self._db.row_factory = sqlite3.Row
            self._db.executescript("pragma foreign_keys = on; pragma synchronous = off")
            try:
                with self._db:
                    yield self._db
            finally:
                self._db = None

    def sql(self, statement, *arguments):
        with self.transaction() as db:
            return [dict(row) for row in db.execute(statement, arguments)]

    def insert(self, table, on_conflict="", **row):
        values = [stringify(value) if isinstance(value, dict | list) else value for value in row.values()]
        self.sql(f"insert into {table} ({', '.join(row)}) values ({', '.join('?' * len(row))}) {on_conflict}", *values)

    def session(self, session_id):
        (row,) = self.sql("select * from session where id = ?", session_id)
        return row

    def now(self):
        """Always a later millisecond. The clock waits for it, so that it never runs ahead of the adapter's."""
        while (now := int((time.time() + self.clock_offset) * 1000)) <= self._last:
            time.sleep(0.0002)
        self._last = now
        return now

    def messages(self, session_id):
        """Each message's JSON, with its `id` and its `parts`."""
        found = {}
        for row in self.sql(f"select * from message where session_id = ? order by {self.message_order}", session_id):
            found[row["id"]] = json.loads(row["data"]) | {"id": row["id"], "parts": []}
        for row in self.sql(f"select * from part where session_id = ? order by {self.part_order}", session_id):
            found[row["message_id"]]["parts"].append(json.loads(row["data"]) | {"id": row["id"]})
        return list(found.values())

    def add(self, session_id, data, *parts):
        message_id = self.new_id("message")
        with self.transaction():
            self.save_message(session_id, message_id, data)
            for part in parts:
                self.save_part(session_id, message_id, self.new_id("part"), part)
        return message_id

    def prompt(self, session_id, *parts, **fields):
        data = {
            "role": "user",
            "time": {"created": self.now()},
            "system": "STAYS-BEHIND",
            **self.user_fields(session_id),
        }
        return self.add(session_id, data | fields, *parts)

    def step(self, session_id, parent, *parts, finish=None, **fields):
        """An assistant message, which is still running unless it has a `finish`."""
        directory, now = self.session(session_id)["directory"], self.now()
        data = {
            "role": "assistant",
            "parentID": parent,
            "time": {"created": now, "completed": now} if finish else {"created": now},
            "path": {"cwd": directory, "root": directory},
            "cost": 0.25,
            "tokens": {"input": 10, "output": 2, "reasoning": 0, "cache": {"read": 5, "write": 0}},
            **self.assistant_fields,
            **({"finish": finish} if finish else {}),
        }
        return self.add(session_id, data | fields, {"type": "step-start"}, *parts)

    def call(self, given, output=None, tool=None, **metadata):
        state = {"status": "running", "input": given, "time": {"start": self._last}}
        if output is not None:
            state |= {"status": "completed", "output": output, "title": "", "metadata": metadata}
        return {"type": "tool", "tool": tool or self.shell, "callID": f"call_{uuid.uuid4().hex}", "state": state}

    def exchange(self, session_id, prompt, *parts):
        """A whole turn whose first step has these parts."""
        with self.transaction():
            asked = self.prompt(session_id, text(prompt))
            self.step(session_id, asked, *parts, finish="tool-calls")
            self.step(session_id, asked, text(f"re: {prompt}"), finish="stop")

    def start(self, directory, prompt, parent=None):
        with self.transaction():
            session_id = self.create(directory, parent)
            self.turn(session_id, prompt)
        return session_id

    def turn(self, session_id, prompt, output="ok"):
        self.exchange(session_id, prompt, self.call({"command": f"echo {prompt}"}, output))

    def git(self, directory, *arguments):
        """The lines that git prints in a folder, or none if it is in no repository."""
        folder = Path(directory)
        if not (folder.is_dir() and any((each / ".git").exists() for each in (folder, *folder.parents))):
            return []
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
            "HOME": str(self.home)
        }
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True, check=False)
        return [] if done.returncode else done.stdout.decode().splitlines()

    def run(self, session_id):
        """Start a process of the agent's that works on the session until `kill`."""
        stack = ExitStack()
        self._running[session_id] = weakref.finalize(self, stack.close)
        return stack.enter_context(holder(self.path, self.program))

    def kill(self, session_id):
        self._running.pop(session_id, lambda: None)()

    def begin_turn(self, session_id, prompt):
        self.run(session_id)
        asked = self.prompt(session_id, text(prompt))
        self.step(session_id, asked, self.call({"command": "git status"}, "clean"), self.call({"command": "git push"}))

    def end_turn(self, session_id, prompt):
        running = self.messages(session_id)[-1]
        message_id, part = running.pop("id"), running.pop("parts")[-1]
        part["state"] |= {"status": "completed", "output": "pushed", "title": "", "metadata": {}}
        self.save_part(session_id, message_id, part.pop("id"), part)
        running["time"]["completed"] = self.now()
        self.save_message(session_id, message_id, running | {"finish": "tool-calls"})
        self.step(session_id, running["parentID"], text(f"re: {prompt}"), finish="stop")
        self.kill(session_id)

    def tear(self, session_id):
        """Rows are atomic, so a crash leaves a step that never finishes."""
        self.step(session_id, self.messages(session_id)[-1]["id"], {"type": "reasoning", "text": "hm"})

    def set_todos(self, session_id, *contents):
        self.sql("delete from todo where session_id = ?", session_id)
        for position, content in enumerate(contents):
            row = {"content": content, "status": "pending", "priority": "high", "position": position}
            self.insert("todo", session_id=session_id, **row, time_created=self.now(), time_updated=self._last)

    def todos(self, session_id):
        return [
            row["content"] for row in self.sql("select * from todo where session_id = ? order by position", session_id)
        ]

    def model_sees(self, session_id):
        """A call and its result are one part, and both agents replay an unfinished one as interrupted."""
        parts = [part for message in self.history(session_id) for part in message["parts"]]
        return [part["text"] for part in parts if part["type"] == "text"]

    def snapshot(self):
        return {table: sorted(map(repr, self.sql(f"select * from {table}"))) for table in self.tables}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def last_prompt(messages):
    return max(index for index, message in enumerate(messages) if message["role"] == "user")


def stations(agent, folder, count=2, **settings):
    """Machines with an empty store each, and one hub. The settings are attributes of their simulators."""
    hub, made = {}, []
    for name in "abc"[:count]:
        made.append(Station(agent, folder / name, folder / f"{name}-project", hub))
        vars(made[-1].sim).update(settings)
        made[-1].sim.install()
    return made


@contextmanager
def holder(database, name, subcommand="serve", cwd=None):
    """A process that has the database open. Only on Linux does it have this name."""
    script = "import sys; file = open(sys.argv[1]); print(flush=True); sys.stdin.readline()"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, name) if sys.platform == "linux" else sys._base_executable
        if sys.platform == "linux":
            program.symlink_to(sys.executable)
        argv = [program, "-Sc", script, database, subcommand]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=cwd) as process:
            process.stdout.readline()
            yield process
            process.kill()
