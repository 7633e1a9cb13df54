"""Seven public bugs that the suites once missed, or caught and could not explain. They are not held out.

The models are a language model's. Each takes any head dim that its fault allows, so that its case is small.

To sweep one: difftest run pr --impl tests/kernels/listed_bugs.py:NAME
Its control, with the same support and no fault, is NAME_fixed.
"""

import functools

import torch
from bug_model import PAGES, by_name, modelled, same_dims

LISTED = {}
bug = functools.partial(modelled, LISTED)


def _paged(case):
    return bool(case.page_size)


def _paged_topk(case):
    return bool(case.page_size and case.topk)


def _tokens(c):
    return c.q.shape[0] * c.q.shape[2]


@bug(
    "TensorRT-LLM#18244",
    "bf16-sq1-sk64-d256-page16",
    takes=f"causal window sinks {PAGES}",
    when=lambda case: _paged(case) and same_dims(case),
    head_dims=[64, 128, 256],
    lse=False,
)
def v_page_not_advanced(c):
    """At head dim 256 with pages under 64 rows and up to 8 queries, V repeats 32 rows of each 64."""
    if c.q.shape[3] == 256 and c.k.shape[2] < 64 and c.q.shape[2] <= 8:
        k, v = (x[c.page_table].transpose(1, 2).flatten(2, 3) for x in (c.k, c.v))
        return c.right(k=k, v=v[:, :, c.arange(v.shape[2]) & ~32], page_table=c.arange(len(k))[:, None])


@bug(
    "vllm#34570",
    "bf16-sq1-sk16-d32-page16",
    takes=f"causal window {PAGES}",
    when=lambda case: _paged(case) and same_dims(case),
    lse=False,
)
def small_head_decode_unwritten(c):
    """Decode at a head dim under 64 writes no output."""
    if c.q.shape[2] == 1 and c.q.shape[3] < 64:
        return c.nan_in(True)


@bug(
    "sglang#39288",
    "bf16-b2-h4-hkv1-sq40-sk300-d64-len_ragged-page64-spare_nan-topk64-seed1",
    takes=f"causal sinks indices {PAGES}",
    when=_paged_topk,
)
def unused_slot_gathers_slot_zero(c):
    """With over 64 query tokens, an index of -1 gathers the pool's slot 0 at weight 0, which keeps a NaN."""
    if _tokens(c) > 64:
        poisoned = c.v[0, :, 0].isnan().any(-1).repeat_interleave(c.q.shape[1] // c.v.shape[1])
        return c.nan_in((c.indices < 0).any(-1)[:, None] & poisoned[:, None])


@bug(
    "flashinfer#5095",
    "bf16-b2-h4-hkv1-sq40-sk300-d64-page64-topk128-tlen",
    takes=f"causal sinks indices topk_length {PAGES}",
    when=_paged_topk,
)
def prefill_rounds_topk_length(c):
    """With over 64 query tokens, `topk_length` is rounded up to a multiple of 64."""
    if _tokens(c) > 64 and c.topk_length is not None:
        return c.right(topk_length=(c.topk_length + 63) // 64 * 64)


@bug(
    "vllm#55976",
    "bf16-sq1-sk16-d64-page16-kv_nvfp4",
    takes=f"causal window kv_format {PAGES}",
    when=lambda case: _paged(case) and case.page_size % 4 == 0,
    kv_formats=["nvfp4"],
    lse=False,
)
def v_scales_interleaved(c):
    """The block scales of an NVFP4 V are stored four tokens at a time, and read as plain rows."""
    data, scales, overall = c.v
    pages, rows, heads, blocks = scales.shape
    stored = scales.view(torch.uint8).unflatten(1, (-1, 4)).permute(0, 1, 3, 4, 2)
    read = stored.reshape(pages, rows // 4, heads, 4, blocks).transpose(2, 3).flatten(1, 2)
    return c.right(v=(data, read.view(scales.dtype), overall))


@bug(
    "vllm#42580",
    "fp8-sq1-sk16-d64",
    takes=f"causal window q_scale k_scale v_scale {PAGES}",
    dtypes=["bf16", "fp16", "fp8"],
    lse=False,
)
def kv_scales_dropped(c):
    """When Q is in FP8 too, K's and V's scales are ignored."""
    return c.right(k_scale=None, v_scale=None)


@bug(
    "vllm#48366",
    "bf16-h4-hkv1-sq6-sk300-d64-topk192-slots_gaps",
    takes="causal indices",
    when=lambda case: case.topk,
    dtypes=["bf16"],
)
def first_tile_unused(c):
    """The maximum starts at -inf, so a row whose first tile of 16 slots holds only -1 gives NaN."""
    return c.nan_in((c.indices[..., :16] < 0).all(-1)[:, None])


globals().update(by_name(LISTED))
