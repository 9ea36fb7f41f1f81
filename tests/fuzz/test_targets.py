"""Run each fuzz target on seeded changes to its valid inputs. Needs no atheris."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS, check

JUNK = st.binary(max_size=4) | st.sampled_from([b"null", b'"', b"-1", b"[" * 5000, b"\\ud800"])


@pytest.mark.parametrize("target", TARGETS)
@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.data(), st.integers(0, 8), JUNK)
def test_parsers_fail_only_with_a_message(target, data, length, junk):
    sample = data.draw(st.sampled_from(TARGETS[target][1]))
    at = data.draw(st.integers(0, len(sample)))
    check(target, sample[:at] + junk + sample[at + length :])
