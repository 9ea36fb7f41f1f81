"""Tables, sizes and times for people, and JSON for programs."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import click
lazy from rich.cells import cell_len, set_cell_size

from git_agentsync.git.command import Git
from git_agentsync.util import windows
from git_agentsync.util.text import to_single_line

_NARROWEST = 8
_COLOURS = {"synced": "green", "unsent": "yellow", "incoming": "cyan", "deferred": "red"}


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else 160


def page(pieces: Iterable[str]) -> None:
    """Show text in a pager. On Windows that is git's, since click would put the text in a temporary file."""
    if not windows.IS_WINDOWS:
        click.echo_via_pager(pieces)
        return
    plain = click.get_current_context().color is False
    pager = Git().start("--paginate", "-c", "alias.agentsync-page=!cat", "agentsync-page", stdout=None, stderr=None)
    assert pager.stdin
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the pager
    try:
        with suppress(OSError):  # the user has left it
            for piece in pieces:
                pager.stdin.write((click.unstyle(piece) if plain else piece).encode(errors="backslashreplace"))
    finally:
        pager.communicate()
        signal.signal(signal.SIGINT, before)


def command_line(words: Sequence[str], variables: Mapping[str, str], folder: str | None = None) -> str:
    """Return a line to paste: for PowerShell on Windows, unless SHELL shows that this is Git Bash, and else for sh."""
    if not windows.IS_WINDOWS or "SHELL" in os.environ:
        line = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items()) + shlex.join(words)
        return f"cd {shlex.quote(folder)} && {line}" if folder else line
    quote = windows.quote_for_powershell
    steps = [f"cd -LiteralPath {quote(folder)} -ErrorAction Stop"] if folder else []  # version 5 has no &&
    steps += [f"$env:{name} = {quote(value)}" for name, value in variables.items()]
    return "; ".join([*steps, " ".join(word if re.fullmatch(r"[\w-]+", word) else quote(word) for word in words)])


def table(
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    elastic: Sequence[str] = ("TITLE",),
    below: Sequence[str] = (),
) -> None:
    """Print a table whose elastic columns shrink to make it fit. `below` is a second line for each row.

    `rich.table` would take 240 ms for 200 rows.
    """
    cells, room = [list(headings), *([to_single_line(cell) for cell in row] for row in rows)], width()
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(headings))]
    shrinkable = [column for column, heading in enumerate(headings) if heading in elastic]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - room if shrinkable else 0):
        if widths[widest := max(shrinkable, key=widths.__getitem__)] > _NARROWEST:
            widths[widest] -= 1

    def shown(cell: str, cells: int, heading: str) -> str:
        text = fitted(cell, cells, keep_end=heading == "FOLDER")
        return click.style(text, fg=_COLOURS[cell]) if heading == "STATE" and cell in _COLOURS else text

    heading, *lines = ("  ".join(map(shown, row, widths, headings, strict=False)).rstrip() for row in cells)
    if below:
        lines = [
            f"{line}\n  {fitted(to_single_line(more), room - 2).rstrip()}"
            for line, more in zip(lines, below, strict=True)
        ]
    click.echo("\n".join([click.style(heading, bold=True), *lines]))


def fitted(text: str, cells: int, keep_end: bool = False) -> str:
    """Pad or cut a text to so many cells on screen."""
    if cell_len(text) <= cells:
        return set_cell_size(text, cells)
    return "…" + set_cell_size(text[::-1], cells - 1)[::-1] if keep_end else set_cell_size(text, cells - 1) + "…"


def folder(path: str) -> str:
    home = str(Path.home())
    return "~" + path.removeprefix(home) if (path + os.sep).startswith(home + os.sep) else path


def short_ids(ids: Sequence[str]) -> dict[str, str]:
    """Return a prefix of each id that no other starts with."""
    ordered, short = sorted(set(ids)), {}
    for number, each in enumerate(ordered):
        neighbours = ordered[max(0, number - 1) : number] + ordered[number + 1 : number + 2]
        length = 8 + each.find("_") + 1
        while length < len(each) and (
            each[length - 1] == "-" or any(other.startswith(each[:length]) for other in neighbours)
        ):
            length += 1
        short[each] = each[:length]
    return short


def size(number: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if number >= scale:
            return f"{number / scale:.1f} {unit}"
    return f"{number} B"


def age(milliseconds: int) -> str:
    seconds = time.time() - milliseconds / 1000
    for unit, scale in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= scale:
            return f"{int(seconds // scale)}{unit}"
    return "now"


def moment(milliseconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(milliseconds / 1000))
