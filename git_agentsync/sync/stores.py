"""The agents' stores on this machine, each behind its adapter."""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from git_agentsync import adapters
from git_agentsync.adapters.base import Adapter, AgentEnv
from git_agentsync.core.model import SessionId
from git_agentsync.core.session import LocalSession
from git_agentsync.errors import AgentsyncError
from git_agentsync.state.cache import JsonCache
from git_agentsync.state.user import UserState
from git_agentsync.util import fs


class Local(NamedTuple):
    """A session in one of this machine's stores."""

    agent: str
    adapter: Adapter
    session: LocalSession

    @property
    def id(self) -> SessionId:
        return self.agent, self.session.id


class Stores:
    """An agent can have several stores: the default one, and any that a variable has named in some earlier run.

    A shell alias often sets such a variable for the agent alone, so that the user's own `git push` lacks it.
    """

    def __init__(self, user: UserState, home: Path | None = None, variables: Mapping[str, str] = os.environ) -> None:
        self._user, self._home, self._variables = user, home or Path.home(), variables
        self._adapters: dict[str, list[Adapter]] = {}
        self._missing: list[str] = []  # the stores that were looked for, and do not exist
        self._caches: list[JsonCache] = []

    def agents(self) -> list[str]:
        """Return every agent's name. A bad config file fails here, once, rather than for each of them."""
        return [*{**adapters.ADAPTERS, **self._user.configured_stores}]

    def adapters(self, agent: str) -> list[Adapter]:
        """Return an adapter for each store, the one that this process's variables name first."""
        if agent not in adapters.ADAPTERS:
            raise AgentsyncError(f"this release has no adapter for the agent {agent!r}", "upgrade git-agentsync")
        if agent not in self._adapters:
            kind = adapters.adapter_class(agent)
            earlier = (json.loads(path.read_bytes()) for path in sorted(self._notes(agent).glob("*.json")))
            found: dict[Path, Adapter] = {}
            for values in [_relevant(kind, self._variables), *earlier, {}]:
                if not any(values == store_variables(adapter) for adapter in found.values()):
                    adapter = self._build(agent, kind, values)
                    if not found or adapter.store.exists():
                        found.setdefault(adapter.store, adapter)
                    else:
                        self._missing.append(str(adapter.store))
            self._adapters[agent] = list(found.values())
        return self._adapters[agent]

    def adapter(self, agent: str) -> Adapter:
        """Return the adapter of the store that the variables name, or else of the first that exists."""
        first, *others = self.adapters(agent)
        return others[0] if others and not store_variables(first) and not first.store.exists() else first

    def sessions(self, agent: str, roots: Sequence[str] | None) -> list[Local]:
        """Return the sessions in these folders, the one that was last active last."""
        is_named = agent in self._user.configured_stores or self._notes(agent).exists()
        if not is_named and not adapters.may_have_store(agent, self._home, self._variables):
            return []
        found = [Local(agent, each, session) for each in self.adapters(agent) for session in each.sessions(roots)]
        found.sort(key=lambda local: local.session.updated)
        # An empty memory directory must not draw imports away from the store that is in use.
        return [
            each
            for each in found
            if each.session.conversation or each.session.updated or each.adapter is found[-1].adapter
        ]

    def watched(self) -> tuple[list[str], list[str]] | None:
        """Return what the listings so far depended on: the prefixes of variables, and paths. None if one cannot say."""
        prefixes = [prefix for _, each in adapters.TRACES.values() for prefix in each]
        paths = [
            str(self._home / folder) for name, (folder, _) in adapters.TRACES.items() if name not in self._adapters
        ]
        paths += self._missing
        for adapter in (adapter for each in self._adapters.values() for adapter in each):
            if (watched := adapter.watched()) is None:
                return None
            prefixes += adapter.variables
            paths += watched
        return prefixes, paths

    def find(self, session: SessionId) -> Local | None:
        """Return the session with this id, in whichever store and project it is."""
        found = ((adapter, adapter.find(session[1])) for adapter in self.adapters(session[0]))
        return next((Local(session[0], adapter, each) for adapter, each in found if each), None)

    def remember(self) -> None:
        """Note each store that a variable names, for runs that lack the variable."""
        for agent, (adapter, *_) in self._adapters.items():
            if (values := store_variables(adapter)) and adapter.store.exists():
                path = self._notes(agent) / f"{_checksum(values)}.json"
                if not path.exists():
                    fs.write_file(path, json.dumps(values).encode(), durable=True)

    def save_caches(self) -> None:
        for cache in self._caches:
            with suppress(OSError, ValueError):
                cache.save()

    def _build(self, agent: str, kind: type[Adapter], values: dict[str, str]) -> Adapter:
        cache = JsonCache(self._user.folder / "cache" / f"{agent}-{_checksum(values)}.json", kind.cache_version)
        self._caches.append(cache)
        variables = {name: value for name, value in self._variables.items() if name not in kind.variables} | values
        return kind(AgentEnv(self._home, variables, self._user.configured_stores.get(agent), cache.value))

    def _notes(self, agent: str) -> Path:
        return self._user.folder / "stores" / agent


def store_variables(adapter: Adapter) -> dict[str, str]:
    """Return the variables that the agent must be started with to use this adapter's store."""
    return _relevant(type(adapter), adapter.env.variables)


def _relevant(kind: type[Adapter], variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in kind.variables if variables.get(name)}


def _checksum(values: dict[str, str]) -> str:
    return f"{zlib.crc32(ascii(values).encode()):08x}"
