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


@difftest.implementation(head_dims=(32, 64, 128, 256), cute_arch="sm_90a", supports=_supports, probe=_probe)
def cutlass_hopper(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, top_left: bool, window: masks.Window
) -> tuple[Tensor, Tensor]:
    import cutlass
    from cuda.bindings.driver import CUstream
    from cutlass import cute

    example = cutlass_examples.load(_EXAMPLE)
    batch, heads_q, seqlen_q, head_dim = q.shape
    # At head dim 256, 128 keys do not fit in shared memory.
    tile_n = 64 if head_dim == 256 else 128
    mask, *sides = cutlass_examples.mask_arguments(
        example, k.shape[2] % tile_n != 0, causal, window, top_left
    )
    out = q.new_empty(batch, seqlen_q, heads_q, head_dim).transpose(1, 2)
    lse = q.new_empty(batch, heads_q, seqlen_q, dtype=torch.float32)

    def view(x: Tensor) -> Any:
        """As (S, D, heads in a group, KV heads, B), over the same memory."""
        x = x.unflatten(1, (k.shape[1], -1)).permute(3, 4, 2, 1, 0)
        return cute.runtime.from_dlpack(x, assumed_align=16).mark_layout_dynamic(leading_dim=1)

    tensors = [view(x) for x in (q, k, v, out, lse[..., None])]
    arguments = (
        *tensors,
        *(scale * math.log2(math.e), scale, 1.0),
        *(None if side is None else cutlass.Int32(side) for side in sides),
        CUstream(torch.cuda.current_stream().cuda_stream),
    )
    # A stride of 0 is compiled in, and every other stride is an argument.
    key = (
        q.dtype,
        head_dim,
        mask,
        *(side is None for side in sides),
        *(n == 0 for n in (*k.stride(), *v.stride())),
    )
    if key not in _compiled:
        kernel = example.HopperFusedMultiHeadAttentionForward(
            cutlass.Float32, cutlass.Float32, (_TILE_M, tile_n, head_dim), False, mask
        )
        _compiled[key] = cute.compile(kernel, *arguments)
    difftest.report_backend(f"HopperFusedMultiHeadAttentionForward, {_TILE_M} x {tile_n}, {mask.name}")
    _compiled[key](*arguments)
    return out, lse
