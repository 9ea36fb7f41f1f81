"""The three-way merge of one text."""

import pytest

from git_agentsync.core.text_merge import merge_text


@pytest.mark.parametrize(
    ("base", "first", "second", "expected"),
    [
        pytest.param("a b c", "A b c", "a b c d", "A b c d", id="correction and addition"),
        pytest.param("a b c", "A b c", "a B c", "A B c", id="adjacent corrections"),
        pytest.param("a b c", "a B c", "A b c", "A B c", id="adjacent corrections, swapped"),
        pytest.param("a b", "a b c", "a B", "a B c", id="addition after a corrected line"),
        pytest.param("a b c", "a x c", "a y c", "a x y c", id="conflicting corrections"),
        pytest.param("a b c", "a c", "a B c", "a B c", id="correction of a removed line"),
        pytest.param("a b", "A B x", "a B", "A B x", id="same correction"),
        pytest.param("a b c d", "b c d a", "A b c d", "A b c d", id="correction of a moved line"),
        pytest.param("a b c d e", "b c d e a", "b c d a e", "b c d a e", id="line moved twice"),
        pytest.param("", "title a", "title b", "title a b", id="no base"),
        pytest.param("a", "a ```sh x ```", "a ```sh y ```", "a ```sh x ``` ```sh y ```", id="code blocks stay whole"),
    ],
)
def test_lines_merge(base, first, second, expected):
    *inputs, merged = ("".join(f"{line}\n" for line in text.split()) for text in (base, first, second, expected))
    assert merge_text(*inputs) == merged


@pytest.mark.parametrize(
    ("base", "first", "second", "expected"),
    [
        ("a\nb\n", "a\r\nb\r\nc\r\n", "A\nb\n", "A\r\nb\r\nc\r\n"),
        ("a\r\nb\r\n", "a\r\nB\r\n", "A\r\nb\r\n", "A\r\nB\r\n"),
        ("a\nb", "a\nb\nc", "a\nb\nd", "a\nb\nc\nd"),
        ("a\nb", "A\nb", "a\nb\nc\n", "A\nb\nc\n"),
        ("a\nb\n", "a\n", "b", ""),
        ("a\x0cb\u2028c\n", "x\na\x0cb\u2028c\n", "a\x0cb\u2028c\ny\n", "x\na\x0cb\u2028c\ny\n"),
    ],
)
def test_line_endings_merge_separately_from_lines(base, first, second, expected):
    assert merge_text(base, first, second) == expected
