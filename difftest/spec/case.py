"""One attention problem, described without tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from types import NoneType
from typing import Any

from ..errors import UsageError, shown, suggest
from . import features, ids, lengths, values
from .dtypes import DTYPES
from .layouts import LAYOUTS
from .patterns import PATTERNS, TILE

AFTER = ("seed", "scale", "layout", "dtype", "causal", "mask")
WORDS: dict[str, Collection[str]] = {
    "dtype": DTYPES,
    "layout": LAYOUTS,
    "pattern": PATTERNS,
    "after": AFTER,
    **features.CHOICES,
}
# Fields for which None means "off".
OPTIONAL = ("after", "lengths", "mask", "backward", "far", "nan", "misshape", *features.COUNTS)

# `inputs.noise` packs batch, head and row into one integer, and relies on these ranges.
RANGES = {
    "batch": (1, 2**17),
    "heads_q": (1, 2**11),
    "heads_kv": (1, 2**11),
    "seqlen_q": (1, 2**24),
    "seqlen_k": (1, 2**24),
    "head_dim": (1, 2**10),
    "head_dim_v": (1, 2**10),
    "seed": (0, 2**32 - 1),
    "repeats": (1, 10**5),
}
_LIMITS = tuple((RANGES | features.COUNTS).items())
MAX_ELEMENTS = 2**33
MAX_LOGITS = 2**42
MAX_WINDOW = 2**30


@dataclass(frozen=True, kw_only=True)
class Case:
    """The shapes, options and values of one test. `Case.parse(case.id) == case`.

    `heads_kv` defaults to `heads_q`, `head_dim_v` to `head_dim`, and `scale` to 1/sqrt(head_dim).
    """

    seqlen_q: int
    seqlen_k: int
    head_dim: int
    dtype: str = "bf16"
    batch: int = 1
    heads_q: int = 1
    heads_kv: int = None  # type: ignore[assignment]
    head_dim_v: int = None  # type: ignore[assignment]
    scale: float | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    top_left: bool = False
    sinks: bool = False
    softcap: float | None = None
    k_is_v: bool = False
    layout: str = "bhsd"
    pattern: str = "randn"
    after: str | None = None
    repeats: int = 2
    seed: int = 0
    batch_invariant: bool = False
    lse_invariant: bool = False
    capture: str | None = None
    lengths: str | None = None
    packed: bool = False
    page_size: int | None = None
    spare: str = "junk"
    splits: int | None = None
    mask: str | None = None
    mask_dtype: str = "bool"
    mask_layout: str = "dense"
    topk: int | None = None
    backward: str | None = None
    far: str | None = None
    nan: str | None = None
    misshape: str | None = None

    def __post_init__(self) -> None:
        given = vars(self)
        if self.top_left is None:
            given["top_left"] = False
        for key, plain, read in _TYPES:
            if type(value := given[key]) not in plain:
                given[key] = read(key, value)
        if self.heads_kv is None:
            object.__setattr__(self, "heads_kv", self.heads_q)
        if self.head_dim_v is None:
            object.__setattr__(self, "head_dim_v", self.head_dim)
        self._check_values()
        # A field that has no effect goes back to its default, so that one call has one id.
        if self.top_left is not False and not self.masked:
            object.__setattr__(self, "top_left", False)
        if self.spare != "junk" and not self.cached:
            object.__setattr__(self, "spare", "junk")
        if not self.mask:
            vars(self).update(mask_dtype="bool", mask_layout="dense")
        elif (self.mask_dtype, self.dtype) == ("fp32", "fp32") or (
            self.mask_dtype == "bool" and self.mask in features.ADDITIVE_ONLY
        ):
            object.__setattr__(self, "mask_dtype", "same")
        self._check_combination()

    @classmethod
    def parse(cls, case_id: str) -> Case:
        """The case that has this id."""
        case_id = values.text("case id", case_id)
        try:
            case = cls(**(given := ids.decode(case_id)))
            features.check_details(given, [case])
            return case
        except UsageError as error:
            raise UsageError(f"case id {shown(case_id)}: {error}") from None

    @cached_property
    def id(self) -> str:
        return ids.encode(self)

    @property
    def softmax_scale(self) -> float:
        """The scale that the kernel is given, with the default filled in."""
        return 1 / math.sqrt(self.head_dim) if self.scale is None else self.scale

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads_q // self.heads_kv

    @property
    def kv_tiles(self) -> int:
        return -(-self.seqlen_k // TILE)

    @property
    def masked(self) -> bool:
        return self.causal or self.window is not None

    @property
    def cached(self) -> bool:
        """Whether K and V lie in a cache, which comes with `seqlens_k` and may have spare rows."""
        return bool(self.page_size or (self.lengths and not self.packed))

    @cached_property
    def sequences(self) -> list[tuple[int, int]]:
        """The queries and the keys of each batch entry. Only packed queries vary in number."""
        longest = self.seqlen_q, self.seqlen_k
        if not self.lengths:
            return [longest] * self.batch
        drawn = lengths.draw(self.lengths, self.batch, longest, self.seed)
        return drawn if self.packed else [(self.seqlen_q, keys) for _, keys in drawn]

    @property
    def has_empty_rows(self) -> bool:
        """Whether some query has no key. With a `mask` or `topk`, whether one may have none."""
        if self.mask or self.topk:
            return True
        pairs = set(self.sequences) if self.lengths else {(self.seqlen_q, self.seqlen_k)}
        left, right = self.window or (MAX_WINDOW, 0 if self.causal else MAX_WINDOW)
        allowed = left if self.top_left else 0 if self.causal else right
        return any(queries and (not keys or queries - keys > allowed) for queries, keys in pairs)

    def _predecessor(self) -> Case | None:
        """The call of the same shape that `after` asks for first, to leave a stale plan behind."""
        other = replace(self, after=None, seed=self.seed ^ 1, nan=None, misshape=None, far=None)
        match self.after:
            case None:
                return None
            case "scale":
                return replace(other, scale=0.5 if self.scale is None else None)
            case "layout":
                return replace(other, layout="bshd" if self.layout == "bhsd" else "bhsd")
            case "dtype":
                return replace(other, dtype="fp16" if self.dtype == "bf16" else "bf16")
            case "causal":
                # "lowest" takes no causal mask, and "bias" is a tensor of the same form.
                return replace(
                    other, causal=not self.causal, mask="bias" if self.mask == "lowest" else self.mask
                )
            case "mask":
                layout = "shared" if self.mask_layout == "dense" else "dense"
                return replace(other, mask_layout=layout)
        return other

    def _check_values(self) -> None:
        given = vars(self)
        for key, (low, high) in _LIMITS:
            if (value := given[key]) is not None and not low <= value <= high:
                raise UsageError(f"{key} = {shown(value)} is out of range. Use {low} to {high:,}.")
        for key, choices in WORDS.items():
            if not ((value := given[key]) is None and key in OPTIONAL) and value not in choices:
                raise UsageError(f"{key} = {shown(value)} is unknown. {suggest(value, choices)}")
        if self.scale is not None and not (self.scale == 0 or 1e-6 <= abs(self.scale) <= 1e6):
            raise UsageError(f"scale = {self.scale} is out of range. Use 0, or a size from 1e-6 to 1e6.")
        if self.capture is not None and not re.fullmatch("[0-9a-f]{16}", self.capture):
            raise UsageError(
                f"capture = {shown(self.capture)} is not valid. Use the 16 digits in its file's name."
            )
        if self.softcap is not None and not 1e-3 <= self.softcap <= 1e6:
            raise UsageError(f"softcap = {self.softcap} is out of range. Use 1e-3 to 1e6.")
        if self.window is not None and not all(0 <= side <= MAX_WINDOW for side in self.window):
            raise UsageError(
                f"window = {shown(list(self.window))} is out of range. Use 0 to {MAX_WINDOW:,} on each side; "
                "for an open side, use a number above both lengths."
            )

    def _check_combination(self) -> None:
        if self.heads_q % self.heads_kv:
            raise UsageError(
                f"heads_q = {self.heads_q} is not a multiple of heads_kv = {self.heads_kv}. "
                "Change one, or pair them: linked.heads = [{heads_q = 8, heads_kv = 2}, ...]."
            )
        if self.k_is_v and self.head_dim != self.head_dim_v:
            raise UsageError(
                f"k_is_v needs head_dim_v = head_dim, but they are {self.head_dim_v} and {self.head_dim}. "
                "Leave head_dim_v out."
            )
        for conflict in features.conflicts(self):
            raise UsageError(conflict)
        if self.after == "mask" and not self.mask:
            raise UsageError('after = "mask" needs a mask. Set one.')
        rows = self.batch * self.heads_q * self.seqlen_q
        keys = self.batch * self.heads_kv * self.seqlen_k
        for what, size, limit in (
            ("elements in one tensor", max(rows, keys) * max(self.head_dim, self.head_dim_v), MAX_ELEMENTS),
            ("logits", rows * self.seqlen_k, MAX_LOGITS),
        ):
            if size > limit:
                raise UsageError(
                    f"the case has {size:,} {what}, and the limit is {limit:,}. "
                    "Reduce batch, heads_q, seqlen_q or seqlen_k."
                )


FLAGS = tuple(field.name for field in fields(Case) if field.type == "bool")
# By annotation: the types that need no second look, and what converts or refuses any other.
_READERS: dict[str, tuple[set[type], Callable[[str, Any], Any]]] = {
    "int": ({int}, values.whole),
    "float": ({float}, values.real),
    "bool": ({bool}, values.flag),
    "str": ({str}, values.text),
    "tuple[int, int]": (set(), values.pair),
}
_TYPES = [
    (field.name, plain | {NoneType} if field.default is None else plain, read)
    for field in fields(Case)
    for plain, read in [_READERS[str(field.type).removesuffix(" | None")]]
]
