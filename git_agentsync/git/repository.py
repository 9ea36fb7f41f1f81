"""A repository's location, configuration and checkout status."""

import os
import subprocess
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from git_agentsync.core import layout
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import EMPTY_TREE, Git, GitFailed
from git_agentsync.git.objects import ObjectReader


class NoRepository(AgentsyncError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            "this folder is not in a git repository's working tree"
            + ("" if reason.startswith("not a git repository") else f" ({reason})"),
            "change to your project, or run `git init` there",
        )


class Repository:
    """`root` is the repository's own checkout, regardless of `--git-dir` and `--work-tree`."""

    def __init__(self, directory: str | Path = ".") -> None:
        options = ("--show-object-format", "--git-dir", "--git-common-dir", "--show-cdup")
        try:
            lines = Git(directory).read_text("rev-parse", "--path-format=absolute", *options).split("\n")
        except GitFailed as error:
            raise NoRepository(error.cause.partition("fatal: ")[2]) from None
        if lines[0].startswith("--"):  # git repeats an option that it does not know
            raise AgentsyncError("this git is older than 2.39", "upgrade git")
        self.object_format, self.git_dir, self.common_dir = lines[0], Path(lines[1]), Path(lines[2])
        top_level = Path(directory, "".join(lines[3:])).resolve()
        self.is_in_checkout = find_git_dir(top_level) == self.git_dir.resolve()
        if not self.is_in_checkout:
            pointer_file = self.git_dir / "gitdir"
            entry = (
                self.git_dir / os.fsdecode(pointer_file.read_bytes().strip()) if pointer_file.exists() else self.git_dir
            )
            top_level = entry.resolve().parent
        self.has_checkout = find_git_dir(top_level) == self.git_dir.resolve()
        self.root = top_level if self.has_checkout else self.git_dir
        redirected = {} if self.is_in_checkout else {"GIT_DIR": str(self.git_dir), "GIT_WORK_TREE": str(self.root)}
        self.git = Git(self.root, redirected)
        self.objects = ObjectReader(self.git)

    @cached_property
    def config(self) -> dict[str, list[str]]:
        values: dict[str, list[str]] = {}
        for entry in self.git.read_fields("config", "-z", "--list", hooks=True):
            name, has_value, value = entry.partition("\n")
            values.setdefault(name, []).append(value if has_value else "true")
        return values

    def get_setting(self, name: str, default: str = "") -> str:
        """Return the last value of `name`, which must be lower case except for a subsection."""
        return self.config.get(name, [default])[-1]

    def get_flag(self, name: str) -> bool:
        return self.get_setting(name).lower() in ("true", "yes", "on", "1")

    def write_config(self, *args: str, check: bool = True) -> None:
        self.git.run("config", "--local", *args, check=check)
        self.reload_config()

    def reload_config(self) -> None:
        """Invalidate the cached configuration."""
        self.__dict__.pop("config", None)

    @cached_property
    def git_version(self) -> tuple[int, ...]:
        return self.git.get_version()

    def require_supported(self) -> None:
        if self.object_format != "sha1":
            raise AgentsyncError("this repository uses SHA-256 object names", "only SHA-1 repositories are supported")
        if self.git_version < (2, 39):
            raise AgentsyncError("this git is older than 2.39", "upgrade git")

    def run_shell(self, script: str) -> None:
        """Run shell text in the shell that git itself uses, which on Windows is not on PATH."""
        self.git.run("-c", f"alias.agentsync-shell=!{script}", "agentsync-shell", hooks=True)

    @property
    def remotes(self) -> list[str]:
        return [name[7:-4] for name in self.config if name.startswith("remote.") and name.endswith(".url")]

    def list_urls(self, remote: str, *options: str) -> list[str]:
        """Return a remote's URLs as git rewrites them."""
        return self.git.read_text("remote", "get-url", "--all", *options, remote).split("\n")

    def list_refs(self, *prefixes: str) -> dict[str, str]:
        """Return the object that each ref under these prefixes points at."""
        output = self.git.read_text("for-each-ref", "--format=%(refname) %(objectname)", *prefixes)
        return {ref: oid for ref, _, oid in (line.rpartition(" ") for line in output.split("\n") if line)}

    @cached_property
    def worktrees(self) -> list[str]:
        """Every checkout that git knows of, the main one first. Some may have been deleted."""
        paths = []
        if (self.common_dir / "worktrees").is_dir():
            output = self.git.read_fields("worktree", "list", "--porcelain", "-z")
            paths = [os.path.realpath(field[9:]) for field in output if field.startswith("worktree ")]
        return [*dict.fromkeys([*(path for path in paths if Path(path) != self.common_dir), str(self.root)])]

    def resolve_head(self) -> str:
        """Return HEAD's commit, or the empty tree on a branch that has none yet."""
        return self.objects.resolve_oid("HEAD") or EMPTY_TREE

    def has_operation_in_progress(self) -> bool:
        """Return whether a merge, rebase, cherry-pick, revert or bisection is in progress."""
        if any((self.git_dir / name).exists() for name in ("MERGE_HEAD", "rebase-merge", "rebase-apply", "BISECT_LOG")):
            return True
        return any(self.objects.get_info(name) for name in ("CHERRY_PICK_HEAD", "REVERT_HEAD"))


def find_git_dir(checkout: Path) -> Path:
    entry = checkout / ".git"
    if entry.is_file():
        entry = checkout / os.fsdecode(entry.read_bytes().removeprefix(b"gitdir:").strip())
    return entry.resolve()


def find_common_dir(checkout: Path) -> Path:
    git_dir = find_git_dir(checkout)
    pointer_file = git_dir / "commondir"
    return (git_dir / os.fsdecode(pointer_file.read_bytes().strip())).resolve() if pointer_file.is_file() else git_dir


def get_creation_time(checkout: Path) -> int:
    """Return when `checkout` was created, in epoch milliseconds, from the oldest file that git writes only then."""
    files = (find_git_dir(checkout) / name for name in ("description", "commondir", "branches", "info", "HEAD"))
    return min((file.stat().st_mtime_ns // 1_000_000 for file in files if file.exists()), default=0)


EXCLUDE_SYNC_DIRECTORY = ("--", f":(top,exclude){layout.SYNC_DIRECTORY}")
_STATUS_TIMEOUT = 1  # seconds; after it, uncommitted files are not counted, so that a push is not delayed


class Checkout(NamedTuple):
    branch: str = ""  # empty if HEAD is detached
    commit: str = ""  # empty before the first commit
    uncommitted: int = 0  # staged, changed and untracked files


def make_checkout_git(root: str | Path, index: Path | None = None) -> Git:
    """Return a Git for the checkout at `root`, overriding the variables that a hook inherits."""
    git_dir = find_git_dir(Path(root))
    env = {"GIT_DIR": git_dir, "GIT_WORK_TREE": root, "GIT_INDEX_FILE": index or git_dir / "index"}
    return Git(root, {name: str(value) for name, value in env.items()} | {"GIT_OPTIONAL_LOCKS": "0"})


def describe_checkout(root: str) -> Checkout:
    """Read the status without locking the index. Return empty values if `root` is not a readable checkout."""
    if not os.path.lexists(os.path.join(root, ".git")):
        return Checkout()
    speed_options = ("--no-ahead-behind", "--no-renames", "--ignore-submodules=all")
    format_options = ("--porcelain=v2", "-z", "--branch", "--untracked-files=all")
    git = make_checkout_git(root)
    with git.start("status", *format_options, *speed_options, *EXCLUDE_SYNC_DIRECTORY) as process:
        try:
            lines = os.fsdecode(process.communicate(timeout=_STATUS_TIMEOUT)[0]).split("\0")[:-1]
        except subprocess.TimeoutExpired:
            process.kill()
            branch = git.run("branch", "--show-current", check=False).decode(errors="replace").strip()
            return Checkout(branch, git.read_text("rev-parse", "-q", "--verify", "HEAD", check=False))
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    branch = os.fsencode(headers.get("branch.head", "")).decode(errors="replace")
    commit = headers.get("branch.oid", "")
    return Checkout(branch.removeprefix("(detached)"), commit.removeprefix("(initial)"), len(lines) - len(headers))
