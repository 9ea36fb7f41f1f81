"""Run git commands."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from git_agentsync.errors import AgentsyncError
from git_agentsync.util.programs import find_program
from git_agentsync.util.windows import CREATE_NEW_PROCESS_GROUP

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
# The hooks exit at once if this is set, so that our own git commands do not trigger them recursively.
REENTRY_VARIABLE = "AGENTSYNC_INSIDE"
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}")


class GitFailed(AgentsyncError):
    def __init__(self, command: str, stderr: bytes) -> None:
        lines = [line.strip() for line in stderr.decode(errors="replace").splitlines() if line.strip()]
        reasons = (
            [line for line in lines if line.startswith(("fatal:", "error:", "ssh:"))] or lines or ["no reason given"]
        )
        super().__init__(f"git {command} failed: {reasons[0]}", "put that right, then try again")


@cache
def find_git() -> str:
    if (path := find_program("git")) is None:
        raise AgentsyncError("git was not found", "install git 2.39 or later, and put it on PATH")
    return path


def join_with_nul(items: Iterable[str]) -> bytes:
    """Return the input for a command that was given `-z --stdin`."""
    return os.fsencode("".join(f"{item}\0" for item in items))


class Git:
    def __init__(self, directory: str | os.PathLike[str] = ".", env: Mapping[str, str] | None = None) -> None:
        self.directory, self._env = directory, env or {}

    def start(
        self, *args: str, env: Mapping[str, str] | None = None, hooks: bool = False, **options: Any
    ) -> subprocess.Popen[bytes]:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        argv = [find_git(), *(() if hooks else _NO_HOOKS), *args]
        variables = {**os.environ, REENTRY_VARIABLE: "1", **self._env, **(env or {})}
        if options.get("start_new_session"):  # which Windows ignores
            options.setdefault("creationflags", CREATE_NEW_PROCESS_GROUP)
        return subprocess.Popen(argv, cwd=self.directory, env=variables, **pipes | options)

    def run(self, *args: str, input: bytes = b"", check: bool = True, **options: Any) -> bytes:
        """Return the command's output, or nothing if it fails and `check` is off."""
        # In a session of its own, git finishes even if we are killed, and so leaves no lock file behind.
        options.setdefault("start_new_session", True)
        process = self.start(*args, **options)
        output, stderr = process.communicate(input)
        if process.returncode and check:
            raise GitFailed(next(arg for arg in args if not arg.startswith("-") and "=" not in arg), stderr or b"")
        return b"" if process.returncode else output

    def read_text(self, *args: str, **options: Any) -> str:
        return os.fsdecode(self.run(*args, **options)).rstrip("\n")

    def get_version(self) -> tuple[int, ...]:
        return tuple(map(int, self.read_text("version").split()[2].split(".")[:2]))

    def read_fields(self, *args: str, **options: Any) -> list[str]:
        """Return the fields that a command prints when it is given `-z`."""
        return os.fsdecode(self.run(*args, **options)).split("\0")[:-1]
