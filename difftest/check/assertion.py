"""The pass rule as one assertion, for people who keep their own tests."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from ..adapter.declaration import Declaration, checked_numerics
from ..inputs.conventions import NO_KEY
from ..oracle.numerics import BOUNDED_NUMERICS
from ..results.failures import OF_EACH_ROW
from ..spec import values
from ..spec.case import TILE

if TYPE_CHECKING:
    from torch import Tensor

    from ..inputs.formats import KVFormat

_DECLARED = ("normalized", "numerics", "q_format", "lse_sink", "empty_lse", "undefined_empty_rows")
_OWN_KEYWORDS = (*OF_EACH_ROW, *_DECLARED)


def assert_attention_close(
    out: Tensor | tuple[Tensor | None, ...],
    q: Tensor,
    k: Tensor | tuple[Tensor, ...],
    v: Tensor | tuple[Tensor, ...],
    *,
    lse: Tensor | None = None,
    max_logits: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    top_left: bool = False,
    window: tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    normalized: bool = True,
    numerics: Iterable[str] = (),
    q_format: KVFormat | str | None = None,
    lse_sink: bool = True,
    empty_lse: float = NO_KEY,
    undefined_empty_rows: bool = False,
    **keywords: Any,
) -> None:
    """Assert that rounding alone explains how `out` (and `lse`) differ from attention over q, k and v.

    Pass q, k, v and any keywords as an adapter gets them, such as `page_table` or `kv_format`.
    `out` may be what the adapter returned: `(out, lse)` or `(out, lse, max_logits)`. `normalized`,
    `numerics`, `q_format`, `lse_sink`, `empty_lse` and `undefined_empty_rows` are as for
    `difftest.implementation`.

    Dense tensors are (batch, heads, length, head dim), and `causal` aligns bottom-right. Raises
    AssertionError for a wrong output, and also when the inputs prove nothing because zeros would
    pass. Raises ValueError for arguments that describe no attention problem.
    """
    __tracebackhide__ = True
    import torch

    from ..diagnosis.context import Context
    from ..diagnosis.diagnose import diagnose
    from ..inputs.call_indices import without_unread_nans
    from ..inputs.from_call import check_finite, check_keywords, read_call
    from ..oracle.checks import form_fault, lse_dtype
    from ..oracle.empty_rows import EmptyRowFiller
    from ..oracle.fused.oracle import Oracle
    from ..oracle.gathered import worth_gathering
    from ..transfer import Reads

    check_keywords("assert_attention_close", keywords, _OWN_KEYWORDS)
    keywords.update(scale=scale, causal=causal, top_left=top_left, window=window, softcap=softcap)
    keywords.update(sinks=sinks, mask=mask, q_format=q_format, lse_sink=lse_sink, empty_lse=empty_lse)
    declared, normalized = checked_numerics(numerics), values.truth("normalized", normalized)
    if declared.difference(BOUNDED_NUMERICS) and q_format is not None:
        raise ValueError("q_format has no bounds beside these numerics. Leave one out.")
    outputs = _named(out, {"lse": lse, "max_logits": max_logits})
    call = read_call(q, k, v, scans_cache=False, **keywords)
    problem, stored = call.problem, call.outputs
    casting = torch.is_autocast_enabled(q.device.type)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False) if casting else nullcontext():
        for name, x in outputs.items():
            shape, dtype = stored.form(name)
            dtype = lse_dtype(x, problem.q.dtype, declared) if name == "lse" else dtype
            if fault := form_fault(name, x, stored.own_shape(name, shape), dtype, q):
                raise AssertionError(str(fault))
        outputs = {name: stored.view(name, x if name == "out" else x.float()) for name, x in outputs.items()}
        if values.truth("undefined_empty_rows", undefined_empty_rows):
            outputs = {name: x.clone() for name, x in outputs.items()}
            EmptyRowFiller(stored)(outputs)
        outputs = stored.dense(outputs)
        # The fused oracle reads only the keys that it gathers, so it need not wait for a scan of the cache.
        unscanned = problem.indices is not None and worth_gathering(problem)
        if problem.indices is not None and not unscanned:
            problem = without_unread_nans(problem)
        oracle = Oracle(problem, declared, normalized, TILE)
        verdict = oracle.queue_clear_pass(Reads(), outputs)()
        spots = oracle.fused.blind_spots(list(outputs)) if verdict and oracle.fused else None
        if spots is None and unscanned:
            oracle = Oracle(problem := without_unread_nans(problem), declared, normalized, TILE)
        if not verdict:
            check_finite(problem)
            verdict = oracle.exact(outputs)
        if verdict.failures:
            kernel = Declaration(normalized=normalized, numerics=declared)
            buffers = {} if call.compacted else call.buffers
            plain = not (problem.sequences or problem.quantized or keywords.get("kv_format"))
            strided = [buffers[name] for name in "qkv" if plain and buffers]
            context = Context(buffers=buffers)
            lines = diagnose(problem, oracle.exact, verdict, outputs, kernel, strided, context=context).lines
            raise AssertionError("\n".join([*lines, *map(str, verdict.failures.values())]))
        if "zeros" in (oracle.blind_spots(list(outputs)) if spots is None else spots):
            raise AssertionError(
                "inconclusive: an output of zeros would pass too. Use fewer keys, smaller logits, "
                "or a few keys that dominate."
            )


def _named(out: Any, of_each_row: dict[str, Tensor | None]) -> dict[str, Any]:
    """Returns the outputs to check by name, whether they came in one tuple or as keywords."""
    if isinstance(out, tuple | list) and len(out) in (2, 3):
        out, *rest = out
        for name, x in zip(OF_EACH_ROW, rest, strict=False):
            if x is not None and of_each_row[name] is not None and x is not of_each_row[name]:
                raise ValueError(
                    f"{name} is given both in the first argument and as a keyword. Leave one out."
                )
            of_each_row[name] = of_each_row[name] if x is None else x
    return {"out": out} | {name: x for name, x in of_each_row.items() if x is not None}
