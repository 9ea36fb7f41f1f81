"""The names of our refs and of the files under `.agent_sync/`, and their magic bytes."""

import re

SYNC_DIRECTORY = ".agent_sync"
KEYS = f"{SYNC_DIRECTORY}/keys"
SESSIONS = f"{SYNC_DIRECTORY}/sessions"
SHARDS = f"{SYNC_DIRECTORY}/shelves"  # only on a sessions ref
VAULT_REF = "refs/agentsync/sessions"  # here, and on the code's own remote
LATE_REF = "refs/agentsync/late"  # only here: unsent segments under a retired key, until they are copied
TRACKING = "refs/agentsync-remote/"  # copies of the remote's refs of sessions
TRACKING_REF = f"{TRACKING}sessions"
FETCHED = f"{TRACKING}fetched/"  # written only by the user's own `git fetch`
WORK_TRACKING = "refs/agentsync-work/"  # copies of the remote's refs of work
BLOB_MAGIC = b"\0AGSYNC"
MAX_SEGMENT = 32 << 20
MAX_KEY_FILE = 16 << 20
SHARDING_THRESHOLD = 4096  # blobs in a ref; from there on, each unsharded commit would rewrite 4 kB of trees
# A tree with shards has this blob of format version 2, which a reader that would miss them reports as too new.
NOTICE_PATH, NOTICE = f"{SESSIONS}/00/{'0' * 32}.jsonl", BLOB_MAGIC + b"\x02" + bytes(56)
NOTICE_ID = "0dcd5c040d6a53fff6f6169cca336f85f55f5572"

_SHARDED_PATH = re.compile(r"\.agent_sync/shelves/(?:[0-9]+/)+([0-9a-f]{32})")
_SEGMENT = re.compile(r"\.agent_sync/sessions/[0-9a-z]+/([0-9a-f]{32})\.jsonl")
_KEY_FILE = re.compile(r"(?:^|/)\.agent_sync/keys/([0-9a-f]{16})\.json$")
_PLAIN_SEGMENT = re.compile(rb'"format": ?"agentsync-segment",.{0,60}?"project": ?"([0-9a-f]+)"', re.DOTALL)


def get_segment_path(name: str) -> str:
    """Return a segment's path, in one of 64 directories. A commit rewrites each changed tree, so both stay small."""
    return f"{SESSIONS}/{int(name[:2], 16) >> 2:02x}/{name}.jsonl"


def get_shard_location(name: str, number: int) -> str:
    """Return the location of segment `number`: next to the latest ones, so that few and small trees change."""
    digits = f"{number >> 4:05o}"
    return f"{SHARDS}/{digits[:-4]}/{'/'.join(digits[-4:])}/{name}"


def get_canonical_path(location: str) -> str | None:
    """Return the canonical path of the segment or key file at `location` in a tree, or None if it is neither."""
    if match := _SHARDED_PATH.fullmatch(location):
        return get_segment_path(match[1])
    if name := parse_segment_name(location):
        return location if location == get_segment_path(name) else None
    return location if (key := parse_key_id(location)) and location == get_key_path(key) else None


def parse_segment_name(path: str) -> str | None:
    match = _SEGMENT.fullmatch(path)
    return match[1] if match else None


def get_key_path(key_id: str) -> str:
    return f"{KEYS}/{key_id}.json"


def parse_key_id(path: str) -> str | None:
    match = _KEY_FILE.search(path)
    return match[1] if match else None


def is_encrypted(data: bytes) -> bool:
    return data.startswith(BLOB_MAGIC)


def find_plaintext_projects(data: bytes) -> set[str]:
    """Return the projects of the readable segments in the data, also of those inside a saved diff or the like."""
    return {project.decode() for project in _PLAIN_SEGMENT.findall(data)}
