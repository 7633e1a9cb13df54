"""The inverse of `Arguments`: the problem that a user's call describes, with every argument validated."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec import values
from ..spec.dtypes import DTYPES, DType
from .outputs import OutputStorage
from .problem import OPTIONS, TENSOR_FIELDS, Problem
from .storage import SEQUENCE_KEYWORDS, PaddedCache, PagedCache, Quantized, Storage, Varlen, slots_in_use

# These are valid in a call, and have no bearing on the right answer.
_COUNTS = ("num_splits", "max_seqlen_q", "max_seqlen_k")
_HINTS = {"return_lse": values.truth} | dict.fromkeys(_COUNTS, values.whole)
KEYWORDS = (*OPTIONS, *TENSOR_FIELDS, *SEQUENCE_KEYWORDS, *_HINTS)
_INTEGERS = (torch.int32, torch.int64)
_DENSE_AXES = "(batch, heads, length, head dim)"


class GivenCall(NamedTuple):
    problem: Problem
    outputs: OutputStorage
    buffers: dict[str, Tensor]  # q, k, v and what locates their sequences, as given but with four axes


@torch.no_grad()
def read_call(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> GivenCall:
    """Reads the arguments that an adapter gets, or raises ValueError. `check_finite` is a separate step."""
    readers, given = OPTIONS | _HINTS, {name: x for name, x in keywords.items() if x is not None}
    tensors = {"q": q, "k": k, "v": v} | {name: x for name, x in given.items() if name not in readers}
    for name, x in tensors.items():
        _check_tensor(name, x, q)
    buffers = {name: x[(None,) * (4 - x.dim())] for name, x in tensors.items() if name not in TENSOR_FIELDS}
    _check_shapes(q, k, v, given)
    dtypes = _dtypes(q, k, v)
    given |= {name: read(name, given[name]) for name, read in readers.items() if name in given}
    fields = {name: x for name, x in given.items() if name in OPTIONS or name in TENSOR_FIELDS}
    problem = Problem(q, k, v, fields.pop("scale", 1 / math.sqrt(q.shape[-1])), **fields)

    sequences, of_q, of_k = _sequences(problem, given)
    dense: dict[str, Any] = {"q": _load(of_q, buffers["q"]), "k": _load(of_k, buffers["k"])}
    dense["v"] = dense["k"] if v is k else _load(of_k, buffers["v"])
    problem = replace(problem, **dense, sequences=sequences if given.keys() & SEQUENCE_KEYWORDS else None)
    problem = replace(problem, mask=_broadcast_mask(problem))
    _check_tensor_fields(problem, [keys for _, keys in sequences])
    problem = _dequantized(problem, dtypes)
    return GivenCall(problem, OutputStorage(problem, of_q, of_k), buffers)


def check_finite(problem: Problem) -> None:
    if not all(x.isfinite().all() for x in (problem.q, problem.k, problem.v)):
        raise ValueError("q, k and v must be finite")


def _load(rows: Storage, x: Tensor) -> Tensor:
    # Bytes can be gathered whatever the dtype.
    return rows.load(x.view(torch.uint8)).view(x.dtype) if x.element_size() == 1 else rows.load(x)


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


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> None:
    shapes = f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}"
    for x, offsets in ((q, "cu_seqlens_q"), (k, "cu_seqlens_k"), (v, "cu_seqlens_k")):
        # Only varlen K and V can have no rows.
        if offsets in given and (x.dim() != 3 or 0 in x.shape[::2] or not q.numel()):
            raise ValueError(f"{offsets} needs non-empty tensors of (heads, total, head dim), but {shapes}")
        if offsets not in given and (x.dim() != 4 or not x.numel()):
            raise ValueError(f"q, k and v must be non-empty and {_DENSE_AXES}, but {shapes}")
    other_batch = not given.keys() & SEQUENCE_KEYWORDS and len(q) != len(k)
    if other_batch or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or q.shape[-3] % k.shape[-3]:
        raise ValueError(f"expected (B, Hq, Sq, D), (B, Hkv, Sk, D) and (B, Hkv, Sk, Dv), but {shapes}")


def _dtypes(q: Tensor, k: Tensor, v: Tensor) -> DType:
    for row in DTYPES.values():
        if (q.dtype, k.dtype, v.dtype) == tuple(getattr(torch, row.of(name)) for name in "qkv"):
            return row
    raise ValueError(
        f"q, k and v must share one of {', '.join(DTYPES)}, not {q.dtype}, {k.dtype} and {v.dtype}"
    )


def _lengths(side: str, x: Tensor, given: dict[str, Any]) -> tuple[list[int], Storage]:
    """The lengths of q's or k's sequences, and its storage, unless it is in a cache."""
    if (offsets := given.get(name := f"cu_seqlens_{side}")) is None:
        return [x.shape[2]] * len(x), Storage()
    lengths = offsets.diff().tolist()
    if offsets[0] != 0 or offsets[-1] != x.shape[1] or min(lengths, default=-1) < 0:
        raise values.invalid(name, offsets.tolist(), f"offsets that rise from 0 to the {x.shape[1]} rows")
    if given.keys() & ({"mask", "indices"} if side == "q" else {"seqlens_k", "page_table"}):
        raise ValueError(f"{name} does not go with {'mask or indices' if side == 'q' else 'a KV cache'}")
    return lengths, Varlen(name, lengths, max(1, *lengths))


def _sequences(stored: Problem, given: dict[str, Any]) -> tuple[list[tuple[int, int]], Storage, Storage]:
    """The queries and keys of each sequence, and the storage of q and of k, which are still as given."""
    k, table = stored.k, given.get("page_table")
    (queries, of_q), (keys, of_k) = _lengths("q", stored.q, given), _lengths("k", k, given)
    batches = {"q": len(queries)} | ({"k": len(keys)} if table is None else {"page_table": len(table)})
    if "seqlens_k" in given:
        keys, slots = given["seqlens_k"].tolist(), k.shape[2] * (1 if table is None else table.shape[1])
        batches["seqlens_k"] = len(keys)
        if not 0 <= min(keys) <= max(keys) <= slots:
            raise values.invalid("seqlens_k", keys, f"lengths from 0 to the {slots} slots of a sequence")
        of_k = PaddedCache([(0, n) for n in keys], slots)
    elif table is not None:
        raise ValueError("page_table needs seqlens_k")
    if len(set(batches.values())) > 1:
        raise ValueError(f"the number of sequences differs between the arguments: {batches}")
    for name, longest in (("max_seqlen_q", max(queries)), ("max_seqlen_k", max(keys))):
        if given.get(name, longest) < longest:
            raise values.invalid(name, given[name], f"at least the longest length, {longest}")
    sequences = list(zip(queries, keys, strict=True))
    if table is not None:
        size, masked = k.shape[2], () if stored.mask is None else stored.mask.shape[-1:]
        used = slots_in_use(sequences, size, stored.left_reach)
        for pages, (start, stop) in zip(table.tolist(), used, strict=True):
            if not all(0 <= page < len(k) for page in pages[start // size : -(-stop // size)]):
                raise ValueError(f"page_table must name pages from 0 to {len(k) - 1} wherever they are used")
        of_k = PagedCache(used, max(1, *keys, *masked), table=table, page_size=size)
    return sequences, of_q, of_k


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


def _check_tensor_fields(problem: Problem, keys: list[int]) -> None:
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
        if declared.dtype in _INTEGERS and x.dtype not in _INTEGERS:
            raise ValueError(f"{name} must be {declared.dtype}, not {x.dtype}")
    if problem.indices is not None:
        listed = problem.indices.sort().values
        repeated = (listed.diff() == 0) & (listed[..., 1:] >= 0)
        if repeated.any() or ((listed < -1) | (listed >= listed.new_tensor(keys)[:, None, None])).any():
            raise ValueError("indices must each be -1 or a key of the sequence, with no key twice in a row")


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
    return replace(problem, **real, quantized={name: problem.dtype_of(name) for name in dtypes.quantized})
