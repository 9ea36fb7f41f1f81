"""Keep what only the local store has in its place when a merge gives the rest a new order."""

from collections import defaultdict
from collections.abc import Container, Iterable


def weave(
    wanted: Iterable[str], before: Iterable[str], kept: Container[str], attached: Container[str] = ()
) -> list[str]:
    """Return `wanted`, with each kept or attached id behind the id that it followed in `before`.

    If the id that it followed is no longer wanted, a kept id moves to the end and an attached one is left out.
    """
    followers: dict[str | None, list[str]] = defaultdict(list)
    anchor = None
    for name in before:
        if name in kept or name in attached:
            followers[anchor].append(name)
        else:
            anchor = name
    woven = followers.pop(None, [])
    for name in wanted:
        woven += [name, *followers.pop(name, ())]
    return woven + [name for names in followers.values() for name in names if name in kept]
