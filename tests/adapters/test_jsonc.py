"""Settings files with comments."""

import pytest

from git_agentsync.adapters.common import jsonc


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": 1}', {"a": 1}),
        ('\ufeff{// "a": 0\n"url": "https://x/*y*/", /* c */ "b": [1,],}', {"url": "https://x/*y*/", "b": [1]}),
        ("", {}),
        ("// only a comment", {}),
        ("[1]", {}),
        ('{"a": ', {}),
        ("[" * 5000, {}),
    ],
    ids=["plain", "comments", "empty", "no value", "no object", "torn", "deep"],
)
def test_a_file_gives_its_object_or_nothing(tmp_path, text, expected):
    (tmp_path / "settings.json").write_text(text, encoding="utf-8")
    assert jsonc.read(tmp_path / "settings.json") == expected


def test_a_missing_file_gives_nothing(tmp_path):
    assert jsonc.read(tmp_path / "missing.json") == {}
