"""Comparing a local copy with its segments."""

import pytest

from git_agentsync.core import plan_export
from git_agentsync.core.model import Record
from git_agentsync.core.segments import Envelope
from tests.core.graphs import list_ids, make_header, make_segment, split_segments

FORK = {
    "1": make_segment("a", adds="st"),
    "2": make_segment("a", "1", adds="uv"),
    "3": make_segment("b", "1", adds="w"),
}
TITLE = "labels", "title"


def make_digests(names):
    return dict.fromkeys(list_ids(names), "")


@pytest.mark.parametrize(
    ("holds", "dropped", "applied"),
    [
        ("", "", ""),
        ("st", "", "1"),
        ("stw", "", "13"),
        ("stuvw", "", "123"),
        ("stu", "", "1"),  # cut short
        ("stu", "v", "12"),
        ("uv", "", "12"),
        ("st", "uv", "1"),  # lacking what was dropped shows nothing
    ],
)
def test_applied_segments_are_those_whose_conversation_the_copy_holds(holds, dropped, applied):
    assert plan_export._infer_applied_segments(*split_segments(FORK), make_digests(holds), list_ids(dropped)) == set(
        applied
    )


def test_a_segment_is_applied_without_its_side_files_and_compactions():
    envelopes = Envelope("log", "s"), Envelope("log", "c", compaction=True), Envelope("files", "output", "1")
    assert plan_export._infer_applied_segments(
        *split_segments({"1": (make_header(), *envelopes)}), make_digests("s"), ()
    ) == {"1"}


def test_a_version_that_an_earlier_segment_has_too_shows_only_that_one():
    titles = {
        "1": (make_header(), Envelope(*TITLE, "first")),
        "2": (make_header("1"), Envelope(*TITLE, "second")),
        "3": (make_header("2"), Envelope(*TITLE, "first")),
    }
    assert plan_export._infer_applied_segments(*split_segments(titles), {TITLE: "first"}, ()) == {"1"}


@pytest.mark.parametrize(
    ("digest", "time", "up_to_date", "new"),
    [
        ("unknown", 0, False, True),
        ("winner", 9, True, False),
        ("earlier", 0, True, True),
        ("earlier", 9, True, True),
        ("earlier", 5, True, False),
        ("earlier", 9, False, False),
    ],
)
def test_an_earlier_version_is_new_only_if_it_was_chosen_again_here(digest, time, up_to_date, new):
    known, current = {(TITLE, "earlier"), (TITLE, "winner")}, {TITLE: Envelope(*TITLE, "winner", 5)}
    assert plan_export._is_new_record(Record(*TITLE, b"0", digest, time), known, current, up_to_date) is new


def test_a_record_of_a_segment_that_is_not_applied_is_not_new():
    assert not plan_export._is_new_record(Record("log", "s", b"0"), {(("log", "s"), "")}, {}, True)


CONTINUED = {
    "1": make_segment("a", adds="st"),
    "2": make_segment("b", "1", adds="u"),
    "3": make_segment("b", "2", adds="v"),
    "4": make_segment("a", "3", adds="w"),
}


@pytest.mark.parametrize(
    ("rewound", "kept"), [("t", "t"), ("tu", "tu"), ("tuvw", ""), ("tvw", ""), ("v", ""), ("w", ""), ("z", "")]
)
def test_a_rewind_spares_a_record_if_it_leaves_another_machines_later_turns(rewound, kept):
    assert plan_export._find_continued_records(*split_segments(CONTINUED), list_ids(rewound), "a") == set(
        list_ids(kept)
    )


def test_a_machine_spares_a_record_that_it_built_on_itself_during_anothers_rewind():
    segments = {
        "1": make_segment("a", adds="st"),
        "2": make_segment("a", "1", drops="t"),
        "3": make_segment("b", "1", adds="u"),
    }
    assert plan_export._find_continued_records(*split_segments(segments), list_ids("t"), "b") == set(list_ids("t"))


def test_a_rewind_is_told_once_and_only_of_what_was_exported():
    assert plan_export._list_new_drops(list_ids("tuz"), list_ids("stu"), list_ids("u")) == list_ids("t")


def test_a_copy_drops_alike_only_what_it_does_not_show():
    assert plan_export._list_shared_drops(make_digests("st"), list_ids("stuv"), list_ids("tu")) == list_ids("u")


def test_restored_records_are_those_shown_again():
    assert plan_export._list_restored_records(make_digests("stu"), list_ids("vut")) == list_ids("tu")
