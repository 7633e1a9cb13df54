"""The project's own kernel, through its plain function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import difftest

from . import masks, needs

Adapter = Callable[..., tuple[Tensor, Tensor | None]]


def _probe(device: str) -> str:
    """The DSL's version, and a digest of the kernel."""
    package = needs.module(f"{__package__}.fmha", "pip install --upgrade 'attention-difftest[cute]'")
    return f"{needs.installed('nvidia-cutlass-dsl') or 0}+source.{needs.digest(package)}"


def _declines_features(case: difftest.Case) -> str | None:
    """Caches and top-k run on the MLA kernels."""
    cache = case.topk or case.page_size or case.lengths or case.kv_format or case.packed
    if (cache or 576 in (case.head_dim, case.head_dim_v)) and not (case.shares_kv and case.head_dim_v == 512):
        return "takes a cache, top-k or head dim 576 only with K's first 512 columns as V"
    if case.packed and not case.topk:
        return "takes varlen queries only with top-k"
    if cache and case.heads_kv >= 16 and (case.page_size or case.seqlen_k) == 1:
        return "takes pages of one key with up to 15 KV heads"
    if case.topk and case.window:
        return "takes no window beside top-k: list the window's keys in a second pool"
    return "takes V4's cache only in bf16" if case.kv_format and case.dtype != "bf16" else None


def adapter(
    variants: Callable[..., Adapter],
    arch: str,
    smem_p: bool,
    unnormalized: bool,
    unpacked: bool,
    chooses_splits: bool,
) -> Adapter:
    def declines(case: difftest.Case) -> str | None:
        if chooses_splits and case.batch_invariant and not case.splits:
            unsplit = "+unsplit" if arch == "sm_90a" else "the variant without +split"
            return f"chooses its splits by the batch; {unsplit} is batch invariant"
        if (case.splits or 0) > 256:
            return "takes up to 256 splits"
        return "takes a batch of up to 65,535" if case.batch > 65535 else _declines_features(case)

    @difftest.implementation(
        arch=arch,
        head_dims=(64, 128, 256, 512, 576),
        normalized=not unnormalized,
        kv_formats=(None, "v4"),
        out_of_range_indices=True,
        cuda_graph=True,
        supports=declines,
        probe=_probe,
        variants=variants,
    )
    def fmha(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool,
        top_left: bool,
        window: masks.Window,
        sinks: Tensor | None,
        num_splits: int = 0 if chooses_splits else 1,
        return_lse: bool = True,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        page_table: Tensor | None = None,
        seqlens_k: Tensor | None = None,
        physical_indices: Tensor | None = None,
        topk_length: Tensor | None = None,
        extra_k: Tensor | None = None,
        extra_indices: Tensor | None = None,
        extra_topk_length: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        from .fmha import attention

        way = "registers, on sm_90a" if arch == "sm_90a" else "shared memory" if smem_p else "TMEM"
        difftest.report_backend(f"FmhaKernel, P through {way}")
        # Physical indices already hold the causal mask, and where each sequence lies.
        keys: dict[str, Any] = {"causal": causal, "page_table": page_table, "seqlens_k": seqlens_k}
        if physical_indices is not None:
            keys = {"indices": physical_indices, "topk_length": topk_length}
            keys |= {"extra_indices": extra_indices, "extra_topk_length": extra_topk_length}
        if varlen := q.dim() == 3:  # Its tokens become one sequence.
            keys = {name: None if x is None else x[None] for name, x in keys.items()}
            q, k, v = (x[None] if x.dim() == 3 else x for x in (q, k, v))
        out, lse = attention(
            q,
            k,
            v,
            scale=scale,
            top_left=top_left,
            window=window,
            sinks=sinks,
            use_smem_p=smem_p,
            normalize=not unnormalized,
            pack_heads=not unpacked,
            return_lse=return_lse,
            num_splits=num_splits,
            arch=arch,
            extra_k=extra_k,
            **keys,
        )
        return (out[0], None if lse is None else lse[0]) if varlen else (out, lse)

    return fmha


def variant(
    smem_p: bool = False, unnormalized: bool = False, unpacked: bool = False, split: bool = False
) -> Adapter:
    return adapter(variant, "sm_100a", smem_p, unnormalized, unpacked, chooses_splits=split)


fmha = variant()
