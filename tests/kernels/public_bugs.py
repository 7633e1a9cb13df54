"""Twenty public bugs, held out: they were chosen and modelled by a language model that read no suite.

They measure what a suite catches only as long as no case is written for them: docs/audit.md has the figures
from before any was. Where a report gives the cause,
the trigger follows from it; otherwise it is the reported configuration. A comment marks each assumption. The
support is the real kernel's as far as it is known, and a fault of one GPU or compiler is always present.

To sweep one: difftest run pr --impl tests/kernels/public_bugs.py:NAME
Its control, with the same support and no fault, is NAME_fixed.
"""

import functools
import math

import torch
from bug_model import EXP_OVERFLOWS, PAGES, VARLEN, by_name, mla, modelled, paged_decode, same_dims
from public_backward_bugs import BACKWARD

HELD_OUT = dict(BACKWARD)
bug = functools.partial(modelled, HELD_OUT)
ALL_FLOATS = ("bf16", "fp16", "fp32")


def _group(c):
    return c.q.shape[-3] // c.k.shape[-3]


@bug(
    "llama.cpp#19115",
    "fp16-h6-hkv2-sq1-sk256-d64",
    takes="causal mask sinks softcap",
    when=lambda case: same_dims(case) and case.mask_dtype != "fp32",
    dtypes=["fp16"],
    head_dims=[64, 80, 96, 112, 128, 256],
    lse=False,
)
def head_block_spans_kv_heads(c):
    """Query heads are blocked by a power of two, and a block that spans two groups reads one KV head."""
    block = min(8, 1 << (_group(c) - 1).bit_length())
    if _group(c) % block:
        heads = c.arange(c.q.shape[1]) // block * block // _group(c)
        return c.right(k=c.k[:, heads], v=c.v[:, heads])


@bug(
    "mlx#3360",
    "bf16-sq9-sk34000-d64-mask_random-mtype_same",
    takes="causal mask sinks",
    when=lambda case: same_dims(case) and case.seqlen_q > 8 and case.mask_dtype != "fp32",
    head_dims=[64, 128],
    lse=False,
)
def mask_column_in_16_bits(c):
    """An additive mask's column is kept in a short, so keys from 32,768 on get the wrong entries."""
    if c.mask is not None and c.mask.is_floating_point() and c.k.shape[2] > 2**15:
        return c.right(mask=c.mask[..., c.arange(c.k.shape[2]) % 2**15])


@bug(
    "vllm#47188",
    "bf16-h4-hkv1-sq1-sk100-d576-dv512-causal-win8_0-vink-page16-split8",
    takes=f"causal window num_splits {PAGES}",
    when=lambda case: mla(case) and paged_decode(case),
)
def merge_ignores_window(c):
    """The splits divide the window but the merge divides the sequence, so it reads unwritten splits."""
    if c.window:
        # Assumed: left to itself, it takes a power of two of splits, of about 512 keys each.
        splits = c.num_splits or 1 << (max(1, int(c.seqlens_k.max()) // 512) - 1).bit_length()

        def used(keys):
            return math.ceil(keys / math.ceil(keys / splits)) if keys else 0

        stale = [[[used(min(keys, c.window[0] + 1)) < used(keys)]] for keys in c.seqlens_k.tolist()]
        return c.nan_in(stale)


@bug(
    "flashinfer#4299",
    "fp16-sq8-sk8-d72-causal",
    takes=f"causal softcap {VARLEN} {PAGES}",
    # The other multiples of 16 give an illegal access, which is not modelled.
    when=same_dims,
    head_dims=[d for d in range(64, 257, 8) if d % 16 or not d % 64],
)
def head_dim_rounded_down(c):
    """A head dim that is no multiple of 16 is accepted, and gives wrong values."""
    # Assumed: the columns of the partial MMA are left out of the logits.
    if (dim := c.q.shape[-1]) % 16:
        return c.right(q=c.q * (c.arange(dim) < dim // 16 * 16))


@bug(
    "aiter#3062",
    "bf16-h8-hkv1-sq1-sk256-d128-page16-far_k_batch",
    takes=f"causal {PAGES}",
    when=lambda case: paged_decode(case, 4) and case.page_size == 16 and case.group in (8, 16),
    head_dims=[128],
    lse=False,
)
def page_offset_wraps(c):
    """A page 2 GB or more into the pool, which was page 65,536 in the report, is read from its start."""
    if c.q.dtype == torch.bfloat16 and _group(c) == 8:
        k, v = (x[c.arange(len(x)) % math.ceil(2**30 / x.stride(0))] for x in (c.k, c.v))
        return c.right(k=k, v=v)


@bug(
    "jax#24491",
    "fp16-sq128-sk256-d64",
    takes="",
    when=lambda case: (
        same_dims(case)
        and case.group == 1
        and all(n % 128 == 0 or n in (16, 32, 64) for n in (case.seqlen_q, case.seqlen_k))
    ),
    dtypes=ALL_FLOATS,
    head_dims=[16, 32, 64, 128, 256],
    lse=False,
)
def keys_end_at_query_length(c):
    """With more keys than queries the output is wrong."""
    # Assumed: the loop over keys ends at the number of queries.
    return c.right(k=c.k[:, :, : c.q.shape[2]], v=c.v[:, :, : c.q.shape[2]])


@bug(
    "FlagGems#5235",
    "bf16-h2-sq4-sk512-d64-bshd",
    takes="causal window softcap alibi_slopes",
    when=same_dims,
    head_dims=range(8, 257, 8),
)
def combine_takes_row_stride(c):
    """The split-KV combine steps between output rows by the wrong stride if q is dense BSHD."""
    batch, heads, queries, dim = c.q.shape
    # Assumed: it splits over 256 keys, with no window, when half of 132 SMs would be idle.
    splits = c.k.shape[2] > 256 and not c.window and batch * heads * math.ceil(queries / 64) <= 66
    heads_become_rows = queries == 1 and _group(c) > 1
    if splits and not heads_become_rows and heads > 1 and c.q.stride(2) == heads * dim:
        return c.nan_in(c.arange(batch * heads * queries).view(batch, heads, queries) % 4 > 0)


@bug(
    "TensorRT-LLM#15739",
    "bf16-h8-hkv1-sq2-sk40-d64-causal-sinks-page32",
    takes=f"causal window sinks {PAGES}",
    when=lambda case: same_dims(case) and paged_decode(case, 32) and case.page_size in (16, 32, 64, 128),
    head_dims=[64, 128, 256],
    lse=False,
)
def sink_of_first_token_only(c):
    """In speculative decoding, only the first query token's softmax includes the sink."""
    if c.sinks is not None:
        first = c.arange(c.q.shape[2])[:, None] == 0
        return c.edited(lambda out: out.where(first, c.right(sinks=None)[0]))


@bug(
    "flashinfer#4382",
    "bf16-b2-h8-hkv1-sq5-sk520-d512-causal-page16",
    takes=f"causal window sinks {PAGES}",
    when=lambda case: same_dims(case) and paged_decode(case, 16) and case.page_size in (16, 32, 64),
    head_dims=[64, 128, 256, 512],
    lse=False,
)
def reduction_misplaces_requests(c):
    """At head dim 512 with 5 or more tokens of 8 heads, the reduction misplaces all but the first request."""
    # Assumed: the keys are split, and so reduced, when there are over 512.
    if c.q.shape[3] == 512 and _group(c) == 8 and c.q.shape[2] >= 5 and c.seqlens_k.max() > 512:
        return c.edited(lambda out: torch.cat([out[:1], out[1:].roll(1, 2)]))


@bug(
    "cudnn-frontend#414",
    "fp8-sq2-sk4096-d128",
    takes="causal top_left window q_scale k_scale v_scale",
    when=lambda case: case.head_dim <= 192 and case.head_dim_v <= 128,
    dtypes=["fp8", "fp8e5m2"],
)
def combine_writes_fp16(c):
    """FP8 prefill that splits 4,096 or more unmasked keys writes fp16 bits into its bf16 output."""
    batch, heads, queries, _ = c.q.shape
    idle_sms = batch * heads * math.ceil(queries / 128) < 148
    if queries > 1 and c.k.shape[2] >= 4096 and not (c.causal or c.window) and idle_sms:
        return c.edited(lambda out: out.half().view(torch.bfloat16))


@bug(
    "aiter#5679",
    "bf16-h16-hkv1-sq8-sk32-d576-dv512-causal-vink-page1",
    takes=f"causal {PAGES}",
    when=lambda case: mla(case) and paged_decode(case, 8) and case.heads_kv == 1 and case.heads_q % 16 == 0,
    dtypes=["bf16"],
    lse=False,
)
def mla_16_heads_8_tokens(c):
    """MLA decode of 8 tokens with 16 heads is sent to a kernel that gets that shape wrong."""
    if c.q.shape[1:3] == (16, 8):
        return c.garbled()


@bug("flash-attention#2528", "bf16-h2-hkv1-sq8-sk8-d64-causal", takes="causal", head_dims=range(8, 257, 8))
def causal_row_divided_by_group(c):
    """The causal mask divides each row's index by the GQA group, although the heads were never packed."""
    if c.causal and _group(c) > 1:
        queries, keys = c.q.shape[2], c.k.shape[2]
        seen = c.arange(keys) <= c.arange(queries)[:, None] // _group(c) + keys - queries
        return c.right(mask=seen.expand(*c.q.shape[:3], keys))


@bug(
    "lmdeploy#4920",
    "bf16-h2-sq1-sk300-d128-page64-split128",
    takes=f"causal window sinks softcap num_splits {PAGES}",
    when=lambda case: paged_decode(case) and case.page_size >= 16 and case.page_size.bit_count() == 1,
    lse=False,
)
def reduction_of_128_splits(c):
    """Triton miscompiles the addresses of the reduction over 128 splits of a V with 128 columns."""
    if c.num_splits == 128 and c.v.shape[3] == 128:
        return c.garbled()


@bug(
    "pytorch#195910",
    "bf16-h4-sq64-sk64-d64-causal",
    takes="causal top_left mask",
    when=lambda case: (
        not case.causal or (not case.mask and (case.top_left or case.seqlen_q == case.seqlen_k))
    ),
    dtypes=ALL_FLOATS,
    lse=False,
)
def causal_by_four_rows(c):
    """In 16 bits, four rows share one causal limit, so three of them see future keys."""
    if c.causal and c.q.dtype != torch.float32:
        seen = c.arange(c.k.shape[2]) <= (c.arange(c.q.shape[2])[:, None] | 3)
        return c.right(causal=False, mask=seen.expand(*c.q.shape[:3], -1))


@bug(
    "vllm#56578",
    "bf16-sq1-sk16-d64-cap50-page16-abyss",
    takes=f"causal window sinks softcap cu_seqlens_q {PAGES}",
    when=lambda case: (
        same_dims(case) and paged_decode(case, math.inf) and case.page_size % 16 == 0 and case.head_dim >= 32
    ),
    lse=False,
)
def softcap_overflows(c):
    """The softcap's tanh is a ratio of exponentials, which is NaN for a logit beyond 88 times the cap."""
    if c.softcap:
        # At 1,024 times the scale, the LSE is the largest logit.
        up, down = (c.right(scale=c.scale * by, softcap=None, sinks=None)[1] / 1024 for by in (1024, -1024))
        return c.nan_in(up.maximum(down) > EXP_OVERFLOWS * c.softcap)


@bug(
    "FlagGems#3759",
    "bf16-h32-hkv2-sq2-sk100-d576-dv512-vink-topk64",
    takes="causal indices",
    when=lambda case: mla(case) and case.topk,
    dtypes=["bf16"],
)
def sparse_group_from_wrong_divisor(c):
    """Sparse MLA finds the KV head with the wrong divisor, so the second group reads the first head."""
    if c.k.shape[1] > 1:
        heads = c.arange(c.k.shape[1]) // _group(c)
        return c.right(k=c.k[:, heads], v=c.v[:, heads])


globals().update(by_name(HELD_OUT))
