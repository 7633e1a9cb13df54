"""FlashAttention 2 and 3. Both take (B, S, H, D), and align masks bottom-right."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

import difftest
from difftest import Case

from . import masks, needs


def _lengths(k: Tensor, cu_seqlens_k: Tensor | None, seqlens_k: Tensor | None) -> Tensor | int:
    return seqlens_k if seqlens_k is not None else k.shape[1] if cu_seqlens_k is None else cu_seqlens_k.diff()


@contextmanager
def _calling(function: str) -> Iterator[None]:
    """A build may leave features out, and says so."""
    difftest.report_backend(function)
    try:
        with difftest.timed():
            yield
    except RuntimeError as error:
        if "This flash attention build does not support" in str(error):
            raise NotImplementedError(str(error)) from None
        raise


def _probe_fa2(device: str) -> str:
    version = needs.package("flash-attn", "pip install --no-build-isolation 'attention-difftest[fa2]'")
    needs.gpu(8, 9, 10, 11, 12)
    needs.module("flash_attn.flash_attn_interface", "rebuild flash-attn against this torch")
    return version


def _fa2_supports(case: Case) -> str | None:
    if case.head_dim != case.head_dim_v or case.head_dim > 256:
        return "needs Dv equal to D, and at most 256"
    if (case.page_size or 0) % 256:
        return "needs a page size that is a multiple of 256"
    if case.splits and (case.packed or case.backward or case.splits > 128):
        return "takes up to 128 splits, and only in a forward pass that is not packed"
    return None


@difftest.implementation(
    devices="cuda",
    layout="bshd",
    backward=True,
    nondeterministic="dq",
    supports=_fa2_supports,
    probe=_probe_fa2,
    known_failures="../cases/known.toml",
)
def fa2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: masks.Window,
    softcap: float | None,
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    page_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor]:
    library, keys = import_module("flash_attn.flash_attn_interface"), _lengths(k, cu_seqlens_k, seqlens_k)
    options = {
        "softmax_scale": scale,
        "causal": causal,
        "window_size": window or (-1, -1),
        "softcap": softcap or 0.0,
        "alibi_slopes": alibi_slopes,
    }
    if cu_seqlens_q is not None:
        if seqlens_k is not None:
            cu_seqlens_k = torch.nn.functional.pad(seqlens_k.cumsum(0), (1, 0)).int()
        with _calling("flash_attn.flash_attn_varlen_func"):
            out, lse, _ = library.flash_attn_varlen_func(
                *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
                **options,
                block_table=page_table,
                return_attn_probs=True,
            )
    elif seqlens_k is not None or num_splits:
        with _calling("flash_attn.flash_attn_with_kvcache"):
            out, lse = library.flash_attn_with_kvcache(
                *(q, k, v),
                **options,
                cache_seqlens=seqlens_k,
                block_table=page_table,
                num_splits=num_splits,
                return_softmax_lse=True,
            )
    else:
        with _calling("flash_attn.flash_attn_func"):
            out, lse, _ = library.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    return out, masks.natural_lse(lse, torch.inf, keys, causal, window, False, cu_seqlens_q)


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
    build = import_module("flash_attn_config").CONFIG["build_flags"] if find_spec("flash_attn_config") else {}
    if case.backward and build.get("FLASHATTENTION_DISABLE_BACKWARD"):
        return "was built without the backward pass"
    if case.dtype == "fp8" and (d != dv or not hopper):
        return "takes FP8 on Hopper, with Dv equal to D"
    return "takes up to 256 splits" if (case.splits or 0) > 256 else None


@difftest.implementation(
    dtypes=("bf16", "fp16", "fp8"),
    devices="cuda",
    layout="bshd",
    backward=True,
    nondeterministic=("dq", "dk", "dv"),
    supports=_fa3_supports,
    probe=_probe_fa3,
    known_failures="../cases/known.toml",
)
def fa3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: masks.Window,
    softcap: float | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    page_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    num_splits: int = 1,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    library = import_module("flash_attn_interface")
    options = {
        **{
            "softmax_scale": scale,
            "causal": causal,
            "window_size": window or (-1, -1),
            "softcap": softcap or 0.0,
        },
        **{"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale, "num_splits": num_splits},
    }
    if seqlens_k is not None:
        with _calling("flash_attn_interface.flash_attn_with_kvcache"):
            out, lse, *_ = library.flash_attn_with_kvcache(
                *(q, k, v),
                **options,
                cache_seqlens=seqlens_k,
                page_table=page_table,
                cu_seqlens_q=cu_seqlens_q,
                max_seqlen_q=None if cu_seqlens_q is None else max_seqlen_q,
                return_softmax_lse=True,
            )
    elif cu_seqlens_q is not None:
        with _calling("flash_attn_interface.flash_attn_varlen_func"):
            out, lse = library.flash_attn_varlen_func(
                q,
                k,
                v,
                cu_seqlens_q,
                cu_seqlens_k,
                max_seqlen_q,
                max_seqlen_k,
                **options,
                return_attn_probs=True,
            )
    else:
        with _calling("flash_attn_interface.flash_attn_func"):
            out, lse = library.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    return out, masks.natural_lse(
        lse, torch.inf, _lengths(k, cu_seqlens_k, seqlens_k), causal, window, False, cu_seqlens_q
    )
