"""Escape the control characters in transcript text that a terminal or a text renderer would interpret."""

import re

# C0 and C1 controls but for tab and newline, the bidi controls, the Unicode line separators, and lone surrogates.
CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def _escape_match(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def escape_controls(text: str) -> str:
    """Return well-formed text whose only controls are newlines and tabs. CRLF counts as a newline."""
    return text if text.isprintable() else re.sub(CONTROL, _escape_match, text.replace("\r\n", "\n"))


def to_single_line(text: str) -> str:
    """Return printable text with one space for each run of white space."""
    return " ".join(escape_controls(text).split())
