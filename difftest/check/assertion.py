"""The pass rule as one assertion, for people who keep their own tests."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from ..adapter.declaration import Declaration, checked_numerics
from ..errors import suggest
from ..spec import values
from ..spec.case import TILE

if TYPE_CHECKING:
    from torch import Tensor


def assert_attention_close(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lse: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    top_left: bool = False,
    window: tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    normalized: bool = True,
    numerics: Iterable[str] = (),
    **keywords: Any,
) -> None:
    """Assert that rounding alone explains how `out` (and `lse`) differ from attention over q, k and v.

    Pass q, k, v and any keywords as an adapter gets them, such as `cu_seqlens_q`, `page_table` or `k_scale`.
    Dense tensors are (batch, heads, length, head dim), and `causal` aligns bottom-right. Raises
    AssertionError for a wrong output, and also when the inputs prove nothing because zeros would
    pass. Raises ValueError for arguments that describe no attention problem.
    """
    __tracebackhide__ = True
    import torch

    from ..diagnosis.context import Context
    from ..diagnosis.diagnose import diagnose
    from ..inputs.from_call import KEYWORDS, check_finite, read_call
    from ..oracle.checks import form_fault
    from ..oracle.fused.oracle import Oracle

    for name in sorted(keywords.keys() - KEYWORDS):
        remedy = suggest(name, [*KEYWORDS, "lse", "normalized", "numerics"])
        raise TypeError(f"assert_attention_close() got an unexpected keyword argument {name!r}. {remedy}")
    keywords.update(scale=scale, causal=causal, top_left=top_left, window=window, softcap=softcap)
    problem, stored, buffers = read_call(q, k, v, sinks=sinks, mask=mask, **keywords)
    declared, normalized = checked_numerics(numerics), values.truth("normalized", normalized)
    casting = torch.is_autocast_enabled(q.device.type)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False) if casting else nullcontext():
        outputs = {"out": out} if lse is None else {"out": out, "lse": lse}
        for name, x in outputs.items():
            shape, dtype = stored.form(name)
            if fault := form_fault(name, x, stored.own_shape(name, shape), dtype, q):
                raise AssertionError(str(fault))
        outputs = stored.dense({name: stored.view(name, x) for name, x in outputs.items()})
        oracle = Oracle(problem, declared, normalized, TILE)
        if not (verdict := oracle.clear_pass(outputs)):
            check_finite(problem)
            verdict = oracle.exact(outputs)
        if verdict.failures:
            kernel = Declaration(normalized=normalized, numerics=declared)
            strided = () if problem.sequences or problem.quantized else (q, k, v)
            context = Context(buffers=buffers)
            lines = diagnose(problem, oracle.exact, verdict, outputs, kernel, strided, context=context).lines
            raise AssertionError("\n".join([*lines, *map(str, verdict.failures.values())]))
        if "zeros" in oracle.blind_spots(list(outputs)):
            raise AssertionError(
                "inconclusive: an output of zeros would pass too. Use fewer keys, smaller logits, "
                "or a few keys that dominate."
            )
