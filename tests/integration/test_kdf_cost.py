"""The Argon2 cost that users get. Every other test's commands run with the minimum cost."""

import json

from git_agentsync.core import layout
from git_agentsync.crypto.keyfile import KeyFile
from tests.support.machines import PASSPHRASE
from tests.support.startup.agentsync_test_startup import CHEAP_KDF_VARIABLE

EXPECTED_COST = {"memoryKib": 65536, "passes": 3, "lanes": 1}


def test_key_files_and_portable_files_have_the_full_cost(world):
    office = world.clone("office")
    del office.env[CHEAP_KDF_VARIABLE]
    office.commit("README")
    office.tool("init", "--ref")
    (key_path,) = office.git("ls-tree", "--name-only", layout.VAULT_REF, f"{layout.KEYS}/").out.split()
    key_file = office.git("cat-file", "blob", f"{layout.VAULT_REF}:{key_path}").out
    assert json.loads(key_file)["kdfParams"] == EXPECTED_COST
    assert KeyFile(key_file.encode()).open(PASSPHRASE)

    portable_file = world.folder / "session.json"
    office.tool(
        "export", office.start(), "-o", portable_file, env={"AGENTSYNC_NEW_PASSPHRASE": "thimble orchard velvet"}
    )
    assert json.loads(portable_file.read_bytes())["kdfParams"] == EXPECTED_COST
