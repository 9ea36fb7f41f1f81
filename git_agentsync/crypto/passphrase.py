"""Check a new passphrase's strength, and generate one."""

import secrets

from xkcdpass import xkcd_password
from zxcvbn import zxcvbn

from git_agentsync.errors import AgentsyncError

_MIN_LENGTH = 10


def generate_passphrase() -> str:
    words = xkcd_password.generate_wordlist(xkcd_password.locate_wordfile("eff-long"), min_length=3, max_length=9)
    return " ".join(secrets.choice(words) for _ in range(5))


def require_strong(passphrase: str) -> None:
    if len(passphrase.encode("utf-8", "surrogateescape")) < _MIN_LENGTH or zxcvbn(passphrase[:72])["score"] < 2:
        raise AgentsyncError(
            "that passphrase is too easy to guess, and anyone who can read the repository can try guesses offline",
            f"nothing was changed; use a few random words, such as: {generate_passphrase()}",
        )
