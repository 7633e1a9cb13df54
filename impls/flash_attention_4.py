"""FlashAttention 4, in CuTe DSL. It takes (B, S, H, D), and aligns masks bottom-right."""

import os
from importlib import import_module

import torch
from torch import Tensor

import difftest
from difftest import Case, Unavailable

from . import masks, needs


def fa4_version() -> str:
    remedy = "pip install 'attention-difftest[fa4]'"
    version = needs.package("flash-attn-4", remedy)
    if needs.installed("flash-attn"):
        raise Unavailable(
            "flash-attn and flash-attn-4 both own flash_attn/cute/, so its version is unknown: "
            "uninstall both, then install one of them in each environment"
        )
    needs.module("flash_attn.cute", remedy)
    return version


def _probe_fa4(device: str) -> str:
    needs.gpu(9, 10, 11)
    return fa4_version()


def fa4_declines(case: Case, major: int) -> str | None:
    d, dv = case.head_dim, case.head_dim_v
    if d % 8 or dv % 8:
        return "needs head dims that are multiples of 8"
    if case.page_size and (d % 16 or dv % 16):
        return "needs head dims that are multiples of 16 for pages"
    if case.topk and (
        major == 9 or d != 512 or case.topk % 128 or case.page_size or case.splits or case.backward
    ):
        return "takes top-k only on Blackwell, at head dim 512, in multiples of 128, in a plain forward pass"
    if (case.splits or 0) > (1 if major == 9 or d == 512 else 256):
        return "takes up to 256 splits, on Blackwell, below head dim 512"
    if case.dtype == "fp8" and (major != 10 or d == 512):
        return "takes FP8 only on Blackwell, below head dim 512"
    if case.backward and (d == 512 or (major == 9 and case.group > 1 and d != dv)):
        return "has no backward pass for these head dims"
    if major == 9:
        return "takes head dims up to 256 on Hopper" if max(d, dv) > 256 else None
    if d == dv == 512:
        plain = case.k_is_v and not (case.window or case.softcap)
        return None if plain else "takes head dim 512 only when k is v, with no window or softcap"
    if max(d, dv) > 128 and (d, dv) not in ((192, 128), (256, 256)):
        return "takes head dims up to 128, (192, 128), 256 and 512 on Blackwell"
    return None


def _fa4(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: masks.Window,
    sinks: Tensor | None,
    softcap: float | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    page_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    num_splits: int = 1,
    indices: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    interface = import_module("flash_attn.cute.interface")
    function, lengths = "flash_attn_func", {}
    if cu_seqlens_q is not None or seqlens_k is not None:
        function = "flash_attn_varlen_func"
        lengths = {
            **{"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_k": seqlens_k},
            **{"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k, "page_table": page_table},
        }
    difftest.report_backend(
        f"flash_attn.cute.{function} for sm_{interface._get_device_arch()}"
        + (", with FA_DISABLE_2CTA=1" if interface.utils._get_disable_2cta_default() else "")
    )
    out, lse = getattr(interface, function)(
        *(q, k, v),
        **lengths,
        softmax_scale=scale,
        causal=causal,
        window_size=window or (None, None),
        learnable_sink=sinks,
        softcap=softcap or 0.0,
        num_splits=num_splits,
        gather_kv_indices=indices,
        scales=None if q_scale is None else interface.TensorwiseScales(q_scale, k_scale, v_scale),
        return_lse=return_lse,
    )
    if not return_lse:
        return out, None
    # At head dim 512 it runs its MLA kernel, whose LSE has the heads last.
    return out, lse.mT if v.shape[-1] == 512 else lse


def choose_blackwell_kernel(device: str) -> None:
    """Off Blackwell, make FlashAttention 4 pick its sm_100 kernel. It reads these once, on import."""
    if device == "cuda" and torch.cuda.get_device_capability()[0] == 10:
        return
    sms = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 132
    os.environ.update(
        FLASH_ATTENTION_ARCH="sm_100",
        FLASH_ATTENTION_NUM_SMS=str(sms),
        FA_DISABLE_2CTA="1",
        FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
    )


def _probe_fa4_sm100(device: str) -> str:
    choose_blackwell_kernel(device)
    version = fa4_version()
    if (arch := import_module("flash_attn.cute.interface")._get_device_arch()) // 10 != 10:
        raise Unavailable(
            f"FlashAttention 4 has settled on sm_{arch} in this process: unset FLASH_ATTENTION_ARCH"
        )
    return version


def _fa4_sm100_supports(case: Case) -> str | None:
    if case.head_dim == 512 and os.environ.get("FA_DISABLE_2CTA") == "1":
        return "needs 2-CTA MMA at head dim 512"
    return fa4_declines(case, 10)


fa4 = difftest.implementation(
    cute_arch="native",
    dtypes=("bf16", "fp16", "fp8"),
    layout="bshd",
    backward=True,
    nondeterministic=("dq", "dk", "dv"),
    supports=lambda case: fa4_declines(case, torch.cuda.get_device_capability()[0]),
    probe=_probe_fa4,
)(_fa4)
fa4_sm100 = difftest.implementation(
    cute_arch="sm_100a",
    dtypes=("bf16", "fp16", "fp8"),
    layout="bshd",
    backward=True,
    nondeterministic=("dq", "dk", "dv"),
    supports=_fa4_sm100_supports,
    probe=_probe_fa4_sm100,
)(_fa4)
