"""Find text in a project's sessions. The index is a private cache of each session's readable text."""

import os
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from git_agentsync.console import track_progress
from git_agentsync.core.events import Call, Event, Result
from git_agentsync.sessions.inventory import Entry, Inventory
from git_agentsync.state.cache import Cache
from git_agentsync.state.report import Problem, Report, Topic, as_error, describe
from git_agentsync.state.text_caches import SEARCH_SCHEMA, remove_from_index
from git_agentsync.util import rawjson

_CHUNK = 1 << 15
_CONTEXT = 50


def search(
    inventory: Inventory, index: Path | None, report: Report, text: str, complete: bool
) -> list[tuple[Entry, str]]:
    """Return the sessions that have the text, whatever its case and spacing, each with a snippet.

    `complete` says that the inventory lists every session, so that any other can be dropped from the index.
    """
    entries = {"/".join(entry.session): entry for entry in inventory.conversations}
    with closing(Cache(index, SEARCH_SCHEMA)) as cache:
        _refresh(cache, inventory, report, entries, complete)
        cache.commit()
        wanted = _fold(_flat(text))
        first = "SELECT id FROM folded WHERE session = ? AND instr(text, ?) LIMIT 1"
        query = f"SELECT text FROM original WHERE id = ({first})"
        found = ((entry, cache.query(query, (name, wanted.encode()))) for name, entry in entries.items())
        return [(entry, _snippet(rows[0][0], wanted)) for entry, rows in found if rows]


def _refresh(cache: Cache, inventory: Inventory, report: Report, entries: dict[str, Entry], complete: bool) -> None:
    indexed = dict(cache.query("SELECT name, version FROM session"))
    versions = {
        name: " ".join(
            [entry.local.session.change_token if entry.local else "", *entry.graph.get_heads(entry.graph.live)]
        )
        for name, entry in entries.items()
    }
    outdated = [name for name in entries if indexed.get(name) != versions[name]]
    remove_from_index(cache, [*outdated, *(indexed.keys() - entries.keys() if complete else ())])
    for name in track_progress(outdated, "indexing"):
        entry = entries[name]
        try:
            for chunk in _chunks(entry.about.title, inventory.events(entry)):
                cache.query("INSERT INTO folded VALUES (NULL, ?, ?)", (name, _fold(chunk).encode()))
                cache.query("INSERT INTO original VALUES (last_insert_rowid(), ?)", [chunk])
        except Exception as error:
            worded = as_error(error, f"{describe(entry.session)} was not searched")
            report.problems[Topic.EXPORT, *entry.session] = Problem(worded)
            versions[name] = "incomplete"  # the next search reads it again
        cache.query("INSERT INTO session VALUES (?, ?, ?)", (name, versions[name], os.fsencode(entry.directory or "")))


def _chunks(title: str, events: Iterator[Event]) -> Iterator[str]:
    """Yield a line for each thing said, a few lines to a chunk."""
    lines, size = [], 0
    for event in events:
        if isinstance(event, Call):
            text = " ".join(_strings(event.input))
        else:
            text = event.output if isinstance(event, Result) else event.text
        lines.append(_flat(text))
        if (size := size + len(text)) > _CHUNK:
            yield "\n".join(lines)
            lines, size = [], 0
    yield "\n".join([*lines, _flat(title)])


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _flat(text: str) -> str:
    return " ".join(rawjson.replace_surrogates(text).split())


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _snippet(chunk: str, wanted: str) -> str:
    line = next((line for line in chunk.split("\n") if wanted in _fold(line)), "")
    # Folding can change lengths, so the place is looked for in the original.
    before = _fold(line).find(wanted)
    at = bisect_left(range(len(line)), before, key=lambda length: len(_fold(line[:length])))
    start, end = max(0, at - _CONTEXT // 2), at + len(wanted) + _CONTEXT
    return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")
