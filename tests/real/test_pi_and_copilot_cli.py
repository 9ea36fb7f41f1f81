"""The real pi and Copilot CLI, judged by what they list and by what they send to their model."""

import json
import re
from pathlib import Path

import pytest

from git_agentsync.core import events
from git_agentsync.core.session import Create, Place
from git_agentsync.errors import Deferred
from tests.real.lab import RealAgent
from tests.real.test_round_trip import with_agents
from tests.support.autosync import stop, until
from tests.support.helpers import settle
from tests.support.in_memory import Station

pytestmark = pytest.mark.real
both = pytest.mark.parametrize("agent", ["pi", "copilot-cli"])
only_pi = pytest.mark.parametrize("agent", ["pi"])
only_copilot = pytest.mark.parametrize("agent", ["copilot-cli"])
UP = "\x1b[A"


class Machine(Station):
    def __init__(self, agent, folder, name, hub):
        super().__init__(agent, folder / name, folder / f"{name}: it's 项目", hub)
        Path(self.root).mkdir()
        self.sim.install()
        self.real = RealAgent(agent, self.home, self.root)
        self.chat, self.driver = self.real.chat, self.real.driver

    def replies(self, session):
        """Resume, and return the replies and summaries that the model is sent. Every call has its result."""
        self.chat("probe", session)
        sent = self.real.request
        calls = [call["id"] for message in sent for call in message.get("tool_calls") or ()]
        assert calls == [message["tool_call_id"] for message in sent if message["role"] == "tool"]
        return re.findall(r"\bre: (\w+)", json.dumps(sent[1:]).replace("\\n", " "))

    def compact(self, session, summary):
        if self.agent == "pi":  # it then keeps the last turn
            (self.sim.root / "settings.json").write_text('{"compaction": {"keepRecentTokens": 3}}')
        with self.real.bench(summary) as bench, self.driver.terminal(bench, session) as press:
            press("/compact")
            press("\r", "Compacted from" if self.agent == "pi" else "Compaction completed")

    def rewind(self, session, prompt):
        """Take back the last turn, which has no call, and say something else."""
        with self.real.bench(prompt) as bench, self.driver.terminal(bench, session) as press:
            if self.agent == "pi":
                keys = [("/tree", ""), ("\r", "Session Tree"), (UP, ""), ("\r", "No summary"), ("\r", "Navigated")]
            else:
                keys = [("/rewind", ""), ("\r", "previous point"), ("\r", "Conversation only"), ("\r", "Rewound")]
            for each in (*keys, ("\x15", "")):
                press(*each)
            self.say(press, session, prompt)

    def say(self, press, session, prompt):
        """Type a prompt, and wait until the reply is stored. It may be drawn in pieces."""
        press(prompt)
        press("\r")

        def is_stored():
            press("")  # the agent blocks if its output is not read
            return f"re: {prompt}".encode() in self.sim.path(session).read_bytes()

        until(is_stored)


@pytest.fixture
def shared(agent, tmp_path):
    """Two machines, and a session that both have."""
    hub = {}
    a, b = Machine(agent, tmp_path, "a", hub), Machine(agent, tmp_path, "b", hub)
    session = a.chat("base", shell="echo one")
    settle(a, b)
    return a, b, session


@both
@pytest.mark.parametrize("on_both", [False, True])
def test_forks_with_compaction(shared, on_both):
    a, b, session = shared
    for each, side in ((a, "a"), (b, "b")):
        each.chat(f"{side}1", session)
        if on_both or each is a:
            each.compact(session, f"{side}sum")
        each.chat(f"{side}2", session)
    settle(a, b)
    seen = a.replies(session)
    assert seen == b.replies(session) and "base" not in seen
    for side in "ab":
        assert seen.count(f"{side}2") == 1 and (f"{side}sum" in seen or seen.count(f"{side}1") == 1)
    assert a.adapter.untried() == ""


@only_pi
def test_pi_resumes_from_the_folder_that_the_project_names(agent, tmp_path):
    hub = {}
    a, b = Machine(agent, tmp_path, "a", hub), Machine(agent, tmp_path, "b", hub)
    for each in (a, b):
        Path(each.root, ".pi").mkdir()
        Path(each.root, ".pi", "settings.json").write_text('{"sessionDir": ".pi/sessions"}')
    session = a.chat("base")
    settle(a, b)
    b.chat("there", session)
    settle(b, a)
    assert a.replies(session) == ["base", "there"]
    assert [len(list(Path(each.root, ".pi", "sessions").iterdir())) for each in (a, b)] == [1, 1]


@only_pi
def test_pi_keeps_what_a_compaction_kept_from_an_entry_that_stays_behind(shared):
    a, b, session = shared
    a.chat("a1", session)
    settle(a, b)
    b.sim.rename(session, "a title")
    b.sim.turn(session, "kept")
    b.sim.compact(session, "re: summary", next(e["id"] for e in b.sim.live(session) if e.get("name") == "a title"))
    settle(b, a)
    assert a.replies(session) == b.replies(session) == ["summary", "kept"]


@both
@pytest.mark.parametrize("author", [0, 1], ids=["own turn", "imported turn"])
def test_a_rewound_turn_is_dropped_everywhere(shared, author):
    a, b, session = shared
    shared[author].chat("mistake", session)
    settle(a, b)
    a.rewind(session, "instead")
    settle(a, b)
    assert a.replies(session) == b.replies(session) == ["base", "instead"]


@both
def test_an_open_session_waits_and_an_import_rolls_back(shared):
    a, b, session = shared
    a.chat("later", session)
    a.push()
    with b.real.bench() as bench, b.driver.terminal(bench, session), pytest.raises(Deferred, match="it is open"):
        b.pull()
    b.pull()
    with b.real.bench() as bench, b.driver.terminal(bench, session):
        pass
    b.rollback(session)
    assert b.replies(session) == ["base"]


@both
def test_a_call_that_was_never_answered_is_followed_by_the_other_side(shared):
    a, b, session = shared
    a.chat("killed", session, shell="echo two")
    path = a.sim.path(session)
    whole = path.read_bytes()
    result = max(whole.rfind(b'"role":"toolResult"'), whole.rfind(b'"type":"tool.execution_complete"'))
    path.write_bytes(whole[: whole.rfind(b"\n", 0, result) + 1])
    b.chat("b1", session)
    settle(a, b)
    assert b.replies(session) == ["base", "b1"] and "echo two" in b.real.saw


@both
def test_a_composed_session_opens_in_the_terminal(shared, tmp_path):
    a, _, _ = shared
    place = Place(a.adapter.new_id(bytes(16)), a.root, a.root)
    said = [events.Prompt("hello")]
    for number, (name, failed) in enumerate([("Bash", False), ("edit", True), ("read", False), ("bash", False)]):
        said += [events.Call(f"c{number}", name, {"x": 1}), events.Result(f"c{number}", f"output{number}", failed)]
    records = a.adapter.compose([*said, events.Reply("re: handed")], place, 'It\'s a "title": 第二\x85')
    a.adapter.write(Create(place, place.id, records), tmp_path / "journal")
    assert place.id in a.real.listed()
    with a.real.bench("more") as bench, a.driver.terminal(bench, place.id) as press:
        press("", "handed")
        a.say(press, place.id, "more")
    assert a.replies(place.id) == ["handed", "more"] and all(f"output{number}" in a.real.saw for number in range(4))
    assert a.adapter.find(place.id).title == 'It\'s a "title": 第二'


@only_pi
def test_pi_leaves_its_prompt_and_tool_set_behind_and_knows_a_fork(shared):
    a, b, original = shared
    with a.real.bench("copy") as bench:
        session = a.driver.chat(bench, None, "--fork", original, "--tools", "read", "--system-prompt", "STAYS-BEHIND")
    assert b"STAYS-BEHIND" in a.sim.path(session).read_bytes() and a.adapter.find(session).forked_from == original
    settle(a, b)
    b.chat("run", session, shell="touch ran")
    assert "STAYS-BEHIND" not in b.real.saw and Path(b.root, "ran").exists()


@only_copilot
def test_copilot_leaves_allow_all_behind_and_carries_title_plan_and_fork(shared):
    a, b, session = shared
    title = "a: 'b' \"c\" 第二 \\ #x"
    with a.real.bench() as bench, a.driver.server(bench) as call:
        call("session.resume", sessionId=session)
        call("session.permissions.setMode", sessionId=session, mode="allow-all")
        call("session.name.set", sessionId=session, name=title)
        call("session.plan.update", sessionId=session, content="the plan")
        fork = call("sessions.fork", sessionId=session)["sessionId"]
        call("sessions.save", sessionId=session)
    assert (a.adapter.find(fork).forked_from, a.adapter.find(session).forked_from) == (session, "")
    settle(a, b)
    for each, shown in ((a, "Allow All"), (b, "Manual Approval")):
        with each.real.bench() as bench, each.driver.terminal(bench, session) as press:
            press("", shown)
    with b.real.bench() as bench, b.driver.server(bench) as call:
        call("session.resume", sessionId=session)
        assert call("session.name.get", sessionId=session)["name"] == title
        assert call("session.plan.read", sessionId=session)["content"] == "the plan"


@only_copilot
def test_copilot_carries_a_sub_agent_without_showing_it_to_the_main_model(shared):
    a, b, session = shared
    task = {"prompt": "look around", "agent_type": "explore", "name": "scout", "description": "scout"}
    a.chat("delegating", session, shell=("task", task))
    settle(a, b)
    assert any("agentId" in line for line in b.sim.lines(session))
    assert a.replies(session) == b.replies(session)
    said = b.adapter.events(b.records(session))
    assert [event.text for event in said if isinstance(event, events.Prompt)] == ["base", "delegating"]


@both
def test_the_skill_folder_is_read(shared):
    a, _, session = shared
    skill = a.adapter.skills_folder() / "sample" / "SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: sample\ndescription: Does the sample thing.\n---\nDo it.\n")
    a.chat("probe", session)
    assert "Does the sample thing" in a.real.saw


@both
def test_autosync_says_that_a_session_is_stale_and_sends_a_turn_while_it_is_open(world, agent):
    office = with_agents(world, world.first())
    home = with_agents(world, world.join("home"))
    there, here = office.real[agent], home.real[agent]
    session = there.chat("first")
    office.git("push")
    home.git("pull")
    here.chat("home", session)
    home.git("push")
    office.tool("autosync", "on")

    def has_arrived():
        press("")
        home.git("pull")
        return "re: office" in home.tool("show", session).out

    try:
        with there.bench("office") as bench, there.driver.terminal(bench, session) as press:
            press("", "newer turns" if agent == "pi" else "")
            press("office")
            press("\r")
            until(has_arrived)
        assert agent == "pi" or "newer turns" in json.dumps(bench.last_turn)  # Copilot tells only its model
    finally:
        stop(office)
