"""A user's call as the fields of a case, and the tensors from which that case replays it."""

from typing import Any

import torch
from torch import Tensor

from ...inputs.from_call import GivenCall, lies_in
from ...inputs.named_formats import FORMATS
from ...inputs.problem import OPTIONS, Problem
from ...spec.features import MASK_LAYOUTS

HIDDEN = -1e4  # an additive mask hides a key with any value up to this


def tensors_of(problem: Problem) -> dict[str, Tensor]:
    """Returns what a capture stores, on the CPU.

    That is dense `q`, `k` and `v`, and any of `sinks`, `mask`, `alibi_slopes`, `lengths` (each sequence's
    queries and keys), `indices` and `topk_length`. The names of a second pool's start with `extra_`.
    """
    extra, found = problem.extra_keys, {"q": problem.q, "sinks": problem.sinks}
    for name, x in (("k", problem.k), ("v", problem.v)):
        found |= {name: x[:, :, extra:], f"extra_{name}": x[:, :, :extra] if extra else None}
    if problem.mask is not None:
        found["mask"] = _as_logits(problem.mask)
    if problem.alibi_slopes is not None:
        found["alibi_slopes"] = problem.alibi_slopes.float().expand(len(problem.q), -1)
    if _is_ragged(problem):
        found["lengths"] = torch.tensor([(rows, keys - extra) for rows, keys in problem.lengths]).int()
    for pool in ("", "extra_"):
        if (indices := getattr(problem, f"{pool}indices")) is None:
            continue
        slots, lengths = indices.shape[-1], getattr(problem, f"{pool}topk_length")
        lengths = indices.new_full(indices.shape[:2], slots) if lengths is None else lengths
        counted = torch.arange(slots, device=indices.device) < lengths[..., None]
        found |= {f"{pool}indices": indices.where(counted, -1), f"{pool}topk_length": lengths}
    return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in found.items() if x is not None}


def fields_of(call: GivenCall, keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns all the fields but `dtype` and `capture`. `keywords` are the call's, without those of None."""
    problem, q = call.problem, call.buffers["q"]
    (batch, heads_q, rows, head_dim), (_, heads_kv, keys, head_dim_v) = problem.q.shape, problem.v.shape
    keys -= problem.extra_keys
    default = abs(problem.scale * head_dim**0.5 - 1) < 1e-12
    fields: dict[str, Any] = {
        **{"batch": batch, "heads_q": heads_q, "seqlen_q": rows, "head_dim": head_dim},
        **{"heads_kv": heads_kv, "seqlen_k": keys, "head_dim_v": head_dim_v},
        **{name: getattr(problem, name) for name in OPTIONS},
        "scale": None if default else problem.scale,
        # With equal lengths the two alignments are one, and more kernels take bottom-right.
        "top_left": problem.top_left and any(queries != keys for queries, keys in problem.lengths),
        "sinks": problem.sinks is not None,
        "inf_sinks": problem.infinite_sinks,
        "layout": "bshd" if heads_q > 1 and q.stride(1) < q.stride(2) else "bhsd",
    }
    if (slopes := problem.alibi_slopes) is not None:
        fields |= {"alibi": True, "seed": slopes.dim() - 1}  # The seed picks their shape.
    if (mask := problem.mask) is not None:
        shared = tuple(axis for axis in range(3) if mask.shape[axis] == 1)
        layouts = [name for name, axes in MASK_LAYOUTS.items() if set(axes) <= set(shared)]
        layout = max(layouts, key=lambda name: len(MASK_LAYOUTS[name]))
        kind = "bool" if mask.dtype == torch.bool else "same"
        fields |= {"mask": "captured", "mask_dtype": kind, "mask_layout": layout}
    return fields | _storage(call, keywords) | _topk(call)


def _storage(call: GivenCall, keywords: dict[str, Any]) -> dict[str, Any]:
    problem, k, v = call.problem, call.buffers["k"], call.buffers["v"]
    fields: dict[str, Any] = {
        "lengths": "captured" if _is_ragged(problem) else None,
        "packed": "cu_seqlens_q" in keywords,
        "k_is_v" if k.shape == v.shape else "v_in_k": lies_in(v, k),
    }
    # With physical indices, only its shape tells a pool of pages from a cache with a row for each sequence.
    pool = "cu_seqlens_k" not in keywords and len(k) != len(problem.q)
    if pool or "page_table" in keywords or problem.extra_keys:
        fields["page_size"] = max(1, k.shape[2])
    if (format := keywords.get("kv_format")) is not None:
        named = (name for name, each in FORMATS.items() if format is each)
        fields["kv_format"] = format if isinstance(format, str) else next(named, "own")
    return fields


def _topk(call: GivenCall) -> dict[str, Any]:
    problem = call.problem
    if problem.indices is None:
        return {}
    fields = {"topk": problem.indices.shape[-1], "topk_slots": "captured", "out_of_range": call.out_of_range}
    if lengths := [x for x in (problem.topk_length, problem.extra_topk_length) if x is not None]:
        queries = problem.indices.new_tensor([rows for rows, _ in problem.lengths])
        padding = torch.arange(problem.q.shape[2], device=queries.device) >= queries[:, None]
        fields["topk_length"] = "seq" if all(((x == x[:, :1]) | padding).all() for x in lengths) else "row"
    if problem.extra_indices is not None:
        fields["extra_topk"], fields["extra_seqlen_k"] = problem.extra_indices.shape[-1], problem.extra_keys
        fields["extra_page_size"] = call.buffers["extra_k"].shape[2]
    return fields


def _is_ragged(problem: Problem) -> bool:
    return set(problem.lengths) != {(problem.q.shape[2], problem.k.shape[2])}


def _as_logits(mask: Tensor) -> Tensor:
    """Returns an additive float32 mask that hides with -inf. Models hide with any large negative number."""
    hidden = ~mask if mask.dtype == torch.bool else mask <= HIDDEN
    logits = torch.zeros_like(hidden) if mask.dtype == torch.bool else mask
    return logits.float().masked_fill(hidden, -torch.inf)
