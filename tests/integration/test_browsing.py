"""Finding one's place: what sessions, show and status say, also in a clone that is locked."""

import json
import os
import platform
import time

import pytest
from rich.cells import cell_len

from git_agentsync.adapters import ADAPTERS
from git_agentsync.adapters.claude_code.events import read
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.format import LOG
from git_agentsync.core.model import Record

STORY = "this clone is locked: the project's sessions are there, encrypted"
NOTIFICATION = "<task-notification>\n<task-id>b1</task-id>\n</task-notification>\nRead the output file."


@pytest.mark.default_wait
def test_every_command_tells_the_same_story_in_a_locked_clone(world, office):
    session = office.start()
    office.git("push")
    locked = world.clone("home")
    commands = ["status", "sessions", "log", "sync", "import", "export", "doctor", "resume", "passwd", "search x"]
    for command in [*commands, f"show {session}", f"resume {session}", f"forget {session}"]:
        said = locked.tool(*command.split(), status=None).said.lower()
        assert STORY in said and "git agentsync unlock" in said and "no sessions in" not in said, command
    assert "hint: run `git agentsync unlock`" in locked.refused("resume")


def test_a_ref_project_is_known_to_be_locked_once_a_command_has_connected(world):
    world.first("--ref")
    locked = world.clone("home")
    assert "`git agentsync unlock` if you have set up another clone" in locked.refused("status")
    assert STORY in locked.refused("sync") and STORY in locked.tool("sessions").err
    assert locked.json("status") == {"locked": True}


@pytest.mark.parametrize("agent", ADAPTERS)
@pytest.mark.sample(2)
def test_the_last_prompt_is_true_whether_sent_or_not_and_an_alias_is_titled(world, agent):
    office = world.first(agent=agent)
    office.git("checkout", "-b", "topic")
    session = office.start("first")

    def last_prompt():
        return office.json("sessions")[0]["last_prompt"]

    office.sim.turn(session, "never sent")
    assert last_prompt() == "never sent"
    office.tool("export", session, "--alias", "v1")
    (listed,) = office.json("sessions")
    assert (listed["machine"], listed["branch"], listed["last_prompt"]) == (platform.node(), "topic", "never sent")
    office.sim.turn(session, "unsent")
    assert last_prompt() == "unsent"
    office.tool("sync")
    office.tool("import", "v1")
    titles = {each["id"]: each["title"] for each in office.json("sessions")}
    assert titles.pop(session) == listed["title"] and list(titles.values()) == [f"[v1] {listed['title']}"]


def test_sessions_fit_80_columns_and_keep_the_end_of_a_folder(office):
    deep = office.at(office.write("a/very/long/way/down/to/the/parser/file").parent)
    office.sim.turn(deep.start("a title that goes on and on " * 4), "继续 the last words")
    narrow = office.tool("sessions", "-g", env={"COLUMNS": "80"}).out
    assert max(map(cell_len, narrow.splitlines())) <= 80
    assert narrow.split()[:7] == ["ID", "AGENT", "AGE", "STATE", "MACHINE", "BRANCH", "FOLDER"] and "SIZE" not in narrow
    assert "the/parser" in narrow and "… > 继续 the last words" in narrow
    assert office.tool("sessions").out.splitlines()[0].split()[-3:] == ["LAST", "PROMPT", "SIZE"]


def test_since(office):
    old, new = office.start(), office.start()
    os.utime(office.sim.path(old), (time.time() - 5 * 86400,) * 2)
    for since, expected in {"2d": [new], "1w": [new, old], "2001-01-01": [new, old], "2999-01-01T10:00": []}.items():
        assert [each["id"] for each in office.json("sessions", "--since", since)] == expected
    assert "such as" in office.tool("sessions", "--since", "lately", status=2).err


def test_show_last_ends_at_the_latest_turn(office):
    session = office.start("one")
    office.sim.turn(session, "two")
    office.sim.turn(session, "three")
    for number, prompts in {1: ["three"], 2: ["two", "three"], 9: ["one", "two", "three"]}.items():
        steps = office.json("show", session, "--last", str(number))["steps"]
        assert [step["text"] for step in steps if step["kind"] == "user"] == prompts
        assert (steps[0]["kind"], steps[-1]["text"]) == ("user", "re: three")


def test_status_says_when_each_machine_was_last_heard_from(office, home, session):
    assert f"Last heard from {platform.node()} " in (said := home.tool("status").out) and "no turn was running" in said
    office.sim.begin_turn(session, "long")
    office.tool("sync")
    home.tool("sync")
    assert "a turn was still running" in home.tool("status").out and "Last heard" not in office.tool("status").out
    assert [(each["this"], each["running"]) for each in home.json("status")["machines"]] == [(False, True)]


def test_a_notification_is_not_the_last_prompt(office):
    session = office.start("mine")
    office.sim.turn(session, NOTIFICATION)
    assert office.json("sessions")[0]["last_prompt"] == "mine"
    office.tool("sync")
    assert office.json("sessions")[0]["last_prompt"] == "mine"
    assert [step["text"] for step in office.json("show", session)["steps"] if step["kind"] == "user"] == ["mine"]


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        (NOTIFICATION, []),
        ("[Request interrupted by user for tool use]", []),
        ("<system-reminder>a</system-reminder>\n<system-reminder>b</system-reminder>", []),
        ("<bash-stdout>out</bash-stdout><bash-stderr></bash-stderr>", []),
        ("<command-name>/clear</command-name>\n  <command-args></command-args>", []),
        ('<teammate-message teammate_id="x">done</teammate-message>', []),
        ("<ide_opened_file>a.py</ide_opened_file>\nfix it", ["fix it"]),
        ("<bash-input>ls</bash-input>", ["! ls"]),
        ("<my-button>OK</my-button> is too wide", ["<my-button>OK</my-button> is too wide"]),
        ("why is <system-reminder> shown?", ["why is <system-reminder> shown?"]),
    ],
)
def test_only_what_the_user_typed_is_a_prompt(text, typed):
    said = {"type": "user", "message": {"content": text}}
    queued = {"type": "attachment", "attachment": {"type": "queued_command", "prompt": text}}
    for line in (said, queued):
        assert [event.text for event in read([Record(LOG, "", json.dumps(line).encode())])] == typed


def test_a_log_is_read_backwards_whatever_the_length_of_its_lines(tmp_path):
    whole = [json.dumps({"n": "x" * size}).encode() for size in (0, 70_000, 5, 300_000, 65_520, 1)]
    (path := tmp_path / "log").write_bytes(b"\r\n".join(whole) + b'\n\n{"torn')
    assert [record.body for record in lines.read_backwards(str(path), LOG)] == whole[::-1]
