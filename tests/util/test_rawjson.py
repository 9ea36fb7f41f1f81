import pytest

from git_agentsync.util import rawjson


@pytest.mark.parametrize(
    "text",
    [
        b'{"a":[1,0.5,0.000015,null,true],"b":18446744073709551616}',
        '"日本語 😀 \u2028 \x7f \\n \\u0000 \\" \\\\ /"'.encode(),
        b'{"half \\ud83d":"\\udcff"}',
    ],
)
def test_the_spelling_that_digests_depend_on(text):
    assert rawjson.dumps(rawjson.loads(text)) == rawjson.dumps(rawjson.loads(text), sort_keys=True) == text


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"1", b"[" * 100_000], ids=range(5))
def test_only_an_object_is_an_object(text):
    assert rawjson.parse_object(text) is None
