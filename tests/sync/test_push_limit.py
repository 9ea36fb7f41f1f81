"""Autosync pushes an isolated turn at once, and at most six times a minute to one repository."""

import random

import pytest

from git_agentsync.hook.schedule import PushLimiter, get_push_delay


@pytest.mark.parametrize("seed", range(10))
def test_no_minute_has_more_than_six_pushes(seed):
    generator, push_times, now = random.Random(seed), [], 0
    for _ in range(200):
        now += generator.choice([0, 1, 2, 5, 70])
        delay = get_push_delay(push_times, now)
        assert delay <= 30 and (delay == 0 or now - push_times[-1] < 60)
        push_times.append(now := now + delay)
    assert all(later - earlier >= 60 for earlier, later in zip(push_times, push_times[6:], strict=False))


def test_clones_share_the_limit_of_a_repository_and_an_unused_push_does_not_count():
    for _ in range(5):
        (limiter := PushLimiter(["git@forge.invalid:me/sessions.git"])).reserve()
        limiter.release()
    delays = [PushLimiter(["https://forge.invalid/me/sessions"]).reserve() for _ in range(4)]
    assert delays[:3] == [0, 0, 0] and delays[3] > 0
    assert PushLimiter(["git@forge.invalid:me/sessions.git"]).reserve() > 0
    assert PushLimiter(["git@forge.invalid:me/other.git"]).reserve() == 0
