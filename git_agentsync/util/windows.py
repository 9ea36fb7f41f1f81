"""Windows-specific handling of open files, long paths, closed pipes and PowerShell quoting."""

import errno
import os
import time
from collections.abc import Callable
lazy import ntpath

IS_WINDOWS = os.name == "nt"
# The values of subprocess's CREATE_* flags, which it defines only on Windows. Elsewhere it takes none but 0.
CREATE_NEW_PROCESS_GROUP, CREATE_NO_WINDOW, CREATE_BREAKAWAY_FROM_JOB = (
    (0x200, 0x8000000, 0x1000000) if IS_WINDOWS else (0, 0, 0)
)
_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 0.6)  # seconds
_MAX_PATH_LENGTH = 247  # of a directory; a file's may have 259 characters


def retry_if_denied[T](action: Callable[[], T]) -> T:
    """On Windows, retry `action` for a second on PermissionError, which a virus scanner causes by opening a file."""
    for delay in _RETRY_DELAYS if IS_WINDOWS else ():
        try:
            return action()
        except PermissionError:
            time.sleep(delay)
    return action()


def get_error_hint(error: OSError) -> str | None:
    """Return the next step after an error that has a usual cause on Windows."""
    if IS_WINDOWS and isinstance(error, PermissionError):
        return "close the file if another program has it open, or check its permissions; then try again"
    path_length = max(len(str(name)) for name in (error.filename, error.filename2))
    if IS_WINDOWS and error.errno in (errno.ENOENT, errno.EINVAL) and path_length > _MAX_PATH_LENGTH:
        return "the path is too long for Windows; turn on its setting LongPathsEnabled, or use a shorter folder"
    return None


def is_broken_pipe(error: BaseException) -> bool:
    """Return whether a write failed because the reader closed the pipe, which Windows reports as EINVAL."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (IS_WINDOWS and is_invalid)


def quote_for_powershell(word: str) -> str:
    """Quote a word for PowerShell, which takes typographic quotes for quotes too."""
    return "'" + word.translate({ord(quote): quote + quote for quote in "'\u2018\u2019\u201a\u201b"}) + "'"


def is_reserved_path(path: str) -> bool:
    """Return whether Windows rejects a component of `path`, which is relative and separated by "/"."""
    return "\\" in path or ntpath.isreserved(f"./{path}")  # without the prefix, "c:name" would parse as a drive
