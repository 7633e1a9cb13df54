"""The ways to make a case simpler, and the cases that lie one step from it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...errors import UsageError
from ...spec.case import FIELDS, SHRINK_ORDER, Case
from ...spec.conflicts import is_8_bit
from ...spec.features import KV_FORMATS
from ...spec.layouts import ALIGN

Changes = dict[str, Any]
_SIZES = ("batch", "heads_q", "heads_kv", "seqlen_q", "seqlen_k", "head_dim", "head_dim_v", "repeats")
# Sizes have moves of their own. Each other field has these values, from the simplest on.
_OPTIONS = {
    field.name: field.simpler or (field.default,) for field in SHRINK_ORDER if field.name not in _SIZES
}
_COUNTS = [name for name, field in FIELDS.items() if field.type is int and field.optional]
_FP8_ALIGN = 16
_HEAD_DIMS = (8, 16, 32, 64, 96, 128, 192, 256, 512)
_OTHER_SEEDS = range(1, 9)


def changed(case: Case, changes: Changes) -> Case | None:
    """Return the case with these changes, or None if that is no valid case."""
    try:
        return replace(case, **changes)
    except UsageError:
        return None


@dataclass
class Moves:
    """`offer` tries changes to the case that `current` gives, and keeps them if it still fails."""

    current: Callable[[], Case]
    offer: Callable[[Changes], bool]
    tile_m: int
    tile_n: int

    def simplify(self) -> None:
        """One pass over the fields, starting with those that make later runs cheaper."""
        if self.current().far and not self._option("far"):
            self.offer(_least_shape(self.current()))
        self._heads()
        for key in _OPTIONS:
            self._option(key)
        for key in _COUNTS:
            self._count(key)
        self._lengths()
        self._window()
        self._head_dims()

    def repeats(self) -> None:
        self._least(self.current().repeats, lambda n: {"repeats": n}, (2, 4, 16), floor=2)

    def reseed(self) -> bool:
        """Try smaller shapes with other seeds, since in few rows a fault shows by luck."""
        case, tile = self.current(), self.tile_n
        if case.far:  # An address does not overflow by luck, and each try fills gigabytes.
            return False
        smaller = [{"seqlen_k": n * tile} for n in (2, 3) if n * tile < case.seqlen_k]
        smaller += [{"batch": 1}] * (case.batch > 1) + [{"heads_q": 1, "heads_kv": 1}] * (case.heads_q > 1)
        return any(self.offer(changes | {"seed": seed}) for changes in smaller for seed in _OTHER_SEEDS)

    def _least(
        self, high: int, write: Callable[[int], Changes], steps: Iterable[int], floor: int = 1
    ) -> None:
        """Find the least failing value: try `steps` upward to the first that fails, then bisect below it.

        From below, since small cases are quick, and a pass is cheaper than a crash or a hang.
        """
        low = floor - 1
        for n in sorted({n for n in steps if floor <= n < high}):
            if self.offer(write(n)):
                high = n
                break
            low = n
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.offer(write(middle)) else (middle, high)

    def _option(self, key: str) -> bool:
        return any(map(self.offer, _simpler_values(self.current(), key)))

    def _count(self, key: str) -> None:
        if count := getattr(self.current(), key):
            self._least(count, lambda n: {key: n}, (2**i for i in range(25)))

    def _heads(self) -> None:
        now = self.current
        self.offer({"batch": 1, "heads_q": 1, "heads_kv": 1})
        self._least(now().batch, lambda n: {"batch": n}, (1, 2, 3, 4))
        self._least(now().heads_kv, lambda n: {"heads_kv": n, "heads_q": n * now().group}, (1, 2, 3, 4))
        self._least(now().group, lambda n: {"heads_q": n * now().heads_kv}, (2**i for i in range(11)))

    def _lengths(self) -> None:
        self._length("seqlen_k", self.tile_n)
        self._length("seqlen_q", self.tile_m)
        # Masks and self-attention paths depend on the difference of the lengths, so keep that too.
        rows, keys = self.current().seqlen_q, self.current().seqlen_k
        if self.current().masked or rows == keys:
            least = min(rows, keys)
            self._least(
                least,
                lambda n: {"seqlen_q": rows - least + n, "seqlen_k": keys - least + n},
                _edges(least, self.tile_n),
            )

    def _length(self, key: str, tile: int) -> None:
        # Whole tiles first, which keeps the size of a ragged last tile.
        tiles, rest = divmod(getattr(self.current(), key) - 1, tile)
        self._least(tiles, lambda n: {key: n * tile + rest + 1}, (0, *(2**i for i in range(24))), floor=0)
        length = getattr(self.current(), key)
        self._least(length, lambda n: {key: n}, _edges(length, tile))

    def _window(self) -> None:
        # Some kernels take only a window that is the same on both sides.
        if (both := self.current().window) and both[0] == both[1]:
            self._least(both[0], lambda n: {"window": (n, n)}, self._sides(), floor=0)
        if window := self.current().window:
            self._least(window[1], lambda n: {"window": (window[0], n)}, self._sides(), floor=0)
        if narrower := self.current().window:
            self._least(narrower[0], lambda n: {"window": (n, narrower[1])}, self._sides(), floor=0)

    def _sides(self) -> tuple[int, ...]:
        return 0, 1, max(self.current().seqlen_q, self.current().seqlen_k)

    def _head_dims(self) -> None:
        """Narrow the head dims in multiples of 8, 16 in FP8 or a format's block, to keep rows aligned."""
        case = self.current()
        step = _FP8_ALIGN if is_8_bit(case) else max(ALIGN, KV_FORMATS.get(case.kv_format or "", 1))

        def narrow(*keys: str) -> None:
            units = -(-min(getattr(self.current(), key) for key in keys) // step)
            self._least(units, lambda n: dict.fromkeys(keys, n * step), (d // step for d in _HEAD_DIMS))

        both = ("head_dim", "head_dim_v")
        self.offer(dict.fromkeys(both, min(self.current().head_dim, self.current().head_dim_v)))
        narrow(*both)
        for key in both:
            if self.current().head_dim != self.current().head_dim_v:
                narrow(key)


def _edges(length: int, tile: int) -> list[int]:
    tiles = {1, 2, 3, 4, length // tile, *(2**i for i in range(24))}
    return [1, 2, *(n * tile + edge for n in tiles for edge in (0, 1))]


def _least_shape(case: Case) -> Changes:
    """Return the least sizes that the case allows, but two keys: with one, q and k would not matter."""
    changes: Changes = {}
    for choices in (
        [{"batch": 1}, {"batch": 2}],
        [{"heads_q": heads_q, "heads_kv": heads_kv} for heads_q, heads_kv in ((1, 1), (2, 1), (2, 2))],
        [{"seqlen_q": min(2, case.seqlen_q)}],
        [{"seqlen_k": min(2, case.seqlen_k)}],
    ):
        changes |= next((each for each in choices if changed(case, changes | each)), {})
    return changes


def _simpler_values(case: Case, key: str) -> Iterator[Changes]:
    # Sparse and quantised kernels often read only K, and do not say so. With a V of its own, such a kernel
    # would go on failing once its fault is mended.
    if key in ("k_is_v", "v_in_k") and (case.kv_format or case.topk):
        return
    field, values, now = FIELDS[key], _OPTIONS[key], getattr(case, key)
    for value in values[: values.index(now) if now in values else None]:
        choices = ({key: value} | more for more in ({}, *field.along))
        # A case may put another value in its place, as one with a `kv_format` does for junk in unused slots.
        kept = (c for c in choices if (new := changed(case, c)) and getattr(new, key) == value)
        if field.simpler_if(value, now) and (changes := next(kept, None)):
            yield changes


def simpler(case: Case, tile_m: int, tile_n: int) -> Iterator[list[Changes]]:
    """For each field that has simpler values, some of those, the nearest first."""
    for key, tile in (("seqlen_k", tile_n), ("seqlen_q", tile_m)):
        length = getattr(case, key)
        yield [
            {key: n}
            for n in sorted({length - 1, (length - 1) // tile * tile, 1}, reverse=True)
            if 0 < n < length
        ]
    yield [{"heads_kv": n, "heads_q": n * case.group} for n in (case.heads_kv - 1, 1)]
    yield [{"heads_q": n * case.heads_kv} for n in (case.group - 1, case.group // 2, 1)]
    yield [{"batch": n} for n in (case.batch - 1, 1)]
    largest = max(case.head_dim, case.head_dim_v)
    yield [
        {"head_dim": d, "head_dim_v": d}
        for d in reversed(_HEAD_DIMS)
        if d <= min(case.head_dim, case.head_dim_v) and d < largest
    ]
    yield [{"repeats": n} for n in (case.repeats - 1, 2) if 2 <= n < case.repeats]
    for key in _COUNTS:
        count = getattr(case, key) or 0
        yield [{key: n} for n in (count - 1, count // 2, 1) if 0 < n < count]
    yield from (list(_simpler_values(case, key)) for key in _OPTIONS)


def controls(case: Case, tile_m: int, tile_n: int) -> Iterator[list[Changes]]:
    """The cases that show what a fault needs, if they pass. Zeros are no simpler, but they hide a leak."""
    yield from simpler(case, tile_m, tile_n)
    yield [{"spare": "zeros"}]


def larger(case: Case, tile_m: int, tile_n: int) -> Iterator[list[Changes]]:
    """Yield larger neighbours, for a fault that the smallest cases have too."""
    for key, tile in (("seqlen_k", tile_n), ("seqlen_q", tile_m)):
        length = getattr(case, key)
        yield [{key: n} for n in (length + 1, (length // tile + 1) * tile)]
    yield [{"head_dim": d, "head_dim_v": d} for d in _HEAD_DIMS if case.head_dim < d <= 128]
    yield [{"dtype": "fp16" if case.dtype == "bf16" else "bf16"}]
