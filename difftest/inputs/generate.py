"""The problem of each case."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError
from ..spec.case import Case
from ..spec.dtypes import DTYPES
from ..spec.patterns import PATTERNS
from . import captured, extras, format_values, noise
from .conventions import USUAL, Conventions
from .formats import KVFormat
from .pools import pools_of, shared_keys
from .problem import OPTIONS, TENSOR_FIELDS, Form, Problem, has_narrow_fp8_sums
from .raw import Normal, RawInputs, operand_dtype

# Correct fp16 kernels may overflow from 2^15 on.
_FP16_LARGEST = 2.0**15 - 16


def generate(
    case: Case, device: torch.device, normal: Normal = noise.normal, conventions: Conventions = USUAL
) -> Problem:
    """Returns the case's problem. `normal` may be a faster function with the same bits."""
    raw, format = RawInputs(case, device, normal), _kv_format(case, conventions)
    q_format = KVFormat.named(x) if isinstance(x := conventions.q_format, str) else x
    stored = "k" if case.shares_kv else "kv"
    if case.capture:
        captured.fill(raw, case.capture)
    elif format:
        for name in stored:
            format_values.spread_magnitudes(raw, name, format)
    PATTERNS[case.pattern](raw)

    if q_format and case.packed:  # The kernel gets no padding, so that must not move a scale that rows share.
        queries = raw.rows.new_tensor([queries for queries, _ in case.sequences])
        raw.q = raw.q * (raw.rows < queries[:, None])[:, None, :, None]
    tensors = _operand(raw, "q", q_format)
    for name in stored:
        if shared := shared_keys(case):
            prefix = getattr(raw, name)[:, :, case.extra_keys :][:, :, :shared]
            prefix[1:] = prefix[:1]
        tensors |= _operand(raw, name, format)
    for name, declared in TENSOR_FIELDS.items():
        if declared.values and declared.used(case):
            tensors[name] = declared.values(raw, declared.form(case)[0])
    if case.backward:
        tensors["dout"] = raw.normal("dout", (*raw.q.shape[:3], case.head_dim_v)).to(tensors["q"].dtype)
    del raw
    if q_format:
        tensors["q"] = format_values.away_from_ties(tensors["q"], q_format)
        tensors["quantized_q"] = format_values.round_trip(q_format, tensors["q"]).contiguous()
    if format:
        as_packed = _assemble(case, tensors, conventions)
        for name in stored:
            tensors |= {f"{name}_source": tensors[name], name: _unpacked(case, as_packed, name, format)}
    return _assemble(case, tensors, conventions)


def outline(case: Case, device: str, conventions: Conventions = USUAL) -> Problem:
    """Returns a problem with the case's shapes and dtypes, and no memory behind them."""
    rows, keys = (case.batch, case.heads_q, case.seqlen_q), (case.batch, case.heads_kv, case.all_keys)
    shapes = {"q": (*rows, case.head_dim), "k": (*keys, case.head_dim), "v": (*keys, case.head_dim_v)}
    if case.kv_format:
        shapes |= {f"{name}_source": shapes[name] for name in "kv"}
    if case.backward:
        shapes["dout"] = (*rows, case.head_dim_v)
    forms: dict[str, Form] = {name: (shape, operand_dtype(case, "out")) for name, shape in shapes.items()}
    forms |= {name: declared.form(case) for name, declared in TENSOR_FIELDS.items() if declared.used(case)}
    ones = {name: torch.ones((), dtype=dtype, device=device).expand(n) for name, (n, dtype) in forms.items()}
    return _assemble(case, ones, conventions)


def _kv_format(case: Case, conventions: Conventions) -> KVFormat | None:
    if case.kv_format != "own":
        return KVFormat.named(case.kv_format) if case.kv_format else None
    if conventions.own_format is None:
        raise UsageError('a case with kv_format = "own" needs your KVFormat. Pass it as kv_format.')
    return conventions.own_format


def _operand(raw: RawInputs, name: str, format: KVFormat | None) -> dict[str, Tensor]:
    """q, k or v in the output's dtype, with its scale if the case's dtype has one."""
    case, x, dtype, scales = raw.case, getattr(raw, name), operand_dtype(raw.case, "out"), {}
    if dtype == torch.float16:
        x = x.clamp(-_FP16_LARGEST, _FP16_LARGEST)
    # A captured cache stays as it was, if it needs no change to be exact in 16 bits.
    if format and not (case.capture and torch.equal(format_values.round_trip(format, x.to(dtype)), x)):
        x = format_values.with_short_scales(x, format, dtype)
    if name in DTYPES[case.dtype].quantized:
        x, scale = extras.quantized(raw, name, x, min(case.heads_kv, x.shape[1]))
        scales[f"{name}_scale"] = scale.expand(-1, case.heads_kv)
    return scales | {name: x.to(dtype).expand(-1, case.heads_q if name == "q" else case.heads_kv, -1, -1)}


def _unpacked(case: Case, problem: Problem, name: str, format: KVFormat) -> Tensor:
    """k or v as it comes back from the kernel's own pools, in which a scale may span a page or more."""
    x = getattr(problem, name)
    parts: list[Tensor] = []
    for pool in pools_of(case, problem):
        stored = pool.store(x, name, case.spare, x.dtype)
        parts.insert(
            0, pool.rows.load(format_values.round_trip(format, stored) if stored.numel() else stored)
        )
    exact = torch.cat(parts, 2).contiguous()
    if not exact.isfinite().all():
        raise UsageError(f"the format {type(format).__name__} unpacks finite values as NaN or infinity.")
    return narrow if torch.equal((narrow := exact.to(x.dtype)).float(), exact) else exact


def _nan_index(case: Case, shape: torch.Size) -> tuple[int, ...]:
    """The element that holds the NaN. Stored ids depend on these places: add one, and never change one."""
    match case.nan_at:
        case "first":
            return (0,) * len(shape)
        case "last":
            return tuple(size - 1 for size in shape)
        case "random":
            return tuple(noise.key_of(case.seed, f"nan {axis}") % size for axis, size in enumerate(shape))
    batch, heads, length, dim = shape
    return batch - 1, heads - 1, (length * 2 // 3 + case.seed) % length, dim // 3


def _assemble(case: Case, tensors: dict[str, Any], conventions: Conventions) -> Problem:
    if case.shares_kv:
        of_k = {name[1:]: x for name, x in tensors.items() if name in ("k", "k_scale")}
        tensors = tensors | {f"v{suffix}": x for suffix, x in of_k.items()}
    nan = (case.nan, _nan_index(case, tensors[case.nan].shape)) if case.nan else None
    options: dict[str, Any] = {name: getattr(case, name) for name in OPTIONS} | {"scale": case.softmax_scale}
    in_fp8 = bool(DTYPES[case.dtype].quantized)
    problem = Problem(
        **tensors | options,
        infinite_sinks=case.inf_sinks,
        sequences=[(rows, case.extra_keys + keys) for rows, keys in case.sequences] if case.lengths else None,
        extra_keys=case.extra_keys,
        kv_format=_kv_format(case, conventions),
        quantized={name: operand_dtype(case, name) for name in DTYPES[case.dtype].quantized} or None,
        hopper_fp8=in_fp8 and not conventions.blackwell_fp8 and has_narrow_fp8_sums(tensors["q"].device),
        nan=nan,
        lse_sink=conventions.lse_sink,
        empty_lse=conventions.empty_lse,
    )
    return replace(problem, v=problem.k[..., : case.head_dim_v].contiguous()) if case.v_in_k else problem
