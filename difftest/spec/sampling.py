"""Ways to pick rows from a product of axes. A row holds one index for each axis.

A suite must give the same cases in every release, so these draw only on `Random.random`, the one
method whose sequence Python keeps stable.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from random import Random

Row = tuple[int, ...]


def grid(sizes: Sequence[int]) -> Iterable[Row]:
    return itertools.product(*map(range, sizes))


def sample(sizes: Sequence[int], count: int, seed: int) -> Iterable[Row]:
    """`count` different rows, or the whole grid if that is no larger."""
    if count >= math.prod(sizes):
        return grid(sizes)
    random = Random(seed).random
    rows: dict[Row, None] = {}
    while len(rows) < count:
        rows[tuple(int(random() * size) for size in sizes)] = None
    return rows


def pairwise(sizes: Sequence[int], seed: int) -> Iterable[Row]:
    """Rows in which every pair of values of every two axes occurs, chosen greedily."""
    wide = [axis for axis, size in enumerate(sizes) if size > 1]
    if len(wide) <= 2:
        return grid(sizes)
    random = Random(seed).random
    pairs = [
        ((a, x), (b, y))
        for a, b in itertools.combinations(wide, 2)
        for x in range(sizes[a])
        for y in range(sizes[b])
    ]
    # Pairs of the widest axes are the hardest to fit in, so they start the rows.
    pairs.sort(key=lambda pair: (-sizes[pair[0][0]] * sizes[pair[1][0]], random()))
    missing = set(pairs)
    rows = []
    for pair in pairs:
        if pair not in missing:
            continue
        row = dict(pair)
        for axis in sorted(set(wide) - set(row)):
            gains = [
                sum(tuple(sorted([(axis, x), other])) in missing for other in row.items()) + random()
                for x in range(sizes[axis])
            ]
            row[axis] = gains.index(max(gains))
        missing -= set(itertools.combinations(sorted(row.items()), 2))
        rows.append(tuple(row.get(axis, 0) for axis in range(len(sizes))))
    return rows
