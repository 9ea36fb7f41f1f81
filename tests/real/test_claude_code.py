"""What the real Claude Code makes on one machine, it finds and sends to its model on the other."""

import json
import re
from pathlib import Path

import pytest

from git_agentsync.errors import Deferred
from tests.real.lab import RealAgent
from tests.support.in_memory import Station
from tests.support.simulators.claude_code import whole_turn

pytestmark = pytest.mark.real
TASK_TOOLS = {"CLAUDE_CODE_ENABLE_TASKS": "1", "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1"}


class Machine(RealAgent):
    def __init__(self, folder, hub):
        (folder / "app").mkdir(parents=True)
        super().__init__("claude-code", folder / "user", folder / "app")
        self.station = Station("claude-code", self.home, self.cwd, hub)
        self.station.sim.install()

    def turn(self, prompt, session=None, *script, **variables):
        """Run a turn in which the model takes these steps. `results` is then what the tools answered."""
        with self.bench(prompt) as bench:
            bench.script = list(script)
            tools = "Bash,Read,Write,Agent,SendMessage"
            session = self.driver.chat(bench, session, "--allowed-tools", tools, **variables)
        self.request = bench.last_turn
        return session

    @property
    def last_result(self):
        return json.dumps(blocks(self.request, "tool_result")[-1]["content"])

    @property
    def replies(self):
        return re.findall(r"\bre: (\w+)", self.saw)

    def close_on_a_plan(self, session):
        """Have the model write a plan, and kill the agent while it waits for the user's approval."""
        with self.bench() as bench, self.driver.terminal(bench, "--resume", session, "--permission-mode", "plan") as ui:
            bench.script = [
                lambda request: (
                    "Write",
                    {"file_path": find(r"/[^ \"]*/plans/[\w-]+\.md", request), "content": "THE-PLAN"},
                ),
                ["the-analysis", ("ExitPlanMode", {})],
            ]
            ui.wait_for("first")
            ui.enter("planning")
            ui.wait_for("THE-PLAN")


def find(pattern, request):
    return re.findall(pattern, json.dumps(request))[-1]


def blocks(request, kind):
    contents = (message["content"] for message in request["messages"])
    return [block for content in contents if isinstance(content, list) for block in content if block["type"] == kind]


def assert_paired(request):
    calls, results = blocks(request, "tool_use"), blocks(request, "tool_result")
    assert sorted(call["id"] for call in calls) == sorted(result["tool_use_id"] for result in results)


def sync(*machines):
    for each in machines:
        each.station.push()
    for each in machines:
        each.station.pull()


@pytest.fixture
def machines(tmp_path):
    hub = {}
    return Machine(tmp_path / "office", hub), Machine(tmp_path / "home", hub)


def test_a_subagent_is_continued_on_the_other_machine(machines):
    office, home = machines
    start = (
        "Agent",
        {"description": "dig", "prompt": "dig-here", "subagent_type": "general-purpose", "run_in_background": False},
    )
    session = office.turn("first", None, start, ("Bash", {"command": "echo inner$((6*7))"}), "the-report")
    agent = find(r"agentId: (\w+)", office.request)
    sync(office, home)
    assert home.listed() == [session]

    requests = []

    def note(request):
        requests.append(json.dumps(request["messages"]))
        return "noted"

    message = ("SendMessage", {"to": agent, "summary": "go on", "message": "dig-deeper"})
    home.turn("second", session, ("ToolSearch", {"query": "select:SendMessage"}), message, note, note, note)
    (own,) = [request for request in requests if "re: first" not in request]
    assert all(text in own for text in ("dig-here", "inner42", "the-report", "dig-deeper"))
    assert "the-report" in next(request for request in requests if "re: first" in request)
    sync(home, office)
    assert "dig-deeper" in next(office.home.glob(f".claude/projects/*/{session}/subagents/*.jsonl")).read_text()


def test_tasks_are_listed_and_updated_on_the_other_machine(machines):
    office, home = machines
    load = ("ToolSearch", {"query": "select:TaskCreate,TaskUpdate,TaskList"})
    create = [("TaskCreate", {"subject": name, "description": name}) for name in ("paint-it", "ship-it")]
    session = office.turn("first", None, load, *create, **TASK_TOOLS)
    sync(office, home)
    home.turn("second", session, load, ("TaskList", {}), **TASK_TOOLS)
    assert "paint-it" in home.last_result and "ship-it" in home.last_result
    home.turn("third", session, load, ("TaskUpdate", {"taskId": "1", "status": "deleted"}), **TASK_TOOLS)
    sync(home, office)
    office.turn("fourth", session, load, ("TaskList", {}), **TASK_TOOLS)
    assert "paint-it" not in office.last_result and "ship-it" in office.last_result


def test_memory_reaches_a_new_session_on_the_other_machine(machines):
    office, home = machines

    def write(name, content):
        return lambda request: ("Write", {"file_path": find(r"`(/[^`]*/memory/)`", request) + name, "content": content})

    office.turn(
        "first", None, write("tabs.md", "The user wants TABS."), write("MEMORY.md", "- [office-note](tabs.md)\n")
    )
    home.turn("own", None, write("MEMORY.md", "- home-note\n"))
    sync(office, home)
    for each in (home, office):
        each.turn(
            "new", None, lambda request: ("Read", {"file_path": find(r"`(/[^`]*/memory/)`", request) + "tabs.md"})
        )
        assert "office-note" in each.saw and "home-note" in each.saw and "wants TABS" in each.last_result


def test_the_model_is_sent_corrected_memory_and_no_deleted_file(machines):
    office, home = machines
    directories = {}

    def write(machine, name, content):
        def call(request):
            directories[machine] = Path(find(r"`(/[^`]*/memory/)`", request))
            return "Write", {"file_path": str(directories[machine] / name), "content": content}

        return call

    index = "- deploy with withdrawn-command\n- shared-note\n"
    office.turn("first", None, write(office, "MEMORY.md", index), write(office, "obsolete.md", "obsolete\n"))
    sync(office, home)
    home.turn("own", None, write(home, "topic.md", "topic\n"))
    assert "withdrawn-command" in home.saw
    (directories[office] / "MEMORY.md").write_text(index.replace("withdrawn", "corrected"))
    (directories[office] / "obsolete.md").unlink()
    (directories[home] / "MEMORY.md").write_text(index + "- home-note\n")
    sync(office, home)
    for each in (home, office):
        each.turn("new")
        assert "corrected-command" in each.saw and "home-note" in each.saw and "withdrawn-command" not in each.saw
        assert sorted(path.name for path in directories[each].iterdir()) == ["MEMORY.md", "topic.md"]


def test_a_plan_that_awaited_approval_resumes_there_and_back(machines):
    office, home = machines
    session = office.turn("first")
    office.close_on_a_plan(session)
    sync(office, home)
    home.turn(
        "home",
        session,
        lambda request: ("Read", {"file_path": blocks(request, "tool_use")[-1]["input"]["planFilePath"]}),
    )
    plan = blocks(home.request, "tool_use")[-2]["input"]
    assert plan["plan"] == "THE-PLAN" and plan["planFilePath"].startswith(str(home.home))
    assert "the-analysis" in home.saw and "THE-PLAN" in home.last_result
    office.turn("office", session)  # each machine has now answered the call as interrupted
    sync(home, office)
    for each in machines:
        each.turn("probe", session)
        assert sorted(each.replies) == ["first", "home", "office"] and "the-analysis" in each.saw
        assert_paired(each.request)


def test_a_plan_that_awaited_approval_outlives_a_merge(machines):
    office, home = machines
    session = office.turn("first")
    sync(office, home)
    office.close_on_a_plan(session)
    office.station.push()
    home.turn("home", session)
    sync(office, home)
    for each in machines:
        each.turn("probe", session)
        assert [call["name"] for call in blocks(each.request, "tool_use")] == ["Write", "ExitPlanMode"]
        assert each.replies == ["first", "home"]
        assert_paired(each.request)


def test_parallel_calls_keep_their_results(machines):
    office, home = machines
    calls = [("Bash", {"command": f"sleep 0.{3 - number}; echo out$((40+{number}))"}) for number in range(3)]
    session = office.turn("first", None, calls)
    sync(office, home)
    for each in machines:
        each.turn("probe", session)
    assert blocks(home.request, "tool_use") == blocks(office.request, "tool_use")
    assert sorted(result["content"] for result in blocks(home.request, "tool_result")) == ["out40", "out41", "out42"]


def test_a_rewound_turn_leaves_the_other_machine(machines):
    office, home = machines
    session = office.turn("first")
    office.turn("mistake", session)
    sync(office, home)
    with office.bench("again") as bench, office.driver.terminal(bench, "--resume", session) as ui:
        ui.wait_for("mistake")
        ui.enter("/rewind")
        for keys, drawn in (("", "Rewind"), ("\x1b[A", "mistake"), ("\r", "Restore"), ("\r", "mistake")):
            ui.press(keys)
            ui.wait_for(drawn)
        ui.press("\x15")  # clears the prompt that a rewind offers again
        ui.enter("again")
        ui.wait_for("re:")
    sync(office, home)
    for each in machines:
        each.turn("probe", session)
        assert each.replies == ["first", "again"]


def test_a_branch_without_a_rewind_is_carried(machines):
    """`--resume-session-at` writes what a second window writes: a second child, and no mark of a rewind."""
    office, home = machines
    session = office.turn("first")
    (first,) = [line["uuid"] for line in office.station.sim.lines(session) if line["type"] == "assistant"]
    office.turn("left", session)
    with office.bench("right") as bench:
        office.driver.chat(bench, session, "--resume-session-at", first)
    sync(office, home)
    home.turn("probe", session)
    assert home.replies == ["first", "left", "right"]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_compaction_in_a_second_window_hides_no_more_on_the_other_machine(machines, goes_on):
    office, home = machines
    session, sim = office.turn("first"), office.station.sim
    (first,) = [line["uuid"] for line in sim.lines(session) if line["type"] == "assistant"]
    office.turn("left", session)
    left = sim.live(session)[-1]["uuid"]
    with office.bench("right") as bench:
        office.driver.chat(bench, session, "--resume-session-at", first)
    office.turn("/compact", session)
    office.turn("after", session)
    if goes_on:  # the first window, which knows nothing of the second
        sim.chain(session, *whole_turn("later"), leaf=left)
    sync(office, home)
    for each in machines:
        each.turn("probe", session)
    assert office.replies == ["right", "later" if goes_on else "after"]
    assert home.replies == ["right", "after", *(["later"] if goes_on else [])]


def test_an_import_waits_while_the_session_is_open(machines):
    office, home = machines
    session = office.turn("first")
    sync(office, home)
    office.turn("second", session)
    with home.bench() as bench, home.driver.terminal(bench, "--resume", session) as ui:
        ui.wait_for("first")
        with pytest.raises(Deferred, match="open in Claude Code"):
            sync(office, home)
    sync(office, home)  # the kill has left the process's note behind
    home.turn("probe", session)
    assert home.replies == ["first", "second"]


def test_no_permission_travels(machines):
    office, home = machines
    start = {"description": "dig", "prompt": "dig", "subagent_type": "general-purpose", "run_in_background": False}
    with office.bench("first") as bench:
        bench.script = [
            ("Agent", start),
            ("Bash", {"command": "touch one"}),
            "done",
            ("Bash", {"command": "touch two"}),
        ]
        office.driver.chat(bench, None, "--permission-mode", "acceptEdits", "--allowed-tools", "Bash,Agent")
    sync(office, home)
    pattern = rb'"(?:\w*[pP]ermission\w*|\w*[aA]llowedTools)":|"acceptEdits"'
    stored = [
        b"".join(path.read_bytes() for path in each.home.glob(".claude/projects/**/*.json*")) for each in machines
    ]
    assert re.findall(pattern, stored[0]) and re.findall(pattern, stored[1]) == []
