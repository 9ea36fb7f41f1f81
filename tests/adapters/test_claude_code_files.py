"""Claude Code's files other than a session's conversation: the listing, side files and memory."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from git_agentsync.adapters.common import placement, records
from git_agentsync.core.model import Record
from git_agentsync.core.session import Create, Merge, Place
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.util import rawjson
from tests.support import helpers
from tests.support.helpers import settle, turns
from tests.support.simulators.claude_code import said

station, pair = helpers.station, helpers.pair
needs_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="makes a symlink")
CONFLICT_SUFFIXES = [
    " (conflicted copy)",
    " (Ann's conflicted copy 2026-01-02)",
    " (Copie en conflit de Ann 2026-01-02)",
    ".sync-conflict-20260102-030405-ABCDEFG",
    "-DESKTOP-4F2K9QX",
    "-Anns-MacBook-Pro",
    " 2",
    " (1)",
]


@pytest.fixture
def agent():
    return "claude-code"


def write_file(path, content="text\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    return path


def list_sessions(machine):
    return {session.id: session for session in machine.adapter.sessions([machine.root])}


def get_memory_directory(machine):
    return machine.sim.folder(machine.root) / "memory"


def list_filenames(machine):
    return sorted(path.name for path in machine.sim.snapshot())


def import_memory(machine, tmp_path, files):
    file_records = [Record("files", name, rawjson.dumps(text)) for name, text in files.items()]
    arguments = Place("memory", machine.root, machine.root), "memory", file_records
    update = Merge(*arguments, local) if (local := list_sessions(machine).get("memory")) else Create(*arguments)
    return machine.adapter.write(update, tmp_path / "journal")


@pytest.mark.parametrize(
    ("contents", "title"),
    [
        (["<ide_opened_file>The user opened a.py</ide_opened_file>\nfix it"], "fix it"),
        (
            [[{"type": "text", "text": "<ide_selection>x</ide_selection>"}, {"type": "text", "text": "fix it"}]],
            "fix it",
        ),
        (["<command-name>/clear</command-name>", "<local-command-stdout></local-command-stdout>", "fix it"], "fix it"),
        (
            [
                "<command-message>m</command-message>\n<command-name>/review</command-name><command-args>7</command-args>"
            ],
            "/review 7",
        ),
        (["<div>is not centred</div>"], "<div>is not centred</div>"),
        ([[{"type": "image"}]], "Untitled session"),
        (["  \n"], "Untitled session"),
    ],
)
def test_title(station, contents, title):
    a = station("a")
    write_file(a.sim.folder(a.root) / "s.jsonl", "")
    a.sim.chain("s", *(said("user", content) for content in contents), leaf=None, cwd=a.root)
    assert list_sessions(a)["s"].title == title


def test_a_session_has_creation_time_branch_and_fork_source(station):
    a = station("a")
    first = {"uuid": "1", "cwd": a.root, "timestamp": "2026-01-02T00:00:00Z", "forkedFrom": {"sessionId": "origin"}}
    lines = [
        said("user", "one") | first | {"gitBranch": "main"},
        said("user", "two") | {"uuid": "2", "gitBranch": "修"},
    ]
    write_file(a.sim.folder(a.root) / "s.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    session = list_sessions(a)["s"]
    assert (session.created, session.branch, session.forked_from) == (1767312000000, "修", "origin")


@pytest.mark.parametrize("delete_directory", [False, True])
def test_the_listing_cache_evicts_a_deleted_session(station, delete_directory):
    a = station("a")
    session = a.sim.start(a.root, "a secret")
    cache = a.adapter.env.cache
    assert list_sessions(a) and "a secret" in str(cache)
    shutil.rmtree(a.sim.folder(a.root)) if delete_directory else a.sim.delete(session)
    assert not list_sessions(a) and "a secret" not in str(cache)


def test_another_projects_files_are_not_rescanned(station, monkeypatch, tmp_path):
    a = station("a")
    other = a.sim.start(str(tmp_path / "other"), "other")
    os.utime(a.sim.path(other).parent, (time.time() - 60,) * 2)
    assert not list_sessions(a)
    stat_paths, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: stat_paths.append(str(path)) or stat(path, **options))
    assert not list_sessions(a)
    assert not any(other in path for path in stat_paths)
    assert [session.id for session in a.adapter.sessions([str(tmp_path / "other")])] == [other]


@needs_symlinks
def test_a_session_started_through_a_symlink_belongs_to_the_project(station, tmp_path):
    a = station("a")
    os.mkdir(a.root)
    (tmp_path / "link").symlink_to(a.root)
    session = a.sim.start(str(tmp_path / "link"), "linked")
    assert list(list_sessions(a)) == [session]


@pytest.mark.parametrize("subdirectory", ["", "src/my app"])
@pytest.mark.parametrize("content", ["\0" * 100, "not JSON\n"])
def test_a_corrupt_transcript_is_assigned_by_its_slug(station, subdirectory, content):
    a = station("a")
    directory = Path(a.root, subdirectory)
    directory.mkdir(parents=True)
    write_file(a.sim.folder(directory) / "damaged.jsonl", content)
    write_file(a.sim.folder(a.root + "-other") / "foreign.jsonl", content)
    (session,) = list_sessions(a).values()
    assert (session.id, session.directory, session.title) == ("damaged", str(directory), "Untitled session")
    with pytest.raises(AgentsyncError, match="no line of"):
        a.adapter.read(session, None)


def test_a_session_without_cwd_is_not_assigned_to_the_project_that_contains_the_store(station):
    a = station("a")
    write_file(a.sim.folder("/elsewhere") / "bare.jsonl", json.dumps(said("user", "no cwd") | {"uuid": "1"}) + "\n")
    assert list(a.adapter.sessions([str(a.home)])) == []
    assert [session.id for session in a.adapter.sessions(None)] == ["bare"]


def test_an_unreadable_directory_does_not_fail_the_listing(pair, monkeypatch):
    a, _, session = pair
    directory, listdir = str(a.sim.folder(a.root)), os.listdir
    assert list(list_sessions(a)) == [session]

    def deny_listdir(path):
        if str(path) == directory:
            raise PermissionError(13, "Permission denied", path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", deny_listdir)
    assert list(list_sessions(a)) == [session]


@pytest.mark.parametrize("cursor", [7, "text", [], {}, {"logs": {"log": {"offset": -1}}, "labels": {}, "files": {}}])
def test_an_invalid_cursor_causes_a_full_read(pair, cursor):
    a, _, session = pair
    reading = a.adapter.read(a.adapter.find(session), cursor)
    assert reading.whole and len(list(reading)) == 4


def test_listing_loads_nothing_that_only_reading_or_writing_needs(pair):
    a, _, _ = pair
    code = (
        "import sys, pathlib; from git_agentsync import adapters;"
        "env = adapters.AgentEnv(pathlib.Path(sys.argv[1]), {});"
        "print(len(adapters.load('claude-code', env).sessions([sys.argv[2]])), *sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code, a.home, a.root], capture_output=True, text=True, check=True)
    count, *modules = result.stdout.split()
    assert count == "1"
    assert not [name for name in modules if name.endswith((".reader", ".writer", ".transaction", "psutil", "_hashlib"))]


@pytest.mark.parametrize("suffix", CONFLICT_SUFFIXES)
def test_conflict_copies_are_not_synced(pair, suffix):
    a, b, session = pair
    directory = a.sim.path(session).with_suffix("")
    line = json.dumps({"uuid": "s1", "isSidechain": True, "sessionId": session, **said("user", "dig")}) + "\n"
    originals = [
        write_file(directory / "tool-results/big.txt"),
        write_file(directory / "subagents/agent-1.jsonl", line),
    ]
    originals += [
        write_file(directory.parent / "agent-2.jsonl", line),
        write_file(get_memory_directory(a) / "notes.md"),
        a.sim.path(session),
    ]
    for path in originals:
        shutil.copy(path, path.with_stem(path.stem + suffix))
    settle(a, b)
    assert sorted(a.hub) == sorted([session, "memory"])
    assert list_filenames(b) == sorted(path.name for path in originals)
    (skipped,) = a.adapter.read(list_sessions(a)["memory"], None).end().skipped
    assert f"notes{suffix}.md" in skipped.cause


def test_a_name_that_only_resembles_a_conflict_copy_is_synced(pair):
    a, b, session = pair
    expected_names = ["chapter 2.md", "merge-conflicts.md", "notes-API.md", "notes.md", "setup-MacBook.md"]
    for name in expected_names:
        write_file(get_memory_directory(a) / name)
    settle(a, b)
    assert list_filenames(b) == sorted([*expected_names, f"{session}.jsonl"])


def test_a_sibling_subagent_log_is_synced_without_duplication(pair):
    a, b, session = pair

    def append_line(path, name, parent, owner=session):
        line = {"parentUuid": parent, "uuid": name, "isSidechain": True, "sessionId": owner, **said("user", name)}
        with path.open("a") as file:
            print(json.dumps(line), file=file)

    sibling = a.sim.path(session).with_name("agent-1a2b.jsonl")
    append_line(sibling, "first", None)
    append_line(sibling.with_name("agent-ffff.jsonl"), "STAYS-BEHIND", None, owner="another")
    settle(a, b)
    (imported,) = b.sim.root.rglob("agent-*")
    append_line(imported, "second", "first")
    settle(b, a)
    assert list(a.sim.root.rglob("agent-1a2b*")) == [sibling]
    assert [json.loads(line)["uuid"] for line in sibling.read_text().splitlines()] == ["first", "second"]


@needs_symlinks
def test_skipped_side_files_are_reported_and_block_nothing(pair, tmp_path, monkeypatch):
    a, b, session = pair
    monkeypatch.setattr(records, "MAX_RECORD", 1 << 20)
    directory = a.sim.path(session).with_suffix("")
    write_file(directory / "tool-results/small.txt")
    os.truncate(write_file(directory / "tool-results/large.txt"), 3 << 20)
    write_file(directory / "tool-results/escaped.txt", "\0" * 500_000)
    (directory / "tool-results/linked.txt").symlink_to(write_file(tmp_path / "outside/agent-1.jsonl"))
    (directory / "subagents").symlink_to(tmp_path / "outside")
    a.sim.turn(session, "next")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "next")
    assert list_filenames(b) == sorted([f"{session}.jsonl", "small.txt"])
    local = a.adapter.find(session)
    for cursor in (None, a.adapter.read(local, None).end().cursor):
        causes = [problem.cause for problem in a.adapter.read(local, cursor).end().skipped]
        assert [Path(cause.split(" is left")[0]).stem for cause in causes] == [
            "subagents",
            "linked",
            "escaped",
            "large",
        ]
        assert "3.0 MiB" in causes[3]


@needs_symlinks
def test_an_import_does_not_follow_a_symlinked_session_directory(pair, tmp_path):
    a, b, session = pair
    write_file(a.sim.path(session).with_suffix("") / "tool-results/big.txt")
    a.sim.turn(session, "next")
    (tmp_path / "outside").mkdir()
    b.sim.path(session).with_suffix("").symlink_to(tmp_path / "outside")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "next")
    assert not list((tmp_path / "outside").iterdir())
    assert "is a link" in b.notes[0]


@needs_symlinks
def test_memory_is_not_written_through_a_link_into_a_working_tree(pair, tmp_path):
    _, b, _ = pair
    tracked = write_file(tmp_path / "checkout/notes/MEMORY.md", "first\n")
    get_memory_directory(b).symlink_to(tracked.parent)
    write_file(tmp_path / "checkout/.git", "gitdir: elsewhere\n")
    with pytest.raises(Deferred, match="git working tree"):
        import_memory(b, tmp_path, {"MEMORY.md": "first\nsecond\n"})
    assert [path.read_text() for path in tracked.parent.iterdir()] == ["first\n"]
    assert import_memory(b, tmp_path, {"MEMORY.md": "first\n"}).left_out == []

    (tmp_path / "checkout/.git").unlink()
    import_memory(b, tmp_path, {"MEMORY.md": "first\nsecond\n"})
    assert tracked.read_text() == "first\nsecond\n"


@needs_symlinks
def test_a_symlinked_memory_file_is_reported_and_unchanged(pair, tmp_path):
    _, b, _ = pair
    get_memory_directory(b).mkdir()
    (get_memory_directory(b) / "linked.md").symlink_to(outside := write_file(tmp_path / "outside.md", "mine\n"))
    reading = b.adapter.read(list_sessions(b)["memory"], None)
    assert list(reading) == [] and "linked.md is left out" in reading.end().skipped[0].cause
    (warning,) = import_memory(b, tmp_path, {"linked.md": "theirs\n", "other.md": "other\n"}).left_out
    assert "linked.md" in warning
    assert (outside.read_text(), (get_memory_directory(b) / "other.md").read_text()) == ("mine\n", "other\n")


@pytest.mark.parametrize(
    ("system", "name"),
    [
        *(("win32", name) for name in ("what?.md", "a:b.md", "aux.md", "dot.", 'say "hi".md')),
        *(("linux", name) for name in ("back\\slash.md", "x" * 250 + ".md", "good.md/below.md")),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("first_import", [False, True])
def test_an_invalid_memory_filename_does_not_block_others(pair, tmp_path, monkeypatch, system, name, first_import):
    _, b, _ = pair
    if not first_import:
        write_file(get_memory_directory(b) / "good.md")
    monkeypatch.setattr(placement, "sys", type("sys", (), {"platform": system}))
    (warning,) = import_memory(b, tmp_path, {"good.md": "good\n", name: "bad\n"}).left_out
    assert repr(name) in warning
    assert {path.name: path.read_text() for path in get_memory_directory(b).iterdir()} == {"good.md": "good\n"}


def test_names_that_collide_on_a_case_insensitive_disk_do_not_overwrite_each_other(pair, tmp_path, monkeypatch):
    _, b, _ = pair
    write_file(get_memory_directory(b) / "local.md", "local")
    monkeypatch.setattr(placement, "ignores_case", lambda directory: True)
    warnings = import_memory(b, tmp_path, {"Notes.md": "one", "notes.md": "two", "LOCAL.md": "three"}).left_out
    assert [warning.split()[0] for warning in warnings] == ["'notes.md'", "'LOCAL.md'"]
    assert {path.name: path.read_text() for path in get_memory_directory(b).iterdir()} == {
        "Notes.md": "one",
        "local.md": "local",
    }


def test_case_sensitivity_is_detected(tmp_path):
    write_file(tmp_path / "probe")
    assert placement.ignores_case(tmp_path / "not yet") == (tmp_path / "PROBE").exists()


@pytest.mark.parametrize(("system", "name"), [("darwin", "caf\u00e9"), ("linux", "cafe\u0301")])
def test_macos_lists_a_directory_by_its_nfc_name(station, tmp_path, monkeypatch, system, name):
    adapter = station("a").adapter
    monkeypatch.setattr(sys, "platform", system)
    assert os.path.basename(adapter.listed_as(str(tmp_path / "cafe\u0301"))) == name
