"""The real OpenCode and Kilo on two machines: what they list, and what they send to the model after an import."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from git_agentsync.core import events
from git_agentsync.core.session import Create, Place
from git_agentsync.errors import Deferred
from tests.real.lab import RealAgent
from tests.support.in_memory import Station

pytestmark = pytest.mark.real


class Machine(Station):
    """Its OpenCode server stays up throughout, as a terminal left open does, and has a session of its own."""

    def __init__(self, agent, folder, name, hub, origin, stack):
        super().__init__(agent, folder / f"{name}-home", folder / name, hub)
        subprocess.run(["git", "init", "-q", self.root], check=True)
        subprocess.run(["git", "-C", self.root, "remote", "add", "origin", origin], check=True)
        skill = self.adapter.skills_folder() / "carry" / "SKILL.md"
        skill.parent.mkdir(parents=True)
        skill.write_text("---\nname: carry\ndescription: A skill of this machine\n---\nCarry.\n")
        self.cli = RealAgent(agent, self.home, self.root)
        self.server = stack.enter_context(self.cli.driver.serving(stack.enter_context(self.cli.bench())))
        self.own = self.server.chat("own")

    def pull(self):
        """OpenCode writes a summary shortly after it has answered. An import that meets this is simply run again."""
        for _ in range(5):
            try:
                return super().pull()
            except Deferred as deferred:
                if "meanwhile" not in deferred.cause:
                    raise
        return super().pull()

    def turn(self, session, prompt):
        return self.server.chat(prompt, session, shell=f"echo ran {prompt}")

    def sees(self, session):
        """What one more turn sends of the earlier ones."""
        self.server.chat("probe", session)
        *earlier, last = said(self.server.bench.last_turn)
        assert last == "probe"
        return [text for text in earlier if text not in ("probe", "re: probe")]


def said(request):
    """Texts and tool results in order. Each call must be followed by its result."""
    found, waiting = [], []
    for block in (block for message in request["messages"] for block in message["content"]):
        if block["type"] == "tool_use":
            waiting.append(block["id"])
        elif block["type"] == "tool_result":
            assert block["tool_use_id"] == waiting.pop(0)
            found.append(block["content"].strip())
        else:
            assert not waiting
            found.append(block["text"].strip())
    added_by_kilo = ("<environment_details>", "<system-reminder>")
    return [text for text in found if not text.startswith(added_by_kilo)]


def turns(*prompts):
    return [text for prompt in prompts for text in (prompt, f"ran {prompt}", f"re: {prompt}")]


@pytest.fixture(scope="module", params=["opencode", "kilo"])
def machines(request, tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp(request.param), {}
    with ExitStack() as stack:
        yield (
            Machine(request.param, folder, "office", hub, "git@example.invalid:Me/App.git", stack),
            Machine(request.param, folder, "家 app", hub, "ssh://git@Alias.invalid:2222/Me/App.git/", stack),
        )


def settle(*machines):
    for each in machines:
        each.push()
    for each in machines:
        each.pull()
    for each in machines:
        each.lose_cache()
        assert each.push() == 0


@pytest.fixture
def pair(machines):
    a, b = machines
    session = a.turn(None, "base")
    settle(a, b)
    return a, b, session


def test_a_session_moves_into_a_home_in_use(machines):
    a, b = machines
    session = a.server.chat("count", shell="seq 1 100000")
    a.server.call("PATCH", f"/session/{session}", title="数 numbers")
    settle(a, b)
    assert {b.own, session} <= set(b.cli.listed())
    assert b.server.call("GET", f"/session/{session}")["title"] == "数 numbers"
    b.cli.chat("where", session, shell="pwd")
    prompt, truncated, *rest = said(b.cli.request)
    assert (prompt, rest) == ("count", ["re: count", "where", b.root])
    whole = Path(re.search(r"saved to: (.+)", truncated)[1])
    assert whole.is_relative_to(b.home) and whole.read_text().startswith("1\n2\n")
    assert "A skill of this machine" in b.cli.saw


def test_a_fork_shows_both_branches_whole(pair):
    a, b, session = pair
    for number in "12":
        a.turn(session, f"a{number}")
        b.turn(session, f"b{number}")
    settle(a, b)
    assert a.sees(session) == b.sees(session) == turns("base", "a1", "a2", "b1", "b2")


def test_a_turn_is_read_from_the_cursor(pair):
    a, b, session = pair
    for number in "123":
        a.turn(session, f"a{number}")
    a.push()
    b.pull()
    for each in (a, b):
        each.turn(session, "more")
        reading = each.adapter.read(each.adapter.find(session), each.state(session).cursor)
        assert (reading.whole, len(list(reading))) == (False, 3)


def test_compaction_on_one_side(pair):
    a, b, session = pair
    b.turn(session, "b1")
    a.turn(session, "a1")
    a.server.compact(session, "summary of a")
    a.turn(session, "a2")
    settle(b, a)
    for each in (a, b):
        seen = each.sees(session)
        assert "re: summary of a" in seen
        assert seen[-6:] == turns("a2", "b1")


def test_compaction_on_both_sides(pair):
    a, b, session = pair
    for name, each in (("a", a), ("b", b)):
        each.turn(session, f"{name}1")
        each.server.compact(session, f"summary of {name}")
        each.turn(session, f"{name}2")
    settle(a, b)
    for each in (a, b):
        seen = each.sees(session)
        assert "re: summary of b" in seen and "re: summary of a" not in seen
        assert seen[-9:] == turns("b2", "a1", "a2")


@pytest.mark.parametrize("pulls_first", [False, True])
def test_undo_spares_a_turn_that_the_other_side_built_on(pair, pulls_first):
    a, b, session = pair
    a.turn(session, "mistake")
    settle(a, b)
    b.turn(session, "b1")
    b.push()
    a.server.undo(session)
    if pulls_first:
        a.pull()
    a.turn(session, "a1")
    settle(a, b)
    assert a.sees(session) == b.sees(session) == turns("base", "mistake", "b1", "a1")


def test_undoing_an_imported_turn_leaves_files_alone(pair):
    a, b, session = pair
    a.server.chat("make it", session, shell="echo text > made.txt")
    settle(a, b)
    parts = [[p["type"] for m in each.sim.messages(session) for p in m["parts"]] for each in (a, b)]
    assert "patch" in parts[0] and "patch" not in parts[1]
    Path(b.root, "made.txt").write_text("text\n")
    b.server.undo(session)
    assert Path(b.root, "made.txt").read_text() == "text\n"


def test_a_push_in_the_middle_of_a_call(pair):
    a, b, session = pair
    started, release = Path(a.home, "started"), Path(a.home, "release")
    command = f"touch {started}; until [ -e {release} ]; do sleep 0.1; done; echo ran push"
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(a.server.chat, "push", session, command)
        try:
            while not (started.exists() or turn.done()):
                time.sleep(0.05)
            a.push()
            b.pull()
            b.turn(session, "b1")
            assert said(b.server.bench.last_turn) == [*turns("base"), "push", "b1", "ran b1"]
            b.push()
            with pytest.raises(Deferred, match="in use"):
                a.pull()
        finally:
            release.touch()
        turn.result()
    settle(a, b)
    assert a.sees(session) == b.sees(session) == turns("base", "push", "b1")


def test_a_session_killed_during_a_call_resumes_there_and_back(machines, tmp_path):
    _, b = machines
    started, release = tmp_path / "started", tmp_path / "release"
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        c = Machine(b.agent, tmp_path, "laptop", b.hub, "git@example.invalid:Me/App.git", stack)
        stack.callback(release.touch)
        command = f"touch {started}; until [ -e {release} ]; do sleep 0.1; done"
        turn = pool.submit(c.server.chat, "wait", c.own, command)
        try:
            while not (started.exists() or turn.done()):
                time.sleep(0.05)
            assert c.adapter.read(c.adapter.find(c.own), None).end().running
            c.push()
        finally:
            c.server.process.kill()
    c.push()
    b.pull()
    b.cli.chat("there", c.own)
    there = said(b.cli.request)
    assert command in json.dumps(b.cli.request) and "interrupted" in there[3]
    b.push()
    c.pull()
    c.cli.chat("back", c.own)
    assert said(c.cli.request) == [*there, "re: there", "back"]


def test_a_fork_is_traced_to_its_source_and_a_remotes_id_is_no_commit(pair):
    a, _, session = pair
    fork = a.server.call("POST", f"/session/{session}/fork")["id"]
    listed = {each.id: (each.forked_from, each.commit) for each in a.adapter.sessions([a.root])}
    assert (listed[session], listed[fork]) == (("", ""), (session, ""))


def test_a_clock_ahead_and_a_model_that_is_not_set_up(machines, tmp_path):
    _, b = machines
    ahead = Station(b.agent, tmp_path / "home", tmp_path / "app", b.hub, clock_offset=3600)
    ahead.sim.model = ("elsewhere", "other")
    ahead.sim.install()
    session = ahead.sim.start(ahead.root, "from the future")
    ahead.push()
    b.pull()
    b.cli.chat("now", session)
    assert said(b.cli.request) == ["from the future", "ok", "re: from the future", "now"]
    assert "STAYS-BEHIND" not in json.dumps(b.server.call("GET", f"/session/{session}"))


def test_a_turn_from_the_future_is_shown_and_undone_by_itself(machines, tmp_path, monkeypatch):
    a, _ = machines
    place = Place(a.adapter.new_id(bytes(range(1, 17))), a.root, a.root)
    conversation = [events.Prompt("kept"), events.Reply("one"), events.Prompt("mistake"), events.Reply("two")]
    with monkeypatch.context() as patch:
        patch.setattr("git_agentsync.util.clock.get_time_ms", lambda: int(time.time() * 1000) + 3_600_000)
        records = a.adapter.compose(conversation, place, "Ahead")
    a.adapter.write(Create(place, place.id, records), tmp_path / "journal")
    a.server.undo(place.id)
    assert a.sees(place.id) == ["kept", "one"]


def test_a_composed_session_and_a_copy_resume(machines, tmp_path):
    a, _ = machines
    adapter = a.adapter
    place = Place(adapter.new_id(bytes(16)), a.root, a.root)
    conversation = [
        events.Prompt("list files"),
        events.Reply("Looking."),
        events.Call("call_1", "exec_command", {"cmd": "ls"}),
        events.Result("call_1", "a.txt"),
        events.Call("call_2", "Read", {"file_path": "b.txt"}),
        events.Result("call_2", "no such file", failed=True),
        events.Reply("One file."),
    ]
    adapter.write(Create(place, place.id, adapter.compose(conversation, place, "Handed over")), tmp_path / "journal")
    expected = ["list files", "Looking.", "a.txt", "no such file", "One file."]
    assert "Handed over" in json.dumps(a.server.call("GET", "/session"))
    assert len(a.server.call("GET", f"/session/{place.id}/message")) == 5
    assert a.sees(place.id) == expected
    a.export()
    copy = adapter.new_id(bytes(range(16)))
    a.copy(place.id, copy)
    assert a.sees(copy) == expected


def test_real_rows_read_as_neutral_events(pair):
    a, _, session = pair
    a.server.chat("fail", session, shell="exit 3")
    a.server.compact(session, "summary")
    a.export()
    _, call, result, reply, _, _, failure, _, summary = a.adapter.events(a.records(session))
    assert call.meaning == (events.Command("echo ran base", "scripted"),)
    assert (result.output, result.failed, reply.text) == ("ran base\n", False, "re: base")
    assert (failure.output, failure.failed) == ("", True)
    assert (type(summary), summary.text) == (events.Summary, "re: summary")
