"""The record subtypes of Qwen Code 0.35: settings and context snapshots stay local, and history edits are synced."""

import pytest

from git_agentsync.adapters.qwen_code import format
from tests.support.helpers import settle, turns
from tests.support.simulators.qwen_code import said, system, whole_turn

pytestmark = pytest.mark.parametrize("agent", ["qwen-code"])

LOCAL_SUBTYPES = (
    *("permission_context_snapshot", "memory_catalog_snapshot", "session_approval_mode", "session_workflow_mode"),
    *("session_automatic_memory", "session_execution_engine", "session_unknown_setting", "unknown_snapshot"),
)


def get_exported_bytes(machine, session):
    return b"".join(machine.hub[session].values())


def test_settings_and_snapshots_stay_local(pair):
    a, b, session = pair
    shared_subtypes = ("microcompaction", "session_clear", "input_rejected")
    a.sim.chain(session, *(system(subtype, value="STAYS-BEHIND") for subtype in LOCAL_SUBTYPES))
    a.sim.chain(session, *map(system, shared_subtypes))
    prompt, *rest = whole_turn("after")
    a.sim.chain(session, prompt | {"executionContext": {"approvalMode": "STAYS-BEHIND"}}, *rest)
    settle(a, b)
    assert b"STAYS-BEHIND" not in get_exported_bytes(a, session)
    assert b.sim.model_sees(session) == turns("base", "after")
    assert {line.get("subtype") for line in b.sim.live(session)} >= set(shared_subtypes)


@pytest.mark.parametrize("key", ["qwen-code:permission-context", "qwen-code:memory-catalog-snapshot"])
def test_snapshot_parts_are_removed_from_a_compressed_history(pair, key):
    a, b, session = pair
    snapshot = {"text": "STAYS-BEHIND", "partMetadata": {key: "yolo"}}
    history = [said("user", {"text": "kept"}, snapshot), said("assistant", {"text": "re: kept"})]
    a.sim.chain(session, system("chat_compression", compressedHistory=[line["message"] for line in history]))
    settle(a, b)
    assert b"STAYS-BEHIND" not in get_exported_bytes(a, session)
    assert b.sim.model_sees(session) == turns("kept")


def test_an_approval_mode_that_an_earlier_release_exported_is_not_imported(pair, monkeypatch):
    a, b, session = pair
    a.sim.chain(session, system("session_approval_mode", mode="EXPORTED-MODE"))
    a.sim.turn(session, "after")
    with monkeypatch.context() as patch:
        patch.setattr(format, "_is_local", lambda subtype: subtype == "ui_telemetry")
        a.push()
    assert b"EXPORTED-MODE" in get_exported_bytes(a, session)
    a.lose_cache()
    a.sim.turn(session, "last")
    settle(a, b)
    assert b"EXPORTED-MODE" not in b.sim.path(session).read_bytes()
    assert a.sim.model_sees(session) == b.sim.model_sees(session) == turns("base", "after", "last")
