"""Normalize, compare and redact repository URLs."""

import re

_HOST_AND_PORT = r"([\w+]+://(?:[^/]*@)?(?:\[[^/]*\]|[^/:]+))(?::\d+)?(?=/)|((?:[^/]*@)?[^/:]+)(?=:)"


def redact_url(url: str) -> str:
    """Return a remote's name or URL without any user name or password."""
    return re.sub(r"(?<=://)[^/]*@", "", url)


def normalize_url(url: str) -> str:
    """Return `url` in lower case, without its scheme, user and `.git` suffix."""
    return re.sub(r"^(\w+://)?([^/@]*@)?|(\.git)?/*$", "", url).replace(":", "/").strip("/").lower()


def get_project_address(url: str) -> str:
    """Return the address that identifies a project. It has no port, since SSH and HTTPS use different ones."""
    return "/".join(filter(None, split_project_address(url)))


def split_project_address(url: str) -> tuple[str, str]:
    """Return the host and the path of the project address. The host of a local path is ""."""
    if is_local_url(url) or not (match := re.match(_HOST_AND_PORT, url)):
        return "", normalize_url(url)
    host = normalize_url(f"{match[1] or match[2]}/-").removesuffix("/-")
    return host, normalize_url(f"{match[1] or match[2]}{url[match.end() :]}").removeprefix(host).removeprefix("/")


def matches_project_address(stored_address: str, url: str) -> bool:
    """Return whether `stored_address` is the project address of `url`. Release 2.0 stored it as HOST/PORT/PATH."""
    host, path = split_project_address(url)
    has_port = host and re.fullmatch(rf"{re.escape(host)}/\d+/{re.escape(path)}", stored_address)
    return bool(has_port) or stored_address == get_project_address(url)


def is_local_url(url: str) -> bool:
    return url.startswith("file://") or not re.match(r"[^/\\]{2,}:", url)
