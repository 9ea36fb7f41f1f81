"""Write a file in an agent's configuration directory, which the user may share between machines as a dotfile."""

import errno
import os
import stat
from pathlib import Path

from git_agentsync.errors import AgentsyncError
from git_agentsync.util import fs


class ReadOnlyFile(AgentsyncError):
    """`path` cannot be written. `lines` is the text that the user must add to its source instead, if any."""

    def __init__(self, path: Path, lines: str) -> None:
        hint = "add the lines printed for it to its source" if lines else "edit its source, or make it writable"
        super().__init__(f"{path} is read-only, and was left as it is", hint)
        self.path, self.lines = path, lines


def write_dotfile(path: Path, text: str, lines: str = "") -> None:
    """Write `text` to `path`, preserving symlinks and the file mode. Raise ReadOnlyFile with `lines` if that fails."""
    target = path.resolve()
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o600
    if target.exists() and not (mode & 0o222 and os.access(target, os.W_OK)):
        raise ReadOnlyFile(path, lines)
    try:
        fs.write_file(target, text.encode(), mode, durable=True)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY):  # EBUSY: a bind-mounted file
            raise ReadOnlyFile(path, lines) from None
        raise


def has_text(path: Path, text: str) -> bool:
    """Return whether `path` contains `text`, ignoring the line endings, which a checkout or an editor may change."""
    return fs.read_file(path).strip().splitlines() == text.encode().strip().splitlines()


def is_shared(path: Path, home: Path) -> bool:
    """Return whether `path` is reached through a symlink below `home`, or is inside a git checkout."""
    below_home = [each for each in (path, *path.parents) if not home.is_relative_to(each)]
    return any(each.is_symlink() for each in below_home) or any((each / ".git").exists() for each in path.parents)
