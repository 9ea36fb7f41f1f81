"""The real Gemini CLI, judged by what it lists and by what it sends to its model."""

import itertools
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from git_agentsync.core import events
from git_agentsync.core.session import Create, Place
from git_agentsync.errors import Deferred
from tests.real.lab import RealAgent
from tests.real.lab.drivers import gemini_cli as driver
from tests.support.in_memory import Station

pytestmark = pytest.mark.real


class Machine(Station):
    def __init__(self, folder, name, hub):
        super().__init__("gemini-cli", folder / name, folder / f"{name} 项目", hub)
        Path(self.root).mkdir()
        self.sim.install()
        self.real = RealAgent("gemini-cli", self.home, self.root)
        self.chat = self.real.chat

    def sent(self):
        """The texts of the last request, without the workspace's description. Every call in it has its result."""
        contents = self.real.request
        for asked, answered in itertools.pairwise([{"parts": []}, *contents, {"parts": []}]):
            calls = [part["functionCall"]["id"] for part in asked["parts"] if "functionCall" in part]
            assert calls == [part["functionResponse"]["id"] for part in answered["parts"] if "functionResponse" in part]
        return driver.texts(contents)[1:]

    def understands(self, session):
        """The turns that a resume sends, whole or in a summary. None is sent twice."""
        self.chat("probe", session)
        sent = self.sent()
        whole = [text.removeprefix("re: ") for text in sent if text.startswith("re: ")]
        assert all(sent.count(prompt) == sent.count(f"re: {prompt}") == 1 for prompt in whole)
        summarised = [word.lower() for text in sent if text.startswith("lab summary") for word in text.split()[2:]]
        return sorted(whole + summarised)


@pytest.fixture
def machines(tmp_path):
    hub = {}
    return Machine(tmp_path, "a", hub), Machine(tmp_path, "b", hub)


def settle(*stations):
    for each in stations:
        each.push()
    for each in stations:
        each.pull()


def turns(*prompts):
    return [text for prompt in prompts for text in (prompt, f"re: {prompt}")]


def test_a_session_moves_with_its_title_and_long_output_and_a_resume_echoes_nothing(machines):
    a, b = machines
    own = b.chat("own")
    session = a.chat("base", shell="seq 1 30000")
    a.real.listed()  # asks the model for a title
    settle(a, b)
    assert b.adapter.find(session).title == "lab summary"
    assert sorted(b.real.listed()) == sorted([own, session])
    shutil.rmtree(a.home)

    held = {(record.id, record.digest) for record in b.records(session)}
    b.chat("next", session, shell="pwd")
    assert b.sent() == [*turns("base"), "next"]
    assert f"Output: {b.root}" in b.real.saw
    output = Path(re.search(r"For full output see: (.*?\.txt)", b.real.saw)[1])
    assert output.is_relative_to(b.home)
    assert "\n15000\n" in output.read_text()

    before = set(b.graph(session).live)
    b.push()
    (new,) = b.graph(session).live.keys() - before
    assert len(b.vault.load(new).envelopes) == 4  # prompt, call, result, reply
    assert held < {(record.id, record.digest) for record in b.records(session)}
    b.lose_cache()
    assert b.push() == 0


def test_a_fork_with_tool_calls_shows_both_sides_to_both_models(machines):
    a, b = machines
    session = a.chat("base", shell="echo base")
    settle(a, b)
    a.chat("a1", session, shell="echo from-a; exit 3")
    b.chat("b1", session, shell="echo from-b")
    settle(a, b)
    said = list(b.adapter.events(b.records(session)))
    assert [(e.output, e.failed) for e in said if isinstance(e, events.Result)] == [
        ("base", False),
        ("from-a", True),
        ("from-b", False),
    ]
    for each in (a, b):
        each.chat("probe", session)
        assert each.sent() == [*turns("base", "a1", "b1"), "probe"]
        assert "Output: from-a" in each.real.saw
        assert "Output: from-b" in each.real.saw


@pytest.mark.parametrize("theirs", ["b1", "b1" + driver.CROWDED], ids=["one side", "both sides"])
def test_compression_neither_doubles_nor_hides_a_turn(machines, theirs):
    a, b = machines
    mine = "a1" + driver.CROWDED
    session = a.chat("base", shell="seq 1 2000")
    settle(a, b)
    b.chat(theirs, session, shell="echo b")
    a.chat(mine, session, shell="echo a")
    assert a.sent()[0] == "lab summary BASE"
    settle(b, a)
    for each in (a, b):
        each.lose_cache()
        assert each.push() == 0
        assert each.understands(session) == sorted(["base", mine, theirs])
        assert each.sent()[0] == "lab summary BASE"


def test_a_rewind_spares_a_turn_built_on_and_an_open_session_is_left_alone(machines):
    a, b = machines
    session = a.chat("base")
    a.chat("mistake", session, shell="echo oops")
    settle(a, b)
    b.chat("b1", session)
    b.push()
    with a.real.bench() as bench, driver.terminal(bench, session) as press:
        with pytest.raises(Deferred, match="open"):
            a.pull()
        press("", "re: mistake")
        assert a.push() == 0
        press("/rewind")
        press("\r", "Stay at current position")
        press("\x1b[A")
        press("\r", "Rewind conversation")
        press("\r", "mistake")
    settle(a, b)
    for each in (a, b):
        assert each.understands(session) == ["b1", "base", "mistake"]
        assert "oops" in each.real.saw


def test_a_push_in_the_middle_of_a_call(machines):
    a, b = machines
    session = a.chat("base")
    running, release = Path(a.root, "running"), Path(a.root, "release")
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(a.chat, "push it", session, "touch running; until [ -e release ]; do sleep 0.1; done")
        try:
            while not (running.exists() or turn.done()):
                time.sleep(0.1)
            a.push()
            b.pull()
            b.chat("b1", session)
            assert b.sent() == [*turns("base"), "push it", "b1"]
            b.push()
            with pytest.raises(Deferred, match="open"):
                a.pull()
        finally:
            release.touch()
        turn.result()
    settle(a, b)
    for each in (a, b):
        each.chat("probe", session)
        assert each.sent() == [*turns("base", "push it", "b1"), "probe"]


def test_a_session_killed_during_a_call_resumes_there_and_back(machines):
    a, b = machines
    session = a.chat("base")
    with pytest.raises(Exception, match="-9"):
        a.chat("killed", session, shell="kill -9 $PPID")
    settle(a, b)
    requests = []
    for each in (a, b):
        each.chat("next", session)
        assert "kill -9" in each.real.saw
        requests.append(each.sent())
    assert requests[0] == requests[1]
    settle(b, a)
    a.chat("probe", session)
    assert [text for text in a.sent() if text in ("killed", "next", "re: next")] == ["killed", *turns("next", "next")]


def test_an_old_session_survives_the_clean_up(machines):
    a, b = machines
    a.sim.clock_offset = -90 * 86400
    session = a.sim.start(a.root, "long ago")
    settle(a, b)
    assert a.real.listed() == []
    settle(a, b)
    assert b.real.listed() == [session]


def test_a_sub_agents_chat_comes_along(machines):
    a, b = machines
    session = a.chat("delegate", shell={"name": "invoke_agent", "args": {"agent_name": "generalist", "prompt": "dig"}})
    settle(a, b)
    (theirs,), (ours,) = (list(each.home.glob(f".gemini/tmp/*/chats/{session}/*")) for each in (a, b))
    assert ours.name == theirs.name
    assert "complete_task" in ours.read_text()
    assert '"directories"' in theirs.read_text()
    assert '"directories"' not in ours.read_text()
    b.lose_cache()
    assert b.push() == 0


def test_a_composed_session_resumes_with_the_skill(machines, tmp_path):
    a, _ = machines
    adapter = a.adapter
    place = Place(adapter.new_id(bytes(16)), a.root, a.root)
    said = [
        events.Prompt("/src/a.py is broken"),
        events.Reply("Looking."),
        events.Call("call_1", "Bash", {"command": "ls"}, (events.Command("ls"),)),
        events.Result("call_1", "a.txt"),
        events.Reply("Fixed."),
    ]
    adapter.write(Create(place, place.id, adapter.compose(said, place, "A title")), tmp_path / "journal")
    skill = adapter.skills_folder() / "carry-sessions" / "SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: carry-sessions\ndescription: Bring a session over from the office.\n---\nRun it.\n")

    with a.real.bench("next") as bench:
        assert driver.chat(bench, place.id) == place.id
    a.real.request = bench.last_turn
    assert a.sent() == ["Prompt: /src/a.py is broken", "Looking.", "Fixed.", "next"]
    assert "a.txt" in a.real.saw
    assert "Bring a session over from the office." in str(bench.system)
    assert a.real.listed() == [place.id]
