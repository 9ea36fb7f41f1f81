"""Import what a pull has brought, and fetch what it has left out."""

import os

from git_agentsync.core.layout import FETCHED, TRACKING
from git_agentsync.engine import SyncEngine
from git_agentsync.hook.background import run_within_timeout
from git_agentsync.state.clone import Clone
from git_agentsync.state.destinations import destinations
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.report import Report


def after_pull(clone: Clone, report: Report, is_ref_missing: bool) -> None:
    """Import. If `is_ref_missing`, git's own fetch has not brought our ref, so fetch it first."""
    kinds = [JobKind.FETCH, JobKind.IMPORT] if is_ref_missing and _needs_fetch(clone) else [JobKind.IMPORT]
    is_connected = clone.remote_name in os.environ.get("GIT_REFLOG_ACTION", "").split()
    engine = SyncEngine(clone, report, clone.wait, is_connected)
    engine.enqueue(*kinds)
    run_within_timeout(clone, engine, kinds)


def _needs_fetch(clone: Clone) -> bool:
    """Return False for a push URL that has always had what git fetches, and so leads to the same repository."""
    for first in destinations(clone)[:1]:
        refs = clone.repo.list_refs(TRACKING) if first.tracking != TRACKING else {}
        return not (first.tips(refs) == first._replace(tracking=FETCHED).tips(refs) != {})
    return False
