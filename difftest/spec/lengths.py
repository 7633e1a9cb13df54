"""The length of each sequence in a batch. Stored case ids depend on these: add one, and never change one."""

import hashlib
from collections.abc import Callable

Pair = tuple[int, int]  # for the queries, and for the keys
Rule = Callable[[int, int, Pair, Pair], Pair]


def ragged(entry: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """Any length from 1 up. Entry 1 has the longest."""
    return longest if entry == 1 else (random[0] % longest[0] + 1, random[1] % longest[1] + 1)


def edges(entry: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """Multiples of 64, and one more or less."""
    queries, keys = (
        max(1, min(top, r // 3 % (top // 64 + 1) * 64 + r % 3 - 1))
        for top, r in zip(longest, random, strict=True)
    )
    return queries, keys


def holes(entry: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """Between ordinary entries, one with no keys, one with no queries, and one with neither."""
    queries, keys = longest if entry == 2 else ragged(0, batch, longest, random)
    return queries * (entry % 6 not in (3, 5)), keys * (entry % 6 not in (1, 5))


def mostly_empty(entry: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """Runs of empty entries, from the first on. The last is not empty."""
    return ragged(0, batch, longest, random) if entry % 7 == 3 or entry == batch - 1 else (0, 0)


def decodes(entry: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """One query in most entries, and a prefill in every fourth."""
    queries, keys = ragged(entry, batch, longest, random)
    return queries if entry % 4 == 1 else 1, keys


LENGTHS: dict[str, Rule] = {rule.__name__: rule for rule in (ragged, edges, holes, mostly_empty, decodes)}


def draw(name: str, batch: int, longest: Pair, seed: int) -> list[Pair]:
    def random(entry: int) -> Pair:
        digest = hashlib.sha256(f"{seed} lengths {entry}".encode()).digest()
        return int.from_bytes(digest[:8], "little"), int.from_bytes(digest[8:16], "little")

    return [LENGTHS[name](entry, batch, longest, random(entry)) for entry in range(batch)]
