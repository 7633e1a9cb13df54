"""The sequence of cases under `--for`: a suite's own in a shuffle, and then new ones from its sweeps.

A seed must give the same sequence in every release, so this draws only on `Random.random`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random

from ..errors import UsageError
from .axes import Axis, to_fields
from .case import MAX_SEED, Case

# What a case is drawn from: the axes of a sweep, or a listed case as a sweep of one.
Source = list[Axis] | Case

_SEEDS = MAX_SEED + 1


def captures_of(sources: Iterable[Source]) -> set[str]:
    """Return the captures that a draw could name. A sampled sweep has more than its own cases show."""
    found = set()
    for source in sources:
        if isinstance(source, Case):
            found.add(source.capture)
        else:
            found.update(choice.get("capture") for axis in source for choice in axis)
    return {digest for digest in found if digest}


class Draws:
    """Each iteration gives the same ids, and remembers none of them.

    `own` is the cases of all shards, and `shard` is I and N. Cases of a lower `rank` come first.
    """

    def __init__(
        self,
        own: Sequence[Case],
        sources: Iterable[Source],
        seed: int,
        shard: tuple[int, int] = (1, 1),
        rank: Callable[[Case], int] | None = None,
    ) -> None:
        self._own, self._seed, self._shard, self._rank = own, seed, shard, rank
        # A suite that is included twice is no likelier for it.
        self._sources = list({s if isinstance(s, Case) else repr(s): s for s in sources}.values())

    def __iter__(self) -> Iterator[str]:
        index, count = self._shard
        random = Random(self._seed).random
        first_seed = int(random() * _SEEDS)
        shuffled = sorted(self._own[index - 1 :: count], key=lambda _: random())
        yield from (case.id for case in (sorted(shuffled, key=self._rank) if self._rank else shuffled))
        own = set(self._own)
        # Each number has a seed of its own, so no draw equals another, in this shard or the next.
        for number in range(index - 1, _SEEDS, count):
            case = self._draw(number, (first_seed + number) % _SEEDS)
            if case is not None and case not in own:
                yield case.id

    def _draw(self, number: int, seed: int) -> Case | None:
        """Return the draw with this number, or None if its combination is no valid case."""
        random = Random((self._seed + 1) * _SEEDS + number).random
        source = self._sources[int(random() * len(self._sources))]
        with suppress(UsageError):
            if isinstance(source, Case):
                return replace(source, seed=seed)
            choice = {key: value for axis in source for key, value in axis[int(random() * len(axis))].items()}
            return Case(**to_fields(choice | {"seed": seed}))
        return None
