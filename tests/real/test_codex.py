"""The Codex adapter, judged by what the real Codex lists, shows in its history view and sends to its model."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from git_agentsync.core import events
from git_agentsync.core.session import Create, Merge, Place
from git_agentsync.errors import Deferred
from tests.real.lab import RealAgent, agents_on_path
from tests.real.lab.drivers import codex
from tests.support.helpers import settle, turns
from tests.support.in_memory import Station

pytestmark = pytest.mark.real


class Machine(Station):
    def __init__(self, folder, name, hub):
        home, root = folder / name, folder / f"{name} 项目"
        root.mkdir()
        super().__init__("codex", home, root, hub, env={"HOME": str(home), "PATH": agents_on_path(folder / "bin")})
        self.real = RealAgent("codex", home, root)
        self.chat = self.real.chat
        (home / ".codex").mkdir()
        (home / ".codex" / "config.toml").write_text(codex.CONFIG)

    @contextmanager
    def server(self, reply=None, tool=None, **options):
        with self.real.bench(reply, tool) as bench, codex.app_server(bench, **options) as call:
            yield call

    def sees(self, session):
        """What the model is sent with one more prompt, which then belongs to the session."""
        self.chat("probe", session)
        items = self.real.request
        calls, results = ([i["call_id"] for i in items if i["type"] == f"function_call{s}"] for s in ("", "_output"))
        assert calls == results
        return codex.texts(items)[:-1]

    def shows(self, session):
        with self.server() as call:
            return codex.shown(call, session)

    def compact(self, session, summary):
        with self.server(summary) as call:
            call("thread/resume", threadId=session)
            call("thread/compact/start", threadId=session, until="turn/completed")

    def revert(self, session):
        with self.server() as call:
            call("thread/resume", threadId=session)
            last = call("thread/turns/list", threadId=session)["data"][0]["id"]
            call("thread/revert", threadId=session, beforeTurnId=last)

    def rollouts(self):
        return sorted((self.home / ".codex").glob("*sessions/**/rollout-*"))


def start(call, cwd, **options):
    session = call("thread/start", cwd=cwd, **options)["thread"]["id"]
    call("turn/start", threadId=session, input=[{"type": "text", "text": "base"}], until="turn/completed")
    return session


@pytest.fixture
def machines(tmp_path):
    hub = {}
    a, b = Machine(tmp_path, "a", hub), Machine(tmp_path, "b", hub)
    yield a, b
    assert a.notes == b.notes == []


@pytest.fixture
def pair(machines):
    a, b = machines
    session = a.chat("base")
    settle(a, b)
    return a, b, session


def test_move_into_a_home_in_use(machines):
    a, b = machines
    own = b.chat("own")
    session = a.chat("base", shell="echo printed; exit 3")
    with a.server() as call:
        call("thread/name/set", threadId=session, name="标题")
    a.push()
    b.pull()
    with b.server() as call:
        listed = call("thread/list", cwd=b.root, sourceKinds=["exec"], useStateDbOnly=True)["data"]
        assert {thread["id"]: thread["name"] for thread in listed} == {own: None, session: "标题"}
        assert codex.shown(call, session) == ["base", "$ echo printed; exit 3", "re: base"]
    b.chat("where", session, shell="pwd")
    assert codex.texts(b.real.request) == [*turns("base"), "where"]
    assert b.real.request[-1]["output"].endswith(f"{b.root}\n")
    prompt, call, result, reply = b.adapter.events(b.records(session))
    assert (prompt.text, call.meaning, reply.text) == ("base", (events.Command("echo printed; exit 3"),), "re: base")
    assert (result.output, result.failed) == ("printed\n", True)


def test_forks_with_tool_calls_over_rounds(pair):
    a, b, session = pair
    for number in "12":
        for each in (a, b):
            each.chat(each.home.name + number, session, shell="true")
        settle(a, b)
    for each, order in ((a, ["a1", "b1", "a2", "b2"]), (b, ["b1", "a1", "b2", "a2"])):
        assert each.push() == 0
        assert len(each.rollouts()) == 1
        assert each.shows(session) == turns("base") + [t for p in order for t in (p, "$ true", f"re: {p}")]
        assert each.sees(session) == turns("base", *order)


def test_compaction_on_one_side(pair):
    a, b, session = pair
    b.chat("b1", session)
    a.compact(session, "summary of a")
    a.chat("a1", session)
    settle(a, b)
    for each in (a, b):
        each.lose_cache()
        assert each.push() == 0
        assert [text for text in each.shows(session) if "summary" not in text] == turns("base", "a1", "b1")
        kept, summary, *rest = each.sees(session)
        assert (kept, summary.splitlines()[-1], rest) == ("base", "re: summary of a", turns("a1", "b1"))


def test_compaction_on_both_sides(pair):
    a, b, session = pair
    for each in (a, b):
        each.chat(f"{each.home.name}1", session)
        each.compact(session, f"summary of {each.home.name}")
    settle(a, b)
    for each in (a, b):
        *kept, summary, prompt, reply, _ = each.sees(session)
        assert (kept, summary.splitlines()[-1], [prompt, reply]) == (["base", "b1"], "re: summary of b", turns("a1"))


def test_a_revert_travels(pair):
    a, b, session = pair
    a.chat("mistake", session)
    settle(a, b)
    a.revert(session)
    a.chat("a1", session)
    settle(a, b)
    b.chat("b1", session)
    settle(a, b)
    for each in (a, b):
        assert each.real.listed() == [session]
        assert each.shows(session) == turns("base", "a1", "b1")
    assert len(b.rollouts()) == 1
    assert b.sees(session) == turns("base", "a1", "b1")
    b.revert(session)
    b.revert(session)
    settle(b, a)
    for database in (a.home / ".codex").glob("*.sqlite*"):
        database.unlink()
    assert a.sees(session) == turns("base", "a1")


def test_push_in_the_middle_of_a_call(pair, tmp_path):
    a, b, session = pair
    os.mkfifo(gate := tmp_path / "gate")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(a.chat, "push it", session, f"cat {gate}")
        with gate.open("w"):
            a.push()
        running.result()
    b.pull()
    b.chat("b1", session)
    assert codex.texts(b.real.request) == [*turns("base"), "push it", "b1"]
    assert "function_call" not in b.real.saw
    settle(a, b)
    assert b.shows(session) == [*turns("base"), "push it", f"$ cat {gate}", "re: push it", *turns("b1")]
    assert a.sees(session) == b.sees(session) == turns("base", "push it", "b1")


def test_a_session_killed_during_a_call_resumes_there_and_back(pair, tmp_path):
    a, b, session = pair
    os.mkfifo(gate := tmp_path / "gate")
    with a.server("killed", f"cat {gate}") as call:
        call("thread/resume", threadId=session)
        call("turn/start", threadId=session, input=[{"type": "text", "text": "killed"}])
        with gate.open("w"):
            assert a.adapter.read(a.adapter.find(session), None).end().running
            call.process.kill()
            call.process.wait()
    settle(a, b)
    for each in (a, b):
        each.chat(each.home.name + "1", session)
        assert [item.get("output") for item in each.real.request if "call_id" in item] == [None, "aborted"]
    settle(a, b)
    assert a.sees(session) == [*turns("base"), "killed", *turns("a1", "b1")]
    assert b.sees(session) == [*turns("base"), "killed", *turns("b1", "a1")]


def test_permissions_are_the_local_ones(machines):
    a, b = machines
    local = 'sandbox_mode = "read-only"\napproval_policy = "on-request"\n' + codex.CONFIG
    for each in (a, b):
        (each.home / ".codex" / "config.toml").write_text(local)
    with a.server("base") as call:
        options = {"sandbox": "danger-full-access", "approvalPolicy": "never", "baseInstructions": "STAYS-BEHIND"}
        session = start(call, a.root, **options)
        call("thread/compact/start", threadId=session, until="turn/completed")
    settle(a, b)
    assert not any(b"STAYS-BEHIND" in plaintext for plaintext in a.hub[session].values())
    for each, expected in ((a, ("dangerFullAccess", "never")), (b, ("readOnly", "on-request"))):
        with each.server(full_access=False) as call:
            resumed = call("thread/resume", threadId=session)
        assert (resumed["sandbox"]["type"], resumed["approvalPolicy"], resumed["cwd"]) == (*expected, each.root)


def test_an_open_session_is_deferred_and_a_rollback_leaves_the_view_working(pair):
    a, b, session = pair
    a.chat("a1", session)
    a.push()
    with b.server() as call:
        call("thread/resume", threadId=session)
        with pytest.raises(Deferred, match="open in Codex"):
            b.pull()
    b.pull()
    assert b.shows(session) == turns("base", "a1")
    b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.sees(session) == turns("base")
    assert b.shows(session) == turns("base", "probe")


def test_rollback_of_a_first_import(pair):
    _, b, session = pair
    b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.real.listed() == []


def test_a_fork_travels_without_its_parent_and_archiving_follows(pair):
    a, b, session = pair
    with a.server() as call:
        fork = call("thread/fork", threadId=session)["thread"]["id"]
        call("thread/archive", threadId=session)
    a.chat("forked", fork)
    settle(a, b)
    assert b.real.listed() == [fork]
    assert b.shows(fork) == turns("base", "forked")
    with b.server() as call:
        call("thread/unarchive", threadId=session)
    settle(b, a)
    assert a.sees(session) == turns("base")


def test_a_subagent_comes_along(machines):
    a, b = machines
    task = json.dumps({"message": "subtask", "fork_context": True})
    with a.server("base", {"name": "spawn_agent", "namespace": "multi_agent_v1", "arguments": task}) as call:
        session = start(call, a.root)
        call("thread/loaded/list", until="turn/completed")  # of the other thread
    settle(a, b)
    assert b.real.listed() == [session]
    with b.server() as call:
        (child,) = codex.thread_ids(call, sourceKinds=["subAgentThreadSpawn"], useStateDbOnly=True)
        assert codex.shown(call, child) == ["subtask", "re: base"]


def test_a_legacy_session_that_one_machine_migrates(machines):
    a, b = machines
    with a.server("base") as call:
        session = start(call, a.root, historyMode="legacy")
    settle(a, b)
    with b.real.bench() as bench:
        bench.run(codex.command(bench, "migrate-rollouts", "--apply"))
    assert b'"paginated"' in b.rollouts()[0].read_bytes()
    b.chat("b1", session)
    settle(b, a)
    assert a.sees(session) == b.sees(session) == turns("base", "b1")
    assert b.shows(session) == turns("base", "b1", "probe")


def test_a_session_follows_a_checkout_that_moved(pair, tmp_path):
    _, b, session = pair
    old, b.root = b.root, str(shutil.move(b.root, tmp_path / "moved"))
    b.real.cwd, adapter = Path(b.root), b.adapter
    update = Merge(Place(session, b.root, b.root), session, b.records(session), adapter.find(session))
    adapter.write(update, tmp_path / "journal")
    with b.server() as call:
        listed = [list(codex.thread_ids(call, cwd=cwd, sourceKinds=["exec"])) for cwd in (old, b.root)]
        assert listed == [[], [session]]
        assert call("thread/resume", threadId=session)["cwd"] == b.root
        assert codex.shown(call, session) == turns("base")
    adapter.rollback(adapter.find(session), tmp_path / "journal")
    with b.server() as call:
        assert list(codex.thread_ids(call, cwd=old, sourceKinds=["exec"], useStateDbOnly=True)) == [session]
        assert codex.shown(call, session) == turns("base")


def test_a_composed_session_and_the_skills_folder(machines, tmp_path):
    a, _ = machines
    adapter = a.adapter
    place = Place(adapter.new_id(bytes(16)), a.root, a.root)
    said = [
        events.Prompt("list files"),
        events.Call("call_1", "Bash", {"command": "ls"}, (events.Command("ls"),)),
        events.Result("call_1", "a.txt"),
        events.Call("call_2", "Read", {"path": "a.txt"}),
        events.Result("call_2", "no such file", failed=True),
        events.Reply("One file."),
    ]
    adapter.write(Create(place, place.id, adapter.compose(said, place, "A title")), tmp_path / "journal")
    assert adapter.index([place.id]) == {}
    (adapter.skills_folder() / "sync").mkdir(parents=True)
    (adapter.skills_folder() / "sync" / "SKILL.md").write_text("---\nname: sync\ndescription: Fetches chats.\n---\n")
    with a.server() as call:
        (listed,) = call("thread/list", cwd=a.root, useStateDbOnly=True)["data"]
        assert (listed["id"], listed["name"]) == (place.id, "A title")
        assert codex.shown(call, place.id) == ["list files", "$ ls", "One file."]
    assert a.sees(place.id) == ["list files", "One file."]
    assert all(text in a.real.saw for text in ("a.txt", "no such file", "sync/SKILL.md"))
