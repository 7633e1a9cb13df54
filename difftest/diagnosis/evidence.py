"""A wrong output, and the test of whether a hypothesis explains it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..oracle.checks import excess_error
from ..spec.case import TILE
from .context import Context
from .model import Rows, rows_of

_PROBE_ROWS, _MOST_HEADS, _MOST_LOGITS = 8, 16, 2**21
# A guess that lands within rounding of a value n roundings away has a chance of 1/n. In nats, the wrong
# values must together be this unlikely to fit by luck, and one of them can give this much.
NEEDED, _MOST_FROM_ONE = {"output": 16.0, "lse": 8.0}, 9.0


class Hypothesis(NamedTuple):
    cause: str
    text: str
    apply: Callable[[Rows], Rows]


class Finding(NamedTuple):
    cause: str
    text: str
    partial: bool = False  # the rest of the output shows that the fault is not everywhere


@dataclass
class Evidence:
    """`got`, `right`, `limit` and `ratios` are (B, Hq, Sq, columns); an LSE has one column."""

    problem: Problem
    of: str  # "output" or "lse"
    got: Tensor
    right: Tensor
    limit: Tensor
    ratios: Tensor
    numerics: frozenset[str] = frozenset()
    normalized: bool = True
    tile_m: int = TILE
    tile_n: int = TILE
    strided: Sequence[Tensor] = field(default_factory=list)  # q, k and v as the kernel got them
    context: Context = field(default_factory=Context)
    odd_tiles: bool = False  # set for a second search, with the unusual sizes

    @cached_property
    def wrong(self) -> Tensor:
        return ~(self.ratios <= 1)

    @cached_property
    def wrong_rows(self) -> Tensor:
        return self.wrong.any(-1)

    @cached_property
    def columns(self) -> Tensor:
        """Those with a wrong number. A fault may be confined to them."""
        return (self.wrong & self.got.isfinite()).flatten(0, 2).any(0)

    @property
    def tiles(self) -> list[int]:
        """The sizes of KV tile to try, the declared one first."""
        usual = list(dict.fromkeys((self.tile_n, 128, 64)))
        if self.problem.k.shape[2] > 8192:
            return [] if self.odd_tiles else usual[:1]
        if self.odd_tiles and self.problem.quantized:
            return []  # FP8's bounds are so wide that one of many sizes would fit by luck.
        return [tile for tile in range(256, 0, -16) if tile not in usual] if self.odd_tiles else usual

    def rows(self, batch: int, head: int, positions: Tensor) -> Rows:
        return rows_of(self.problem, batch, head, positions, self.numerics, self.normalized)

    def at(self, rows: Rows, x: Tensor) -> Tensor:
        return x[rows.batch, rows.head, rows.positions]

    @cached_property
    def _badness(self) -> Tensor:
        """The share of each row that is wrong, and a little for how wrong. 0 if it is not finite."""
        worst = self.ratios.nan_to_num(0.0, 1e30).amax(-1).log1p().clamp(max=50)
        return (self.wrong.double().mean(-1) + worst / 100) * self.got.isfinite().all(-1)

    @cached_property
    def probe(self) -> Rows | None:
        """The worst rows of the worst head, on which hypotheses are fitted and screened."""
        badness = self._badness
        if not badness.any():
            return None
        batch, head = divmod(int(badness.amax(-1).argmax()), badness.shape[1])
        worst = badness[batch, head].topk(min(_PROBE_ROWS, badness.shape[2]))
        return self.rows(batch, head, worst.indices[worst.values >= worst.values[0] / 2].sort().values)

    @cached_property
    def sample(self) -> list[Rows]:
        """All the rows, or in a large problem a spread of wrong and of right ones."""
        wrong, heads_q = self.wrong_rows.flatten(0, 1), self.wrong.shape[1]
        budget = max(_MOST_LOGITS // self.problem.k.shape[2], _PROBE_ROWS)
        heads = both_kinds(wrong.any(-1), min(_MOST_HEADS, max(2, budget // 64)))
        return [
            self.rows(head // heads_q, head % heads_q, both_kinds(wrong[head], budget // len(heads)))
            for head in heads.tolist()
        ]

    def misfit(self, rows: Rows) -> float:
        """The error that is left in the wrong columns if these rows are how the kernel computes."""
        left = excess_error(self.at(rows, self.got), rows.predict(self.of))[:, self.columns]
        return float(left.nan_to_num(nan=torch.inf).norm())

    @cached_property
    def _probe_misfit(self) -> float:
        return self.misfit(self.probe) if self.probe else 0.0

    def test(self, hypothesis: Hypothesis) -> Finding | None:
        """It must put every wrong row within rounding, and take most of the error away."""
        if self.probe is None or not self.misfit(hypothesis.apply(self.probe)) < 0.5 * self._probe_misfit:
            return None
        support, everywhere = 0.0, True
        for rows in (self.probe, *self.sample):
            faulty, got, wrong = hypothesis.apply(rows), self.at(rows, self.got), self.at(rows, self.wrong)
            predicted, limit = faulty.predict(self.of), faulty.limit(self.of)
            fits = (excess_error(got, predicted) <= limit) | (got == predicted.to(got.dtype))
            # Where the fault leaves a row with no key, a kernel may give anything.
            fits |= faulty.hidden.all(-1, keepdim=True) & ~rows.hidden.all(-1, keepdim=True) & ~got.isfinite()
            if not (fits | ~(wrong | wrong.any(-1, keepdim=True) & self.columns)).all():
                return None
            everywhere &= bool(fits.all())
            if rows is not self.probe:
                support += luck(got, self.at(rows, self.right), limit, wrong)
        if support < NEEDED[self.of]:
            return None
        return Finding(hypothesis.cause, hypothesis.text, partial=not everywhere)


def luck(got: Tensor, right: Tensor, limit: Tensor, wrong: Tensor) -> float:
    """In nats, how unlikely a guess is to come within `limit` of the wrong values."""
    window = limit + torch.finfo(got.dtype).eps * got.abs() / 2
    return float(((got - right).abs() / window).log().nan_to_num(0.0)[wrong].clamp(0, _MOST_FROM_ONE).sum())


def spread(indices: Tensor, count: int) -> Tensor:
    """At most `count` of them, with the first and the last."""
    if len(indices) <= count:
        return indices
    return indices[torch.linspace(0, len(indices) - 1, count, dtype=torch.float64).round().long()]


def both_kinds(wrong: Tensor, count: int) -> Tensor:
    bad, good = wrong.nonzero()[:, 0], (~wrong).nonzero()[:, 0]
    bad = spread(bad, count - min(len(good), count // 4))
    return torch.cat([bad, spread(good, count - len(bad))]).sort().values
