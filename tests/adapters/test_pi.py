"""pi: behavior that the contract suite does not cover."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from git_agentsync.core import events
from git_agentsync.errors import AgentsyncError, Deferred
from tests.support.helpers import settle, share, turns
from tests.support.simulators.pi import message, whole_turn

pytestmark = pytest.mark.parametrize("agent", ["pi"])


def test_a_listing_has_a_mid_log_title_and_the_fork_source(station):
    a = station("a")
    parent_path = "C:\\Users\\me\\.pi\\agent\\sessions\\--C--app--\\2026-01-02T03-04-05-678Z_my_id.jsonl"
    session = a.sim.start(a.root, '<skill name="x">\nlong\n</skill>\n\ntyped', parentSession=parent_path)
    local = a.adapter.find(session)
    assert (local.title, local.forked_from) == ("typed", "my_id") and local.created
    for title in ("one", "two", "one"):
        a.sim.turn(session, "before", output="x" * 100_000)
        a.sim.rename(session, title)
        a.sim.turn(session, "after", output="x" * 100_000)
        assert a.adapter.find(session).title == title
    a.push()
    assert not any(b"parentSession" in record.body for record in a.records(session))


@pytest.mark.parametrize("forked", [False, True])
def test_a_compaction_keeps_its_turns_if_the_first_kept_entry_is_local(pair, forked):
    a, b, session = pair
    a.sim.chain(session, {"type": "custom", "customType": "todo", "id": "state"})
    a.sim.turn(session, "kept")
    settle(a, b)
    if forked:
        b.sim.turn(session, "b1")
    a.sim.compact(session, "summary", first_kept="state")
    settle(a, b)
    expected = ["summary", *turns("kept"), *(turns("b1") if forked else ())]
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == expected


@pytest.mark.parametrize("imports", [1, 2])
def test_an_agent_that_missed_an_import_drops_nothing(pair, imports):
    a, b, session = pair
    old_leaf, names = a.sim.live(session)[-1]["id"], [f"b{number}" for number in range(imports)]
    for name in names:
        b.sim.turn(session, name)
        b.sim.rename(session, name)
        settle(b, a)
    a.sim.chain(session, *whole_turn("unaware"), leaf=old_leaf)
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", *names, "unaware")


@pytest.mark.parametrize("imported", [["wrong"], ["right", "wrong"]])
def test_an_undo_directly_after_an_import_drops_the_turn(pair, imported):
    a, b, session = pair
    for prompt in imported:
        b.sim.turn(session, prompt)
    settle(b, a)
    a.sim.rewind(session, "instead")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", *imported[:-1], "instead")


@pytest.mark.parametrize("source", ["variable", "setting"])
def test_a_flat_session_directory_is_read_and_written(station, source):
    a, b = station("a"), station("b")
    if source == "variable":
        b.env["PI_CODING_AGENT_SESSION_DIR"] = str(b.home / "flat")
    else:
        (b.sim.root / "settings.json").write_text('{"sessionDir": "~/flat"}')
    session = share(a, b)
    (path,) = (b.home / "flat").iterdir()
    assert [local.location for local in b.adapter.sessions([b.root])] == [str(path)] and session in path.name


def configure_session_directory(machine, source, directory):
    """Set pi's session directory for the working directory `directory` to `.pi/sessions` below it."""
    (directory / ".pi").mkdir(parents=True)
    if source == "variable":
        machine.env["PI_CODING_AGENT_SESSION_DIR"] = ".pi/sessions"
    else:
        settings_directory = machine.sim.root if source == "user" else directory / ".pi"
        (settings_directory / "settings.json").write_text('{"sessionDir": "./.pi/sessions"}')
    return directory / ".pi" / "sessions"


@pytest.mark.parametrize("source", ["variable", "user", "project"])
@pytest.mark.parametrize("subdirectory", ["", "src/app"])
def test_a_session_directory_in_the_project_is_read_and_written(station, source, subdirectory):
    a, b = station("a"), station("b")
    directory_a, directory_b = (
        configure_session_directory(machine, source, Path(machine.root, subdirectory)) for machine in (a, b)
    )
    session = a.sim.start(Path(a.root, subdirectory), "base")
    a.sim.path(session).parent.rename(directory_a)
    settle(a, b)
    (log,) = directory_b.iterdir()
    b.sim.path = lambda _: log
    b.sim.turn(session, "there")
    b.lose_cache()
    settle(b, a)
    (log,) = directory_a.iterdir()
    a.sim.path = lambda _: log
    assert a.sim.model_sees(session) == turns("base", "there")


def test_an_import_is_deferred_until_git_ignores_the_session_directory(station):
    a, b = station("a"), station("b")
    session_directory = configure_session_directory(b, "project", Path(b.root))
    subprocess.run(["git", "init", "-q", b.root], check=True)
    with pytest.raises(Deferred, match="does not ignore"):
        share(a, b)
    assert not session_directory.exists()
    Path(b.root, ".gitignore").write_text(".pi/sessions/\n")
    b.pull()
    assert len(list(session_directory.iterdir())) == 1


def test_the_first_format_is_reported(station):
    a = station("a")
    session = a.sim.start(a.root, "base")
    a.sim.append(session, message("user", {"type": "text", "text": "no id"}))
    with pytest.raises(AgentsyncError, match="first format"):
        a.push()


@pytest.mark.skipif(sys.platform == "win32", reason="needs `cat`")
def test_a_running_pi_defers_only_the_sessions_that_it_may_have_open(station, tmp_path):
    a, b = station("a"), station("b", tmp_path)
    with subprocess.Popen(["pi"], executable=shutil.which("cat"), cwd=tmp_path, stdin=subprocess.PIPE):
        session = share(a, b)
        a.sim.turn(session, "later")
        with pytest.raises(Deferred, match="open in pi"):
            settle(a, b)
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "later")


def test_edits_and_the_users_own_commands_are_events(station):
    a = station("a")
    session = a.sim.start(a.root, "base")
    arguments = {"path": "a.py", "edits": [{"oldText": "1", "newText": "2"}]}
    user_command = {"role": "bashExecution", "command": "false", "output": "no", "exitCode": 1}
    a.sim.chain(
        session,
        message("assistant", {"type": "toolCall", "id": "c", "name": "edit", "arguments": arguments}),
        {"type": "message", "message": user_command},
    )
    a.push()
    edit, call, result = list(a.adapter.events(a.records(session)))[-3:]
    assert edit.meaning == (events.FileChange("a.py", "@@ -1 +1 @@\n-1\n+2"),)
    assert (call.meaning, result.id, result.output, result.failed) == ((events.Command("false"),), call.id, "no", True)
