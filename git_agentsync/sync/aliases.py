"""Keep the ids that release 2.0 took from file names, for the sessions that are already known by them."""

from git_agentsync.state.pending import Owner, Pending
from git_agentsync.sync.exporting import Policy
from git_agentsync.sync.stores import Local
from git_agentsync.vault.base import Vault


def apply_aliases(vault: Vault, pending: Pending, policy: Policy, machine: str, listed: list[Local]) -> list[Local]:
    """Return `listed`, with each log under its file-name id if it was synced or held back under that id.

    Under the agent's own id, a synced log would be sent a second time, and one that was held back would leave.
    """

    def is_held_back(alias: Local) -> bool:
        is_forgotten = alias.id in policy.forgotten and not vault.get_graph(alias.id).headers
        return is_forgotten or alias.id in policy.ignored or pending.owners().get(alias.id, Owner.THIS) != Owner.THIS

    def was_synced(alias: Local) -> bool:
        """A file with the same name on another machine, or one that was created later, is another session."""
        headers = vault.get_graph(alias.id).headers.values()
        return any(
            header.time >= alias.session.created and (header.tombstone or header.origin.machine == machine)
            for header in headers
        )

    listed_ids, result = {local.id for local in listed}, []
    renamed: dict[str, str] = {}
    for local in listed:
        aliases = (local._replace(session=each) for each in local.adapter.list_aliases(local.session))
        known = [
            alias for alias in aliases if is_held_back(alias) or (alias.id not in listed_ids and was_synced(alias))
        ]
        result += [alias for alias in known if alias.id not in listed_ids]
        if own := next((alias for alias in known if alias.session.location == local.session.location), None):
            renamed[local.session.id] = own.session.id
        else:
            result.append(local)
    for local in result:  # a fork stays local if its source is ignored
        local.session.forked_from = renamed.get(local.session.forked_from, local.session.forked_from)
    return result
