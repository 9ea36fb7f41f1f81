"""What is OpenCode's own: projects, models, undo, tool output and a turn in progress."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from git_agentsync import adapters
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.opencode import compute_remote_id, inspect_repository
from git_agentsync.core import events
from git_agentsync.core.session import Create, Place
from git_agentsync.errors import AgentsyncError, Deferred
from tests.support.helpers import settle, share, turns
from tests.support.simulators.sqlite import holder, stations

APP = "19adf3c1ab27d55be387b2a44115b93fbbe9fb01"


@pytest.fixture
def pair(tmp_path):
    a, b = stations("opencode", tmp_path)
    return a, b, share(a, b)


def git(directory, *arguments):
    identity = ["-c", "user.name=T", "-c", "user.email=t@example.invalid"]
    return subprocess.check_output(["git", "-C", directory, *identity, *arguments], text=True).strip()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("git@example.invalid:Me/App.git", APP),
        ("https://example.invalid/Me/App", APP),
        ("https://me:secret@EXAMPLE.invalid:8443/Me/App.git/", APP),
        ("ssh://git@example.invalid:22/Me/App.git", APP),
        ("example.invalid:Me/App", None),
        ("file:///srv/app.git", None),
        ("/srv/app.git", None),
        ("C:\\repos\\app.git", None),
        ("", None),
    ],
)
def test_project_id_of_a_remote(url, expected):
    assert compute_remote_id(url) == expected


def test_project_id_falls_back_to_the_cached_id_and_the_root_commit(tmp_path):
    def project_id():
        env = AgentEnv(tmp_path, {"GIT_DIR": "/another/repository"})
        return inspect_repository(env, str(tmp_path / "src"), "opencode").project_id

    (tmp_path / "src").mkdir()
    assert project_id() == "global"
    git(tmp_path, "init", "-q")
    assert project_id() == "global"
    git(tmp_path, "commit", "-qm", "first", "--allow-empty")
    assert project_id() == git(tmp_path, "rev-parse", "HEAD")
    (tmp_path / ".git" / "opencode").write_text("remembered\n")
    assert project_id() == "remembered"
    git(tmp_path, "remote", "add", "origin", "git@example.invalid:Me/App.git")
    assert project_id() == APP


@pytest.mark.skipif(sys.platform == "win32", reason="runs a script")
def test_a_git_in_the_current_directory_is_not_run(tmp_path, monkeypatch):
    git(tmp_path, "init", "-q")
    (tmp_path / "git").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "git").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f".{os.pathsep}{os.environ['PATH']}")
    assert Path(inspect_repository(AgentEnv(tmp_path, os.environ), str(tmp_path), "opencode").worktree) == tmp_path


def make_repository(directory, subject, origin=None):
    git(Path(directory).parent, "init", "-q", directory)
    git(directory, "commit", "-qm", subject, "--allow-empty")
    if origin:
        git(directory, "remote", "add", "origin", origin)
    return git(directory, "rev-parse", "HEAD")


def test_a_project_id_is_given_as_a_commit_also_when_another_repository_has_taken_the_directory(tmp_path):
    (a,) = stations("opencode", tmp_path, 1)
    first = make_repository(a.root, "first", "/srv/app.git")
    a.sim.start(a.root, "base")
    assert [item.commit for item in a.adapter.sessions([a.root])] == [first]
    Path(a.root).rename(tmp_path / "away")
    make_repository(a.root, "second")
    a.lose_cache()
    assert [item.commit for item in a.adapter.sessions([a.root])] == [first]


@pytest.mark.parametrize("since", [(), ("set-url", "origin", "git@other.invalid:App"), ("remove", "origin")])
def test_a_project_id_made_from_a_remote_is_no_commit(tmp_path, since):
    (a,) = stations("opencode", tmp_path, 1)
    make_repository(a.root, "first", "git@example.invalid:Me/App.git")
    assert a.sim.session(a.sim.start(a.root, "base"))["project_id"] == APP
    git(a.root, "remote", *since)
    assert [item.commit for item in a.adapter.sessions([a.root])] == [""]


def test_a_root_commit_that_was_amended_is_no_evidence_against_its_repository(tmp_path):
    (a,) = stations("opencode", tmp_path, 1)
    make_repository(a.root, "first")
    a.sim.start(a.root, "base")
    git(a.root, "commit", "-qm", "amended", "--amend", "--allow-empty")
    assert [item.commit for item in a.adapter.sessions([a.root])] == [""]


def test_a_session_joins_the_local_project_which_survives_a_rollback(tmp_path):
    a, b = stations("opencode", tmp_path)
    git(tmp_path, "init", "-q", b.root)
    git(b.root, "remote", "add", "origin", "https://example.invalid/Me/App")
    session = a.sim.start(str(Path(a.root, "src", "web")), "base")
    settle(a, b)
    row = b.sim.session(session)
    assert (row["project_id"], row["path"], row["directory"]) == (APP, "src/web", Path(b.root, "src/web").as_posix())
    assert b.sim.messages(session)[1]["path"] == {"cwd": str(Path(b.root, "src/web")), "root": b.root}
    b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.sim.sql("select id, vcs from project") == [{"id": APP, "vcs": "git"}]


def test_store_location(tmp_path):
    def store(override=None, **env):
        return adapters.load("opencode", AgentEnv(tmp_path, env, override)).store

    assert store() == tmp_path / ".local/share/opencode/opencode.db"
    assert store(XDG_DATA_HOME=str(tmp_path), OPENCODE_DB="other.db") == tmp_path / "opencode/other.db"
    assert store(OPENCODE_DB=str(tmp_path / "x.db")) == tmp_path / "x.db"
    assert store(tmp_path, OPENCODE_DB="other.db") == tmp_path / "opencode.db"


@pytest.mark.parametrize(
    ("used", "config", "expected"),
    [
        ([("lab", "scripted"), ("local", "m")], '{"model": "set/up"}', "lab/scripted"),
        ([("older", "m"), ("local", "m")], "", "local/m"),
        ([("local", "m")], '{// "model": "no/no"\n"$schema": "https://x", "model": "set/up/v2", /* */}', "set/up/v2"),
        ([], "not JSON", None),
    ],
)
def test_a_model_that_is_unknown_locally_is_replaced(tmp_path, used, config, expected):
    a, b = stations("opencode", tmp_path)
    for b.sim.model in used:
        b.sim.start("/another/project", "own")
    (b.home / ".config/opencode").mkdir(parents=True)
    (b.home / ".config/opencode/opencode.jsonc").write_text(config)
    model = json.loads(b.sim.session(share(a, b))["model"] or "null")
    assert (model and f"{model['providerID']}/{model['id']}") == expected
    assert any("--model" in note for note in b.notes) == (expected is None)


def test_archiving_and_usage_totals_are_synced(pair):
    a, b, session = pair
    for archived in (1234, None):
        a.sim.patch(session, time_archived=archived)
        settle(a, b)
        assert b.adapter.find(session).archived == bool(archived)
    a.sim.turn(session, "mistake")
    settle(a, b)
    a.sim.rewind(session, "a1")
    settle(a, b)
    row = b.sim.session(session)
    assert (row["cost"], row["tokens_input"], row["tokens_cache_read"]) == (1.0, 40, 20)


def test_full_output_is_synced_and_its_deletion_is_not(pair):
    a, b, session = pair
    own, foreign = (a.sim.path.parent / "tool-output" / name for name in ("tool_own", "tool_foreign"))
    own.parent.mkdir()
    own.write_bytes(b"whole \xff")
    foreign.write_text("STAYS-BEHIND")
    a.sim.exchange(session, "long", a.sim.call({}, f"saved to: {own}\nand also {foreign}", outputPath=str(own)))
    settle(a, b)
    (copy,) = (b.sim.path.parent / "tool-output").iterdir()
    state = b.sim.messages(session)[-2]["parts"][1]["state"]
    assert copy.read_bytes() == b"whole \xff"
    assert state["metadata"]["outputPath"] == str(copy) and f"saved to: {copy}\n" in state["output"]
    b.lose_cache()
    assert b.push() == 0
    copy.unlink()
    a.sim.turn(session, "a1")
    settle(b, a)
    assert own.exists() and not copy.exists()


def test_future_timestamps_are_clamped(pair):
    a, b, session = pair
    a.sim.clock_offset = 3600
    a.sim.turn(session, "a1")
    settle(a, b)
    times = [time for message in b.sim.messages(session) for time in message["time"].values()]
    assert max(*times, b.adapter.find(session).updated) <= time.time() * 1000
    b.sim.turn(session, "b1")
    assert b.sim.model_sees(session) == turns("base", "a1", "b1")


@pytest.mark.parametrize("sent", [True, False])
@pytest.mark.parametrize("redone", [True, False])
def test_an_undo_that_can_still_be_redone_takes_no_imported_turn(pair, sent, redone):
    a, b, session = pair
    a.sim.turn(session, "doubtful")
    if sent:
        settle(a, b)
    a.sim.undo(session)
    b.sim.turn(session, "b1")
    settle(a, b)
    assert ("doubtful" in b.sim.model_sees(session)) == sent
    if redone:
        a.sim.redo(session)
    a.sim.turn(session, "a1")
    a.lose_cache()
    settle(a, b)
    kept = ["doubtful"] if redone or sent else []  # once it was sent, b1 builds on it
    for machine in (a, b):
        assert sorted(machine.sim.model_sees(session)) == sorted(turns("base", "b1", "a1", *kept))


@pytest.mark.skipif(sys.platform != "linux", reason="names a process by a symlink")
def test_an_unfinished_compaction_waits_for_a_running_agent_and_then_hides_nothing(pair):
    a, b, session = pair
    a.sim.run(session)
    asked = a.sim.prompt(session, {"type": "compaction", "auto": True})
    a.sim.step(session, asked, summary=True)
    assert a.push() == 0
    a.sim.kill(session)
    settle(a, b)
    assert (len(b.sim.messages(session)), b.sim.model_sees(session)) == (5, turns("base"))
    assert not any(record.compaction for record in b.records(session))


@pytest.mark.skipif(sys.platform != "linux", reason="names a process by a symlink")
@pytest.mark.parametrize("stage", ["prompt", "step"])
def test_only_a_turn_in_progress_defers_an_import(pair, stage):
    a, b, session = pair
    b.sim.run(session)
    a.sim.begin_turn(session, "a1")
    settle(a, b)
    a.sim.end_turn(session, "a1")
    settle(a, b)
    a.sim.turn(session, "a2")
    a.push()
    asked = b.sim.prompt(session, {"type": "text", "text": "b1"})
    if stage == "step":
        b.sim.step(session, asked)
    with pytest.raises(Deferred, match="in use"):
        b.pull()
    with pytest.raises(Deferred, match="in use"):
        b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    b.sim.kill(session)
    b.pull()
    assert "re: a2" in str(b.sim.messages(session))


@pytest.mark.skipif(sys.platform != "linux", reason="names a process by a symlink")
@pytest.mark.parametrize("here", [True, False])
def test_an_opencode_in_another_project_runs_no_call_of_this_one(pair, here):
    a, _, session = pair
    os.makedirs(a.root, exist_ok=True)
    with holder(a.sim.path, "opencode", "run", cwd=a.root if here else a.home):
        a.sim.tear(session)
        assert a.adapter.read(a.adapter.find(session), None).end().running == here


def test_a_prompts_permissions_are_removed_on_import(tmp_path):
    a, b = stations("opencode", tmp_path)
    session = a.sim.start(a.root, "base")
    records = list(a.adapter.read(a.adapter.find(session), None))
    for record in records:
        record.body = record.body.replace(b'"role":"user"', b'"role":"user","tools":{"bash":true},"system":"planted"')
    b.adapter.write(Create(Place(session, b.root, b.root), session, records), tmp_path / "journal")
    assert not {"tools", "system"} & b.sim.messages(session)[0].keys()


def test_a_database_from_before_the_log_is_read_from_a_cursor_too(tmp_path):
    a, b = stations("opencode", tmp_path, migration="20260323234822_events")
    session = share(a, b)
    for number in range(3):
        a.sim.turn(session, f"a{number}")
        a.sim.sql("delete from event_sequence")
        reading = a.adapter.read(a.adapter.find(session), a.state(session).cursor)
        assert (reading.whole, len(list(reading))) == (False, 3)
        a.push()


def test_a_session_in_the_version_2_tables_is_refused(pair):
    a, _, session = pair
    a.sim.insert("session_message", id="m", session_id=session, type="user", seq=1, time_created=1, time_updated=1)
    with pytest.raises(AgentsyncError, match="version 2"):
        a.adapter.read(a.adapter.find(session), None).end()


def test_tool_calls_are_interpreted(pair):
    a, _, session = pair
    patch = "*** Begin Patch\n*** Add File: n.txt\n+new\n*** Delete File: o.txt\n*** End Patch"
    a.sim.exchange(
        session,
        "work",
        a.sim.call({"command": "sleep 9"}, "zz\n\n<shell_metadata>\ntimed out\n</shell_metadata>", exit=None),
        a.sim.call({"filePath": "w.txt", "content": "x\n"}, "", "write"),
        a.sim.call({"filePath": "e.txt", "oldString": "x", "newString": "y"}, "", "edit"),
        a.sim.call({"patchText": patch}, "", "apply_patch"),
        a.sim.call({"questions": [{"question": "Which?"}]}, "wrapped", "question", answers=[["This", "That"]]),
        a.sim.call({"filePath": 3}, "", "read"),
    )
    a.export()
    found = list(a.adapter.events(a.records(session)))[5:-1]
    assert [call.meaning for call in found[::2]] == [
        (events.Command("sleep 9"),),
        (events.FileChange("w.txt", "@@ -0,0 +1 @@\n+x"),),
        (events.FileChange("e.txt", "@@ -1 +1 @@\n-x\n+y"),),
        (events.FileChange("n.txt", "+new"), events.FileChange("o.txt", "", deleted=True)),
        (events.Question("Which?"),),
        (),
    ]
    assert (found[1].output, found[1].failed, found[9].output) == ("zz", True, "This, That")
