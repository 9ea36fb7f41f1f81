"""Keep, for each session, the journal of its last import and the segments whose import was rolled back."""

import os
from collections.abc import Iterable
from pathlib import Path
lazy import hashlib
lazy import shutil

import msgspec

from git_agentsync.adapters.base import Adapter
from git_agentsync.core.model import SessionId
from git_agentsync.core.session import Update, Written
from git_agentsync.state.user import UserState, unique_name
from git_agentsync.util import fs


class LastImport(msgspec.Struct):
    journal: str  # a folder's name
    change_token: str = msgspec.field(name="stamp")  # of the session right after the import
    segments: list[str]  # all that the session had applied right after the import
    applied: set[str] = set()  # these two are the sync state of documents before the import
    bases: dict[str, list[str]] = {}


class Journals:
    """They are kept with the user rather than with a clone, like the store that they are about."""

    def __init__(self, user: UserState, session: SessionId) -> None:
        name = hashlib.sha256(unique_name(session, user.scope).encode()).hexdigest()[:24]
        self._folder = user.folder / "undo" / name

    def write(self, adapter: Adapter, update: Update, segments: Iterable[str]) -> tuple[Written, bool]:
        """Apply an update. Also return whether it changed anything, which is when the adapter made a journal."""
        journal = self._folder / os.urandom(6).hex()
        written = adapter.write(update, journal)
        if changed := journal.is_dir():
            last = LastImport(
                journal.name, written.session.change_token, sorted(segments), update.applied, update.bases
            )
            fs.write_file(self._folder / "last.json", msgspec.json.encode(last), durable=update.local is not None)
            self._remove_all(but=journal)
        return written, changed

    def last(self) -> LastImport | None:
        """Return the last import, unless a later one was cut short: its journal then no longer fits the store."""
        data = fs.read_file(self._folder / "last.json")
        last = msgspec.json.decode(data, type=LastImport) if data else None
        return last if last and self._all() == [self.folder_of(last)] else None

    def folder_of(self, last: LastImport) -> Path:
        return self._folder / last.journal

    def discard(self) -> None:
        (self._folder / "last.json").unlink(missing_ok=True)
        self._remove_all(but=None)

    def declines(self, segments: set[str]) -> bool:
        """Tell whether the user has turned all of these down before."""
        return bool(segments) and segments <= set(fs.read_file(self._folder / "declined").decode().split())

    def decline(self, segments: Iterable[str]) -> None:
        if names := "\n".join(segments):
            fs.write_file(self._folder / "declined", names.encode(), durable=True)
        else:
            (self._folder / "declined").unlink(missing_ok=True)

    def _all(self) -> list[Path]:
        return [path for path in self._folder.glob("*") if path.is_dir()]

    def _remove_all(self, but: Path | None) -> None:
        for journal in self._all():
            if journal != but:
                shutil.rmtree(journal)
