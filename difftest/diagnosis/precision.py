"""Lost precision. A small error proves nothing, so an extra rounding must reproduce the kernel's bits."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..oracle.numerics import EXACT_NUMERICS, NUMERICS
from .declarable import hint, offer
from .evidence import Evidence, Finding, Hypothesis, evenly_spaced
from .model import Rows, running_maxima
from .softmax import LAZY

Rounding = Callable[[Tensor], Tensor]
_DECLARABLE = (
    ("round_logits",),
    ("round_qk",),
    ("round_qk", "round_logits"),
    ("prescale_q",),
    ("prescale_q_log2e",),
)
_NARROW = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8 (e5m2)": torch.float8_e5m2,
}
_QUANTIZED = {"qk": "quantize_qk_fp8", "k": "quantize_qk_fp8", "v": "quantize_pv_fp8"}
_MANTISSA = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}
# fp32's own rounding moves a few values across a boundary, so not all can agree.
_AGREEMENT = 0.9
_REPLAYED_TILES = (32, 48, 64, 96, 128, 256)  # besides the declared one, since a replay is costly
_NEAR = 0.3  # a larger relative error is no loss of precision


def _round(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.float().to(dtype).to(x.dtype)


def _truncate(x: Tensor, bits: int) -> Tensor:
    return (x.float().contiguous().view(torch.int32) & -(1 << 23 - bits)).view(torch.float32).to(x.dtype)


def _narrowed(rows: Rows, names: str, rounding: Rounding) -> Rows:
    return rows.but(**{name: rounding(getattr(rows, name)) for name in names})


def inputs(evidence: Evidence) -> Iterator[Hypothesis]:
    """Roundings of inputs or logits. They change the reference in a known way, so need no replay."""
    problem = evidence.problem
    exact = evidence.numerics.intersection(EXACT_NUMERICS)
    for names in () if exact or problem.quantized_q is not None else _DECLARABLE:
        both = evidence.numerics.union(names)
        text = f"precision is lost: {', and '.join(NUMERICS[name] for name in names)}; {hint(sorted(both))}"
        yield Hypothesis("precision", text, numerics=both)
    for (words, dtype), which in itertools.product(_NARROW.items(), ("qkv", "qk", "kv", "v", "k", "q")):
        # What a cache format unpacks to may be wider than Q.
        if torch.finfo(dtype).eps > max(torch.finfo(getattr(problem, name).dtype).eps for name in which):
            text = f"precision is lost: it rounds {', '.join(which.upper())} to {words}"
            if dtype == torch.float8_e4m3fn and not problem.quantized and which in _QUANTIZED:
                text += offer(_QUANTIZED[which], evidence.numerics)
            yield Hypothesis("precision", text, _narrowed, names=which, rounding=partial(_round, dtype=dtype))


def _replay(rows: Rows, tile: int, backward: bool, threshold: float, at: dict[str, Rounding]) -> Tensor:
    """An online softmax that rounds at the named sites."""

    def site(name: str, x: Tensor) -> Tensor:
        return at[name](x) if name in at else x

    s = rows.logits.values
    maxima = running_maxima(s, tile, backward, threshold)
    tiles = list(zip(s.split(tile, -1), rows.v.split(tile), strict=True))[:: -1 if backward else 1]
    acc, total, old = s.new_zeros(len(s), rows.v.shape[1]), s.new_zeros(len(s), 1), maxima[:, :1]
    for (logits, v), new in zip(tiles, maxima.split(1, -1), strict=True):
        base = new.nan_to_num(neginf=0.0)
        alpha, p, old = (old - base).exp(), (logits - base).exp(), new
        total = site("sum", total * alpha + p.sum(-1, keepdim=True))
        acc = site("accumulator", acc * site("alpha", alpha) + site("product", site("p", p) @ v))
    peak = s.amax(-1, keepdim=True)
    top = peak if rows.sink is None or not rows.normalized else peak.maximum(rows.sink)
    top = top.nan_to_num(neginf=0.0)
    acc, total = acc * (old - top).exp(), total * (old - top).exp()
    total = total if rows.sink is None else total + (rows.sink - top).exp()
    if rows.normalized:
        acc = site("undivided", acc) * site("reciprocal", 1 / site("divisor", total.where(total > 0, 1)))
    return site("output", acc).float().to(rows.problem.q.dtype)


def _extra_roundings(
    dtype: torch.dtype, declared: frozenset[str]
) -> Iterator[tuple[str, dict[str, Rounding]]]:
    own, truncate = partial(_round, dtype=dtype), partial(_truncate, bits=_MANTISSA[dtype])
    for site, what in (
        ("accumulator", "the accumulator is, after each tile,"),
        ("product", "each tile's P V is"),
        ("sum", "the row sum is, after each tile,"),
        ("divisor", "the final row sum is"),
        ("alpha", "the rescale's factor is"),
        ("reciprocal", "the reciprocal of the row sum is"),
        ("undivided", "O is, before its division,"),
    ):
        in_fp16 = site == "accumulator" and dtype == torch.float16
        words = f"{what} rounded to the input dtype" + offer("accumulate_fp16", declared) * in_fp16
        yield words, {"p": own, site: own}
    yield "P is truncated, not rounded to nearest", {"p": truncate}
    yield "the output is truncated, not rounded to nearest", {"p": own, "output": truncate}
    for words, narrow in _NARROW.items():
        if torch.finfo(narrow).eps > torch.finfo(dtype).eps:
            more = offer("quantize_pv_fp8", declared) * (narrow == torch.float8_e4m3fn)
            yield f"P is rounded to {words}{more}", {"p": partial(_round, dtype=narrow)}
        if narrow != dtype and narrow.itemsize == 2:
            yield f"the output passes through {words}", {"p": own, "output": partial(_round, dtype=narrow)}
    for floor in (1e-3, 1e-4, 2.0**-14):
        yield "small values of P are flushed to 0", {"p": partial(lambda p, f: own(p * (p > f)), f=floor)}


def roundings(evidence: Evidence) -> Iterator[Finding]:
    got, right, dtype = evidence.got, evidence.right, evidence.problem.q.dtype
    if not got[evidence.wrong].isfinite().all():
        if evidence.of == "lse" and torch.equal(got[evidence.wrong], right[evidence.wrong].half().to(got)):
            yield Finding("overflow", "the LSE overflows fp16, which ends at 65,504")
        return
    if evidence.of == "lse":
        for words, narrow in _NARROW.items():
            close = (got - right).abs() <= evidence.bound + torch.finfo(narrow).eps * right.abs()
            if got.numel() > 1 and torch.equal(got, _round(got, narrow)) and (close | (got == right)).all():
                more = offer("round_lse", evidence.numerics) * (narrow == dtype)
                yield Finding("precision", f"precision is lost: the LSE is rounded to {words}{more}")
                return
        return
    # The replay has no P in FP8, and within FP8's bounds every rounding would agree.
    if evidence.problem.quantized or not (got - right).norm() <= _NEAR * right.norm():
        return
    heads = sorted(evidence.sample, key=lambda rows: -int(evidence.at(rows, evidence.wrong).sum()))
    worst = evidence.at(heads[0], evidence.wrong).sum(-1).argsort(descending=True, stable=True)
    probe = evidence.rows(
        heads[0].batch, heads[0].head, heads[0].positions[torch.cat([worst[:8], evenly_spaced(worst[8:], 8)])]
    )

    def agrees(rows: Rows, replayed: Tensor) -> bool:
        kernel = evidence.at(rows, got)
        # fp32 outputs never agree bit for bit.
        same = (kernel == replayed) | ((kernel - replayed).abs() <= evidence.at(rows, evidence.bound) / 8)
        decisive = evidence.at(rows, evidence.wrong if evidence.wrong.any() else evidence.ratios > 0)
        return bool(
            same.double().mean() >= _AGREEMENT and same[decisive].sum() >= _AGREEMENT * decisive.sum()
        )

    declared = [] if evidence.odd_tiles else evidence.tiles[:1]
    walks = list(itertools.product(declared, (0.0, LAZY), (False, True)))
    walks += [
        (tile, 0.0, False)
        for tile in evidence.tiles
        if tile in _REPLAYED_TILES and tile != evidence.tile_n and 0 < len(probe.k) // tile <= 16
    ]
    for tile, threshold, backward in walks:
        for words, sites in _extra_roundings(dtype, evidence.numerics):
            if all(
                agrees(rows, _replay(rows, tile, backward, threshold, sites)) for rows in (probe, *heads[:2])
            ):
                yield Finding("precision", f"precision is lost: {words}")
                return
