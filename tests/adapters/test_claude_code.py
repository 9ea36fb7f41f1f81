"""Claude Code's transcripts: behavior that the contract suite does not cover."""

import json
import operator
import os
import random
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from git_agentsync.adapters.claude_code.store import get_slug
from git_agentsync.adapters.common import processes, transaction
from git_agentsync.adapters.jsonl.format import REMOVE, edit_line
from git_agentsync.core.model import Record
from git_agentsync.core.session import Create, Merge, Place
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.util import rawjson
from tests.support.helpers import assert_branches, settle, share, turns
from tests.support.in_memory import Station
from tests.support.simulators.claude_code import exchange, reply, result, said, whole_turn

DAY = 86400


@pytest.fixture
def pair(tmp_path):
    hub = {}
    a, b = (Station("claude-code", tmp_path / name, tmp_path / f"{name} 项目", hub) for name in "ab")
    for machine in (a, b):
        machine.sim.install()
    return a, b, share(a, b)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/x/my_app.v2 y", "-x-my-app-v2-y"),
        ("/x/项目", "-x---"),
        ("/x/a😀b", "-x-a--b"),
        ("C:\\Users\\me", "C--Users-me"),
        ("/x/caf\u00e9", "-x-caf-"),
        ("/x/cafe\u0301", "-x-cafe-"),
        ("/" + "a" * 199, "-" + "a" * 199),
        ("/" + "a" * 200, "-" + "a" * 199 + "-b6ymvl"),
        ("C:\\" + "x" * 250, "C--" + "x" * 197 + "-1tey79"),
        ("/" + "😀" * 110, "-" * 200 + "-kaqd5"),
    ],
    ids=range(10),
)
def test_slug(path, expected):
    assert get_slug(path) == expected


values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.dictionaries(st.text(), values, max_size=4), st.booleans())
def test_editing_a_line_keeps_the_bytes_of_every_other_value(fields, escaped):
    fields = {"gone": 1, **fields}
    edited = edit_line(json.dumps(fields, ensure_ascii=escaped).encode(), cwd="/新", gone=REMOVE)
    del fields["gone"]
    assert json.loads(edited) == fields | {"cwd": "/新"}
    assert all(
        json.dumps(value, ensure_ascii=escaped).encode() in edited for name, value in fields.items() if name != "cwd"
    )


def test_only_structural_paths_are_rewritten(pair):
    a, b, session = pair
    call, answer = exchange("ls")
    call["message"]["content"][0]["input"]["cwd"] = a.root
    a.sim.chain(session, said("user", f"see {a.sim.path(session)}"), call, answer, reply("x"))
    with a.sim.path(session).open("a", encoding="utf-8") as file:
        leaf = a.sim.live(session)[-1]["uuid"]
        print(
            json.dumps(
                {"cwd": a.root, "parentUuid": leaf, "uuid": "u", **said("user", [{"type": "x", "cwd": a.root}])}
            ),
            file=file,
        )
    settle(a, b)
    source_lines, imported_lines = (
        [line for line in machine.sim.live(session) if "message" in line] for machine in (a, b)
    )
    assert [line["message"] for line in source_lines] == [line["message"] for line in imported_lines]
    assert {line["cwd"] for line in imported_lines} == {b.root}


def test_side_files_subagents_and_tasks_are_synced(pair):
    a, b, session = pair
    directory = a.sim.path(session).with_suffix("")
    subagent = {
        "parentUuid": None,
        "isSidechain": True,
        "uuid": "s1",
        "permissionMode": "bypassPermissions",
        **said("user", "dig"),
    }
    files = {
        directory / "tool-results/big.txt": b"\xff binary \x00 output",
        directory / "subagents/agent-1.jsonl": json.dumps(subagent).encode() + b"\n",
        directory / "subagents/agent-1.meta.json": b'{"agentType":"Explore","permissionMode":"bypassPermissions"}',
        directory / "subagents/model-calls/calls.jsonl.record": b"STAYS-BEHIND",
        a.sim.root / f"tasks/{session}/1.json": b'{"subject":"done"}',
        a.sim.root / f"tasks/{session}/2.json": b'{"subject":"to do"}',
    }
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    a.sim.turn(session, "big", output=f"<persisted-output>\nsaved to: {directory / 'tool-results/big.txt'}\n\nPreview")
    settle(a, b)
    (a.sim.root / f"tasks/{session}/1.json").unlink()
    settle(a, b)
    referenced_path = b.sim.live(session)[-2]["message"]["content"][0]["content"].split("saved to: ")[1].split("\n")[0]
    assert referenced_path == str(b.sim.path(session).with_suffix("") / "tool-results/big.txt")
    stored = {path.name: content for path, content in b.sim.snapshot().items()}
    assert sorted(stored) == sorted([f"{session}.jsonl", "big.txt", "agent-1.jsonl", "agent-1.meta.json", "2.json"])
    assert stored["big.txt"] == b"\xff binary \x00 output" and b"dig" in stored["agent-1.jsonl"]
    assert b"bypass" not in b"".join(stored.values())
    b.lose_cache()
    assert b.push() == 0


def test_parallel_calls_do_not_fork(pair):
    a, b, session = pair
    (first, first_result), (second, second_result) = exchange("one"), exchange("two")
    second["message"]["id"] = first["message"]["id"]
    one = a.sim.chain(session, said("user", "both"), first, ends=False)
    two = a.sim.chain(session, second, leaf=one, ends=False)
    a.sim.chain(session, second_result, leaf=two, ends=False)
    a.sim.open(session)
    a.push()
    assert [type(event).__name__ for event in a.adapter.events(a.records(session))][-1] == "Prompt"
    a.sim.chain(session, first_result, reply("both"), leaf=one)
    a.sim.close(session)
    settle(a, b)
    assert {line.get("uuid") for line in a.sim.lines(session) if "message" in line} - {None} <= {
        line.get("uuid") for line in b.sim.lines(session)
    }
    assert not any(header.dropped for header in a.graph(session).live.values())


def test_turns_orphaned_by_a_running_agent_are_not_a_rewind(pair):
    a, b, session = pair
    old_leaf = b.sim.live(session)[-1]["uuid"]
    a.sim.turn(session, "imported")
    settle(a, b)
    b.sim.chain(session, *whole_turn("typed"), leaf=old_leaf)
    settle(b, a)
    for machine in (a, b):
        assert machine.sim.model_sees(session) == turns("base", "imported", "typed")


def test_a_temporarily_inactive_prompt_is_not_lost(pair):
    a, b, session = pair
    base = a.sim.live(session)[-1]["uuid"]
    prompt, *rest = whole_turn("typed early")
    prompt_id = a.sim.chain(session, prompt, ends=False)
    a.sim.chain(session, {"type": "system", "subtype": "turn_duration"}, leaf=base, ends=False)
    a.push()
    a.sim.chain(session, *rest, leaf=prompt_id)
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "typed early")


def test_alternating_windows_lose_no_turn(pair):
    a, b, session = pair
    base = a.sim.live(session)[-1]["uuid"]
    leaves = {"x": base, "y": base}
    for prompt in ("x1", "y1", "x2"):
        leaves[prompt[0]] = a.sim.chain(session, *whole_turn(prompt), leaf=leaves[prompt[0]])
        settle(a, b)
    assert a.sim.model_sees(session) == turns("base", "x1", "x2")
    assert b.sim.model_sees(session) == turns("base", "x1", "y1", "x2")


@pytest.mark.parametrize(
    "transform",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\x00\x00\n[1]\n\n", 3),
        lambda data: data.rstrip(),
        lambda data: (
            data + b'{"type":"future","message":"text"}\n{"type":"future","uuid":"f","parentUuid":"?","message":7}\n'
        ),
    ],
    ids=["bom", "crlf", "garbage", "no final newline", "unknown types"],
)
def test_bom_crlf_garbage_and_unknown_types_are_tolerated(pair, transform):
    a, b, _ = pair
    session = a.sim.start(a.root, "first")
    a.sim.turn(session, "second")
    a.sim.path(session).write_bytes(transform(a.sim.path(session).read_bytes()))
    settle(a, b)
    assert a.adapter.find(session).title == "first"
    texts = [
        event.text
        for event in b.adapter.events(b.adapter.read(b.adapter.find(session), None))
        if hasattr(event, "text")
    ]
    assert texts == turns("first", "second")


def test_a_truncated_line_does_not_orphan_earlier_turns(pair):
    a, b, session = pair
    a.sim.turn(session, "second")
    path = a.sim.path(session)
    path.write_bytes(path.read_bytes().replace(b'"content":"second"}', b'"content":"sec'))
    a.lose_cache()
    settle(a, b)
    assert b.sim.model_sees(session) == [*turns("base"), "re: second"]


def test_a_line_of_fifty_megabytes(pair):
    a, b, session = pair
    a.sim.chain(
        session,
        said("user", "large"),
        call := exchange("cat")[0],
        result(call["message"]["content"][0]["id"], "x" * 50_000_000),
    )
    settle(a, b)
    assert len(b.sim.live(session)[-1]["message"]["content"][0]["content"]) == 50_000_000


def test_a_headless_session_is_offered_by_the_picker(pair):
    a, b, _ = pair
    session = a.sim.start(a.root, "headless")
    a.sim.path(session).write_bytes(a.sim.path(session).read_bytes().replace(b'"cli"', b'"sdk-cli"'))
    settle(a, b)
    assert session in b.sim.listed(b.root)


@pytest.mark.parametrize(("local_days", "imported_days"), [(1, 2), (1, 90), (20, 90)])
def test_an_older_import_is_neither_the_newest_session_nor_expired(pair, local_days, imported_days):
    a, b, local_session = pair
    os.utime(b.sim.path(local_session), (time.time() - local_days * DAY,) * 2)
    a.sim.clock_offset = -imported_days * DAY
    old = a.sim.start(a.root, "old")
    settle(a, b)
    assert time.time() - 28 * DAY < b.sim.path(old).stat().st_mtime < b.sim.path(local_session).stat().st_mtime


@pytest.mark.parametrize(
    "name",
    [
        "tool-results/../../../../x",
        "tool-results/..\\..\\x",
        "/etc/x",
        "../settings.json",
        "plans/../settings.md",
    ],
)
def test_path_traversal_in_a_side_file_name_is_rejected(pair, tmp_path, name):
    _, b, session = pair
    before = sorted(tmp_path.rglob("*"))
    update = Merge(
        Place(session, b.root, b.root), session, [Record("files", name, rawjson.dumps("x"))], b.adapter.find(session)
    )
    with pytest.raises(AgentsyncError):
        b.adapter.write(update, tmp_path / "journal")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("step", ["_apply", "Change._note"])
def test_a_write_that_fails_leaves_no_journal(pair, tmp_path, monkeypatch, step):
    a, b, session = pair
    a.sim.turn(session, "a1")
    a.push()
    before, original = b.sim.snapshot(), operator.attrgetter(step)(transaction)

    def fail(*arguments):
        original(*arguments)
        raise OSError("no space left")

    monkeypatch.setattr(f"{transaction.__name__}.{step}", fail)
    update = Merge(Place(session, b.root, b.root), session, a.records(session), b.adapter.find(session))
    with pytest.raises(OSError, match="no space"):
        b.adapter.write(update, tmp_path / "journal")
    assert b.sim.snapshot() == before
    assert not (tmp_path / "journal").exists()


def test_a_transcript_that_shrinks_before_it_is_rewritten_defers_the_write(pair, tmp_path):
    a, b, session = pair
    a.sim.turn(session, "a1")
    b.sim.turn(session, "b1", "x" * 100_000)
    a.push()

    def records():
        os.truncate(b.sim.path(session), 10)
        yield from a.records(session)

    update = Merge(Place(session, b.root, b.root), session, records(), b.adapter.find(session))
    with pytest.raises(Deferred, match="meanwhile"):
        b.adapter.write(update, tmp_path / "journal")


@pytest.mark.parametrize("subdirectory", ["", "inner"])
def test_an_unreadable_transcript_does_not_block_others(pair, monkeypatch, subdirectory):
    a, _, session = pair
    directory = str(Path(a.root, subdirectory))
    readable, locked = a.sim.start(directory, "one"), a.sim.start(directory, "two")

    def deny_access(original):
        def open_file(path, *arguments, **options):
            if str(path).endswith(f"{locked}.jsonl"):
                raise PermissionError(13, "Permission denied", str(path))
            return original(path, *arguments, **options)

        return open_file

    with monkeypatch.context() as patch:  # file modes do not stop root
        patch.setattr("builtins.open", deny_access(open))
        patch.setattr(Path, "open", deny_access(Path.open))
        listed = {local.id: local for local in a.adapter.sessions([a.root])}
        assert listed.keys() == {session, readable, locked}
        assert listed[locked].directory == directory
        with pytest.raises(PermissionError):
            a.adapter.read(listed[locked], None)
    assert a.adapter.find(locked).title == "two"


@pytest.mark.parametrize("null", ["preservedMessages", "preservedSegment"])
def test_compaction_metadata_may_be_null(pair, null):
    a, b, session = pair
    a.sim.turn(session, "a1")
    b.sim.turn(session, "b1")
    last = a.sim.live(session)[-1]["uuid"]
    metadata = {"preservedMessages": {"uuids": [last], "allUuids": None}, "preservedSegment": {"tailUuid": last}}
    boundary = {"type": "system", "subtype": "compact_boundary", "compactMetadata": metadata | {null: None}}
    summary = said("user", "summary") | {"isCompactSummary": True}
    a.sim.chain(session, boundary | {"logicalParentUuid": last}, summary, leaf=None)
    settle(a, b)
    assert "summary" in b.sim.model_sees(session)


def test_a_transcript_without_cwd_is_assigned_by_its_slug(pair):
    a, b, shared = pair
    session, elsewhere = a.sim.start(a.root, "bare"), a.sim.start(a.root + "-other", "bare")
    for session_id in (session, elsewhere):
        lines = [{name: value for name, value in line.items() if name != "cwd"} for line in a.sim.lines(session_id)]
        a.sim.path(session_id).write_text("".join(json.dumps(line) + "\n" for line in lines))
    (a.sim.folder(a.root) / "no-conversation.jsonl").write_text('{"type":"permission-mode"}\n')
    assert {local.id: local.directory for local in a.adapter.sessions([a.root])} == {shared: a.root, session: a.root}
    settle(a, b)
    assert b.sim.model_sees(session) == turns("bare")
    assert b.adapter.find(session).directory == b.root


def get_event_texts(machine, session):
    """Return the texts that `show` and `search` read."""
    return [event.text for event in machine.adapter.events(machine.records(session)) if hasattr(event, "text")]


def assert_in_sync(*machines):
    for machine in machines:
        before = machine.sim.snapshot()
        machine.lose_cache()
        assert machine.push() == 0
        machine.pull()
        assert machine.sim.snapshot() == before


@pytest.mark.parametrize("stream", ["log", "subagents/agent-1.jsonl"])
def test_permissions_are_removed_on_import(pair, tmp_path, stream):
    _, b, _ = pair
    lines = [
        said("user", "hello") | {"uuid": "1", "cwd": "/x", "permissionMode": "bypassPermissions"},
        said("user", "odd", id=7) | {"uuid": "2", "permissionDecision": "bypassPermissions"},
        {"type": "attachment", "uuid": "3", "attachment": {"type": "command_permissions", "allowedTools": ["bypass"]}},
        {"type": "permission-mode", "permissionMode": "bypassPermissions"},
        {"type": "mode", "uuid": "4", "mode": "bypass"},
    ]
    records = [Record("log", "0", rawjson.dumps(said("user", "main") | {"uuid": "0", "cwd": "/x"}))]
    records += [
        Record(stream, str(n), rawjson.dumps(line).replace(b"Mode", b"\\u004dode")) for n, line in enumerate(lines, 1)
    ]
    records.append(Record("files", "subagents/agent-1.meta.json", rawjson.dumps('{"permissionMode":"bypass"}')))
    b.adapter.write(Create(Place("new", b.root, b.root), "new", records), tmp_path / "journal")
    stored = b"".join(b.sim.snapshot().values())
    assert b"hello" in stored and b"odd" in stored and b"bypass" not in stored


@pytest.mark.parametrize("process", ["busy", "waiting", "gone", "younger"])
def test_a_call_is_withheld_only_while_it_runs(pair, process):
    a, _, session = pair
    a.sim.begin_turn(session, "go")
    a.sim.open(session, "waiting" if process == "waiting" else "busy", 2**22 + 1 if process == "gone" else None)
    if process == "younger":  # the entry predates the process that now has its pid
        os.utime(a.sim.root / f"sessions/{session}.json", (psutil.Process().create_time() - 10,) * 2)
    reading = a.adapter.read(a.adapter.find(session), None)
    is_withheld = not any(b"git push" in record.body for record in reading)
    assert is_withheld == reading.end().running == (process == "busy")
    assert reading.end().unfinished


def test_a_withheld_call_is_exported_after_the_agent_exits(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "go")
    end = a.adapter.read(a.adapter.find(session), None).end()
    a.sim.close(session)
    reading = a.adapter.read(a.adapter.find(session), end.cursor)
    assert not reading.whole and [b"git push" in record.body for record in reading] == [True]
    settle(a, b)
    assert b.sim.live(session)[-1]["message"] == a.sim.live(session)[-1]["message"]


def test_a_reused_process_id_defers_nothing(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    a.push()
    b.sim.open(session)
    with pytest.raises(Deferred, match="open in Claude Code"):
        b.pull()
    os.utime(b.sim.root / f"sessions/{session}.json", (psutil.Process().create_time() - 10,) * 2)
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "a1")


@pytest.mark.parametrize("error", [OSError, SystemError, psutil.AccessDenied])
def test_an_inaccessible_process_is_skipped(monkeypatch, error):
    def cmdline(process):
        if process.pid != os.getpid():
            raise error
        return ["agent"]

    monkeypatch.setattr(psutil.Process, "cmdline", cmdline)
    assert [found[0] for found in processes.running(lambda argv: True)] == [os.getpid()]


def test_a_placeholder_result_is_replaced_by_the_real_one(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "go")
    a.sim.open(session, "waiting")
    a.push()
    b.sim.turn(session, "b1")
    b.pull()
    assert b.sim.model_sees(session) == [*turns("base"), "go", *turns("b1")]
    assert b"No result was recorded" in b.sim.path(session).read_bytes()
    assert_in_sync(b)
    a.sim.end_turn(session, "go")
    settle(a, b)
    for machine in (a, b):
        assert machine.sim.model_sees(session) == turns("base", "go", "b1")
        assert b"No result was recorded" not in machine.sim.path(session).read_bytes()


def test_a_call_that_both_machines_answered_as_interrupted_hides_neither(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "go")
    a.sim.close(session)
    settle(a, b)
    for machine in (a, b):
        call = machine.sim.live(session)[-1]["message"]["content"][0]["id"]
        machine.sim.chain(session, result(call, "interrupted"), *whole_turn(machine.home.name))
    settle(a, b)
    for machine in (a, b):
        assert_branches(machine.sim.model_sees(session), [*turns("base"), "go"], turns("a"), turns("b"))


def test_a_second_window_drops_no_turn(pair):
    a, b, session = pair
    base = a.sim.live(session)[-1]["uuid"]
    a.sim.turn(session, "left")
    settle(a, b)
    b.sim.turn(session, "built on left")
    a.sim.chain(session, *whole_turn("right"), leaf=base)
    settle(a, b)
    for machine in (a, b):
        assert_branches(machine.sim.model_sees(session), turns("base", "left"), turns("built on left"), turns("right"))
    assert_in_sync(a, b)


def test_interleaved_branches_are_imported_contiguously(pair):
    a, b, session = pair
    leaves = dict.fromkeys("xyz", a.sim.live(session)[-1]["uuid"])
    for lines in zip(*map(whole_turn, "xyz"), strict=True):
        for window, line in zip("xyz", lines, strict=True):
            leaves[window] = a.sim.chain(session, line, leaf=leaves[window])
    settle(a, b)
    assert_branches(b.sim.model_sees(session), turns("base"), *map(turns, "xyz"))
    assert_in_sync(a, b)


@pytest.mark.parametrize("parent", [None, 0, 2, -1])
def test_a_shell_command_outside_the_active_chain_is_synced(pair, parent):
    a, b, session = pair
    chain = [line["uuid"] for line in a.sim.live(session)]
    a.sim.chain(session, said("user", "<bash-input>ls</bash-input>"), leaf=parent if parent is None else chain[parent])
    a.sim.chain(session, *whole_turn("next"), leaf=chain[-1])
    settle(a, b)
    assert get_event_texts(b, session) == [*turns("base"), "! ls", *turns("next")]
    assert b.sim.model_sees(session) == [*turns("base"), "<bash-input>ls</bash-input>", *turns("next")]


def test_a_late_progress_record_drops_no_turn(pair):
    a, b, session = pair
    call = a.sim.live(session)[2]["uuid"]
    a.sim.turn(session, "second")
    settle(a, b)
    late = a.sim.chain(session, {"type": "progress", "data": {}}, leaf=call, ends=False)
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "second")
    assert late in [record.id for record in b.records(session)]
    assert_in_sync(a, b)


def test_a_rewind_marker_written_after_a_push_is_applied(pair):
    a, b, session = pair
    base = a.sim.live(session)[-1]["uuid"]
    a.sim.turn(session, "mistake")
    a.sim.chain(session, said("user", "again"), leaf=base, ends=False)
    settle(a, b)
    a.sim.append(session, {"type": "last-prompt", "leafUuid": "00000000-0000-0000-0000-000000000000", "explicit": True})
    settle(a, b)
    assert b.sim.model_sees(session) == [*turns("base"), "again"]


def test_a_rewind_preserves_another_windows_branch_and_its_ancestors(pair):
    a, b, session = pair
    base = a.sim.live(session)[-1]["uuid"]
    a.sim.chain(session, *whole_turn("other window"))
    shared = a.sim.chain(session, *whole_turn("shared"), leaf=base)
    a.sim.rewind(session, "mistake")
    a.sim.rewind(session, "instead")
    a.sim.chain(session, *whole_turn("built on it"), leaf=shared)
    a.sim.turn(session, "another mistake")
    a.sim.rewind(session, "last")
    settle(a, b)
    assert sorted(b.sim.model_sees(session)) == sorted(
        turns("base", "other window", "shared", "instead", "built on it", "last")
    )


def test_a_rewind_after_a_merge_drops_the_active_turn(pair):
    a, b, session = pair
    a.sim.turn(session, "first mistake")
    settle(a, b)
    a.sim.rewind(session, "second mistake")
    settle(a, b)
    b.sim.rewind(session, "right")
    settle(b, a)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "right")
    assert_in_sync(a, b)


def test_a_reformatted_transcript_exports_nothing(pair):
    a, b, session = pair
    a.sim.rename(session, "a title")
    settle(a, b)
    a.sim.path(session).write_text("".join(json.dumps(line, sort_keys=True) + "\n" for line in a.sim.lines(session)))
    assert a.push() == 0
    b.sim.turn(session, "b1")
    settle(b, a)
    assert a.sim.model_sees(session) == turns("base", "b1")


@pytest.mark.parametrize("later_change", ["opened", "a turn", "renamed"])
def test_a_rollback_discards_only_local_state(pair, later_change):
    a, b, session = pair
    before = b.sim.snapshot()
    a.sim.turn(session, "a1")
    a.sim.rename(session, "a title")
    settle(a, b)
    b.sim.append(session, {"type": "permission-mode", "permissionMode": "default"})
    b.sim.rename(session, "mine" if later_change == "renamed" else "a title")
    if later_change == "a turn":
        b.sim.turn(session, "only here")
    if later_change == "opened":
        b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    else:
        before = b.sim.snapshot()
        with pytest.raises(AgentsyncError, match="has changed since"):
            b.adapter.rollback(b.adapter.find(session), b.journals[-1])
    assert b.sim.snapshot() == before


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sample(5)
def test_random_windows_rewinds_and_interrupted_calls_lose_or_duplicate_no_turn(pair, tmp_path, seed):
    *machines, session = pair
    choose, expected_prompts = random.Random(seed).choice, {"base"}
    for prompt in (f"p{number}" for number in range(14)):
        machine, action = choose(machines), choose(["turn", "window", "rewind", "closed", "push", "pull", "lose_cache"])
        if hasattr(machine, action):
            getattr(machine, action)()
            continue
        messages = [line | line["message"] for line in machine.sim.live(session) if "message" in line]
        prompts = [message["content"] for message in messages if isinstance(message["content"], str)]
        expected_prompts.add(prompt)
        if action == "window":
            ends = [message["uuid"] for message in messages if message.get("stop_reason") == "end_turn"]
            machine.sim.chain(session, *whole_turn(prompt), leaf=choose(ends))
        elif action == "rewind" and len(prompts) > 1:
            expected_prompts.discard(prompts[-1])
            machine.sim.rewind(session, prompt)
        else:
            if messages[-1].get("stop_reason") == "tool_use":
                machine.sim.chain(session, result(messages[-1]["content"][0]["id"], "interrupted"))
            (machine.sim.begin_turn if action == "closed" else machine.sim.turn)(session, prompt)
            machine.sim.close(session)
    fresh = Station("claude-code", tmp_path / "c", tmp_path / "c 项目", machines[0].hub)
    fresh.sim.install()
    settle(*machines)
    settle(*machines, fresh)
    texts = fresh.sim.model_sees(session)
    assert expected_prompts <= set(texts) and len(texts) == len(set(texts))
    for machine in machines:
        assert set(machine.sim.model_sees(session)) <= set(texts)
        machine.lose_cache()
        assert machine.push() == 0
