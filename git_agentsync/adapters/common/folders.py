"""Look at what a store holds. Every push does, so this imports nothing that changing a store needs."""

import os
import re
from collections.abc import Container, Iterator
from pathlib import Path

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_PLAIN = re.compile(rf"{_UUID}(\.jsonl)?|[\w.]+")  # most names; spares the slower tests
# Dropbox and Nextcloud, Syncthing, ownCloud, and a log whose name goes on after its UUID.
_CONFLICT_COPY = re.compile(
    rf"(?i) \([^()]*conflict[^()]*\)|\.sync-conflict-\d|_conflict-\d{{8}}|^{_UUID}[ -].*\.jsonl$"
)
# These endings could be part of anybody's name, so the original must be there too: iCloud's ` 2`, Google Drive's
# ` (1)`, Dropbox's dated one in other languages, and OneDrive's name of a computer.
_COPY_ENDING = re.compile(
    r"(?: \d\d?| \(\d\d?\)| \([^()]*\d{4}-\d\d-\d\d[^()]*\)|-[A-Z][A-Z\d-]{4,16}|-[^.]*(?:MacBook|iMac|Mac.mini)[^.]*)"
    r"((?:\.\w+)*)"
)


def names_in(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError, NotADirectoryError:
        return []


def is_conflict_copy(name: str, siblings: Container[str]) -> bool:
    """Tell whether a file-sync tool made this file or folder as a second version of another."""
    if _PLAIN.fullmatch(name):
        return False
    endings = ((at, _COPY_ENDING.fullmatch(name, at)) for at, character in enumerate(name) if character in " -")
    return bool(_CONFLICT_COPY.search(name)) or any(found and name[:at] + found[1] in siblings for at, found in endings)


def plain_files(
    folder: str | Path, prefix: str = "", *, links: bool = False, copies: bool = False
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield every file at any depth, in order, with its `/`-separated name. Our own drafts are left out.

    Links, which are never followed, and conflict copies are left out unless they are asked for.
    """
    if not os.path.isdir(folder):
        return
    with os.scandir(folder) as found:
        entries = {entry.name: entry for entry in found}
    for name, entry in sorted(entries.items()):
        if name.endswith(".agentsync-draft") or (not copies and is_conflict_copy(name, entries)):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from plain_files(entry.path, f"{prefix}{name}/", links=links, copies=copies)
        elif entry.is_file(follow_symlinks=False) or (links and entry.is_symlink()):
            yield prefix + name, entry


def sqlite_uri(path: Path, mode: str) -> str:
    """Return a URI with an empty host, which a UNC path follows too. `Path.as_uri` can import urllib.request."""
    spelled = os.fsencode(path.absolute().as_posix())
    location = re.sub(rb"[^\w/:.-]", lambda byte: b"%%%02X" % ord(byte[0]), spelled).decode()
    return f"file://{'' if location.startswith('/') else '/'}{location}?mode={mode}"
