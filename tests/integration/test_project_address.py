"""A port is part of a server's address, and not of a project's identity."""

import hashlib

import pytest

from git_agentsync.git.repository import Repository
from git_agentsync.git.urls import get_project_address, matches_project_address, normalize_url
from git_agentsync.install.remote import choose_ref
from git_agentsync.state.clone import Clone

SSH_URL, HTTPS_URL = "ssh://git@forge.invalid:2222/acme/app.git", "https://forge.invalid/acme/app.git"
LEGACY_ADDRESS, PROJECT_ADDRESS = "forge.invalid/2222/acme/app", "forge.invalid/acme/app"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (SSH_URL, PROJECT_ADDRESS),
        (HTTPS_URL, PROJECT_ADDRESS),
        ("https://me:123@Forge.invalid:8443/acme/app/", PROJECT_ADDRESS),
        ("git@forge.invalid:acme/app.git", PROJECT_ADDRESS),
        ("git@forge.invalid:2222/acme/app.git", LEGACY_ADDRESS),  # this syntax has no port
        ("ssh://git@[::1]:2222/app.git", "[//1]/app"),
        ("git@forge.invalid:/srv/app.git", "forge.invalid//srv/app"),
        ("file:///srv/22/app.git", "srv/22/app"),
        ("C:\\code\\app", "c/\\code\\app"),
        ("", ""),
    ],
)
def test_project_address_omits_only_the_port(url, expected):
    assert get_project_address(url) == expected
    assert matches_project_address(expected, url) and matches_project_address(normalize_url(url), url)


def test_other_addresses_do_not_match():
    assert normalize_url(SSH_URL) != normalize_url(HTTPS_URL)
    assert not matches_project_address(LEGACY_ADDRESS, "https://forge.invalid/acme/other.git")
    assert not matches_project_address("srv/22/app", "/srv/app")


def test_clone_matches_the_ref_and_address_that_release_2_0_stored(world, monkeypatch):
    machine = world.clone("office")
    machine.commit()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(machine.home))

    def format_ref(code_address):
        hashes = (hashlib.sha256(text.encode()).hexdigest()[:16] for text in (code_address, machine.head()))
        return "refs/agentsync/project-" + "-".join(hashes)

    def open_with_url(url):
        machine.git("remote", "set-url", "origin", url)
        return Clone(Repository(machine.root))

    def select_ref(url, *refs):
        return choose_ref(open_with_url(url), "/sessions", lambda: refs, True, lambda difference: False)

    legacy, current, other = map(format_ref, (LEGACY_ADDRESS, PROJECT_ADDRESS, "forge.invalid/2222/acme/other"))
    assert select_ref(SSH_URL, other) == select_ref(HTTPS_URL) == select_ref(SSH_URL, current) == current
    assert select_ref(SSH_URL, legacy) == select_ref(HTTPS_URL, legacy, other) == legacy
    assert (select_ref(SSH_URL, legacy, current), select_ref(HTTPS_URL, legacy, current)) == (legacy, current)

    machine.git("config", "agentsync.address", LEGACY_ADDRESS)
    assert not open_with_url(SSH_URL).has_new_address and not open_with_url(HTTPS_URL).has_new_address
    assert open_with_url("https://forge.invalid/acme/other.git").has_new_address
