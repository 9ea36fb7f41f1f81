"""Stores of realistic shape: log-normal sizes, Python's own source as tool output, incompressible signatures."""

import base64
import json
import random
import shutil
import sysconfig
import time
import uuid
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from pathlib import Path

from git_agentsync import adapters
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.core import events
from git_agentsync.core.session import Create, Place
from tests.support.simulators import simulator

TURN = 20_000  # bytes, about


@cache
def sources():
    library = Path(sysconfig.get_paths()["stdlib"])
    found = sorted(path for pattern in ("*.py", "[a-r]*/*.py") for path in library.glob(pattern))
    return [path.read_text(encoding="utf-8", errors="replace") for path in found if path.stat().st_size > 4000]


class Store:
    """Claude Code's transcripts are written here as it writes them; the others' go through their adapters."""

    def __init__(self, agent, home, project, seed):
        self.agent, self.home, self.project, self.random = agent, home, str(project), random.Random(seed)
        self.sim = simulator(agent, home)
        self.adapter = adapters.load(agent, AgentEnv(home, {"PATH": "/usr/bin:/bin"}))
        self.leaves = {}

    def fill(self, sessions, megabytes):
        """Returns each session's size by its id."""
        weights = [self.random.lognormvariate(0, 1.3) for _ in range(sessions)]
        sizes = [int(weight / sum(weights) * megabytes * 1e6) for weight in weights]
        return {self.add(size): size for size in sizes}

    def add(self, size):
        if self.agent != "claude-code":
            return self._compose(size)
        session = self._uuid()
        self.sim.folder(self.project).mkdir(parents=True, exist_ok=True)
        with (self.sim.folder(self.project) / f"{session}.jsonl").open("wb") as file:
            while file.tell() < max(size, 1):
                file.write(self._claude_turn(session, 1 if size < TURN else self.random.randrange(1, 5)))
        return session

    def crowd(self, projects, sessions):
        """Short sessions of other projects."""
        for number in range(projects):
            # A store of files is filled a project at a time, since a write may look at every session that is there.
            apart = self.adapter.store.is_dir()
            other = Store(
                self.agent,
                self.home / f"{number}" if apart else self.home,
                f"/projects/number{number}",
                f"crowd {number}",
            )
            if apart:
                other.adapter.store.mkdir(parents=True)
            for _ in range(sessions):
                other.add(1)
            if apart:
                shutil.copytree(other.adapter.store, self.adapter.store, dirs_exist_ok=True)
            else:
                other.adapter.index([])

    def turn(self, session):
        """Add one turn, and return about its size."""
        if self.agent != "claude-code":
            self.sim.turn(session, self._excerpt(200), self._excerpt(TURN))
            return TURN
        with (self.sim.folder(self.project) / f"{session}.jsonl").open("ab") as file:
            return file.write(self._claude_turn(session, 3))

    def chat(self, session, turns):
        """Add short turns to a Claude Code session, or to a new one. Return its id, and their size."""
        session, lines = session or self._uuid(), []
        for _ in range(turns):
            answer = {"content": [{"type": "text", "text": self._word()}], "stop_reason": "end_turn"}
            lines += [self._line(session, "user", {"content": self._word()}), self._line(session, "assistant", answer)]
        self.sim.folder(self.project).mkdir(parents=True, exist_ok=True)
        with (self.sim.folder(self.project) / f"{session}.jsonl").open("ab") as file:
            return session, file.write("".join(lines).encode())

    def _word(self):
        return self.random.randbytes(20).hex()

    def _excerpt(self, size):
        text = self.random.choice(sources())
        start = self.random.randrange(max(1, len(text) - size))
        return text[start : start + size]

    def _uuid(self):
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))

    def _line(self, session, role, message, **extra):
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        parent, self.leaves[session] = self.leaves.get(session), self._uuid()
        record = {"parentUuid": parent, "isSidechain": False, "type": role, "message": {"role": role, **message}}
        record |= {"uuid": self.leaves[session], "timestamp": now, **extra, "entrypoint": "cli", "cwd": self.project}
        record |= {"sessionId": session, "version": "2.1.358", "gitBranch": "main"}
        return json.dumps(record, ensure_ascii=False, separators=(",", ":")) + "\n"

    def _claude_turn(self, session, calls):
        line = partial(self._line, session)

        def reply(message, block, stop):
            usage = {"input_tokens": self.random.randrange(9), "output_tokens": self.random.randrange(900)}
            return line(
                "assistant",
                {"id": message, "model": "a-model", "content": [block], "stop_reason": stop, "usage": usage},
            )

        lines = [line("user", {"content": "请看 " + self._excerpt(self.random.randrange(40, 400))})]
        for _ in range(calls):
            message, call, path = f"msg_{self._uuid()}", f"toolu_{self._uuid()}", f"{self.project}/src/module.py"
            output, signature = self._excerpt(int(self.random.lognormvariate(7.3, 1))), self.random.randbytes(300)
            thinking = {
                "type": "thinking",
                "thinking": self._excerpt(300),
                "signature": base64.b64encode(signature).decode(),
            }
            use = {"type": "tool_use", "id": call, "name": "Read", "input": {"file_path": path}}
            result = {"type": "tool_result", "tool_use_id": call, "content": output}
            lines += [reply(message, thinking, None), reply(message, use, "tool_use")]
            lines.append(
                line("user", {"content": [result]}, toolUseResult={"file": {"filePath": path, "content": output}})
            )
        answer = {"type": "text", "text": self._excerpt(self.random.randrange(200, 1500))}
        return "".join([*lines, reply(f"msg_{self._uuid()}", answer, "end_turn")]).encode()

    def _compose(self, size):
        adapter = self.adapter
        place = Place(adapter.new_id(self.random.randbytes(16)), self.project, self.project)
        records = adapter.compose(self._conversation(size / self._growth), place, "A session")
        adapter.write(
            Create(place, place.id, records, updated=int(time.time() * 1000)), self.home / "journals" / place.id
        )
        return place.id

    @cached_property
    def _growth(self):
        """The bytes of records for each byte of conversation. Some agents store each output three times."""
        records = self.adapter.compose(self._conversation(2e6), Place("sample", self.project, self.project), "")
        return sum(len(record.body) for record in records) / 2e6

    def _conversation(self, size):
        said, written = [], 0
        while written < max(size, 1):
            call, output = f"call_{len(said)}", self._excerpt(int(self.random.lognormvariate(8.3, 1)))
            said += [events.Prompt(self._excerpt(200)), events.Call(call, "shell", {"command": "cat module.py"})]
            said += [events.Result(call, output), events.Reply(self._excerpt(800))]
            written += len(output) + 1000
        return said
