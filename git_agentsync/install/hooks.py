"""Get git to run our hooks beside the user's own.

From git 2.54 hooks can be named in the configuration, where no other tool disturbs them. Before that, each hook file
is replaced by one that runs the old one first; and where `core.hooksPath` is in use, its folder may be tracked, shared
or rewritten by its owner, so a folder of ours stands in front of it. `hooks/worktrees.sh` writes that setting. It uses
no include, because Claude Code does not run git in a repository whose own configuration has one.

Two hooks are files on every version. Git runs configured hooks first, and a user's `pre-commit` must never meet the
segments that ours stages. And a graphical client may bring an older git, which must still meet the guard in `pre-push`.
"""

import os
import shlex
from pathlib import Path

from git_agentsync.git.repository import Repository
from git_agentsync.state import hookfiles
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.util import fs, shipped

NAMES = (
    *("pre-commit", "post-commit", "pre-push", "post-merge", "post-checkout", "post-rewrite"),
    *("post-index-change", "reference-transaction"),
)
_ALSO_DISPATCHED = (
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "pre-merge-commit", "prepare-commit-msg", "commit-msg"),
    *("pre-rebase", "pre-auto-gc", "sendemail-validate", "pre-receive", "update", "post-receive", "post-update"),
    *("p4-changelist", "p4-prepare-changelist", "p4-post-changelist", "p4-pre-submit"),
)
_DISPATCHED_IF_PRESENT = ("push-to-checkout", "proc-receive")  # git leaves its own work to these if they exist
_SIGNATURE = b"# Installed by git agentsync"
_DISPATCH = "agentsync/dispatch"
_SAVED_HOOKS = "hooks.before-agentsync"


def command(script: str, optional: bool = False) -> str:
    """Return shell text that sources one of our scripts. It names no absolute path, so a checkout can be moved."""
    return (
        'state=.git/agentsync; [ -z "${GIT_DIR-}" ] && [ -d $state ] || '
        "state=$(git rev-parse --git-common-dir)/agentsync; "
        + (f'[ -f "$state/hooks/{script}" ] || exit 0; ' if optional else "")
        + f'. "$state/hooks/{script}"'
    )


def remove(repo: Repository, what: str) -> None:
    """Run `hooks/remove`, which is the only remover, since it must also work once Python is gone."""
    repo.run_shell(f"set -- {what}; {command('remove')}")
    repo.reload_config()


def are_installed(repo: Repository) -> bool:
    if _has_config_hooks(repo) and any(repo.get_setting(name) != value for name, value in _config().items()):
        return False
    lfs_directory = repo.root / repo.get_setting("core.agentsync-lfs").partition("core.hookspath=")[2]
    if _needs_dispatch(repo):
        folder = repo.common_dir / _DISPATCH
        in_force = (
            repo.root / repo.get_setting("core.hookspath") == folder and lfs_directory == repo.common_dir / "hooks"
        )
        return in_force and all(_is_current(repo, folder / name, name) for name in NAMES)
    is_chained = all(_is_current(repo, _slot(repo, name), name) for name in _chained(repo))
    return is_chained and lfs_directory == repo.common_dir / _SAVED_HOOKS


def repair_hooks_path(repo: Repository) -> None:
    """Have git run our hooks again if `core.hooksPath` leads elsewhere. Starts no process unless it does."""
    if has_stale_hooks_path(repo):
        configure_worktrees(repo)
    elif repo.get_setting("core.hookspath") and HookFiles(repo.common_dir).read(hookfiles.CHAINED):
        install(repo)


def has_stale_hooks_path(repo: Repository) -> bool:
    """Tell whether our `core.hooksPath` does not resolve here, as in a worktree that was added with hooks disabled."""
    path = repo.get_setting("core.hookspath")
    return path.endswith(_DISPATCH) and repo.root / path != repo.common_dir / _DISPATCH


def install(repo: Repository) -> None:
    remove(repo, "hooks")
    for name, value in _config().items() if _has_config_hooks(repo) else ():
        repo.write_config(name, value)
    dispatches = _needs_dispatch(repo)
    if dispatches:
        _dispatch(repo)
    else:
        for name in _chained(repo):
            _chain(repo, name)
    configure_worktrees(repo)
    HookFiles(repo.common_dir).set_flag(hookfiles.CHAINED, not dispatches and not _has_config_hooks(repo))


def configure_worktrees(repo: Repository) -> None:
    repo.run_shell(f"{command('worktrees.sh')}; configure_worktrees")
    repo.reload_config()


def fire(repo: Repository, name: str, env: dict[str, str]) -> bytes:
    """Have git run our hook, if it would, and none of the user's. Return what it said."""
    others = {key.rpartition(".")[0] for key in repo.config if key.startswith("hook.") and key.endswith(".event")}
    muted = [word for each in others if "agentsync-" not in each for word in ("-c", f"{each}.enabled=false")]
    arguments = [*muted, "hook", "run", "--ignore-missing", name, "--", "committed"]
    if not _has_config_hooks(repo):
        hook = repo.root / repo.git.read_text("rev-parse", "--git-path", f"hooks/{name}", hooks=True)
        if hook == repo.common_dir / "hooks" / name and _is_ours(slot := _slot(repo, name)) and slot != hook:
            arguments = ["-c", f"alias.agentsync-hook=!{shlex.quote(slot.as_posix())}", "agentsync-hook", "committed"]
        elif not _is_ours(hook):
            return b""
    return repo.git.start(*arguments, env=env, hooks=not _has_config_hooks(repo)).communicate()[1]


def _config() -> dict[str, str]:
    events = {f"hook.agentsync-{name}.event": name for name in NAMES}
    return {f"hook.agentsync-{name}.command": command(name, optional=True) for name in NAMES} | events


def _has_config_hooks(repo: Repository) -> bool:
    return repo.git_version >= (2, 54)


def _chained(repo: Repository) -> tuple[str, ...]:
    if not _has_config_hooks(repo):
        return NAMES
    return ("pre-push", "pre-commit") if (repo.common_dir / "hooks/pre-commit").exists() else ("pre-push",)


def _users_folder(repo: Repository) -> str:
    return next((path for path in repo.config.get("core.hookspath", [])[::-1] if not path.endswith(_DISPATCH)), "")


def _needs_dispatch(repo: Repository) -> bool:
    # Husky sets `core.hooksPath` only at `npm install`, which in a fresh clone may come after `unlock`.
    uses_husky = (repo.root / ".husky").is_dir() or b'"husky"' in fs.read_file(repo.root / "package.json")
    return uses_husky or bool(_users_folder(repo)) or (repo.common_dir / "hooks").is_symlink()


def _script(repo: Repository, name: str) -> bytes:
    configured = b"1" if _has_config_hooks(repo) else b""
    return (shipped.HOOKS / "chain").read_bytes().replace(b"@HOOK@", name.encode()).replace(b"@CONFIGURED@", configured)


def _is_ours(path: Path) -> bool:
    return _SIGNATURE in fs.read_file(path)[:200]


def _is_current(repo: Repository, path: Path, name: str) -> bool:
    return fs.read_file(path) == _script(repo, name) and os.access(path, os.X_OK)


def _slot(repo: Repository, name: str) -> Path:
    """Return where our hook goes. The pre-commit framework keeps its own in place, and runs `NAME.legacy` first."""
    hook = repo.common_dir / "hooks" / name
    return hook.with_name(f"{name}.legacy") if b"generated by pre-commit" in fs.read_file(hook) else hook


def _chain(repo: Repository, name: str) -> None:
    """Move the user's hook, under its own name and at the same depth, and put ours in its place."""
    slot, saved = _slot(repo, name), repo.common_dir / _SAVED_HOOKS / name
    if os.path.lexists(slot):
        fs.make_directory(saved.parent)
        if os.path.lexists(saved):  # it was replaced along with ours, so it no longer ran; it is kept all the same
            saved.rename(next(p for n in range(1, 1000) if not os.path.lexists(p := saved.with_name(f"{name}.{n}"))))
        slot.rename(saved)
    fs.write_file(slot, _script(repo, name), 0o755)


def _dispatch(repo: Repository) -> None:
    folder, theirs = repo.common_dir / _DISPATCH, repo.root / os.path.expanduser(_users_folder(repo))
    for name in [*NAMES, *_ALSO_DISPATCHED, *(name for name in _DISPATCHED_IF_PRESENT if (theirs / name).exists())]:
        fs.write_file(folder / name, _script(repo, name), 0o755)
