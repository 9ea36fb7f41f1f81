"""Merge two edits of a text three-way, line by line and without conflict markers.

A line of the base stays only if both sides kept it, and a line that either side added stays. Unlike in diff3, edits of
adjacent lines do not conflict, so a replaced line never comes back.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from heapq import merge
from operator import attrgetter
from typing import NamedTuple

# Blank lines, rules and code fences repeat, so two equal ones are no evidence of a common origin.
_STRUCTURAL = re.compile(r"\W*|\s*(?:```|~~~)\w*\s*")


class _Addition(NamedTuple):
    replaces: tuple[int, int]  # the range of base lines, which is empty for an insertion
    line: str


class _Diff(NamedTuple):
    kept: set[int]  # indexes of base lines
    added: list[_Addition]


def split_lines(text: str) -> list[str]:
    """Return the lines of `text` without their LF or CRLF."""
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")] if text else []


def get_content_lines(text: str) -> set[str]:
    """Return the lines of `text` that are more than Markdown structure."""
    return {line for line in split_lines(text) if not _STRUCTURAL.fullmatch(line)}


def merge_text(base: str, first: str, second: str) -> str:
    """Return `base` with the edits of both sides. Where both add lines at one position, those of `first` come first."""
    lines = _merge_lines(split_lines(base), split_lines(first), split_lines(second))
    uses_crlf = _merge_flag(*("\r\n" in text for text in (base, first, second)))
    is_unterminated = _merge_flag(*(text[-1:] not in ("", "\n") for text in (base, first, second)))
    newline = "\r\n" if uses_crlf else "\n"
    return newline.join(lines) + ("" if is_unterminated or not lines else newline)


def _merge_flag(base: bool, first: bool, second: bool) -> bool:
    return second if first == base else first


def _merge_lines(base: list[str], first: list[str], second: list[str]) -> list[str]:
    diffs = _diff_lines(base, first), _diff_lines(base, second)
    stable = sorted(diffs[0].kept & diffs[1].kept)
    # Each side's additions, by the index of the stable line that follows them.
    hunks: dict[int, tuple[list[_Addition], list[_Addition]]] = {index: ([], []) for index in [*stable, len(base)]}
    for side, diff in enumerate(diffs):
        for addition in diff.added:
            following = next(index for index in range(addition.replaces[1], len(base) + 1) if index in hunks)
            hunks[following][side].append(addition)
    merged = [line for index, hunk in hunks.items() for line in (*_merge_hunk(*hunk), *base[index : index + 1])]
    return list(_resolve_moves(merged, base, first, second))


def _diff_lines(base: list[str], edited: list[str]) -> _Diff:
    diff = _Diff(set(), [])
    for action, start, end, new_start, new_end in SequenceMatcher(None, base, edited, autojunk=False).get_opcodes():
        if action == "equal":
            diff.kept.update(range(start, end))
        else:
            diff.added.extend(_Addition((start, end), line) for line in edited[new_start:new_end])
    return diff


def _merge_hunk(first: list[_Addition], second: list[_Addition]) -> Iterator[str]:
    """Yield what both sides added between two stable lines. Unrelated additions stay whole, and related ones align."""
    first_lines, second_lines = [each.line for each in first], [each.line for each in second]
    opcodes: Sequence[tuple[str, int, int, int, int]] = [("replace", 0, len(first), 0, len(second))]
    shared = set(first_lines).intersection(second_lines)
    if first_lines == second_lines or not all(map(_STRUCTURAL.fullmatch, shared)):
        opcodes = SequenceMatcher(None, first_lines, second_lines, autojunk=False).get_opcodes()
    for action, start, end, second_start, second_end in opcodes:
        others = [] if action == "equal" else second[second_start:second_end]
        yield from (each.line for each in merge(first[start:end], others, key=attrgetter("replaces")))


def _resolve_moves(merged: list[str], base: list[str], first: list[str], second: list[str]) -> Iterator[str]:
    """Omit a moved line that the other side removed, and the second copy of one that both sides moved."""
    first_counts, second_counts = Counter(first), Counter(second)
    remaining = {
        line: min(first_counts[line], second_counts[line])
        for line, count in Counter(base).items()
        if count == 1 and max(first_counts[line], second_counts[line]) <= 1 and not _STRUCTURAL.fullmatch(line)
    }
    for line in merged:
        if remaining.get(line, 1):
            yield line
            if line in remaining:
                remaining[line] = 0
