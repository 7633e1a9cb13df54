"""The rules on which values of a case's fields go together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .dtypes import DTYPES
from .features import FAR_AXES, KV_FORMATS, MASK_LAYOUTS, SCALED_ACROSS_SEQUENCES

if TYPE_CHECKING:
    from .case import Case

MAX_ELEMENTS = 2**33
MAX_LOGITS = 2**42


def is_8_bit(case: Case) -> bool:
    """Whether K and V are 8-bit floats, which come with scales."""
    return DTYPES[case.dtype].kv.startswith("float8")


def of(case: Case) -> Iterator[str]:
    """Yield each reason why a case's fields do not go together."""
    if case.heads_q % case.heads_kv:
        yield (
            f"heads_q = {case.heads_q} is not a multiple of heads_kv = {case.heads_kv}. "
            "Change one, or pair them: linked.heads = [{heads_q = 8, heads_kv = 2}, ...]."
        )
    if case.k_is_v and case.head_dim != case.head_dim_v:
        yield (
            f"k_is_v needs head_dim_v = head_dim, but they are {case.head_dim_v} and {case.head_dim}. "
            "Leave head_dim_v out."
        )
    if case.backward and (case.cached or is_8_bit(case)):
        yield "backward needs bf16, fp16 or fp32, no page_size, and packed if it has lengths."
    if case.backward and case.k_is_v and ("k" in case.backward) != ("v" in case.backward):
        yield "with k_is_v, K and V have one gradient. Name both in backward, or neither."
    if (case.head_dim % 16 or case.head_dim_v % 16) and is_8_bit(case):
        yield "fp8 needs head dims that are multiples of 16, which keeps rows aligned."
    if case.shares_kv and case.spare in ("nan_k", "nan_v"):
        yield 'with k_is_v or v_in_k, K and V have the same spare rows. Use spare = "nan".'
    if case.mask == "lowest" and (case.masked or case.lengths or case.topk):
        yield (
            'mask = "lowest" takes no causal, window, lengths or topk, '
            "since a row that sees only such keys has no right answer."
        )
    if case.lengths == "chunked" and case.seqlen_k < case.seqlen_q:
        yield 'lengths = "chunked" needs a seqlen_k of at least seqlen_q.'
    for name in () if case.capture else ("mask", "lengths", "topk_slots"):
        if getattr(case, name) == "captured":
            yield f'{name} = "captured" needs a capture.'
    dense = not (case.packed or case.cached)
    if case.nan and (not dense or case.backward or case.k_is_v or case.layout == "stride0"):
        yield "nan needs a dense forward case, in which K and V have their own memory for each head."
    if case.misshape and (not dense or case.mask or case.k_is_v or case.nan or is_8_bit(case)):
        yield "misshape needs a dense case, with no mask, k_is_v, nan or fp8."
    if (case.misshape, 1) in (("more_heads", case.heads_q), ("larger_batch", case.batch)):
        yield f"misshape = {case.misshape!r} needs 2 or more there, since a size of 1 may be broadcast."
    if case.far:
        yield from _far_conflicts(case, *case.far.split("_"))
    if case.after == "mask" and not case.mask:
        yield 'after = "mask" needs a mask. Set one.'
    if case.v_in_k and case.head_dim_v >= case.head_dim:
        yield "v_in_k needs head_dim_v below head_dim, such as 512 and 576. If they are equal, use k_is_v."
    if case.extra_topk and (not (case.topk and case.page_size) or is_8_bit(case)):
        yield "extra_topk needs topk and page_size, which describe the first pool, and no 8-bit dtype."
    if case.shared_prefix and is_8_bit(case):
        yield "shared_prefix takes no 8-bit dtype, whose scales differ between sequences. Use a kv_format."
    if case.kv_format:
        yield from _format_conflicts(case, case.kv_format)
    rows = case.batch * case.heads_q * case.seqlen_q
    keys = case.batch * case.heads_kv * case.all_keys
    for what, size, limit in (
        ("elements in one tensor", max(rows, keys) * max(case.head_dim, case.head_dim_v), MAX_ELEMENTS),
        ("logits", rows * case.all_keys, MAX_LOGITS),
    ):
        if size > limit:
            yield (
                f"the case has {size:,} {what}, and the limit is {limit:,}. "
                "Reduce batch, heads_q, seqlen_q or seqlen_k."
            )


def _far_conflicts(case: Case, name: str, axis: str) -> Iterator[str]:
    of_queries = name in ("q", "mask")
    sizes = [case.batch, *((case.heads_q, case.seqlen_q) if of_queries else (case.heads_kv, case.seqlen_k))]
    if case.page_size and not of_queries:
        sizes = [2, case.heads_kv, case.page_size]
    elif case.packed:
        sizes[0] = 1
    if name == "mask":
        sizes = [1 if not case.mask or i in MASK_LAYOUTS[case.mask_layout] else sizes[i] for i in range(3)]
    elif name != "q" and case.layout == "stride0":
        sizes[1] = 1
    if sizes[FAR_AXES.index(axis)] < 2 or (name == "v" and case.shares_kv):
        yield f"far = {case.far!r} needs a {name} of its own, with 2 or more entries along that axis."


def _format_conflicts(case: Case, name: str) -> Iterator[str]:
    if case.dtype not in ("bf16", "fp16"):
        yield "kv_format needs a dtype of bf16 or fp16, which Q and the output have."
    needs = {"v32": (576, 512), "v4": (512, 512)}.get(name)
    if needs and (case.head_dim, case.head_dim_v, case.heads_kv, case.dtype, case.shares_kv) != (
        *needs,
        1,
        "bf16",
        True,
    ):
        shared = "head_dim_v = 512, v_in_k" if name == "v32" else "k_is_v"
        yield f"kv_format = {name!r} needs bf16, heads_kv = 1, head_dim = {needs[0]} and {shared}."
    if case.head_dim % KV_FORMATS[name] or case.head_dim_v % KV_FORMATS[name]:
        yield f"kv_format = {name!r} needs head dims that are multiples of {KV_FORMATS[name]}."
    if case.layout == "stride0":
        yield 'a kv_format has its own strides, so it takes no layout = "stride0".'
    if case.far and case.far[0] in "kv" and not (case.page_size and case.far[2:] == "batch"):
        yield "in a kv_format, far can move only pages: use page_size, and k_batch or v_batch."
    if case.batch_invariant and name in SCALED_ACROSS_SEQUENCES:
        yield f"batch_invariant takes no kv_format = {name!r}, where a scale may depend on other sequences."
