"""The values that the serving and training fields of a case can take, and which go together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..errors import UsageError
from .lengths import LENGTHS

if TYPE_CHECKING:
    from .case import Case

# What the unused rows of K and of V hold.
SPARES = {
    "junk": ("junk", "junk"),
    "zeros": ("zeros", "zeros"),
    "nan": ("nan", "nan"),
    "nan_k": ("nan", "zeros"),
    "nan_v": ("zeros", "nan"),
}
MASKS = ("causal", "padding", "random", "blocks", "bias", "lowest", "captured")
ADDITIVE_ONLY = ("bias", "lowest")
MASK_DTYPES = ("bool", "same", "fp32")
# The axes of (B, Hq, Sq, Sk) along which a mask is broadcast, with a stride of 0.
MASK_LAYOUTS: dict[str, tuple[int, ...]] = {
    "dense": (),
    "shared": (0, 1),
    "per_batch": (1,),
    "per_head": (0,),
    "per_key": (1, 2),
    "padded": (),
    "transposed": (),
}
FAR_AXES = ("batch", "heads", "rows")
CHOICES: dict[str, tuple[str, ...]] = {
    "lengths": tuple(LENGTHS),
    "spare": tuple(SPARES),
    "mask": MASKS,
    "mask_dtype": MASK_DTYPES,
    "mask_layout": tuple(MASK_LAYOUTS),
    "backward": ("qkv", "q", "k", "v", "kv", "qk", "qv"),
    "far": tuple(f"{name}_{axis}" for name in ("q", "k", "v", "mask") for axis in FAR_AXES),
    "nan": ("q", "k", "v"),
    "misshape": ("more_values", "more_keys", "wider_keys", "more_heads", "larger_batch"),
}
COUNTS = {"page_size": (1, 2**24), "splits": (1, 2**10), "topk": (1, 2**16)}

# Fields that mean something only beside another, and what each needs.
DETAILS = {"spare": "cached", "mask_dtype": "mask", "mask_layout": "mask"}
_NEEDS = {"cached": "page_size, or lengths without packed", "mask": "a mask"}


def detail(name: str, case: Case) -> str:
    """Empty where it means nothing."""
    return getattr(case, name) if getattr(case, DETAILS[name]) else ""


def check_details(asked: Iterable[str], cases: Sequence[Case]) -> None:
    """A detail that was asked for, and means nothing in any of the cases, would be dropped in silence."""
    for name in asked:
        if name in DETAILS and not any(detail(name, case) for case in cases):
            raise UsageError(
                f"{name} has no effect without {_NEEDS[DETAILS[name]]}. Add that, or leave it out."
            )


def conflicts(case: Case) -> Iterator[str]:
    """Why these fields describe no attention call."""
    stored = "packed" if case.packed else "page_size" if case.page_size else case.lengths and "lengths"
    if case.packed and (case.mask or case.topk):
        yield "a packed case takes no mask or topk. Leave one out."
    if case.backward and (case.cached or case.dtype == "fp8"):
        yield "backward needs bf16, fp16 or fp32, no page_size, and packed if it has lengths."
    if case.backward and case.k_is_v and ("k" in case.backward) != ("v" in case.backward):
        yield "with k_is_v, K and V have one gradient. Name both in backward, or neither."
    if case.dtype == "fp8" and (case.head_dim % 16 or case.head_dim_v % 16):
        yield "fp8 needs head dims that are multiples of 16, which keeps rows aligned."
    if case.k_is_v and case.spare in ("nan_k", "nan_v"):
        yield 'with k_is_v, K and V have the same spare rows. Use spare = "nan".'
    if case.mask == "lowest" and (case.masked or case.lengths or case.topk):
        yield (
            'mask = "lowest" takes no causal, window, lengths or topk, '
            "since a row that sees only such keys has no right answer."
        )
    if case.mask == "captured" and not case.capture:
        yield 'mask = "captured" needs a capture.'
    if case.nan and (stored or case.backward or case.k_is_v or case.layout == "stride0"):
        yield "nan needs a dense forward case, in which K and V have their own memory for each head."
    if case.misshape and (stored or case.mask or case.k_is_v or case.nan or case.dtype == "fp8"):
        yield "misshape needs a dense case, with no mask, k_is_v, nan or fp8."
    if (case.misshape, 1) in (("more_heads", case.heads_q), ("larger_batch", case.batch)):
        yield f"misshape = {case.misshape!r} needs 2 or more there, since a size of 1 may be broadcast."
    if case.far:
        yield from _far_conflicts(case, *case.far.split("_"))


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
    if sizes[FAR_AXES.index(axis)] < 2 or (name == "v" and case.k_is_v):
        yield f"far = {case.far!r} needs a {name} of its own, with 2 or more entries along that axis."
