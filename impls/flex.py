"""torch's FlexAttention, compiled. Uncompiled it is plain torch, and not the kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import difftest

from . import masks, needs

_MOST_DECODE_ROWS = 512  # With torch 2.11 these compile in 30 s, and 2,048 had not after 600 s.


def _probe(device: str) -> str:
    needs.module("triton", "pip install triton")
    return needs.torch_version(device)


def _supports(case: difftest.Case) -> str | None:
    dims = (case.head_dim, case.head_dim_v)
    if min(dims) < 16 or max(dims) > 256:
        return "takes head dims from 16 to 256"
    # With a block mask, such a tile is refused at once.
    has_block_mask = case.causal or case.window or case.topk or (case.mask and case.mask_dtype == "bool")
    decodes = case.seqlen_q < 128 and case.group.bit_count() == 1
    if decodes and not has_block_mask and case.seqlen_q * case.group > _MOST_DECODE_ROWS:
        return f"decodes a GQA group in one tile, which above {_MOST_DECODE_ROWS} rows may never compile"
    return None


@functools.cache
def _compiled() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    # Static shapes make the kernel depend on the case alone, and not on the cases before it.
    # With `fullgraph`, a failure to compile raises, where it would otherwise fall back.
    # The small kernels around it need no tuning, which would compile each of them several times.
    return torch.compile(
        flex_attention, dynamic=False, fullgraph=True, options={"triton.autotune_pointwise": False}
    )


@difftest.implementation(
    dtypes=("bf16", "fp16", "fp32"),
    devices="cuda",
    backward=True,
    supports=_supports,
    probe=_probe,
    known_failures="../cases/known.toml",
)
def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    softcap: float | None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

    block_mask = score_mod = None
    bias = mask if mask is not None and mask.is_floating_point() else None
    if indices is not None or (mask is not None and bias is None):
        flags = masks.merged(
            mask if bias is None else None, masks.visible(q, k, causal, window, top_left, indices)
        )
        assert flags is not None
        whole = flags.expand(*q.shape[:3], k.shape[2])

        def listed(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return whole[batch, head, row, key]

        block_mask = create_block_mask(
            listed, q.shape[0], q.shape[1], q.shape[2], k.shape[2], device=q.device
        )
    elif causal or window:
        # As tensors, so that another window needs no other kernel.
        low, high = (
            torch.tensor(n, device=q.device)
            for n in masks.band(q.shape[2], k.shape[2], causal, window, top_left)
        )

        def seen(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return (key >= row + low) & (key <= row + high)

        block_mask = create_block_mask(seen, None, None, q.shape[2], k.shape[2], device=q.device)
    slopes = None if alibi_slopes is None else alibi_slopes.expand(q.shape[:2]).contiguous()
    shift = k.shape[2] - q.shape[2]
    if softcap or bias is not None or slopes is not None:

        def score_mod(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            score = torch.tanh(score / softcap) * softcap if softcap else score
            if slopes is not None:
                score = score - slopes[batch, head] * (row + shift - key).abs()
            return score if bias is None else score + bias[batch, head, row, key]

    attend = _compiled()
    difftest.report_backend("flex_attention, compiled by Inductor")
    with (
        torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20),
        difftest.timed(),
    ):
        out, aux = attend(
            q, k, v, score_mod, block_mask, scale, q.shape[1] != k.shape[1], return_aux=AuxRequest(lse=True)
        )
    return out, aux.lse
