"""A stand-in for pi 1.11."""

import json
import os
import re
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

SYSTEM = {"role": "system", "content": "STAYS-BEHIND", "toolsAdded": [{"name": "STAYS-BEHIND"}]}


class Simulator:
    def __init__(self, home, clock_offset=0):
        self.root, self.clock_offset = home / ".pi" / "agent", clock_offset

    def install(self):
        (self.root / "sessions").mkdir(parents=True, exist_ok=True)

    def folder(self, directory):
        name = re.sub(r"[/\\:]", "-", str(directory).removeprefix("/"))
        return self.root / "sessions" / f"--{name}--"

    def path(self, session_id):
        (path,) = self.root.glob(f"sessions/*/*_{session_id}.jsonl")
        return path

    def now(self):
        moment = datetime.fromtimestamp(time.time() + self.clock_offset, UTC)
        return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def start(self, directory, prompt, **header):
        session_id = str(uuid.uuid4())
        self.folder(directory).mkdir(parents=True, exist_ok=True)
        (self.folder(directory) / f"{re.sub('[:.]', '-', self.now())}_{session_id}.jsonl").touch()
        header |= {"type": "session", "version": 3, "id": session_id, "timestamp": self.now(), "cwd": str(directory)}
        self.append(session_id, header)
        self.chain(
            session_id,
            {"type": "model_change", "provider": "lab", "modelId": "scripted"},
            {"type": "message", "message": SYSTEM},
            {"type": "custom", "customType": "mode", "data": "STAYS-BEHIND"},
            *whole_turn(prompt),
        )
        return session_id

    def turn(self, session_id, prompt, output="ok"):
        self.chain(session_id, *whole_turn(prompt, output))

    def begin_turn(self, session_id, prompt):
        self.chain(session_id, *whole_turn(prompt)[:3], whole_turn(prompt)[1])

    def end_turn(self, session_id, prompt):
        (call,) = self.live(session_id)[-1]["message"]["content"]
        self.chain(session_id, result(call["id"], "ok"), whole_turn(prompt)[-1])

    def compact(self, session_id, summary, first_kept=None):
        entry = {"type": "compaction", "summary": summary, "systemMessage": SYSTEM, "id": os.urandom(4).hex()}
        self.chain(session_id, entry | {"firstKeptEntryId": first_kept or entry["id"]})

    def rewind(self, session_id, prompt):
        undone = [entry for entry in self.live(session_id) if role(entry) == "user"][-1]
        self.chain(session_id, *whole_turn(prompt), leaf=undone["parentId"])

    def rename(self, session_id, title):
        self.chain(session_id, {"type": "session_info", "name": title})

    def tear(self, session_id):
        with self.path(session_id).open("ab") as file:
            file.write(b'{"type":"message","id":"0')

    def delete(self, session_id):
        self.path(session_id).unlink()

    def listed(self, directory):
        headers = [json.loads(path.read_bytes().split(b"\n")[0]) for path in self.folder(directory).glob("*.jsonl")]
        return [header["id"] for header in headers if header["type"] == "session" and header["cwd"] == directory]

    def model_sees(self, session_id):
        live, seen, waiting = self.live(session_id), [], set()
        if compactions := [entry for entry in live if entry["type"] == "compaction"]:
            ids, last = [entry["id"] for entry in live], compactions[-1]
            start = last["firstKeptEntryId"] if last["firstKeptEntryId"] in ids else last["id"]
            live, seen = live[ids.index(start) :], [last["summary"]]
        for entry in live:
            if role(entry) == "toolResult":
                waiting.remove(entry["message"]["toolCallId"])
            elif role(entry) in ("user", "assistant"):
                assert role(entry) == "user" or "cost" in entry["message"]["usage"]  # else the terminal UI crashes
                content = entry["message"]["content"]
                seen += [block["text"] for block in content if block["type"] == "text"]
                waiting = {block["id"] for block in content if block["type"] == "toolCall"}  # pi answers the others
        return seen

    def has_full_access(self, session_id):
        return any(role(entry) == "system" or "systemMessage" in entry for entry in self.lines(session_id))

    def snapshot(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def lines(self, session_id):
        found = []
        for raw in self.path(session_id).read_bytes().split(b"\n"):
            with suppress(ValueError):
                found.append(json.loads(raw))
        return found

    def live(self, session_id):
        entries = self.lines(session_id)[1:]
        by_id, chain = {entry["id"]: entry for entry in entries}, entries[-1:]
        while chain and chain[-1]["parentId"] in by_id:
            chain.append(by_id.pop(chain[-1]["parentId"]))
        return chain[::-1]

    def chain(self, session_id, *entries, leaf=...):
        if leaf is ...:
            leaf = next((entry["id"] for entry in reversed(self.lines(session_id)[1:])), None)
        for entry in entries:
            entry = {"type": "", "id": os.urandom(4).hex(), "parentId": leaf, "timestamp": self.now()} | entry
            self.append(session_id, entry)
            leaf = entry["id"]

    def append(self, session_id, line):
        path = self.path(session_id)
        start = b"" if path.read_bytes()[-1:] in (b"", b"\n") else b"\n"
        text = json.dumps(line, ensure_ascii=False, separators=(",", ":"))
        with path.open("ab") as file:
            file.write(start + text.encode("utf-8", "backslashreplace") + b"\n")


def role(entry):
    return entry.get("message", {}).get("role")


def message(role, block, **fields):
    return {"type": "message", "message": {"role": role, "content": [block], **fields}}


def result(call, output):
    return message("toolResult", {"type": "text", "text": output}, toolCallId=call, toolName="bash", isError=False)


def whole_turn(prompt, output="ok"):
    call = {"type": "toolCall", "id": uuid.uuid4().hex, "name": "bash", "arguments": {"command": f"echo {prompt}"}}
    usage = {"input": 1, "output": 1, "cost": {"total": 0}}
    return [
        message("user", {"type": "text", "text": prompt}),
        message("assistant", call, usage=usage, stopReason="toolUse"),
        result(call["id"], output),
        message("assistant", {"type": "text", "text": f"re: {prompt}"}, usage=usage, stopReason="stop"),
    ]
