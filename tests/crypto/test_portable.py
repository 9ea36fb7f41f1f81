import os
import tracemalloc

import pytest

from git_agentsync.crypto import portable
from git_agentsync.errors import Damaged


@pytest.mark.parametrize(
    ("size", "start", "cause"),
    [
        (1500_000_000, b"{" + b" " * 100_000, "larger than any"),
        (1400_000_000, b"", "not a session file"),
        (1400_000_000, b'{"format":"git-agentsync"', "not a session file"),
    ],
    ids=["too large", "no JSON", "a hole"],
)
def test_a_huge_file_is_refused_unread(tmp_path, size, start, cause):
    path = tmp_path / "huge.json"
    path.write_bytes(start)
    os.truncate(path, size)
    tracemalloc.start()
    try:
        with pytest.raises(Damaged, match=cause):
            portable.read_file(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
        path.unlink()


@pytest.mark.parametrize("passphrase", [None, "a passphrase"])
@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf\r\n"])
def test_what_is_packed_is_read_back_also_after_an_editor_saved_it(tmp_path, passphrase, prefix):
    plaintexts = [os.urandom(100_000), "日本語\0\n".encode()]
    (path := tmp_path / "session.json").write_bytes(prefix + portable.pack("a", "s", "name", plaintexts, passphrase))
    assert portable.unpack(portable.read_file(path), lambda: passphrase) == ("name", plaintexts)
