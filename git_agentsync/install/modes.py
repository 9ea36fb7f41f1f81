"""Give a branch the set-up, with or without sessions in each commit, or take it out again."""

import os
from enum import StrEnum
from functools import partial

from git_agentsync.core import layout
from git_agentsync.errors import AgentsyncError
from git_agentsync.git import commits
from git_agentsync.git.commits import Edit
from git_agentsync.git.repository import Repository
from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Report
from git_agentsync.sync import ignore_rules, staging, worktree
from git_agentsync.sync.workspace import opened


class Mode(StrEnum):
    REF = "ref"  # `init --ref`: the branch has nothing of ours
    DEFAULT = "default"  # `init`: the branch has the key file and the rules, and what is exported
    COMMITS = "commits"  # `init --commits`: each commit also gets the sessions that gained a turn


def current(clone: Clone) -> Mode:
    if not staging.branch_is_set_up(clone.repo, clone.keyring.secrets):
        return Mode.REF
    return Mode.COMMITS if ignore_rules.commits_carry(clone.repo.root, clone.keyring.secrets) else Mode.DEFAULT


def require_files_possible(clone: Clone, remote: str | None) -> None:
    if (clone.repo.root / ".jj").exists():
        raise AgentsyncError(
            "Jujutsu runs no filters, and would commit sessions unencrypted", "use `git agentsync init --ref`"
        )
    if remote not in clone.repo.remotes and (remote or clone.is_separate):
        raise AgentsyncError(
            "the key file and exported sessions would go wherever the code goes, not to a separate repository",
            "add `--ref` to keep them apart, or name the code's remote with `--remote`",
        )


def switch(clone: Clone, report: Report, mode: Mode, commit: bool) -> bool:
    """Stage what this branch needs for a mode, and commit it if asked. Return whether that made a commit."""
    repo = clone.repo
    if (mode, current(clone)) == (Mode.REF, Mode.REF):
        return False
    if commit:
        commits.require_can_commit(repo)
    with opened(clone, report) as workspace:
        catalog, rules = workspace.vault.catalog, ignore_rules.project_rules(repo.git, repo.root)
        key_ids, key_id = list(clone.keyring.secrets), clone.keyring.get_current_id() if mode == Mode.COMMITS else None
        edits: dict[str, Edit] = {name: partial(ignore_rules.with_lines, lines=lines) for name, lines in rules.items()}
        entries = catalog.list_key_files()
        if mode == Mode.REF:  # the vault has all that is taken out
            staged, dead = commits.list_index_entries(repo, layout.SYNC_DIRECTORY), catalog.list_dead_blobs()
            entries = {
                path: "" for path, oid in staged.items() if catalog.get_trusted_blob(path, oid) or (path, oid) in dead
            }
            edits = dict.fromkeys(rules, ignore_rules.without_ours) if len(entries) == len(staged) else {}
        attributes = next(iter(rules))
        first: Edit = edits.get(attributes, bytes)
        edits[attributes] = lambda content: ignore_rules.with_commits(first(content), key_ids, key_id)
        worktree.put(repo, entries)
        commits.stage_edits(repo, edits)
        worktree.refresh(repo, unlocked=True)
        for folder, _, _ in os.walk(repo.root / layout.SYNC_DIRECTORY, topdown=False):
            if not os.listdir(folder):
                os.rmdir(folder)
    # Signing may ask for a passphrase, so the lock is released first.
    message = "Keep agent sessions out of commits" if mode == Mode.REF else "Set up git agentsync"
    return commit and commits.commit_changes(repo, message, edits, entries)


def has_other_authors(repo: Repository) -> bool:
    authors = repo.git.read_text("log", "-200", "--format=%ae", "--no-show-signature", check=False).lower().split()
    return bool(set(authors) - {repo.get_setting("user.email").lower()})
