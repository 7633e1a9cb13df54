"""The length of each sequence in a batch. Stored case ids depend on these: add one, and never change one."""

import hashlib
from collections.abc import Callable

Pair = tuple[int, int]  # for the queries, and for the keys
Rule = Callable[[int, int, Pair, Pair], Pair]


def ragged(index: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """Any length from 1 up. Sequence 1 has the longest."""
    return longest if index == 1 else (random[0] % longest[0] + 1, random[1] % longest[1] + 1)


def edges(index: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """Multiples of 64, and one more or less."""
    queries, keys = (
        max(1, min(top, r // 3 % (top // 64 + 1) * 64 + r % 3 - 1))
        for top, r in zip(longest, random, strict=True)
    )
    return queries, keys


def holes(index: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """Between ordinary sequences, one with no keys, one with no queries, and one with neither."""
    queries, keys = longest if index == 2 else ragged(0, batch, longest, random)
    return queries * (index % 6 not in (3, 5)), keys * (index % 6 not in (1, 5))


def mostly_empty(index: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """Runs of empty sequences, from the first on. The last is not empty."""
    return ragged(0, batch, longest, random) if index % 7 == 3 or index == batch - 1 else (0, 0)


def decodes(index: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """One query in most sequences, and a prefill in every fourth."""
    queries, keys = ragged(index, batch, longest, random)
    return queries if index % 4 == 1 else 1, keys


def chunked(index: int, batch: int, longest: Pair, random: Pair) -> Pair:
    """No fewer keys than queries, as in chunked prefill. Every third sequence has as many of each."""
    queries, keys = ragged(index, batch, longest, random)
    return queries, queries if index % 3 == 2 else max(queries, keys)


LENGTHS: dict[str, Rule] = {
    rule.__name__: rule for rule in (ragged, edges, holes, mostly_empty, decodes, chunked)
}


def draw(name: str, batch: int, longest: Pair, seed: int) -> list[Pair]:
    def random(index: int) -> Pair:
        digest = hashlib.sha256(f"{seed} lengths {index}".encode()).digest()
        return int.from_bytes(digest[:8], "little"), int.from_bytes(digest[8:16], "little")

    return [LENGTHS[name](index, batch, longest, random(index)) for index in range(batch)]
