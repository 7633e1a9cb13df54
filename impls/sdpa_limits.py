"""The cases that each of SDPA's fused backends takes. torch's `can_use_*` functions have the last word."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.backends import cuda

from difftest import Case

from . import needs

CanUse = Callable[..., bool]
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_device = "cpu"


def probe(device: str) -> str:
    global _device
    _device = device
    return needs.torch_version(device)


def _refusal(
    can_use: CanUse, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, is_causal: bool = False
) -> str | None:
    if q.shape[-1] % 8 or v.shape[-1] % 8:
        return "the operator needs head dims that are multiples of 8"
    q, k, v = (x if x.dim() == 4 else x[None] for x in (q, k, v))
    if can_use(cuda.SDPAParams(q, k, v, bias, 0.0, is_causal, q.shape[1] != k.shape[1])):
        return None
    # torch gives its own reason only on stderr, so name what it usually is.
    shared = ", shared KV heads" * (q.shape[1] != k.shape[1])
    short = ", one key" * (k.shape[2] == 1)
    return f"{can_use.__name__} is false for {q.dtype}, head dim {q.shape[3]}{shared}{short}"


def require(can_use: CanUse, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool) -> None:
    if reason := _refusal(can_use, q, k, v, bias, is_causal):
        raise NotImplementedError(reason)


@cache
def _refusal_of_shape(
    can_use: CanUse, dtype: str, dims: tuple[int, int], group: int, keys: int
) -> str | None:
    shapes = (group, 2, dims[0]), (1, keys, dims[0]), (1, keys, dims[1])
    q, k, v = (torch.empty(shape, dtype=_DTYPES[dtype], device="cuda") for shape in shapes)
    return _refusal(can_use, q, k, v)


def _torch_declines(can_use: CanUse, case: Case) -> str | None:
    """What torch says of a tiny call like this one, so that `auto` knows it before the call."""
    if _device != "cuda" or case.misshape:
        return None
    keys = 1 if case.seqlen_k == 1 and not case.packed else 2
    return _refusal_of_shape(can_use, case.dtype, (case.head_dim, case.head_dim_v), min(case.group, 2), keys)


def flash(case: Case) -> str | None:
    if case.head_dim != case.head_dim_v:
        return "needs Dv equal to D"
    if _device != "cuda":
        return "takes no packed sequences on a CPU" if case.packed else None
    if case.mask or case.topk:
        return "takes no mask on a GPU"
    if case.top_left and (case.packed or case.seqlen_q != case.seqlen_k):
        return "aligns masks bottom-right only"
    return _torch_declines(cuda.can_use_flash_attention, case)


def efficient(case: Case) -> str | None:
    if case.packed and case.window:
        return "takes no window for packed sequences"
    if case.mask and case.mask_dtype == "fp32" and case.dtype != "fp32":
        return "needs a mask in the dtype of q"
    return _torch_declines(cuda.can_use_efficient_attention, case)


def cudnn(case: Case) -> str | None:
    if case.packed:
        if case.batch > 1 and max(queries for queries, _ in case.sequences) == 1:
            return "can hang the GPU on several packed sequences of one query"
        if case.backward or not all(map(all, case.sequences)):
            return "gives wrong results for packed sequences that are empty or need gradients"
        if case.window or (case.causal and not case.top_left):
            return "takes only a top-left causal mask for packed sequences"
        if case.layout != "bshd":
            return "needs packed sequences in the order (tokens, heads, head dim)"
    return _torch_declines(cuda.can_use_cudnn_attention, case)
