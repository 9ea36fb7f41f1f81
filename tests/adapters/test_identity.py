"""A session is identified as its agent identifies it, whatever its files are called."""

import os
import shutil
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from git_agentsync.adapters.jsonl import listing
from git_agentsync.adapters.pi.store import PiStore
from tests.support.helpers import settle, turns

needs_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="creating a symlink needs a privilege")
pi_only = pytest.mark.parametrize("agent", ["pi"])


def get_alias_paths(machine, session):
    """Return the file or directory that is named after `session`, and the path for it under another id."""
    path = machine.sim.path(session)
    path = path if session[:8] in path.name else path.parent
    other_id = f"ffffffff{str(uuid.uuid4())[8:]}"
    return path, path.with_name(path.name.replace(session, other_id).replace(session[:8], other_id[:8]))


def start_named_session(machine, prompt):
    """Start a session as `pi --session review.jsonl` does, and return its header id."""
    session = machine.sim.start(machine.root, prompt)
    path = machine.sim.path(session).rename(machine.sim.folder(machine.root) / "review.jsonl")
    find_path = machine.sim.path
    machine.sim.path = lambda session_id: path if session_id == session else find_path(session_id)
    return session


@contextmanager
def use_file_name_ids(machine):
    """List sessions as release 2.0 did."""
    summarize = PiStore.summarize

    def summarize_without_id(store, path):
        summary = summarize(store, path)
        summary.id = ""
        return summary

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PiStore, "summarize", summarize_without_id)
        patch.setattr(listing, "group_links", lambda statuses: {})
        yield
    shutil.rmtree(machine.user.folder / "cache", ignore_errors=True)


@needs_symlinks
@pytest.mark.parametrize("agent", ["claude-code", "codex", "copilot-cli", "gemini-cli", "pi", "qwen-code"])
def test_a_symlink_is_not_a_second_session(station):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "base")
    path, link = get_alias_paths(a, session)
    link.symlink_to(path)
    settle(a, b)
    assert list(a.hub) == b.sim.listed(b.root) == [session]
    b.sim.turn(session, "back")
    settle(b, a)
    assert link.is_symlink() and list(a.hub) == [session]
    link.unlink()
    assert a.sim.model_sees(session) == turns("base", "back")


@pytest.mark.parametrize("agent", ["claude-code"])
def test_a_hard_link_is_not_a_second_session(station):
    a = station("a")
    session = a.sim.start(a.root, "base")
    os.link(a.sim.path(session), a.sim.path(session).with_stem("0-login"))
    a.push()
    assert list(a.hub) == [session]


@pytest.mark.parametrize("agent", ["codex", "gemini-cli", "pi"])
@pytest.mark.parametrize("operation", [shutil.copy, shutil.move])
def test_the_header_id_identifies_a_copied_or_renamed_log(station, operation):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "base")
    operation(*get_alias_paths(a, session))
    settle(a, b)
    assert list(a.hub) == b.sim.listed(b.root) == [session]
    assert b.sim.model_sees(session) == turns("base")
    b.sim.turn(session, "back")
    settle(b, a)
    (listed,) = a.adapter.sessions([a.root])
    assert b"re: back" in Path(listed.location).read_bytes()
    assert list(a.hub) == [session] and not a.notes


@pi_only
def test_equal_file_names_are_separate_sessions(station):
    a, b = station("a"), station("b")
    first, second = start_named_session(a, "first"), start_named_session(b, "second")
    settle(a, b)
    b.sim.turn(first, "back")
    settle(b, a)
    assert a.adapter.find(first).location.endswith("review.jsonl")
    for machine in (a, b):
        assert machine.sim.model_sees(first) == turns("first", "back")
        assert machine.sim.model_sees(second) == turns("second")


@pi_only
def test_a_copy_with_turns_of_its_own_is_reported(pair):
    a, b, session = pair
    log = a.sim.path(session)
    copy = Path(shutil.copy(log, log.with_name("backup.jsonl")))
    a.sim.path = lambda _: copy
    a.sim.turn(session, "in the copy")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base")
    assert any(str(copy) in note for note in a.notes)


@pi_only
def test_a_fork_of_an_ignored_named_log_stays_local(station):
    a = station("a")
    session = start_named_session(a, "private")
    a.sim.start(a.root, "fork", parentSession=str(a.sim.path(session)))
    for ignored_id in (session, "review"):
        with a.opened() as workspace:
            workspace.exporter.policy.ignored = {("pi", ignored_id)}
            assert len(workspace.project.sessions("pi")) == 2 and workspace.exporter.due() == []


@pi_only
@pytest.mark.parametrize("loses_state", [False, True])
def test_a_session_that_was_synced_under_its_file_name_keeps_that_id(station, loses_state):
    a, b = station("a"), station("b")
    session = start_named_session(a, "base")
    with use_file_name_ids(a):
        a.push()
    b.pull()
    if loses_state:
        a.lose_cache()
    a.sim.turn(session, "a1")
    settle(a, b)
    b.sim.turn("review", "b1")
    settle(b, a)
    assert list(a.hub) == ["review"] and a.sim.listed(a.root) == [session]
    assert a.sim.model_sees(session) == b.sim.model_sees("review") == turns("base", "a1", "b1")


@pi_only
def test_a_new_log_does_not_inherit_a_synced_file_name_id(station):
    a = station("a")
    old_session = start_named_session(a, "old")
    with use_file_name_ids(a):
        a.push()
    a.sim.delete(old_session)
    a.sim.clock_offset = 1
    new_session = start_named_session(a, "new")
    a.push()
    assert list(a.hub) == ["review", new_session]


@needs_symlinks
@pytest.mark.parametrize("agent", ["copilot-cli"])
def test_a_symlink_that_was_synced_as_a_session_keeps_its_id(station):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "base")
    path, link = get_alias_paths(a, session)
    link.symlink_to(path)
    with use_file_name_ids(a):
        a.push()
    with a.opened() as workspace:
        assert workspace.project.sessions("copilot-cli").keys() == {session, link.name}
    b.pull()
    assert b.sim.model_sees(link.name) == turns("base")


@pytest.mark.parametrize("agent", ["copilot-cli"])
def test_an_imported_copilot_session_has_the_git_root(station):
    a, b = station("a"), station("b")
    Path(b.root, ".git").mkdir(parents=True)
    session = a.sim.start(Path(a.root, "src"), "base")
    settle(a, b)
    assert b.sim.description(session)["git_root"] == b.root
