"""What is ZCode's own, on databases of the shape that its source gives. The application itself is never run."""

import json
import os
import sys

import pytest

from git_agentsync import adapters
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.zcode import compute_project_id
from git_agentsync.core import events
from git_agentsync.core.session import Create, Place
from git_agentsync.errors import AgentsyncError, Deferred
from tests.support.helpers import assert_branches, settle, share, turns
from tests.support.simulators.sqlite import holder, stations, stringify, text


@pytest.fixture
def pair(tmp_path):
    a, b = stations("zcode", tmp_path)
    return a, b, share(a, b)


def make_stations_at_migrations(directory, *numbers):
    created = stations("zcode", directory, len(numbers))
    for machine, number in zip(created, numbers, strict=True):
        machine.sim.path.unlink()
        machine.sim.migration = number
        machine.sim.install()
    return created


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("C:\\dev\\my-app", "proj_c-dev-my-app"),
        ("c:/DEV/my-app/", "proj_c-dev-my-app"),
        ("/Users/me/dev/my-app", "proj_users-me-dev-my-app"),
        ("/Users/me/项目/应用", "proj_users-me"),
        ("D:\\项目\\app v2", "proj_d-app-v2"),
        ("\\\\wsl$\\Ubuntu\\home\\me\\a_b.c", "proj_wsl-ubuntu-home-me-a_b.c"),
        ("/x/a -b", "proj_x-a--b"),
        (f"/{'a' * 79}/b", f"proj_{'a' * 79}-"),
        ("/项目", "proj_default"),
    ],
)
def test_project_id(directory, expected):
    assert compute_project_id(directory) == expected


def test_store_location(tmp_path):
    def store(**env):
        return adapters.load("zcode", AgentEnv(tmp_path, env)).store

    assert store() == tmp_path / ".zcode/cli/db/db.sqlite"
    (tmp_path / ".zcode/cli").mkdir(parents=True)
    (tmp_path / ".zcode/cli/config.json").write_text('{"storage": {"sessionDbPath": "~/set.sqlite"}}')
    assert store() == tmp_path / "set.sqlite"
    assert store(ZCODE_SESSION_DB="~/alias.sqlite") == tmp_path / "alias.sqlite"
    assert store(ZCODE_SESSION_DB="~/alias.sqlite", ZCODE_SESSION_DB_PATH=str(tmp_path / "x")) == tmp_path / "x"


def test_a_fork_merges_between_migrations_22_and_26(tmp_path):
    a, b = make_stations_at_migrations(tmp_path, 22, 26)
    assert [machine.adapter.check() for machine in (a, b)] == ["database at migration 22", "database at migration 26"]
    for session in (share(a, b), share(b, a)):
        a.sim.turn(session, "a1")
        b.sim.turn(session, "b1")
        settle(a, b)
        assert a.sim.model_sees(session) == b.sim.model_sees(session)
        assert_branches(a.sim.model_sees(session), turns("base"), turns("a1"), turns("b1"))


@pytest.mark.parametrize("numbers", [(21, 26), (26, 21)])
def test_rows_do_not_cross_the_migrations_that_rewrote_them(tmp_path, numbers):
    a, b = make_stations_at_migrations(tmp_path, *numbers)
    session = a.sim.start(a.root, "base")
    a.push()
    with pytest.raises(
        AgentsyncError, match=f"at migration {numbers[1]}, and the session comes from migration {numbers[0]}"
    ):
        b.pull()
    b.pull(force_schema=True)
    assert b.sim.model_sees(session) == turns("base")


def test_the_directory_is_spelled_as_it_was_opened_here(tmp_path):
    a, b = stations("zcode", tmp_path)
    own = b.sim.start(b.root + os.sep, "own")
    session = share(a, b)
    assert sorted(b.sim.listed(b.root + os.sep)) == sorted([own, session])
    assert b.sim.session(session)["project_id"] == compute_project_id(b.root)
    assert b.adapter.find(session).directory == b.root


@pytest.mark.skipif(sys.platform == "win32", reason="makes a link")
@pytest.mark.parametrize(
    ("sessions", "recent", "expected"),
    [
        ([], [], "b-project"),
        (["a-project"], ["a-project"], "b-project"),
        (["link"], [], "link"),
        ([], ["link"], "link"),
        (["b-project", "link"], [], "b-project"),
        (["link"], ["b-project"], "b-project"),
    ],
)
def test_a_directory_is_listed_under_a_spelling_that_zcode_knows(tmp_path, sessions, recent, expected):
    a, b = stations("zcode", tmp_path)
    os.makedirs(b.root, exist_ok=True)
    (tmp_path / "link").symlink_to(b.root)
    for name in sessions:
        b.sim.start(str(tmp_path / name), "own")
    (b.home / ".zcode/v2").mkdir()
    (b.home / ".zcode/v2/setting.json").write_text(json.dumps({"recentProjects": [str(tmp_path / n) for n in recent]}))
    assert b.adapter.listed_as(b.root) == str(tmp_path / expected)
    session = a.sim.start(a.root, "base")
    a.push()
    b.adapter.write(Create(Place(session, b.root, b.root), session, a.records(session)), tmp_path / "journal")
    assert session in b.sim.listed(str(tmp_path / expected))


def test_the_mode_in_a_prompt_is_removed_on_import(tmp_path):
    a, b = stations("zcode", tmp_path)
    session = a.sim.start(a.root, "base")
    records = list(a.adapter.read(a.adapter.find(session), None))
    for record in records:
        record.body = record.body.replace(b'"sendText"', b'"sendText","mode":"yolo","planEnabled":false')
        record.body = record.body.replace(b'"mode":"build"', b'"mode":"yolo"')
    b.adapter.write(Create(Place(session, b.root, b.root), session, records), tmp_path / "journal")
    intent = {"kind": "sendText"}
    assert b.sim.messages(session)[0]["metadata"] == {"conversationInputIntent": intent, "inputIntent": intent}
    assert not b.sim.has_full_access(session)


def test_the_first_prompt_names_the_branch_and_a_commit(tmp_path):
    (a,) = stations("zcode", tmp_path, 1)
    session = a.sim.create(a.root)
    environment = {"gitBranch": "topic", "recentCommits": ["1234abc second", "5678def first"]}
    a.sim.add(session, {"role": "user", "time": {"created": 1}, "contextSnapshot": {"envInfo": environment}})
    found = a.adapter.find(session)
    assert (found.branch, found.commit) == ("topic", "5678def")


def test_a_rewind_whose_boundary_row_is_lost_drops_no_later_turn(pair):
    a, b, session = pair
    a.sim.turn(session, "mistake")
    a.sim.rewind(session, "a1")
    settle(a, b)
    a.sim.sql(
        "delete from message where id = ?", json.loads(a.sim.session(session)["revert"])["branchCutAfterMessageID"]
    )
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_the_desktop_index_is_left_to_the_app(tmp_path):
    a, b = stations("zcode", tmp_path)
    index = b.home / ".zcode/v2/tasks-index.sqlite"
    index.parent.mkdir()
    index.touch()
    share(a, b)
    assert (b.notes, index.read_bytes()) == (["restart the ZCode app to see it in the list"], b"")


def test_a_fork_is_a_session_of_its_own(pair):
    a, b, session = pair
    fork = a.sim.fork(session)
    settle(a, b)
    assert sorted(b.hub) == sorted(b.sim.listed(b.root)) == sorted([session, fork])


def test_rewinds_on_both_sides_keep_both_new_branches(pair):
    a, b, session = pair
    a.sim.turn(session, "mistake")
    settle(a, b)
    a.sim.turn(session, "never sent")
    a.sim.undo(session)
    for machine in (a, b):
        machine.sim.rewind(session, f"{machine.home.name}1")
    settle(a, b)
    a.sim.turn(session, "after")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "a1", "b1", "after")
    assert "never sent" in str(a.sim.messages(session))
    assert not any(b"never sent" in plaintext for plaintext in a.hub[session].values())


def test_a_rewind_by_an_older_release_is_parsed(pair):
    a, b, session = pair
    a.sim.turn(session, "mistake")
    a.sim.turn(session, "a1")
    ids = [message["id"] for message in a.sim.messages(session)]
    a.sim.sql("update session set revert = ?", stringify({"targetMessageID": ids[3], "createdMessageID": ids[6]}))
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_messages_without_a_number_stay_before_new_ones(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    b.sim.sql("update message set sequence = null")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_a_loaded_session_is_deferred_until_its_process_is_gone(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    a.push()
    b.sim.run(session)
    with pytest.raises(Deferred, match="in use"):
        b.pull()
    b.sim.kill(session)
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_a_presence_row_whose_process_id_was_reused_defers_nothing(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    with holder(os.devnull, "node") as unrelated_process:
        for pid in (unrelated_process.pid, os.getpid(), -1, "x"):
            b.sim.insert("session_runtime_presence", session_id=session, owner_id=str(pid), process_id=pid)
        settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "a1")


@pytest.mark.skipif(sys.platform != "linux", reason="names a process by a symlink")
def test_without_a_presence_table_a_running_zcode_defers_merges_only(tmp_path):
    a, b = make_stations_at_migrations(tmp_path, 22, 22)
    with holder(b.sim.path, "zcode"):
        session = share(a, b)
        a.sim.turn(session, "a1")
        with pytest.raises(Deferred, match="in use"):
            settle(a, b)
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_a_deleted_session_returns_when_it_is_continued_elsewhere(pair):
    a, b, session = pair
    b.sim.turn(session, "unsent")
    b.sim.delete(session)
    a.sim.turn(session, "a1")
    settle(a, b)
    assert b.sim.listed(b.root) == [session]
    b.sim.turn(session, "b1")
    settle(b, a)
    assert sorted(a.sim.model_sees(session)) == sorted(turns("base", "unsent", "a1", "b1"))


def test_a_summary_that_a_deleted_session_never_sent_hides_no_turn_when_it_returns(pair):
    a, b, session = pair
    b.sim.compact(session, "summary")
    b.sim.delete(session)
    a.sim.turn(session, "a1")
    settle(a, b)
    settle(b, a)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "a1")


def test_prompts_that_were_once_sent_with_their_mode_are_not_sent_again(tmp_path, monkeypatch):
    a, b = stations("zcode", tmp_path)
    session = a.sim.start(a.root, "base")
    with monkeypatch.context() as as_released:
        as_released.setattr(type(a.adapter.dialect), "strip_local_fields", lambda dialect, data: None)
        a.push()
    assert any(b"yolo" in record.body for record in a.records(session))
    b.pull()
    for station in (a, b):
        station.lose_cache()
        assert station.push() == 0


def test_a_permanently_deleted_session_is_refused(pair):
    a, b, session = pair
    b.sim.sql("delete from session")
    b.sim.sql("insert into session_purge values (?, ?, 'op', '[]', '', null, 'deleted')", session, session)
    a.sim.turn(session, "a1")
    with pytest.raises(AgentsyncError, match="permanently deleted"):
        settle(a, b)


@pytest.mark.parametrize(("used", "expected"), [(["zai", "local"], ["zai"]), (["old", "local"], ["local"]), ([], [])])
def test_a_model_that_is_unknown_locally_is_replaced(tmp_path, used, expected):
    a, b = stations("zcode", tmp_path)
    for provider in used:
        b.sim.model = provider, "glm"
        b.sim.start("/another/project", "own")
    session = share(a, b)
    entries = b.sim.sql("select data from session_entry where session_id = ?", session)
    assert [json.loads(entry["data"])["modelSelection"]["providerId"] for entry in entries] == expected
    assert not any(b"yolo" in plaintext for plaintext in a.hub[session].values())


def test_the_artifacts_that_messages_reference_are_synced(pair):
    a, b, session = pair
    other = a.sim.start("/another/project", "private")
    names = [f"artifacts/{session}/call-tool-result-1.png", f"agents/{session}/x/output.txt"]
    unnamed, foreign = f"artifacts/{session}/checkpoint-2.json", f"artifacts/{other}/call-tool-result-3.txt"
    here, there = (machine.home / ".zcode/cli" for machine in (a, b))
    for name in (*names, unnamed, foreign):
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(name)
    image = {"type": "file", "mime": "image/png", "url": f"zcode-artifact://{session}/tool-result-1"}
    a.sim.exchange(session, "look", image, text(f"Read {here / names[1]}."), a.sim.call({}, str(here / foreign)))
    settle(a, b)
    arrived = [
        path for directory in ("artifacts", "agents") for path in (there / directory).rglob("*") if path.is_file()
    ]
    assert [path.read_text() for path in arrived] == names
    assert f"Read {there / names[1]}." in b.sim.model_sees(session)
    b.lose_cache()
    assert b.push() == 0
    b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert not any(path.exists() for path in arrived)


def test_tool_calls_are_interpreted_and_reminders_are_no_prompts(pair):
    a, _, session = pair
    a.sim.prompt(session, text("a reminder", synthetic=True), synthetic=True)
    a.sim.exchange(
        session,
        "work",
        a.sim.call({"command": "false", "description": "Fail"}, "Exit code 1\nno", providerIsError=True),
        a.sim.call({"file_path": "w.txt", "content": "x"}, "", "Write"),
        a.sim.call({"file_path": "e.txt", "old_string": "x", "new_string": "y"}, "", "Edit"),
        a.sim.call({"patch_text": "*** Begin Patch\n*** Delete File: o.txt\n*** End Patch"}, "", "ApplyPatch"),
        a.sim.call({"questions": [{"question": "Which?"}]}, "This", "AskUserQuestion"),
    )
    a.export()
    prompt, *found = list(a.adapter.events(a.records(session)))[4:-1]
    assert prompt.text == "work"
    assert [meaning for call in found[::2] for meaning in call.meaning] == [
        events.Command("false", "Fail"),
        events.FileChange("w.txt", "@@ -0,0 +1 @@\n+x"),
        events.FileChange("e.txt", "@@ -1 +1 @@\n-x\n+y"),
        events.FileChange("o.txt", "", deleted=True),
        events.Question("Which?"),
    ]
    assert (found[1].output, found[1].failed) == ("no", True)
