"""The clean/smudge filter on `.agent_sync/`.

Git starts it for many commands, so whatever only some files need is imported when one does.
"""

import os
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO
lazy import fcntl

from git_agentsync import console
from git_agentsync.core import layout
from git_agentsync.crypto.keyring import Keyring
from git_agentsync.errors import AgentsyncError
from git_agentsync.git import pktline
from git_agentsync.git.command import Git
from git_agentsync.git.objects import ObjectReader
from git_agentsync.state import hookfiles
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.sync import packaging
from git_agentsync.util.windows import is_broken_pipe
lazy from git_agentsync.crypto import cipher
lazy from git_agentsync.install.opening import open_clone


class Filter:
    """`decrypting` is false where git works on a folder that is not one of the clone's checkouts."""

    def __init__(self, hook_files: HookFiles, decrypting: bool) -> None:
        self._hook_files, self._decrypting = hook_files, decrypting
        self._objects = ObjectReader(Git())
        self._is_exposed: dict[str, bool] = {}

    def smudge(self, path: str, blob: bytes, tree: str = "") -> bytes:
        """Decrypt a file of the tree that is being checked out. What cannot or must not be opened passes through."""
        if not self._decrypting or (layout.parse_segment_name(path) and self._keyring and self._exposes_segments(tree)):
            return blob
        if (content := self._open(path, blob)) is not blob:
            self._hook_files.set_flag(hookfiles.READABLE, True)
        return content

    def clean(self, path: str, content: bytes) -> bytes:
        if layout.is_encrypted(content):
            return content
        name = layout.parse_segment_name(path)
        staged = self._objects.read(f":0:{path}") or b""
        if name:
            # A segment never changes: not by an edit, another zstd or a new key.
            if layout.is_encrypted(staged):
                return staged
            if layout.is_encrypted(stored := self._in_vault(path)):
                return stored
        elif layout.is_encrypted(staged) and self._open(path, staged) == content:
            return staged
        # Only a holder of the key can have given a plaintext its right name, so nobody else's is made importable.
        keys = filter(None, map(self._keyring.get, self._keyring.secrets))
        if name and (author := next((key for key in keys if key.compute_segment_name(content) == name), None)):
            return author.seal(cipher.SEGMENT, path, content)
        if staged == content and (name or not self._keyring):
            return content  # somebody committed it like this; encrypting it would only make the tree dirty
        return self._keyring.get_current_key().seal(cipher.FILE, path, content)

    def _in_vault(self, path: str) -> bytes:
        """Return the segment that the vault's ref has for a path, there or in a shard."""
        read, ref = self._objects.read, layout.VAULT_REF
        return (
            read(f"{ref}:{path}")
            or (path in self._shard_locations and read(f"{ref}:{self._shard_locations[path]}"))
            or b""
        )

    @cached_property
    def _shard_locations(self) -> dict[str | None, str]:
        if not self._objects.get_info(f"{layout.VAULT_REF}:{layout.SHARDS}"):
            return {}
        places = Git().read_fields("ls-tree", "-r", "-z", "--name-only", "--full-tree", layout.VAULT_REF, layout.SHARDS)
        return {layout.get_canonical_path(place): place for place in places}

    def _open(self, path: str, blob: bytes) -> bytes:
        try:
            return (
                self._keyring.get_decryption_key(blob).open(path, blob)
                if layout.is_encrypted(blob) and self._keyring
                else blob
            )
        except AgentsyncError:
            return blob

    def _exposes_segments(self, tree: str) -> bool:
        """Ask both the working tree and the new tree: git writes our folder before the files that decide."""
        if tree not in self._is_exposed:
            self._is_exposed[tree] = True
            with suppress(AgentsyncError):
                self._objects.get_info("HEAD")  # fails if this git is too old for `clean` to take a readable file back
                in_tree = tree and packaging.obstacle_in_tree(Git(), self._objects, tree)
                self._is_exposed[tree] = bool(in_tree or packaging.obstacle(Git(), Path()))
        return self._is_exposed[tree]

    @cached_property
    def _keyring(self) -> Keyring:
        return Keyring(self._hook_files.clone_folder)


def serve(converter: Filter, requests: BinaryIO, answers: BinaryIO) -> None:
    """Speak git's long-running filter protocol until git hangs up."""
    try:
        pktline.read_packets(requests)
        pktline.write_packets(answers, b"git-filter-server\n", b"version=2\n")
        answers.flush()
        pktline.read_packets(requests)
        pktline.write_packets(answers, b"capability=clean\n", b"capability=smudge\n")
        while True:
            answers.flush()
            request = pktline.read_fields(requests)
            path, content = os.fsdecode(request.get(b"pathname", b"")), b"".join(pktline.read_packets(requests))
            try:
                if request.get(b"command") == b"smudge":
                    converted = converter.smudge(path, content, request.get(b"treeish", b"").decode())
                else:
                    converted = converter.clean(path, content)
            except AgentsyncError as error:
                console.print_error(AgentsyncError(f"cannot encrypt {path!r}: {error.cause}", error.hint))
                pktline.write_packets(answers, b"status=error\n")
                continue
            pktline.write_packets(answers, b"status=success\n")
            pktline.write_packets(answers, converted)
            pktline.write_packets(answers)
    except (EOFError, OSError) as error:
        if not (isinstance(error, EOFError) or is_broken_pipe(error)):
            raise


def main() -> None:
    state, place = sys.argv[1:3]
    hook_files = HookFiles(Path(state).parent)
    if hook_files.are_outdated():
        open_clone()  # moves the keys of a clone that an earlier release set up
    if sys.platform == "linux":
        for pipe in (0, 1):
            with suppress(OSError):  # with the usual 64 kB, git and the filter spend their time waking each other
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
    with open(0, "rb", 1 << 18, closefd=False) as requests, open(1, "wb", 1 << 18, closefd=False) as answers:
        serve(Filter(hook_files, decrypting=place == "checkout"), requests, answers)
    sys.stderr.flush()
    os._exit(0)  # git waits for us, and there is nothing to tidy
