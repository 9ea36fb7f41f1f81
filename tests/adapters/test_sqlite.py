"""The mechanics that OpenCode and ZCode share, beyond the contract of every adapter."""

import itertools
import json
import os
import signal
import sqlite3
import sys
from contextlib import closing, nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from git_agentsync.adapters.common.records import FILES
from git_agentsync.adapters.sqlite import database
from git_agentsync.adapters.sqlite.format import get_side_paths
from git_agentsync.adapters.sqlite.writer import compute_positions
from git_agentsync.core import events
from git_agentsync.core.model import MAX_RECORD, Record
from git_agentsync.core.session import Create, Merge, Place
from git_agentsync.errors import AgentsyncError, Damaged, Deferred, NotInstalled
from git_agentsync.util import rawjson
from tests.support.helpers import settle, share, turns
from tests.support.simulators.sqlite import stations, text

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="names a process by a symlink")


@pytest.fixture(params=["opencode", "zcode"])
def agent(request):
    return request.param


@pytest.fixture
def pair(agent, tmp_path):
    a, b = stations(agent, tmp_path)
    return a, b, share(a, b)


@pytest.fixture
def pending(pair):
    """B has yet to import a turn of A's."""
    a, _, session = pair
    a.sim.turn(session, "a1")
    a.push()
    return pair


def plan_update(station, session):
    station.fetch()
    return station.plan(session)


def read_all_records(station, session):
    return list(station.adapter.read(station.adapter.find(session), None))


def assert_refused(station, failure, match, **options):
    before = station.sim.snapshot()
    with pytest.raises(failure, match=match):
        station.pull(**options)
    assert station.sim.snapshot() == before


def test_a_reading_is_one_snapshot_and_blocks_no_writer(pair):
    a, _, session = pair
    reading = a.adapter.read(a.adapter.find(session), None)
    assert next(reading).stream == "sessions"
    a.sim.turn(session, "meanwhile")
    assert not any(b"meanwhile" in record.body for record in reading)
    later = a.adapter.read(a.adapter.find(session), reading.end().cursor)
    assert [b"meanwhile" in record.body for record in later] == [True] * 3


def test_an_open_transaction_defers_a_write_and_no_read(pending, monkeypatch):
    _, b, session = pending
    monkeypatch.setattr(database, "BUSY_TIMEOUT", 0.01)
    with closing(sqlite3.connect(b.sim.path)) as agent:
        agent.execute("update session set title = 'not committed'")
        assert b.adapter.find(session).title != "not committed"
        assert_refused(b, Deferred, "locked")
    assert not (b.journals[-1].parent / "1").exists()
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_a_read_only_database_is_a_failure(pending):
    _, b, _ = pending
    with b.sim.path.open("r+b") as file:
        file.seek(18)
        file.write(b"\x03")  # A write version that SQLite does not know makes it read-only, even for root.
    assert_refused(b, AgentsyncError, "readonly")


def test_an_empty_or_foreign_file_is_left_as_it_is(agent, tmp_path):
    (a,) = stations(agent, tmp_path, 1)
    a.sim.path.write_bytes(b"")
    assert list(a.adapter.sessions(None)) == []
    with pytest.raises(NotInstalled):
        a.adapter.check()
    assert a.sim.path.read_bytes() == b""
    a.sim.path.write_bytes(b"not a database" * 100)
    with pytest.raises(AgentsyncError, match="cannot read"):
        a.adapter.sessions(None)


def test_a_turn_made_while_rows_are_prepared_defers_the_write(pending, tmp_path):
    _, b, session = pending
    update = plan_update(b, session)

    def interrupted(records):
        yield from records
        b.sim.turn(session, "b1")

    update.records = interrupted(update.records)
    with pytest.raises(Deferred, match="meanwhile"):
        b.adapter.write(update, tmp_path / "journal")
    assert b.sim.model_sees(session) == turns("base", "b1")
    assert not (tmp_path / "journal").exists()


def test_the_cursor_of_a_write_hides_no_turn_made_just_before_it(pending, tmp_path):
    _, b, session = pending
    b.sim.turn(session, "unsent")
    written = b.adapter.write(plan_update(b, session), tmp_path / "journal")
    assert any(b"unsent" in record.body for record in b.adapter.read(written.session, written.cursor))


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")  # xdist's thread holds no lock of the child's
@pytest.mark.parametrize("undoing", [False, True])
@pytest.mark.sample(1)
def test_a_kill_leaves_the_rows_as_before_or_complete(pending, tmp_path, undoing):
    _, b, session = pending
    b.sim.turn(session, "b1")
    b.export()
    adapter, outcomes = b.adapter, []
    unmerged, merged = turns("base", "b1"), turns("base", "a1", "b1")
    if undoing:
        b.pull()
    before = b.sim.snapshot()
    for survived in itertools.count(0, 3 if undoing else 7):
        if not (child := os.fork()):
            statements = itertools.count()

            def count(frame, event, called, statements=statements, survived=survived):
                if event == "c_return" and called.__name__ == "execute" and next(statements) == survived:
                    os.kill(os.getpid(), signal.SIGKILL)

            try:
                local, update = adapter.find(session), plan_update(b, session)
                sys.setprofile(count)
                adapter.rollback(local, b.journals[-1]) if undoing else adapter.write(update, tmp_path / str(survived))
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        outcomes.append(b.sim.snapshot() == before)
        if not (killed and outcomes[-1]):
            break
    assert len(outcomes) > 5 and not outcomes[-1]
    assert b.sim.model_sees(session) == (unmerged if undoing else merged)


def test_a_change_to_an_old_row_is_detected(pair):
    a, b, session = pair
    for number in range(4):
        a.sim.turn(session, f"later {number}")
    settle(a, b)
    message = a.sim.messages(session)[1]
    part = message["parts"][1]
    part["state"]["output"] = "amended"
    a.sim.now()
    a.sim.save_part(session, message["id"], part.pop("id"), part)
    settle(a, b)
    assert b.sim.messages(session)[1]["parts"][1]["state"]["output"] == "amended"


def test_rows_that_are_merely_missing_are_not_dropped_and_are_restored(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    settle(a, b)
    for message in b.sim.messages(session)[3:]:
        b.sim.sql("delete from message where id = ?", message["id"])
    settle(b, a)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "a1")


def test_a_step_interrupted_by_a_crash_is_kept_when_the_conversation_continues(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "crash")
    a.push()
    a.sim.kill(session)
    b.sim.turn(session, "b1")
    settle(a, b)
    a.sim.turn(session, "a1")
    settle(a, b)
    for machine in (a, b):
        calls = [
            part for message in machine.sim.messages(session) for part in message["parts"] if part["type"] == "tool"
        ]
        assert [call["state"]["input"]["command"] for call in calls if call["state"]["status"] == "running"] == [
            "git push"
        ]
        machine.lose_cache()
        assert machine.push() == 0


def test_a_step_that_was_sent_twice_arrives_in_its_last_version(agent, tmp_path):
    a, b = stations(agent, tmp_path)
    session = a.sim.start(a.root, "base")
    a.sim.begin_turn(session, "push it")
    a.push()
    a.sim.end_turn(session, "push it")
    settle(a, b)
    assert [m["parts"] for m in b.sim.messages(session)] == [m["parts"] for m in a.sim.messages(session)]


def list_commands(station, session):
    parts = (part for message in station.sim.messages(session) for part in message["parts"])
    return [part["state"]["input"]["command"] for part in parts if part["type"] == "tool"]


def read_end(station, session, cursor=None):
    return station.adapter.read(station.adapter.find(session), cursor).end()


@linux_only
@pytest.mark.parametrize("delegated", [False, True])
def test_a_call_is_withheld_only_while_its_agent_runs(pair, delegated):
    a, b, session = pair
    worker = a.sim.start(a.root, "delegated", parent=session) if delegated else session
    if delegated:
        a.sim.run(session)
    a.sim.begin_turn(worker, "push it")
    settle(a, b)
    assert read_end(a, session).running and list_commands(b, worker)[1:] == ["git status"]
    a.sim.kill(worker)
    a.sim.kill(session)
    settle(a, b)
    assert not read_end(a, session).running and list_commands(b, worker)[1:] == ["git status", "git push"]
    b.sim.turn(worker, "b1")
    settle(b, a)
    for machine in (a, b):
        assert machine.sim.model_sees(worker)[2:] == ["push it", *turns("b1")]
        machine.lose_cache()
        assert machine.push() == 0


def test_an_agent_that_was_started_after_a_call_is_not_running_it(agent, tmp_path):
    a, b = stations(agent, tmp_path)
    a.sim.clock_offset = -600
    session = a.sim.start(a.root, "base")
    a.sim.begin_turn(session, "push it")
    settle(a, b)
    assert list_commands(b, session) == ["echo base", "git status", "git push"]
    a.sim.kill(session)


@pytest.mark.parametrize("table", ["message", "part"])
def test_a_row_that_is_not_json_is_reported_drops_nothing_and_is_restored(pair, table):
    a, b, session = pair
    for number in range(3):
        a.sim.turn(session, f"a{number}")
    settle(a, b)
    broken = a.sim.messages(session)[2]
    row_id = broken["id"] if table == "message" else broken["parts"][1]["id"]
    a.sim.sql(f"""update {table} set data = '{{"type":' where id = ?""", row_id)
    first = read_end(a, session)
    a.sim.turn(session, "a3")
    for end in (first, read_end(a, session, first.cursor)):
        assert [error.cause for error in end.skipped] == [f"its message {broken['id']} is not valid JSON"]
    a.lose_cache()
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "a0", "a1", "a2", "a3")
    assert read_end(a, session, first.cursor).skipped == []


def test_invalid_values_in_one_session_leave_the_listing_complete(pair):
    a, _, session = pair
    invalid = a.sim.start(a.root, "odd")
    a.sim.sql("update session set title = x'ff', time_updated = 'soon', revert = x'00' where id = ?", invalid)
    a.sim.sql("update session set directory = x'fe' where id = ?", a.sim.start(a.root, "nowhere"))
    assert {item.id: item.title for item in a.adapter.sessions([a.root])}.keys() == {session, invalid}
    assert len(a.adapter.sessions(None)) == 3


def test_a_session_on_a_damaged_page_is_listed_and_blocks_no_other_session(pair):
    a, _, session = pair
    damaged = a.sim.start(a.root, "damaged")
    a.sim.turn(damaged, "long", output="#" * 50_000)
    a.sim.sql("pragma wal_checkpoint(truncate)")
    data = a.sim.path.read_bytes()
    page = data.index(b"#" * 4000) // 4096 * 4096
    a.sim.path.write_bytes(data[:page] + b"\xff" * 4 + data[page + 4 :])  # the number of the next page
    assert {item.id for item in a.adapter.sessions([a.root])} == {session, damaged}
    with pytest.raises(AgentsyncError, match="malformed"):
        read_all_records(a, damaged)
    assert [record.stream for record in read_all_records(a, session)].count("messages") == 3


def test_digests_are_those_of_the_first_release(agent, tmp_path):
    (a,) = stations(agent, tmp_path, 1)
    session, times = a.sim.create(a.root), {"time_created": 1, "time_updated": 1}
    data = '{"role":"assistant","time":{"completed":1},"cost":0.00001234,"finish":"stop"}'
    a.sim.insert("message", id="m", session_id=session, data=data, **times)
    a.sim.insert("part", id="p", message_id="m", session_id=session, data=text("数\n\ud83d", b=1, a=2), **times)
    assert read_all_records(a, session)[-1].digest == "fae253b70bfc4d6bf50bbde6"


def respace(station, table, **options):
    for row in station.sim.sql(f"select id, data from {table}"):
        station.sim.sql(
            f"update {table} set data = ? where id = ?", json.dumps(json.loads(row["data"]), **options), row["id"]
        )
    station.lose_cache()


@pytest.mark.parametrize("indent", [None, "\t"])
def test_rows_that_are_written_again_in_another_form_are_the_same_records(pair, indent):
    a, b, session = pair
    a.sim.turn(session, "café 数")
    settle(a, b)
    respace(a, "message", indent=indent, sort_keys=True)
    respace(a, "part", indent=indent)
    assert a.push() == 0
    assert all(
        b"\n" not in record.body and rawjson.loads(record.body) is not None for record in read_all_records(a, session)
    )
    respace(a, "part", sort_keys=True)
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "café 数")


@pytest.mark.parametrize(
    ("title", "parts", "expected"),
    [
        (None, [text("<system-reminder>A file is open</system-reminder>", synthetic=True), text("fix it")], "fix it"),
        (None, [text("<ide_opened_file>a.py</ide_opened_file>\nfix it")], "fix it"),
        (" ", [text("fix it")], "fix it"),
        ("Mine", [text("fix it")], "Mine"),
        ("", [], None),
    ],
)
def test_a_title_is_no_placeholder_or_preamble_and_never_empty(agent, tmp_path, title, parts, expected):
    (a,) = stations(agent, tmp_path, 1)
    session = a.sim.create(a.root)
    a.sim.prompt(session, *parts)
    if title is not None:
        a.sim.rename(session, title)
    assert a.adapter.find(session).title == (expected or session)


def test_a_session_reports_its_creation_time_and_fork_parent(pair):
    a, _, session = pair
    other, fork = a.sim.start(a.root, "other"), a.sim.fork(session)
    listed = {item.id: item for item in a.adapter.sessions([a.root])}
    assert [listed[item].forked_from for item in (session, other, fork)] == ["", "", session]
    assert listed[fork].created == a.sim.session(fork)["time_created"]


@pytest.mark.skipif(sys.platform == "win32", reason="makes a link")
def test_a_session_opened_through_a_link_is_found(agent, tmp_path):
    (a,) = stations(agent, tmp_path, 1)
    os.makedirs(f"{a.root}/src", exist_ok=True)
    (tmp_path / "link").symlink_to(a.root)
    session = a.sim.start(str(tmp_path / "link/src"), "base")
    assert [item.id for item in a.adapter.sessions([a.root])] == [session]


@pytest.mark.skipif(sys.platform == "win32", reason="makes a link")
@pytest.mark.parametrize("fault", ["linked", "oversized"])
def test_a_side_file_that_cannot_be_synced_is_reported_on_every_read_until_it_can(pair, tmp_path, fault):
    a, b, session = pair
    path = (
        a.adapter.dialect.data_directory / ("tool-output" if a.agent == "opencode" else f"agents/{session}") / "tool_x"
    )
    path.parent.mkdir(parents=True)
    (tmp_path / "secret").write_text("STAYS-BEHIND")
    if fault == "linked":
        path.symlink_to(tmp_path / "secret")
    else:
        path.touch()
        os.truncate(path, MAX_RECORD + 1)
    a.sim.exchange(session, "long", a.sim.call({}, "cut short", outputPath=str(path)))
    first = read_end(a, session)
    for end in (first, read_end(a, session, first.cursor)):
        assert [str(path) in error.cause for error in end.skipped] == [True]
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "long")
    path.unlink()
    path.write_text("whole")
    reading = a.adapter.read(a.adapter.find(session), first.cursor)
    assert ([record.body for record in reading], reading.end().skipped) == ([b'"whole"'], [])


LATER_WORK = {
    "turn": lambda sim, session: sim.turn(session, "later"),
    "sub-agent": lambda sim, session: sim.start("/anywhere", "later", parent=session),
    "title": lambda sim, session: sim.rename(session, "later"),
    "todo": lambda sim, session: sim.set_todos(session, "later"),
    "part": lambda sim, _: sim.sql("update part set time_updated = 1 where rowid = (select max(rowid) from part)"),
}


@pytest.mark.parametrize("work", LATER_WORK)
@pytest.mark.parametrize("created", [False, True])
def test_a_rollback_loses_nothing_written_since_the_import(agent, tmp_path, created, work):
    a, b = stations(agent, tmp_path)
    session = a.sim.start(a.root, "base") if created else share(a, b)
    a.sim.turn(session, "a1")
    a.sim.rename(session, "imported")
    a.sim.set_todos(session, "imported")
    settle(a, b)
    as_imported = b.adapter.find(session)
    LATER_WORK[work](b.sim, session)
    before = b.sim.snapshot()
    for local in (as_imported, b.adapter.find(session)):
        with pytest.raises(AgentsyncError, match="since that import"):
            b.adapter.rollback(local, b.journals[-1])
    assert b.sim.snapshot() == before


@pytest.mark.parametrize("continued", [False, True])
def test_a_journal_of_the_first_release_is_rolled_back_unless_the_session_changed_after_the_check(pair, continued):
    _, b, session = pair
    with closing(sqlite3.connect(b.journals[-1] / "rows.sqlite")) as db:
        for (name,) in db.execute(
            "select name from sqlite_master where name glob 'set_*' or name glob 'known_*'"
        ).fetchall():
            db.execute(f"drop table {name}")
    checked = b.adapter.find(session)
    if continued:
        b.sim.turn(session, "b1")
    with pytest.raises(AgentsyncError, match="since that import") if continued else nullcontext():
        b.adapter.rollback(checked, b.journals[-1])
    assert b.sim.listed(b.root) == ([session] if continued else [])


def test_the_journal_is_on_disk_before_a_row_changes(pending, tmp_path, monkeypatch):
    _, b, session = pending
    before, synced = b.sim.snapshot(), {}
    monkeypatch.setattr(os, "fsync", lambda file: synced.update({os.fstat(file).st_ino: b.sim.snapshot() == before}))
    b.adapter.write(plan_update(b, session), tmp_path / "journal")
    assert synced[(tmp_path / "journal/rows.sqlite").stat().st_ino]
    assert b.sim.snapshot() != before


def test_sub_agents_and_todo_lists_are_synced(pair):
    a, b, session = pair
    child = a.sim.start(a.root, "delegated", parent=session)
    grandchild = a.sim.start(a.root, "delegated again", parent=child)
    a.sim.set_todos(session, "one", "two")
    a.sim.set_todos(child, "three")
    settle(a, b)
    a.sim.turn(grandchild, "more")
    a.sim.set_todos(session, "two")
    settle(a, b)
    assert list(a.hub) == b.sim.listed(b.root) == [session]
    assert b.adapter.find(child) is None
    assert (b.sim.session(grandchild)["parent_id"], b.sim.session(child)["directory"]) == (
        child,
        b.sim.session(session)["directory"],
    )
    assert b.sim.model_sees(grandchild) == turns("delegated again", "more")
    assert (b.sim.todos(session), b.sim.todos(child)) == (["two"], ["three"])
    assert not b.sim.has_full_access(child)
    assert [e.text for e in b.adapter.events(b.records(session)) if isinstance(e, events.Prompt)] == ["base"]


def test_a_copy_shares_no_id_with_its_source(pair):
    a, _, session = pair
    child = a.sim.start(a.root, "delegated", parent=session)
    a.sim.exchange(session, "task", a.sim.call({"messageId": "as typed"}, "done", "task", sessionId=child))
    a.sim.compact(session, "summary")
    a.export()
    copy = a.adapter.new_id(bytes(16))
    a.copy(session, copy)
    messages = a.sim.messages(copy)
    (copied_child,) = a.sim.sql("select id from session where parent_id = ?", copy)
    assert {message["parentID"] for message in messages if "parentID" in message} <= {m["id"] for m in messages}
    assert messages[4]["parts"][1]["state"]["metadata"] == {"sessionId": copied_child["id"]}
    assert messages[4]["parts"][1]["state"]["input"] == {"messageId": "as typed"}
    assert a.sim.model_sees(copy) == a.sim.model_sees(session) == ["summary"]
    assert a.sim.model_sees(copied_child["id"]) == a.sim.model_sees(child) == turns("delegated")


def test_a_full_write_with_nothing_new_changes_nothing(pair, tmp_path):
    a, b, session = pair
    for machine in (a, b):
        machine.sim.compact(session, f"summary of {machine.home.name}")
        machine.sim.set_todos(session, machine.home.name)
        machine.sim.turn(session, machine.home.name)
    settle(a, b)
    assert any("compacted on two machines" in note for note in a.notes + b.notes)
    for machine in (a, b):
        before, update = machine.sim.snapshot(), plan_update(machine, session)
        update = Merge(update.place, session, machine.records(session), update.local, updated=update.updated)
        assert machine.adapter.write(update, tmp_path / "journal").session.change_token == update.local.change_token
        assert machine.sim.snapshot() == before
        assert not (tmp_path / "journal").exists()


def test_preview_counts_rows_by_table_and_rollback_restores_removed_ones(pair):
    a, b, session = pair
    a.sim.turn(session, "mistake")
    settle(a, b)
    a.sim.rewind(session, "a1")
    a.sim.set_todos(session, "one")
    a.push()
    before = b.sim.snapshot()
    b.pull()
    assert sorted(b.adapter.preview(b.journals[-1])) == [
        "message: 3 rows added, 3 rows removed",
        "part: 5 rows added, 5 rows removed",
        "session: 1 row changed",
        "todo: 1 row added",
    ]
    b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.sim.snapshot() == before


@pytest.mark.parametrize("table", ["session", "message", "part"])
def test_an_id_never_overwrites_another_sessions_rows(pair, table):
    a, b, session = pair
    own = b.sim.start("/another/project", "own")
    child = a.sim.start(a.root, "delegated", parent=session)
    theirs, ours = {"session": child}, {"session": own}
    for ids, message in ((theirs, a.sim.messages(child)[0]), (ours, b.sim.messages(own)[0])):
        ids.update(message=message["id"], part=message["parts"][0]["id"])
    a.push()
    a.hub[session] = {
        name: plaintext.replace(theirs[table].encode(), ours[table].encode())
        for name, plaintext in a.hub[session].items()
    }
    assert_refused(b, AgentsyncError, "belongs to another session")


@pytest.mark.parametrize(
    "record",
    [
        Record(FILES, "../outside", b'"x"'),
        Record(FILES, "auth.json", b'"x"'),
        Record(FILES, "db/db.sqlite", b'"x"'),
        Record("messages", "m", b"[]"),
        Record("messages", "m", b'[{"row":{}},\t{"role":"user"}]'),
        Record("messages", "m", b'[{"row":{"time_created":1,"time_updated":1},"session":"other"},\t{}]'),
        Record("messages", "m", b'[{"row":{"time_created":1,"time_updated":1,"x); drop table part; --":1}},\t{}]'),
        Record("sessions", "../child", b'{"row":{}}'),
        Record("labels", "todos/main", b"[1]"),
        Record("labels", "title", b'{"permission":"all"}'),
    ],
)
def test_a_malformed_record_is_refused_atomically(pending, tmp_path, record):
    _, b, session = pending
    before, files, update = b.sim.snapshot(), set(tmp_path.rglob("*")), plan_update(b, session)
    update.records = [*update.records, record]
    with pytest.raises(AgentsyncError):
        b.adapter.write(update, tmp_path / "journal")
    assert b.sim.snapshot() == before
    assert {path for path in tmp_path.rglob("*") if not path.name.endswith(("-wal", "-shm"))} <= files


def test_unknown_records_and_session_columns_are_not_applied(agent, tmp_path):
    a, b = stations(agent, tmp_path)
    session = a.sim.start(a.root, "base")
    first, *rest = read_all_records(a, session)
    first.body = first.body.replace(b'{"slug"', b'{"permission":"\\"allow\\" yolo","slug"')
    place = Place(session, b.root, b.root)
    with pytest.raises(Damaged):
        b.adapter.write(Create(place, session, rest), tmp_path / "journal")
    unknown = [Record("future", "x", b"1"), Record("labels", "future", b"1")]
    b.adapter.write(Create(place, session, [first, *unknown, *rest]), tmp_path / "journal")
    assert b.sim.model_sees(session) == turns("base")
    assert not b.sim.has_full_access(session)


def test_columns_that_lose_nothing_pass_schema_validation(pair):
    a, b, session = pair
    a.sim.sql("alter table part add unused text")
    a.sim.sql("alter table part add flag integer not null default 0")
    a.sim.sql("alter table session add token text default 'STAYS-BEHIND'")
    b.sim.sql("alter table message add colour text not null default 'red'")
    for machine in (a, b):
        machine.sim.sql("alter table message add shared text")
    a.sim.turn(session, "a1")
    a.sim.sql("update message set shared = 'kept'")
    settle(a, b)
    assert b.sim.sql("select count(*) as n from message where shared = 'kept'") == [{"n": 3}]
    assert not any("migration" in note for note in b.notes)


def test_a_value_for_an_unknown_column_needs_force(pair):
    a, b, session = pair
    a.sim.sql("alter table part add extra text")
    a.sim.turn(session, "a1")
    a.sim.sql("update part set extra = 'value'")
    a.push()
    assert_refused(b, AgentsyncError, r"at migration \d+, and the session comes from migration \d+: .* part\.extra")
    b.pull(force_schema=True)
    assert b.sim.model_sees(session) == turns("base", "a1")
    assert "part.extra" in b.notes[-1]
    b.lose_cache()
    assert b.push() == 0


def test_a_required_column_that_we_cannot_fill_needs_force(agent, tmp_path):
    a, b = stations(agent, tmp_path)
    b.sim.sql("alter table message add owner text not null")
    session = a.sim.start(a.root, "base")
    a.push()
    with pytest.raises(AgentsyncError, match=r"message\.owner"):
        b.adapter.check()
    assert_refused(b, AgentsyncError, r"message\.owner")
    b.pull(force_schema=True)
    assert b.sim.model_sees(session) == turns("base")


def test_force_does_not_waive_essential_columns(pending):
    _, b, _ = pending
    b.sim.sql("alter table todo rename column content to words")
    assert_refused(b, AgentsyncError, "no such column: content", force_schema=True)


@pytest.mark.parametrize(
    ("stored", "root"),
    [("c:/DEV/Äpp/src/", "C:\\dev\\äpp"), ("/Users/me/cafe\u0301", "/Users/me/café"), ("/x/100%_a/b", "/x/100%_a/")],
)
def test_every_spelling_of_a_directory_is_found(agent, tmp_path, stored, root):
    (a,) = stations(agent, tmp_path, 1)
    session = a.sim.start(stored, "base")
    a.sim.start(root.rstrip("/") + "x", "neighbour")
    (found,) = a.adapter.sessions(["/elsewhere", root])
    assert found.id == session and found.size > 0
    assert list(a.adapter.sessions([])) == []
    assert len(a.adapter.sessions(None)) == 2


def test_store_paths_change_their_spelling_with_the_system():
    windows, posix = "C:\\Users\\我\\.zcode\\cli", "/home/me/.zcode/cli"
    there = rawjson.dumps(f"See {windows}\\artifacts\\s\\a.txt. Not {windows}\\db\\x")
    here = get_side_paths(windows, ("artifacts",)).relocate(there, posix)
    assert rawjson.loads(here) == f"See {posix}/artifacts/s/a.txt. Not {windows}\\db\\x"
    assert get_side_paths(posix, ("artifacts",)).relocate(here, windows) == there


@given(st.dictionaries(st.text("abcdefg", min_size=1, max_size=1), st.integers(0, 30)), st.data())
def test_positions_increase_along_the_order_and_stay_below_the_upper_bound(positions, data):
    positions = {name: time * 10 + number for number, (name, time) in enumerate(positions.items())}
    stored = sorted(positions, key=positions.get)
    order = [*data.draw(st.permutations(stored)), "new"]
    positions["new"] = data.draw(st.integers(0, 400))
    final = positions | compute_positions(stored, order, positions, 200)
    times = [final[name] for name in order]
    assert times == sorted(set(times)) and times[-1] < 200
    assert compute_positions(order, order, final, 200) == {}


def test_between_the_writes_of_a_batch_the_agent_can_write_and_migrate(pending, tmp_path):
    a, b, session = pending
    adapter = b.adapter
    adapter.write(plan_update(b, session), tmp_path / "first")
    assert adapter.find(session)
    b.sim.turn(session, "b1")
    assert adapter.find(session).change_token == b.adapter.find(session).change_token
    b.sim.sql("alter table part drop column time_updated")
    with pytest.raises(AgentsyncError, match=r"has no part\.time_updated"):
        adapter.write(Create(Place("copy", b.root, b.root), session, read_all_records(a, session)), tmp_path / "second")


def test_the_end_of_a_batch_closes_the_database(pending, tmp_path):
    _, b, session = pending
    adapter = b.adapter
    adapter.write(plan_update(b, session), tmp_path / "journal")
    adapter.index([])
    with closing(sqlite3.connect(b.sim.path, timeout=0)) as db:
        assert db.execute("pragma journal_mode = delete").fetchone() == ("delete",)
    assert b.sim.model_sees(session) == turns("base", "a1")
