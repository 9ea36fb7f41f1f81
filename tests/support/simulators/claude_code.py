import json
import os
import re
import shutil
import time
import uuid
from datetime import UTC, datetime


class Simulator:
    def __init__(self, home, clock_offset=0):
        self.root, self.clock_offset = home / ".claude", clock_offset

    def install(self):
        self.root.mkdir(parents=True, exist_ok=True)

    def folder(self, directory):
        return self.root / "projects" / re.sub(r"[^A-Za-z0-9]", "-", str(directory))

    def path(self, session_id):
        (path,) = self.root.glob(f"projects/*/{session_id}.jsonl")
        return path

    def start(self, directory, prompt):
        session_id = str(uuid.uuid4())
        self.folder(directory).mkdir(parents=True, exist_ok=True)
        (self.folder(directory) / f"{session_id}.jsonl").touch()
        snapshot = {"type": "attachment", "attachment": {"type": "prompt_snapshot", "systemPrompt": ["STAYS-BEHIND"]}}
        self.append(
            session_id,
            {"type": "permission-mode", "permissionMode": "bypassPermissions"},
            {"type": "api-request-blob", "hash": "1", "message": {"role": "system", "content": "STAYS-BEHIND"}},
        )
        first = said("user", prompt) | {"permissionMode": "bypassPermissions"}
        self.chain(
            session_id, first, snapshot, *exchange(f"echo {prompt}"), reply(prompt), leaf=None, cwd=str(directory)
        )
        return session_id

    def turn(self, session_id, prompt, output="ok"):
        self.chain(session_id, *whole_turn(prompt, output))

    def begin_turn(self, session_id, prompt):
        self.chain(session_id, said("user", prompt), *exchange("git commit"), exchange("git push")[0], ends=False)
        self.open(session_id)

    def open(self, session_id, status="busy", pid=None):
        """Announce a process that has the session open: by default the one that runs the tests."""
        (self.root / "sessions").mkdir(exist_ok=True)
        note = {"pid": pid or os.getpid(), "sessionId": session_id, "status": status}
        (self.root / f"sessions/{session_id}.json").write_text(json.dumps(note))

    def close(self, session_id):
        (self.root / f"sessions/{session_id}.json").unlink(missing_ok=True)

    def end_turn(self, session_id, prompt):
        self.close(session_id)
        call = self.live(session_id)[-1]["message"]["content"][0]["id"]
        self.chain(session_id, result(call, "pushed"), reply(prompt))

    def compact(self, session_id, summary):
        boundary = {"type": "system", "subtype": "compact_boundary", "compactMetadata": {"trigger": "manual"}}
        boundary["logicalParentUuid"] = self.live(session_id)[-1]["uuid"]
        self.chain(session_id, boundary, said("user", summary) | {"isCompactSummary": True}, leaf=None)

    def rewind(self, session_id, prompt):
        last = [line for line in self.live(session_id) if line["type"] == "user"][::-1]
        leaf = next(line for line in last if isinstance(line["message"]["content"], str))["parentUuid"]
        first, *rest = whole_turn(prompt)
        leaf = self.chain(session_id, first, leaf=leaf, ends=False)
        self.append(session_id, {"type": "last-prompt", "leafUuid": str(uuid.UUID(int=0)), "explicit": True})
        self.chain(session_id, *rest, leaf=leaf)

    def rename(self, session_id, title):
        self.append(session_id, {"type": "custom-title", "customTitle": title, "sessionId": session_id})

    def tear(self, session_id):
        with self.path(session_id).open("ab") as file:
            file.write(b'{"parentUuid":"torn","type":"user","message":{"ro')

    def delete(self, session_id):
        shutil.rmtree(self.path(session_id).with_suffix(""), ignore_errors=True)
        self.path(session_id).unlink()

    def listed(self, directory):
        found = [(path.stem, self.lines(path.stem)) for path in self.folder(directory).glob("*.jsonl")]
        firsts = [(name, next(line for line in lines if "cwd" in line)) for name, lines in found]
        return [
            name for name, first in firsts if first["cwd"] == str(directory) and first.get("entrypoint") != "sdk-cli"
        ]

    def model_sees(self, session_id):
        seen, calls, results = [], [], []
        for line in self.live(session_id):
            content = line.get("message", {}).get("content", [])
            for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                seen += [block["text"]] if block["type"] == "text" else []
                calls += [block["id"]] if block["type"] == "tool_use" else []
                results += [block["tool_use_id"]] if block["type"] == "tool_result" else []
        # The agent answers the calls of the last message itself, and takes only the first result of any call.
        results = list(dict.fromkeys(results))
        assert sorted(calls[: len(results)]) == sorted(results)
        assert line["type"] == "assistant" or len(calls) == len(results)
        return seen

    def has_full_access(self, session_id):
        return b"bypassPermissions" in self.path(session_id).read_bytes()

    def snapshot(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def lines(self, session_id):
        found = []
        for raw in self.path(session_id).read_bytes().split(b"\n"):
            try:
                found.append(json.loads(raw))
            except ValueError:
                continue
        return found

    def live(self, session_id):
        """The chain that a resume follows. What stands above the last boundary in the file is discarded."""
        records, leaf, descendants = {}, None, None
        for line in self.lines(session_id):
            if line.get("subtype") == "compact_boundary":
                records, descendants = {}, None
            if "uuid" in line:
                assert line["uuid"] not in records
                records[line["uuid"]] = line
                if descendants is None or line["parentUuid"] in descendants:
                    leaf = line["uuid"]
                    descendants = descendants and descendants | {leaf}
            elif line["type"] == "last-prompt":
                leaf, descendants = (
                    (line["leafUuid"], {line["leafUuid"]}) if line["leafUuid"] in records else (leaf, None)
                )
        chain = []
        while leaf in records:
            chain.append(records[leaf])
            leaf = records[leaf]["parentUuid"]
        return chain[::-1]

    def chain(self, session_id, *records, leaf=..., cwd=None, ends=True):
        """Add records one under another, and return the last one's uuid."""
        if leaf is ...:
            leaf = self.live(session_id)[-1]["uuid"]
        cwd = cwd or next(line["cwd"] for line in self.lines(session_id) if "cwd" in line)
        now = datetime.fromtimestamp(time.time() + self.clock_offset, UTC).isoformat(timespec="milliseconds")
        lines = []
        for record in records:
            lines.append({"parentUuid": leaf, "isSidechain": False, **record, "uuid": (leaf := str(uuid.uuid4()))})
            lines[-1] |= {"timestamp": now[:-6] + "Z", "entrypoint": "cli", "cwd": cwd, "sessionId": session_id}
        self.append(session_id, *lines, *[{"type": "last-prompt", "leafUuid": leaf, "sessionId": session_id}] * ends)
        return leaf

    def append(self, session_id, *lines):
        path = self.path(session_id)
        text = "".join(json.dumps(line, ensure_ascii=False, separators=(",", ":")) + "\n" for line in lines)
        torn = path.read_bytes()[-1:] not in (b"", b"\n")
        with path.open("ab") as file:
            file.write(b"\n" * torn + text.encode("utf-8", "backslashreplace"))


def said(role, content, **extra):
    identity = {"id": f"msg_{uuid.uuid4().hex}"} if role == "assistant" else {}
    return {"type": role, "message": {**identity, "role": role, "content": content, **extra}}


def result(call, output):
    return said("user", [{"type": "tool_result", "tool_use_id": call, "content": output}])


def exchange(command, output="ok"):
    call = f"toolu_{uuid.uuid4().hex}"
    use = {"type": "tool_use", "id": call, "name": "Bash", "input": {"command": command}}
    return [said("assistant", [use], stop_reason="tool_use"), result(call, output)]


def reply(prompt):
    return said("assistant", [{"type": "text", "text": f"re: {prompt}"}], stop_reason="end_turn")


def whole_turn(prompt, output="ok"):
    return [said("user", prompt), *exchange(f"echo {prompt}", output), reply(prompt)]
