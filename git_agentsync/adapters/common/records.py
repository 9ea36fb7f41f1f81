"""Make the kinds of record that several agents have: labels and side files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
lazy import hashlib

from git_agentsync.core.model import MAX_RECORD, Record
from git_agentsync.core.session import FileBudget
from git_agentsync.errors import AgentsyncError
from git_agentsync.util import rawjson
from git_agentsync.util.watch import get_change_token

LABELS = "labels"
FILES = "files"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def label(name: str, value: Any, time: int = 0) -> Record:
    """Make the record of a value that the last writer decides. Give the time only if the store says when it was set."""
    body = rawjson.dumps(value, sort_keys=True)
    return Record(LABELS, name, body, digest_of(body), time)


def side_files(
    files: Iterable[tuple[str, Path]],
    seen: dict[str, str],
    *,
    skipped: list[AgentsyncError],
    scrub: Callable[[str, bytes], bytes] = lambda name, content: content,
    budget: FileBudget | None = None,
    essential: str = "",
) -> Iterator[Record]:
    """Yield a record for each named file whose change token is not in `seen`, and bring `seen` up to date.

    A file that cannot travel holds back only itself, and is added to `skipped` on every call. `budget` is spent first
    on the files whose names match the pattern `essential`, and then from the smallest file up.
    """
    changed = [
        (bool(re.fullmatch(essential, name)), name, path, status)
        for name, path, status in _list_changed(files, seen, skipped)
    ]
    if budget:
        changed.sort(key=lambda file: (not file[0], file[3].st_size))
    exhausted: set[bool] = set()  # the values of `is_essential` for which no larger file needs to be read
    for is_essential, name, path, status in changed:
        may_fit = not budget or (is_essential not in exhausted and budget.has_room(status.st_size, is_essential))
        try:
            record = _read_file(name, path, status, scrub) if may_fit or (budget and name in budget.stored) else None
        except FileNotFoundError, IsADirectoryError, NotADirectoryError:
            continue
        except OSError as error:
            skipped.append(unreadable(error))
            continue
        if record and (not budget or budget.spend(record, is_essential)):
            seen[name] = get_change_token(status)
            yield record
            continue
        limit = f"a record of {MAX_RECORD >> 20}"
        if budget:
            budget.refused.add(name)
            exhausted.add(is_essential)
            limit = "what is left of the limit for one session's side files"
        cause = f"{path} is left out: at {status.st_size / (1 << 20):.1f} MiB it does not fit {limit}"
        skipped.append(AgentsyncError(cause, "copy it by other means, or delete it"))


def _list_changed(
    files: Iterable[tuple[str, Path]], seen: dict[str, str], skipped: list[AgentsyncError]
) -> Iterator[tuple[str, Path, os.stat_result]]:
    for name, path in files:
        if problem := obstacle(name, path):
            skipped.append(problem)
            continue
        try:
            if seen.get(name) != get_change_token(status := path.stat()):
                yield name, path, status
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError as error:
            skipped.append(unreadable(error))


def _read_file(name: str, path: Path, status: os.stat_result, scrub: Callable[[str, bytes], bytes]) -> Record | None:
    """Return a file's record, or None if it exceeds MAX_RECORD. Escapes can make a body six times the file's size."""
    if status.st_size > MAX_RECORD:
        return None
    data = scrub(name, path.read_bytes())
    if len(body := rawjson.dumps(data.decode("utf-8", "surrogateescape"))) > MAX_RECORD:
        return None
    return Record(FILES, name, body, digest_of(data), status.st_mtime_ns // 1_000_000)


def obstacle(name: str, path: str | Path) -> AgentsyncError | None:
    """Return why a file cannot travel, whatever it holds."""
    if os.path.islink(path):
        return AgentsyncError(f"{path} is left out: it is a link", "replace it with what it points to, or delete it")
    if rawjson.replace_surrogates(name) != name:
        return AgentsyncError(
            f"{rawjson.replace_surrogates(str(path))} is left out: its name is not Unicode", "rename it"
        )
    return None


def unreadable(error: OSError) -> AgentsyncError:
    return AgentsyncError(f"{error.filename} is left out: {error.strerror}", "make it readable, or delete it")


def file_content(body: bytes) -> bytes:
    """Return the bytes of the file that a side-file record was made from."""
    text: str = rawjson.loads(body)
    return text.encode("utf-8", "surrogateescape")
