"""A kernel in torch with every serving and training feature, and switches as in tiled.py.

It shares no masks, paging or head mapping with the oracle or the inputs, since a shared mistake would pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backward import Saved, backward
from .forward import forward
from .sequences import Options
from .tiled import Window


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = forward(options, q, k, v, sinks)
        ctx.options = options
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
        descales = (
            None if q_scale is None or k_scale is None or v_scale is None else (q_scale, k_scale, v_scale)
        )
        options = Options(
            *(on, tile_n, scale, causal, top_left, window, softcap, mask, indices),
            *(cu_seqlens_q, cu_seqlens_k, page_table, seqlens_k, num_splits, descales),
        )
        return _Attention.apply(options, q, k, v, sinks)

    return attention
