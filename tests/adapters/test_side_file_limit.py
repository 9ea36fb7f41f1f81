"""One limit holds for all of a session's side files, with every agent and over any number of syncs."""

from pathlib import Path

import pytest

from git_agentsync.state.report import Topic
from tests.support.helpers import settle, turns

all_agents = pytest.mark.parametrize(
    "agent", ["claude-code", "copilot-cli", "gemini-cli", "kilo", "opencode", "qwen-code", "zcode"]
)
copilot_only = pytest.mark.parametrize("agent", ["copilot-cli"])


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    limits = {"TOTAL_LIMIT": 6400, "SMALL_FILE_LIMIT": 4800, "LARGE_FILE_LIMIT": 3200, "SMALL_FILE_SIZE": 500}
    for name, value in limits.items():
        monkeypatch.setattr(f"git_agentsync.core.session.{name}", value)


def get_output_path(machine, session, name):
    sim = machine.sim
    match machine.agent:
        case "claude-code":
            return sim.path(session).with_suffix("") / "tool-results" / name
        case "copilot-cli":
            return sim.path(session, "files") / name
        case "gemini-cli":
            return sim.path(session).parents[1] / "tool-outputs" / f"session-{session}-synced" / name
        case "qwen-code":
            return sim.outputs(machine.root) / f"{name}.output"
        case "zcode":
            return machine.home / ".zcode/cli/agents" / session / name
    return sim.path.parent / "tool-output" / name


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def add_output(machine, session, name, size):
    """Run a turn that saves its output in a side file of `size` bytes, and return that file."""
    path = write_file(get_output_path(machine, session, f"tool_{name}"), name.ljust(size, "x"))
    if machine.agent in ("kilo", "opencode"):
        machine.sim.exchange(session, name, machine.sim.call({}, "long", outputPath=str(path)))
    else:
        machine.sim.turn(session, name, output=str(path))
    return path


def list_outputs(machine):
    return sorted(path.stem.removeprefix("tool_") for path in machine.home.rglob("tool_*") if path.is_file())


def get_skipped_cause(machine, session):
    with machine.opened() as workspace:
        problem = workspace.pending.problems.get((Topic.SKIPPED, machine.agent, session))
    return problem.cause if problem else ""


@all_agents
def test_the_limit_holds_across_syncs_and_the_excess_stays_reported(pair):
    a, b, session = pair
    add_output(a, session, "first", 2000)
    settle(a, b)
    excess = add_output(a, session, "excess", 2000)
    add_output(a, session, "small", 100)
    settle(a, b)
    for prompts in (["append"], ["merge", "fork"]):
        for machine, prompt in zip((b, a), prompts, strict=False):
            machine.sim.turn(session, prompt)
        settle(b, a)
        a.sim.turn(session, f"after {prompts[0]}")
        settle(a, b)
        assert str(excess) in get_skipped_cause(a, session)
    assert list_outputs(b) == ["first", "small"]
    assert b.sim.model_sees(session) == a.sim.model_sees(session)


@copilot_only
def test_every_version_counts_and_an_import_spares_the_unsent_one(pair):
    a, b, session = pair
    path = get_output_path(a, session, "build.log")
    for version in "1234":
        write_file(path, version * 1500)
        a.lose_cache()
        b.sim.turn(session, version)
        settle(a, b)
        assert path.read_text() == version * 1500
    assert get_output_path(b, session, "build.log").read_text() == "2" * 1500
    assert a.sim.model_sees(session) == turns("base", *"1234")
    assert a.push() == 0 and str(path) in get_skipped_cause(a, session)
    path.unlink()
    a.push()
    assert not get_skipped_cause(a, session)


@copilot_only
def test_stored_files_are_not_charged_again_by_a_whole_reading(pair):
    a, b, session = pair
    add_output(a, session, "first", 1400)
    a.push()
    a.lose_cache()
    add_output(a, session, "second", 1500)
    settle(a, b)
    assert list_outputs(b) == ["first", "second"] and not get_skipped_cause(a, session)


@copilot_only
def test_build_output_neither_displaces_the_plan_nor_is_read_once_the_limit_is_reached(pair, monkeypatch):
    a, b, session = pair
    for index in range(30):
        write_file(get_output_path(a, session, f"tool_{index}.o"), f"{index:398}")
    settle(a, b)
    write_file(a.sim.path(session, "plan.md"), "p" * 1000)
    opened, read_bytes = [], Path.read_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: opened.append(path.suffix) or read_bytes(path))
        a.export()
    settle(a, b)
    assert b.sim.path(session, "plan.md").read_text() == "p" * 1000
    assert len(list_outputs(b)) == 12 and ".o" not in opened
