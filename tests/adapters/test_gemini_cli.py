"""What is particular to Gemini CLI's store. test_contract.py has what all agents share."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from git_agentsync.adapters import load
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common.settings import HookCommand
from git_agentsync.adapters.gemini_cli import format
from git_agentsync.adapters.gemini_cli import store as gemini_store
from git_agentsync.adapters.gemini_cli.store import hash_project_path
from git_agentsync.core import events
from git_agentsync.core.model import MAX_RECORD, Record
from git_agentsync.core.session import Create, Merge, Place
from git_agentsync.errors import AgentsyncError, Damaged, Deferred
from tests.adapters.test_state_machine import ThreeMachines
from tests.support.helpers import assert_branches, settle, share, turns
from tests.support.in_memory import Station
from tests.support.simulators import gemini_cli as gemini

posix = pytest.mark.skipif(sys.platform == "win32", reason="uses a symlink")


@pytest.fixture
def station(tmp_path):
    hub = {}

    def make(name, root=None):
        created = Station("gemini-cli", tmp_path / name, root or tmp_path / f"{name} project", hub)
        created.sim.install()
        return created

    return make


@pytest.fixture
def pair(station):
    a, b = station("a"), station("b")
    return a, b, share(a, b)


def assert_in_sync(*stations):
    """Even with no cache, there is nothing to send and nothing to write."""
    for machine in stations:
        before = machine.sim.snapshot()
        assert machine.push() == 0
        machine.lose_cache()
        machine.pull()
        assert machine.push() == 0
        assert machine.sim.snapshot() == before


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def convert_to_legacy(machine, session):
    """Store it as older releases did: one object, with results only beside their calls."""
    path = machine.sim.path(session)
    metadata, messages = gemini.load(path)
    kept = [
        m for m in messages.values() if "functionResponse" not in str(m["content"]) and m["id"] != gemini.CONTEXT_ID
    ]
    path.unlink()
    return write_file(path.with_suffix(".json"), json.dumps({**metadata, "messages": kept}, indent=2))


def test_a_message_that_a_resume_removes_is_neither_exported_nor_dropped(pair):
    a, b, session = pair
    a.sim.record(session, "info", "Update available")
    a.sim.turn(session, "/src/a.py is broken")
    a.sim.record(session, "error", "Quota exceeded")
    settle(a, b)
    for machine in (a, b):
        machine.sim.resume(session)
        assert not machine.adapter.read(machine.adapter.find(session), machine.state(session).cursor).whole
    assert_in_sync(a, b)
    assert "/src/a.py is broken" in [e.text for e in b.adapter.events(b.records(session)) if type(e) is events.Prompt]


def test_a_cancelled_request_is_never_sent_and_costs_no_full_read(pair):
    a, b, session = pair
    before = a.sim.resume(session)
    a.sim.record(session, "user", [{"text": "never mind"}])
    a.sim.set_history(session, before)
    a.sim.turn(session, "a1")
    assert not a.adapter.read(a.adapter.find(session), a.state(session).cursor).whole
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_explicit_removal_of_the_last_messages_is_a_rewind(pair):
    a, b, session = pair
    before = gemini.load(a.sim.path(session))[1]
    a.sim.turn(session, "mistake")
    settle(a, b)
    removed = [name for name in gemini.load(a.sim.path(session))[1] if name not in before]
    a.sim.append(session, {"$patch": {"removeIds": removed}})
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base")
    assert_in_sync(a, b)


@pytest.mark.parametrize("knows_the_start", [True, False])
def test_a_second_windows_list_of_messages_is_no_rewind(pair, knows_the_start):
    a, b, session = pair
    before = gemini.load(a.sim.path(session))[1]
    a.sim.turn(session, "first window")
    a.sim.append(session, {"$set": {"messages": [*before.values()] if knows_the_start else []}})
    a.sim.turn(session, "second window")
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base", "first window", "second window")
    assert_in_sync(a, b)


def test_a_compression_written_as_a_list_of_messages(pair):
    a, b, session = pair
    fresh = [a.sim.message("user", "the summary"), a.sim.message("gemini", gemini.ACKNOWLEDGEMENT)]
    a.sim.append(session, {"$set": {"messages": fresh}})
    b.sim.turn(session, "b1")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == ["the summary", *turns("b1")]


def test_a_rewind_to_a_lost_message_drops_nothing(pair):
    a, b, session = pair
    a.sim.append(session, {"$rewindTo": "lost in a torn line"})
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base")


def test_masking_outputs_and_joining_messages_stays_local(pair):
    a, b, session = pair
    a.sim.turn(session, "a1")
    settle(a, b)
    context, prompt, *rest = a.sim.resume(session)
    rest[1][2][0]["functionResponse"]["response"] = {"output": "masked"}
    a.sim.set_history(session, [(*context[:2], context[2] + prompt[2]), *rest])
    assert_in_sync(a, b)
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_copies_made_without_a_summary_are_not_new_turns(pair):
    a, b, session = pair
    context, prompt, *rest = a.sim.resume(session)
    copies = [("user", context[2] + prompt[2]), *(turn[1:] for turn in rest)]
    a.sim.set_history(session, [(f"copy-{number}", *turn) for number, turn in enumerate(copies)])
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base")
    assert not any(b"STAYS-BEHIND" in plaintext for plaintext in a.hub[session].values())
    assert [type(e).__name__ for e in b.adapter.events(b.records(session))] == ["Prompt", "Call", "Result", "Reply"]


def test_a_half_written_compression_is_withheld(pair):
    a, _, session = pair
    lines = [("user", "summary"), ("gemini", gemini.ACKNOWLEDGEMENT), ("user", "base")]
    stop = a.sim.run_in(a.root)
    a.sim.append(session, *(a.sim.message(*line) for line in lines))
    assert a.push() == 0
    stop()


def test_a_rewind_into_a_compressions_copies_abandons_their_originals(pair, station):
    a, b, session = pair
    for prompt in ("kept", "mistake"):
        a.sim.turn(session, prompt)
    a.sim.compact(session, "the summary", keep=2)
    settle(a, b)
    b.sim.rewind(session, "b1")
    settle(a, b)
    a.sim.turn(session, "a1")
    settle(a, b)
    for machine in (a, b):
        assert_branches(machine.sim.model_sees(session), ["the summary", *turns("kept")], turns("a1"), turns("b1"))
    assert not any(b"mistake" in record.body for record in a.records(session))
    assert_in_sync(a, b)


def test_a_turn_rewound_elsewhere_stays_among_a_compressions_copies(pair):
    a, b, session = pair
    a.sim.turn(session, "mistake")
    settle(a, b)
    a.sim.compact(session, "the summary", keep=1)
    b.sim.rewind(session, "b1")
    settle(a, b)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == ["the summary", *turns("mistake", "b1")]
    assert_in_sync(a, b)


def test_the_summary_precedes_the_turns_that_were_kept(pair):
    a, _, session = pair
    a.sim.turn(session, "kept")
    a.sim.compact(session, "the summary", keep=1)
    a.push()
    parsed = [event.text for event in a.adapter.events(a.records(session)) if hasattr(event, "text")]
    assert parsed == [*turns("base"), "the summary", *turns("kept")]


class KeepingCopies(ThreeMachines):
    """As Gemini really compresses, with copies of the last turns."""

    steps = (*ThreeMachines.steps, "compact_keeping_one", "compact_keeping_two")

    def compact_keeping_two(self, machine):
        self.compact_keeping_one(machine, keep=2)

    def compact_keeping_one(self, machine, keep=1):
        sim, summary = self.stations[machine].sim, f"summary {next(self.numbers)}"
        prompts = [text for text in self.sees(machine) if text in self.said]
        if self.is_idle(machine) and len(self.said) > 1 and len(prompts) >= keep:
            self.before_import.pop(machine, None)
            self.summaries[summary] = self.understood(machine) - set(prompts[-keep:])
            sim.compact(self.session, summary, keep)


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.sample(3)
def test_three_machines_converge_when_compressions_keep_copies(seed, tmp_path):
    KeepingCopies("gemini-cli", tmp_path).play(seed)


def test_a_call_is_withheld_only_while_gemini_runs_it(pair):
    a, b, session = pair
    a.sim.begin_turn(session, "push it")
    b.sim.turn(session, "b1")
    b.push()
    running = a.adapter.read(local := a.adapter.find(session), None)
    assert not any(b"git push" in record.body for record in running)
    assert (running.end().running, running.end().unfinished) == (True, True)
    with pytest.raises(Deferred, match="open"):
        a.pull()
    a.sim.kill(session)
    killed = a.adapter.read(local, running.end().cursor)
    assert [(b"git push" in record.body, record.finished) for record in killed] == [(True, False)]
    assert (killed.whole, killed.end().running, killed.end().unfinished) == (False, False, True)
    a.pull()
    a.lose_cache()
    settle(a, b)
    assert b"git push" in b.sim.path(session).read_bytes()
    b.sim.turn(session, "b2")
    settle(b, a)
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == [*turns("base", "b1"), "push it", *turns("b2")]
    assert_in_sync(a, b)


def test_a_gemini_that_started_later_or_elsewhere_withholds_nothing(pair, tmp_path):
    a, _, session = pair
    elsewhere = a.sim.run_in(tmp_path / "elsewhere")
    a.sim.begin_turn(session, "killed")
    a.sim.kill(session)
    assert not a.adapter.read(a.adapter.find(session), None).end().running
    elsewhere()
    os.utime(a.sim.path(session), (0, 0))
    later = a.sim.run_in(a.root)
    assert not a.adapter.read(a.adapter.find(session), None).end().running
    later()


def test_a_session_that_gemini_may_have_open_is_deferred(pair):
    a, b, session = pair
    stop = b.sim.run_in(b.root)
    a.sim.turn(session, "a1")
    settle(a, b)  # it has not been opened since the last import
    b.sim.resume(session)
    a.sim.turn(session, "a2")
    with pytest.raises(Deferred, match="open"):
        settle(a, b)
    stop()
    b.pull()
    assert b.sim.model_sees(session) == turns("base", "a1", "a2")


def test_a_log_saved_with_other_spacing_is_unchanged(pair):
    a, b, session = pair
    a.sim.turn(session, "保留")
    a.sim.compact(session, "the summary", keep=1)
    a.sim.rename(session, "标题")
    settle(a, b)
    for machine in (a, b):
        path = machine.sim.path(session)
        path.write_text("".join(json.dumps(json.loads(line)) + "\n" for line in path.read_bytes().splitlines()))
        assert machine.adapter.find(session).title == "标题"
    assert_in_sync(a, b)


@pytest.mark.parametrize(
    "ending", [" (Ann's conflicted copy 2027-01-02)", ".sync-conflict-20270102-030405-ABCDEFG", "-annspc", " 2"]
)
def test_a_conflict_copy_is_no_session_and_is_reported_if_gemini_would_resume_it(pair, ending):
    a, _, session = pair
    path = a.sim.path(session)
    copy = shutil.copy(path, path.with_stem(path.stem + ending))

    def list_sessions():
        adapter = a.adapter
        (local,) = adapter.sessions(None)
        return local.location, [copy.name in error.cause for error in adapter.read(local, None).end().skipped]

    assert list_sessions() == (str(path), [])
    with copy.open("a") as file:
        print(json.dumps({"$set": {"lastUpdated": a.sim.now(60)}}), file=file)
    assert list_sessions() == (str(path), [True])
    path.unlink()
    assert (list(a.adapter.sessions(None)), a.adapter.find(session)) == ([], None)


@pytest.mark.parametrize(
    ("prompts", "title"),
    [
        (["/init", "Here is the user's editor context as a JSON object.\n{}", "fix  the\nbug"], "fix the bug"),
        (["<hook_context>today</hook_context> fix it"], "fix it"),
        (["/help"], "Untitled session"),
    ],
)
def test_a_title_skips_preambles_and_is_never_empty(station, prompts, title):
    a = station("a")
    session = a.sim.start(a.root, prompts[0])
    for prompt in prompts[1:]:
        a.sim.turn(session, prompt)
    (local,) = a.adapter.sessions([a.root])
    assert local.title == title
    assert 0 <= local.updated - local.created < 60_000


@posix
def test_a_linked_or_oversized_side_file_is_skipped_alone(pair, tmp_path):
    a, b, session = pair
    project = a.sim.project(a.root)
    write_file(project / f"{session}/plans/plan.md", "the plan")
    for name in (f"{session}/plans/link.md", f"tool-outputs/session-{session}", f"chats/{session}/link.jsonl"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).symlink_to(write_file(tmp_path / "outside/file", "STAYS-BEHIND").parent)
    for name in (f"{session}/huge.txt", f"chats/{session}/huge.jsonl"):
        os.truncate(write_file(project / name, ""), MAX_RECORD + 1)
    adapter, cursor = a.adapter, None
    for _ in range(2):
        end = adapter.read(adapter.find(session), cursor).end()
        cursor, named = end.cursor, sorted(Path(error.cause.split(" is left out")[0]).name for error in end.skipped)
        assert named == ["huge.jsonl", "huge.txt", "link.jsonl", "link.md", f"session-{session}"]
    settle(a, b)
    assert (b.sim.project(b.root) / f"{session}/plans/plan.md").read_text() == "the plan"
    assert not any(b"STAYS-BEHIND" in plaintext for plaintext in a.hub[session].values())


@posix
def test_a_directory_is_found_by_any_spelling_and_listed_as_gemini_would(station, tmp_path):
    a = station("a")
    os.mkdir(a.root)
    (link := tmp_path / "link").symlink_to(a.root)
    session = a.sim.start(str(link), "before the checkout moved, and left a link")
    assert [item.id for item in a.adapter.sessions([a.root])] == [session]
    assert a.adapter.listed_as(str(link)) == os.path.realpath(a.root)


@posix
def test_a_registered_spelling_without_a_link_is_kept(station, tmp_path, monkeypatch):
    a = station("a", tmp_path / "app")
    os.mkdir(a.root)
    (tmp_path / "App").symlink_to("app")
    # The link stands in for a disk that ignores case, on which `realpath` changes no spelling.
    path = SimpleNamespace(**vars(os.path) | {"realpath": str})
    monkeypatch.setattr(gemini_store, "os", SimpleNamespace(**vars(os) | {"path": path}))
    a.sim.start(str(tmp_path / "App"), "base")
    assert a.adapter.listed_as(a.root) == str(tmp_path / "App")


def test_records_cannot_import_a_workspace(station, tmp_path):
    a = station("a")
    context = [{"text": "<session_context>STAYS-BEHIND</session_context>"}]
    prompt = {"id": "m", "type": "user", "content": [*context, {"text": "hello"}]}
    header = {"startTime": a.sim.now(), "directories": ["/STAYS-BEHIND"]}
    bodies = {
        ("session", "header"): header,
        ("messages", "m"): prompt,
        ("subagents", "sub"): {"metadata": header, "messages": [prompt]},
    }
    records = [Record(*key, json.dumps(body).encode()) for key, body in bodies.items()]
    a.adapter.write(Create(Place("new", a.root, a.root), "new", records), tmp_path / "journal")
    assert a.sim.model_sees("new") == ["hello"]
    assert [b"STAYS-BEHIND" in content for content in a.sim.snapshot().values()] == [False, False]


def test_rollback_allows_a_resume_but_not_a_turn(pair):
    a, b, session = pair
    for prompt in ("a1", "a2"):
        a.sim.turn(session, prompt)
        settle(a, b)
    journal = b.journals[-1]
    b.sim.resume(session)
    resumed = b.sim.path(session).read_bytes()
    b.sim.turn(session, "b1")
    before = b.sim.snapshot()
    with pytest.raises(AgentsyncError, match="since"):
        b.adapter.rollback(b.adapter.find(session), journal)
    assert b.sim.snapshot() == before
    b.sim.path(session).write_bytes(resumed)
    b.adapter.rollback(b.adapter.find(session), journal)
    assert b.sim.model_sees(session) == turns("base", "a1")


def test_a_write_is_deferred_if_the_session_changed_since_it_was_read(pair, tmp_path):
    _, b, session = pair
    local = b.adapter.find(session)
    b.sim.turn(session, "b1")
    with pytest.raises(Deferred, match="meanwhile"):
        b.adapter.write(Merge(Place(session, b.root, b.root), session, [], local), tmp_path / "journal")


def test_a_legacy_json_session_is_synced_and_is_converted_only_when_appended_to(station):
    a, b = station("a"), station("b")
    session = a.sim.start(a.root, "base")
    old = convert_to_legacy(a, session)
    settle(a, b)
    assert b.sim.model_sees(session) == turns("base")
    assert_in_sync(a, b)
    before = a.sim.snapshot()
    b.sim.turn(session, "b1")
    settle(b, a)
    assert a.sim.model_sees(session) == turns("base", "b1")
    assert not old.exists()
    assert_in_sync(a, b)
    a.adapter.rollback(a.adapter.find(session), next(journal for journal in a.journals if journal.exists()))
    assert a.sim.snapshot() == before


def test_geminis_own_conversion_of_a_legacy_session_is_unchanged(station):
    a = station("a")
    session = a.sim.start(a.root, "base")
    convert_to_legacy(a, session)
    a.push()
    a.sim.resume(session)
    assert [found.location for found in a.adapter.sessions(None)] == [str(a.sim.path(session))]
    assert_in_sync(a)


@pytest.mark.parametrize(("days", "retention", "kept"), [(90, "30d", False), (3, "30d", True), (3, "2d", False)])
def test_only_an_import_that_would_soon_expire_is_dated_later(station, days, retention, kept):
    a, b = station("a"), station("b")
    write_file(
        b.sim.store / "settings.json",
        "// mine\n" + json.dumps({"general": {"sessionRetention": {"maxAge": retention}}}),
    )
    a.sim.clock_offset = -days * 86400
    session = share(a, b)
    assert b.sim.listed(b.root) == [session]
    assert (gemini.load(b.sim.path(session))[0]["lastUpdated"] < a.sim.now(60)) == kept
    assert b.adapter.find(session).updated == a.adapter.find(session).updated


def test_side_files_and_sub_agents_are_synced_with_rewritten_paths(pair):
    a, b, session = pair
    theirs, ours = a.sim.project(a.root), b.sim.project(b.root)
    names = [f"tool-outputs/session-{session}/long.txt", f"{session}/plans/plan.md", "tool-outputs/session-sub/x.txt"]
    chat = [
        {"sessionId": "sub", "projectHash": "x", "kind": "subagent", "directories": ["/STAYS-BEHIND"]},
        a.sim.message("user", f"read {theirs / names[2]}"),
    ]
    write_file(theirs / f"chats/{session}/sub.jsonl", "".join(json.dumps(line) + "\n" for line in chat))
    write_file(theirs / "tool-outputs/session-another/x.txt", "STAYS-BEHIND")
    a.sim.turn(session, "".join(f"see {theirs / name} " for name in names))
    for name in names:
        write_file(theirs / name, name)
    settle(a, b)

    def read_referenced_files(machine):
        return [Path(path.strip()) for path in machine.sim.model_sees(session)[2].split("see ")[1:]]

    assert [(path.is_relative_to(ours), path.read_text()) for path in read_referenced_files(b)] == [
        (True, name) for name in names
    ]
    (message,) = gemini.load(ours / f"chats/{session}/sub.jsonl")[1].values()
    assert message["content"] == f"read {ours / names[2]}"
    assert not any(b"STAYS-BEHIND" in plaintext for plaintext in a.hub[session].values())
    assert b.sim.listed(b.root) == [session]
    assert_in_sync(a, b)

    write_file(ours / names[1], "edited by hand")
    settle(b, a)
    assert (theirs / names[1]).read_text() == "edited by hand"

    b.sim.resume(session)
    assert read_referenced_files(b)[0].read_text() == names[0]
    assert b.push() == 0

    moved = a.root + " moved"
    update = a.plan(session, moved)
    a.adapter.write(update, a.home / "journal")
    assert all(path.is_file() and path.is_relative_to(a.sim.project(moved)) for path in read_referenced_files(a))
    assert not any((theirs / name).exists() for name in names)


def test_an_output_that_a_compression_truncated_is_synced(pair):
    a, b, session = pair
    saved = write_file(a.sim.project(a.root) / "tool-outputs/run_shell_command_1.txt", "all of it")
    a.sim.turn(session, f"see {saved}")
    a.sim.compact(session, "the summary", keep=1)
    settle(a, b)
    path = Path(b.sim.model_sees(session)[1].removeprefix("see "))
    assert (path.is_relative_to(b.home), path.read_text()) == (True, "all of it")
    assert_in_sync(a, b)


def test_a_windows_store_path_is_rewritten_to_the_local_copy(pair, tmp_path):
    a, b, session = pair
    store = "C:\\Users\\我\\.gemini"
    a.sim.turn(session, f"see {store}\\tmp\\app\\tool-outputs\\session-{session}\\long.txt")
    a.push()
    records = a.records(session)
    for record in records:
        record.origin = type(record.origin)(store=store)
    b.adapter.write(Create(Place("copy", b.root, b.root), session, records), tmp_path / "journal")
    assert b.sim.model_sees("copy")[2] == f"see {b.sim.project(b.root) / 'tool-outputs/session-copy-synced/long.txt'}"


@pytest.mark.parametrize(
    ("session", "record"),
    [
        ("new", Record("files", "session/../../../escaped", b'"x"')),
        ("new", Record("files", "subagent-outputs/x/../../../escaped", b'"x"')),
        ("new", Record("subagents", "../../../escaped", b"{}")),
        ("new", Record("messages", "m", b'{"$set":{"directories":["/"]}}')),
        ("new", Record("messages", "m", b'{"id":"m","$rewindTo":"x"}')),
        ("new", Record("messages", "m", b'{"id":"m","$set":{"directories":["/"]}}')),
        ("memory", Record("files", "session/GEMINI.md", b'"x"')),
    ],
)
def test_a_record_that_writes_outside_its_session_is_refused(pair, tmp_path, session, record):
    _, b, _ = pair
    before = b.sim.snapshot()
    with pytest.raises(Damaged if record.stream == "messages" else AgentsyncError):
        b.adapter.write(Create(Place(session, b.root, b.root), session, [record]), tmp_path / "journal")
    assert b.sim.snapshot() == before
    assert not list(tmp_path.rglob("*escaped*"))


def test_the_empty_log_that_a_resume_starts_with_does_not_hide_the_session(pair):
    a, _, session = pair
    real = a.sim.path(session)
    header = {"sessionId": session, "projectHash": "x", "lastUpdated": a.sim.now(60)}
    write_file(real.with_name(f"session-later-{session[:8]}.jsonl"), json.dumps(header))
    assert [found.location for found in a.adapter.sessions([a.root])] == [str(real)]


def test_a_directory_name_that_is_taken_is_not_reused(station):
    a, b = station("a"), station("b", "/work/app")
    other = b.sim.start("/other/app", "other")
    session = share(a, b)
    assert (b.sim.listed("/other/app"), b.sim.listed("/work/app")) == ([other], [session])


def test_an_older_releases_directory_is_not_shadowed(station):
    a, b = station("a"), station("b")
    write_file(b.sim.store / "tmp" / hash_project_path(b.root) / "chats/session-x-00000000.json", "")
    with pytest.raises(Deferred, match="older Gemini CLI"):
        share(a, b)


def test_listing_opens_only_this_projects_changed_logs(pair, monkeypatch):
    a, _, session = pair
    a.sim.start("/elsewhere", "other")
    assert len(list(a.adapter.sessions([a.root]))) == 1
    changed = a.sim.start(a.root, "second")
    opened, real = [], format.open_log
    monkeypatch.setattr(format, "open_log", lambda path: opened.append(path) or real(path))
    assert {found.id: found.title for found in a.adapter.sessions([a.root])} == {session: "base", changed: "second"}
    assert opened == [str(a.sim.path(changed))]


@pytest.mark.skipif(sys.platform == "win32", reason="a command needs an extension there")
def test_the_store_follows_the_variable_and_the_command_counts_as_installed(tmp_path):
    write_file(tmp_path / "bin/gemini", "").chmod(0o755)
    env = {"GEMINI_CLI_HOME": str(tmp_path / "elsewhere"), "PATH": str(tmp_path / "bin")}
    adapter = load("gemini-cli", AgentEnv(tmp_path, env))
    assert adapter.check()
    assert adapter.skills_folder() == tmp_path / "elsewhere/.gemini/skills"
    assert adapter.hooks(HookCommand("gemini-cli")).path == adapter.store / "settings.json"


def test_file_changes_and_questions_are_parsed(pair):
    a, _, session = pair
    calls = {
        "write_file": {"file_path": "a.py", "content": "x = 1\n"},
        "replace": {"file_path": "a.py", "old_string": "x = 1", "new_string": "x = 2"},
        "ask_user": {"questions": [{"question": "Which?"}, {"question": "Why?"}]},
        "read_file": {"file_path": "a.py"},
    }
    for name, arguments in calls.items():
        a.sim.answer(session, a.sim.call(session, "", name, arguments), "done")
    a.sim.answer(session, a.sim.call(session, "false"), "(empty)\nExit Code: 1")
    a.push()
    parsed = list(a.adapter.events(a.records(session)))[4:]
    assert [event.meaning for event in parsed[::2]] == [
        (events.FileChange("a.py", "@@ -0,0 +1 @@\n+x = 1"),),
        (events.FileChange("a.py", "@@ -1 +1 @@\n-x = 1\n+x = 2"),),
        (events.Question("Which?"), events.Question("Why?")),
        (),
        (events.Command("false"),),
    ]
    assert [(event.output, event.failed) for event in parsed[1::2]] == [*[("done", False)] * 4, ("", True)]


@pytest.mark.parametrize("text", ["/src/a.py is broken", " ?what", "<session_context> is a tag"])
def test_a_composed_prompt_that_looks_like_a_command_reaches_the_model(station, tmp_path, text):
    a = station("a")
    place = Place(a.adapter.new_id(bytes(16)), a.root, a.root)
    records = a.adapter.compose([events.Prompt(text), events.Reply("Yes.")], place, "")
    a.adapter.write(Create(place, place.id, records), tmp_path / "journal")
    assert a.sim.model_sees(place.id) == [f"Prompt: {text}", "Yes."]


@pytest.mark.parametrize("seen_before", [False, True])
def test_an_unreadable_log_blocks_no_other_session(pair, monkeypatch, seen_before):
    a, _, session = pair
    locked = a.sim.start(a.root, "two")
    if seen_before:
        assert len(list(a.adapter.sessions([a.root]))) == 2
        a.sim.turn(locked, "three")
    path, real = str(a.sim.path(locked)), format.open_log

    def deny_access(name):  # file modes do not stop root
        if name == path:
            raise PermissionError(13, "Permission denied", name)
        return real(name)

    monkeypatch.setattr(format, "open_log", deny_access)
    listed = {item.id: item for item in a.adapter.sessions([a.root])}
    name = locked if seen_before else locked[:8]
    assert listed.keys() == {session, name}
    with pytest.raises(PermissionError):
        a.adapter.read(listed[name], None)
    assert a.adapter.find(locked).location == path  # so that it is not imported a second time
    monkeypatch.undo()
    assert {item.id for item in a.adapter.sessions([a.root])} == {session, locked}


@pytest.mark.parametrize(("suffix", "content"), [(".jsonl", '{"sessionId":"to'), (".json", '{"messages": [')])
def test_a_damaged_log_is_listed_and_cannot_be_read(pair, suffix, content):
    a, _, session = pair
    path = write_file(a.sim.path(session).with_name(f"session-2027-01-02T03-04-0123abcd{suffix}"), content)
    listed = {item.id: item for item in a.adapter.sessions([a.root])}
    assert listed.keys() == {session, "0123abcd"}
    with pytest.raises(AgentsyncError, match=path.name):
        a.adapter.read(listed["0123abcd"], None)


def test_ids_that_users_chose_are_found_and_distinguished(pair, tmp_path):
    a, _, session = pair
    names = ["fix", "my-topic", "my-topic-2"]
    for name in names:
        assert a.adapter.find(name) is None
        a.adapter.write(Create(Place(name, a.root, a.root), session, a.records(session)), tmp_path / name)
    assert len({a.adapter.find(name).location for name in names}) == 3


def test_a_full_stop_after_a_path_is_not_part_of_it(pair):
    a, b, session = pair
    saved = write_file(a.sim.project(a.root) / "tool-outputs/run_shell_command_1.txt", "all of it")
    a.sim.turn(session, f"see {saved}.")
    a.sim.compact(session, "the summary", keep=1)
    settle(a, b)
    path = Path(b.sim.model_sees(session)[1].removeprefix("see ").removesuffix("."))
    assert (path.is_relative_to(b.home), path.read_text()) == (True, "all of it")
