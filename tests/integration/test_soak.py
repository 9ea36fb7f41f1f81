"""A short soak in each mode. `AGENTSYNC_TEST_SOAK=1-20:120` runs the seeds 1 to 20 instead, for 120 steps each."""

import os
import re

import pytest

from tests.support.soak import MODES, Soak

FIRST, LAST, STEPS = map(int, re.split("[-:]", os.environ.get("AGENTSYNC_TEST_SOAK") or f"1-{len(MODES)}:20"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_random_work_leaves_no_turn_behind(world, seed):
    Soak(world, seed).run(STEPS)
