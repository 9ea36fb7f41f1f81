"""Which rewinds count. In every graph here, segment 1 holds the turns `s` and `m`, and machine `a` rewinds `m`."""

import pytest

from git_agentsync.core.merge import Drops, resolve_drops
from git_agentsync.core.segments import Envelope
from tests.core.graphs import list_ids, make_header, make_segment, split_segments

REWOUND = {"1": make_segment("a", adds="sm"), "2": make_segment("a", "1", adds="x", drops="m")}
BUILT_ON = REWOUND | {"3": make_segment("b", "1", adds="y")}
DROPPED = {
    "a rewind alone": REWOUND,
    "a turn made after seeing the rewind": REWOUND | {"3": make_segment("b", "2", adds="y")},
    "another clone on the same machine": REWOUND | {"3": make_segment("a", "1", adds="y")},
    "a label": REWOUND | {"3": (make_header("1", machine="b"), Envelope("labels", "title", "1"))},
    "an alias": REWOUND | {"3": make_segment("b", "1")},
    "the same records again": REWOUND | {"3": make_segment("b", "1", adds="mx")},
    "a finished record that is touched": REWOUND | {"3": (make_header("1", machine="b"), Envelope("log", "m", "2"))},
    "the same rewind on both": REWOUND | {"3": make_segment("b", "1", adds="y", drops="m")},
    "a turn after the other's own rewind": REWOUND
    | {"3": make_segment("b", "1", drops="m"), "4": make_segment("b", "3", "y")},
    "a builder that rewinds it too": BUILT_ON | {"4": make_segment("b", "3", drops="ym")},
    "a second rewind that saw the builder": BUILT_ON | {"4": make_segment("a", "23", drops="mxy")},
    "a builder that never had it": {
        "0": make_segment("a", adds="s"),
        "1": make_segment("a", "0", adds="m"),
        "2": make_segment("a", "1", drops="m"),
        "3": make_segment("b", "0", adds="y"),
    },
}
KEPT = {
    "built on": BUILT_ON,
    "going back to it": REWOUND | {"3": make_segment("a", "2", restores="m")},
    "only the later turn is rewound": BUILT_ON | {"4": make_segment("b", "23", drops="y")},
    "two rewinds and a builder": BUILT_ON | {"4": make_segment("c", "1", adds="z", drops="m")},
    "built on again during a second rewind": BUILT_ON
    | {"4": make_segment("a", "23", drops="mxy"), "5": make_segment("c", "23", adds="z")},
    "its own machine finishes it": {
        "1": (make_header(machine="b"), Envelope("log", "m", "1", finished=False)),
        "2": make_segment("a", "1", drops="m"),
        "3": (make_header("1", machine="b"), Envelope("log", "m", "2")),
    },
}


@pytest.mark.parametrize("case", DROPPED)
def test_the_rewind_counts(case):
    assert ("log", "m") in resolve_drops(*split_segments(DROPPED[case])).dropped


@pytest.mark.parametrize("case", KEPT)
def test_the_turn_is_kept(case):
    assert ("log", "m") not in resolve_drops(*split_segments(KEPT[case])).dropped


def test_only_what_the_builder_saw_is_kept():
    segments = {
        "1": make_segment("a", adds="sm"),
        "2": make_segment("a", "1", adds="n"),
        "3": make_segment("a", "2", drops="mn"),
        "4": make_segment("b", "1", adds="y"),
    }
    assert resolve_drops(*split_segments(segments)) == Drops(frozenset(list_ids("n")), frozenset("4"))
