"""vLLM's Triton kernels: unified attention, decode and prefill. The limits are those of release 0.36.0."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import difftest
from difftest import Case

from . import masks, needs, serving

_REMEDY = "pip install --upgrade vllm, or put a checkout on PYTHONPATH"
_UNIFIED, _DECODE, _PREFILL = (
    f"vllm.v1.attention.ops.triton_{name}_attention" for name in ("unified", "decode", "prefill")
)
_DTYPES = ("bf16", "fp16", "fp32")
# As in vllm/v1/attention/backends/triton_attn.py: a smaller grid than this is split into segments of keys.
_MIN_GRID, _SEGMENTS = 128, 16


def _probe(kernels: str) -> Callable[[str], str]:
    def probe(device: str) -> str:
        library = needs.module("vllm", _REMEDY)
        if not needs.module("vllm.triton_utils", _REMEDY).HAS_TRITON:
            raise difftest.Unavailable(
                "vLLM found no GPU driver, and turned Triton off: to interpret, set CUDA_VISIBLE_DEVICES=''"
            )
        needs.module(kernels, _REMEDY)
        return serving.version(library)

    return probe


def _would_copy(case: Case, operands: str) -> str | None:
    if case.far and case.far[0] in operands and case.batch > 1 and not case.packed:
        return f"has no batch axis in {case.far[0]}, so a far {case.far[0]} would be copied"
    return None


def _would_be_tf32(case: Case) -> str | None:
    """vLLM leaves tl.dot at Triton's default precision, which is TF32 on a GPU."""
    if case.dtype != "fp32" or os.environ.get("TRITON_F32_DEFAULT") == "ieee":
        return None
    return "multiplies fp32 as TF32, which has no bound here, unless TRITON_F32_DEFAULT=ieee"


def _unified_supports(case: Case) -> str | None:
    if case.head_dim != case.head_dim_v or case.head_dim < 32:
        return "takes head dims from 32 up, with Dv equal to D"
    if (case.page_size or 0) % 16:
        return "takes pages of a multiple of 16"
    # Its bias is slope * (key - context length). That differs from ours by a constant in each causal row.
    if case.alibi and (case.seed % 2 or case.sinks or not serving.is_causal(case.causal, case.window)):
        return "takes ALiBi with one slope for each head, a causal mask and no sinks"
    return (
        serving.declines(case)
        or serving.declines_window(case)
        or _would_copy(case, "q")
        or _would_be_tf32(case)
    )


@difftest.implementation(
    dtypes=_DTYPES,
    devices="cuda",
    interpretable=True,
    layout="bshd",
    requires=["page_table"],
    cuda_graph=True,
    own_process=True,
    known_failures="../cases/known.toml",
    supports=_unified_supports,
    probe=_probe(_UNIFIED),
)
def unified(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    window: masks.Window,
    sinks: Tensor | None,
    softcap: float | None,
    page_table: Tensor,
    seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    kernels, queries = import_module(_UNIFIED), q.flatten(0, -3)
    out, starts = queries.new_empty(queries.shape), serving.row_starts(q, cu_seqlens_q)
    threshold = _MIN_GRID // k.shape[2]
    segments = (min(len(queries), threshold * kernels.MAX_3D_QUERY_LEN), q.shape[-2], _SEGMENTS)
    padded_dim = 1 << (q.shape[-1] - 1).bit_length()
    partial_out = q.new_empty((*segments, padded_dim), dtype=torch.float32)
    partial_max, partial_sum = (q.new_empty(segments, dtype=torch.float32) for _ in range(2))
    difftest.report_backend("unified_attention")
    with difftest.timed():
        kernels.unified_attention(
            *(queries, k, v, out),
            cu_seqlens_q=starts,
            max_seqlen_q=max_seqlen_q,
            seqused_k=seqlens_k,
            max_seqlen_k=max_seqlen_k,
            softmax_scale=scale,
            causal=serving.is_causal(causal, window),
            window_size=window or (-1, -1),
            block_table=page_table,
            softcap=softcap or 0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
            seq_threshold_3D=threshold,
            num_par_softmax_segments=_SEGMENTS,
            softmax_segm_output=partial_out,
            softmax_segm_max=partial_max,
            softmax_segm_expsum=partial_sum,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
        )
    return out.view(q.shape)


def _decode_supports(case: Case, mha: bool) -> str | None:
    if case.far not in (None, "k_batch", "v_batch"):
        return "takes 64-bit offsets only between pages, as vLLM needs no others"
    return serving.declines_decode(case, mha) or (None if mha else _would_be_tf32(case))


def make_decode(mha: bool = False) -> Callable[..., tuple[Tensor, Tensor]]:
    """With `mha`, the kernel for one query head to a KV head, which computes q.k without tl.dot."""

    @difftest.implementation(
        dtypes=_DTYPES,
        devices="cuda",
        interpretable=True,
        layout="bshd",
        requires=["page_table"],
        cuda_graph=True,
        own_process=True,
        known_failures="../cases/known.toml",
        supports=partial(_decode_supports, mha=mha),
        numerics=["round_products"] if mha else [],
        variants=make_decode,
        probe=_probe(_DECODE),
    )
    def decode(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool,  # One query sees every key either way.
        window: masks.Window,
        softcap: float | None,
        page_table: Tensor,
        seqlens_k: Tensor,
        num_splits: int = 4,
    ) -> tuple[Tensor, Tensor]:
        kernels, (batch, _, heads, dim), dim_v = import_module(_DECODE), q.shape, v.shape[-1]
        out, lse = q.new_empty(batch, heads, dim_v), q.new_empty((batch, heads), dtype=torch.float32)
        partials = lse.new_empty(batch, heads, num_splits, dim_v + 1)
        one = lse.new_ones(())  # Its default scale is copied from the host, which a CUDA graph cannot hold.
        mla = (dim, dim_v) in serving.MLA_DIMS and v.data_ptr() == k.data_ptr()
        kind = "normal" if mha else "grouped" + " (MLA)" * mla
        difftest.report_backend(f"decode_attention_fwd_{kind}")
        with difftest.timed():
            kernels.decode_attention_fwd(
                *(q[:, 0], k, v, out, lse, page_table, seqlens_k, partials, num_splits, scale),
                page_size=k.shape[1],
                logit_cap=softcap or 0.0,
                k_scale=one,
                v_scale=one,
                is_mla=mla,
                sliding_window=window[0] + 1 if window else None,
            )
        return out[:, None], lse[..., None]

    return decode


decode = make_decode()


def _prefill_supports(case: Case) -> str | None:
    if any(queries != keys for queries, keys in case.sequences):
        return "takes as many keys as queries in each sequence"
    if case.head_dim != case.head_dim_v:
        return "needs Dv equal to D"
    if case.window and case.window[0] == 0:
        return "takes a left window of 0 to mean none"
    if case.far and case.far.endswith("_heads"):
        return "takes 32-bit offsets between heads, which vLLM keeps side by side"
    return serving.declines(case) or _would_copy(case, "qkv") or _would_be_tf32(case)


@difftest.implementation(
    dtypes=_DTYPES,
    devices="cuda",
    interpretable=True,
    layout="bshd",
    own_process=True,
    known_failures="../cases/known.toml",
    supports=_prefill_supports,
    probe=_probe(_PREFILL),
)
def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,  # With as many keys as queries, the two diagonals are one.
    window: masks.Window,
    sinks: Tensor | None,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:
    kernels, starts = import_module(_PREFILL), serving.row_starts(q, cu_seqlens_q)
    queries, keys, values = (x.flatten(0, -3) for x in (q, k, v))
    out, lengths = queries.new_empty(queries.shape), starts.diff()
    left, right = window or (None, None)
    difftest.report_backend("context_attention_fwd")
    with difftest.timed():
        kernels.context_attention_fwd(
            *(queries, keys, values, out, starts[:-1], lengths, max_seqlen_q),
            is_causal=serving.is_causal(causal, window),
            softmax_scale=scale,
            sliding_window_q=left,
            sliding_window_k=right,
            sinks=sinks,
        )
    return out.view(q.shape)
