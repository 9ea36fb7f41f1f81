"""Fixtures and helpers for tests that exchange one agent's sessions between machines in memory."""

import pytest

from tests.support.in_memory import Station


@pytest.fixture
def station(agent, tmp_path):
    """Make machines that share one remote."""
    hub = {}

    def make(name, root=None, clock_offset=0, installed=True):
        made = Station(agent, tmp_path / name, root or tmp_path / f"{name} 项目", hub, clock_offset)
        if installed:
            made.sim.install()
        return made

    return make


def share(source, *others):
    """Start a session, and carry it to the other machines."""
    session = source.sim.start(source.root, "base")
    settle(source, *others)
    return session


def settle(*stations):
    """Push everywhere, then pull everywhere."""
    for each in stations:
        each.push()
    for each in stations:
        each.pull()


@pytest.fixture
def pair(station):
    """Two machines, and a session that both have."""
    a, b = station("a"), station("b")
    return a, b, share(a, b)


def turns(*prompts):
    """Return what a model sees of simulated turns."""
    return [text for prompt in prompts for text in (prompt, f"re: {prompt}")]


def assert_branches(seen, start, *branches):
    """Assert that the start is followed by every branch, whole and exactly once, in any order."""
    assert seen[: len(start)] == start
    assert sorted(seen[len(start) :]) == sorted(text for branch in branches for text in branch)
    for branch in branches:
        at = seen.index(branch[0])
        assert seen[at : at + len(branch)] == branch
