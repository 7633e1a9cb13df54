"""The logits of a block of rows: what hides or changes them, and the error that a correct kernel's may have.

The order is: scale, softcap, biases, masks. A sink is then one more logit of each row. To add a mask or a
bias, write one function with `@_hides` or `@_adds`. The reference, the gradients, the diagnosis and the
audit's serving kernel all get it from `Modifiers`. The fused oracle leaves a problem with a new field to
them, until fused/logits.cuh models it too. No adapter may use this file: a shared mistake would pass.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inputs.problem import Problem
from .narrow import logit_scatter
from .numerics import Precision
from .numerics import precision_of as precision_of

LOG2E = 1 / math.log(2)
OPEN = 2**40  # an edge of the band that hides nothing
# A key this far below the row's best has a weight that float32 cannot hold.
_NEGLIGIBLE = 110

Index = Tensor | int  # a batch entry or a query head, or a tensor of them that broadcasts with the rows
# From a field's value and a block to a (..., rows, keys) tensor, or None if it does nothing there.
Modifier = Callable[[Any, "Modifiers"], Tensor | None]
_MASKS: dict[str, Modifier] = {}
_BIASES: dict[str, Modifier] = {}


class Band(NamedTuple):
    """A sequence's lengths and diagonal band: row i sees the keys i + shift - left to i + shift + right."""

    seqlen_q: Any  # These three are integers, or tensors in a block of several sequences.
    seqlen_k: Any
    shift: Any
    left: int
    right: int


def band_of(given: Mapping[str, Any], seqlen_q: Index, seqlen_k: Index) -> Band:
    left, right = given["window"] or (OPEN, OPEN)
    shift = 0 if given["top_left"] else seqlen_k - seqlen_q
    return Band(seqlen_q, seqlen_k, shift, left, 0 if given["causal"] else right)


@dataclass(frozen=True)
class Modifiers:
    """The masks, biases and sink of one block of logits."""

    given: Mapping[str, Any]  # by the names of `Problem`'s fields
    batch: Index
    head: Index
    rows: Tensor  # the queries' positions
    keys: Tensor  # ascending: some of the keys, or all of them and perhaps padding
    band: Band

    def as_if(self, **changes: Any) -> "Modifiers":
        """The modifiers of a problem that differs in these fields."""
        given = {**self.given, **changes}
        return replace(self, given=given, band=band_of(given, *self.band[:2]))

    def _evaluate(self, table: dict[str, Modifier]) -> dict[str, Tensor]:
        found = {name: f(x, self) for name, f in table.items() if (x := self.given.get(name)) is not None}
        return {name: x for name, x in found.items() if x is not None}

    @cached_property
    def masks(self) -> dict[str, Tensor]:
        """Flags of the keys that each field hides."""
        return self._evaluate(_MASKS)

    @cached_property
    def biases(self) -> dict[str, Tensor]:
        """What each field adds to the logits: finite, and in float64."""
        return self._evaluate(_BIASES)

    @cached_property
    def hidden(self) -> Tensor | None:
        """Flags of the keys that any mask hides, or None if there is no mask."""
        return reduce(torch.logical_or, self.masks.values()) if self.masks else None

    @cached_property
    def listed(self) -> Tensor:
        """How often the top-k indices of each row list each key."""
        indices = listed_keys(self.given, self.batch, self.rows)
        column = torch.searchsorted(self.keys, indices)
        found = pad(self.keys, (0, 1), value=-2)[column] == indices
        counts = indices.new_zeros(*indices.shape[:-1], len(self.keys) + 1, dtype=torch.int16)
        return counts.scatter_add_(-1, column, found.short())[..., :-1]

    @property
    def diagonal(self) -> Tensor:
        return (self.rows + self.band.shift)[..., None]

    @property
    def sink(self) -> Tensor | None:
        """The logit of one more key of each row, whose value is 0."""
        return None if (sinks := self.given.get("sinks")) is None else sinks.double()[self.head, None]

    def read(self, x: Tensor, padding: float) -> Tensor:
        """This block of a tensor that is (B, Hq, Sq, Sk), or of size 1 along any of the first three."""
        index = self.batch % x.shape[0], self.head % x.shape[1], self.rows % x.shape[2]
        if len(self.keys) < x.shape[3]:
            return x[(*(torch.as_tensor(i, device=x.device)[..., None] for i in index), self.keys)]
        return pad(x[index], (0, len(self.keys) - x.shape[3]), value=padding)

    def apply(self, s: Tensor) -> Tensor:
        """The capped logits `s` with the biases added, and -inf where a key is hidden."""
        s = sum((bias.to(s.dtype) for bias in self.biases.values()), s)
        return s if self.hidden is None else s.masked_fill(self.hidden, -math.inf)


def listed_keys(given: Mapping[str, Any], batch: Index, rows: Tensor) -> Tensor:
    """(..., slots): the keys that these rows list in both pools, with -1 in each slot that does not count."""
    parts = []
    for pool, first in (("extra_", 0), ("", given.get("extra_keys", 0))):
        if (indices := given.get(f"{pool}indices")) is not None:
            indices = indices[batch, rows].long()
            used = indices >= 0
            if (length := given.get(f"{pool}topk_length")) is not None:
                used &= torch.arange(indices.shape[-1], device=rows.device) < length[batch, rows][..., None]
            parts.append((indices + first).where(used, -1))
    return torch.cat(parts, -1)


def modifiers_of(
    problem: Problem, batch: Index, head: Index, rows: Tensor, keys: Tensor | None = None
) -> Modifiers:
    """The modifiers for these rows of a problem, by default with all its keys."""
    lengths: Any = problem.q.shape[2], problem.k.shape[2]
    if problem.sequences and isinstance(batch, Tensor):
        first, last = int(batch.min()), int(batch.max())
        lengths = batch.new_tensor(problem.sequences[first : last + 1])[batch - first].unbind(-1)
    elif problem.sequences:
        lengths = problem.sequences[batch]
    keys = torch.arange(problem.k.shape[2], device=rows.device) if keys is None else keys
    return Modifiers(vars(problem), batch, head, rows, keys, band_of(vars(problem), *lengths))


def _hides(field: str) -> Callable[[Modifier], Modifier]:
    """Registers a function that flags hidden keys. It is called unless the field is None."""
    return partial(_MASKS.setdefault, field)


def _adds(field: str) -> Callable[[Modifier], Modifier]:
    """Registers a function that gives a bias. It is called unless the field is None."""
    return partial(_BIASES.setdefault, field)


@_hides("causal")
def _causal(causal: bool, at: Modifiers) -> Tensor | None:
    return at.keys > at.diagonal + at.band.right if causal else None


@_hides("window")
def _window(_: object, at: Modifiers) -> Tensor:
    outside = (at.keys < at.diagonal - at.band.left) | (at.keys > at.diagonal + at.band.right)
    # Top-k keys are seen beside those of the window.
    return outside if at.given["indices"] is None else outside & (at.listed == 0)


@_hides("indices")
def _topk(_: object, at: Modifiers) -> Tensor | None:
    return None if at.given["window"] else at.listed == 0


@_hides("sequences")
def _lengths(_: object, at: Modifiers) -> Tensor:
    return at.keys >= ((at.rows < at.band.seqlen_q) * at.band.seqlen_k)[..., None]


@_hides("mask")
def _mask_tensor(mask: Tensor, at: Modifiers) -> Tensor:
    return ~at.read(mask, True) if mask.dtype == torch.bool else at.read(mask, 0) == -math.inf


@_adds("mask")
def _additive_mask(mask: Tensor, at: Modifiers) -> Tensor | None:
    return None if mask.dtype == torch.bool else at.read(mask, 0).double().nan_to_num_(neginf=0.0)


@_adds("alibi_slopes")
def _alibi(slopes: Tensor, at: Modifiers) -> Tensor:
    """As in FlashAttention, the distance is from the bottom-right diagonal, whatever `top_left` is."""
    slope = slopes[at.head] if slopes.dim() == 1 else slopes[at.batch, at.head]
    distance = at.keys - (at.rows + at.band.seqlen_k - at.band.seqlen_q)[..., None]
    return -slope.double()[..., None] * distance.abs()


def capped(s: Tensor, softcap: float | None) -> Tensor:
    return torch.tanh(s / softcap) * softcap if softcap else s


def softcap_slope(s: Tensor, softcap: float | None) -> Tensor | float:
    """The derivative of `capped`, from its result `s`."""
    return 1 - (s / softcap).square().clamp(max=1) if softcap else 1.0


class Logits(NamedTuple):
    values: Tensor  # (heads, rows, keys); -inf where masked
    visible: Tensor  # (rows, 1) or (heads, rows, 1): how many keys each row sees
    magnitude: Tensor  # (heads, rows, 1): M, the largest |scale| |q|.|k| of a visible key
    error: Tensor  # (heads, rows, 1): e_s
    flips: Tensor | None  # (heads, rows, keys): how far a declared rounding may go the other way
    noise: Tensor | None  # (heads, rows, 1): e_n, from a narrow accumulator
    bias: Tensor | float  # the part of `values` that was added after the softcap
    scatter: Tensor | None  # (heads, rows, keys): e_j, from rounded or quantised operands

    def slope(self, softcap: float, precision: Precision) -> tuple[Tensor | float, Tensor]:
        """The softcap's derivative, and the error that a correct kernel's may have."""
        return softcap_slope(self.values - self.bias, softcap), 2 * (precision.tanh + self.error / softcap)


def prescaled(q: Tensor, scale: float, numerics: frozenset[str]) -> tuple[Tensor, float]:
    """The q that a kernel with these numerics multiplies by k, and the scale that is then left."""
    if "prescale_q" in numerics:
        return (q.float() * scale).to(q.dtype), 1.0
    if "prescale_q_log2e" in numerics:
        return (q.float() * (scale * LOG2E)).to(q.dtype), 1 / LOG2E
    return q, scale


def compute_logits(
    q: Tensor,
    k: Tensor,
    scale: float,
    softcap: float | None,
    numerics: frozenset[str],
    precision: Precision,
    hidden: Tensor | None,
    biases: Mapping[str, Tensor],
) -> Logits:
    """The logits of `q`, (heads, rows, D) in the input dtype, and `k`, (heads, keys, D) in float64."""
    dtype = q.dtype
    q, scale = prescaled(q, scale, numerics)
    q = q.double()
    products, sizes = q @ k.mT, q.abs() @ k.abs().mT
    relative = (q.shape[-1] / precision.block + 4) * 2.0**-23

    def finish(x: Tensor) -> Tensor:
        x = (x.to(dtype).double() if "round_qk" in numerics else x) * scale
        return capped(x.to(dtype).double() if "round_logits" in numerics else x, softcap)

    values, flips = finish(products), None
    if numerics & {"round_qk", "round_logits"}:
        flips = (finish(products + relative * sizes) - finish(products - relative * sizes)).abs_()

    scatter = None
    if precision.products or precision.qk:
        scatter = logit_scatter(q, k, products, sizes, precision).mul_(abs(scale))

    visible = torch.full((q.shape[-2], 1), k.shape[-2], device=q.device)
    if hidden is not None:
        visible = visible - hidden.sum(-1, keepdim=True)
        sizes.masked_fill_(hidden, 0)
        values.masked_fill_(hidden, -math.inf)
    magnitude = sizes.amax(-1, keepdim=True) * abs(scale)
    error = relative * magnitude
    in_fp8 = precision.narrow and not precision.v  # A kernel that quantises P and V may have a 16-bit Q.
    noise = (q.shape[-1] / 4 + 4) * precision.narrow * magnitude if in_fp8 else None
    if softcap:
        # tanh has a slope of at most 1. When built from exp, it also has an absolute error.
        largest = values.nan_to_num(neginf=0.0).abs_().amax(-1, keepdim=True)
        error = error + precision.tanh * largest + 2.0**-22 * softcap
    if not biases:
        return Logits(values, visible, magnitude, error, flips, noise, 0.0, scatter)
    bias, size = reduce(torch.add, biases.values()), reduce(torch.add, map(torch.abs, biases.values()))
    values += bias
    # Only keys that can carry weight count, or one entry at the dtype's minimum would excuse anything.
    floor = values.amax(-1, keepdim=True) - 2 * error - _NEGLIGIBLE
    added = (size * (values + 2.0**-20 * size > floor)).amax(-1, keepdim=True)
    return Logits(values, visible, magnitude + added, error + 2.0**-21 * added, flips, noise, bias, scatter)
