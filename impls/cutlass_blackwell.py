"""CUTLASS's CuTe DSL example of FMHA for Blackwell."""

import math
from typing import Any

import torch
from torch import Tensor

import difftest

from . import cutlass_examples, masks

_EXAMPLE = "cute/blackwell/kernel/attention/fmha/fmha.py"
_INIT = (
    *("qk_acc_dtype", "pv_acc_dtype", "mma_tiler", "head_dim", "is_persistent", "mask_type"),
    *("enable_ex2_emulation", "enable_skip_correction"),
)
_CALL = (
    *("q_tensor", "k_tensor", "v_tensor", "o_tensor", "problem_size", "cum_seqlen_q", "cum_seqlen_k"),
    *("lse_tensor", "sink_tensor", "scale_softmax_log2", "scale_softmax", "scale_output"),
    *("skip_softmax_threshold_log2", "window_size_left", "window_size_right", "skip_softmax_count"),
    *("total_softmax_count", "stream", "use_pdl"),
)
_TILE = 128
_compiled: dict[tuple[object, ...], Any] = {}


def _probe(device: str) -> str:
    version = cutlass_examples.version(_EXAMPLE)
    kernel = cutlass_examples.load(_EXAMPLE).BlackwellFusedMultiHeadAttentionForward
    cutlass_examples.check_signature(kernel.__init__, _INIT)
    cutlass_examples.check_signature(kernel.__call__, _CALL)
    return version


@difftest.implementation(
    arch="sm_100a",
    dtypes=("bf16", "fp16", "fp8"),
    head_dims=(32, 64, 128),
    layout="bshd",
    contiguous=True,
    lse_base=2,
    supports=cutlass_examples.declines,
    probe=_probe,
    known_failures="../cases/known.toml",
)
def cutlass_blackwell(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    import cutlass
    from cuda.bindings.driver import CUstream

    example = cutlass_examples.load(_EXAMPLE)
    packed = cu_seqlens_q is not None
    q, k, v = (x[None] if packed else x for x in (q, k, v))
    (batch, rows, heads_q, head_dim), (keys, heads_kv) = q.shape, k.shape[1:3]
    sizes = (batch, rows, rows, keys)
    if cu_seqlens_q is not None:
        sizes = (len(cu_seqlens_q) - 1, max_seqlen_q, rows, max_seqlen_k)
    mask, *sides = cutlass_examples.mask_arguments(
        example, packed or keys % _TILE != 0, causal, window, top_left
    )
    out = q.new_empty(q.shape, dtype=q.dtype if q_scale is None else torch.bfloat16)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    scale *= cutlass_examples.number(q_scale) * cutlass_examples.number(k_scale)

    def view(x: Tensor | None) -> Any:
        """Heads become (KV heads, heads in a group). The kernel takes every tensor to be dense."""
        if x is None:
            return None
        x = x.unflatten(2, (heads_kv, -1)) if x.dim() > 1 else x
        return cutlass_examples.to_cute(x, x.dim() - 1)

    arguments = (
        *map(view, (q, k, v, out)),
        (*sizes, heads_q, heads_kv, head_dim, head_dim),
        *map(view, (cu_seqlens_q, cu_seqlens_k, lse, sinks)),
        *(scale * math.log2(math.e), scale, cutlass_examples.number(v_scale), None),
        *(None if side is None else cutlass.Int32(side) for side in sides),
        *(None, None, CUstream(torch.cuda.current_stream().cuda_stream), False),
    )
    key = (q.dtype, head_dim, mask, packed, *(x is None for x in (*sides, sinks)))
    if key not in _compiled:
        kernel = example.BlackwellFusedMultiHeadAttentionForward(
            cutlass.Float32,
            cutlass.Float32,
            (_TILE, _TILE),
            head_dim,
            is_persistent=True,
            mask_type=mask,
            enable_ex2_emulation=False,
            enable_skip_correction=True,
            use_tma_store=not packed,  # TMA would store a partial tile over the next sequence.
        )
        _compiled[key] = cutlass_examples.kernels(_EXAMPLE).compile(
            (_EXAMPLE, key), kernel, *arguments, options="--opt-level=2"
        )
    difftest.report_backend(f"BlackwellFusedMultiHeadAttentionForward, persistent, lazy rescale, {mask.name}")
    _compiled[key](*arguments)
    return (out[0], lse[0].mT) if packed else (out, lse.mT)
