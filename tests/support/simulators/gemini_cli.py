"""Gemini CLI 0.72. Every turn is a process of its own, which resumes the session first."""

import hashlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
import weakref
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath

CONTEXT_ID = "d04923d38bb0f6017037e74183378ef4"
ACKNOWLEDGEMENT = "Got it. Thanks for the additional context!"
INTERRUPTED = "[The previous response was interrupted before it completed.]"


def parts(content):
    return [{"text": content}] if isinstance(content, str) and content else list(content or [])


def ids(content, field):
    return [part[field]["id"] for part in content if field in part]


def is_prompt(turn):
    return turn[1] == "user" and not ids(turn[2], "functionResponse")


def load(path):
    """The metadata, and the messages by id."""
    if path.suffix == ".json":
        metadata = json.loads(path.read_bytes())
        return metadata, {message["id"]: message for message in metadata.pop("messages")}
    metadata, messages = {}, {}
    for raw in path.read_bytes().split(b"\n"):
        try:
            line = json.loads(raw)
        except ValueError:
            continue
        if "$rewindTo" in line:
            order = list(messages)
            for name in order[order.index(line["$rewindTo"]) if line["$rewindTo"] in messages else 0 :]:
                del messages[name]
        elif "$patch" in line:
            for update in line["$patch"].get("updates", []):
                messages.get(update["id"], {}).update(update)
            for name in line["$patch"].get("removeIds", []):
                messages.pop(name, None)
            for name in line["$patch"].get("orderIds", []):
                if name in messages:
                    messages[name] = messages.pop(name)
        elif "id" in line:
            messages[line["id"]] = line
        else:
            metadata.update(line.get("$set", line))
            if "messages" in metadata:
                messages = {message["id"]: message for message in metadata.pop("messages")}
    return metadata, messages


def history(messages):
    """The turns that a resume gives the model, as (id, type, parts)."""
    turns, listed = [], list(messages.values())
    for message, following in zip(listed, [*listed[1:], {}], strict=False):
        content = parts(message["content"])
        if message["type"] == "user":
            text = "".join(part.get("text", "[part]") for part in content).strip()
            if text and not text.startswith(("/", "?", "<session_context>", "<hook_context>")):
                turns.append((message["id"], "user", content))
        elif message["type"] == "gemini":
            calls = message.get("toolCalls", [])
            if not ids(content, "functionCall"):
                content += [{"functionCall": {key: call[key] for key in ("id", "name", "args")}} for call in calls]
            if content:
                turns.append((message["id"], "gemini", content))
            answered = ids(parts(following.get("content")), "functionResponse")
            made_up = [
                part
                for call in calls
                if call["id"] not in answered
                for part in call.get("result") or [{"functionResponse": {"id": call["id"], "response": {"error": "-"}}}]
            ]
            if made_up:
                turns.append((f"{message['id']}_response", "user", made_up))
    return turns


class Simulator:
    def __init__(self, home, clock_offset=0):
        self.store, self.clock_offset = Path(home) / ".gemini", clock_offset
        self.running = {}

    def install(self):
        self.store.mkdir(parents=True, exist_ok=True)

    def start(self, directory, prompt):
        session_id = str(uuid.uuid4())
        chats = self.project(directory, create=True) / "chats"
        chats.mkdir(exist_ok=True)
        header = {
            "sessionId": session_id,
            "projectHash": hashlib.sha256(directory.encode()).hexdigest(),
            "startTime": self.now(),
            "lastUpdated": self.now(),
            "kind": "main",
        }
        name = f"session-{self.now()[:16].replace(':', '-')}-{session_id[:8]}.jsonl"
        (chats / name).write_text(json.dumps(header, separators=(",", ":")) + "\n")
        self.append(session_id, {"$set": {"directories": ["/STAYS-BEHIND"]}})
        self.turn(session_id, prompt)
        return session_id

    def turn(self, session_id, prompt, output="ok"):
        self.ask(session_id, prompt)
        self.answer(session_id, self.call(session_id, f"echo {prompt}"), output)
        self.reply(session_id, f"re: {prompt}")

    def begin_turn(self, session_id, prompt):
        stop = self.run_in((self.path(session_id).parents[1] / ".project_root").read_text(encoding="utf-8"))
        self.ask(session_id, prompt)
        self.answer(session_id, self.call(session_id, "git commit"), "ok")
        self.running[session_id] = self.call(session_id, "git push"), stop

    def end_turn(self, session_id, prompt):
        self.answer(session_id, self.running[session_id][0], "ok")
        self.reply(session_id, f"re: {prompt}")
        self.kill(session_id)

    def kill(self, session_id):
        """End the process that runs a turn. Its call stays unanswered."""
        self.running.pop(session_id)[1]()

    def run_in(self, directory):
        """Start an idle process that looks like Gemini, and return the function that ends it."""
        Path(directory).mkdir(parents=True, exist_ok=True)
        process = subprocess.Popen(
            ["gemini", "-S", "-c", "print(flush=True); input()"],
            executable=os.path.realpath(sys.executable),
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONHOME": sys.base_prefix},
        )
        process.stdout.readline()
        return weakref.finalize(self, process.communicate, b"\n")

    def compact(self, session_id, summary, keep=0):
        """The last `keep` turns follow the summary, as copies."""
        turns = self.resume(session_id)
        prompts = [number for number, turn in enumerate(turns) if is_prompt(turn)]
        kept = turns[prompts[-keep] :] if keep else []
        fresh = [("user", [{"text": summary}]), ("gemini", [{"text": ACKNOWLEDGEMENT}]), *(turn[1:] for turn in kept)]
        self.set_history(session_id, [turns[0], *((str(uuid.uuid4()), *turn) for turn in fresh)])

    def rewind(self, session_id, prompt):
        last = [turn for turn in self.resume(session_id) if is_prompt(turn)][-1]
        self.append(session_id, {"$rewindTo": last[0]})
        self.turn(session_id, prompt)

    def rename(self, session_id, title):
        self.append(session_id, {"$set": {"summary": title}})

    def tear(self, session_id):
        with self.path(session_id).open("ab") as file:
            file.write(b'{"id":"torn","type":"user","content":[{"te')

    def delete(self, session_id):
        path = self.path(session_id)
        self.sweep(session_id)
        shutil.rmtree(path.parent / session_id, ignore_errors=True)
        for each in path.parent.glob(f"session-*-{session_id[:8]}.json*"):
            each.unlink()

    def listed(self, directory):
        """Listing starts with the clean-up."""
        project = self.project(directory)
        found = [load(path) for path in project.glob("chats/session-*.json*")] if project else []
        expired = {m["sessionId"] for m, said in found if m["lastUpdated"] < self.now(-30 * 86400) or not history(said)}
        for session_id in expired:
            self.delete(session_id)
        return sorted({metadata["sessionId"] for metadata, _ in found} - expired)

    def model_sees(self, session_id):
        turns = history(load(self.path(session_id))[1])
        contents = [[], *(content for _, _, content in turns), []]
        for before, after in itertools.pairwise(contents):
            assert ids(before, "functionCall") == ids(after, "functionResponse")
        texts = [part["text"] for content in contents for part in content if "text" in part]
        return [text for text in texts if text not in (ACKNOWLEDGEMENT, INTERRUPTED)]

    def has_full_access(self, session_id):
        return bool(load(self.path(session_id))[0].get("directories"))

    def snapshot(self):
        found = (path for path in self.store.glob("tmp/*/**/*") if path.is_file() and path.name != ".project_root")
        return {path: path.read_bytes() for path in found}

    def now(self, shift=0):
        moment = datetime.fromtimestamp(time.time() + self.clock_offset + shift, UTC)
        return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def project(self, directory, create=False):
        name = PureWindowsPath(directory).name
        directory = directory.lower() if PureWindowsPath(directory).drive else directory
        for marker in self.store.glob("tmp/*/.project_root"):
            if marker.read_text(encoding="utf-8") == directory:
                return marker.parent
        if not create:
            return None
        stem = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-") or "project"
        folder, number = self.store / "tmp" / stem, 0
        while folder.exists():
            number += 1
            folder = folder.with_name(f"{stem}-{number}")
        folder.mkdir(parents=True)
        (folder / ".project_root").write_text(directory, encoding="utf-8")
        registry = self.store / "projects.json"
        projects = json.loads(registry.read_bytes())["projects"] if registry.exists() else {}
        registry.write_text(json.dumps({"projects": {**projects, directory: folder.name}}))
        return folder

    def path(self, session_id):
        return max(self.store.glob(f"tmp/*/chats/session-*-{session_id[:8]}.json*"))

    def append(self, session_id, *lines):
        with self.path(session_id).open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(json.dumps(line, ensure_ascii=False, separators=(",", ":")) + "\n" for line in lines)

    def message(self, kind, content, **fields):
        return {"id": str(uuid.uuid4()), "timestamp": self.now(), "type": kind, "content": content, **fields}

    def record(self, session_id, kind, content, **fields):
        message = self.message(kind, content, **fields)
        self.append(session_id, message, {"$set": {"lastUpdated": self.now()}})
        return message

    def sweep(self, session_id):
        for folder in (session_id, f"tool-outputs/session-{session_id}"):
            shutil.rmtree(self.path(session_id).parents[1] / folder, ignore_errors=True)

    def resume(self, session_id):
        self.sweep(session_id)  # along with the empty session, of the same id, that the process starts with
        path = self.path(session_id)
        metadata, messages = load(path)
        if path.suffix == ".json":
            path.with_suffix(".jsonl").touch()
            self.append(session_id, metadata, *messages.values())
        self.append(session_id, {"$set": {"sessionId": session_id}})
        context = [{"text": f"<session_context>\n{path.parents[1]} STAYS-BEHIND\n</session_context>"}]
        turns = [(CONTEXT_ID, "user", context), *history(messages)]
        self.set_history(session_id, turns)
        return turns

    def set_history(self, session_id, turns):
        """Write the difference between the log and the history in memory."""
        messages, wanted = load(self.path(session_id))[1], [turn[0] for turn in turns]
        added = [self.message(kind, content, id=name) for name, kind, content in turns if name not in messages]
        order = [name for name in (*messages, *(message["id"] for message in added)) if name in wanted]
        patch = {
            "updates": [{"id": n, "content": c} for n, _, c in turns if n in messages and messages[n]["content"] != c],
            "removeIds": [name for name in messages if name not in wanted],
            "orderIds": wanted if order != wanted else [],
        }
        patch = {key: value for key, value in patch.items() if value}
        if list(patch) == ["removeIds"] and not added and list(messages)[: len(wanted)] == wanted:
            self.append(session_id, {"$rewindTo": patch["removeIds"][0]})
        elif patch or added:
            self.append(session_id, *added, *([{"$patch": patch}] if patch else []))
            self.append(session_id, {"$set": {"lastUpdated": self.now()}})

    def ask(self, session_id, prompt):
        if ids(self.resume(session_id)[-1][2], "functionResponse"):
            self.record(session_id, "gemini", [{"text": INTERRUPTED}])
        self.record(session_id, "user", [{"text": prompt}])

    def reply(self, session_id, text):
        return self.record(session_id, "gemini", text, thoughts=[], tokens={"total": 15}, model="gemini-2.5-flash")

    def call(self, session_id, command, name="run_shell_command", arguments=None):
        call = {"id": f"{name}_{uuid.uuid4().hex}", "name": name, "args": arguments or {"command": command}}
        message = {**self.reply(session_id, ""), "toolCalls": [{**call, "status": "scheduled"}]}
        self.append(session_id, message)
        return message

    def answer(self, session_id, message, output):
        (call,) = message["toolCalls"]
        if call["name"] == "run_shell_command":
            output = f"<untrusted_context>\nOutput: {output}\nProcess Group PGID: 4242\n</untrusted_context>"
        result = [{"functionResponse": {"id": call["id"], "name": call["name"], "response": {"output": output}}}]
        self.append(session_id, {**message, "toolCalls": [{**call, "status": "success", "result": result}]})
        self.record(session_id, "user", result)
