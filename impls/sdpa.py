"""The four backends of torch's scaled_dot_product_attention.

The fused ones are called through their aten operators. That pins the backend, and is the only way to
get the LSE. torch's own `can_use_*` functions say which cases each takes.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import difftest

from . import masks, needs
from .eager import fits

aten = torch.ops.aten
ALL_DTYPES = ("bf16", "fp16", "fp32")


def _mask_arguments(
    q: Tensor, k: Tensor, causal: bool, window: masks.Window, top_left: bool
) -> tuple[Tensor | None, bool]:
    """(attn_mask, is_causal). `is_causal` aligns top-left, so every other mask is an additive one."""
    if causal and window is None and (top_left or q.shape[2] == k.shape[2]):
        return None, True
    if (seen := masks.visible(q, k, causal, window, top_left)) is None:
        return None, False
    # Rows start on 16-byte boundaries, as scaled_dot_product_attention also arranges.
    bias = q.new_zeros(q.shape[2], -(-k.shape[2] // 8) * 8)[:, : k.shape[2]]
    return bias.masked_fill_(~seen, -torch.inf).expand(*q.shape[:2], -1, -1), False


def _require(
    can_use: Callable[..., bool], q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool
) -> None:
    if q.shape[3] % 8 or v.shape[3] % 8:
        raise NotImplementedError("the operator needs head dims that are multiples of 8")
    parameters = cuda.SDPAParams(q, k, v, bias, 0.0, is_causal, q.shape[1] != k.shape[1])
    if not can_use(parameters):
        # torch gives its own reason only on stderr, so name what it usually is.
        shared = ", shared KV heads" * (q.shape[1] != k.shape[1])
        short = ", one key" * (k.shape[2] == 1)
        raise NotImplementedError(
            f"{can_use.__name__} is false for {q.dtype}, head dim {q.shape[3]}{shared}{short}"
        )


def _announce(operator: str, bias: Tensor | None) -> None:
    difftest.report_backend(f"aten.{operator}" + ("" if bias is None else ", with an additive mask"))


@difftest.implementation(dtypes=ALL_DTYPES, supports=fits, probe=needs.torch_version)
def math(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, top_left: bool, window: masks.Window
) -> Tensor:
    bias, is_causal = _mask_arguments(q, k, causal, window, top_left)
    _announce("_scaled_dot_product_attention_math", bias)
    with sdpa_kernel(SDPBackend.MATH), difftest.timed():
        return scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, scale=scale, enable_gqa=True)


@difftest.implementation(dtypes=ALL_DTYPES, probe=needs.torch_version)
def flash(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, top_left: bool, window: masks.Window
) -> tuple[Tensor, Tensor]:
    if q.shape[3] != v.shape[3]:
        raise NotImplementedError("needs Dv equal to D")
    seqlen_q, seqlen_k = q.shape[2], k.shape[2]
    band = masks.band(seqlen_q, seqlen_k, causal, window, top_left)
    if not q.is_cuda:
        bias, is_causal = _mask_arguments(q, k, causal, window, top_left)
        _announce("_scaled_dot_product_flash_attention_for_cpu", bias)
        with difftest.timed():
            out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
                q, k, v, is_causal=is_causal, attn_mask=bias, scale=scale
            )
        return out, masks.empty_rows_to_minus_inf(lse, 0, seqlen_k, *band)

    # This operator is FlashAttention 2: (B, S, H, D), masks aligned bottom-right, and no additive mask.
    if top_left and seqlen_q != seqlen_k:
        raise NotImplementedError("aligns masks bottom-right only")
    _require(cuda.can_use_flash_attention, q, k, v, None, False)
    _announce("_flash_attention_forward", None)
    left, right = window or (None, None)
    with difftest.timed():
        out, lse, *_ = aten._flash_attention_forward(
            *(x.transpose(1, 2) for x in (q, k, v)),
            *(None, None, seqlen_q, seqlen_k, 0.0, causal, False),
            scale=scale,
            window_size_left=left,
            window_size_right=right,
        )
    return out.transpose(1, 2), masks.empty_rows_to_minus_inf(lse, torch.inf, seqlen_k, *band)


@difftest.implementation(dtypes=ALL_DTYPES, devices="cuda", probe=needs.torch_version)
def efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    bias, is_causal = _mask_arguments(q, k, causal, window, top_left)
    _require(cuda.can_use_efficient_attention, q, k, v, bias, is_causal)
    _announce("_scaled_dot_product_efficient_attention", bias)
    with difftest.timed():
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            q, k, v, bias, return_lse, 0.0, is_causal, scale=scale
        )
    if not return_lse:
        return out, None
    band = masks.band(q.shape[2], k.shape[2], causal, window, top_left)
    # Its LSE is padded to a multiple of 32 rows.
    return out, masks.empty_rows_to_minus_inf(lse[..., : q.shape[2]], 0, k.shape[2], *band)


# Its decode kernel merges the LSE in no fixed order: with 64 heads over 600 keys, the last bit varies.
@difftest.implementation(devices="cuda", deterministic=False, probe=needs.torch_version)
def cudnn(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, top_left: bool, window: masks.Window
) -> tuple[Tensor, Tensor]:
    bias, is_causal = _mask_arguments(q, k, causal, window, top_left)
    _require(cuda.can_use_cudnn_attention, q, k, v, bias, is_causal)
    _announce(f"_scaled_dot_product_cudnn_attention (cuDNN {torch.backends.cudnn.version()})", bias)
    with difftest.timed():
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            q, k, v, bias, True, 0.0, is_causal, scale=scale
        )
    return out, lse.view(q.shape[:3])
