"""The progress line, on a clock that moves two seconds at every look."""

import itertools
import re
from types import SimpleNamespace

import pytest

from git_agentsync import console
from git_agentsync.core import segments
from tests.support.in_memory import Station


@pytest.fixture
def shown(monkeypatch):
    lines = []
    monkeypatch.setattr(console, "show_activity", lines.append)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=itertools.count(0, 2).__next__))
    return lines


def test_items_count_by_their_size_and_none_for_more(shown):
    progress = console.Progress("doing")
    for _ in progress.track([10, 90], int):
        progress.advance(30)
    progress.advance(1)
    assert shown == ["doing: 0% (0/2)", "doing: 10% (0/2)", "doing: 10% (1/2)", "doing: 40% (1/2)", ""]


def test_one_large_session_moves_the_line_both_ways(shown, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "TARGET_SIZE", 30_000)
    hub = {}
    office, home = (Station("claude-code", tmp_path / name, tmp_path / f"{name}-app", hub) for name in "ab")
    for station in (office, home):
        station.sim.install()
    session = office.sim.start(office.root, "base")
    for number in range(10):
        office.sim.turn(session, str(number), output="x" * 10_000)
    office.push()
    home.pull()
    for doing in ("exporting", "importing"):
        percents = [int(each) for each in re.findall(rf"{doing}: (\d+)%", " ".join(shown))]
        assert percents == sorted(percents) and len(set(percents)) > 4 and 80 < percents[-1] <= 100
