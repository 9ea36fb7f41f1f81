"""Local-only items in a merged order."""

import pytest

from git_agentsync.adapters.common.ordering import weave


@pytest.mark.parametrize(
    ("wanted", "before", "expected"),
    [("ab", "", "ab"), ("ba", "KaLb", "KbaL"), ("acb", "axKb", "axKcb"), ("b", "aKxbL", "bLK")],
)
def test_local_items_follow_what_they_followed(wanted, before, expected):
    assert "".join(weave(wanted, before, kept={"K", "L"}, attached={"x"})) == expected
