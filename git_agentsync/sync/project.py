"""A project's sessions on this machine, and where an imported one goes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from git_agentsync.adapters.base import Adapter
from git_agentsync.core.model import Origin, SessionId
from git_agentsync.core.session import Place
from git_agentsync.errors import AgentsyncError
from git_agentsync.state.pending import Pending
from git_agentsync.state.report import Topic, as_error
from git_agentsync.sync.stores import Local, Stores, store_variables
from git_agentsync.util import paths, windows
from git_agentsync.util.paths import Roots, apply_drive_mapping


class Project:
    """All the sessions in some folders, the current one first. With None for `roots`, all on this machine.

    `ownership.CloneProject` adds what a git repository knows.
    """

    def __init__(self, stores: Stores, pending: Pending, roots: Sequence[str] | None) -> None:
        self.stores, self._pending, self._folders = stores, pending, roots
        self._roots = Roots(roots)
        self._listed: dict[str, dict[str, Local]] = {}
        self.apply_aliases: Callable[[list[Local]], list[Local]] = list  # set by the workspace, which has the vault
        self.wanted_here: set[SessionId] = set()  # sessions that are to leave another worktree for the current one

    def sessions(self, agent: str) -> dict[str, Local]:
        """Return an agent's sessions by id. A store that cannot be listed is a problem, and holds back only itself."""
        if agent not in self._listed:
            try:
                found = self.apply_aliases(self.stores.sessions(agent, self._folders))
                self._listed[agent] = {local.session.id: local for local in found if self.owns(local)}
                displaced = self._find_displaced(agent)
            except Exception as error:
                self._pending.post((Topic.STORE, agent, ""), as_error(error, f"{agent} sessions cannot be listed"))
                self._listed[agent] = {}
            else:
                self._pending.clear((Topic.STORE, agent, ""))
                for topic in (Topic.EXPORT, Topic.SKIPPED):
                    self._pending.keep_only(topic, agent, self._listed[agent].keys() | displaced.keys())
                for session_id, problem in displaced.items():
                    self._pending.post((Topic.EXPORT, agent, session_id), problem)
        return self._listed[agent]

    def all_sessions(self, agents: Iterable[str] | None = None) -> Iterator[Local]:
        for agent in self.stores.agents() if agents is None else agents:
            yield from self.sessions(agent).values()

    def is_deleted(self, session: SessionId, directory: str) -> bool:
        """Return whether a session that was in `directory`, or in none, is missing from a listing of this run."""
        agent, session_id = session
        is_missing = agent in self._listed and session_id not in self._listed[agent]
        return is_missing and (not directory or self._folders is None or self._roots.contains(directory))

    def list_disowned(self) -> list[SessionId]:
        """Return the sessions in the project's directories that are taken to be another project's."""
        return []

    def owns(self, local: Local) -> bool:
        location = self._roots.locate(local.session.directory)
        return self._folders is None or (location is not None and not is_nested(*location))

    def doubt(self, local: Local) -> AgentsyncError | None:
        """Return why a session may be another project's, if the evidence conflicts."""
        return None

    def reclaim(self, names: Iterable[str]) -> None:
        """List again the sessions with these ids or prefixes that were taken for another project's."""

    def is_stranded(self, local: Local) -> bool:
        """Tell whether the agent files a session under a folder that the project has left."""
        return False

    def root_of(self, directory: str) -> str:
        """Return the checkout that holds a directory, in the directory's own spelling, or else the directory."""
        root, names = self._roots.locate(directory) or (directory, ())
        spelled = paths.parse_path(directory)
        if names and spelled.parts[-len(names) :] == names:
            return str(spelled.parents[len(names) - 1])
        return root if names else directory

    def origin(self, local: Local, machine: str = "") -> Origin:
        hostname = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
        directory = local.session.directory
        return Origin(self.root_of(directory), directory, str(local.adapter.store), os.name, machine, hostname)

    def adapter_for_new(self, agent: str) -> Adapter:
        """Return the store that a variable names now, or else the one in which this project was last active."""
        adapter, latest = self.stores.adapter(agent), next(reversed(self.sessions(agent).values()), None)
        return latest.adapter if latest and not store_variables(self.stores.adapters(agent)[0]) else adapter

    def place(
        self, adapter: Adapter, session_id: str, origin: Origin, conversation: bool, local: Local | None
    ) -> Place:
        """Return where a session is, if that is in one of the checkouts; else the same subfolder of the current one."""
        if local and self.owns(local) and not self.is_stranded(local):
            directory = local.session.directory
            directory = directory if adapter is local.adapter else adapter.listed_as(directory)
            return Place(session_id, self.root_of(directory), directory)
        root = self._home_of(conversation)
        names = paths.get_relative_parts(origin.directory, origin.root) or ()
        names = names if self._has_folder(root, names) else ()
        listed = adapter.listed_as(root) if os.path.isabs(root) else root
        listed = self._as_reached(adapter, listed) if windows.IS_WINDOWS else listed
        return Place(session_id, listed, str(paths.parse_path(listed).joinpath(*names)))

    def _as_reached(self, adapter: Adapter, root: str) -> str:
        """Spell a checkout by the `subst` or mapped drive that the agent is started on. Git resolves such drives.

        The store's own sessions show that best. Without any, the user's folder does, or for a share any drive.
        """
        here = (local for listed in self._listed.values() for local in reversed(listed.values()))
        examples = [local.session.directory for local in here if local.adapter is adapter]
        drives = [f"{letter}:/" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"] if root.startswith("\\\\") else []
        return apply_drive_mapping(root, examples or [os.environ.get("PWD", ""), os.getcwd(), *drives])

    def _find_displaced(self, agent: str) -> dict[str, AgentsyncError]:
        """Return an error, by id, for each synced session that has changed and is no longer listed for the project."""
        return {}

    def _home_of(self, conversation: bool) -> str:
        assert self._folders
        return self._folders[0]

    def _has_folder(self, root: str, names: tuple[str, ...]) -> bool:
        return os.path.isdir(os.path.join(root, *names))


def is_nested(root: str, names: tuple[str, ...]) -> bool:
    """Tell whether a folder is in a submodule, or in another repository inside the checkout."""
    return any(os.path.lexists(os.path.join(root, *names[: depth + 1], ".git")) for depth in range(len(names)))
