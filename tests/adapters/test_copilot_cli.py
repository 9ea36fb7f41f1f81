"""Copilot CLI: behavior that the contract suite does not cover."""

import json
import os

import pytest

from git_agentsync.adapters.copilot_cli.store import decode_scalar, encode_scalar, encode_workspace, read_workspace
from git_agentsync.errors import Deferred
from tests.support.helpers import settle, turns
from tests.support.simulators.copilot_cli import whole_turn

pytestmark = pytest.mark.parametrize("agent", ["copilot-cli"])


def test_a_listing_has_the_repository_and_the_fork_source(station):
    a, source = station("a"), "51c87b46-fbb3-406e-8099-f42293f01b94"
    context = {"headCommit": "abc", "hostType": "github", "repositoryHost": "github.com", "repository": "o/r"}
    session = a.sim.start(a.root, "base", **context)
    a.sim.describe(session, branch="topic")
    message = f'Forked from "x" ({source}) as "x (fork)" ({session}).'
    a.sim.append(session, ("session.info", {"infoType": "fork", "message": message}))
    local = a.adapter.find(session)
    assert (local.branch, local.commit, local.remote) == ("topic", "abc", "https://github.com/o/r")
    assert local.forked_from == source and local.created


def test_workspace_yaml_determines_the_project(station, tmp_path):
    a = station("a")
    session = a.sim.start(a.root, "base")
    assert [local.id for local in a.adapter.sessions([a.root])] == [session]
    a.sim.describe(session, cwd=tmp_path / "elsewhere")
    assert list(a.adapter.sessions([a.root])) == []


@pytest.mark.parametrize(
    ("scalar", "text"),
    [
        ("C:\\src\\app", "C:\\src\\app"),
        ("'a: ''b'''", "a: 'b'"),
        ('"a\\tb"', "a\tb"),
        ("|-\n  one\n\n  cwd: two", "one\n\ncwd: two"),
        ("folded\n  in two", "folded in two"),
        (encode_scalar('"\\\x85\u2028\n😀'), '"\\\x85\u2028\n😀'),
    ],
)
def test_workspace_yaml_scalars(agent, tmp_path, scalar, text):
    path = tmp_path / "workspace.yaml"
    path.write_text(f"cwd: /app\nname: {scalar}\nuser_named: true\n", encoding="utf-8")
    entries = read_workspace(str(path))
    assert [decode_scalar(value) for value in entries.values()] == ["/app", text, "true"]
    assert encode_workspace(entries).decode() == path.read_text(encoding="utf-8")


def test_a_generated_title_does_not_replace_the_users_title(pair):
    a, b, session = pair
    a.sim.rename(session, "mine")
    a.push()
    b.sim.describe(session, name="automatic")
    settle(b, a)
    assert [machine.adapter.find(session).title for machine in (a, b)] == ["mine", "mine"]


def test_the_plan_and_working_files_are_synced(pair):
    a, b, session = pair
    a.sim.path(session, "files").mkdir()
    for name in ("plan.md", "files/notes.txt", "session.db"):
        a.sim.path(session, name).write_text(name)
    settle(a, b)
    assert all(b.sim.path(session, name).read_text() == name for name in ("plan.md", "files/notes.txt"))
    assert not b.sim.path(session, "session.db").exists()


@pytest.mark.parametrize("rewound_before", [False, True])
def test_a_log_truncated_without_a_rewind_drops_no_turn(pair, rewound_before):
    a, b, session = pair
    if rewound_before:
        a.sim.turn(session, "mistake")
        a.sim.rewind(session, "kept")
    else:
        a.sim.turn(session, "kept")
    settle(a, b)
    a.sim.cut(session)
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "kept")


def test_a_rewind_drops_a_compaction_and_needs_no_cache(pair):
    a, b, session = pair
    a.sim.turn(session, "mistake")
    a.sim.compact(session, "summary of the mistake")
    settle(a, b)
    a.sim.rewind(session, "instead")
    a.lose_cache()
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "instead")


def test_a_failed_or_subagent_compaction_is_ignored(pair):
    a, _, session = pair
    a.sim.append(session, ("session.compaction_complete", {"success": False}))
    compaction = "session.compaction_complete", {"success": True, "summaryContent": "theirs"}
    a.sim.append(session, *whole_turn("delegated"), compaction, agentId="1")
    a.push()
    assert not any(record.compaction for record in a.records(session))
    assert len(list(a.adapter.events(a.records(session)))) == 4


def test_a_lock_counts_only_while_its_process_runs(pair):
    a, b, session = pair
    a.sim.turn(session, "later")
    (lock := b.sim.path(session, f"inuse.{os.getpid()}.lock")).touch()
    with pytest.raises(Deferred, match="open in Copilot CLI"):
        settle(a, b)
    os.utime(lock, (1, 1))
    (b.sim.root / "open-sessions-state.json").write_text(json.dumps({session: {"refreshedAt": "2020-01-01T00:00:00Z"}}))
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "later")


@pytest.mark.parametrize("marker", [{"source": "skill-pdf"}, {"source": "agent-1"}, {"isAutopilotContinuation": True}])
def test_an_injected_message_is_synced_but_is_not_a_prompt(pair, marker):
    a, b, session = pair
    a.sim.append(session, ("user.message", {"content": "injected", **marker}))
    settle(a, b)
    assert b.sim.model_sees(session)[-1] == "injected"
    assert list(b.adapter.events(b.records(session)))[-1].text == "re: base"
