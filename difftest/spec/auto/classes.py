"""What `auto` combines. An axis sorts every case into a class, such as "pages under 64 rows".

The classes are split where libraries change path. Each has several values, and a case takes one at random.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..case import MAX_WINDOW, Case
from ..features import MASK_LAYOUTS

HEAD_DIMS = (4, 8, 16, 20, 24, 32, 40, 48, 59, 64, 72, 80, 96, 112, 120, 128, 160, 192, 256, 320, 512, 576)

Fields = dict[str, Any]
# Values for some fields. One that is a function gets the fields as they were, and returns the value.
Change = dict[str, Any]


@dataclass(frozen=True)
class Class:
    name: str
    holds: Callable[[Case], object]
    changes: list[Change]


@dataclass(frozen=True)
class Axis:
    """A case is in the first class that holds, or in none. The simplest comes first."""

    classes: tuple[Class, ...]
    is_option: bool = True  # whether a plain call has its first class


@dataclass(frozen=True)
class Sizes:
    """Those that a kernel declares."""

    head_dims: tuple[int, ...] = HEAD_DIMS
    page_size: int | None = None
    tile_m: int = 128
    tile_n: int = 128


def _each(field: str, *values: object, **others: object) -> list[Change]:
    return [{field: value, **others} for value in values]


def _named(
    field: str, classes: dict[str, tuple[object, ...]], when: str = "", is_option: bool = True
) -> Axis:
    """The classes list their values. With `when`, only a case that has that attribute is in any."""

    def one(name: str, values: tuple[object, ...]) -> Class:
        def holds(case: Case) -> bool:
            return getattr(case, field) in values and bool(not when or getattr(case, when))

        return Class(name, holds, _each(field, *values))

    return Axis(tuple(one(*item) for item in classes.items()), is_option)


def _flag(field: str, name: str, when: str = "", is_option: bool = True) -> Axis:
    return _named(field, {f"no {name}": (False,), name: (True,)}, when, is_option)


def _ranges(
    field: str,
    classes: dict[str, Callable[[Any], object]],
    values: Iterable[Any],
    changes: Callable[[Any], list[Change]] | None = None,
    is_option: bool = True,
) -> Axis:
    """The classes are tests, by which the values are sorted."""
    members: dict[str, list[Change]] = {name: [] for name in classes}
    for value in dict.fromkeys(values):
        name = next(name for name, test in classes.items() if test(value))
        members[name] += changes(value) if changes else [{field: value}]

    def one(name: str, test: Callable[[Any], object]) -> Class:
        return Class(name, lambda case: test(getattr(case, field)), members[name])

    return Axis(tuple(one(*item) for item in classes.items()), is_option)


def _is_power_of_two(number: int) -> bool:
    return not number & (number - 1)


def _narrower(dim: int) -> int:
    """128 for 192, and 512 for 576."""
    return 1 << max((dim - 1).bit_length() - 1, 0)


def _with_head_dim(dim: int) -> list[Change]:
    def of_v(old: Fields) -> int:
        wider = old["head_dim_v"] - old["head_dim"]
        return dim if not wider else 2 * dim if wider > 0 else _narrower(dim)

    return [{"head_dim": dim, "head_dim_v": of_v}]


def _head_dims(sizes: Sizes) -> Axis:
    classes: dict[str, Callable[[int], object]] = {
        "head dim 8, 16 or 32": lambda d: d in (8, 16, 32),
        "head dim 64": lambda d: d == 64,
        "head dim 128": lambda d: d == 128,
        "a head dim that is no multiple of 16": lambda d: d % 16,
        "a head dim such as 96 or 192": lambda d: d < 256,
        "head dim 256": lambda d: d == 256,
        "a head dim over 256": lambda d: True,
    }
    return _ranges("head_dim", classes, sizes.head_dims, _with_head_dim, is_option=False)


def _values() -> Axis:
    def change(width: Callable[[int], int], k_is_v: bool = False, v_in_k: bool = False) -> Change:
        return {"head_dim_v": lambda old: width(old["head_dim"]), "k_is_v": k_is_v, "v_in_k": v_in_k}

    widths = [change(_narrower), change(lambda d: 2 * d)]
    return Axis(
        (
            Class("V like K", lambda c: c.head_dim == c.head_dim_v and not c.k_is_v, [change(int)]),
            Class("Dv other than D", lambda c: not c.shares_kv, widths),
            Class("K as V", lambda c: c.k_is_v, [change(int, k_is_v=True)]),
            Class("V within K", lambda c: True, [change(_narrower, v_in_k=True)]),
        )
    )


def _heads() -> Axis:
    def pairs(*counts: tuple[int, int]) -> list[Change]:
        return [{"heads_q": q, "heads_kv": kv} for q, kv in counts]

    uneven = pairs((3, 1), (6, 2), (10, 2), (12, 2), (14, 2), (12, 1), (48, 2))
    classes = (
        Class("MHA", lambda c: c.group == 1, pairs((1, 1), (2, 2), (3, 3), (4, 4), (8, 8))),
        Class("a group of heads that is no power of two", lambda c: not _is_power_of_two(c.group), uneven),
        Class(
            "groups of 32 or more heads", lambda c: c.group >= 32, pairs((32, 1), (64, 1), (128, 1), (64, 2))
        ),
        Class("MQA", lambda c: c.heads_kv == 1, pairs((2, 1), (4, 1), (8, 1), (16, 1))),
        Class("GQA", lambda c: True, pairs((4, 2), (8, 2), (6, 3), (16, 2), (32, 2), (32, 8))),
    )
    return Axis(classes, is_option=False)


def _length(field: str, other: str, classes: dict[str, Callable[[int], object]], values: list[int]) -> Axis:
    def changes(length: int) -> list[Change]:
        def follow(old: Fields) -> int:
            """Some kernels take only equal lengths."""
            return length if old[field] == old[other] else old[other]

        return [{field: length}, {field: length, other: follow}]

    return _ranges(field, classes, values, changes, is_option=False)


def _edges(*tiles: int) -> list[int]:
    return [n for t in tiles if t <= 1024 for n in (t - 1, t, t + 1, t + t // 2, 2 * t, 2 * t + 1) if n > 0]


def _lengths(sizes: Sizes) -> list[Axis]:
    queries: dict[str, Callable[[int], object]] = {
        "one query": lambda n: n == 1,
        "2 to 8 queries": lambda n: n <= 8,
        "9 to 63 queries": lambda n: n < 64,
        "whole tiles of queries": lambda n: n % 64 == 0,
        "over 64 queries with a partial tile": lambda n: True,
    }
    keys: dict[str, Callable[[int], object]] = {
        "under 16 keys": lambda n: n < 16,
        "16 to 64 keys": lambda n: n <= 64,
        "whole tiles of keys": lambda n: n < 1024 and n % 64 == 0,
        "over 64 keys with a partial tile": lambda n: n < 1024,
        "enough keys to split": lambda n: True,
    }
    few, many = [1, 2, 3, 4, 5, 8, 9, 15, 16, 17], [300, 384, 512, 700, 1024, 1500, 2049, 4096, 4100, 8200]
    fewer = [{"seqlen_k": lambda old, n=n: old["seqlen_q"] + n} for n in (1, 40, 64, 300)]
    more = [{"seqlen_q": lambda old, n=n: old["seqlen_k"] + n} for n in (1, 40, 64, 200)]
    equal = [{"seqlen_k": lambda old: old["seqlen_q"]}, {"seqlen_q": lambda old: old["seqlen_k"]}]
    order = (
        Class("fewer queries than keys", lambda c: c.seqlen_q < c.seqlen_k, fewer),
        Class("as many queries as keys", lambda c: c.seqlen_q == c.seqlen_k, equal),
        Class("more queries than keys", lambda c: True, more),
    )
    return [
        _length("seqlen_q", "seqlen_k", queries, [*few, *_edges(32, 64, 128, sizes.tile_m), 300]),
        _length("seqlen_k", "seqlen_q", keys, [*few, *_edges(32, 64, 128, sizes.tile_n), *many]),
        Axis(order, is_option=False),
    ]


def _masks() -> list[Axis]:
    windows: dict[str, Callable[[Any], object]] = {
        "no window": lambda w: w is None,
        "a window under 64 keys to the left": lambda w: w[0] < 64 and not w[1],
        "a window of 64 or more keys to the left": lambda w: not w[1],
        "a window to both sides": lambda w: True,
    }
    left = [(n, 0) for n in (0, 1, 7, 16, 31, 40, 63, 64, 100, 127, 128, 255, 1000)]
    both = [(0, 5), (3, 3), (16, 16), (40, 8), (64, 64), (127, 127), (20, MAX_WINDOW), (MAX_WINDOW, 20)]

    def tensors(kinds: Iterable[str], *dtypes: str) -> list[Change]:
        layouts = [*MASK_LAYOUTS]
        return [
            x for m in kinds for d in dtypes for x in _each("mask_layout", *layouts, mask=m, mask_dtype=d)
        ]

    boolean = ("causal", "padding", "random", "blocks")
    additive = tensors((*boolean, "bias", "bias", "lowest"), "same", "fp32")
    masks = (
        Class("no mask", lambda c: not c.mask, [{"mask": None}]),
        Class("a boolean mask", lambda c: c.mask_dtype == "bool", tensors(boolean, "bool")),
        Class("an additive mask", lambda c: True, additive),
    )
    return [
        _flag("causal", "causal mask", is_option=False),
        _ranges("window", windows, [None, *left, *both]),
        _flag("top_left", "top-left alignment", when="masked"),
        Axis(masks),
    ]


def _storage(sizes: Sizes) -> list[Axis]:
    pages: dict[str, Callable[[Any], object]] = {
        "no pages": lambda n: n is None,
        "pages of one row": lambda n: n == 1,
        "a page size that is no power of two": lambda n: not _is_power_of_two(n),
        "pages under 64 rows": lambda n: n < 64,
        "pages of 64 or 128 rows": lambda n: n <= 128,
        "pages of 256 rows or more": lambda n: True,
    }
    page_sizes = [None, 1, 2, 8, 16, 32, 48, 61, 64, 80, 128, 256, 512, 544, sizes.page_size]
    lengths: dict[str, tuple[object, ...]] = {
        "equal lengths": (None,),
        "ragged lengths": ("ragged", "edges", "chunked", "decodes"),
        "empty sequences": ("holes", "mostly_empty"),
    }
    mla = {"dtype": "bf16", "heads_kv": 1, "head_dim_v": 512}
    deepseek = [
        {**mla, "kv_format": "v32", "head_dim": 576, "v_in_k": True, "k_is_v": False},
        {**mla, "kv_format": "v4", "head_dim": 512, "v_in_k": False, "k_is_v": True},
    ]
    formats = _named(
        "kv_format",
        {
            "no quantised cache": (None,),
            "an FP8 cache": ("fp8_head", "fp8_token"),
            "a block-scaled cache": ("mxfp8", "nvfp4"),
            "its own cache format": ("own",),
        },
    )
    spares = {"finite unused slots": ("junk", "zeros"), "NaN in unused slots": ("nan", "nan_k", "nan_v")}
    layouts = {
        "BHSD": ("bhsd",),
        "BSHD": ("bshd",),
        "other strides": ("padded", "offset", "mixed", "stride0"),
        "a last stride other than 1": ("bhds",),
    }
    return [
        _named("lengths", lengths, is_option=False),
        _flag("packed", "varlen", is_option=False),
        _ranges("page_size", pages, page_sizes, is_option=False),
        _flag("shared_prefix", "shared prefix", when="can_share_pages"),
        Axis((*formats.classes, Class("DeepSeek's cache", lambda c: True, deepseek))),
        _named("spare", {**spares}, when="cached"),
        _named("layout", {**layouts}),
    ]


def _sparse() -> list[Axis]:
    sizes: dict[str, Callable[[Any], object]] = {
        "no top-k": lambda k: k is None,
        "a top-k with a partial tile": lambda k: k % 64,
        "a top-k of whole tiles": lambda k: True,
    }
    pools = (
        Class("no second pool", lambda c: c.topk and not c.extra_topk, [{"extra_topk": None}]),
        Class(
            "a second pool",
            lambda c: c.topk,
            [x for k in (64, 128) for x in _each("extra_page_size", None, 2, 64, extra_topk=k)],
        ),
    )
    slots = {
        "some unused indices": ("mixed", "recent"),
        "unused tiles": ("gaps",),
        "no unused index": ("full",),
    }
    return [
        _ranges("topk", sizes, [None, 1, 8, 40, 64, 100, 128, 256, 512, 2048]),
        _named("topk_slots", {**slots}, when="topk"),
        _named("topk_length", {"no topk_length": (None,), "topk_length": ("row", "seq")}, when="topk"),
        _flag("out_of_range", "indices out of range", when="topk"),
        Axis(pools),
    ]


_PATTERNS: dict[str, tuple[object, ...]] = {
    "noise": ("randn", "outliers", "heavy_tails", "sharp", "q_is_k", "needles", "beacons"),
    "logits that rescale": (
        "rising",
        "rising_under",
        "rising_slow",
        "falling",
        "falling_under",
        "rows_differ",
    ),
    "hidden keys that score most": ("ramp_up", "ramp_down", "cliff"),
    "extreme logits": ("sunken", "low", "very_low", "abyss", "high", "lopsided"),
    "patterns in V": ("v_offset", "constant_v", "v_scaled", "onehot", "rank_one_v"),
    "tied logits": ("uniform", "near_ties", "two_levels", "repeated_keys", "integers"),
}


def axes(sizes: Sizes) -> list[Axis]:
    """An axis comes before those that depend on it. The classes are the same for all sizes."""
    dtypes = {"bf16": ("bf16",), "fp16": ("fp16",), "fp32": ("fp32",), "FP8": ("fp8", "fp8e5m2")}
    batches = {"one sequence": lambda n: n == 1, "2 to 8 sequences": lambda n: n <= 8, "many sequences": bool}
    splits = {"no split": lambda n: not n, "2 to 4 splits": lambda n: n <= 4, "many splits": bool}
    gradients = {
        "no backward pass": (None,),
        "all gradients": ("qkv",),
        "some gradients": ("q", "k", "v", "kv"),
    }
    return [
        _named("dtype", {**dtypes}, is_option=False),
        _head_dims(sizes),
        _values(),
        _heads(),
        _ranges("batch", {**batches}, [1, 2, 3, 4, 6, 8, 9, 17, 33, 70], is_option=False),
        *_lengths(sizes),
        *_masks(),
        *_storage(sizes),
        *_sparse(),
        _ranges(
            "scale",
            {"the default scale": lambda x: x is None, "a scale": lambda x: True},
            [None, 0.03, 0.3, 1],
        ),
        _flag("sinks", "sinks"),
        _ranges("softcap", {"no softcap": lambda x: not x, "softcap": bool}, [None, 2, 30, 50]),
        _flag("alibi", "ALiBi"),
        _ranges("splits", {**splits}, [None, 2, 3, 4, 7, 8, 16, 32, 64, 100, 128]),
        _named("backward", {**gradients}),
        _named("pattern", _PATTERNS),
    ]


# A split or tile of any size leaves a remainder of a prime length, and `needles` gives the last key weight.
LONG_TAILS: list[Change] = _each("seqlen_k", 8209, 65_543, pattern="needles")


def extremes(on_gpu: bool) -> list[tuple[Change, int]]:
    """Changes that would hide other faults, or cost too much, in every case. Each has its most cases."""
    usual = [
        *_each("scale", 0, -0.125),
        {"sinks": True, "inf_sinks": True},
        *_each("nan", "q", "k", "v"),
        *_each("after", "seed", "scale", "layout", "dtype", "causal", "mask"),
        *_each("replay", "buffers", "graph"),
        {"side_stream": True},
    ]
    far = _each("far", *(f"{name}_{axis}" for name in "qkv" for axis in ("batch", "heads", "rows")))
    costly = [(change, 1) for change in far] + [({"repeats": 200}, 4)]
    places = {"random": 8, "last": 4, "first": 2}
    nans = [(change, most) for at, most in places.items() for change in _each("nan", *"qkv", nan_at=at)]
    # Past what a signed and an unsigned 16-bit index can count.
    long = [({"seqlen_k": keys, "pattern": "beacons"}, 4) for keys in (33_000, 66_000)]
    return [(change, 8) for change in usual] + nans + long + costly * on_gpu
