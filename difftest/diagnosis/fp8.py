"""Hypotheses about the scales that come with FP8 inputs."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from .evidence import Evidence, Hypothesis
from .model import Rows

# From one tensor's (B, Hkv) scales to the one that the kernel applies to these rows.
Pick = Callable[[Tensor, Rows], Tensor | float]


def _own(scales: Tensor, rows: Rows) -> float:
    return float(scales[rows.batch, rows.kv_head])


def _of(name: str) -> Pick:
    return lambda _, rows: _own(getattr(rows.problem, f"{name}_scale"), rows)


def _scaled(rows: Rows, picks: dict[str, Pick]) -> Rows:
    factors = dict.fromkeys("qkv", 1.0)
    for name, pick in picks.items():
        scales = getattr(rows.problem, f"{name}_scale")
        factors[name] = float(pick(scales, rows)) / _own(scales, rows)
    return rows.but(scale=rows.scale * factors["q"] * factors["k"], v=rows.v * factors["v"])


def scales(evidence: Evidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    if (of_q := problem.q_scale) is None or (of_k := problem.k_scale) is None:
        return
    picks: dict[str, Pick] = {
        "ignored": lambda x, rows: 1.0,
        "applied twice": lambda x, rows: _own(x, rows) ** 2,
        "divided by, and not multiplied by": lambda x, rows: 1 / _own(x, rows),
        "that of the first batch entry": lambda x, rows: x[0, rows.kv_head],
        "that of the first head": lambda x, rows: x[rows.batch, 0],
        "the very first, for all heads and entries": lambda x, rows: x[0, 0],
        "indexed by the query head": lambda x, rows: x[rows.batch, rows.head % x.shape[1]],
        "rounded to a power of two": lambda x, rows: 2.0 ** round(math.log2(_own(x, rows))),
    }
    for words, pick in picks.items():
        for names in ("qkv", "qk", "kv", "q", "k", "v"):
            text = f"the FP8 scale of {', '.join(names.upper())} is {words}"
            yield Hypothesis("fp8_scale", text, partial(_scaled, picks=dict.fromkeys(names, pick)))
    for text, swaps in (
        ("V gets the FP8 scale of K", {"v": _of("k")}),
        ("K gets the FP8 scale of V", {"k": _of("v")}),
        ("the FP8 scales of K and V are swapped", {"k": _of("v"), "v": _of("k")}),
    ):
        yield Hypothesis("fp8_scale", text, partial(_scaled, picks=swaps))
    if cap := problem.softcap:
        text = "the FP8 scales of Q and K are applied after the softcap"
        yield Hypothesis(
            "fp8_scale", text, lambda rows: rows.but(softcap=cap * _own(of_q, rows) * _own(of_k, rows))
        )
    if evidence.of == "lse":
        text = "the LSE keeps the factor of 256 by which P was scaled"
        yield Hypothesis("lse_formula", text, lambda rows: rows.but(lse=lambda x: x.lse + math.log(256)))
