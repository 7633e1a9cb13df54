"""The inverse of `Arguments`: the problem that a user's call describes, with every argument validated."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import suggest
from ..spec import values
from ..spec.case import Case
from ..spec.dtypes import DTYPES, DType
from . import call_formats, call_indices
from .call_indices import LENGTH_OF, Listed, read_listed
from .call_sequences import read_keys, read_queries
from .conventions import NO_KEY
from .format_values import round_trip
from .formats import KVFormat
from .outputs import OutputStorage
from .problem import OPTIONS, TENSOR_FIELDS, Problem, has_narrow_fp8_sums
from .storage import SEQUENCE_KEYWORDS, Quantized, Storage

# These are valid in a call, and have no bearing on the right answer.
_COUNTS = ("num_splits", "max_seqlen_q", "max_seqlen_k")
_HINTS = {"return_lse": values.truth} | dict.fromkeys(_COUNTS, values.whole)
_READERS = OPTIONS | _HINTS | {"head_dim_v": values.positive}
_POOLS = ("k", "v", "extra_k", "extra_v")
_OF_TOPK = (*LENGTH_OF, *LENGTH_OF.values())
KEYWORDS = (
    *_READERS,
    *TENSOR_FIELDS,
    *SEQUENCE_KEYWORDS,
    *_POOLS[2:],
    "physical_indices",
    "kv_format",
    "plan",
)
# With these a key's position matters, and not only its slot.
_BY_POSITION = ("window", "mask", "alibi_slopes")
# Each keyword, and those of which it needs one.
_NEEDS = {
    "topk_length": ("indices", "physical_indices"),
    "extra_k": ("extra_indices",),
    "extra_v": ("extra_k",),
    "extra_indices": ("extra_k",),
    "extra_topk_length": ("extra_indices",),
}
_INTEGERS = (torch.int32, torch.int64)
_DENSE_AXES = "(batch, heads, length, head dim)"


class GivenCall(NamedTuple):
    problem: Problem
    outputs: OutputStorage
    # q, the pools and what locates their sequences: as given, but unpacked and with four axes.
    buffers: dict[str, Tensor]
    compacted: bool  # whether a pool of `problem` has only the listed keys, whose positions mean nothing
    out_of_range: bool  # whether an index past the last key marked an unused slot


@torch.no_grad()
def read_call(
    q: Tensor,
    k: Any,
    v: Any,
    *,
    q_format: KVFormat | str | None = None,
    lse_sink: bool = True,
    empty_lse: float = NO_KEY,
    case: Case | None = None,
    scans_cache: bool = True,
    **keywords: Any,
) -> GivenCall:
    """Reads the arguments that an adapter gets, or raises ValueError. `check_finite` is a separate step.

    `case` is the one that they were made from, if there is one. Unless it `scans_cache`, the problem of a
    top-k call may still need `without_unread_nans`.
    """
    given = {name: x for name, x in keywords.items() if x is not None and name != "plan"} | {"k": k, "v": v}
    given |= {name: read(name, given[name]) for name, read in _READERS.items() if name in given}
    _check_tensor("q", q, q)
    _check_needs(given)
    format = call_formats.read_format("kv_format", given.pop("kv_format", None), q.dtype, q.device)
    for name, x in given.items():
        if name not in _READERS and not (format and name in _POOLS):
            _check_tensor(name, x, q)
    given |= _pools(q, given, format, case)
    _check_shapes(q, given)
    dtypes = _dtypes(q, *((q, q) if format else (given["k"], given["v"])))
    located = {"q": q} | {name: given[name] for name in (*_POOLS, *SEQUENCE_KEYWORDS) if name in given}
    buffers = {name: x[(None,) * (4 - x.dim())] for name, x in located.items()}

    fields = {
        name: given[name] for name in (*OPTIONS, *TENSOR_FIELDS) if name in given and name not in _OF_TOPK
    }
    queries, of_q = read_queries(q, given)
    scale = fields.pop("scale", 1 / math.sqrt(q.shape[-1]))
    problem = Problem(_load(of_q, buffers["q"]), given["k"], given["v"], scale, **fields)
    problem, of_k, lists = _with_keys(problem, queries, of_q, given, buffers)
    problem = replace(problem, mask=_broadcast_mask(problem))
    _check_tensor_fields(problem)
    problem = _dequantized(problem, dtypes)
    if lists and (scans_cache or format):
        problem = call_indices.without_unread_nans(problem)
    if format:
        k = call_formats.narrowed(problem.k, q.dtype)
        v = k if problem.v is problem.k else call_formats.narrowed(problem.v, q.dtype)
        problem = replace(problem, k=k, v=v)
    if of_query := call_formats.read_format("q_format", q_format, q.dtype, q.device):
        call_formats.check_head_dim(of_query, q.shape[-1])
        problem = replace(problem, quantized_q=of_q.load(round_trip(of_query, buffers["q"])).contiguous())
    if not isinstance(empty_lse, float) or not math.isinf(empty_lse):
        raise values.invalid("empty_lse", empty_lse, "-math.inf or math.inf")
    problem = replace(
        problem,
        infinite_sinks=problem.sinks is not None and bool(problem.sinks.isinf().any()),
        lse_sink=values.truth("lse_sink", lse_sink),
        empty_lse=empty_lse,
    )
    compacted = isinstance(of_k, call_indices.ListedSlots) or problem.extra_keys > 0
    beyond = any(each.out_of_range for each in lists)
    return GivenCall(problem, OutputStorage(problem, of_q, of_k), buffers, compacted, beyond)


def check_keywords(function: str, names: Iterable[str], others: Iterable[str] = ()) -> None:
    """Raises TypeError for a name that is no keyword of an adapter. `others` are the function's own."""
    for name in sorted(set(names) - set(KEYWORDS)):
        remedy = suggest(name, [*KEYWORDS, *others])
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}. {remedy}")


def check_finite(problem: Problem) -> None:
    if not all(x.isfinite().all() for x in (problem.q, problem.k, problem.v)):
        raise ValueError("q, k and v must be finite")


def lies_in(v: Tensor, k: Tensor) -> bool:
    """Whether v is k, or a view of its first columns."""
    same_start = v.untyped_storage() is k.untyped_storage() and v.storage_offset() == k.storage_offset()
    return same_start and (v.stride(), v.shape[:-1]) == (k.stride(), k.shape[:-1])


def _pools(q: Tensor, given: dict[str, Any], format: KVFormat | None, case: Case | None) -> dict[str, Tensor]:
    """K and V of each pool as plain tensors, with V cut to `head_dim_v`."""
    pools: dict[str, Tensor] = {}
    for name in filter(given.__contains__, _POOLS):
        x, of_k = given[name], name.replace("v", "k")
        if name != of_k and x is given[of_k]:
            x = pools[of_k]
        elif format:
            x = call_formats.unpack(name, x, format, q, case)
            if name in ("k", "v") and "cu_seqlens_k" in given and len(x) == 1:
                # With no keys at all, a packed cache still has one slot.
                x = x[0] if given["cu_seqlens_k"].any() else x[0, :, :0]
        pools[name] = x
    if "extra_k" in pools and "extra_v" not in pools:
        if not lies_in(pools["v"], pools["k"]):
            raise ValueError("extra_k needs extra_v, unless v is k or a view of its first columns")
        pools["extra_v"] = _first_columns(pools["extra_k"], pools["v"].shape[-1])
    if width := given.get("head_dim_v"):
        if pools["v"].shape[-1:] < (width,):
            raise values.invalid(
                "head_dim_v", width, f"at most the last size of v, {tuple(pools['v'].shape)}"
            )
        pools |= {name: _first_columns(x, width) for name, x in pools.items() if name.endswith("v")}
    return pools


def _first_columns(x: Tensor, count: int) -> Tensor:
    return x[..., :count] if x.dim() and x.shape[-1] > count else x


def _with_keys(
    problem: Problem, queries: list[int], of_q: Storage, given: dict[str, Any], buffers: dict[str, Tensor]
) -> tuple[Problem, Storage, list[Listed]]:
    """The problem with dense k and v, sequences and indices. Also the storage of k, and each pool's lists."""

    def physical(name: str, pool: Tensor) -> Listed:
        return read_listed(name, given, problem.q, of_q, pool.shape[0] * pool.shape[2])

    def loaded(pool: str, rows: Storage) -> list[Tensor]:
        names = "k" if given[f"{pool}v"] is given[f"{pool}k"] else "kv"
        return [_load(rows, buffers[pool + name]) for name in names]

    lists, of_k = {}, Storage()
    slots = physical("physical_indices", buffers["k"]) if "physical_indices" in given else None
    if slots and not given.keys() & {"indices", *_BY_POSITION}:
        # The lists alone say which keys a row sees, as they do for a kernel that takes only them.
        lists[""], listed_slots = call_indices.compacted(slots)
        of_k, keys = listed_slots, [listed_slots.numbers.shape[1]] * len(queries)
        problem, varies = replace(problem, causal=False, top_left=False), "cu_seqlens_q" in given
    else:
        reach = None if given.keys() & LENGTH_OF else problem.left_reach
        keys, of_k = read_keys(given["k"], queries, reach, given)
        varies = bool(given.keys() & SEQUENCE_KEYWORDS)
        if given.keys() & LENGTH_OF:
            limits = torch.tensor(keys, device=problem.q.device)[:, None, None]
            if slots:
                lists[""] = call_indices.logical(slots, of_k, limits, buffers["k"].shape[2])
            if "indices" in given:
                listed = read_listed("indices", given, problem.q, of_q, limits)
                if slots and not torch.equal(listed.counted, lists[""].counted):
                    raise ValueError("indices and physical_indices list different keys. Leave one out.")
                lists[""] = listed
    dense, extra = loaded("", of_k), 0
    if "extra_k" in given:
        if problem.causal or given.keys() & _BY_POSITION or problem.q.element_size() == 1:
            raise ValueError(
                f"a second pool goes with none of causal, {', '.join(_BY_POSITION)} and an FP8 q"
            )
        lists["extra_"], rows = call_indices.compacted(physical("extra_indices", buffers["extra_k"]))
        more, extra = loaded("extra_", rows), rows.numbers.shape[1]
        dense = [torch.cat([more[-i], dense[-i]], 2) for i in range(max(len(more), len(dense)))]
    fields: dict[str, Any] = {"k": dense[0], "v": dense[-1], "extra_keys": extra}
    for pool, listed in lists.items():
        fields |= {f"{pool}indices": listed.indices.int(), f"{pool}topk_length": listed.lengths}
    sequences = [(rows, extra + n) for rows, n in zip(queries, keys, strict=True)] if varies else None
    return replace(problem, **fields, sequences=sequences), of_k, list(lists.values())


def _load(rows: Storage, x: Tensor) -> Tensor:
    # Bytes can be gathered whatever the dtype.
    return rows.load(x.view(torch.uint8)).view(x.dtype) if x.element_size() == 1 else rows.load(x)


def _check_needs(given: dict[str, Any]) -> None:
    for name, needed in (*_NEEDS.items(), ("extra_indices", _NEEDS["topk_length"])):
        if name in given and not given.keys() & needed:
            raise ValueError(f"{name} needs {' or '.join(needed)}")
    k = given["k"]
    packed = isinstance(k, tuple) or (isinstance(k, Tensor) and k.dtype in (torch.uint8, torch.int8))
    if packed and "kv_format" not in given:
        raise ValueError("k must be a torch tensor of floats. For a packed cache, pass kv_format.")


def _check_tensor(name: str, x: object, q: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a torch tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested or x.is_meta:
        raise ValueError(f"{name} must be a dense tensor with values, not a sparse, nested or meta one")
    if x.device != q.device:
        raise ValueError(f"{name} must be on one device with q, which is on {q.device}, not on {x.device}")
    axes = 2 if name == "page_table" else 1
    if name in SEQUENCE_KEYWORDS and (x.dtype not in _INTEGERS or x.dim() != axes or not x.numel()):
        raise ValueError(f"{name} must be non-empty, {axes}-D and int32, not {tuple(x.shape)} of {x.dtype}")
    if name in _OF_TOPK and x.dtype not in _INTEGERS:
        raise ValueError(f"{name} must be {torch.int32}, not {x.dtype}")


def _check_shapes(q: Tensor, given: dict[str, Any]) -> None:
    k, v = given["k"], given["v"]
    shapes = f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}"
    for x, offsets in ((q, "cu_seqlens_q"), (k, "cu_seqlens_k"), (v, "cu_seqlens_k")):
        # Only varlen K and V can have no rows.
        if offsets in given and (x.dim() != 3 or 0 in x.shape[::2] or not q.numel()):
            raise ValueError(f"{offsets} needs non-empty tensors of (heads, total, head dim), but {shapes}")
        if offsets not in given and (x.dim() != 4 or not x.numel()):
            raise ValueError(f"q, k and v must be non-empty and {_DENSE_AXES}, but {shapes}")
    other_batch = not given.keys() & {*SEQUENCE_KEYWORDS, "physical_indices"} and len(q) != len(k)
    if other_batch or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or q.shape[-3] % k.shape[-3]:
        raise ValueError(f"expected (B, Hq, Sq, D), (B, Hkv, Sk, D) and (B, Hkv, Sk, Dv), but {shapes}")
    for name, like in (("extra_k", k), ("extra_v", v)) if "extra_k" in given else ():
        x, pages = given[name], given["extra_k"].shape[::2]
        right = x.dim() == 4 and x.numel() and x.shape[1::2] == like.shape[-3::2] and x.shape[::2] == pages
        if not right or x.dtype != like.dtype:
            raise ValueError(
                f"{name} must be (pages, {like.shape[-3]}, page size, {like.shape[-1]}) of {like.dtype}, "
                f"not {tuple(x.shape)} of {x.dtype}"
            )


def _dtypes(q: Tensor, k: Tensor, v: Tensor) -> DType:
    for row in DTYPES.values():
        if (q.dtype, k.dtype, v.dtype) == tuple(getattr(torch, row.of(name)) for name in "qkv"):
            return row
    raise ValueError(
        f"q, k and v must share one of {', '.join(DTYPES)}, not {q.dtype}, {k.dtype} and {v.dtype}"
    )


def _broadcast_mask(problem: Problem) -> Tensor | None:
    """The mask with four axes, and a whole one for the keys."""
    if (mask := problem.mask) is None:
        return None
    whole = (*problem.q.shape[:3], problem.k.shape[2])
    if mask.dim() > 4 or any(n not in (1, m) for n, m in zip(mask.shape[::-1], whole[::-1], strict=False)):
        raise ValueError(f"mask must broadcast to {whole}, but it is {tuple(mask.shape)}")
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(f"mask must be boolean or additive, not {mask.dtype}")
    if mask.is_floating_point() and not (mask < math.inf).all():
        raise ValueError("mask must hold no NaN or +inf")
    return mask.detach()[(None,) * (4 - mask.dim())].expand(-1, -1, -1, whole[3])


def _check_tensor_fields(problem: Problem) -> None:
    names = ("batch", "heads_q", "seqlen_q", "head_dim", "heads_kv", "seqlen_k", "head_dim_v")
    sizes = dict(zip(names, (*problem.q.shape, *problem.v.shape[1:]), strict=True))
    for name, declared in TENSOR_FIELDS.items():
        if (x := getattr(problem, name)) is None or declared.custom_form:
            continue
        # An axis such as `topk` may have any size.
        shape = tuple(sizes.get(axis, axis) for axis in declared.axes(x))
        pairs = zip(x.shape, shape, strict=False)
        if x.dim() != len(shape) or any(isinstance(size, int) and n != size for n, size in pairs):
            raise ValueError(f"{name} must have shape {shape}, not {tuple(x.shape)}")


def _dequantized(problem: Problem, dtypes: DType) -> Problem:
    """With the real values of the quantised operands. A scale that is left out is 1."""
    scales = {name: getattr(problem, f"{name}_scale") for name in "qkv"}
    for name, x in scales.items():
        if x is not None and not (name in dtypes.quantized and ((x > 0) & x.isfinite()).all()):
            raise ValueError(f"{name}_scale must be positive and finite, and needs {name} in FP8")
    if not dtypes.quantized:
        return problem
    ones = torch.ones(problem.k.shape[:2], device=problem.q.device)
    scales = {name: ones if x is None else x.float() for name, x in scales.items()}
    # q has the output's dtype, where it is exact with four bits of its scale. k, in float32, takes the rest.
    mantissa, exponent = scales["q"].frexp()
    short = (mantissa * 16).round().ldexp(exponent - 4)
    factors = scales | {"q": short, "k": scales["k"] * (scales["q"] / short)}
    real: dict[str, Any] = {name: Quantized(factors[name]).load(getattr(problem, name)) for name in "qkv"}
    real["q"] = real["q"].to(getattr(torch, dtypes.out))
    real |= {f"{name}_scale": scales[name] for name in dtypes.quantized}
    real["hopper_fp8"] = has_narrow_fp8_sums(problem.q.device)
    return replace(problem, **real, quantized={name: problem.dtype_of(name) for name in dtypes.quantized})
