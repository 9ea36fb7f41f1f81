"""A stand-in for GitHub Copilot CLI 1.0."""

import json
import os
import shutil
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

REQUIRED = {
    "session.start": {"sessionId", "version", "producer", "copilotVersion", "startTime"},
    "user.message": {"content"},
    "assistant.message": {"messageId", "content"},
    "tool.execution_start": {"toolCallId", "toolName"},
    "tool.execution_complete": {"toolCallId", "success"},
}


class Simulator:
    def __init__(self, home, clock_offset=0):
        self.root, self.clock_offset = home / ".copilot", clock_offset

    def install(self):
        (self.root / "session-state" / ".session-operation-locks").mkdir(parents=True, exist_ok=True)

    def path(self, session_id, name="events.jsonl"):
        return self.root / "session-state" / session_id / name

    def now(self):
        moment = datetime.fromtimestamp(time.time() + self.clock_offset, UTC)
        return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def start(self, directory, prompt, **context):
        session_id = str(uuid.uuid4())
        self.path(session_id).parent.mkdir(parents=True)
        self.path(session_id).touch()
        self.path(session_id, "workspace.yaml").write_text(f"id: {session_id}\nmc_task_id: STAYS-BEHIND\n")
        self.describe(session_id, cwd=str(directory), name=prompt, user_named=False)
        header = {"sessionId": session_id, "version": 1, "producer": "copilot-agent", "copilotVersion": "1.0.102"}
        header |= {
            "startTime": self.now(),
            "selectedModel": "STAYS-BEHIND",
            "context": {"cwd": str(directory), **context},
        }
        first, *rest = whole_turn(prompt)
        self.append(
            session_id,
            ("session.start", header),
            ("session.permissions_changed", {"mode": "allow-all"}),
            ("session.schedule_created", {"id": 1, "prompt": "STAYS-BEHIND"}),
            first,
            ("system.message", {"role": "system", "content": "STAYS-BEHIND"}),
            ("skill.invoked", {"name": "a", "path": "a", "content": "a", "allowedTools": ["STAYS-BEHIND"]}),
            *rest,
        )
        return session_id

    def turn(self, session_id, prompt, output="ok"):
        self.append(session_id, ("session.resume", {}), *whole_turn(prompt, output), ("session.shutdown", {}))

    def begin_turn(self, session_id, prompt):
        self.append(session_id, *whole_turn(prompt)[:4], *whole_turn(prompt)[1:3])
        self.path(session_id, f"inuse.{os.getpid()}.lock").write_text(str(os.getpid()))

    def end_turn(self, session_id, prompt):
        self.append(session_id, result(self.lines(session_id)[-1]["data"]["toolCallId"], "ok"), whole_turn(prompt)[-1])
        self.path(session_id, f"inuse.{os.getpid()}.lock").unlink()

    def compact(self, session_id, summary):
        self.append(
            session_id,
            ("session.compaction_start", {}),
            ("model.messages_snapshot", {"messages": "STAYS-BEHIND"}),
            ("session.compaction_complete", {"success": True, "summaryContent": summary}),
        )

    def cut(self, session_id):
        """Delete the last turn."""
        lines = self.lines(session_id)
        last = max(number for number, line in enumerate(lines) if line["type"] == "user.message")
        self.path(session_id).write_bytes(b"".join(map(encoded, lines[:last])))

    def rewind(self, session_id, prompt):
        self.cut(session_id)
        self.append(session_id, ("session.info", {"infoType": "rewind", "message": "Rewound."}), *whole_turn(prompt))

    def rename(self, session_id, title):
        self.describe(session_id, name=title, user_named=True)

    def tear(self, session_id):
        with self.path(session_id).open("ab") as file:
            file.write(b'{"type":"user.message","da')

    def delete(self, session_id):
        shutil.rmtree(self.path(session_id).parent)

    def listed(self, directory):
        names = [path.parent.name for path in self.root.glob("session-state/*/events.jsonl")]
        return [name for name in names if self.description(name).get("cwd") == directory]

    def model_sees(self, session_id):
        lines = self.lines(session_id)
        assert lines[0]["data"]["sessionId"] == session_id == self.description(session_id)["id"]
        seen, waiting, started = [], set(), None
        for line in lines:
            kind, data = line["type"], line["data"]
            assert uuid.UUID(line["id"]) and "parentId" in line and REQUIRED.get(kind, set()) <= data.keys()
            if "agentId" in line:
                continue
            if kind in ("user.message", "assistant.message"):
                assert not waiting
                seen += filter(None, [data["content"]])
                waiting = {call["toolCallId"] for call in data.get("toolRequests", ())}
            elif kind == "tool.execution_complete":
                waiting.remove(data["toolCallId"])
            elif kind == "session.compaction_start":
                started = len(seen)
            elif kind == "session.compaction_complete" and data["success"]:
                seen[:started], started = [data["summaryContent"]], None
        return seen

    def has_full_access(self, session_id):
        return any(line["type"] == "session.permissions_changed" for line in self.lines(session_id))

    def snapshot(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def description(self, session_id):
        lines = self.path(session_id, "workspace.yaml").read_text(encoding="utf-8").split("\n")
        entries = dict(line.split(": ", 1) for line in lines if line)
        return {name: json.loads(value) if value[0] == '"' else value for name, value in entries.items()}

    def describe(self, session_id, **changes):
        entries = self.description(session_id) | {name: str(value) for name, value in changes.items()}
        plain = {"True": "true", "False": "false", "true": "true", "false": "false"}
        lines = [f"{name}: {plain.get(value) or json.dumps(value)}\n" for name, value in entries.items()]
        self.path(session_id, "draft").write_text("".join(lines))
        self.path(session_id, "draft").replace(self.path(session_id, "workspace.yaml"))

    def lines(self, session_id):
        found = []
        for raw in self.path(session_id).read_bytes().split(b"\n"):
            with suppress(ValueError):
                found.append(json.loads(raw))
        return found

    def append(self, session_id, *events, **fields):
        path = self.path(session_id)
        parent = next((line["id"] for line in reversed(self.lines(session_id))), None)
        with path.open("ab") as file:
            file.write(b"" if path.read_bytes()[-1:] in (b"", b"\n") else b"\n")
            for kind, data in events:
                line = {
                    "type": kind,
                    "data": data,
                    "id": str(uuid.uuid4()),
                    "timestamp": self.now(),
                    "parentId": parent,
                }
                file.write(encoded(line | fields))
                parent = line["id"]


def encoded(line):
    return json.dumps(line, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace") + b"\n"


def result(call, output):
    content = f"{output}\n<shellId: 0 completed with exit code 0>"
    return "tool.execution_complete", {"toolCallId": call, "success": True, "result": {"content": content}}


def whole_turn(prompt, output="ok"):
    call = {"toolCallId": uuid.uuid4().hex, "arguments": {"command": f"echo {prompt}"}}
    return [
        ("user.message", {"content": prompt}),
        ("assistant.message", {"messageId": "1", "content": "", "toolRequests": [call | {"name": "bash"}]}),
        ("tool.execution_start", call | {"toolName": "bash"}),
        result(call["toolCallId"], output),
        ("assistant.message", {"messageId": "2", "content": f"re: {prompt}", "toolRequests": []}),
    ]
