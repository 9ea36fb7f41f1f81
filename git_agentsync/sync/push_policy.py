"""The state machine of a push to one destination: `next_state` maps a state and a result to the next action.

Does no I/O. `transfer.Transfer` performs the actions.
"""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from git_agentsync.git.remote import Interrupted, PushRejected, RefConflict, Unavailable
from git_agentsync.state.pending import PushState
from git_agentsync.vault.catalog import Blob

MAX_RACES = 10
MAX_RETRIES = 3  # broken connections, transient server errors, and races after which the ref had not changed
_MIN_SPLIT_SIZE = 1 << 16  # bytes; the size of a smaller part is not what broke its connection


class Action(Enum):
    PUSH = auto()  # the next part; with `is_probing`, a part that has no segments
    PUSH_SIDE_REF = auto()  # the same part, to a ref of this clone's own
    FETCH = auto()  # to see whether the ref has changed
    FAIL = auto()


class Failure(Enum):
    CONNECTION = auto()  # the last result is the error
    CONTENTION = auto()
    REJECTS_ALL = auto()


class Attempt(Struct, frozen=True, kw_only=True):
    """The part that was pushed."""

    segments: tuple[Blob, ...] = ()
    is_branch: bool = False  # it went to the fallback branch
    is_leftover: bool = False  # it went to the ref or branch that this clone does not otherwise push to
    ref_exists: bool = False
    rewrites: bool = False
    deletes_side_refs: bool = False
    may_use_side_ref: bool = False

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.segments)


class Accepted(Struct, frozen=True):
    pass


class Fetched(Struct, frozen=True):
    has_ref_changed: bool


type Result = Accepted | Fetched | RefConflict | PushRejected | Interrupted | Unavailable


class TransportState(Struct, frozen=True, kw_only=True):
    action: Action = Action.PUSH
    stored: PushState  # what outlasts the run
    initial_part_size: int = 0
    is_probing: bool = False
    is_ref_accepted: bool = False
    was_rejected: bool = False  # later parts are built anew, and delete no side refs
    keeps_history: bool = False
    is_race_certain: bool = False
    race_count: int = 0
    retry_count: int = 0
    probe_count: int = 0  # rejected probes of the current ref
    rejection_reason: str = ""  # why the ref was given up for the branch, or the branch was given up
    failure: Failure | None = None


class Transition(Struct, frozen=True):
    state: TransportState
    delay: float = 0  # seconds before the next action
    is_rewrite_rejected: bool = False  # removed ciphertext has to stay in the remote's history
    rejected_segment: Blob | None = None  # its session is held back


def create_state(stored: PushState) -> TransportState:
    """Return the initial state. A destination that rejected everything is probed again, starting with the ref."""
    stored = replace(stored, uses_branch=stored.uses_branch and not stored.refuses_all)
    return TransportState(stored=stored, initial_part_size=stored.part_size, is_probing=stored.refuses_all)


def next_state(state: TransportState, attempt: Attempt, result: Result) -> Transition:
    """Return what follows `result`, the outcome of `state.action` for `attempt`."""
    match state.action, result:
        case _, Accepted():
            accepted = replace(state, is_ref_accepted=True, is_probing=False, retry_count=0, probe_count=0)
            return Transition(_store(replace(accepted, action=Action.PUSH), refuses_all=False))
        case _, Fetched():
            return Transition(_review_race(state, attempt, result))
        case Action.PUSH, RefConflict():
            state = replace(state, is_race_certain=result.certain)
            if attempt.may_use_side_ref:
                return Transition(replace(state, action=Action.PUSH_SIDE_REF))
            return _fetch_after_race(state)
        case Action.PUSH_SIDE_REF, RefConflict() | PushRejected():
            return _fetch_after_race(state)
        case _, PushRejected():
            return _handle_rejection(replace(state, was_rejected=True), attempt, result)
        case _, Unavailable():
            return Transition(_retry(state, Failure.CONNECTION), delay=state.retry_count + 1)
        case _ if attempt.size < _MIN_SPLIT_SIZE:
            return Transition(_fail(state, Failure.CONNECTION))
        case _:
            return Transition(_retry(_store(state, part_size=attempt.size // 2), Failure.CONNECTION))


def _fetch_after_race(state: TransportState) -> Transition:
    return Transition(replace(state, action=Action.FETCH, race_count=state.race_count + 1), state.race_count * 0.1)


def _review_race(state: TransportState, attempt: Attempt, fetched: Fetched) -> TransportState:
    if state.race_count >= MAX_RACES:
        return _fail(state, Failure.CONTENTION)
    if fetched.has_ref_changed:
        return replace(state, action=Action.PUSH)
    if state.is_race_certain:
        state = _fall_back_to_branch(state, attempt, "it hides the ref from fetches")
    return state if state.failure else _retry(state, Failure.CONTENTION)


def _handle_rejection(state: TransportState, attempt: Attempt, rejection: PushRejected) -> Transition:
    """Narrow down what was rejected: a deletion, a rewrite, the ref, the size, or one segment."""
    if attempt.deletes_side_refs:
        return Transition(state)
    if attempt.rewrites and not rejection.too_large:
        state = _store(replace(state, keeps_history=True), keeps_leftover=attempt.is_leftover)
        return Transition(state, is_rewrite_rejected=True)
    if state.is_probing or not attempt.segments:
        # The remote has accepted this ref before, so the rejection may be an outage that it words as a policy.
        if attempt.ref_exists and not state.stored.refuses_all and not state.probe_count:
            return Transition(replace(state, probe_count=1), delay=1)
        return Transition(_fall_back_to_branch(state, attempt, rejection.reason))
    if not (state.is_ref_accepted or rejection.too_large):
        return Transition(replace(state, is_probing=True))
    if len(attempt.segments) > 1:
        return Transition(_store(state, part_size=attempt.size // 2))
    part_size = state.stored.part_size if rejection.too_large else state.initial_part_size
    return Transition(_store(state, part_size=part_size), rejected_segment=attempt.segments[0])


def _fall_back_to_branch(state: TransportState, attempt: Attempt, reason: str) -> TransportState:
    state = replace(state, action=Action.PUSH, is_ref_accepted=False, probe_count=0, rejection_reason=reason)
    if attempt.is_branch:
        return _fail(_store(state, refuses_all=True), Failure.REJECTS_ALL)
    return _store(state, uses_branch=True)


def _retry(state: TransportState, failure: Failure) -> TransportState:
    state = replace(state, action=Action.PUSH, retry_count=state.retry_count + 1)
    return _fail(state, failure) if state.retry_count >= MAX_RETRIES else state


def _fail(state: TransportState, failure: Failure) -> TransportState:
    return replace(state, action=Action.FAIL, failure=failure)


def _store(state: TransportState, **changes: object) -> TransportState:
    return replace(state, stored=replace(state.stored, **changes))
