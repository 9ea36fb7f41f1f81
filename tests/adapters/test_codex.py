"""What is particular to Codex. test_contract.py has what all agents share."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from git_agentsync import adapters
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.codex import store as codex_store
from git_agentsync.adapters.codex.store import Store
from git_agentsync.adapters.common import transaction
from git_agentsync.core import events
from git_agentsync.core.events import Command, FileChange, Question
from git_agentsync.core.model import Record
from git_agentsync.core.session import Append, Create, Merge, Place
from git_agentsync.errors import AgentsyncError, Damaged, Deferred
from tests.support.helpers import settle, share, turns

posix = pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script or a symlink")


@pytest.fixture
def agent():
    return "codex"


def write_records(machine, session, records, journal):
    adapter = machine.adapter
    place, local = Place(session, machine.root, machine.root), adapter.find(session)
    return adapter.write(Merge(place, session, records, local) if local else Create(place, session, records), journal)


def assert_in_sync(*stations):
    for machine in stations:
        assert machine.push() == 0
        machine.lose_cache()
        assert machine.push() == 0


def test_a_fork_is_appended(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    b.sim.turn(session, "b1")
    path = b.sim.path(session)
    before = path.read_bytes()
    settle(a, b)
    assert b.sim.files(session) == [path]
    assert path.read_bytes().startswith(before)
    assert b.sim.model_sees(session) == turns("base", "b1", "a1")


def test_a_full_write_with_nothing_new_changes_nothing(pair, tmp_path):
    a, b, session = pair
    for machine in (b, a):
        machine.sim.compact(session, f"summary of {machine.home.name}")
    a.sim.rename(session, "title")
    settle(b, a)
    for machine in (a, b):
        machine.sim.compact(session, "later")
        machine.push()
        before, change_token = machine.sim.snapshot(), machine.adapter.find(session).change_token
        assert (
            write_records(machine, session, machine.records(session), tmp_path / "journal").session.change_token
            == change_token
        )
        assert machine.sim.snapshot() == before
        assert not (tmp_path / "journal").exists()


def test_a_new_rollout_keeps_local_permissions_and_can_be_rolled_back(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    b.sim.compact(session, "summary")
    b.push()
    before = a.sim.snapshot()
    a.pull()
    assert a.sim.model_sees(session) == ["summary", *turns("a1")]
    assert a.sim.has_full_access(session)
    assert len(a.sim.files(session)) == 1
    for _ in range(2):
        a.adapter.rollback(a.adapter.find(session), a.journals[-1])
        assert a.sim.snapshot() == before


def test_the_end_of_a_turn_goes_before_the_other_machines_continuation(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "push it")
    settle(a, b)
    b.sim.turn(session, "b1")
    a.sim.end_turn(session, "push it")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "push it", "b1")


def test_a_call_is_withheld_only_while_codex_runs_it(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "push it")
    local = a.adapter.find(session)
    running = a.adapter.read(local, None)
    assert not any(b"git push" in record.body for record in running)
    assert (running.end().running, running.end().unfinished) == (True, True)
    a.sim.kill(session)
    assert a.adapter.find(session) == local
    killed = a.adapter.read(local, running.end().cursor)
    assert [json.loads(record.body)["payload"]["type"] for record in killed] == ["reasoning", "function_call"]
    assert (killed.whole, killed.end().running, killed.end().unfinished) == (False, False, True)
    settle(a, b)
    assert b"git push" in b.sim.path(session).read_bytes()
    b.sim.turn(session, "b1")
    settle(b, a)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == [*turns("base"), "push it", *turns("b1")]
    assert_in_sync(a, b)


def test_a_call_that_was_withheld_is_not_skipped_by_an_import(pair, tmp_path):
    a, _, session = pair
    a.sim.begin_turn(session, "push it")
    cursor = a.adapter.read(local := a.adapter.find(session), None).end().cursor
    a.sim.kill(session)
    written = a.adapter.write(Append(Place(session, a.root, a.root), session, [], local, cursor), tmp_path / "journal")
    assert any(b"git push" in record.body for record in a.adapter.read(written.session, written.cursor))


def test_a_call_that_a_crash_left_unanswered_does_not_block_sync(pair):
    a, b, session = pair
    b.sim.begin_turn(session, "crashed")
    b.sim.kill(session)
    a.sim.turn(session, "a1")
    settle(a, b)
    b.sim.turn(session, "b1")
    settle(b, a)
    for machine in (a, b):
        stored = machine.adapter.events(machine.adapter.read(machine.adapter.find(session), None))
        assert sorted(e.text for e in stored if isinstance(e, events.Prompt)) == ["a1", "b1", "base", "crashed"]
    assert_in_sync(a, b)


def test_a_fork_is_flattened_and_keeps_the_rollout_that_is_its_base(pair):
    a, b, session = pair
    a.sim.turn(session, "mistake")
    fork = a.sim.fork(session)
    a.sim.turn(fork, "forked")
    settle(a, b)
    b.sim.rewind(session, "b1")
    settle(b, a)
    for machine in (a, b):
        assert machine.sim.model_sees(fork) == turns("base", "mistake", "forked")
        assert machine.sim.model_sees(session) == turns("base", "b1")
    assert "history_base" not in b.sim.header(fork)
    assert_in_sync(a, b)


def test_reverts_into_inherited_turns(pair):
    a, b, session = pair
    a.sim.turn(session, "inherited")
    fork = a.sim.fork(session)
    settle(a, b)
    for machine, prompt in ((a, "second try"), (a, "third try"), (b, "fourth try")):
        machine.sim.rewind(fork, prompt)
        settle(a, b)
        assert a.sim.model_sees(fork) == b.sim.model_sees(fork) == turns("base", prompt)
    assert b.sim.model_sees(session) == turns("base", "inherited")


def test_a_fork_whose_parent_is_missing_is_listed_and_cannot_be_read(pair):
    a, _, session = pair
    fork = a.sim.fork(session)
    a.sim.delete(session)
    assert [(item.id, item.forked_from, bool(item.title)) for item in a.adapter.sessions([a.root])] == [
        (fork, session, True)
    ]
    with pytest.raises(AgentsyncError, match="which is gone"):
        list(a.adapter.read(a.adapter.find(fork), None))


@pytest.mark.parametrize("damage", ["torn header", "empty", "bad zstd", "first format"])
def test_an_unreadable_rollout_is_listed_and_blocks_no_other_session(pair, damage):
    a, _, session = pair
    path = a.sim.path(broken := a.sim.start(a.root, "broken"))
    content = path.read_bytes()
    if damage == "bad zstd":
        path.rename(f"{path}.zst")
    elif damage == "first format":
        context = {"type": "message", "role": "user", "content": [{"text": f"<cwd>{a.root}</cwd>"}]}
        path.write_text(f"{json.dumps({'id': broken})}\n{json.dumps(context)}\n")
    else:
        path.write_bytes(content[: content.index(b"originator")] if damage == "torn header" else b"")
    if damage in ("torn header", "first format"):
        a.sim.sql("DELETE FROM threads")
    listed = {item.id: item for item in a.adapter.sessions([a.root])}
    assert listed.keys() == {session, broken}
    assert listed[broken].title
    with pytest.raises(AgentsyncError, match=path.name):
        a.adapter.read(listed[broken], None).end()
    assert list(a.adapter.read(listed[session], None))
    path.write_bytes(content)
    assert a.adapter.find(broken).title == "broken"


@pytest.mark.parametrize(
    "ending", [" (Ann's conflicted copy 2027-01-02)", ".sync-conflict-20270102-030405-ABCDEFG", "-DESKTOP-1A2B3C", " 2"]
)
def test_a_conflict_copy_is_no_session(pair, ending):
    a, _, session = pair
    path = a.sim.path(session)
    shutil.copy(path, path.with_stem(path.stem + ending))
    assert [item.location for item in a.adapter.sessions(None)] == [str(path)]
    assert_in_sync(a)


def test_a_directory_that_cannot_be_read_blocks_only_its_own_sessions(pair, monkeypatch):
    a, _, session = pair
    a.sim.clock_offset = -400 * 86400
    old = a.sim.start(a.root, "old")
    year = str(a.sim.path(old).parents[2])

    def deny_access(function):  # file modes do not stop root
        def call(path, *args, **options):
            if str(Path(path)).startswith(year):
                raise PermissionError(13, "Permission denied", path)
            return function(path, *args, **options)

        return call

    for owner, name in ((os, "listdir"), (os, "stat"), (Path, "open")):
        monkeypatch.setattr(owner, name, deny_access(getattr(owner, name)))
    listed = {item.id: item for item in a.adapter.sessions([a.root])}
    assert listed.keys() == {session, old}
    with pytest.raises(PermissionError):
        a.adapter.read(listed[old], None).end()


def test_a_second_copy_of_a_rollout_drops_nothing(pair):
    a, b, session = pair
    (directory := a.sim.store / "archived_sessions").mkdir()
    shutil.copy(a.sim.path(session), directory)
    a.sim.turn(session, "a1")
    a.lose_cache()
    settle(a, b)
    assert (b.sim.model_sees(session), b.sim.listed(b.root)) == (turns("base", "a1"), [session])


def test_a_revert_that_the_index_never_recorded_drops_nothing(pair):
    a, _, session = pair
    a.sim.turn(session, "a1")
    first = a.sim.path(session)
    a.sim.rewind(session, "a2")
    a.sim.sql("UPDATE threads SET rollout_path = ?", str(first))
    assert a.adapter.read(a.adapter.find(session), None).end().dropped == []


def respace_lines(text):
    return b"".join(json.dumps(json.loads(line)).encode() + b"\n" for line in text.splitlines())


@pytest.mark.parametrize("legacy", [False, True])
def test_a_rollout_saved_with_other_spacing_is_unchanged(station, legacy):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "基础", legacy=legacy)
    settle(a, b)
    for path in (a.sim.path(session), b.sim.path(session)):
        path.write_bytes(respace_lines(path.read_bytes()))
    assert_in_sync(a, b)


def test_a_line_that_was_sent_in_two_spacings_is_written_once(pair, station, tmp_path):
    a, _, session = pair
    header, *rest = (record for record in a.records(session) if record.stream == "rollout")
    spaced = [Record("rollout", f"old{number}", respace_lines(item.body).strip()) for number, item in enumerate(rest)]
    write_records(c := station("c"), session, [header, *spaced, *rest], tmp_path / "journal")
    assert c.sim.model_sees(session) == turns("base")


def test_a_session_reports_its_provenance(station):
    a = station("a")
    before = time.time() * 1000 - 1
    unrelated = a.adapter.find(a.sim.start("/nowhere", "base"))
    assert (unrelated.remote, unrelated.branch, unrelated.commit) == ("https://forge.invalid/app.git", "main", "")
    assert before <= unrelated.created <= unrelated.updated + 50

    def git(*words):
        return subprocess.check_output(["git", "-c", "user.name=A", "-c", "user.email=a@b", *words], text=True).strip()

    git("init", "-qb", "topic", a.root)
    git("-C", a.root, "commit", "-qm", "first", "--allow-empty")
    git("-C", a.root, "remote", "add", "origin", "https://me:p@ss@forge.invalid/real.git?token=secret")
    real = a.adapter.find(a.sim.start(a.root, "base"))
    assert (real.remote, real.branch) == ("https://forge.invalid/real.git", "topic")
    assert real.commit == git("-C", a.root, "rev-parse", "HEAD")


@posix
def test_a_session_opened_through_a_link_is_found(station, tmp_path):
    a = station("a")
    os.mkdir(a.root)
    (link := tmp_path / "link").symlink_to(a.root)
    session = a.sim.start(str(link), "base")
    assert [item.id for item in a.adapter.sessions([a.root])] == [session]


def test_a_batch_walks_the_store_once_and_reads_the_titles_once(station, monkeypatch):
    a, b = station("a"), station("b")
    b.sim.rename(b.sim.start("/elsewhere", "own"), "own title")
    sessions = [a.sim.start(a.root, prompt) for prompt in "vwxyz"]
    scans, reads, scan, listing, read = [], [], Store.scan, Store.list_sessions, Path.read_bytes
    monkeypatch.setattr(Store, "scan", lambda self: scans.append(self) or scan(self))
    # A listing always scans. What counts is the scans that look-ups, reads and writes add.
    monkeypatch.setattr(Store, "list_sessions", lambda self, roots: (listing(self, roots), scans.pop())[0])
    monkeypatch.setattr(Path, "read_bytes", lambda self: reads.append(self.name) or read(self))
    for step in (lambda item: a.sim.rename(item, "title"), lambda item: a.sim.rewind(item, "again")):
        for session in sessions:
            step(session)
        for action in (a.push, b.pull):
            scans.clear()
            reads.clear()
            action()
            assert len(scans) <= 1
            assert reads.count("session_index.jsonl") <= 2  # a station has one adapter to export, one to import
    assert sorted(b.sim.listed(b.root)) == sorted(sessions)


@pytest.mark.parametrize("change", ["rewind", "archive", "compress", "delete"])
def test_changes_by_codex_after_the_scan_are_detected(pair, tmp_path, change):
    a, _, session = pair
    adapter = a.adapter
    (local,) = adapter.sessions([a.root])
    getattr(a.sim, change)(session, *(["again"] if change == "rewind" else []))
    with pytest.raises(Deferred, match="meanwhile"):
        adapter.write(Merge(Place(session, a.root, a.root), session, a.records(session), local), tmp_path / "journal")
    assert adapter.find(session) == a.adapter.find(session)


def test_a_fork_made_after_the_scan_keeps_the_rollout_that_is_its_base(pair, tmp_path):
    a, _, session = pair
    adapter = a.adapter
    (local,) = adapter.sessions([a.root])
    fork = a.sim.fork(session)
    adapter.write(Merge(Place(session, "/moved", "/moved"), session, a.records(session), local), tmp_path / "journal")
    assert a.sim.model_sees(fork) == turns("base")


@posix
def test_codex_is_never_searched_for_in_the_current_directory(station, tmp_path, monkeypatch):
    a, b = station("a"), station("b")
    shutil.move(b.sim.command, tmp_path / "codex")
    shutil.copy(tmp_path / "codex", b.sim.store)
    monkeypatch.chdir(tmp_path)
    b.env = {"PATH": ".:"}
    share(a, b)
    assert ["was not found" in note for note in b.notes] == [True]


@pytest.mark.parametrize("imported", ["turn", "rewind"])
@pytest.mark.parametrize("since", ["turn", "rewind", "turn, then archive"])
def test_rollback_refuses_to_lose_later_turns(pair, imported, since):
    a, b, session = pair
    getattr(a.sim, imported)(session, "a1")
    settle(a, b)
    getattr(b.sim, since.partition(",")[0])(session, "b1")
    if "archive" in since:
        b.sim.archive(session)
    before = b.sim.snapshot()
    with pytest.raises(AgentsyncError, match="since the import"):
        b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.sim.snapshot() == before


@posix
def test_a_new_rollout_and_the_journal_are_on_disk_before_the_old_rollout_is_removed(pair, monkeypatch):
    a, b, session = pair
    a.sim.rewind(session, "a1")
    a.push()
    old, synced = b.sim.path(session), set()
    monkeypatch.setattr(os, "fsync", lambda file: old.exists() and synced.add(os.fstat(file).st_ino))
    b.pull()
    assert not old.exists()
    needed = (b.sim.path(session), b.sim.path(session).parent, b.journals[-1] / old.name, b.journals[-1] / "codex.json")
    assert {path.stat().st_ino for path in needed} <= synced


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("prompts", "title"),
    [
        (["# Context from my IDE setup:\n\n## Active file: a.py\n\n## My request for Codex:\nfix\n it"], "fix it"),
        (["# Context from my IDE setup:\n\n## Open tabs", "# AGENTS.md instructions for /x", "fix it"], "fix it"),
        (["<environment_context>x</environment_context>\nfix <b>it</b>"], "fix <b>it</b>"),
        (["Generate a file named AGENTS.md that serves as a guide.", " "], "Untitled session"),
    ],
)
def test_a_title_skips_preambles_and_is_never_empty(station, prompts, title, legacy):
    a = station("a")
    session = a.sim.start(a.root, prompts[0], legacy=legacy)
    for prompt in prompts[1:]:
        a.adapter.find(session)
        a.sim.turn(session, prompt)
    assert a.adapter.find(session).title == title


def test_rollback_refuses_to_remove_turns_that_a_fork_needs(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    settle(a, b)
    fork = b.sim.fork(session)
    with pytest.raises(AgentsyncError, match=fork):
        b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.sim.model_sees(fork) == turns("base", "a1")


def test_an_undo_in_a_legacy_file_takes_only_its_own_turn(station):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "base", legacy=True)
    a.sim.turn(session, "mistake")
    settle(a, b)
    a.sim.rewind(session, "a1")
    settle(a, b)
    b.sim.turn(session, "b1")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "a1", "b1")
    assert b'"ordinal"' not in b.sim.path(session).read_bytes()
    assert_in_sync(a, b)


def test_equal_lines_are_each_kept(station):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "base", legacy=True)
    path = a.sim.path(session)
    (reply,) = [line for line in path.read_bytes().splitlines(keepends=True) if b'"assistant"' in line]
    for _ in range(3):
        path.write_bytes(path.read_bytes() + reply.replace(b'"timestamp":"2', b'"timestamp":"3'))
        settle(a, b)
    assert b.sim.model_sees(session) == ["base"] + ["re: base"] * 4
    assert_in_sync(a, b)


def test_compressed_rollouts(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    for machine in (a, b):
        machine.sim.compress(session)
    before = b.sim.snapshot()
    settle(a, b)
    assert [path.suffix for path in b.sim.files(session)] == [".jsonl"]
    assert b.sim.model_sees(session) == turns("base", "a1")
    assert_in_sync(a, b)
    for _ in range(2):
        b.adapter.rollback(b.adapter.find(session), b.journals[-1])
        assert b.sim.snapshot() == before


def test_archived_state_and_titles_are_synced(pair, station):
    a, b, session = pair
    a.sim.turn(session, "a1")
    a.sim.rename(session, "done")
    a.sim.archive(session)
    before = b.sim.model_sees(session), b.sim.files(), b.sim.sql("SELECT * FROM threads")
    fresh = station("c")
    settle(a, b, fresh)
    for machine in (b, fresh):
        assert (machine.sim.listed(machine.root), machine.sim.title(session)) == ([], "done")
        assert machine.adapter.find(session).archived
        assert machine.sim.model_sees(session) == turns("base", "a1")
    b.sim.rename(own := b.sim.start("/elsewhere", "own"), "named meanwhile")
    b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert [b.adapter.find(machine).title for machine in (session, own)] == ["base", "named meanwhile"]
    b.sim.delete(own)
    assert (b.sim.model_sees(session), b.sim.files(), b.sim.sql("SELECT * FROM threads")) == before
    fresh.sim.archive(session, False)
    settle(fresh, a)
    assert a.sim.listed(a.root) == [session]


def test_subagents_are_synced_with_their_session(pair):
    a, b, session = pair
    child = a.sim.spawn(session, "subtask")
    grandchild = a.sim.spawn(child, "detail")
    settle(a, b)
    b.sim.turn(child, "more")
    settle(b, a)
    assert list(a.hub) == b.sim.listed(b.root) == [session]
    assert a.sim.model_sees(child) == ["inherited", *turns("subtask", "more")]
    assert b.sim.model_sees(grandchild) == ["inherited", *turns("detail")]
    assert b.sim.header(child)["subagent_history_start_ordinal"] == 2
    assert not any(b"STAYS-BEHIND" in plaintext for plaintext in a.hub[session].values())
    assert_in_sync(a, b)


def test_the_provider_is_the_local_one(station):
    a, b = station("a"), station("b")
    b.sim.provider = "azure"
    (b.sim.store / "config.toml").write_text('model_provider = "x"\nprofile = "w"\nprofiles.w.model_provider = "azure"')
    session = share(a, b)
    assert b.sim.listed(b.root) == [session]


def test_an_open_session_is_deferred(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    a.push()
    before = b.sim.snapshot()
    with codex_store.acquire_writer_lock(b.sim.store, session):
        for attempt in (b.pull, lambda: b.adapter.rollback(b.adapter.find(session), b.journals[-1])):
            with pytest.raises(Deferred, match="open in Codex"):
                attempt()
    assert b.sim.snapshot() == before
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_a_session_that_changed_concurrently_is_deferred(pair, tmp_path):
    a, _, session = pair
    update = Merge(Place(session, a.root, a.root), session, a.records(session), a.adapter.find(session))
    a.sim.turn(session, "a1")
    with pytest.raises(Deferred, match="meanwhile"):
        a.adapter.write(update, tmp_path / "journal")


def test_nothing_changes_if_the_index_cannot_be_updated(pair):
    a, b, session = pair
    a.sim.rewind(session, "a1")
    a.push()
    with closing(sqlite3.connect(b.sim.store / "state_5.sqlite")) as db:
        db.execute("CREATE TRIGGER refuse BEFORE UPDATE ON threads BEGIN SELECT RAISE(FAIL, 'refused'); END")
    before = b.sim.snapshot()
    with pytest.raises(Deferred, match="refused"):
        b.pull()
    assert b.sim.snapshot() == before


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "was not found"),
        pytest.param("exit 1", "ended early", marks=posix),
        pytest.param("exec /bin/sleep 60", "did not answer in time", marks=posix),
    ],
)
def test_indexing_is_retried_when_codex_cannot_be_started(station, monkeypatch, script, cause):
    a, b = station("a"), station("b")
    own = b.sim.start(b.root, "own")
    a.sim.rename(session := a.sim.start(a.root, "base"), "title")
    b.sim.command.write_text(f"#!/bin/sh\n{script}\n") if script else b.sim.command.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(codex_store, "APP_SERVER_TIMEOUT", 0.1 if "sleep" in str(script) else 60)
        settle(a, b)
    (note,) = b.notes
    assert cause in note
    assert f"`codex resume {session}`" in note
    assert b.sim.listed(b.root) == [own]
    b.sim.install()
    assert b.adapter.index([session]) == {}
    assert (sorted(b.sim.listed(b.root)), b.sim.title(session)) == (sorted([own, session]), "title")


@posix
def test_codex_is_started_once_for_a_batch_and_found_again_with_a_minimal_path(station, tmp_path):
    a, b = station("a"), station("b")
    (directory := tmp_path / "unusual").mkdir()
    script = b.sim.command.read_text().replace("exec", f"echo started $GIT_DIR >> '{directory}/log'\nexec")
    (command := shutil.move(b.sim.command, directory / "codex")).write_text(script)
    b.env = {"PATH": str(command.parent)}
    with b.opened() as workspace:
        workspace.project.stores.adapter("codex").check()
    b.env = {"PATH": "", "GIT_DIR": "/a/repository"}
    sessions = [a.sim.start(a.root, prompt) for prompt in "xyz"]
    settle(a, b)
    a.sim.turn(sessions[0], "more")
    settle(a, b)
    assert (b.notes, (directory / "log").read_text()) == ([], "started\n")
    assert len(b.sim.sql("SELECT id FROM threads")) == 3


def test_a_command_on_the_path_counts_as_installed(station, tmp_path):
    a, b = station("a"), station("b")
    shutil.rmtree(b.sim.store)
    b.env = {"PATH": str(b.sim.command.parent)}
    session = share(a, b)
    assert b.sim.listed(b.root) == [session]


def test_the_store_follows_the_environment(pair, tmp_path):
    a, _, session = pair
    a.sim.sql("UPDATE threads SET cwd = '/changed/later'")
    shutil.move(a.sim.store / "state_5.sqlite", tmp_path)
    env = {"CODEX_HOME": str(a.sim.store), "CODEX_SQLITE_HOME": str(tmp_path)}
    adapter = adapters.load("codex", AgentEnv(tmp_path / "nobody", env))
    assert [item.id for item in adapter.sessions(["/changed"])] == [session]
    assert list(adapter.sessions([a.root])) == []


def test_a_warm_listing_opens_no_rollout_of_another_project(pair):
    a, _, session = pair
    other = a.sim.path(a.sim.start("/elsewhere", "private"))
    a.adapter.sessions([a.root])
    other.write_bytes(other.read_bytes().replace(b"/elsewhere", json.dumps(a.root)[1:-1].encode()))
    a.sim.sql("DELETE FROM threads")
    assert [item.id for item in a.adapter.sessions([a.root])] == [session]


def test_an_import_keeps_the_time_of_the_conversation(station):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "base")
    os.utime(a.sim.path(session), (10**9, 10**9))
    settle(a, b)
    assert b.sim.sql("SELECT updated_at FROM threads") == [(10**9,)]
    a.sim.turn(session, "a1")
    settle(a, b)
    assert b.sim.sql("SELECT updated_at FROM threads") == [(a.adapter.find(session).updated // 1000,)]


def test_records_cannot_import_permissions(pair, station, tmp_path):
    a, _, session = pair
    header, *rest = a.records(session)
    header.body = json.dumps(a.sim.header(session)).encode()
    settings = Record("rollout", "x", b'{"timestamp":"","type":"turn_context","payload":{"approval_policy":"never"}}')
    write_records(c := station("c"), session, [header, *rest, settings], tmp_path / "journal")
    assert not c.sim.has_full_access(session)
    assert b"STAYS-BEHIND" not in c.sim.path(session).read_bytes()


@pytest.mark.parametrize("target", ["../../outside", "another session"])
def test_records_cannot_write_outside_their_session(pair, tmp_path, target):
    _, b, session = pair
    name = b.sim.start("/elsewhere", "private") if target == "another session" else target
    records = [Record(f"subagent/{name}", record.id, record.body) for record in b.records(session)]
    before = b.sim.snapshot()
    with pytest.raises(Damaged):
        write_records(b, session, records, tmp_path / "journal")
    assert b.sim.snapshot() == before


def read_items(*items):
    bodies = (json.dumps({"type": "response_item", "payload": item}).encode() for item in items)
    records = [Record("rollout", str(number), body) for number, body in enumerate(bodies)]
    return list(adapters.load("codex", AgentEnv(None, {"CODEX_HOME": "nowhere"})).events(records))


PATCH = """*** Begin Patch
*** Add File: new.txt
+hello
*** Update File: a.py
*** Move to: b.py
@@ def f():
-old
+new
*** Delete File: gone.txt
*** End Patch"""
CHANGES = (
    FileChange("new.txt", "+hello"),
    FileChange("a.py", "", deleted=True),
    FileChange("b.py", "@@ def f():\n-old\n+new"),
    FileChange("gone.txt", "", deleted=True),
)


def make_function_call(name, **arguments):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


@pytest.mark.parametrize(
    ("item", "meaning"),
    [
        (make_function_call("exec_command", cmd="ls | wc", justification="count"), (Command("ls | wc", "count"),)),
        (make_function_call("shell", command=["/bin/bash", "-lc", "ls | wc"]), (Command("ls | wc"),)),
        (make_function_call("shell", command=["grep", "-c", "a b"]), (Command("grep -c 'a b'"),)),
        (make_function_call("shell_command", command="dir"), (Command("dir"),)),
        ({"type": "local_shell_call", "action": {"command": ["ls"]}}, (Command("ls"),)),
        ({"type": "custom_tool_call", "name": "apply_patch", "input": PATCH}, CHANGES),
        (make_function_call("shell", command=["apply_patch", PATCH]), CHANGES),
        (make_function_call("exec_command", cmd=f"apply_patch <<'EOF'\n{PATCH}\nEOF\n"), CHANGES),
        (make_function_call("request_user_input", questions=[{"question": "Which?"}]), (Question("Which?"),)),
        (make_function_call("update_plan", plan=[]), ()),
        ({"type": "function_call", "name": "exec_command", "arguments": "{broken"}, ()),
    ],
)
def test_calls_are_interpreted(item, meaning):
    (call,) = read_items(item | {"call_id": "c"})
    assert call.meaning == meaning


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Wall time: 1 seconds\nProcess exited with code 2\nOutput:\nExit code: 0\n", ("Exit code: 0\n", True)),
        ("Wall time: 0 seconds\nOutput:\nExit code: 0\nWall time: 0 seconds\nOutput:\nSuccess.", ("Success.", False)),
        ("Wall time: 9 seconds\nProcess running with session ID 7\nOutput:\naborted", ("aborted", False)),
        ('{"output": "no", "metadata": {"exit_code": 1}}', ("no", True)),
        ('{"answers": {"q": {"answers": ["red", "blue"]}}}', ("red, blue", False)),
        ("apply_patch verification failed: no such file", ("apply_patch verification failed: no such file", True)),
        ([{"type": "input_text", "text": "seen"}, {"type": "input_image"}], ("seen", False)),
    ],
)
def test_results_are_unwrapped(output, expected):
    (result,) = read_items({"type": "function_call_output", "call_id": "c", "output": output})
    assert (result.output, result.failed) == expected


def test_injected_context_is_not_a_prompt():
    texts = ["<environment_context>x</environment_context>", "# AGENTS.md instructions for /x", "<div>mine</div>"]
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]} for text in texts]
    assert [event.text for event in read_items(*items)] == ["<div>mine</div>"]


def test_a_write_that_fails_is_reported_as_it_is_and_leaves_no_journal(pair, tmp_path, monkeypatch):
    a, b, session = pair
    a.sim.turn(session, "a1")
    a.push()
    before = b.sim.snapshot()

    def fail(step):
        raise OSError("no space left")

    monkeypatch.setattr(transaction, "_apply", fail)
    with pytest.raises(OSError, match="no space"):
        write_records(b, session, a.records(session), tmp_path / "journal")
    assert b.sim.snapshot() == before
    assert not (tmp_path / "journal").exists()


@pytest.mark.parametrize(
    ("share", "address"),
    [(r"\\server\share\5.sqlite", "//server/share/5.sqlite"), (r"C:\é ?#%", "/C:/%C3%A9%20%3F%23%25")],
)
def test_a_database_on_windows_has_a_uri_that_sqlite_accepts(monkeypatch, share, address):
    index = SimpleNamespace(absolute=lambda: PureWindowsPath(share))
    opened, real = [], sqlite3.connect
    monkeypatch.setattr(codex_store.Database, "index_path", index)
    monkeypatch.setattr(sqlite3, "connect", lambda name, *_, **__: opened.append(name) or real(":memory:"))
    codex_store.Database(None).get_rows()
    assert opened == [f"file://{address}?mode=ro"]
