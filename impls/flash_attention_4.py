"""FlashAttention 4, in CuTe DSL. It takes (B, S, H, D), and aligns masks bottom-right."""

import os
from importlib import import_module

import torch
from torch import Tensor

import difftest
from difftest import Case, Unavailable

from . import fa4_kernels, masks, needs


def fa4_version() -> str:
    remedy = "pip install 'attention-difftest[fa4]'"
    version = needs.package("flash-attn-4", remedy)
    if needs.installed("flash-attn"):
        raise Unavailable(
            "flash-attn and flash-attn-4 both own flash_attn/cute/, so its version is unknown: "
            "uninstall both, then install one of them in each environment"
        )
    needs.module("flash_attn", remedy)
    fa4_kernels.stored()
    needs.module("flash_attn.cute", remedy)
    return version


def _probe_fa4(device: str) -> str:
    needs.gpu(8, 9, 10, 11, 12)
    if device != "cuda":
        _prepare_to_build()
    return fa4_version()


def _prepare_to_build() -> None:
    """Set FlashAttention 4 up for a GPU that is absent or emulated, whose SM count it won't ask for."""
    sms = torch.cuda.get_device_properties().multi_processor_count
    os.environ.update(FLASH_ATTENTION_NUM_SMS=str(sms), FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0")


def fa4_declines(case: Case, major: int) -> str | None:
    """Why FlashAttention 4 refuses this case on such a GPU, by its interface.py and config.py."""
    d, dv, sm100 = case.head_dim, case.head_dim_v, major in (10, 11)
    if d % 8 or dv % 8:
        return "needs head dims that are multiples of 8"
    if case.dtype == "fp8" and major != 10:
        return "takes FP8 only at compute capability 10.x"
    if case.page_size and (d % 16 or dv % 16) and (major == 9 or (sm100 and case.page_size != 128)):
        return "needs head dims that are multiples of 16 for these pages"
    if (case.splits or 0) > (256 if sm100 else 1):
        return "takes up to 256 splits, at compute capability 10.x and 11.x"
    if sm100 and d == dv == 512:
        return _mla_declines(case)
    if case.topk:
        return "takes top-k only at head dim 512, at compute capability 10.x and 11.x"
    if not sm100 and max(d, dv) > 256:
        return f"takes head dims up to 256 at compute capability {major}.x"
    if sm100 and max(d, dv) > 128 and (d, dv) not in ((192, 128), (256, 256)):
        return "takes head dims up to 128, (192, 128), 256 and 512 on Blackwell"
    return _backward_declines(case, major) if case.backward else None


def _mla_declines(case: Case) -> str | None:
    """At head dim 512 only its MLA kernels run: one of 2 CTAs, and those of 1 CTA for FP8 and splits."""
    split, fp8 = (case.splits or 0) > 1, case.dtype == "fp8"
    if not case.k_is_v or case.window or case.softcap:
        return "takes head dim 512 only when k is v, with no window or softcap"
    if case.group > 128:
        return "takes up to 128 query heads for each KV head at head dim 512"
    if case.backward and not (case.topk and case.heads_kv == 1):
        return "has a backward pass at head dim 512 only for top-k, with one KV head"
    if not case.topk:
        if case.heads_kv > 1 and 128 % case.group and not (split or fp8):
            return "needs one KV head, or a group size that divides 128, in its 2-CTA kernel for head dim 512"
        return None
    if case.topk % 128 or case.page_size or split:
        return "takes top-k in multiples of 128, with no pages or splits"
    if case.heads_kv > 1 and case.group < 128:
        return "takes top-k with one KV head, or 128 query heads for each"
    return "takes top-k in FP8 with up to 64 query heads" if fp8 and case.group > 64 else None


def _backward_declines(case: Case, major: int) -> str | None:
    if major == 8:
        return "has no backward pass at compute capability 8.x"
    if major == 12 and case.sinks:
        return "has no backward pass for sinks at compute capability 12.x"
    if major == 9 and case.group > 1 and case.head_dim != case.head_dim_v:
        return "has no backward pass for these head dims"
    if major in (10, 11) and case.head_dim > 128 and os.environ.get("FA_DISABLE_2CTA") == "1":
        return "needs 2-CTA MMA for the backward pass above head dim 128: unset FA_DISABLE_2CTA"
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
    # At head dim 512 it runs an MLA kernel, which takes one scale for k and v, and puts the LSE's heads last.
    mla = v.shape[-1] == 512
    v_scale = k_scale if mla else v_scale
    kernels = fa4_kernels.launched()
    kernels.clear()

    def report(*_: object) -> None:
        difftest.report_backend(
            f"{' + '.join(kernels) or 'no kernel'}, by flash_attn.cute.{function} "
            f"for sm_{interface._get_device_arch()}"
            + (", with FA_DISABLE_2CTA=1" if interface.utils._get_disable_2cta_default() else "")
        )

    try:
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
    finally:
        report()
    if out.grad_fn:
        out.grad_fn.register_hook(report)
    if not return_lse:
        return out, None
    return out, lse.mT if mla else lse


def choose_blackwell_kernel(device: str) -> None:
    """Off Blackwell, make FlashAttention 4 pick its sm_100 kernel. It reads these once, on import.

    Without a GPU, torch describes the one that the kernels are built for.
    """
    emulated = torch.cuda.get_device_capability()[0] != 10
    if emulated or device != "cuda":
        _prepare_to_build()
    if emulated:
        os.environ.update(FLASH_ATTENTION_ARCH="sm_100")


def _probe_fa4_sm100(device: str) -> str:
    choose_blackwell_kernel(device)
    version = fa4_version()
    if (arch := import_module("flash_attn.cute.interface")._get_device_arch()) // 10 != 10:
        raise Unavailable(
            f"FlashAttention 4 has settled on sm_{arch} in this process: unset FLASH_ATTENTION_ARCH"
        )
    return version


def _same_as_fa4(device: str) -> str | None:
    on_blackwell = device == "cuda" and torch.cuda.get_device_capability()[0] == 10
    return "on this GPU, fa4 runs the same kernels" if on_blackwell else None


fa4 = difftest.implementation(
    arch="native",
    dtypes=("bf16", "fp16", "fp8"),
    layout="bshd",
    backward=True,
    nondeterministic=("dq", "dk", "dv"),
    supports=lambda case: fa4_declines(case, torch.cuda.get_device_capability()[0]),
    probe=_probe_fa4,
    known_failures="../cases/known.toml",
)(_fa4)
fa4_sm100 = difftest.implementation(
    arch="sm_100a",
    dtypes=("bf16", "fp16", "fp8"),
    layout="bshd",
    backward=True,
    nondeterministic=("dq", "dk", "dv"),
    supports=lambda case: fa4_declines(case, 10),
    probe=_probe_fa4_sm100,
    own_process=True,  # FlashAttention 4 settles on one architecture for each process.
    skip_unless_named=_same_as_fa4,
    known_failures="../cases/known.toml",
)(_fa4)
