"""torch's scaled_dot_product_attention, and each of its four backends.

The fused ones are called through their aten operators. That pins the backend, and is the only way to
get the LSE.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import difftest

from . import masks, needs, sdpa_limits
from .eager import fits
from .sdpa_limits import require

aten = torch.ops.aten
ALL_DTYPES = ("bf16", "fp16", "fp32")


def _mask_arguments(
    q: Tensor,
    k: Tensor,
    causal: bool,
    window: masks.Window,
    top_left: bool,
    mask: Tensor | None,
    indices: Tensor | None,
) -> tuple[Tensor | None, bool]:
    """(attn_mask, is_causal). `is_causal` aligns top-left, so every other mask is an additive one."""
    plain = mask is None and indices is None and window is None
    if causal and plain and (top_left or q.shape[2] == k.shape[2]):
        return None, True
    seen = masks.visible(q, k, causal, window, top_left, indices)
    if (bias := masks.merged(None if mask is None else masks.compact(mask), seen)) is None:
        return None, False
    if bias.dtype == torch.bool:
        bias = _aligned(q.new_zeros(bias.shape).masked_fill(~bias, -torch.inf))
    return bias.expand(*q.shape[:3], k.shape[2]), False


def _aligned(bias: Tensor) -> Tensor:
    """With rows that start on 16-byte boundaries, as scaled_dot_product_attention also arranges."""
    if bias.stride(-1) == 1 and not any(step % 8 for step in bias.stride()[:-1]):
        return bias
    part = masks.compact(bias)
    rows = part.new_zeros(*part.shape[:-1], -(-bias.shape[-1] // 8) * 8)[..., : bias.shape[-1]]
    return rows.copy_(part).expand(bias.shape)


def _without_zero_lse(lse: Tensor, bias: Tensor | None) -> Tensor:
    """These operators give an LSE of 0 to a row with no key."""
    if bias is None:
        return lse
    return lse.masked_fill(masks.compact(bias).isneginf().all(-1) & (lse == 0), -torch.inf)


def _announce(operator: str, bias: Tensor | None = None) -> None:
    difftest.report_backend(f"aten.{operator}" + ("" if bias is None else ", with an additive mask"))


def _tokens_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(-3, -2) for x in tensors]


@difftest.implementation(
    dtypes=ALL_DTYPES,
    backward=True,
    any_last_stride=True,
    supports=fits,
    probe=needs.torch_version,
    known_failures="../cases/known.toml",
)
def math(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    bias, is_causal = _mask_arguments(q, k, causal, window, top_left, mask, indices)
    _announce("_scaled_dot_product_attention_math", bias)
    with sdpa_kernel(SDPBackend.MATH), difftest.timed():
        return scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, scale=scale, enable_gqa=True)


# It takes no packed sequences, so it cannot reach the hang that `sdpa_limits.cudnn` avoids.
@difftest.implementation(
    dtypes=ALL_DTYPES,
    backward=True,
    any_last_stride=True,
    deterministic=False,  # It may choose cuDNN.
    supports=fits,  # It may choose the math backend.
    probe=needs.torch_version,
    known_failures="../cases/known.toml",
    dispatches_to={
        "MATH": "sdpa-math",
        "FLASH_ATTENTION": "sdpa-flash",
        "EFFICIENT_ATTENTION": "sdpa-efficient",
        "CUDNN_ATTENTION": "sdpa-cudnn",
    },
)
def public(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    bias, is_causal = _mask_arguments(q, k, causal, window, top_left, mask, indices)
    shared = q.shape[1] != k.shape[1]
    backend = SDPBackend(
        torch._fused_sdp_choice(q, k, v, bias, 0.0, is_causal, scale=scale, enable_gqa=shared)
    )
    release = f" (cuDNN {torch.backends.cudnn.version()})" if backend == SDPBackend.CUDNN_ATTENTION else ""
    difftest.report_backend(backend.name + release + ("" if bias is None else ", with an additive mask"))
    with difftest.timed():
        return scaled_dot_product_attention(
            q, k, v, bias, is_causal=is_causal, scale=scale, enable_gqa=shared
        )


def _flash_on_a_cpu(
    q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None, is_causal: bool
) -> tuple[Tensor, Tensor]:
    choice = torch._fused_sdp_choice(q, k, v, bias, 0.0, is_causal, enable_gqa=True)
    if choice != SDPBackend.FLASH_ATTENTION.value:
        raise NotImplementedError("scaled_dot_product_attention would not choose this kernel")
    _announce("_scaled_dot_product_flash_attention_for_cpu", bias)
    with difftest.timed():
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, is_causal=is_causal, attn_mask=bias, scale=scale
        )
    return out, _without_zero_lse(lse, bias)


@difftest.implementation(
    dtypes=ALL_DTYPES,
    backward=True,
    nondeterministic="dq",
    supports=sdpa_limits.flash,
    probe=sdpa_limits.probe,
    known_failures="../cases/known.toml",
)
def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
) -> tuple[Tensor, Tensor]:
    if not q.is_cuda:
        return _flash_on_a_cpu(
            q, k, v, scale, *_mask_arguments(q, k, causal, window, top_left, mask, indices)
        )

    # This operator is FlashAttention 2: (B, S, H, D), masks aligned bottom-right, and no additive mask.
    require(cuda.can_use_flash_attention, q, k, v, None, False)
    _announce("_flash_attention_forward")
    left, right = window or (None, None)
    longest = (q.shape[2], k.shape[2]) if cu_seqlens_q is None else (max_seqlen_q, max_seqlen_k)
    with difftest.timed():
        out, lse, *_ = aten._flash_attention_forward(
            *_tokens_first(q, k, v),
            *(cu_seqlens_q, cu_seqlens_k, *longest, 0.0, causal, False),
            scale=scale,
            window_size_left=left,
            window_size_right=right,
        )
    keys = k.shape[2] if cu_seqlens_k is None else cu_seqlens_k.diff()
    return out.transpose(-3, -2), masks.natural_lse(lse, torch.inf, keys, causal, window, False, cu_seqlens_q)


@difftest.implementation(
    dtypes=ALL_DTYPES,
    devices="cuda",
    backward=True,
    nondeterministic="dq",
    supports=sdpa_limits.efficient,
    probe=sdpa_limits.probe,
    known_failures="../cases/known.toml",
)
def efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    if max(x.stride(-3) for x in (q, k, v)) >= 2**31:
        raise NotImplementedError("refuses a head stride of 2^31 or more")
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        require(cuda.can_use_efficient_attention, q, k, v, None, False)
        _announce("_efficient_attention_forward")
        kind = 0 if not causal else 1 if top_left else 2
        with difftest.timed():
            out, lse, *_ = aten._efficient_attention_forward(
                *_tokens_first(q[None], k[None], v[None]),
                *(None, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, kind, return_lse),
                scale=scale,
            )
        if return_lse:
            entries, rows = masks.packed_rows(cu_seqlens_q, q.shape[1])
            lse = masks.natural_lse(
                lse[entries, :, rows].T, 0, cu_seqlens_k.diff(), causal, None, top_left, cu_seqlens_q
            )
        return out[0].transpose(0, 1), lse if return_lse else None

    bias, is_causal = _mask_arguments(q, k, causal, window, top_left, mask, indices)
    require(cuda.can_use_efficient_attention, q, k, v, bias, is_causal)
    bias = None if bias is None else _aligned(bias)
    _announce("_scaled_dot_product_efficient_attention", bias)
    with difftest.timed():
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            q, k, v, bias, return_lse, 0.0, is_causal, scale=scale
        )
    # Its LSE is padded to a multiple of 32 rows.
    return out, _without_zero_lse(lse[..., : q.shape[2]], bias) if return_lse else None


# Its decode kernel merges the LSE in no fixed order: with 64 heads over 600 keys, the last bit varies.
@difftest.implementation(
    devices="cuda",
    deterministic=False,
    backward=True,
    supports=sdpa_limits.cudnn,
    probe=sdpa_limits.probe,
    known_failures="../cases/known.toml",
)
def cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
) -> tuple[Tensor, Tensor]:
    release = f"(cuDNN {torch.backends.cudnn.version()})"
    if cu_seqlens_q is not None:
        require(cuda.can_use_cudnn_attention, q, k, v, None, False)
        _announce(f"_cudnn_attention_forward {release}")
        with difftest.timed():
            out, lse, *_ = aten._cudnn_attention_forward(
                *_tokens_first(q, k, v),
                *(None, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, True, 0.0, causal),
                scale=scale,
            )
        return out.transpose(0, 1), lse[..., 0].T if lse.dim() == 3 else lse

    bias, is_causal = _mask_arguments(q, k, causal, window, top_left, mask, indices)
    require(cuda.can_use_cudnn_attention, q, k, v, bias, is_causal)
    _announce(f"_scaled_dot_product_cudnn_attention {release}", bias)
    with difftest.timed():
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            q, k, v, bias, True, 0.0, is_causal, scale=scale
        )
    return out, lse.view(q.shape[:3])
