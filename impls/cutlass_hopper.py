"""CUTLASS's CuTe DSL example of FMHA for Hopper."""

import math
from typing import Any

import torch
from torch import Tensor

import difftest

from . import cutlass_examples, masks

_EXAMPLE = "cute/hopper/kernel/attention/fmha.py"
_INIT = ("qk_acc_dtype", "pv_acc_dtype", "mma_tiler", "is_persistent", "mask_type")
_CALL = (
    *("q", "k", "v", "o", "lse", "scale_softmax_log2", "scale_softmax", "scale_output"),
    *("window_size_left", "window_size_right", "stream"),
)
_TILE_M = 64
_compiled: dict[tuple[object, ...], Any] = {}


def _probe(device: str) -> str:
    version = cutlass_examples.version(_EXAMPLE)
    kernel = cutlass_examples.load(_EXAMPLE).HopperFusedMultiHeadAttentionForward
    cutlass_examples.check_signature(kernel.__init__, _INIT)
    cutlass_examples.check_signature(kernel.__call__, _CALL)
    return version


def _supports(case: difftest.Case) -> str | None:
    # The example's `can_implement` refuses these.
    if case.window and (
        case.window[0] >= case.seqlen_k - 1 or (not case.causal and case.window[1] >= case.seqlen_q - 1)
    ):
        return "needs a window that is narrower than the sequence"
    return cutlass_examples.declines(case)


@difftest.implementation(
    dtypes=("bf16", "fp16", "fp8"),
    head_dims=(32, 64, 128, 256),
    arch="sm_90a",
    supports=_supports,
    probe=_probe,
    known_failures="../cases/known.toml",
)
def cutlass_hopper(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    import cutlass
    from cuda.bindings.driver import CUstream

    example = cutlass_examples.load(_EXAMPLE)
    batch, heads_q, seqlen_q, head_dim = q.shape
    # At head dim 256, 128 keys do not fit in shared memory.
    tile_n = 64 if head_dim == 256 else 128
    mask, *sides = cutlass_examples.mask_arguments(
        example, k.shape[2] % tile_n != 0, causal, window, top_left
    )
    dtype = q.dtype if q_scale is None else torch.bfloat16
    out = q.new_empty(batch, seqlen_q, heads_q, head_dim, dtype=dtype).transpose(1, 2)
    lse = q.new_empty(batch, heads_q, seqlen_q, dtype=torch.float32)
    scale *= cutlass_examples.number(q_scale) * cutlass_examples.number(k_scale)
    if q_scale is not None:
        # In FP8 it needs V transposed, in rows of whole 16 bytes.
        columns = v.new_empty(*v.shape[:2], head_dim, -(-v.shape[2] // 16) * 16)
        v = columns[..., : v.shape[2]].mT.copy_(v)

    # As (S, D, heads in a group, KV heads, B), over the same memory
    views = [x.unflatten(1, (k.shape[1], -1)).permute(3, 4, 2, 1, 0) for x in (q, k, v, out, lse[..., None])]
    arguments = (
        *(cutlass_examples.to_cute(x, int(x is not views[2] or q_scale is None)) for x in views),
        *(scale * math.log2(math.e), scale, cutlass_examples.number(v_scale)),
        *(None if side is None else cutlass.Int32(side) for side in sides),
        CUstream(torch.cuda.current_stream().cuda_stream),
    )
    # A stride of 0 is compiled in, and every other stride is an argument. A view may give one to a size of 1.
    key = (
        q.dtype,
        head_dim,
        mask,
        *(side is None for side in sides),
        *(n == 0 for x in views for n in x.stride()),
    )
    if key not in _compiled:
        kernel = example.HopperFusedMultiHeadAttentionForward(
            cutlass.Float32, cutlass.Float32, (_TILE_M, tile_n, head_dim), False, mask
        )
        _compiled[key] = cutlass_examples.kernels(_EXAMPLE).compile((_EXAMPLE, key), kernel, *arguments)
    difftest.report_backend(f"HopperFusedMultiHeadAttentionForward, {_TILE_M} x {tile_n}, {mask.name}")
    with difftest.timed():
        _compiled[key](*arguments)
    return out, lse
