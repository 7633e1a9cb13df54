"""The fused reference and its bounds. Matrix products alternate with kernels that each take a row."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ...inputs.problem import Problem
from ..logits import prescaled
from ..narrow import RANGES
from ..numerics import WITH_GRADIENTS, precision_of
from . import structures
from .blocks import ALIGN, Blocks, blocks_of, round_up
from .launch import MOST_SHARED, Kernels, threads_for
from .products import Float64, Inputs, Split
from .structures import DTYPES, ROW, Form, Planes, Products, Results, parts, pointer

_MODELLED = (
    *("q", "k", "v", "scale", "causal", "window", "top_left", "softcap", "alibi_slopes", "sequences", "mask"),
    *("sinks", "infinite_sinks", "lse_sink", "empty_lse", "dout", "nan"),
    *("indices", "topk_length", "extra_keys", "extra_indices", "extra_topk_length"),
    *("kv_format", "k_source", "v_source", "quantized_q"),
    *("quantized", "q_scale", "k_scale", "v_scale", "hopper_fp8"),
)
_LOGITS = 35_000_000  # of a block, which takes 16 to 24 bytes for each
# Up to these, one kernel does it all.
_DIRECT_KEYS, _DIRECT_PRODUCTS = 1024, 2**27
KEYS_FOR_A_THREAD = 32


@dataclass
class Bounds:
    """As `Reference`, with the output's shape down to `truncated`."""

    out: Tensor
    bound: Tensor
    deviation: Tensor
    rms: Tensor | None
    own_error: Tensor | None  # the most that `out` is wrong by, unless it is from float64 products
    truncated: Tensor | None  # already rounded
    rows: Tensor | None  # (B, Hq, Sq, structures.ROW)
    flags: Tensor  # (B, Hq, Sq, 1)
    tally: Tensor  # see `count_row` in bounds.cu

    @cached_property
    def pointers(self) -> Any:
        return Results(*(pointer(getattr(self, name)) for name, _ in Results._fields_))

    def of_rows(self, name: str) -> Tensor:
        assert self.rows is not None
        return self.rows.narrow(3, ROW.index(name), 1)

    @property
    def lse(self) -> Tensor:
        return self.of_rows("lse")

    @property
    def lse_bound(self) -> Tensor:
        return self.of_rows("lse_bound")


def covers(problem: Problem, numerics: frozenset[str]) -> bool:
    """Whether the kernels model all of the problem, and all that is declared."""
    if not (numerics <= WITH_GRADIENTS and problem.uses_only(_MODELLED)):
        return False
    precision = precision_of(problem, numerics)
    return not (precision.narrow and precision.accumulator) and (
        problem.mask is None or problem.mask.dtype in DTYPES
    )


def _blank(problem: Problem, has_rms: bool, split: bool) -> Bounds:
    q, rows = problem.q, problem.q.shape[:3]

    def new(dtype: torch.dtype, width: int = problem.v.shape[3]) -> Tensor:
        return q.new_empty((*rows, width), dtype=dtype)

    return Bounds(
        out=new(torch.float64),
        bound=new(torch.float32),
        deviation=new(torch.float32),
        rms=new(torch.float32) if has_rms else None,
        own_error=new(torch.float32) if split else None,
        truncated=new(q.dtype),
        rows=new(torch.float64, len(ROW)),
        flags=new(torch.int32, 1),
        tally=q.new_zeros(2 + 2 * rows.numel(), dtype=torch.int32),
    )


def compute_bounds(
    kernels: Kernels, problem: Problem, numerics: frozenset[str], normalized: bool, tile_n: int, split: bool
) -> Bounds:
    """With `split`, the products are from 16-bit tensor cores, and the result has `own_error`."""
    precision, (q, scale) = (
        precision_of(problem, numerics),
        prescaled(problem.multiplied_q, problem.scale, numerics),
    )
    k, bounds = problem.k.contiguous(), _blank(problem, precision.fp8_p, split)
    inputs = Inputs(q.contiguous(), k, k if problem.v is problem.k else problem.v.contiguous())
    options = {"scale": scale, "normalized": normalized, "distinct_slots": len(bounds.tally) - 2}
    for blocks in blocks_of(kernels, problem, precision, **options):
        block = blocks.block
        block.cut, block.counts = (
            (block.seqlen_k - 1) // tile_n * tile_n,
            bool(block.narrow or block.accumulator),
        )
        if not split and _is_small(blocks, inputs):
            _direct(blocks, inputs, bounds)
        else:
            _by_products(blocks, (Split if split else Float64)(blocks, inputs), bounds)
    return bounds


def _is_small(blocks: Blocks, inputs: Inputs) -> bool:
    block = blocks.block
    products = blocks.heads * blocks.rows * max(block.seqlen_k, 128) * (block.head_dim + block.head_dim_v)
    plain = not (block.fp8_p or block.counts or block.partials or block.gathered_keys)
    return (
        plain
        and inputs.k.dtype == inputs.v.dtype
        and block.seqlen_k <= _DIRECT_KEYS
        and products <= _DIRECT_PRODUCTS
    )


def _direct(blocks: Blocks, inputs: Inputs, bounds: Bounds) -> None:
    block, (q, k, v), count = blocks.block, inputs, blocks.heads * blocks.rows
    block.heads, block.rows, block.width = blocks.heads, blocks.rows, round_up(block.seqlen_k, ALIGN)
    stride = 16 * block.width + 32 * block.columns
    scratch = q.new_empty(count * stride, dtype=torch.uint8)
    operands = (q, DTYPES[q.dtype], k, v, DTYPES[k.dtype])
    blocks.kernels("direct", count, 128, block, *operands, scratch, stride, bounds.pointers)


def _by_products(blocks: Blocks, exact: Float64 | Split, bounds: Bounds) -> None:
    block, kernels = blocks.block, blocks.kernels
    # Each plane that the bounds need, and the form of V that it is multiplied by. In bf16 and fp32, t is
    # below 2^-119: to leave it out only makes the bound smaller.
    with_v = {"tiny": Form.SIZE} if block.underflow > 2.0**-100 else {}
    with_v |= {"tied": Form.SQUARE} | ({"tiny_tied": Form.SQUARE} if block.fp8_p else {})
    with_v |= {"squared": Form.SQUARE, "counted": Form.SIGN} if block.counts else {}
    in_ranges = ["ranges"] * bool(block.counts or block.partials) + ["tiny_ranges"] * block.fp8_p
    forms = [Form.SIZE, Form.SQUARE, *[Form.SIGN] * block.counts, *[Form.FIRST] * bool(in_ranges)]
    names = [*exact.planes, "weights", *with_v]

    for row_blocks in blocks.head_groups(_LOGITS, exact.unit):
        moments = exact.load(forms)
        of_v = dict(zip(forms, moments.split(block.columns, 2), strict=True))
        moments = moments[..., : 2 * block.columns]
        for _ in row_blocks:
            logits, count = exact.logits(), block.heads * block.rows
            planes, addresses = blocks.new_planes(names)
            weighed = planes.new_empty((count, len(structures.WEIGHED)), dtype=torch.float64)
            block.cached = (shared := exact.logit_bytes * block.width) <= MOST_SHARED
            launch = (exact.kernel, count, threads_for(block.width // KEYS_FOR_A_THREAD), block)
            kernels(*launch, *logits, Planes(**addresses), weighed, shared=shared * block.cached)

            found, plane = exact.values(logits, planes), dict(zip(names, planes.transpose(1, 2), strict=True))
            del logits
            found["moments"] = kernels.product(plane["weights"], blocks.own_keys(moments))
            for name, form in with_v.items():
                found[name] = kernels.product(plane[name], blocks.own_keys(of_v[form]))
            if in_ranges:
                first = names.index("weights" if in_ranges[0] == "ranges" else "tiny")
                sums = _range_sums(blocks, planes[first : first + len(in_ranges)], of_v[Form.FIRST])
                found |= dict(zip(in_ranges, sums.split(block.rows, 2), strict=True))
            products = Products(**{name: parts(x) for name, x in found.items()})
            kernels(
                "bound", count, threads_for(block.head_dim_v // 4), block, weighed, products, bounds.pointers
            )
            del planes, plane, found


def _range_sums(blocks: Blocks, planes: Tensor, v: Tensor) -> Tensor:
    """Returns (heads, ranges, planes * rows, columns): the products with V over each range of H."""
    block, weights = blocks.block, planes.flatten(0, 1).transpose(0, 1)
    size, longer = divmod(block.seqlen_k, RANGES)
    if block.width == block.seqlen_k and not (longer or size % ALIGN):
        ranges = planes.view(-1, block.heads * RANGES, size).transpose(0, 1)
        sums = blocks.kernels.product(ranges, blocks.own_keys(v).reshape(-1, size, v.shape[2]))
        return sums.unflatten(0, (block.heads, RANGES))
    edges = accumulate((size + (number < longer) for number in range(RANGES)), initial=0)
    edges_in_block = (min(max(edge - block.first_key, 0), block.width) for edge in edges)
    spans = [slice(low, high) for low, high in pairwise(edges_in_block) if low < high] or [slice(None)]
    v = blocks.own_keys(v)
    return torch.stack([blocks.kernels.product(weights[..., span], v[:, span]) for span in spans], 1)
