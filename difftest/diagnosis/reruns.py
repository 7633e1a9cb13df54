"""Faults that read bytes as something else. Their NaNs fit no model, so another call tests each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..inputs.formats import parts_of
from ..inputs.named_formats import V4
from ..oracle.checks import as_bits, excess_error
from .evidence import Evidence, Finding

_TOKEN_BYTES, _SCALE_BYTES = 576, 8  # of V4
_UE8M0_ONE = 127


def _unpadded(x: Tensor) -> None:
    """Moves the elements to where a kernel looks for them if it takes the tensor to be contiguous."""
    if all(x.stride()):  # A broadcast tensor has too little memory for that.
        as_bits(x).as_strided((x.numel(),), (1,)).copy_(as_bits(x).flatten().clone())


def _v4_parts(x: Tensor) -> list[Tensor]:
    """Views of each token's values and of its scales."""
    pages, size = x.shape[:2]
    halves = x.flatten(1).split([size * _TOKEN_BYTES, size * _SCALE_BYTES], 1)
    return [half.view(pages, size, 1, -1) for half in halves]


def _inline(x: Tensor) -> None:
    x.copy_(torch.cat(_v4_parts(x), -1))


def _inline_and_unpadded(x: Tensor) -> None:
    _inline(x)
    _unpadded(x)


def _finite_pad(x: Tensor) -> None:
    _v4_parts(x)[1][..., -1] = _UE8M0_ONE


def _even_rope(x: Tensor | None, rope: int) -> Tensor | None:
    """With the lowest bit of each RoPE value cleared, so that its low byte is no NaN in e4m3."""
    return (
        None if x is None else torch.cat([x[..., :-rope], (as_bits(x[..., -rope:]) & -2).view(x.dtype)], -1)
    )


def misread_bytes(evidence: Evidence) -> Iterator[Finding]:
    problem, context, format = evidence.problem, evidence.context, evidence.problem.kv_format
    if not (rerun := context.rerun) or not (case := context.case) or evidence.of != "output":
        return
    if not (format or problem.extra_keys):
        return

    def right(outputs: Mapping[str, Tensor]) -> bool:
        out = outputs.get("out")
        return out is not None and bool(
            (excess_error(out.to(evidence.got), evidence.right) <= evidence.bound).all()
        )

    def finite(outputs: Mapping[str, Tensor]) -> bool:
        return "out" in outputs and bool(outputs["out"].isfinite().all())

    # A fault that comes and goes would seem to be cured by any change.
    if right(unchanged := rerun(problem)):
        return
    inline = "each token's scales are read right after its values, and should be read from the page's tail"
    unpadded = "the cache's strides are ignored: it is right if no padding lies between pages"
    padded = format and not all(x.is_contiguous() for x in parts_of(context.packed["k"]))
    if padded and right(rerun(problem, _unpadded)):
        yield Finding("cache_layout", unpadded)
    if isinstance(format, V4):
        for edit, text in ((_inline, inline), (_inline_and_unpadded, f"{inline}; {unpadded}")):
            if right(rerun(problem, edit)):
                yield Finding("cache_layout", text)
    if (
        case.extra_page_size
        and case.extra_page_size != case.page_size
        and right(rerun(problem, extra_page_size=None))
    ):
        yield Finding("second_pool", "the second pool is misread unless it has the first pool's page size")
    if finite(unchanged):
        return
    if isinstance(format, V4) and finite(rerun(problem, _finite_pad)):
        yield Finding("cache_scale", "the pad byte after a token's seven scales is read as a scale")
    if format and format.rope:
        k, v = (_even_rope(x, format.rope) for x in (problem.k_source, problem.v_source))
        if finite(rerun(replace(problem, k_source=k, v_source=v))):
            text = (
                "is read as FP8, though it has 16 bits: there is no NaN if none of its bytes is one in e4m3"
            )
            yield Finding("rope", f"the RoPE part (the last {format.rope} columns) {text}")
