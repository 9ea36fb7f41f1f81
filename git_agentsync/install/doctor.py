"""Checks that prove, rather than assume, that everything fires and nothing leaks."""

import os
from collections.abc import Callable, Iterator
from functools import partial
lazy from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from git_agentsync.core import layout
from git_agentsync.crypto import cipher
from git_agentsync.errors import NotInstalled
from git_agentsync.git import commits
from git_agentsync.git.command import REENTRY_VARIABLE, find_git
from git_agentsync.git.objects import compute_blob_id
from git_agentsync.git.repository import Repository
from git_agentsync.install import config, hooks
from git_agentsync.state.clone import Clone
from git_agentsync.state.pending import Pending
from git_agentsync.state.report import EXPECTED_ERRORS, Topic, as_error
from git_agentsync.sync import guard, ignore_rules, packaging, staging, worktree
from git_agentsync.sync.stores import Stores
from git_agentsync.util import fs

_FIX = "run `git agentsync doctor --fix`"


class Finding(Struct):
    text: str
    advice: str = ""  # empty if all is well
    fix: Callable[[], object] | None = None


def examine(clone: Clone, stores: Stores, pending: Pending) -> Iterator[Finding]:
    """Yield findings one by one, so that a fix applied to one is in force for the next."""
    repo, projects = clone.repo, set(clone.keyring.projects.values())
    for fault, fix in config.faults(clone):
        yield Finding(fault, _FIX, fix)
    if clone.keyring.usable_ids:
        yield _filter(clone)
    yield _hooks(repo)
    yield from _index(repo, projects)
    yield _history(repo, projects)
    yield from _working_tree(clone)
    yield from _stores(stores)
    for subject, error in list(pending.problems.items()):
        if subject[0] not in (Topic.AGENT, Topic.UNWRITTEN):  # these are no fault of this clone
            yield Finding(error.cause, error.hint)
    if not clone.remote_name:
        yield Finding("this repository has no remote", "add one with `git remote add origin URL`")


def _bare_environment(repo: Repository) -> dict[str, str]:
    """Return the variables with which a graphical client starts git: little on PATH but git and its shell."""
    system = ["/usr/bin", "/bin"]
    if os.name == "nt":
        system = [os.path.dirname(repo.git.read_text("-c", "alias.agentsync-sh=!cygpath -m /bin/sh", "agentsync-sh"))]
    return {
        "PATH": os.pathsep.join([os.path.dirname(find_git()), *system]),
        REENTRY_VARIABLE: "",
        "AGENTSYNC_PROBE": "1",
    }


def _filter(clone: Clone) -> Finding:
    path, probe, env = (
        f"{layout.SYNC_DIRECTORY}/probe",
        b"probe\n",
        _bare_environment(clone.repo) | {REENTRY_VARIABLE: "1"},
    )
    stored = clone.repo.git.read_text("hash-object", f"--path={path}", "--stdin", input=probe, env=env, check=False)
    if stored == compute_blob_id(clone.keyring.get_current_key().seal(cipher.FILE, path, probe)):
        return Finding("the filter encrypts under a bare PATH")
    return Finding(f"git would not encrypt a file in {layout.SYNC_DIRECTORY}/", _FIX)


def _hooks(repo: Repository) -> Finding:
    with ThreadPoolExecutor() as pool:  # each hook starts Python
        answers = pool.map(partial(hooks.fire, repo, env=_bare_environment(repo)), hooks.NAMES)
    if silent := [name for name, said in zip(hooks.NAMES, answers, strict=True) if b"probe answered" not in said]:
        return Finding(f"these hooks do not fire: {', '.join(silent)}", _FIX)
    return Finding(f"all {len(hooks.NAMES)} hooks fire under a bare PATH")


def _index(repo: Repository, projects: set[str]) -> Iterator[Finding]:
    leaks = [path for path, _ in guard.leaks(repo, commits.list_index_entries(repo, ".").items(), projects)]
    ours = [path for path in leaks if path.startswith(f"{layout.SYNC_DIRECTORY}/")]

    def encrypt() -> None:
        repo.git.run("update-index", "--no-assume-unchanged", "--", *ours)
        repo.git.run("--literal-pathspecs", "add", "--renormalize", "--", *ours)

    if ours:
        yield Finding(f"{guard.named(ours)} is in the index unencrypted", _FIX, encrypt)
    if others := [path for path in leaks if path not in ours]:
        yield Finding(f"{guard.named(others)} is in the index unencrypted", f"run `git rm --cached -- {others[0]}`")
    if not leaks:
        yield Finding("the index holds no plaintext")


def _history(repo: Repository, projects: set[str]) -> Finding:
    history = guard.Commits(repo, ["--all"])
    if not (found := guard.leaks(repo, history.objects, projects)):
        return Finding("history holds no plaintext")
    commit, what = history.first_with(found), guard.named([path for path, _ in found])
    advice = (
        f"unpushed: {guard.undo_steps(repo, commit)} and commit again; pushed: rewrite history, and take it as seen"
    )
    return Finding(f"commit {commit} holds {what} unencrypted", advice)


def _working_tree(clone: Clone) -> Iterator[Finding]:
    repo = clone.repo
    if not staging.branch_is_set_up(repo, clone.keyring.secrets) and not (repo.root / layout.SESSIONS).is_dir():
        yield Finding("this branch has no session files to package")
        return

    def add_lines(name: str, lines: list[bytes]) -> None:
        commits.stage_edits(repo, {name: partial(ignore_rules.with_lines, lines=lines)})
        worktree.refresh(repo, unlocked=True)

    for name, lines in ignore_rules.project_rules(repo.git, repo.root).items():
        if not ignore_rules.has_lines(fs.read_file(repo.root / name), lines):
            yield Finding(f"{name} lacks our lines", f"{_FIX}, then commit it", partial(add_lines, name, lines))
    obstacle = packaging.obstacle(repo.git, repo.root)
    marked = {entry[2:] for entry in repo.git.read_fields("ls-files", "-z", "-v", layout.SESSIONS) if entry[0] == "h"}
    readable = {file.relative_to(repo.root).as_posix() for file in worktree.readable_segments(repo.root)}
    if readable if obstacle else readable & commits.list_index_entries(repo, layout.SESSIONS).keys() - marked:
        yield Finding("readable segments are not guarded", _FIX, partial(worktree.refresh, repo, unlocked=True))
    elif obstacle:
        yield Finding(f"exported sessions stay sealed on disk: {obstacle}")
    else:
        yield Finding("archives, sdists, npm packages and Docker builds leave the sessions out")


def _stores(stores: Stores) -> Iterator[Finding]:
    for adapter in (adapter for agent in stores.agents() for adapter in stores.adapters(agent)):
        try:
            yield Finding(f"{adapter.label}: {adapter.store} ({adapter.check()})")
            if untried := adapter.untried():
                yield Finding(f"{adapter.label}: {untried}")
        except NotInstalled:
            yield Finding(f"{adapter.label}: not installed (nothing at {adapter.store})")
        except EXPECTED_ERRORS as raised:
            error = as_error(raised, adapter.label)
            yield Finding(error.cause, error.hint)
