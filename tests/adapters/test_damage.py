"""Damage to one machine's store never shrinks another's session, and an unknown layout is never passed over."""

import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing, nullcontext, suppress

import pytest

from git_agentsync.errors import AgentsyncError, UnknownLayout
from tests.support.helpers import settle, share, turns
from tests.support.simulators import pi

LOG_AGENTS = ["claude-code", "codex", "copilot-cli", "gemini-cli", "pi", "qwen-code"]
DATABASE_AGENTS = ["kilo", "opencode", "zcode"]
FOREIGN_LINE = b'{"type":"wrapper_marker","owner":"wrapper"}\n'
MUTATIONS = {
    "delete": lambda lines, index: [*lines[:index], *lines[index + 1 :]],
    "corrupt": lambda lines, index: [*lines[:index], b"#" + lines[index][1:], *lines[index + 1 :]],
    "repeat": lambda lines, index: [*lines, lines[index]],
    "insert": lambda lines, index: [*lines[: index + 1], FOREIGN_LINE * 40, *lines[index + 1 :]],
    "truncate": lambda lines, index: lines[: index + 1],
}


def mutate_log(path, mutation, index):
    path.write_bytes(b"".join(MUTATIONS[mutation](path.read_bytes().splitlines(keepends=True), index)))


def read_dropped(machine, session):
    """Return the records that a whole reading drops. A reading that fails exports nothing."""
    adapter = machine.adapter
    with suppress(AgentsyncError):
        return set(adapter.read(found, None).end().dropped) if (found := adapter.find(session)) else set()
    return set()


@pytest.mark.parametrize(("agent", "options"), [*((agent, {}) for agent in LOG_AGENTS), ("codex", {"legacy": True})])
def test_no_damaged_line_drops_more_than_the_rewind_did(station, options):
    a = station("a")
    session = a.sim.start(a.root, "base", **options)
    a.sim.turn(session, "mistake")
    a.export()
    path, exported = a.sim.path(session), {(record.stream, record.id) for record in a.records(session)}
    a.sim.rewind(session, "instead")
    content, rewound = path.read_bytes(), read_dropped(a, session)
    for mutation in MUTATIONS:
        for index in range(content.count(b"\n")):
            mutate_log(path, mutation, index)
            assert read_dropped(a, session) & exported <= rewound, (mutation, index)
            path.write_bytes(content)


@pytest.mark.parametrize("agent", ["pi"])
@pytest.mark.parametrize("damage", ["no id", "no parent", "stale parent", "repeated line"])
def test_a_branch_that_damage_caused_is_no_rewind(pair, damage):
    a, b, session = pair
    old_entry = a.sim.lines(session)[-1]
    a.sim.turn(session, "two")
    settle(a, b)
    line = {
        "no id": {"type": "wrapper_marker"},
        "no parent": {"type": "custom", "id": "marker"},
        "stale parent": {"type": "wrapper_marker", "id": "marker", "parentId": old_entry["id"]},
        "repeated line": old_entry,
    }[damage]
    a.sim.append(session, line)
    a.sim.chain(session, *pi.whole_turn("three"), leaf=line.get("id"))
    a.push()
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "two", "three")


@pytest.mark.parametrize("agent", ["copilot-cli"])
@pytest.mark.parametrize("damaged_text", [b"re: base", b"re: two"])
def test_a_rewind_does_not_drop_an_earlier_corrupt_line(pair, damaged_text):
    a, b, session = pair
    a.sim.turn(session, "two")
    a.sim.turn(session, "three")
    a.sim.turn(session, "mistake")
    settle(a, b)
    path = a.sim.path(session)
    path.write_bytes(path.read_bytes().replace(damaged_text, b'"'))
    a.sim.rewind(session, "instead")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "two", "three", "instead")


@pytest.mark.parametrize("agent", DATABASE_AGENTS)
@pytest.mark.parametrize(
    "statement",
    [
        "update part set data = '{' where message_id = ?",
        "update message set data = '{' where id = ?",
        "delete from message where id = ?",
    ],
)
def test_a_damaged_row_shrinks_no_other_copy(pair, statement):
    a, b, session = pair
    with closing(sqlite3.connect(a.sim.path)) as db, db:
        db.execute(statement, db.execute("select id from message order by time_created desc").fetchone())
    a.lose_cache()
    a.sim.rename(session, "renamed")
    a.push()
    b.pull()
    assert b.sim.model_sees(session) == turns("base")


@pytest.mark.parametrize("agent", DATABASE_AGENTS)
@pytest.mark.parametrize("has_cache", [True, False])
def test_a_deleted_part_is_restored_and_shrinks_no_other_copy(pair, has_cache):
    a, b, session = pair
    a.sim.sql("delete from part where data like '%re: base%'")
    if not has_cache:
        a.lose_cache()
    a.sim.turn(session, "two")
    settle(a, b)
    assert b.sim.model_sees(session) == a.sim.model_sees(session) == turns("base", "two")


@pytest.mark.parametrize("agent", ["opencode"])
@pytest.mark.parametrize("is_logged", [True, False])
def test_only_a_logged_removal_of_a_part_is_synced(pair, is_logged):
    a, b, session = pair
    message = a.sim.messages(session)[-1]
    a.sim.sql("delete from part where id = ?", part_id := message["parts"][-1]["id"])
    if is_logged:
        a.sim.log(session, "message.part.removed", messageID=message["id"], partID=part_id)
    a.sim.save_part(session, message["id"], a.sim.new_id("part"), {"type": "text", "text": "added"})
    settle(a, b)
    expected = ["base", "added"] if is_logged else [*turns("base"), "added"]
    assert b.sim.model_sees(session) == a.sim.model_sees(session) == expected


@pytest.mark.parametrize("agent", LOG_AGENTS + DATABASE_AGENTS)
@pytest.mark.parametrize("sync_state", ["stale", "updated", "lost"])
@pytest.mark.sample(9)
def test_a_compaction_of_a_truncated_copy_hides_no_lost_turn(station, sync_state):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "base")
    is_log = a.agent in LOG_AGENTS
    length = len(a.sim.path(session).read_bytes() if is_log else a.sim.messages(session))
    a.sim.turn(session, "lost")
    settle(a, b)
    if is_log:
        os.truncate(a.sim.path(session), length)
    else:
        for message in a.sim.messages(session)[length:]:
            a.sim.sql("delete from message where id = ?", message["id"])
    if sync_state == "updated":
        a.export()
    elif sync_state == "lost":
        a.lose_cache()
    a.sim.compact(session, "summary")
    a.sim.turn(session, "after")
    settle(a, b)
    for machine in (a, b):  # Claude Code's summary remains as an ordinary message
        assert [text for text in machine.sim.model_sees(session) if text != "summary"] == turns("base", "lost", "after")
    a.sim.compact(session, "complete summary")
    settle(a, b)
    assert b.sim.model_sees(session) == a.sim.model_sees(session)
    assert "base" not in b.sim.model_sees(session)


@pytest.mark.parametrize("agent", ["copilot-cli"])
def test_a_compaction_applies_if_only_a_bookkeeping_record_is_missing(pair):
    a, b, session = pair
    mutate_log(a.sim.path(session), "delete", [line["type"] for line in a.sim.lines(session)].index("skill.invoked"))
    a.sim.compact(session, "summary")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == ["summary"]


@pytest.mark.parametrize("agent", LOG_AGENTS)
@pytest.mark.parametrize("damage", ["first line", "every line"])
def test_a_damaged_session_is_found_and_listed(pair, damage):
    _, b, session = pair
    b.export()
    path = b.sim.path(session)
    path.write_bytes(b"#" + path.read_bytes() if damage == "first line" else b"garbage\n" * 3)
    with b.opened() as workspace:
        assert workspace.project.stores.find((b.agent, session)).session.id == session
        if damage == "first line":
            assert session in workspace.project.sessions(b.agent)


@pytest.mark.parametrize("agent", LOG_AGENTS + DATABASE_AGENTS)
def test_an_emptied_file_is_distinguished_from_a_deleted_session(station):
    a = station("a")
    deleted, emptied = a.sim.start(a.root, "deleted"), a.sim.start(a.root, "emptied")
    a.export()
    a.sim.delete(deleted)
    assert a.adapter.find(deleted) is a.adapter.find_damaged_file(deleted) is None
    os.truncate(path := a.sim.path(emptied) if a.agent in LOG_AGENTS else a.sim.path, 0)
    assert a.adapter.find(emptied) or a.adapter.find_damaged_file(emptied) == str(path)


@pytest.mark.parametrize("agent", ["copilot-cli"])
def test_a_copilot_session_without_its_description_is_found(pair):
    _, b, session = pair
    b.sim.path(session, "workspace.yaml").unlink()
    assert b.adapter.find(session).id == session


@pytest.mark.parametrize("agent", ["claude-code", "pi", "qwen-code"])
def test_a_log_of_unknown_records_is_reported_in_its_own_project(station, tmp_path):
    a, elsewhere = station("a"), station("a", tmp_path / "other")
    session = a.sim.start(a.root, "base")
    a.sim.path(session).write_text(json.dumps({"event": {"items": [{"role": "assistant"}]}}) + "\n")
    assert elsewhere.push() == 0
    with pytest.raises(UnknownLayout):
        a.push()


@pytest.mark.parametrize(
    ("agent", "old", "new"),
    [
        ("pi", b'"version":3', b'"version":4'),
        ("copilot-cli", b'"version":1', b'"version":2'),
        ("qwen-code", b'"session_model"', b'"managed_session_header_v1"'),
    ],
)
def test_a_log_with_an_unknown_header_is_reported_and_not_written(pair, old, new):
    a, b, session = pair
    path = a.sim.path(session)
    path.write_bytes(content := path.read_bytes().replace(old, new))
    b.sim.turn(session, "b1")
    b.push()
    a.fetch()
    with pytest.raises(UnknownLayout), a.opened() as workspace:
        workspace.importer.run([(a.agent, session)])
    assert path.read_bytes() == content


@pytest.mark.parametrize("agent", ["codex"])
def test_an_indexed_thread_in_an_unknown_file_is_reported(station):
    a = station("a")
    session = a.sim.start(a.root, "base")
    path = a.sim.path(session).rename(a.sim.path(session).with_suffix(".bin"))
    a.sim.sql("UPDATE threads SET rollout_path = ?", str(path))
    with pytest.raises(UnknownLayout):
        a.push()
    path.unlink()
    assert a.push() == 0


@pytest.mark.parametrize("agent", DATABASE_AGENTS)
def test_a_database_with_unknown_tables_is_reported(station):
    a = station("a")
    with closing(sqlite3.connect(a.sim.path)) as db:
        db.execute("alter table session rename to conversation")
    for operation in (a.push, a.adapter.check):
        with pytest.raises(UnknownLayout):
            operation()


def upgrade_to_version_2(machine, is_new_database=False):
    """Do to the database what OpenCode 2 does at its first start."""
    with closing(sqlite3.connect(machine.sim.path)) as db:
        db.executescript("create table session_v2 as select * from session; delete from event")
        if is_new_database:
            db.executescript("drop table part; drop table message; drop table todo; drop table session")


@pytest.mark.parametrize("agent", ["opencode"])
@pytest.mark.parametrize("is_new_database", [False, True])
def test_an_opencode_2_session_is_reported_in_its_own_project(station, tmp_path, is_new_database):
    a, elsewhere = station("a"), station("a", tmp_path / "other", installed=False)
    session = a.sim.start(a.root, "base")
    upgrade_to_version_2(a, is_new_database)
    assert a.adapter.find(session).directory == a.root
    assert elsewhere.push() == 0
    with pytest.raises(AgentsyncError, match="version 2"):
        a.push()


@pytest.mark.parametrize("agent", ["opencode"])
def test_an_import_is_refused_until_opencode_1_is_used_again(station):
    a, b = station("a"), station("b")
    b.sim.start("/another/project", "before")
    upgrade_to_version_2(b)
    session = share(a)
    with pytest.raises(UnknownLayout):
        b.pull(force_schema=True)
    assert b.sim.listed(b.root) == []
    b.sim.start("/another/project", "after")
    b.pull()
    assert b.sim.model_sees(session) == turns("base")


@pytest.mark.parametrize("agent", ["gemini-cli"])
def test_a_session_in_a_hash_directory_is_reported_until_it_is_migrated(station, tmp_path):
    a, elsewhere = station("a"), station("a", tmp_path / "other")
    session = a.sim.start(a.root, "base")
    project = a.sim.project(a.root)
    old_project = project.rename(project.with_name(hashlib.sha256(a.root.encode()).hexdigest()))
    (old_project / ".project_root").unlink()
    assert elsewhere.push() == 0
    with pytest.raises(UnknownLayout):
        a.push()
    shutil.copytree(old_project, a.sim.project(a.root, create=True), dirs_exist_ok=True)
    assert a.push() == 1
    a.sim.delete(session)
    assert a.adapter.sessions([a.root]) == []


@pytest.mark.parametrize("agent", ["kilo", "opencode"])
@pytest.mark.parametrize("database", ["missing", "new", "migrated", "migrated and deleted"])
def test_a_session_in_the_json_store_is_reported_unless_it_was_migrated(station, tmp_path, database):
    a, elsewhere = station("a", installed=database != "missing"), station("a", tmp_path / "other", installed=False)
    is_migrated = database.startswith("migrated")
    session = a.sim.start(a.root, "base") if is_migrated else "ses_old"
    path = a.sim.path.parent / "storage/session/global" / f"{session}.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"id": session, "directory": a.root, "title": "old", "time": {"updated": 1000}}))
    os.utime(path.parent, (1, 1))
    if database == "new":
        a.sim.start("/another/project", "after the upgrade")
    elif database == "migrated and deleted":
        a.sim.sql("update project set time_created = 500")
        a.sim.delete(session)
    assert elsewhere.push() == 0
    with nullcontext() if is_migrated else pytest.raises(UnknownLayout):
        a.push()
