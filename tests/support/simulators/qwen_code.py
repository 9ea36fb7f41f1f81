"""Qwen Code 0.24."""

import hashlib
import json
import os
import re
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

ACKNOWLEDGEMENT = "Got it. Thanks for the additional context!"
RESUME = "\n\nResume the prior task from here."


def folded(directory):
    return directory.lower() if "\\" in directory else directory


def slug(directory):
    units = folded(directory).encode("utf-16-le")
    return re.sub(r"[^a-zA-Z0-9]", "-", "".join(map(chr, memoryview(units).cast("H"))))


def said(kind, *parts):
    return {"type": kind, "message": {"role": "model" if kind == "assistant" else "user", "parts": list(parts)}}


def system(subtype, **payload):
    return {"type": "system", "subtype": subtype, "systemPayload": payload}


def result(call, output):
    report = f"Command: {call['args']['command']}\nDirectory: (root)\nOutput: {output}\nError: (none)\nExit Code: 0"
    response = {"output": report + "\nSignal: (none)\nProcess Group PGID: (none)"}
    return said("tool_result", {"functionResponse": {"id": call["id"], "name": call["name"], "response": response}})


def step(prompt, output="ok"):
    call = {"id": uuid.uuid4().hex, "name": "run_shell_command", "args": {"command": f"echo {prompt}"}}
    telemetry = system("ui_telemetry", uiEvent={"decision": "STAYS-BEHIND"})
    return [said("assistant", {"functionCall": call}), telemetry, result(call, output)]


def whole_turn(prompt, output="ok"):
    return [said("user", {"text": prompt}), *step(prompt, output), said("assistant", {"text": f"re: {prompt}"})]


class Simulator:
    def __init__(self, home, clock_offset=0):
        self.root, self.clock_offset = home / ".qwen", clock_offset

    def install(self):
        (self.root / "sessions").mkdir(parents=True, exist_ok=True)

    def chats(self, directory):
        return self.root / "projects" / slug(directory) / "chats"

    def outputs(self, directory):
        return self.root / "tmp" / hashlib.sha256(folded(directory).encode()).hexdigest()

    def path(self, session_id):
        (path,) = self.root.glob(f"projects/*/chats/{session_id}.jsonl")
        return path

    def subagents(self, session_id):
        return self.path(session_id).parents[1] / "subagents" / session_id

    def start(self, directory, prompt):
        session_id, directory = str(uuid.uuid4()), str(directory)
        self.chats(directory).mkdir(parents=True, exist_ok=True)
        (self.chats(directory) / f"{session_id}.jsonl").touch()
        model = system("session_model", modelId="scripted", baseUrl="https://example.invalid/STAYS-BEHIND")
        self.chain(session_id, model, *whole_turn(prompt), cwd=directory)
        self.subagents(session_id).mkdir(parents=True)
        meta = {"agentId": "1", "resolvedApprovalMode": "yolo", "persistedCliFlags": {"baseUrl": "STAYS-BEHIND"}}
        (self.subagents(session_id) / "agent-1.meta.json").write_text(json.dumps(meta, indent=2))
        return session_id

    def turn(self, session_id, prompt, output="ok"):
        self.chain(session_id, *whole_turn(prompt, output))

    def begin_turn(self, session_id, prompt):
        self.chain(session_id, *whole_turn(prompt)[:-1], step(prompt)[0])
        entry = {"pid": os.getpid(), "sessionId": session_id, "startedAt": int(time.time() * 1000)}
        (self.root / "sessions" / f"{os.getpid()}.json").write_text(json.dumps(entry))

    def end_turn(self, session_id, prompt):
        call = self.live(session_id)[-1]["message"]["parts"][0]["functionCall"]
        self.chain(session_id, result(call, "ok"), whole_turn(prompt)[-1])
        (self.root / "sessions" / f"{os.getpid()}.json").unlink()

    def compact(self, session_id, summary):
        history = [said("user", {"text": summary + RESUME}), said("assistant", {"text": ACKNOWLEDGEMENT})]
        self.chain(session_id, system("chat_compression", compressedHistory=[line["message"] for line in history]))

    def rewind(self, session_id, prompt):
        undone = [line for line in self.live(session_id) if line["type"] == "user"][-1]
        self.chain(session_id, system("rewind", truncatedCount=1), *whole_turn(prompt), leaf=undone["parentUuid"])

    def rename(self, session_id, title):
        self.chain(session_id, system("custom_title", customTitle=title, titleSource="manual"))

    def tear(self, session_id):
        with self.path(session_id).open("ab") as file:
            file.write(b'{"uuid":"1","paren')

    def delete(self, session_id):
        self.path(session_id).unlink()

    def listed(self, directory):
        names = [path.stem for path in self.chats(str(directory)).glob("*.jsonl")]
        return [name for name in names if self.lines(name)[0]["cwd"] == str(directory)]

    def model_sees(self, session_id):
        history = []
        for line in self.live(session_id):
            if line.get("subtype") == "chat_compression":
                history = list(line["systemPayload"]["compressedHistory"])
            elif "message" in line:
                history.append(line["message"])
        parts = [part for message in history for part in message["parts"]]
        calls, answers = ([p[name]["id"] for p in parts if name in p] for name in ("functionCall", "functionResponse"))
        assert calls == answers
        return [part["text"].removesuffix(RESUME) for part in parts if part.get("text") not in (None, ACKNOWLEDGEMENT)]

    def has_full_access(self, session_id):
        return any("yolo" in path.read_text() for path in self.subagents(session_id).glob("*.meta.json"))

    def snapshot(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def lines(self, session_id):
        found = []
        for raw in self.path(session_id).read_bytes().split(b"\n"):
            with suppress(ValueError):
                found.append(json.loads(raw))
        assert all(line["sessionId"] == session_id for line in found)
        return found

    def live(self, session_id):
        lines = [line for line in self.lines(session_id) if not line.get("subtype", "").startswith("session_artifact")]
        by_id = {line["uuid"]: line for line in lines}
        assert len(by_id) == len(lines), "Qwen Code joins the parts of lines that have one id"
        chain, leaf = [], next(reversed(by_id), None)
        while leaf:
            chain.append(by_id[leaf])
            leaf = by_id[leaf]["parentUuid"]
        return chain[::-1]

    def chain(self, session_id, *lines, leaf=..., cwd=None):
        if leaf is ...:
            leaf = next((line["uuid"] for line in reversed(self.live(session_id))), None)
        path, now = self.path(session_id), datetime.fromtimestamp(time.time() + self.clock_offset, UTC)
        common = {"sessionId": session_id, "timestamp": now.isoformat(timespec="milliseconds")[:-6] + "Z"}
        common |= {"cwd": cwd or self.lines(session_id)[0]["cwd"], "version": "0.24.4", "gitBranch": "main"}
        start = b"" if path.read_bytes()[-1:] in (b"", b"\n") else b"\n"
        with path.open("ab") as file:
            file.write(start)
            for line in lines:
                line = {"parentUuid": leaf, "uuid": (leaf := str(uuid.uuid4()))} | common | line
                text = json.dumps(line, ensure_ascii=False, separators=(",", ":"))
                file.write(text.encode("utf-8", "backslashreplace") + b"\n")
