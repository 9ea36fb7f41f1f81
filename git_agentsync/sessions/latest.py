"""Tell where each session was last at work: the machine, the branch and the user's last words."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from git_agentsync.core.events import Event, Prompt
from git_agentsync.core.session import Cursor
from git_agentsync.sessions.inventory import Entry
from git_agentsync.state.text_caches import PromptCache
from git_agentsync.sync.last_prompt import shortened
from git_agentsync.sync.stores import Local
from git_agentsync.sync.workspace import Workspace


class Latest(NamedTuple):
    machine: str
    branch: str
    prompt: str


class LatestTurns:
    """Takes a segment's header unless the agent's store is ahead of it. `save` keeps what was read from the stores."""

    def __init__(self, user_folder: Path) -> None:
        self._cache = PromptCache(user_folder)

    def of(self, entry: Entry, workspace: Workspace) -> Latest:
        local, header = entry.local, entry.graph.latest if entry.graph.live else None
        synced = Latest(header.origin.hostname, header.branch, header.last_prompt) if header else Latest("", "", "")
        if not local:
            return synced
        session, state = local.session, workspace.pending.state(entry.session)
        if header and (state.change_token == session.change_token or header.updated > session.updated):
            prompt = synced.prompt or self._prompt(local, None)  # the first release wrote none
            return Latest(synced.machine, synced.branch or session.branch, prompt)
        prompt = self._prompt(local, state.cursor if synced.prompt else None) or synced.prompt
        return Latest(workspace.project.origin(local).hostname, session.branch or synced.branch, prompt)

    def save(self) -> None:
        self._cache.save()

    def _prompt(self, local: Local, cursor: Cursor) -> str:
        """Read the log backwards if the adapter can, and else from the cursor on."""
        name, session, adapter = "/".join(local.id), local.session, local.adapter
        match self._cache.entries.get(name):
            case [session.change_token, str(prompt), _]:
                return prompt
        with suppress(Exception):  # `status` reports a session that cannot be read
            prompts = (_last(adapter.events([record])) for record in adapter.latest_records(session))
            prompt = next(filter(None, prompts), "") or _last(adapter.events(adapter.read(session, cursor)))
            self._cache.entries[name] = [session.change_token, prompt, session.directory]
            return prompt
        return ""


def _last(events: Iterable[Event]) -> str:
    return shortened(["", *(event.text for event in events if isinstance(event, Prompt))][-1])
