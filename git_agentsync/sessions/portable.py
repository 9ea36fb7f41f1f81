"""Hand one session over in a file, with no repository."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from git_agentsync.core import plan_import
from git_agentsync.crypto import portable
from git_agentsync.errors import AgentsyncError, Damaged
from git_agentsync.git.command import Git
from git_agentsync.sessions.inventory import Entry, require_agent
from git_agentsync.state.report import Report, as_error
from git_agentsync.state.user import UserState
from git_agentsync.sync.importing import Request
from git_agentsync.sync.workspace import in_memory
from git_agentsync.vault.base import MemoryVault, Vault


def segments_of(user: UserState, vault: Vault, entry: Entry, snapshot: str | None, root: str) -> list[bytes]:
    """Return a session, or what an alias of it had seen, as segments that stand alone."""
    copy, report = MemoryVault(), Report()
    if snapshot or entry.local is None:
        graph = entry.graph.get_subgraph(entry.graph.get_lineage([snapshot])) if snapshot else entry.graph
        plan_import.require_complete(graph)
        names: dict[str, str] = {}
        for name in graph.sort_topologically():
            segment = vault.load(name)
            segment.header.parents = [names[parent] for parent in segment.header.parents if parent in names]
            names[name] = copy.add(segment)
            copy.save({names[name]: segment.header})
    else:
        with in_memory(user, report, [root], copy) as workspace:
            if not workspace.exporter.export([entry.local], requested=True):
                raise next(iter(report.problems.values())).error
    return copy.list_plaintexts(entry.session)


def require_uncommittable(path: Path) -> None:
    git = Git(path.parent)
    inside = git.read_text("rev-parse", "--is-inside-work-tree", check=False) == "true"
    if inside and not git.run("check-ignore", "--", f"./{path.name}", check=False):
        raise AgentsyncError(
            f"git would commit {path}, and it is not encrypted",
            "write it outside the repository, or to an ignored path",
        )


def import_file(
    path: Path,
    passphrase: Callable[[], str],
    user: UserState,
    report: Report,
    root: str,
    request: Request,
    agent: str | None,
) -> None:
    try:
        alias, plaintexts = portable.unpack(portable.read_file(path), passphrase)
        vault = MemoryVault(plaintexts)
        if len(sessions := [each for each in vault.list_sessions() if vault.get_graph(each).live]) != 1:
            raise Damaged("it does not hold exactly one session")
    except AgentsyncError as error:
        raise as_error(error, f"cannot import {path}") from None
    session, graph = sessions[0], vault.get_graph(sessions[0])
    require_agent(session, agent)
    snapshots = {session: graph.get_heads(graph.live)[0]} if alias else {}
    with in_memory(user, report, [root], vault) as workspace:
        if request.dry_run and (local := workspace.project.stores.find(session)):
            workspace.exporter.export([local])  # shows what it has already, and changes only memory
        workspace.importer.run(sessions, replace(request, restore=True, named=True, snapshots=snapshots))
