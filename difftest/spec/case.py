"""One attention problem, described without tensors. Its declarations are the table of fields.

Ids, suites, conditions, support, shrinking and coverage all read this table, so a new field is one
declaration here. field.py says what a declaration can hold.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from operator import attrgetter, is_not

from ..errors import UsageError, shown
from . import captures, conflicts, ids, values
from .dtypes import DTYPES
from .features import FAR_AXES, KV_FORMATS, MASK_LAYOUTS, SPARES
from .field import Field, declare, flag, option, read_table
from .layouts import LAYOUTS
from .lengths import LENGTHS, draw
from .patterns import PATTERNS, TILE

AFTER = ("seed", "scale", "layout", "dtype", "causal", "mask")
MAX_WINDOW = 2**30
MAX_SEED = 2**32 - 1
_MASKS = ("causal", "padding", "random", "blocks", "bias", "lowest", "captured")
_GRADIENTS = ("q", "k", "v", "kv", "qk", "qv")
_NOT_AS_A_SERVER = ("backward", "far", "misshape", "batch_invariant", "lse_invariant")
_TILES = (128, 64, 256, 32, 16, 8)


def _never(case: Case) -> bool:
    """For a keyword that a kernel may take, and that no case needs."""
    return False


def _dtype_key(word: str) -> str:
    word = word.removeprefix("torch.")
    return next((key for key, dtype in DTYPES.items() if word in (dtype.q, *dtype.spellings)), word)


@dataclass(frozen=True, kw_only=True)
class Case:
    """The shapes, options and values of one test. `Case.parse(case.id) == case`.

    `heads_kv` defaults to `heads_q`, `head_dim_v` to `head_dim`, and `scale` to 1/sqrt(head_dim).
    The fields are the keys of a suite, without the tile counts; see docs/suites.md.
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
        keywords=dict.fromkeys(("q_scale", "k_scale", "v_scale"), conflicts.is_8_bit),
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
            "few queries, many heads a group": lambda c: c.seqlen_q < TILE // 2 <= c.seqlen_q * c.group,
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
    inf_sinks: bool = flag(
        "infsinks", only_with=("sinks", "sinks"), excludes=("backward",), covers="infinite sinks"
    )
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
    v_in_k: bool = flag("vink", excludes=("backward", "nan", "misshape"), covers="V is K's first columns")
    kv_format: str | None = option(
        "kv_",
        choices=KV_FORMATS,
        excludes=("backward", "nan", "misshape"),
        keywords=dict.fromkeys(("kv_format", "head_dim_v"), _never),
        compiled=str,
        covers="quantised cache",
        simpler=(None, "fp8_token"),
    )
    lengths: str | None = option(
        "len_", choices=(*LENGTHS, "captured"), covers="variable lengths", simpler=(None, "ragged")
    )
    packed: bool = flag(
        "packed",
        excludes=("mask",),
        keywords={
            "cu_seqlens_q": lambda c: c.packed,
            "cu_seqlens_k": lambda c: c.packed and not c.page_size,
            **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), _never),
        },
        compiled=bool,
        covers="varlen (packed)",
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
    shared_prefix: bool = flag(
        "prefix",
        only_with=("can_share_pages", "2 or more sequences of several pages"),
        covers="shared prefix",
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
    topk: int | None = option(
        "topk",
        within=(1, 2**16),
        keywords={"indices": lambda c: c.topk is not None, "physical_indices": _never},
        covers={"top-k": lambda c: c.topk is not None, "paged top-k": lambda c: bool(c.topk and c.page_size)},
    )
    topk_slots: str = declare(
        "slots_",
        "mixed",
        choices=("mixed", "full", "gaps", "recent", "captured"),
        only_with=("topk", "topk"),
        simpler=("full", "mixed"),
    )
    topk_length: str | None = option(
        "tlen",
        choices=("row", "seq"),
        bare="row",
        only_with=("topk", "topk"),
        keywords={
            "topk_length": lambda c: c.topk_length is not None,
            "extra_topk_length": lambda c: bool(c.topk_length and c.extra_topk),
        },
        covers="topk_length",
        simpler=(None, "seq"),
    )
    out_of_range: bool = flag("oor", only_with=("topk", "topk"), covers="indices out of range")
    extra_topk: int | None = option(
        "xtopk",
        within=(1, 2**16),
        excludes=("causal", "window", "mask", "alibi"),
        keywords={
            **dict.fromkeys(("extra_k", "extra_indices"), lambda c: c.extra_topk is not None),
            "extra_v": lambda c: c.extra_topk is not None and not c.shares_kv,
        },
        compiled=bool,
        covers="second pool",
    )
    # Without these two, the second pool has the sizes of the first.
    extra_seqlen_k: int | None = option("xsk", within=(1, 2**24), only_with=("extra_topk", "extra_topk"))
    extra_page_size: int | None = option("xpage", within=(1, 2**24), only_with=("extra_topk", "extra_topk"))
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
    nan_at: str = declare(
        "nanat_",
        "inner",
        choices=("inner", "first", "last", "random"),
        only_with=("nan", "nan"),
        covers="NaN at an edge or a random place",
        simpler=("inner", "first", "last"),
    )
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
    replay: str | None = option(
        "replay_",
        choices=("buffers", "graph"),
        excludes=("side_stream", *_NOT_AS_A_SERVER),
        keywords={"plan": _never},
        covers="buffer reuse or graph replay",
        simpler=(None, "buffers"),
    )
    side_stream: bool = flag("stream", excludes=_NOT_AS_A_SERVER, covers="side stream")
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
            if state[name] != _DEFAULT_STATE[name] and not getattr(self, needed):
                state[name] = _DEFAULT_STATE[name]
        state["top_left"] = self.top_left and self.masked
        additive_only = self.mask_dtype == "bool" and self.mask in ("bias", "lowest")
        if additive_only or self.mask_dtype == self.dtype == "fp32":
            state["mask_dtype"] = "same"
        if self.kv_format and self.cached and self.spare == "junk":
            state["spare"] = "nan"
        for field in _EXCLUDING:
            if state[field.name] and any(getattr(self, name) for name in field.excludes):
                raise UsageError(
                    f"a {field.name} case takes no {' or '.join(field.excludes)}. Leave one out."
                )
        for conflict in conflicts.of(self):
            raise UsageError(conflict)

    @classmethod
    def parse(cls, case_id: str) -> Case:
        """Return the case that has this id."""
        case_id = values.text("case id", case_id)
        try:
            # A frozen __init__ sets each field by a call, which is a third of the time to read 100,000 ids.
            case = object.__new__(cls)
            vars(case).update(_DEFAULT_STATE, **(given := _IDS.decode(case_id)))
            case.__post_init__()
            check_details(given, [case])
            return case
        except UsageError as error:
            raise UsageError(f"case id {shown(case_id)}: {error}") from None

    @cached_property
    def id(self) -> str:
        """The case as a string, such as `bf16-sq128-sk257-d64-causal`. It fixes the inputs' bits."""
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

    @property
    def shares_kv(self) -> bool:
        """Whether V lies in K's memory."""
        return self.k_is_v or self.v_in_k

    @property
    def can_share_pages(self) -> bool:
        return self.batch > 1 and self.seqlen_k > (self.page_size or self.seqlen_k)

    @property
    def extra_keys(self) -> int:
        """The keys that each sequence has in the second pool."""
        return (self.extra_seqlen_k or self.seqlen_k) if self.extra_topk else 0

    @property
    def all_keys(self) -> int:
        return self.extra_keys + self.seqlen_k

    @cached_property
    def sequences(self) -> list[tuple[int, int]]:
        """The number of queries and of keys in each sequence. Queries vary only in a varlen (packed) case."""
        longest = self.seqlen_q, self.seqlen_k
        if not self.lengths:
            return [longest] * self.batch
        if self.capture and self.lengths == "captured":
            drawn = captures.lengths(self.capture, self.batch, longest)
        else:
            drawn = draw(self.lengths, self.batch, longest, self.seed)
        fewest = self.seqlen_q if self.lengths == "chunked" else 0
        return drawn if self.packed else [(self.seqlen_q, max(keys, fewest)) for _, keys in drawn]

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
                format = None if self.kv_format in ("v32", "v4") else self.kv_format  # They hold bf16.
                return replace(other, dtype="fp16" if self.dtype == "bf16" else "bf16", kv_format=format)
            case "causal":
                # "lowest" takes no causal mask, and "bias" is a tensor of the same form.
                mask = "bias" if self.mask == "lowest" else self.mask
                return replace(other, causal=not self.causal, mask=mask, extra_topk=None)
            case "mask":
                layout = "shared" if self.mask_layout == "dense" else "dense"
                return replace(other, mask_layout=layout)
        return other


FIELDS = read_table(Case)
FOLLOWS = {name: field.follows for name, field in FIELDS.items() if field.follows}
_DEFAULTS = [field.default for field in FIELDS.values()]
_DEFAULT_STATE = dict(zip(FIELDS, _DEFAULTS, strict=True))
_DETAILS = {name: field.only_with for name, field in FIELDS.items() if field.only_with}
_EXCLUDING = [field for field in FIELDS.values() if field.excludes]
_IDS = ids.Codec(FIELDS)


def _over_the_batch(pick: Callable[[Iterable[int]], int], side: int) -> Callable[[Case], int]:
    """Return what picks among a case's numbers of queries (side 0) or of keys (side 1)."""
    longest = attrgetter(("seqlen_q", "seqlen_k")[side])
    return lambda case: pick(pair[side] for pair in case.sequences) if case.lengths else longest(case)


_DERIVED = (
    Field(name="id", type=str, price=None),
    Field(name="group", compiled=int, price=1.05),
    Field(name="kv_tiles", price=1.0, multiples=(2,)),
    Field(name="masked", type=bool),
    Field(name="cached", type=bool, compiled=bool),
    Field(name="has_empty_rows", type=bool),
    Field(name="window_left", value=lambda c: c.window[0] if c.window else math.inf, price=1.4),
    Field(name="window_right", value=lambda c: c.window[1] if c.window else math.inf, price=1.4),
    Field(name="max_seqlen_q", value=_over_the_batch(max, 0), price=None),
    Field(name="max_seqlen_k", value=_over_the_batch(max, 1), price=None),
    Field(name="min_seqlen_q", default=0, value=_over_the_batch(min, 0), price=None),
    Field(name="min_seqlen_k", default=0, value=_over_the_batch(min, 1), price=None),
)
KEYS = FIELDS | {field.name: field for field in _DERIVED}  # the names in a condition
COUNTED = ("dtype", "batch", "heads_q", "head_dim", "kv_tiles", "layout", "pattern")  # by `difftest cases`


def _ordered(table: dict[str, Field], first: str) -> list[Field]:
    """Return the named fields and then the rest, so that a new field needs no place in the orders below."""
    return [table[name] for name in dict.fromkeys([*first.split(), *table])]


# Shrinking starts with the fields that make later runs cheaper.
SHRINK_ORDER = _ordered(
    FIELDS,
    "far after replay side_stream backward nan misshape batch_invariant lse_invariant splits extra_topk topk "
    "kv_format mask mask_layout mask_dtype "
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
