"""One clone: its repository, its settings, and its folder among the user's state."""

import math
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.crypto.keyring import Keyring
from git_agentsync.errors import AgentsyncError
from git_agentsync.git.remote import Unreachable
from git_agentsync.git.repository import NoRepository, Repository
from git_agentsync.git.urls import get_project_address, matches_project_address, normalize_url
from git_agentsync.state import hookfiles, registry
from git_agentsync.state.hookfiles import HookFiles
from git_agentsync.state.registry import CloneRecord
from git_agentsync.util.clock import DAY_MS, get_time_ms

FOUND = "agentsync.found"  # set once the code's remote was seen to have sessions
ADDRESS = "agentsync.address"  # the code's, when the clone joined the global set-up
SENT = "agentsync.sent"  # set once it has sent a session since
DEFAULT_HISTORY = 7 * DAY_MS  # sessions that were active this long before the set-up are synced
_ADD_REMOTE = "add one with `git remote add origin URL`"


class Clone:
    """Building one changes nothing."""

    def __init__(self, repo: Repository) -> None:
        if not repo.has_checkout:
            raise NoRepository("sessions belong to a checkout")
        self.repo, self.hook_files = repo, HookFiles(repo.common_dir)
        self.reload()

    def reload(self) -> None:
        """Read the keys and the record again, which another run may have changed."""
        self.folder: Path = self.hook_files.clone_folder
        self.keyring = Keyring(self.folder)
        place = str(self.repo.common_dir)
        scope = f"{zlib.crc32(os.fsencode(place)):08x}"
        self.record = registry.load(self.folder) or CloneRecord(place, scope, get_time_ms() - DEFAULT_HISTORY)

    def register(self, renew: bool = False) -> None:
        """Give the clone an id and a folder, unless it has them."""
        if renew or not self.hook_files.read(hookfiles.ID):
            self.hook_files.write(hookfiles.ID, [os.urandom(8).hex()])
        self.reload()
        registry.save(self.folder, self.record)

    @property
    def is_joining(self) -> bool:
        return bool(self.hook_files.read(hookfiles.JOINING))

    @property
    def has_key_file(self) -> bool:
        """Whether the checkout or a remote branch has a key file, or the code's remote was seen to have our ref."""
        repo = self.repo
        if (repo.root / layout.KEYS).is_dir() or repo.get_flag(FOUND):
            return True
        tips = "".join(f"{tip}:{layout.KEYS}\n" for tip in {"HEAD", *repo.list_refs("refs/remotes/").values()})
        return "tree" in repo.git.read_text("cat-file", "--batch-check=%(objecttype)", input=tips.encode()).split("\n")

    def why_locked(self) -> AgentsyncError | None:
        """Return what every command says of a clone that lacks its key. None if it has one, or none is known of."""
        if self.keyring:
            return None
        if self.is_joining and not self.code_remote:
            return AgentsyncError("this repository joins the global set-up once it has a remote", _ADD_REMOTE)
        if self.is_joining:
            return AgentsyncError("this clone has not joined the global set-up yet", "run `git agentsync unlock`")
        if self.hook_files.folder.is_dir() or self.has_key_file:
            return AgentsyncError(
                "this clone is locked: the project's sessions are there, encrypted", "run `git agentsync unlock`"
            )
        return None

    def require_unlocked(self) -> None:
        if not self.keyring:
            raise self.why_locked() or AgentsyncError(
                "git agentsync is not set up here",
                "run `git agentsync init`, or `git agentsync unlock` if you have set up another clone",
            )

    @property
    def auto(self) -> str:
        value = self.repo.get_setting("agentsync.auto", "all").lower()
        if value not in ("all", "exported", "off"):
            raise AgentsyncError(f"agentsync.auto is {value!r}", "set it to all, exported or off")
        return value

    @property
    def cutoff(self) -> float:
        """The time, in epoch milliseconds, from which an active session is synced without an `export`.

        A recorded cutoff later than today's default means that the clock was ahead at set-up, or is behind now. The
        default then applies, except to the sessions that were excluded at set-up.
        """
        return math.inf if self.auto == "exported" else self._correct_cutoff()

    def record_excluded(self, activity_times: Iterable[int]) -> None:
        """Set `record.newest_excluded` from the times at which the project's sessions were last active."""
        cutoff = self._correct_cutoff()
        self.record.newest_excluded = max((time for time in activity_times if time < cutoff), default=0)

    def _correct_cutoff(self) -> int:
        return min(self.record.cutoff, max(get_time_ms() - DEFAULT_HISTORY, (self.record.newest_excluded or 0) + 1))

    @property
    def wait(self) -> float:
        """The seconds for which git waits for a transfer."""
        value = self.repo.get_setting("agentsync.wait", "3")
        if not re.fullmatch(r"\d+(\.\d+)?", value):
            raise AgentsyncError(f"agentsync.wait is {value!r}", "set it to a number of seconds")
        return float(value)

    @property
    def is_active(self) -> bool:
        """Whether hooks push and import."""
        return bool(self.keyring) and self.auto != "off"

    @property
    def code_remote(self) -> str | None:
        remotes = self.repo.remotes
        preferred = (self.repo.get_setting("remote.pushdefault"), "origin", *remotes[:1])
        return next((name for name in preferred if name in remotes), None)

    @property
    def code_url(self) -> str:
        return self.repo.get_setting(f"remote.{self.code_remote}.url")

    @property
    def code_address(self) -> str:
        return get_project_address(self.code_url)

    @property
    def has_new_address(self) -> bool:
        """Whether the code's address has changed since the clone joined the global set-up."""
        stored_address = self.repo.get_setting(ADDRESS)
        return bool(stored_address) and not matches_project_address(stored_address, self.code_url)

    def require_right_ref(self, sends: bool = False) -> None:
        """Stop a transfer if the ref may be another project's, or is on the wrong remote. Note one that `sends`."""
        own = self.repo.get_setting("agentsync.remote")
        is_code = normalize_url(self.repo.get_setting(f"remote.{own}.url", own)) == normalize_url(self.code_url)
        if self.remote_ref != layout.VAULT_REF and (not own or (is_code and self.repo.get_setting(ADDRESS))):
            raise Unreachable(
                "sessions wait: they belong in a repository of their own, and the settings lead to the code's remote",
                "name that repository again with `git config agentsync.remote URL`",
            )
        if self.has_new_address:
            raise Unreachable(
                "sessions wait: the code's address has changed since this clone joined the global set-up",
                "if it is the same project, run `git agentsync unlock --same-project`; "
                "if it is a new one, run `git agentsync uninstall` and then `git agentsync unlock`",
            )
        if sends and self.repo.get_setting(ADDRESS) and not self.repo.get_flag(SENT):
            self.repo.write_config(SENT, "true")

    @property
    def remote_name(self) -> str | None:
        """The sync remote, by name or URL."""
        return self.repo.get_setting("agentsync.remote") or self.code_remote

    def require_remote(self) -> None:
        if not self.remote_name:
            raise AgentsyncError("this repository has no remote", _ADD_REMOTE)

    @property
    def remote_ref(self) -> str:
        return self.repo.get_setting("agentsync.ref", layout.VAULT_REF)

    @property
    def is_separate(self) -> bool:
        """Whether sessions go to a repository of their own, which no push or pull of the code touches."""
        return self.remote_ref != layout.VAULT_REF or (self.remote_name or "") not in [*self.repo.remotes, ""]
