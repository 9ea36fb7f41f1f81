"""Find programs on PATH, and never in the current directory, where a project could have committed one."""

import os
from collections.abc import Mapping


def find_program(name: str, env: Mapping[str, str] = os.environ) -> str | None:
    """Return the absolute path of a program.

    On Windows, `subprocess` and `shutil.which` look in the current directory first. On every system, an empty or
    relative entry of PATH does the same.
    """
    extensions = env.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").lower().split(";") if os.name == "nt" else [""]
    directories = filter(os.path.isabs, (entry.strip('"') for entry in env.get("PATH", os.defpath).split(os.pathsep)))
    candidates = (os.path.join(directory, name + extension) for directory in directories for extension in extensions)
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def exclude_current_directory() -> None:
    """Keep libraries and child processes from finding programs in the current directory too."""
    os.environ["NODEFAULTCURRENTDIRECTORYINEXEPATH"] = "1"
    entries = os.environ.get("PATH", os.defpath).split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(entry for entry in entries if os.path.isabs(entry.strip('"'))) or os.defpath
