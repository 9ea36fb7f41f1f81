"""Read the `*** Begin Patch` format, in which several agents' models edit files."""

import re
from collections.abc import Iterator

from git_agentsync.core.events import FileChange

_PATCHED_FILE = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)\n?(?:\*\*\* Move to: (.+)\n?)?", re.MULTILINE)


def file_changes(patch: str) -> Iterator[FileChange]:
    pieces = _PATCHED_FILE.split(patch)[1:]
    for at in range(0, len(pieces), 4):
        action, path, new_path, hunks = pieces[at : at + 4]
        diff = "\n".join(line for line in hunks.rstrip("\n").split("\n") if not line.startswith("*** "))
        if new_path:
            yield FileChange(path.strip(), "", deleted=True)
        yield FileChange((new_path or path).strip(), diff, deleted=action == "Delete")
