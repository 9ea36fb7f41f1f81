"""Disable, in one repository, the hook or filter by which the global set-up detects new repositories.

The overrides are plain settings, because Claude Code does not run git where the local configuration has an include.
"""

import os

from git_agentsync.git.repository import Repository
from git_agentsync.state import global_setup

_HOOK_ENABLED = "hook.agentsync-join.enabled"
_ATTRIBUTES_FILE = "core.attributesfile"
_OVERRIDE = "agentsync.attributesfile"  # the local `core.attributesFile` that we wrote, as opposed to the user's
_LEGACY_INCLUDE = "/global/settled.gitconfig"


def get_attributes_path() -> str:
    """Return the attributes file that names the filter on git before 2.54."""
    return (global_setup.folder() / "attributes").as_posix()


def select_user_attributes(configured_paths: list[str]) -> str:
    """Return the attributes file that git would use without ours, given the values of `core.attributesFile`."""
    default = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/attributes"
    return next((path for path in reversed(configured_paths) if path != get_attributes_path()), default)


def is_trigger_disabled(repo: Repository) -> bool:
    return bool(repo.get_setting(_HOOK_ENABLED)) and repo.get_setting(_ATTRIBUTES_FILE) != get_attributes_path()


def has_legacy_include(repo: Repository) -> bool:
    return any(path.endswith(_LEGACY_INCLUDE) for path in repo.config.get("include.path", ()))


def disable_trigger(repo: Repository) -> None:
    """Write the overrides, or update them if the user's global `core.attributesFile` has changed."""
    if has_legacy_include(repo):
        remove_overrides(repo)
    if not repo.get_setting(_HOOK_ENABLED):
        repo.write_config(_HOOK_ENABLED, "false")
    paths, override = repo.config.get(_ATTRIBUTES_FILE, []), repo.get_setting(_OVERRIDE)
    if paths[-1:] == [override]:
        paths = paths[:-1]
    expected = select_user_attributes(paths) if paths[-1:] == [get_attributes_path()] else ""
    if expected != override:
        _remove_attributes_override(repo)
        for name in (_OVERRIDE, _ATTRIBUTES_FILE) if expected else ():
            repo.write_config(name, expected)


def remove_overrides(repo: Repository) -> None:
    _remove_attributes_override(repo)
    repo.write_config("--unset-all", "include.path", f"{_LEGACY_INCLUDE}$", check=False)
    repo.write_config("--unset-all", _HOOK_ENABLED, check=False)


def _remove_attributes_override(repo: Repository) -> None:
    if override := repo.get_setting(_OVERRIDE):
        repo.write_config("--fixed-value", "--unset-all", _ATTRIBUTES_FILE, override, check=False)
        repo.write_config("--unset-all", _OVERRIDE)
