from itertools import chain, count, islice

from git_agentsync.core.events import Call, Command, FileChange, Prompt, Question, Reply, Result, Summary
from git_agentsync.core.model import Origin
from git_agentsync.view.steps import Step, build_steps


def make_shell_call(call_id, line):
    return Call(call_id, "shell", {}, (Command(line),))


def test_messages_carry_time_and_machine_but_no_risk():
    laptop = Origin(machine="m1", hostname="laptop")
    assert list(build_steps([Prompt("hi", time=5, origin=laptop), Reply("hello"), Summary("so far")])) == [
        Step("user", 5, "m1", "laptop", text="hi"),
        Step("assistant", text="hello"),
        Step("summary", text="so far"),
    ]


def test_parallel_calls_keep_their_order_and_get_their_own_results():
    events = [
        make_shell_call("1", "ls"),
        make_shell_call("2", "rm a"),
        make_shell_call("3", "make"),
        Result("2", "no a", True),
        Result("1", "b"),
    ]
    assert [(step.command, step.output, step.status, step.risk) for step in build_steps(events)] == [
        ("ls", "b", "ok", "readOnly"),
        ("rm a", "no a", "failed", "destructive"),
        ("make", "", None, "mutating"),
    ]


def test_a_patch_is_a_step_for_each_file_with_the_output_once():
    patch = Call("1", "patch", {}, (FileChange("a.py", "+x"), FileChange("b.py", "", deleted=True)))
    assert list(build_steps([patch, Result("1", "done")])) == [
        Step("file", tool="patch", path="a.py", change="+x", status="ok", risk="mutating"),
        Step("file", tool="patch", path="b.py", deleted=True, output="done", status="ok", risk="destructive"),
    ]


def test_a_question_has_an_answer_unless_it_was_refused():
    question_call = Call("1", "ask", {}, (Question("Which?"),))
    steps = build_steps([question_call, Result("1", "This", time=9), question_call, Result("1", "dismissed", True)])
    assert [(step.kind, step.text, step.output, step.time) for step in steps] == [
        ("q", "Which?", "", 0),
        ("a", "This", "", 9),
        ("q", "Which?", "dismissed", 0),
    ]


def test_other_calls_and_results_without_a_call_are_tool_steps():
    assert list(build_steps([Call("1", "read", {"path": "a"}), Result("1", "text"), Result("lost", "late")])) == [
        Step("tool", tool="read", input={"path": "a"}, output="text", status="ok"),
        Step("tool", output="late", status="ok"),
    ]


def test_a_reused_id_matches_the_latest_call():
    assert [
        step.status for step in build_steps([make_shell_call("1", "ls"), make_shell_call("1", "pwd"), Result("1", "/")])
    ] == [None, "ok"]


def test_a_step_is_yielded_as_soon_as_it_is_complete():
    events = iter([make_shell_call("1", "ls"), Result("1", ""), Reply("unread")])
    assert next(build_steps(events)).status == "ok"
    assert list(events) == [Reply("unread")]


def test_call_without_result_does_not_block_an_infinite_stream():
    events = chain([make_shell_call("1", "ls")], (Reply(str(number)) for number in count()))
    assert [step.kind for step in islice(build_steps(events), 2)] == ["cmd", "assistant"]
