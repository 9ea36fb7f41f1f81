"""Codex 0.177: rollout files, the index that its picker goes by, and as much of its app server as indexing needs.

`install` puts a `codex` command in ~/.local/bin that runs this file, so it imports only the standard library.
"""

import json
import os
import sqlite3
import subprocess
import sys
import time
import uuid
import weakref
from compression import zstd
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

SCHEMA = """CREATE TABLE IF NOT EXISTS threads (
    id TEXT PRIMARY KEY, rollout_path TEXT NOT NULL, updated_at INTEGER NOT NULL, source TEXT NOT NULL,
    model_provider TEXT NOT NULL, cwd TEXT NOT NULL, archived INTEGER NOT NULL DEFAULT 0, archived_at INTEGER, name TEXT
)"""
FULL_ACCESS = {"approval_policy": "never", "permission_profile": {"type": "disabled"}}


def encode(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace") + b"\n"


def content(path):
    if path.exists():
        return path.read_bytes()
    return zstd.decompress(Path(f"{path}.zst").read_bytes())


def parsed(data):
    """Each whole line, with the offset at which it starts."""
    offset = 0
    for raw in data.split(b"\n"):
        with suppress(ValueError):
            yield offset, json.loads(raw)
        offset += len(raw) + 1


def message(role, text):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part]}


def event(kind, **fields):
    return "event_msg", {"type": kind, **fields}


def repository_of(directory, home):
    """What Codex notes of a checkout. A folder that is in none gets made-up values."""
    folder = Path(directory)
    if not (folder.is_absolute() and any((each / ".git").exists() for each in (folder, *folder.parents))):
        return {"branch": "main", "repository_url": "https://me:STAYS-BEHIND@forge.invalid/app.git"}
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {"HOME": str(home)}
    existing = next(each for each in (folder, *folder.parents) if each.is_dir())
    questions = {
        "commit_hash": ["rev-parse", "-q", "--verify", "HEAD"],
        "branch": ["branch", "--show-current"],
        "repository_url": ["remote", "get-url", "origin"],
    }
    answers = {
        name: subprocess.run(["git", *words], cwd=existing, env=env, capture_output=True, check=False).stdout.strip()
        for name, words in questions.items()
    }
    return {name: answer.decode() for name, answer in answers.items() if answer}


class Simulator:
    def __init__(self, home, clock_offset=0):
        self.home, self.clock_offset = Path(home), clock_offset
        self.store = self.home / ".codex"
        self.command = self.home / ".local" / "bin" / ("codex.cmd" if sys.platform == "win32" else "codex")
        self.provider = "openai"
        self._running = {}

    def install(self):
        self.store.mkdir(parents=True, exist_ok=True)
        self.sql(SCHEMA)
        self.command.parent.mkdir(parents=True, exist_ok=True)
        run = f'"{sys.executable}" -I -S "{__file__}"'
        self.command.write_text(f"@{run}\n" if sys.platform == "win32" else f"#!/bin/sh\nexec {run}\n")
        self.command.chmod(0o755)

    def start(self, directory, prompt, legacy=False):
        thread = self._create(directory, legacy=legacy)
        self._append(thread, self._settings(thread, FULL_ACCESS))
        self.turn(thread, prompt)
        return thread

    def turn(self, session_id, prompt, output="ok"):
        self._open_turn(session_id, prompt)
        self._answer(session_id, self._call(session_id, f"echo {prompt}"), output)
        self._close_turn(session_id, prompt)

    def begin_turn(self, session_id, prompt):
        self._open_turn(session_id, prompt)
        self._answer(session_id, self._call(session_id, f"echo {prompt}"), "ok")
        self._running[session_id] = self._call(session_id, "git push"), self._lock(session_id)

    def end_turn(self, session_id, prompt):
        self._answer(session_id, self._running[session_id][0], "pushed")
        self._close_turn(session_id, prompt)
        self.kill(session_id)

    def kill(self, session_id):
        """End the process that runs a turn. Its call stays unanswered, and its lock file stays behind."""
        self._running.pop(session_id)[1]()

    def compact(self, session_id, summary):
        turn = str(uuid.uuid4())
        self._append(
            session_id,
            event("task_started", turn_id=turn),
            ("compacted", {"message": summary, "replacement_history": [message("user", summary)]}),
            event("task_complete", turn_id=turn),
        )

    def rewind(self, session_id, prompt):
        meta = self.header(session_id)
        if "history_mode" not in meta:
            self._append(session_id, event("thread_rolled_back", num_turns=1))
        else:
            history = self._history(self.path(session_id))
            path, offset, line = [each for each in history if each[2]["payload"].get("type") == "task_started"][-1]
            base = {"thread_id": path.stem[-36:], "end_ordinal_exclusive": line["ordinal"], "end_byte_offset": offset}
            known = {name: value for name, value in meta.items() if not name.startswith("agentsync")}
            path = self._new_file(f"{session_id}_{uuid.uuid4()}", known | {"history_base": base})
            self.sql("UPDATE threads SET rollout_path = ? WHERE id = ?", str(path), session_id)
        self.turn(session_id, prompt)

    def fork(self, session_id):
        path, thread = self.path(session_id), str(uuid.uuid4())
        bound = self._history(path)[-1][2]["ordinal"] + 1
        base = {"thread_id": path.stem[-36:], "end_ordinal_exclusive": bound, "end_byte_offset": len(content(path))}
        own = {"id": thread, "session_id": thread, "forked_from_id": session_id, "history_base": base}
        self._new_file(thread, self.header(session_id) | own)
        return thread

    def spawn(self, session_id, prompt):
        """A sub-agent. It begins with a copy of its parent's header and settings, which its view leaves out."""
        parent = self.header(session_id)
        source = {"subagent": {"thread_spawn": {"parent_thread_id": session_id, "depth": 1}}}
        own = {"session_id": parent["session_id"], "source": source, "subagent_history_start_ordinal": 4}
        thread = self._create(parent["cwd"], **own)
        inherited = ("response_item", message("user", "inherited"))
        self._append(thread, ("session_meta", parent), self._settings(session_id, FULL_ACCESS), inherited)
        self.turn(thread, prompt)
        return thread

    def rename(self, session_id, title):
        with (self.store / "session_index.jsonl").open("ab") as log:
            log.write(encode({"id": session_id, "thread_name": title, "updated_at": self._now()}))
        self.path(session_id)
        self.sql("UPDATE threads SET name = ? WHERE id = ?", title, session_id)

    def archive(self, session_id, archived=True):
        def target(path):
            folder = "archived_sessions" if archived else "sessions/" + path.name[8:18].replace("-", "/")
            (self.store / folder).mkdir(parents=True, exist_ok=True)
            return self.store / folder / path.name

        current = target(self.path(session_id))
        for path in self.files(session_id):
            path.rename(target(path))
        self.sql("UPDATE threads SET rollout_path = ?, archived = ? WHERE id = ?", str(current), archived, session_id)

    def compress(self, session_id):
        path = self.path(session_id)
        Path(f"{path}.zst").write_bytes(zstd.compress(path.read_bytes()))
        path.unlink()

    def tear(self, session_id):
        with self.path(session_id).open("ab") as file:
            file.write(b'{"timestamp":"2027-01-01T00:00:00.000Z","ordinal":9999,"type":"response_item","payload":{"ty')

    def delete(self, session_id):
        for path in self.files(session_id):
            path.unlink()
        self.sql("DELETE FROM threads WHERE id = ?", session_id)

    def listed(self, directory):
        """The index, and the files only if that has nothing for the directory."""
        query = "SELECT id FROM threads WHERE cwd = ? AND model_provider = ? AND source = 'cli' AND NOT archived"
        if not self.sql(query, directory, self.provider):
            for path in self.files():
                self.index(path.name[28:64])
        return [thread for (thread,) in self.sql(query, directory, self.provider)]

    def title(self, session_id):
        return self.sql("SELECT name FROM threads WHERE id = ?", session_id)[0][0]

    def model_sees(self, session_id):
        lines = [line for _, _, line in self._history(self.path(session_id))]
        if "history_mode" in self.header(session_id):
            ordinals = [line["ordinal"] for line in lines]
            assert ordinals == sorted(set(ordinals)), "the history view would hide turns"
        items = []
        for line in lines:
            payload = line["payload"]
            if line["type"] == "response_item":
                items.append(payload)
            elif line["type"] == "compacted":
                items = list(payload["replacement_history"])
            elif payload.get("type") == "thread_rolled_back":
                prompts = [at for at, item in enumerate(items) if item.get("role") == "user"]
                del items[prompts[-payload["num_turns"]] :]
        calls, results = (
            [i["call_id"] for i in items if i["type"] == f"function_call{end}"] for end in ("", "_output")
        )
        # Codex answers a call that has no output with "aborted". Only a turn's last call can be such a one.
        aborted = {i.get("call_id") for i, after in pairwise([*items, {"role": "user"}]) if after.get("role") == "user"}
        assert [call for call in calls if call in results or call not in aborted] == results
        return [item["content"][0]["text"] for item in items if item.get("role") in ("user", "assistant")]

    def has_full_access(self, session_id):
        payloads = (line["payload"] for _, _, line in self._history(self.path(session_id)))
        return any(each.get("thread_settings", each).get("approval_policy") == "never" for each in payloads)

    def snapshot(self):
        paths = [*self.files(), *self.store.glob("session_index.jsonl")]
        return {path: path.read_bytes() for path in paths}, self.sql("SELECT * FROM threads ORDER BY id")

    def sql(self, query, *values):
        with closing(sqlite3.connect(self.store / "state_5.sqlite")) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            return db.execute(query, values).fetchall()

    def files(self, thread=""):
        found = (path for path in self.store.glob("*sessions/**/rollout-*") if path.name[28:].startswith(thread))
        return sorted(found, key=lambda path: path.name)

    def index(self, thread):
        """Add the thread's row. One that exists is never refreshed."""
        path = self.files(thread)[-1]
        plain = Path(str(path).removesuffix(".zst"))
        meta = next(parsed(content(plain)))[1]["payload"]
        source = meta["source"] if isinstance(meta["source"], str) else json.dumps(meta["source"])
        row = thread, str(plain), int(path.stat().st_mtime), source, meta.get("model_provider", ""), meta["cwd"]
        archived = path.parent.name == "archived_sessions"
        self.sql("INSERT OR IGNORE INTO threads VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL)", *row, archived)

    def path(self, thread):
        """The rollout that a resume opens. The row is binding."""
        rows = self.sql("SELECT rollout_path FROM threads WHERE id = ?", thread)
        if not rows:
            self.index(thread)
        return Path(rows[0][0]) if rows else self.path(thread)

    def header(self, thread):
        return next(parsed(content(self.path(thread))))[1]["payload"]

    def _history(self, path, end=None):
        lines = [(path, offset, line) for offset, line in parsed(content(path)[:end])]
        if base := lines[0][2]["payload"].get("history_base"):
            (older,) = self.store.glob(f"*sessions/**/rollout-*{base['thread_id']}.jsonl*")
            return self._history(Path(str(older).removesuffix(".zst")), base["end_byte_offset"]) + lines
        return lines

    def _lock(self, thread):
        """Take the thread's writer lock, and return the function that lets it go."""
        (folder := self.store / "thread-writer-locks").mkdir(exist_ok=True)
        descriptor = os.open(folder / f"{thread}.lock", os.O_CREAT | os.O_RDWR, 0o600)
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return weakref.finalize(self, os.close, descriptor)

    def _now(self):
        now = datetime.fromtimestamp(time.time() + self.clock_offset, UTC)
        return now.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def _create(self, directory, legacy=False, **fields):
        thread = str(uuid.uuid4())
        meta = {
            "session_id": thread,
            "id": thread,
            "timestamp": self._now(),
            "cwd": directory,
            "runtime_workspace_roots": [directory],
            "originator": "codex-tui",
            "cli_version": "0.177.4",
            "source": "cli",
            "model_provider": self.provider,
            "creator_account_id": "account-STAYS-BEHIND",
            "base_instructions": {"text": "A system prompt that STAYS-BEHIND."},
            "git": repository_of(directory, self.home),
        }
        self._new_file(thread, meta | ({} if legacy else {"history_mode": "paginated"}) | fields)
        return thread

    def _new_file(self, ids, meta):
        now = datetime.fromtimestamp(time.time() + self.clock_offset)
        path = self.store / f"sessions/{now:%Y/%m/%d}/rollout-{now:%Y-%m-%dT%H-%M-%S}-{ids}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        first = meta.get("history_base", {}).get("end_ordinal_exclusive", 0) if "history_mode" in meta else None
        path.write_bytes(self._line(first, "session_meta", meta))
        self.index(meta["id"])
        return path

    def _line(self, ordinal, kind, payload):
        position = {} if ordinal is None else {"ordinal": ordinal}
        return encode({"timestamp": self._now(), **position, "type": kind, "payload": payload})

    def _append(self, thread, *entries):
        path = self.path(thread)
        data = content(path)
        if not path.exists():
            path.write_bytes(data)
            Path(f"{path}.zst").unlink()
        last = next(line for raw in reversed(data.split(b"\n")) for _, line in parsed(raw)).get("ordinal")
        with path.open("ab") as file:
            file.write(b"" if data.endswith(b"\n") else b"\n")
            for number, entry in enumerate(entries, 1):
                file.write(self._line(None if last is None else last + number, *entry))
        now = time.time() + self.clock_offset
        os.utime(path, (now, now))

    def _settings(self, thread, permissions):
        settings = {"model": "model-STAYS-BEHIND", "cwd": self.header(thread)["cwd"], **permissions}
        return event("thread_settings_applied", thread_id=thread, thread_settings=settings)

    def _said(self, thread, role, text):
        kind = "user" if role == "user" else "agent"
        shown = event(f"{kind}_message", message=text)
        if "history_mode" in self.header(thread):
            item = {"type": f"{kind.title()}Message", "id": str(uuid.uuid4()), "content": [{"text": text}]}
            shown = event("item_completed", thread_id=thread, turn_id=self._turn, item=item)
        return ("response_item", message(role, text) | {"id": f"msg_{uuid.uuid4()}"}), shown

    def _open_turn(self, thread, prompt):
        self._turn = str(uuid.uuid4())
        permissions = FULL_ACCESS if self.has_full_access(thread) else {"approval_policy": "on-request"}
        told = {"permissions": {"approved_command_prefixes": [["deploy", "STAYS-BEHIND"]]}, "turn": self._turn}
        self._append(
            thread,
            event("task_started", turn_id=self._turn),
            ("world_state", {"full": False, "state": told}),
            ("turn_context", {"turn_id": self._turn, "model": "model-STAYS-BEHIND", **permissions}),
            *self._said(thread, "user", prompt),
        )

    def _call(self, thread, command):
        call = f"call_{uuid.uuid4().hex}"
        reasoning = {"type": "reasoning", "summary": [], "encrypted_content": uuid.uuid4().hex}
        item = {"type": "function_call", "name": "exec_command", "arguments": json.dumps({"cmd": command})}
        self._append(thread, ("response_item", reasoning), ("response_item", item | {"call_id": call}))
        return call

    def _answer(self, thread, call, output):
        wrapped = f"Chunk ID: 1f\nWall time: 0.0100 seconds\nProcess exited with code 0\nOutput:\n{output}"
        usage = {"total_tokens": uuid.uuid4().int % 10**9}
        self._append(
            thread,
            ("response_item", {"type": "function_call_output", "call_id": call, "output": wrapped}),
            event("token_count", info={"total_token_usage": usage}, rate_limits={"plan_type": "STAYS-BEHIND"}),
        )

    def _close_turn(self, thread, prompt):
        reply = self._said(thread, "assistant", f"re: {prompt}")
        self._append(thread, *reversed(reply), event("task_complete", turn_id=self._turn))


def serve():
    codex = Simulator(Path())
    codex.store = Path(os.environ["CODEX_HOME"])
    codex.sql(SCHEMA)
    for request in map(json.loads, sys.stdin):
        if request["method"] == "thread/read":
            codex.index(request["params"]["threadId"])
        print(json.dumps({"id": request["id"], "result": {}}), flush=True)


if __name__ == "__main__":
    serve()
