"""A simulator of Scribe. It shares no code with the adapter."""

import json
import os
import re
import uuid
from contextlib import suppress


class Simulator:
    def __init__(self, home, clock_offset=0):
        self.root = home / ".scribe"

    def install(self):
        (self.root / "locks").mkdir(parents=True, exist_ok=True)

    def folder(self, directory):
        return self.root / "sessions" / re.sub(r"\W", "-", str(directory))

    def path(self, session_id):
        (path,) = self.root.glob(f"sessions/*/{session_id}.jsonl")
        return path

    def start(self, directory, prompt):
        session_id = str(uuid.uuid4())
        self.folder(directory).mkdir(parents=True, exist_ok=True)
        (self.folder(directory) / f"{session_id}.jsonl").touch()
        self.append(session_id, {"type": "session", "session": session_id, "cwd": str(directory)})
        first, *rest = whole_turn(prompt)
        self.chain(session_id, {"type": "system", "text": "STAYS-BEHIND"}, first | {"approvals": "all"}, *rest)
        return session_id

    def turn(self, session_id, prompt, output="ok"):
        self.chain(session_id, *whole_turn(prompt, output))

    def begin_turn(self, session_id, prompt):
        self.chain(session_id, *whole_turn(prompt)[:3], whole_turn(prompt)[1])
        (self.root / "locks" / session_id).write_text(str(os.getpid()))

    def end_turn(self, session_id, prompt):
        call = self.live(session_id)[-1]["calls"][0]["id"]
        self.chain(session_id, {"type": "result", "call": call, "text": "ok"}, whole_turn(prompt)[-1])
        (self.root / "locks" / session_id).unlink()

    def compact(self, session_id, summary):
        self.chain(session_id, {"type": "compaction", "text": summary})

    def rewind(self, session_id, prompt):
        undone = [line for line in self.live(session_id) if line["type"] == "user"][-1]
        first, *rest = whole_turn(prompt)
        self.chain(session_id, first | {"undo": True}, *rest, leaf=undone["parent"])

    def rename(self, session_id, title):
        self.append(session_id, {"type": "title", "text": title})

    def tear(self, session_id):
        with self.path(session_id).open("ab") as file:
            file.write(b'{"type":"user","te')

    def delete(self, session_id):
        self.path(session_id).unlink()

    def listed(self, directory):
        names = [path.stem for path in self.folder(directory).glob("*.jsonl")]
        return [name for name in names if self.lines(name)[0] == {"type": "session", "session": name, "cwd": directory}]

    def model_sees(self, session_id):
        live = self.live(session_id)
        live = live[max([0, *(n for n, line in enumerate(live) if line["type"] == "compaction")]) :]
        calls = [call["id"] for line in live for call in line.get("calls", ())]
        assert calls == [line["call"] for line in live if line["type"] == "result"]
        return [line["text"] for line in live if "text" in line and line["type"] not in ("system", "result")]

    def has_full_access(self, session_id):
        return any("approvals" in line for line in self.lines(session_id))

    def snapshot(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def lines(self, session_id):
        found = []
        for raw in self.path(session_id).read_bytes().split(b"\n"):
            with suppress(ValueError):
                found.append(json.loads(raw))
        return found

    def live(self, session_id):
        by_id = {line["id"]: line for line in self.lines(session_id) if "id" in line}
        chain, leaf = [], next(reversed(by_id), None)
        while leaf:
            chain.append(by_id[leaf])
            leaf = by_id[leaf]["parent"]
        return chain[::-1]

    def chain(self, session_id, *lines, leaf=...):
        if leaf is ...:
            leaf = next((line["id"] for line in reversed(self.live(session_id))), None)
        for line in lines:
            self.append(session_id, line | {"parent": leaf, "id": (leaf := uuid.uuid4().hex)})

    def append(self, session_id, line):
        path = self.path(session_id)
        start = b"" if path.read_bytes()[-1:] in (b"", b"\n") else b"\n"
        text = json.dumps(line, ensure_ascii=False, separators=(",", ":"))
        with path.open("ab") as file:
            file.write(start + text.encode("utf-8", "backslashreplace") + b"\n")


def whole_turn(prompt, output="ok"):
    call = {"id": uuid.uuid4().hex, "tool": "shell", "input": {"command": f"echo {prompt}"}}
    return [
        {"type": "user", "text": prompt},
        {"type": "assistant", "calls": [call]},
        {"type": "result", "call": call["id"], "text": output},
        {"type": "assistant", "text": f"re: {prompt}"},
    ]
