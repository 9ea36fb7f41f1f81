"""The files that are installed as they are: `hooks/`, `.gitattributes.example` and the manual page."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# A wheel carries them inside the package; a checkout has them beside it.
_DATA_DIRECTORY = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent
HOOKS = _DATA_DIRECTORY / "hooks"
ATTRIBUTES = _DATA_DIRECTORY / ".gitattributes.example"
MANUAL = _DATA_DIRECTORY / "docs/git-agentsync.1"
