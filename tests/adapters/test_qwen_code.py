"""Qwen Code: behavior that the contract suite does not cover."""

import json
import subprocess
import sys

import pytest

from git_agentsync.adapters import load
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.core import events
from git_agentsync.errors import Damaged, Deferred
from tests.support.helpers import settle, share, turns
from tests.support.simulators.qwen_code import said, system

pytestmark = pytest.mark.parametrize("agent", ["qwen-code"])


def write_output(machine, name, directory=None):
    path = machine.sim.outputs(directory or machine.root) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("long")
    return path


def test_only_the_outputs_that_a_log_references_are_synced(pair, tmp_path):
    a, b, session = pair
    write_output(a, "another_session.output")
    foreign = write_output(a, "secret.output", str(tmp_path / "another project"))
    for name in ("shell_1.output", "tool-results/call_2.txt"):
        a.sim.turn(session, name, output=f"saved to: {write_output(a, name)}\nand {foreign}")
        settle(a, b)
        local_path = b.sim.outputs(b.root) / name
        (part,) = b.sim.live(session)[-3]["message"]["parts"]
        assert f"saved to: {local_path}\nand {foreign}" in part["functionResponse"]["response"]["output"]
    imported_names = sorted(path.name for path in (b.sim.root / "tmp").rglob("*") if path.is_file())
    assert imported_names == ["call_2.txt", "shell_1.output"]
    assert b.push() == 0


def test_an_output_is_found_in_a_log_that_a_merge_rewrote(pair):
    a, b, session = pair
    for machine in (a, b):
        machine.sim.turn(session, machine.home.name, output=str(write_output(machine, f"{machine.home.name}.output")))
    settle(a, b)
    for machine in (a, b):
        names = [record.id for record in machine.adapter.read(machine.adapter.find(session), None)]
        assert {"outputs/a.output", "outputs/b.output"} <= set(names)


def test_the_plan_and_the_todo_list_are_synced(pair):
    a, b, session = pair
    names = f"plans/{session}.md", f"todos/{session}.json"
    for name in names:
        (a.sim.root / name).parent.mkdir()
        (a.sim.root / name).write_text(name)
    settle(a, b)
    assert tuple((b.sim.root / name).read_text() for name in names) == names


def test_a_line_that_qwen_skips_does_not_become_a_parent(pair):
    a, b, session = pair
    b.sim.chain(session, system("session_artifact_event"))
    a.sim.turn(session, "a1")
    settle(b, a, b)
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_a_title_alone_continues_the_chain(pair):
    a, b, session = pair
    a.sim.rename(session, "a title")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base")
    a.sim.turn(session, "a1")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "a1")
    assert b.sim.live(session)[-1]["systemPayload"]["customTitle"] == "a title"


def test_a_fast_compression_has_no_summary_and_no_machine_context(pair):
    a, b, session = pair
    context = said("user", {"text": "<system-reminder>STAYS-BEHIND</system-reminder>"})
    history = [line["message"] for line in (context, *a.sim.live(session)) if "message" in line]
    a.sim.chain(session, system("chat_compression", compressedHistory=history))
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base")
    assert not any(b"STAYS-BEHIND" in record.body for record in a.records(session))
    assert not any(isinstance(event, events.Summary) for event in b.adapter.events(b.records(session)))


def test_a_session_is_summarized_from_the_head_and_tail_of_its_log(station):
    a = station("a")
    session = a.sim.start(a.root, "/model")
    a.sim.turn(session, "<system-reminder>An open file</system-reminder>\nfix it", output="x" * 200_000)
    a.sim.chain(session, said("user", {"text": "later"}) | {"gitBranch": "topic", "forkedFrom": {"sessionId": "s"}})
    local = a.adapter.find(session)
    assert (local.title, local.branch, local.forked_from) == ("fix it", "topic", "s") and local.created


def test_a_session_belongs_to_the_directory_that_cd_moved_it_to(station, tmp_path):
    a = station("a")
    session = a.sim.start(str(tmp_path / "elsewhere"), "base")
    a.sim.chats(a.root).mkdir(parents=True)
    a.sim.path(session).rename(a.sim.chats(a.root) / f"{session}.jsonl")
    a.sim.chain(session, said("user", {"text": "here"}), cwd=a.root)
    assert [local.id for local in a.adapter.sessions([a.root])] == [session]


def test_an_archived_session_is_updated_in_place(pair):
    a, b, session = pair
    archived = b.sim.chats(b.root) / "archive" / f"{session}.jsonl"
    archived.parent.mkdir()
    b.sim.path(session).rename(archived)
    a.sim.turn(session, "a1")
    settle(a, b)
    assert b.sim.listed(b.root) == [] and "re: a1" in archived.read_text()


def test_a_log_that_is_not_json_is_listed_and_fails_to_read(station):
    a = station("a")
    a.sim.path(a.sim.start(a.root, "base")).write_text("not\nJSON\n")
    (local,) = a.adapter.sessions([a.root])
    with pytest.raises(Damaged):
        a.adapter.read(local, None)


def test_an_import_waits_for_a_registered_session_but_not_for_a_stale_entry(pair):
    a, b, session = pair
    b.sim.begin_turn(session, "b1")
    a.sim.turn(session, "a1")
    a.push()
    with pytest.raises(Deferred, match="open in Qwen Code"):
        b.pull()
    (entry,) = b.sim.root.glob("sessions/*")
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"startedAt": 1}))  # simulates a reused pid
    b.pull()
    assert b"re: a1" in b.sim.path(session).read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="gives Python another name")
def test_an_import_waits_for_a_headless_run(station, tmp_path):
    a, b = station("a"), station("b", tmp_path)
    session = share(a, b)
    a.sim.turn(session, "a1")
    a.push()
    argv = ["qwen", "-c", "print(flush=True); input()", "--resume", session]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, executable=sys._base_executable, cwd=b.root, **pipes) as agent:
        agent.stdout.readline()
        with pytest.raises(Deferred, match=f"process {agent.pid}"):
            b.pull()
        agent.communicate(b"\n")
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_environment_variables_relocate_the_store(agent, tmp_path):
    with_home = load(agent, AgentEnv(tmp_path, {"QWEN_HOME": "~/q"}))
    with_runtime_directory = load(agent, AgentEnv(tmp_path, {"QWEN_RUNTIME_DIR": str(tmp_path / "run")}))
    assert (with_home.store, with_home.skills_folder()) == (tmp_path / "q", tmp_path / "q/skills")
    assert (with_runtime_directory.store, with_runtime_directory.skills_folder()) == (
        tmp_path / "run",
        tmp_path / ".qwen/skills",
    )
