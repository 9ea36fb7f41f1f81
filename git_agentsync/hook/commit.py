"""Add the sessions that have gained a turn to a commit, after `init --commits`."""

from git_agentsync import console
from git_agentsync.console import format_count
from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Report
from git_agentsync.sync import ignore_rules, staging
from git_agentsync.sync.workspace import opened


def before_commit(clone: Clone, report: Report) -> None:
    repo, key_ids = clone.repo, clone.keyring.secrets
    if not (ignore_rules.commits_carry(repo.root, key_ids) and staging.is_ordinary_commit(repo)):
        return
    if staging.branch_is_set_up(repo, key_ids):
        with opened(clone, report, timeout=clone.wait) as workspace:
            workspace.exporter.export_due()
            gained = staging.gained_a_turn(
                repo, workspace.project, workspace.vault, workspace.user.machine, report.exported
            )
            if added := staging.stage(repo, workspace.vault, gained, for_hook=True):
                console.print_message(f"{format_count(len(added), 'session')} added to this commit, encrypted")
