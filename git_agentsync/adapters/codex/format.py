"""The rollout format: line kinds, synced fields, record ids, file names and headers.

A thread has one rollout until it is reverted. A revert or a fork starts a file that contains only the lines after a
prefix of an older file, its base.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO, cast
lazy from compression import zstd

import msgspec
from msgspec import Struct, field

from git_agentsync.adapters.common.notices import NOTICE_PREFIX, may_contain_notice
from git_agentsync.adapters.common.records import digest_of
from git_agentsync.adapters.jsonl import lines as jsonl
from git_agentsync.core.model import Record
from git_agentsync.errors import AgentsyncError
from git_agentsync.util import rawjson

MAIN = "rollout"  # the stream of a session's own thread
SUBAGENT = "subagent/"  # followed by the thread's id
HEADER = "header"
TITLE, IS_ARCHIVED = "title", "archived"
INHERITED_BOUND = "subagent_history_start_ordinal"

# On a resume, each of these restores a directory, a model, a sandbox and an approval policy.
SETTINGS_KINDS = ("turn_context", "thread_settings_applied")
TURN_STARTS = ("task_started", "turn_started")
TURN_ENDS = ("task_complete", "turn_complete", "turn_aborted")
_LOCAL_KINDS = {*SETTINGS_KINDS, "session_meta", "session_configured", "thread_rolled_back", "agentsync_notice"}
_LOCAL_FIELDS = {
    "token_count": ("rate_limits",),
    "world_state": ("state", "permissions", "approved_command_prefixes"),
}
# This is an allowlist, since a header also holds the system prompt, account ids, tool grants and the remote's URL.
_SYNCED_HEADER_FIELDS = (
    *("timestamp", "originator", "cli_version", "source", "thread_source", "history_mode", "context_window"),
    *("forked_from_id", "parent_thread_id", "agent_nickname", "agent_role", "agent_path", "multi_agent_version"),
    *("memory_mode", INHERITED_BOUND),
)
_LINE_PREFIX = re.compile(rb'(\{(?:"timestamp":"[^"\\]*",)?)("ordinal":\d+,)?')
_COMPACT_JSON = re.compile(rb'\{"\w+":(?:"[^"]*"|\d+),"\w+":\S')
# Older versions do not mark the parts of a user message that Codex injected. Each is one element with such a name.
INJECTED_CONTEXT = re.compile(r"(?s)\s*(?:# AGENTS\.md instructions.*|<(skill|[a-z]+[_ ][a-z_ ]+)\b[^>]*>.*</\1>\s*)")
# The context that an IDE prepends to a prompt, and the prompt that `/init` expands to.
_PREAMBLE = re.compile(
    r"(?s).*## My request for Codex:|\s*(# Context from my IDE setup|Generate a file named AGENTS\.md that serves).*|"
)

ACTIVE_DIRECTORY, ARCHIVE_DIRECTORY = "sessions", "archived_sessions"
ZSTD_SUFFIX = ".zst"
UUID_PATTERN = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
SUPERSEDES = "agentsync_supersedes"  # a header field of a rollout that an import wrote to replace others
MAX_OFFSET = sys.maxsize
# Nothing may follow the ids, which rules out the conflict copies of every file-sync tool.
_NAME_PATTERN = rf"rollout-\d{{4}}-\d\d-\d\dT\d\d-\d\d-\d\d-({UUID_PATTERN})(?:_({UUID_PATTERN}))?\.jsonl(?:\.zst)?"
_CWD_PATTERN = rb'(?:"cwd": ?"|<cwd>)((?:[^"\\<]|\\.)+)["<]'
READ_ERRORS = (OSError, AgentsyncError, ValueError, LookupError, TypeError, AttributeError)


class _Payload(Struct, gc=False):
    type: Any = None
    role: Any = None
    call_id: Any = None


class _Envelope(Struct, gc=False):
    type: str
    timestamp: Any = ""
    ordinal: int | None = None
    payload: _Payload | list[Any] | str | float | None = None


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class Line(Struct, gc=False):
    kind: str  # the payload's type for an event or a response item, and otherwise the line's own
    body: bytes  # without local fields, and without the ordinal, which is only a position
    timestamp: str
    ordinal: int | None
    role: str
    call_id: str  # of a response item
    end: int = 0
    abandoned: bool = False
    digest: str = ""  # of the body, once it is known

    @property
    def is_synced(self) -> bool:
        return self.kind not in _LOCAL_KINDS


def parse_line(text: bytes, end: int = 0) -> Line | None:
    """Parse a line for export or import. Return None for one that Codex also skips, such as a truncated one."""
    try:
        envelope = _decode_envelope(text)
    except ValueError, RecursionError:
        try:  # the fast decoder refuses lone surrogates
            envelope = msgspec.convert(rawjson.loads(text), _Envelope)
        except ValueError:
            return None
    payload = envelope.payload if isinstance(envelope.payload, _Payload) else _Payload()
    kind, role, call_id, ordinal = envelope.type, payload.role, payload.call_id, envelope.ordinal
    call_id = call_id if call_id and kind == "response_item" and isinstance(call_id, str) else ""
    if kind in ("response_item", "event_msg"):
        kind = rawjson.as_str(payload.type)
    is_candidate = role == "developer" and may_contain_notice(text)
    if is_candidate and extract_text(rawjson.loads(text)["payload"].get("content")).startswith(NOTICE_PREFIX):
        kind = "agentsync_notice"
    body = _normalize_body(text, kind, ordinal is not None)
    return Line(kind, body, str(envelope.timestamp), ordinal, role if isinstance(role, str) else "", call_id, end)


def _normalize_body(text: bytes, kind: str, has_ordinal: bool) -> bytes:
    """Return a line without its ordinal and local fields, as compact JSON even if another program reformatted it."""
    local_path = _LOCAL_FIELDS.get(kind)
    if not local_path and _COMPACT_JSON.match(text):
        if not has_ordinal:
            return text
        if (prefix := _LINE_PREFIX.match(text)) and prefix[2]:
            return prefix[1] + text[prefix.end() :]
    value = rawjson.loads(text)
    value.pop("ordinal", None)
    if local_path:
        parent = rawjson.as_dict(value.get("payload"))
        for name in local_path[:-1]:
            parent = rawjson.as_dict(parent.get(name))
        if parent.get(local_path[-1]):
            parent[local_path[-1]] = [] if isinstance(parent[local_path[-1]], list) else None
    return rawjson.dumps(value)


def insert_ordinal(body: bytes, ordinal: int) -> bytes:
    offset = prefix.end(1) if (prefix := _LINE_PREFIX.match(body)) else 1
    return b'%s"ordinal":%d,%s' % (body[:offset], ordinal, body[offset:])


def filter_header(meta: dict[str, Any]) -> dict[str, Any]:
    """Return the synced fields of the header `meta`."""
    filtered = {name: meta[name] for name in _SYNCED_HEADER_FIELDS if name in meta}
    if isinstance(git := meta.get("git"), dict):
        filtered["git"] = {name: git[name] for name in ("commit_hash", "branch") if name in git}
    return filtered


def is_paginated(meta: dict[str, Any]) -> bool:
    """Return whether the rollout has ordinals, so that Codex keeps byte offsets into it. A legacy one has none."""
    return meta.get("history_mode") == "paginated"


def get_stream_name(thread_id: str, session_id: str) -> str:
    return MAIN if thread_id == session_id else SUBAGENT + thread_id


def extract_text(content: Any) -> str:
    if not isinstance(content, list):
        return rawjson.as_str(content)
    return "\n".join(part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str))


def find_first_prompt(texts: Iterable[bytes]) -> str:
    """Return the first prompt in the lines `texts`, as the history view shows it."""
    for text in (text for text in texts if b"UserMessage" in text or b"user_message" in text):
        match (rawjson.parse_object(text) or {}).get("payload"):
            case {"type": "user_message", "message": content} | {"item": {"type": "UserMessage", "content": content}}:
                prompt = _PREAMBLE.sub("", extract_text(content), count=1)
                if prompt := (
                    prompt[injected.end() :] if (injected := INJECTED_CONTEXT.match(prompt)) else prompt
                ).strip():
                    return prompt
    return ""


class Position(Struct):
    """The offset up to which a thread has been read or written, and the state needed to continue from it."""

    rollout: str = ""  # the file's name
    offset: Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)] = 0
    checksum: int = -1
    next_ordinal: int = 0
    in_turn: bool = False
    timestamp: str = ""
    repeats: dict[str, int] = field(default_factory=dict)  # by digest, the count of lines with that timestamp

    def advance(self, line: Line, stream: str) -> Record | None:
        """Consume `line`, and return its record if it is synced."""
        if not self.consume(line):
            return None
        count = self.repeats[digest := line.digest]
        compaction = line.kind == "compacted" and stream == MAIN
        return Record(stream, digest if count == 1 else f"{digest}.{count}", line.body, compaction=compaction)

    def consume(self, line: Line) -> bool:
        """Update the position for `line`, and return whether it is synced."""
        self.offset = line.end
        if line.ordinal is not None:
            self.next_ordinal = line.ordinal + 1
        if not line.is_synced:
            return False
        if line.kind in TURN_STARTS or line.kind in TURN_ENDS:
            self.in_turn = line.kind in TURN_STARTS and not line.abandoned
        # Most lines have no id of their own. Equal lines share a timestamp, so only the latest need counting.
        if line.timestamp != self.timestamp:
            self.timestamp, self.repeats = line.timestamp, {}
        digest = line.digest = line.digest or digest_of(line.body)
        self.repeats[digest] = self.repeats.get(digest, 0) + 1
        return True


class Rollout(Struct, array_like=True, gc=False):
    """The listing cache's entry for one file."""

    name: str  # `/`-separated, relative to the store
    thread: str
    id: str  # the thread's id, for its first rollout
    cwd: str = ""
    parent: str | None = None  # None for a user's thread; empty for Codex's own, such as the approval reviewer
    base: tuple[str, int] | None = None  # the id of the base rollout, and the length of the inherited prefix
    supersedes: list[str] = []
    inode: int | None = None  # None if the header cannot be read
    details: dict[str, Any] = {}  # fields of its LocalSession, once it has been listed

    @property
    def file_name(self) -> str:
        return self.name.rpartition("/")[2].removesuffix(ZSTD_SUFFIX)

    @property
    def is_misnamed(self) -> bool:
        return self.thread not in self.file_name

    @property
    def archived(self) -> bool:
        return self.name.startswith(ARCHIVE_DIRECTORY)


def get_rollout_name(name: str, archived: bool) -> str:
    """Return the store-relative name that Codex gives the file `name` in the given `archived` state."""
    file_name = name.rpartition("/")[2]
    return "/".join(
        [ARCHIVE_DIRECTORY, file_name] if archived else [ACTIVE_DIRECTORY, *file_name[8:18].split("-"), file_name]
    )


def inspect_rollout(root: Path, name: str) -> Rollout | None:
    """Describe a rollout from its header, or from its name if that is unreadable. Return None for any other file."""
    if not (match := re.fullmatch(_NAME_PATTERN, name.rpartition("/")[2])):
        return None
    path, rollout = root / name, Rollout(name, match[1], match[2] or match[1])
    try:
        meta = read_header(path)
        if re.fullmatch(UUID_PATTERN, thread := str(meta.get("id"))) and thread not in match.groups():
            rollout.thread = rollout.id = thread  # a renamed file, a copy or a link: Codex uses the header's id
        if base := meta.get("history_base"):
            rollout.base = str(base["thread_id"]), int(base["end_byte_offset"])
        rollout.cwd, rollout.parent = rawjson.replace_surrogates(meta["cwd"]), get_parent_id(meta)
        rollout.supersedes, rollout.inode = list(map(str, meta.get(SUPERSEDES, ()))), path.stat().st_ino
    except FileNotFoundError:
        return None
    except READ_ERRORS:
        with suppress(*READ_ERRORS):
            matches = (re.search(_CWD_PATTERN, text) for _, text in islice(read_lines(path), 20))
            rollout.cwd = rawjson.replace_surrogates(
                next((rawjson.loads(b'"%s"' % cwd[1]) for cwd in matches if cwd), "")
            )
    return rollout


def get_parent_id(meta: dict[str, Any]) -> str | None:
    match meta.get("source"):
        case {"subagent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
            return parent
        case {"subagent": _} | {"internal": _}:
            return ""
    return None


def read_header(path: Path) -> dict[str, Any]:
    match rawjson.parse_object(next((text for _, text in read_lines(path)), b"")):
        case {"type": "session_meta", "payload": {"cwd": str()} as meta}:
            return dict(meta)
    raise AgentsyncError(
        f"{path} is damaged, or older than the rollouts that name their directory in the first line",
        "restore it from a backup, or ignore the session",
    )


@contextmanager
def open_rollout(path: Path, start: int = 0) -> Iterator[BinaryIO]:
    """Open a rollout at an offset. Offsets count decompressed bytes."""
    with path.open("rb") as file:
        if path.suffix != ZSTD_SUFFIX:
            file.seek(start)
            yield file
            return
        try:
            with zstd.ZstdFile(file) as stream:
                stream.seek(start)
                yield cast(BinaryIO, stream)
        except zstd.ZstdError, EOFError:
            raise AgentsyncError(f"{path} is not valid zstd", "restore it, or ignore the session") from None


def read_lines(path: Path, start: int = 0, stop: int = MAX_OFFSET) -> Iterator[tuple[int, bytes]]:
    """Yield the end offset and the content of each line between `start` and `stop`."""
    with open_rollout(path, start) as file:
        for _, end, text in jsonl.read_lines(file, start):
            if end > stop:
                return
            yield end, text


def compute_checksum(path: Path, offset: int) -> int:
    """Return a checksum that is stable while the first `offset` bytes are unchanged."""
    with path.open("rb") as file:
        return jsonl.compute_checksum(file, path.stat().st_size if path.suffix == ZSTD_SUFFIX else offset)
