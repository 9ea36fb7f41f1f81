"""What a hook says."""

import os

from git_agentsync import console
from git_agentsync.console import format_count
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.repository import Repository
from git_agentsync.state.report import Report, as_error


def warn(error: Exception) -> None:
    """Say an error. If git is too old, that is the cause, whatever failed."""
    try:
        Repository().require_supported()
    except AgentsyncError as unsupported:
        explain(unsupported)
    else:
        console.print_warning(as_error(error))


def explain(reason: AgentsyncError) -> None:
    """Say why the tool cannot work here. The shell picks one hook of each git command to do so."""
    if os.environ.get("AGENTSYNC_EXPLAIN"):
        console.print_warning(as_error(reason, "sessions do not sync here"))


def tell(report: Report) -> None:
    done = [f"sent {format_count(len(report.sent), 'session')}"] if report.sent else []
    if report.imported:
        agents = ", ".join(sorted({agent for agent, _ in report.imported}))
        done.append(f"imported {format_count(len(set(report.imported)), 'session')} ({agents})")
    if done:
        console.print_message(", ".join(done))
    for note in dict.fromkeys(report.notes):
        console.print_message(note)
    news = [problem.error for problem in report.problems.values() if not problem.repeated]
    for error in news[:3]:
        console.print_warning(error)
    if len(news) > 3:
        console.print_message(f"and {len(news) - 3} more; see `git agentsync status`")
