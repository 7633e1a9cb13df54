"""One attention problem, described without tensors. Its declarations are the table of fields.

Ids, suites, conditions, support, shrinking and coverage all read this table, so a new field is one
declaration here. field.py says what a declaration can hold.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from operator import is_not

from ..errors import UsageError, shown
from . import ids, values
from .dtypes import DTYPES
from .features import FAR_AXES, MASK_LAYOUTS, SPARES
from .field import Field, declare, flag, option, read_table
from .layouts import LAYOUTS
from .lengths import LENGTHS, draw
from .patterns import PATTERNS, TILE

AFTER = ("seed", "scale", "layout", "dtype", "causal", "mask")
MAX_ELEMENTS = 2**33
MAX_LOGITS = 2**42
MAX_WINDOW = 2**30
MAX_SEED = 2**32 - 1
_MASKS = ("causal", "padding", "random", "blocks", "bias", "lowest", "captured")
_GRADIENTS = ("q", "k", "v", "kv", "qk", "qv")
_TILES = (128, 64, 256, 32, 16, 8)


def is_8_bit(case: Case) -> bool:
    """Whether K and V are 8-bit floats, which come with scales."""
    return DTYPES[case.dtype].kv.startswith("float8")


def _dtype_key(word: str) -> str:
    word = word.removeprefix("torch.")
    return next((key for key, dtype in DTYPES.items() if word in (dtype.q, *dtype.spellings)), word)


@dataclass(frozen=True, kw_only=True)
class Case:
    """The shapes, options and values of one test. `Case.parse(case.id) == case`.

    `heads_kv` defaults to `heads_q`, `head_dim_v` to `head_dim`, and `scale` to 1/sqrt(head_dim).
    """

    # Users store ids, which list the fields in this order: never change a token or a default, or swap two.
    # `inputs.noise` packs batch, head and row into one integer, and relies on the sizes' ranges.
    dtype: str = declare(
        "",
        "bf16",
        choices=DTYPES,
        regex="|".join([*DTYPES, "(bf|fp)[0-9]+"]),
        in_every_id=True,
        canonical=_dtype_key,
        keywords=dict.fromkeys(("q_scale", "k_scale", "v_scale"), is_8_bit),
        compiled=str,
        simpler=("bf16", "fp16"),
    )
    batch: int = declare("b", 1, within=(1, 2**17), price=1.05)
    heads_q: int = declare("h", 1, within=(1, 2**11), price=1.1)
    heads_kv: int = declare(
        "hkv",
        follows="heads_q",
        within=(1, 2**11),
        covers={
            "MHA": lambda c: c.group == 1,
            "GQA": lambda c: c.group > 1 and c.heads_kv > 1,
            "MQA": lambda c: c.group > 1 and c.heads_kv == 1,
        },
        price=1.1,
    )
    seqlen_q: int = declare(
        "sq",
        within=(1, 2**24),
        covers={
            "decode": lambda c: c.seqlen_q == 1,
            "heads packed into M": lambda c: c.seqlen_q < TILE // 2 <= c.seqlen_q * c.group,
            "partial Q tile": lambda c: c.seqlen_q % TILE != 0,
        },
        price=1.15,
        multiples=_TILES,
    )
    seqlen_k: int = declare(
        "sk",
        within=(1, 2**24),
        covers={"partial KV tile": lambda c: c.seqlen_k % TILE != 0},
        price=1.15,
        multiples=_TILES,
    )
    head_dim: int = declare("d", within=(1, 2**10), compiled=int, price=1.0, multiples=(64, 32, 16, 8))
    head_dim_v: int = declare(
        "dv",
        follows="head_dim",
        within=(1, 2**10),
        compiled=int,
        covers={"Dv differs from D": lambda c: c.head_dim_v != c.head_dim},
        price=1.2,
    )
    scale: float | None = option(
        "scale",
        valid=(
            lambda x: x == 0 or 1e-6 <= abs(x) <= 1e6,
            "is out of range. Use 0, or a size from 1e-6 to 1e6.",
        ),
        keywords="scale",
        covers="scale",
        value=lambda c: c.softmax_scale,
        price=1.4,
    )
    causal: bool = flag(
        "causal",
        keywords="causal",
        compiled=bool,
        covers={
            "causal, bottom-right": lambda c: c.causal and not c.top_left,
            "causal, top-left": lambda c: c.causal and c.top_left,
        },
    )
    window: tuple[int, int] | None = option(
        "win",
        valid=(
            lambda sides: all(0 <= side <= MAX_WINDOW for side in sides),
            f"is out of range. Use 0 to {MAX_WINDOW:,} on each side; "
            "for an open side, use a number above both lengths.",
        ),
        keywords="window",
        compiled=bool,
        covers={"window": lambda c: c.window is not None, "empty rows": lambda c: c.has_empty_rows},
        value=lambda c: c.window is not None,
    )
    top_left: bool = flag("topleft", keywords="top_left")
    sinks: bool = flag("sinks", keywords="sinks", compiled=bool, covers="sinks")
    softcap: float | None = option(
        "cap",
        valid=(lambda x: 1e-3 <= x <= 1e6, "is out of range. Use 1e-3 to 1e6."),
        canonical=lambda x: x or None,
        keywords="softcap",
        compiled=bool,
        covers="softcap",
        price=1.4,
    )
    alibi: bool = flag("alibi", keywords="alibi_slopes", compiled=bool, covers="ALiBi")
    k_is_v: bool = flag("kisv", covers="K is V")
    lengths: str | None = option("len_", choices=LENGTHS, covers="variable lengths", simpler=(None, "ragged"))
    packed: bool = flag(
        "packed",
        excludes=("mask", "topk"),
        keywords={
            "cu_seqlens_q": lambda c: c.packed,
            "cu_seqlens_k": lambda c: c.packed and not c.page_size,
            **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), lambda c: False),
        },
        compiled=bool,
        covers="packed",
        along=({"lengths": None},),
    )
    page_size: int | None = option(
        "page",
        within=(1, 2**24),
        keywords={"page_table": lambda c: c.page_size is not None, "seqlens_k": lambda c: c.cached},
        compiled=int,
        covers="paged KV",
        along=({"batch": 2}, {"far": None}),
    )
    spare: str = declare(
        "spare_",
        "junk",
        choices=SPARES,
        only_with=("cached", "page_size, or lengths without packed"),
        simpler=("junk", "nan_k", "nan_v"),
        simpler_if=lambda new, old: new == "junk" or old == "nan",
    )
    splits: int | None = option(
        "split", within=(1, 2**10), keywords="num_splits", compiled=bool, covers="split-KV"
    )
    mask: str | None = option(
        "mask_",
        choices=_MASKS,
        keywords="mask",
        covers={
            "boolean mask": lambda c: c.mask is not None and c.mask_dtype == "bool",
            "additive mask": lambda c: c.mask is not None and c.mask_dtype != "bool",
        },
        simpler=(None, *_MASKS),
        along=({"after": None}, {"far": None}, {"after": None, "far": None}),
    )
    mask_dtype: str = declare(
        "mtype_",
        "bool",
        choices=("bool", "same", "fp32"),
        only_with=("mask", "a mask"),
        simpler=("bool", "same"),
    )
    mask_layout: str = declare("mlayout_", "dense", choices=MASK_LAYOUTS, only_with=("mask", "a mask"))
    topk: int | None = option("topk", within=(1, 2**16), keywords="indices", covers="top-k")
    backward: str | None = option(
        "bwd",
        choices=("qkv", *_GRADIENTS),
        bare="qkv",
        compiled=bool,
        covers="backward",
        simpler=(None, *_GRADIENTS),
        simpler_if=lambda new, old: set(new or "") < set(old),
    )
    # Each value of `far`, `nan` and `misshape` tests other code in a kernel, so none is simpler than another.
    far: str | None = option(
        "far_",
        choices=[f"{name}_{axis}" for name in ("q", "k", "v", "mask") for axis in FAR_AXES],
        covers="offsets past 2^32",
    )
    nan: str | None = option("nan_", choices=("q", "k", "v"), covers="NaN in an input")
    misshape: str | None = option(
        "bad_",
        choices=("more_values", "more_keys", "wider_keys", "more_heads", "larger_batch"),
        covers="shapes to refuse",
    )
    layout: str = declare("", "bhsd", choices=LAYOUTS, simpler=("bhsd", "bshd"))
    pattern: str = declare("", "randn", choices=PATTERNS)
    capture: str | None = option(
        "rec",
        valid=(re.compile("[0-9a-f]{16}").fullmatch, "is not valid. Use the 16 digits in its file's name."),
        regex="[0-9a-f]{16}",
        along=({"mask": "random"},),
        price=None,
    )
    after: str | None = option("after_", choices=AFTER, covers="after another call", on_term=False)
    batch_invariant: bool = flag("batchinv")
    lse_invariant: bool = flag("lseinv", keywords="return_lse")
    repeats: int = declare("rep", 2, within=(1, 10**5), covers={"many repeats": lambda c: c.repeats >= 100})
    seed: int = declare("seed", 0, within=(0, MAX_SEED), price=None)

    def __post_init__(self) -> None:
        state = vars(self)
        if self.top_left is None:
            state["top_left"] = False
        # A run builds 100,000 cases, so fields at their default are not looked at.
        for field in compress(FIELDS.values(), map(is_not, state.values(), _DEFAULTS)):
            state[field.name] = field.checked(state[field.name])
        for name, leader in FOLLOWS.items():
            state[name] = state[name] or state[leader]
        # A field that has no effect goes back to its default, so that one call has one id.
        for name, (needed, _) in _DETAILS.items():
            if state[name] != (default := FIELDS[name].default) and not getattr(self, needed):
                state[name] = default
        state["top_left"] = self.top_left and self.masked
        additive_only = self.mask_dtype == "bool" and self.mask in ("bias", "lowest")
        if additive_only or self.mask_dtype == self.dtype == "fp32":
            state["mask_dtype"] = "same"
        for conflict in _conflicts(self):
            raise UsageError(conflict)

    @classmethod
    def parse(cls, case_id: str) -> Case:
        """Return the case that has this id."""
        case_id = values.text("case id", case_id)
        try:
            case = cls(**(given := _IDS.decode(case_id)))
            check_details(given, [case])
            return case
        except UsageError as error:
            raise UsageError(f"case id {shown(case_id)}: {error}") from None

    @cached_property
    def id(self) -> str:
        return _IDS.encode(self)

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
        """Whether K and V lie in a cache, which comes with `seqlens_k` and may have unused slots."""
        return bool(self.page_size or (self.lengths and not self.packed))

    @cached_property
    def sequences(self) -> list[tuple[int, int]]:
        """The number of queries and of keys in each sequence. Queries vary only in a varlen (packed) case."""
        longest = self.seqlen_q, self.seqlen_k
        if not self.lengths:
            return [longest] * self.batch
        drawn = draw(self.lengths, self.batch, longest, self.seed)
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


def _conflicts(case: Case) -> Iterator[str]:
    """Yield each reason why a case's fields do not go together. A rule on their values belongs here."""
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
    for field in _EXCLUDING:
        if getattr(case, field.name) and any(getattr(case, x) for x in field.excludes):
            yield f"a {field.name} case takes no {' or '.join(field.excludes)}. Leave one out."
    if case.backward and (case.cached or is_8_bit(case)):
        yield "backward needs bf16, fp16 or fp32, no page_size, and packed if it has lengths."
    if case.backward and case.k_is_v and ("k" in case.backward) != ("v" in case.backward):
        yield "with k_is_v, K and V have one gradient. Name both in backward, or neither."
    if (case.head_dim % 16 or case.head_dim_v % 16) and is_8_bit(case):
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
    rows = case.batch * case.heads_q * case.seqlen_q
    keys = case.batch * case.heads_kv * case.seqlen_k
    for what, size, limit in (
        ("elements in one tensor", max(rows, keys) * max(case.head_dim, case.head_dim_v), MAX_ELEMENTS),
        ("logits", rows * case.seqlen_k, MAX_LOGITS),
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
    if sizes[FAR_AXES.index(axis)] < 2 or (name == "v" and case.k_is_v):
        yield f"far = {case.far!r} needs a {name} of its own, with 2 or more entries along that axis."


FIELDS = read_table(Case)
FOLLOWS = {name: field.follows for name, field in FIELDS.items() if field.follows}
_DEFAULTS = [field.default for field in FIELDS.values()]
_DETAILS = {name: field.only_with for name, field in FIELDS.items() if field.only_with}
_EXCLUDING = [field for field in FIELDS.values() if field.excludes]
_IDS = ids.Codec(FIELDS)

_DERIVED = (
    Field(name="id", type=str, price=None),
    Field(name="group", compiled=int, price=1.05),
    Field(name="kv_tiles", price=1.0, multiples=(2,)),
    Field(name="masked", type=bool),
    Field(name="cached", type=bool, compiled=bool),
    Field(name="has_empty_rows", type=bool),
    Field(name="window_left", value=lambda c: c.window[0] if c.window else math.inf, price=1.4),
    Field(name="window_right", value=lambda c: c.window[1] if c.window else math.inf, price=1.4),
    Field(name="max_seqlen_q", value=lambda c: max(queries for queries, _ in c.sequences), price=None),
    Field(name="min_seqlen_q", default=0, value=lambda c: min(rows for rows, _ in c.sequences), price=None),
    Field(name="min_seqlen_k", default=0, value=lambda c: min(keys for _, keys in c.sequences), price=None),
)
KEYS = FIELDS | {field.name: field for field in _DERIVED}  # the names in a condition
COUNTED = ("dtype", "batch", "heads_q", "head_dim", "kv_tiles", "layout", "pattern")  # by `difftest cases`


def _ordered(table: dict[str, Field], first: str) -> list[Field]:
    """Return the named fields and then the rest, so that a new field needs no place in the orders below."""
    return [table[name] for name in dict.fromkeys([*first.split(), *table])]


# Shrinking starts with the fields that make later runs cheaper.
SHRINK_ORDER = _ordered(
    FIELDS,
    "far after backward nan misshape batch_invariant lse_invariant splits topk mask mask_layout mask_dtype "
    "page_size lengths packed spare layout sinks softcap window causal top_left k_is_v scale pattern capture",
)
# Of two switches that hold for the same cases, a report names the earlier.
TERM_ORDER = _ordered(
    KEYS,
    "causal window masked sinks softcap top_left k_is_v has_empty_rows batch_invariant lse_invariant "
    "packed cached lengths page_size splits mask topk backward far nan misshape",
)
# A run is sorted by these.
_BY_KERNEL = "dtype head_dim head_dim_v packed cached page_size splits backward window causal"
COMPILED = [(field.name, field.compiled) for field in _ordered(KEYS, _BY_KERNEL) if field.compiled]
# Each keyword of a kernel, and whether a case needs it. A skip names the first that is missing.
_BY_KEYWORD = "scale causal top_left window sinks softcap lse_invariant packed page_size splits mask topk"
KEYWORDS = {name: test for f in _ordered(FIELDS, _BY_KEYWORD) for name, test in f.tests(f.keywords).items()}


def check_details(asked: Iterable[str], cases: Sequence[Case]) -> None:
    """Raise UsageError for a field that was asked for and has no effect in any of the cases."""
    for name in asked:
        if name in _DETAILS and not any(getattr(case, _DETAILS[name][0]) for case in cases):
            raise UsageError(f"{name} has no effect without {_DETAILS[name][1]}. Add that, or leave it out.")
