"""The notices that autosync's hook adds to a prompt. Agents store them, but they are true only on this machine.

No record says which hook added a text, so a notice is one line that starts with `NOTICE_PREFIX`.
"""

import re
from typing import Any

from git_agentsync.util.text import to_single_line

NOTICE_PREFIX = "[git agentsync] "  # also in hooks/agentsync-hook
_MAX_LENGTH = 800
_NOTICE = re.compile(rf"\n*{re.escape(NOTICE_PREFIX)}[^\n<]*")
_ENCODED_NOTICE = re.compile(re.escape(NOTICE_PREFIX.encode()) + rb'(?:[^"\\<]|\\[^n])*')
# The elements in which Gemini CLI, Qwen Code and Copilot CLI wrap the joined output of all hooks.
_HOOK_ELEMENT = re.compile(r"(?s)(\n*<(hook_context|qwen:user-prompt-submit-context|system[_-]reminder)>)(.*?)(</\2>)")


def sanitize_notice(text: str) -> str:
    """Return `text`, which may quote a server or a path, as one bounded line without angle brackets."""
    return to_single_line(text).replace("<", "(").replace(">", ")")[:_MAX_LENGTH]


def may_contain_notice(raw: bytes) -> bool:
    return NOTICE_PREFIX.encode() in raw


def remove_notices(hook_output: str) -> str:
    return _NOTICE.sub("", hook_output)


def redact_notices(raw_json: bytes) -> bytes:
    """Replace each notice in the strings of `raw_json` with a placeholder, for a record that must not be empty."""
    return _ENCODED_NOTICE.sub(b"(omitted)", raw_json)


def remove_wrapped_notices(prompt: str) -> str:
    """Remove the notices from the hook elements in `prompt`, and each element that has no other content."""

    def clean_element(match: re.Match[str]) -> str:
        content = remove_notices(match[3])
        return match[1] + content + match[4] if content.strip() or content == match[3] else ""

    cleaned = _HOOK_ELEMENT.sub(clean_element, prompt)
    return cleaned if prompt.startswith("\n") else cleaned.lstrip("\n")


def remove_notice_parts(parts: list[Any]) -> list[Any]:
    """Apply `remove_wrapped_notices` to the text parts of a user message, and drop those that become empty."""
    cleaned = []
    for part in parts:
        if not (isinstance(part, dict) and isinstance(text := part.get("text"), str) and NOTICE_PREFIX in text):
            cleaned.append(part)
        elif remainder := remove_wrapped_notices(text):
            cleaned.append(part | {"text": remainder})
    return cleaned
