"""See that a push has nothing to do, before the rest of the package is imported.

A push that leaves nothing undone notes all that its work depended on, with a checksum of it. While that checksum holds,
another would do nothing.
"""

import os
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress

from git_agentsync import __version__
from git_agentsync.core import layout
from git_agentsync.git.repository import Repository
from git_agentsync.state import hookfiles
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.util import fs, watch

_LIFETIME = 3600  # seconds; it bounds what no file shows, such as a link that now leads into the project
_OF_THE_CLONE = (
    "state.db",
    "state.db-wal",
    "jobs.db",
    "clone.json",
    "keyring.json",
    "retired.json",
    "unsaid",
    "cache/catalog.db",
)
_OF_THE_HOOKS = (
    *(hookfiles.TOOL, hookfiles.SOURCE, hookfiles.PROJECTS, hookfiles.PLACES),
    *(hookfiles.UNLOCKED, hookfiles.UPGRADED, hookfiles.JOINING, hookfiles.SEEN, hookfiles.WAITING),
)


class IdleCheck:
    """Build it before the stores are listed, so that a turn which comes during the push is noticed by the next."""

    def __init__(self, repo: Repository) -> None:
        self._repo, self._files = repo, HookFiles(repo.common_dir)
        self._path = self._files.clone_folder / "cache" / "idle"
        self._noted, _, self._inputs = fs.read_file(self._path).partition(b"\n")
        prefixes, refs, paths = _decode(self._inputs)
        self._refs, self._outside = refs, b""
        with suppress(watch.UnreliableFingerprint, OSError, ValueError):
            variables = sorted(each for each in os.environ.items() if each[0].startswith(tuple(prefixes)))
            checkout = str(repo.root), repo.config, repo.objects.resolve_oid(f"HEAD:{layout.SYNC_DIRECTORY}")
            self._outside = _checksum(__version__, self._inputs, variables, checkout, watch.compute_fingerprint(paths))

    def holds(self) -> bool:
        """Tell whether nothing has changed since the note, and each destination still has the whole vault."""
        if not self._outside or self._noted != self._note():
            return False
        noted, fetched = self._path.stat().st_mtime, self._repo.git_dir / "FETCH_HEAD"
        if not 0 <= time.time() - noted < _LIFETIME:
            return False
        tip = self._repo.objects.resolve_oid(layout.VAULT_REF)
        expected = f"{tip}\tnot-for-merge\t'{layout.VAULT_REF}' of ".encode()
        if fetched.exists() and fetched.stat().st_mtime >= noted and expected not in fs.read_file(fetched):
            return False  # the remote may have lost our ref, or part of it
        return all(self._repo.objects.resolve_oid(ref) == tip for ref in self._refs)

    def note(self, prefixes: Sequence[str], refs: Sequence[str], paths: Sequence[str]) -> None:
        """Note the prefixes of the variables, the tracking refs and the paths that a finished push depended on.

        If they are not those that were looked at before it, the next push looks at them and does its work in full.
        """
        inputs = os.fsencode("\0\0".join("\0".join(group) for group in (prefixes, refs, paths)))
        fs.write_file(self._path, b"%s\n%s" % (self._note() if inputs == self._inputs else b"", inputs))

    def _note(self) -> bytes:
        """Join the checksum from before the push with one of the state that a push itself changes."""
        files = self._files
        paths = [
            *(files.clone_folder / name for name in _OF_THE_CLONE),
            *(files.folder / name for name in _OF_THE_HOOKS),
            *(self._repo.common_dir / "info" / name for name in ("attributes", "exclude")),
        ]
        return _checksum(self._outside, watch.compute_fingerprint(map(str, paths)))


def _decode(inputs: bytes) -> list[list[str]]:
    groups = [group.split("\0") for group in os.fsdecode(inputs).split("\0\0")]
    return groups if len(groups) == 3 else [[], [], []]


def _checksum(*values: object) -> bytes:
    return b"%08x" % zlib.crc32(ascii(values).encode())
