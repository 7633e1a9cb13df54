"""FlashAttention 2, 3 and 4. All take (B, S, H, D), and align masks bottom-right."""

import os
from importlib import import_module

import torch
from torch import Tensor

import difftest
from difftest import Case, Unavailable

from . import masks, needs


def _to_convention(lse: Tensor, k: Tensor, causal: bool, window: masks.Window) -> Tensor:
    """FlashAttention 2 gives +inf to a row with no key."""
    band = masks.band(lse.shape[2], k.shape[1], causal, window, False)
    return masks.empty_rows_to_minus_inf(lse, torch.inf, k.shape[1], *band)


def _probe_fa2(device: str) -> str:
    version = needs.package("flash-attn", "pip install --no-build-isolation 'attention-difftest[fa2]'")
    needs.gpu(8, 9, 10, 11, 12)
    needs.module("flash_attn.flash_attn_interface", "rebuild flash-attn against this torch")
    return version


def _fa2_supports(case: Case) -> str | None:
    if case.head_dim != case.head_dim_v or case.head_dim > 256:
        return "needs Dv equal to D, and at most 256"
    return None


@difftest.implementation(devices="cuda", layout="bshd", supports=_fa2_supports, probe=_probe_fa2)
def fa2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: masks.Window,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    difftest.report_backend("flash_attn.flash_attn_func")
    with difftest.timed():
        out, lse, _ = import_module("flash_attn.flash_attn_interface").flash_attn_func(
            q,
            k,
            v,
            softmax_scale=scale,
            causal=causal,
            window_size=window or (-1, -1),
            softcap=softcap or 0.0,
            return_attn_probs=True,
        )
    return out, _to_convention(lse, k, causal, window)


def _probe_fa3(device: str) -> str:
    version = needs.package(
        "flash-attn-3", "run `python setup.py install` in flash-attention's hopper/ folder"
    )
    needs.gpu(8, 9)
    needs.module("flash_attn_interface", "rebuild FlashAttention 3 against this torch")
    return version


def _fa3_supports(case: Case) -> str | None:
    d, dv = case.head_dim, case.head_dim_v
    if d > 256 or d % 8 or dv % 8:
        return "needs head dims that are multiples of 8, and D at most 256"
    hopper = torch.cuda.get_device_capability()[0] == 9
    if d != dv and not (hopper and ((128 < d <= 192 and 96 < dv <= 128) or (d <= 64 and dv <= 512))):
        return "does not take this pair of D and Dv"
    return None


@difftest.implementation(devices="cuda", layout="bshd", supports=_fa3_supports, probe=_probe_fa3)
def fa3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: masks.Window,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    difftest.report_backend("flash_attn_interface.flash_attn_func")
    with difftest.timed():
        out, lse = import_module("flash_attn_interface").flash_attn_func(
            q,
            k,
            v,
            softmax_scale=scale,
            causal=causal,
            window_size=window or (-1, -1),
            softcap=softcap or 0.0,
            return_attn_probs=True,
        )
    return out, _to_convention(lse, k, causal, window)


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
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    interface = import_module("flash_attn.cute.interface")
    difftest.report_backend(
        f"flash_attn.cute.flash_attn_func for sm_{interface._get_device_arch()}"
        + (", with FA_DISABLE_2CTA=1" if interface.utils._get_disable_2cta_default() else "")
    )
    out, lse = interface.flash_attn_func(
        q,
        k,
        v,
        softmax_scale=scale,
        causal=causal,
        window_size=window or (None, None),
        learnable_sink=sinks,
        softcap=softcap or 0.0,
        return_lse=return_lse,
    )
    # At head dim 512 it runs its MLA kernel, whose LSE is (B, Sq, H).
    return out, lse.mT if return_lse and v.shape[3] == 512 else lse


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
    layout="bshd",
    supports=lambda case: fa4_declines(case, torch.cuda.get_device_capability()[0]),
    probe=_probe_fa4,
)(_fa4)
fa4_sm100 = difftest.implementation(
    cute_arch="sm_100a", layout="bshd", supports=_fa4_sm100_supports, probe=_probe_fa4_sm100
)(_fa4)
