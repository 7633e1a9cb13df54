"""SGLang's Triton kernels: decode and extend. The limits are those of release 1.0.1.

Both read a pool of (slots, heads, head dim), through a list of each sequence's slots. With a window,
SGLang's backend lists only the keys that a query can see, and so do these adapters.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import difftest
from difftest import Case

from . import masks, needs, serving

_REMEDY = "pip install --upgrade sglang, or put a checkout's python/ folder on PYTHONPATH"
_DECODE, _EXTEND = (f"sglang.kernels.ops.attention.{name}_attention" for name in ("decode", "extend"))


def _probe(kernels: str) -> Callable[[str], str]:
    def probe(device: str) -> str:
        library = needs.module("sglang", _REMEDY)
        needs.module(kernels, _REMEDY)
        return serving.version(library)

    return probe


def _slots(page_table: Tensor, page_size: int, start: Tensor, stop: Tensor) -> Tensor:
    """The slots of each sequence's keys from `start` to `stop`, end to end, in int64 as SGLang has them."""
    positions = torch.arange(page_table.shape[1] * page_size, device=page_table.device)
    slots = page_table[:, positions // page_size].long() * page_size + positions % page_size
    return slots[((positions[:, None] >= start) & (positions[:, None] < stop)).T]


def _key_lists(page_table: Tensor, page_size: int, stop: Tensor, most: int | None) -> tuple[Tensor, Tensor]:
    """(kv_indptr, kv_indices) of each sequence's keys before `stop`, or of the last `most` of them."""
    lengths = stop if most is None else stop.clamp(max=min(most, page_table.shape[1] * page_size))
    indptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])
    return indptr, _slots(page_table, page_size, stop - lengths, stop)


def _decode_supports(case: Case, mha: bool) -> str | None:
    if (case.head_dim, case.head_dim_v) in serving.MLA_DIMS and not case.v_in_k:
        return "takes MLA's head dims with V in K"
    return serving.declines_decode(case, mha)


def make_decode(mha: bool = False) -> Callable[..., tuple[Tensor, Tensor]]:
    """With `mha`, the kernel for one query head to a KV head, which computes q.k without tl.dot."""

    @difftest.implementation(
        devices="cuda",
        interpretable=True,
        layout="bshd",
        contiguous=True,
        requires=["page_table"],
        lse_sink=False,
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
        sinks: Tensor | None,
        softcap: float | None,
        page_table: Tensor,
        seqlens_k: Tensor,
        num_splits: int = 8,
    ) -> tuple[Tensor, Tensor]:
        kernels, (batch, _, heads, dim), dim_v = import_module(_DECODE), q.shape, v.shape[-1]
        mla, page_size = (dim, dim_v) in serving.MLA_DIMS, k.shape[1]
        keys = k.flatten(0, 1)
        values = keys[..., :dim_v] if mla else v.flatten(0, 1)
        out, lse = q.new_empty(batch, heads, dim_v), q.new_empty((batch, heads), dtype=torch.float32)
        lists = _key_lists(page_table, page_size, seqlens_k, window[0] + 1 if window else None)
        partials = lse.new_empty(batch, heads, num_splits, dim_v), lse.new_empty(batch, heads, num_splits)
        splits = torch.full_like(seqlens_k, num_splits)
        kind = "normal" if mha else "grouped" + " (MLA)" * mla
        difftest.report_backend(f"decode_attention_fwd_{kind}")
        with difftest.timed():
            kernels.decode_attention_fwd(
                *(q[:, 0], keys, values, out, *lists, *partials, splits, num_splits, scale),
                k_scale=1.0,
                v_scale=1.0,
                logit_cap=softcap or 0.0,
                sinks=sinks,
                has_mla=mla,
                page_size=page_size,
                lse_out=lse,
            )
        return out[:, None], lse[..., None]

    return decode


decode = make_decode()


def _extend_supports(case: Case) -> str | None:
    if case.window and case.window[0] == 0:
        return "takes a window of 0 to mean none"
    return serving.declines(case) or serving.declines_window(case)


@difftest.implementation(
    devices="cuda",
    interpretable=True,
    layout="bshd",
    contiguous=True,
    requires=["page_table"],
    own_process=True,
    known_failures="../cases/known.toml",
    supports=_extend_supports,
    probe=_probe(_EXTEND),
)
def extend(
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
    cu_seqlens_q: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    kernels, rows, page_size = import_module(_EXTEND), q.shape[:-2], k.shape[1]
    queries, keys, values = q.flatten(0, -3), k.flatten(0, 1), v.flatten(0, 1)
    starts = serving.row_starts(q, cu_seqlens_q)
    # It reads the prefix from the pool, and takes the queries' own keys and values as tensors.
    prefix = seqlens_k - starts.diff()
    own = _slots(page_table, page_size, prefix, seqlens_k)
    new_keys, new_values = keys[own], values[own]
    lists = _key_lists(page_table, page_size, prefix, window[0] if window else None)
    out = q.new_empty(*queries.shape[:2], v.shape[-1])
    lse = q.new_empty(queries.shape[:2], dtype=torch.float32)
    difftest.report_backend("extend_attention_fwd")
    with difftest.timed():
        kernels.extend_attention_fwd(
            *(queries, new_keys, new_values, out, keys, values, starts, *lists),
            custom_mask=None,
            is_causal=serving.is_causal(causal, window),
            mask_indptr=None,
            max_len_extend=max_seqlen_q,
            k_scale=1.0,
            v_scale=1.0,
            sm_scale=scale,
            logit_cap=softcap or 0.0,
            sliding_window_size=window[0] if window else -1,
            sinks=sinks,
            lse_extend=lse,
            page_size=page_size,
        )
    return out.unflatten(0, rows), lse.unflatten(0, rows).mT
