import copy
import re
from unittest import mock

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from git_agentsync.core.events import Call, Command, Prompt, Reply, Result, Summary
from git_agentsync.view.handover import count_characters, prepare_history


def make_call_and_result(output):
    return [Call("c", "shell", {"command": "ls"}, (Command("ls"),)), Result("c", output)]


def prepare_with_limit(events, max_characters):
    with mock.patch("git_agentsync.view.handover.MAX_CHARACTERS", max_characters):
        return prepare_history(events)


def test_short_session_is_not_truncated():
    history, notice = prepare_history([Prompt("hi"), *make_call_and_result("x" * 50_000), Reply("done")])
    assert notice == ""
    assert [type(event) for event in history] == [Prompt, Call, Result, Reply]
    assert history[1].meaning == (Command("ls"),)
    assert history[2].output == "x" * 50_000


def test_each_call_is_followed_by_its_result_or_a_failure():
    events = [Prompt("go"), Call("a", "one", {}), Call("b", "mcp.two", {}), Result("b", "2"), Result("z", "orphan")]
    _, one, interrupted, two, answer = prepare_history(events)[0]
    assert (one.name, interrupted.failed) == ("one", True)
    assert (two.name, answer.output, answer.failed) == ("mcp_two", "2", False)


def test_the_last_readable_compaction_becomes_the_first_prompt():
    events = [Prompt("old"), Summary("first"), Reply("older"), Summary("second"), Reply("a"), Summary(""), Reply("b")]
    (first_prompt, *rest), notice = prepare_history(events)
    assert first_prompt.text.startswith("second")
    assert "compaction" in notice and "compaction" in first_prompt.text
    assert rest == [Reply("a"), Reply("b")]


def test_the_summary_and_the_latest_whole_turns_are_kept():
    turns = [event for number in range(20) for event in (Prompt(f"turn {number}"), Reply("x" * 1000))]
    (first_prompt, *rest), notice = prepare_with_limit([Summary("so far"), *turns], 5000)
    assert rest == turns[-8:]
    assert first_prompt.text.startswith("so far")
    assert "32 of 40" in notice and "32 of 40" in first_prompt.text and "5,000" in notice


def test_long_output_is_truncated_before_any_turn_is_dropped():
    history, notice = prepare_history(
        [Prompt("go"), *make_call_and_result("start" + "x" * 1_000_000 + "end"), Prompt("next")]
    )
    assert history[1] == Prompt("go")
    assert re.fullmatch(r"startx+\n\[\.\.\. [\d,]+ characters left out \.\.\.\]\nx+end", history[3].output)
    assert "1 long text is shortened" in notice


def test_a_turn_over_the_limit_keeps_its_prompt_and_its_end():
    history, notice = prepare_with_limit(
        [Prompt("old"), Prompt("task"), *make_call_and_result("x" * 100) * 200, Reply("done")], 5000
    )
    assert (history[1], history[-1]) == (Prompt("task"), Reply("done"))
    assert "left out" in notice


TEXTS = st.sampled_from(["", " \n", "hi", "\ud800", "日本語", "x" * 900, '\0"' * 4000])
IDS = st.sampled_from(["", "a", "b", "c|d"])
NAMES = st.sampled_from(["", "shell", "9 lives", "\ud800", "n" * 99])
INPUTS = st.dictionaries(TEXTS, TEXTS | st.just(float("nan")) | st.just([1] * 3000), max_size=2)
EVENTS = st.one_of(
    *(st.builds(kind, TEXTS) for kind in (Prompt, Reply, Summary)),
    st.builds(Call, IDS, NAMES, INPUTS, st.tuples(st.builds(Command, TEXTS))),
    st.builds(Result, IDS, TEXTS, st.booleans()),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(EVENTS, min_size=0, max_size=25), st.integers(4_000, 20_000))
def test_history_satisfies_compose_preconditions(events, max_characters):
    before = copy.deepcopy(events)
    history, _ = prepare_with_limit(events, max_characters)
    assert repr(events) == repr(before)
    assert isinstance(history[0], Prompt)
    assert count_characters(history) <= max_characters
    assert msgspec.json.encode(history)  # raises on lone surrogates

    ids = []
    rest = iter(history)
    for event in rest:
        if isinstance(event, Call):
            result = next(rest)
            assert result.id == event.id and result.output.strip()
            assert re.fullmatch(r"[A-Za-z_][\w-]{0,63} [\w-]{1,40}", f"{event.name} {event.id}", re.ASCII)
            ids.append(event.id)
        else:
            assert isinstance(event, Prompt | Reply) and event.text.strip()
    assert len(set(ids)) == len(ids)
