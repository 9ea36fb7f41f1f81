"""Choose the sessions that an `export` or an `import` is about."""

from collections.abc import Sequence

from git_agentsync.core.model import SessionId
from git_agentsync.errors import AgentsyncError
from git_agentsync.sessions.inventory import Entry, Inventory, require_agent
from git_agentsync.state.report import describe
from git_agentsync.sync.exporting import Policy


def require_not_ignored(entry: Entry, policy: Policy) -> None:
    if entry.session in policy.ignored:
        raise AgentsyncError(
            f"{describe(entry.session)} is ignored", f"run `git agentsync ignore --undo {entry.id}` first"
        )


def to_export(inventory: Inventory, names: Sequence[str], policy: Policy) -> list[Entry]:
    entries = {entry.session: entry for entry, _ in map(inventory.resolve, names)}
    for entry in entries.values():
        require_not_ignored(entry, policy)
        if entry.session in policy.forgotten:
            raise AgentsyncError(
                f"{describe(entry.session)} was forgotten for good",
                f"hand it over with `git agentsync export {entry.id} -o FILE`",
            )
    return list(entries.values())


def to_import(
    inventory: Inventory, names: Sequence[str], policy: Policy, agent: str | None
) -> dict[SessionId, str | None]:
    """Return each session, with the segment that carries the alias if it was named by one."""
    found = [inventory.resolve(name) for name in names]
    for entry, _ in found:
        require_agent(entry.session, agent)
        require_not_ignored(entry, policy)
        if not entry.graph.live:
            raise AgentsyncError(f"{describe(entry.session)} is not in the repository", "see `git agentsync sessions`")
    return {entry.session: snapshot for entry, snapshot in found}
