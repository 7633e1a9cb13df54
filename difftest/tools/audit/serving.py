"""A kernel in torch with every serving and training feature, and switches as in tiled.py.

Its masks and biases are the oracle's (oracle/logits.py). Its paging and head mapping are its own.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .backward import Saved, backward
from .forward import forward
from .sequences import Options
from .tiled import LOG2E, Window

_SLOTS = 64  # the indices that are gathered at once


def _first(x: Tensor, axis: int) -> Tensor:
    return x.narrow(axis, 0, 1).expand_as(x)


def _additive(mask: Tensor) -> Tensor:
    return torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask.float()


def _dense_rows(mask: Tensor) -> Tensor:
    return mask.as_strided(mask.shape, (*mask.stride()[:2], mask.shape[3], 1)) if mask.stride(2) else mask


def _read_as_bf16(mask: Tensor) -> Tensor:
    if mask.dtype != torch.float32 or mask.stride(3) != 1:
        return mask
    halves = torch.empty(0, dtype=torch.bfloat16, device=mask.device).set_(mask.untyped_storage())
    return halves.as_strided(mask.shape, mask.stride(), 2 * int(mask.storage_offset()))


# Faults that only misread keywords: which ones, and what is read in place of each, from its value and all the
# keywords. A name that starts with "backward_" leaves the forward pass right.
_MISREAD: dict[str, tuple[str, Callable[[Any, dict[str, Any]], Any]]] = {
    "mask_tensor_ignored": ("mask", lambda x, _: None),
    "boolean_mask_inverted": ("mask", lambda x, _: ~x if x.dtype == torch.bool else x),
    "boolean_mask_added": ("mask", lambda x, _: x.float()),
    "mask_of_first_entry": ("mask", lambda x, _: _first(x, 0)),
    "mask_of_first_head": ("mask", lambda x, _: _first(x, 1)),
    "mask_rows_assumed_dense": ("mask", lambda x, _: _dense_rows(x)),
    "mask_replaces_causal": ("causal", lambda x, given: x and given["mask"] is None),
    "masked_rows_average": ("mask", lambda x, _: _additive(x).clamp(min=-1e30)),
    "mask_scaled": ("mask", lambda x, given: _additive(x) * abs(given["scale"])),
    "mask_without_log2e": ("mask", lambda x, _: _additive(x) * (1 / LOG2E)),
    "fp32_mask_read_as_bf16": ("mask", lambda x, _: _read_as_bf16(x)),
    "alibi_ignored": ("alibi_slopes", lambda x, _: None),
    "alibi_scaled": ("alibi_slopes", lambda x, given: x * abs(given["scale"])),
    "alibi_without_log2e": ("alibi_slopes", lambda x, _: x / LOG2E),
    "slopes_of_first_head": ("alibi_slopes", lambda x, _: _first(x, -1)),
    "slopes_of_first_entry": ("alibi_slopes", lambda x, _: _first(x, 0) if x.dim() == 2 else x),
    "minus_one_is_first_key": ("indices", lambda x, _: x.clamp(min=0)),
    "stops_at_minus_one": ("indices", lambda x, _: x.where(x.cummin(-1).values >= 0, -1)),
    "key_zero_is_unused": ("indices", lambda x, _: x.where(x > 0, -1)),
    "last_slots_dropped": ("indices", lambda x, _: x[..., : max(1, x.shape[2] // _SLOTS) * _SLOTS]),
    "indices_of_first_entry": ("indices", lambda x, _: _first(x, 0)),
    "indices_of_first_row": ("indices", lambda x, _: _first(x, 1)),
    "topk_drops_window": ("window", lambda x, given: x if given["indices"] is None else None),
    "k_scale_ignored": ("k_scale", lambda x, _: None),
    "v_scale_ignored": ("v_scale", lambda x, _: None),
    "v_takes_k_scale": ("v_scale", lambda x, given: given["k_scale"]),
    "scales_of_first_entry": ("q_scale k_scale v_scale", lambda x, _: _first(x, 0)),
    "scales_in_powers_of_two": ("q_scale k_scale v_scale", lambda x, _: x.log2().round().exp2()),
    "backward_ignores_causal": ("causal", lambda x, _: False),
    "backward_ignores_window": ("window", lambda x, _: None),
    "backward_ignores_alibi": ("alibi_slopes", lambda x, _: None),
    "backward_ignores_mask_tensor": ("mask", lambda x, _: None),
}


def _misread(options: Options, in_backward: bool) -> Options:
    """The options after the faults of `_MISREAD` that begin in this pass."""
    given = dict(options.given)
    for name, (keywords, change) in _MISREAD.items():
        if options.on(name) and name.startswith("backward_") == in_backward:
            given |= {key: change(given[key], given) for key in keywords.split() if given[key] is not None}
    return replace(options, given=given)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = forward(options, q, k, v, sinks)
        ctx.options = _misread(options, in_backward=True)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *backward(ctx.options, Saved(*ctx.saved_tensors), gradients[0])


def kernel(*switches: str, tile_n: int = 128) -> Callable[..., Any]:
    on = frozenset(switches).__contains__

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool,
        top_left: bool = False,
        window: Window = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        page_table: Tensor | None = None,
        seqlens_k: Tensor | None = None,
        num_splits: int | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        fits = k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1] and not q.shape[-3] % k.shape[-3]
        fits &= cu_seqlens_q is not None or page_table is not None or len(q) == len(k)
        if not (fits or on("shapes_unchecked")):
            raise ValueError(f"q of {q.shape}, k of {k.shape} and v of {v.shape} do not fit together")
        given: dict[str, Any] = {"scale": scale, "causal": causal, "top_left": top_left, "window": window}
        given |= {"softcap": softcap, "alibi_slopes": alibi_slopes, "mask": mask, "indices": indices}
        given |= {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        options = Options(
            on, tile_n, scale, given, cu_seqlens_q, cu_seqlens_k, page_table, seqlens_k, num_splits
        )
        return _Attention.apply(_misread(options, in_backward=False), q, k, v, sinks)

    return attention
