"""What belongs to the user rather than to one clone: `~/.agent-sync/`."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import msgspec

from git_agentsync.adapters import ADAPTERS
from git_agentsync.core.model import SessionId
from git_agentsync.core.plan_import import require_safe_id
from git_agentsync.core.session import PROJECT_SESSION
from git_agentsync.errors import AgentsyncError
from git_agentsync.state.hookfiles import user_folder
from git_agentsync.util import fs, watch
from git_agentsync.util.lock import TIMEOUT, hold_lock


def unique_name(session: SessionId, scope: str) -> str:
    """Return a name that no session of the user's other projects has."""
    return "/".join(session) + (f"@{scope}" if session[1] == PROJECT_SESSION else "")


class SessionSet:
    """A set of sessions, stored as one empty file each so that two commands cannot undo each other's changes."""

    def __init__(self, folder: Path, scope: str) -> None:
        self._folder, self._scope = folder, scope
        self._members = {(path.parent.name, path.name.removesuffix(f"@{scope}")) for path in folder.glob("*/*")}

    def __contains__(self, session: object) -> bool:
        return session in self._members

    def __iter__(self) -> Iterator[SessionId]:
        return iter(sorted(self._members))

    def add(self, session: SessionId) -> None:
        if session not in self._members:
            for name in session:
                require_safe_id(name)
            fs.write_file(self._folder / unique_name(session, self._scope), b"", durable=True)
            self._members.add(session)

    def discard(self, session: SessionId) -> None:
        if session in self._members:
            (self._folder / unique_name(session, self._scope)).unlink(missing_ok=True)
            self._members.remove(session)


class UserState:
    """`scope` tells the current clone's project session, whose id is the same in every project, from the others'."""

    def __init__(self, scope: str = "", folder: Path | None = None) -> None:
        self.scope, self.folder = scope, folder or user_folder()

    def writing(self, timeout: float = TIMEOUT) -> AbstractContextManager[None]:
        """Lock the agents' stores against other clones, which may want to write the same session."""
        return hold_lock(self.folder / "lock", timeout)

    def watched(self) -> list[str]:
        """Return the paths of the lists and settings that decide what is exported."""
        folders = (watch.make_tree_path(self.folder, name) for name in ("ignored", "forgotten", "stores"))
        return [str(self.folder / "config.json"), *folders]

    @cached_property
    def machine(self) -> str:
        path = self.folder / "machine-id"
        if not path.exists():
            fs.write_file(path, os.urandom(8).hex().encode(), durable=True)
        return path.read_text(encoding="utf-8").strip()

    @cached_property
    def ignored(self) -> SessionSet:
        return SessionSet(self.folder / "ignored", self.scope)

    @cached_property
    def forgotten(self) -> SessionSet:
        """The sessions that have a `forget` tombstone. They are listed here as a tombstone is lost with its key."""
        return SessionSet(self.folder / "forgotten", self.scope)

    @cached_property
    def configured_stores(self) -> dict[str, Path]:
        """Where `config.json` says that agents' stores are."""
        path = self.folder / "config.json"
        hint = 'it should look like {"stores": {"AGENT": "PATH"}}'
        try:
            data = fs.read_file(path)
            stores = msgspec.convert(json.loads(data) if data.strip() else {}, _Config).stores
        except ValueError as error:
            raise AgentsyncError(f"{path} cannot be read: {error}", hint) from None
        for agent, store in stores.items():
            if agent not in ADAPTERS or not store.strip():
                raise AgentsyncError(
                    f"{path} names the store {store!r} for {agent!r}", f"{hint}; the agents are {', '.join(ADAPTERS)}"
                )
        return {agent: self.folder / Path(store.strip()).expanduser() for agent, store in stores.items()}


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    stores: dict[str, str] = msgspec.field(default_factory=dict)
