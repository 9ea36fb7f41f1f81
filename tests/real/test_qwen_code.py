"""The real Qwen Code on two machines: what it lists, and what it sends to its model after an import."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from git_agentsync.core import events
from git_agentsync.core.session import Create, Place
from git_agentsync.errors import Deferred
from tests.real.lab import RealAgent
from tests.real.lab.drivers.qwen_code import terminal
from tests.support.helpers import settle, turns
from tests.support.in_memory import Station

pytestmark = pytest.mark.real


class Machine(Station):
    def __init__(self, folder, name, hub):
        super().__init__("qwen-code", folder / f"{name}-home", folder / name, hub)
        subprocess.run(["git", "init", "-q", "-b", "topic", self.root], check=True)
        identity = ["-c", "user.name=Me", "-c", "user.email=me@example.invalid"]
        subprocess.run(["git", "-C", self.root, *identity, "commit", "-qm", "Start", "--allow-empty"], check=True)
        self.cli = RealAgent("qwen-code", self.home, self.root)

    def sees(self, session):
        """What one more turn sends of the earlier ones. Each call must be followed by its result."""
        self.cli.chat("probe", session)
        texts, waiting = [], []
        for message in self.cli.request["messages"][1:]:
            if message["role"] == "tool":
                waiting.remove(message["tool_call_id"])
                continue
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls", ())]
            content = message["content"] or []
            texts += [content] if isinstance(content, str) else [part["text"] for part in content]
        added = ("<system-reminder>", "Got it.", "probe", "re: probe")
        return [text.splitlines()[0] for text in texts if not text.startswith(added)]

    def said(self, session):
        self.export()
        return list(self.adapter.events(self.records(session)))


@pytest.fixture
def machines(tmp_path):
    hub = {}
    a, b = Machine(tmp_path, "office", hub), Machine(tmp_path, "家 😀 app", hub)
    a.sim.install()
    b.sim.install()
    return a, b


@pytest.fixture
def pair(machines):
    a, b = machines
    session = a.cli.chat("base")
    settle(a, b)
    return a, b, session


def test_a_session_moves_with_its_files_and_without_its_permissions(machines):
    a, b = machines
    own = b.cli.chat("own")
    skill = b.adapter.skills_folder() / "carry" / "SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: carry\ndescription: A skill of this machine\n---\nCarry.\n")
    session = a.cli.chat("count", shell="seq 1 30000")
    task = {"description": "look", "prompt": "look", "subagent_type": "general-purpose", "run_in_background": False}
    a.cli.chat("delegate", session, shell=("agent", task))
    a.cli.chat("fail", session, shell="echo no; exit 3")
    settle(a, b)
    assert sorted(b.cli.listed()) == sorted([own, session])
    assert b.sees(session) == turns("count", "delegate", "fail")
    whole = Path(re.search(r"saved to: (.+?\.output)", b.cli.saw)[1])
    assert whole.parent == b.sim.outputs(b.root) and "\n30000" in whole.read_text()
    assert "A skill of this machine" in b.cli.saw
    assert sorted(path.suffix for path in b.sim.subagents(session).iterdir()) == [".json", ".jsonl"]
    assert a.sim.has_full_access(session) and not b.sim.has_full_access(session)
    found = b.adapter.find(session)
    assert (found.title, found.branch, found.created) == ("count", "topic", a.adapter.find(session).created)
    _, call, result, _ = a.said(session)[-4:]
    assert (call.meaning, result.output, result.failed) == ((events.Command("echo no; exit 3"),), "no", True)


@pytest.mark.parametrize("both", [False, True])
def test_a_fork_with_compaction(pair, both):
    a, b, session = pair
    for name, each in (("a", a), ("b", b)):
        each.cli.chat(f"{name}1", session, shell="echo x")
        if both or each is a:
            each.cli.chat(f"/compress {name}", session)
        each.cli.chat(f"{name}2", session)
    settle(a, b)
    seen = a.sees(session)
    assert seen == b.sees(session)
    kept, other = ("a", "b") if seen[0] == "re: /compress a" else ("b", "a")
    assert seen == [f"re: /compress {kept}", *turns(f"{kept}2", f"{other}1", f"{other}2")]
    assert [each.text for each in b.said(session) if isinstance(each, events.Summary)] == [seen[0]]


def test_a_fast_compaction_leaves_the_description_of_its_machine_behind(pair):
    a, b, session = pair
    for number in range(7):
        a.sim.turn(session, f"a{number}", output="long " * 2000)
    a.cli.chat("/compress-fast", session)
    assert b"<system-reminder>" in a.sim.path(session).read_bytes()
    settle(a, b)
    assert b.sees(session) == turns("base", *(f"a{number}" for number in range(7)))
    assert a.root not in b.cli.saw


def test_the_terminal_holds_its_session_and_a_rewind_and_a_title_travel(pair):
    a, b, session = pair
    other = a.cli.chat("other")
    a.cli.chat("mistake", session)
    settle(a, b)
    with b.cli.bench("instead") as bench, terminal(bench, session) as press:
        press("", "re: mistake")
        a.sim.turn(other, "more")
        a.push()
        b.pull()
        assert b.sim.model_sees(other) == turns("other", "more")
        assert any("Rewind Conversation" in press("\x1b") for _ in range(30))  # Esc twice; `/rewind` opens nothing
        press("\r", "Rewind to:")
        press("\r", "rewound")
        press("\x15")
        for typed, shown in (("instead", "re: instead"), ("/rename 数 title", "renamed")):
            press(typed)
            press("\r", shown)
        b.push()
        a.pull()
        a.sim.turn(session, "a1")
        a.push()
        with pytest.raises(Deferred, match="open in Qwen Code"):
            b.pull()
    b.pull()
    assert a.sees(session) == b.sees(session) == turns("base", "instead", "a1")
    with a.cli.bench() as bench:
        assert "数 title" in a.cli.driver.qwen(bench, "sessions", "list", "--json")
    with b.cli.bench("apart") as bench:
        b.cli.driver.qwen(bench, "--resume", session, "--fork-session", "--prompt", "apart")
    assert [each.forked_from for each in b.adapter.sessions([b.root]) if each.forked_from] == [session]


def test_a_push_in_the_middle_of_a_headless_call(pair):
    a, b, session = pair
    started, release = Path(a.home, "started"), Path(a.home, "release")
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(a.cli.chat, "push", session, f"touch {started}; until [ -e {release} ]; do sleep 0.1; done")
        try:
            while not (started.exists() or turn.done()):
                time.sleep(0.05)
            settle(a, b)
            b.cli.chat("b1", session)
            assert "tool_calls" not in json.dumps(b.cli.request["messages"])
            b.push()
            with pytest.raises(Deferred, match="open in Qwen Code"):
                a.pull()
        finally:
            release.touch()
        turn.result()
    settle(a, b)
    assert a.sees(session) == b.sees(session) == turns("base", "push", "b1")


def test_a_rollback_and_an_unanswered_call(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "cut short")
    for entry in a.sim.root.glob("sessions/*"):
        entry.unlink()
    settle(a, b)
    before = b.sim.path(session).read_bytes()
    a.sim.turn(session, "unwanted")
    settle(a, b)
    b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.sim.path(session).read_bytes() == before
    assert b.sees(session) == [*turns("base"), "cut short"]


def test_a_composed_session_opens_in_the_terminal(machines, tmp_path):
    _, b = machines
    place = Place(b.adapter.new_id(bytes(16)), b.root, b.root)
    conversation = [
        events.Prompt("list files"),
        events.Reply("Looking."),
        events.Call("call_1", "exec_command", {"cmd": "ls"}, (events.Command("ls"),)),
        events.Result("call_1", "a.txt"),
        events.Call("call_2", "Read", {"file_path": "b.txt"}),
        events.Result("call_2", "no such file", failed=True),
        events.Reply("One file."),
    ]
    b.adapter.write(Create(place, place.id, b.adapter.compose(conversation, place, "Handed over")), tmp_path / "j")
    with b.cli.bench() as bench, terminal(bench, place.id) as press:
        press("", "One file.")
    assert b.sees(place.id) == ["list files", "Looking.", "One file."]
    assert "a.txt" in b.cli.saw and "no such file" in b.cli.saw
