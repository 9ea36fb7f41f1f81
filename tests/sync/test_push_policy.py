"""The transport's state machine, without git."""

import random

import pytest

from git_agentsync.git.remote import Interrupted, PushRejected, RefConflict, Unavailable
from git_agentsync.state.pending import PushState
from git_agentsync.sync.push_policy import (
    MAX_RACES,
    Accepted,
    Action,
    Attempt,
    Failure,
    Fetched,
    create_state,
    next_state,
)
from git_agentsync.vault.catalog import Blob

SEGMENTS = tuple(Blob(f"path{index}", "oid", ("agent", f"session{index}"), 1 << 20) for index in range(4))
PART, PROBE, BRANCH_PROBE = Attempt(segments=SEGMENTS), Attempt(), Attempt(is_branch=True)
POLICY, OUTAGE, BROKEN = PushRejected("policy"), Unavailable("outage", ""), Interrupted("broken", "")


def run_steps(*steps, stored=None):
    """Return the last transition after these pairs of an attempt and its result."""
    state = create_state(stored or PushState())
    for attempt, result in steps:
        transition = next_state(state, attempt, result)
        state = transition.state
    return transition


def test_a_rejected_part_is_followed_by_a_probe_and_then_by_the_branch():
    assert run_steps((PART, POLICY)).state.is_probing
    state = run_steps((PART, POLICY), (PROBE, POLICY)).state
    assert (state.action, state.stored.uses_branch, state.rejection_reason) == (Action.PUSH, True, "policy")


def test_a_ref_that_exists_is_probed_twice_before_it_is_given_up():
    steps = [(PART, POLICY), (Attempt(ref_exists=True), POLICY)]
    assert not run_steps(*steps).state.stored.uses_branch and run_steps(*steps).delay > 0
    assert run_steps(*steps, steps[-1]).state.stored.uses_branch


def test_a_destination_that_rejects_all_is_probed_again_by_the_next_run():
    state = run_steps((PART, POLICY), (PROBE, POLICY), (BRANCH_PROBE, POLICY)).state
    assert state.failure == Failure.REJECTS_ALL
    restarted = create_state(state.stored)
    assert restarted.is_probing and not restarted.stored.uses_branch
    assert not next_state(restarted, PROBE, Accepted()).state.stored.refuses_all


@pytest.mark.parametrize(("count", "expected"), [(2, Action.PUSH), (3, Action.FAIL)])
def test_an_outage_is_retried_and_changes_nothing_stored(count, expected):
    state = run_steps(*[(PART, OUTAGE)] * count).state
    assert (state.action, state.stored) == (expected, PushState())


@pytest.mark.parametrize("result", [PushRejected("size", too_large=True), BROKEN])
def test_a_large_part_is_halved(result):
    assert run_steps((PART, result)).state.stored.part_size == PART.size // 2


def test_a_segment_that_is_rejected_alone_is_held_back():
    single = Attempt(segments=SEGMENTS[:1])
    transition = run_steps((PART, POLICY), (PROBE, Accepted()), (PART, POLICY), (single, POLICY))
    assert (transition.rejected_segment, transition.state.stored.part_size) == (SEGMENTS[0], 0)


def test_a_lost_race_tries_the_side_ref_before_a_fetch():
    part = Attempt(segments=SEGMENTS, may_use_side_ref=True)
    assert run_steps((part, RefConflict(True))).state.action == Action.PUSH_SIDE_REF
    assert run_steps((part, RefConflict(True)), (part, POLICY)).state.action == Action.FETCH


@pytest.mark.parametrize("is_certain", [True, False])
def test_only_a_ref_that_certainly_moved_and_is_not_fetched_counts_as_hidden(is_certain):
    assert run_steps((PART, RefConflict(is_certain)), (PART, Fetched(False))).state.stored.uses_branch == is_certain


@pytest.mark.parametrize("seed", range(20))
def test_races_and_outages_always_end_and_never_choose_the_branch(seed):
    generator, state = random.Random(seed), create_state(PushState())
    for _ in range(2 * MAX_RACES + 3):
        choices = [Fetched(True)] if state.action == Action.FETCH else [RefConflict(True)] * 6 + [OUTAGE, BROKEN]
        if (state := next_state(state, PART, generator.choice(choices)).state).failure:
            break
    assert state.action == Action.FAIL and not state.stored.uses_branch
