"""A problem as the fused kernels get it, in blocks of heads, rows and keys."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...inputs.problem import Problem
from ...transfer import to_device
from ..gathered import slots, worth_gathering
from ..logits import OPEN, listed_keys
from ..numerics import PRECISIONS, Precision
from .launch import Kernels
from .structures import DTYPES, Block, Form

ALIGN = 16
# With many keys a block grows, since few rows would idle the GPU.
_ROWS, _SHARE_OF_MEMORY = 4096, 256
_FEWEST_BANDED_ROWS, _MOST_BANDS = 128, 8
_GATHERED_SLOTS = 2**23


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def even_step(size: int, most: int) -> int:
    return -(-size // -(-size // max(1, most)))


class Blocks:
    """Moves `block` over a problem, or over some of its queries with their top-k keys gathered."""

    def __init__(self, kernels: Kernels, problem: Problem, block: Any, batch: int, **given: Tensor) -> None:
        self.kernels, self.problem, self.block = kernels, problem, block
        self.heads, self.rows = batch * block.heads_kv, block.group * block.seqlen_q
        self.given = given  # It keeps alive what `block` points to.
        for name, x in given.items():
            setattr(block, name, x.data_ptr())
        if (mask := given.get("mask")) is not None:
            strides = (step * (size > 1) for size, step in zip(mask.shape, mask.stride(), strict=True))
            block.mask_batch, block.mask_head, block.mask_row, block.mask_key = strides
            block.mask_dtype = DTYPES[mask.dtype]
        # Plain logits stay in units of the scale, which spares them a rounding.
        plain = not (block.softcap or block.slopes or (mask is not None and mask.is_floating_point()))
        block.unit = (abs(block.scale) if plain else 0) or 1
        block.factor, block.least_normal = block.scale / block.unit, block.underflow / block.rounding
        block.logit_error = (block.head_dim / block.block + 4) * 2.0**-23

    def head_groups(self, logits: int, unit: int = ALIGN) -> Iterator[Iterator[None]]:
        """Sets each group of heads, and yields what sets each of its blocks of about this many logits.

        A block's width is a multiple of `unit`.
        """
        block, padded = self.block, round_up(self.block.seqlen_k, unit)
        logits *= 2 if block.gathered_keys else 1  # There, most of a block's memory is its keys.
        budget = max(logits, min(_ROWS * padded, self.kernels.memory // _SHARE_OF_MEMORY))
        # The copies and products of a row take as much memory as this many logits, and a key's a third.
        columns = 5 * (block.head_dim + block.head_dim_v) // 4
        step = budget // (padded + columns)
        banded = min(block.left, block.right) < OPEN and not (block.sequences or block.listed)
        if banded:  # Fewer rows see fewer keys, and more heads fill the block.
            step = min(step, max(step // self.heads, block.seqlen_q // _MOST_BANDS, _FEWEST_BANDED_ROWS))
        step = even_step(self.rows if step >= block.seqlen_q else block.seqlen_q, step)
        heads = even_step(
            self.heads, budget // (step * (padded + columns) + (self.rows + padded) * columns // 3)
        )
        for block.first_head in range(0, self.heads, heads):
            block.heads = min(heads, self.heads - block.first_head)
            yield self._row_blocks(step, padded, unit, banded)

    def _row_blocks(self, step: int, padded: int, unit: int, banded: bool) -> Iterator[None]:
        """Where a block is less than a query head, it stays within one, so that a mask can spare it keys."""
        block = self.block
        span = block.seqlen_q if step < block.seqlen_q else self.rows
        shift = 0 if block.top_left else block.seqlen_k - block.seqlen_q
        for start in range(0, self.rows, span):
            for row in range(0, span, step):
                block.first_row, block.rows = start + row, min(step, span - row)
                first, stop = (row, row + block.rows) if span == block.seqlen_q else (0, block.seqlen_q)
                low, high = (
                    (first + shift - block.left, stop + shift + block.right) if banded else (0, padded)
                )
                low = min(max(low, 0), padded - 1) // ALIGN * ALIGN
                block.width = round_up(min(max(high, low + 1), padded) - low, unit)
                block.first_key = min(low, padded - block.width)
                yield

    def copy_queries(self, x: Tensor, forms: Sequence[Form], **options: Any) -> tuple[Any, Tensor]:
        """Copies q or dO for the current heads. See `copy`."""
        return self.copy(x, forms, False, range(self.rows), range(self.rows), **options)

    def copy_keys(
        self, x: Tensor, forms: Sequence[Form], unit: int = ALIGN, **options: Any
    ) -> tuple[Any, Tensor]:
        """Copies k or v for the current heads. See `copy`."""
        keys = self.block.seqlen_k
        return self.copy(x, forms, True, range(round_up(keys, unit)), range(keys), **options)

    def copy(
        self,
        x: Tensor,
        forms: Sequence[Form],
        are_keys: bool,
        lines: range,
        valid: range,
        wide: bool = False,
        bits: int = 0,
        norms: Tensor | None = None,
        factors: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns (heads, lines, columns) in float64 if `wide`, and in bf16 with `forms` side by side."""
        heads, width = self.block.heads, round_up(x.shape[3], 8)
        exact = x.new_empty((heads, len(lines), width), dtype=torch.float64) if wide else None
        narrow = x.new_empty((heads, len(lines), len(forms) * width), dtype=torch.bfloat16)
        codes = sum(form << 4 * place for place, form in enumerate(forms))
        self.kernels(
            "copy_lines",
            *(heads * len(lines), 32, self.block),
            *(
                x,
                DTYPES[x.dtype],
                x.shape[3],
                width,
                are_keys,
                lines.start,
                len(lines),
                valid.start,
                valid.stop,
            ),
            *(exact, narrow, len(forms), codes, bits, norms, factors),
        )
        return exact, narrow

    def own_rows(self, x: Tensor) -> Tensor:
        return _part(x, self.block.first_row, self.block.rows)

    def own_keys(self, x: Tensor) -> Tensor:
        return _part(x, self.block.first_key, self.block.width)

    def new_planes(self, names: Sequence[str]) -> tuple[Tensor, dict[str, int | None]]:
        """Returns a (planes, rows, heads, width) tensor in bf16, and each plane's address by its name."""
        block = self.block
        shape = (len(names), block.rows, block.heads, block.width)
        planes = self.problem.q.new_empty(shape, dtype=torch.bfloat16)
        start, size = planes.data_ptr(), 2 * planes.stride(0)
        return planes, {name: start + place * size for place, name in enumerate(names)}


def _part(x: Tensor, start: int, length: int) -> Tensor:
    return x if length == x.shape[1] else x.narrow(1, start, length)


def blocks_of(kernels: Kernels, problem: Problem, precision: Precision, **options: Any) -> Iterator[Blocks]:
    """`options` are more members of the block."""
    (batch, heads_q, seqlen_q, head_dim), (_, heads_kv, seqlen_k, head_dim_v) = (
        problem.q.shape,
        problem.v.shape,
    )
    output, device = PRECISIONS[str(problem.q.dtype)], problem.q.device
    modelled = (
        "rounding",
        "exp",
        "tanh",
        "underflow",
        "block",
        "fp8_p",
        "narrow",
        "accumulator",
        "partials",
        "lse",
    )
    block = Block(
        **{"dtype": DTYPES[problem.q.dtype], "heads_kv": heads_kv, "group": heads_q // heads_kv},
        **{"head_dim": head_dim, "head_dim_v": head_dim_v, "columns": round_up(head_dim_v, 8)},
        **{"left": OPEN, "right": OPEN, "entry_queries": 1, "entry_keys": seqlen_k, "pieces": 1},
        **{"scale": problem.scale, "softcap": problem.softcap or 0.0, "empty_lse": problem.empty_lse},
        **{"out_rounding": output.rounding, "out_underflow": output.underflow, "lse_sink": problem.lse_sink},
        **{name: getattr(precision, name) for name in modelled},
    )
    for name, value in options.items():
        setattr(block, name, value)
    given = {} if problem.sinks is None else {"sinks": problem.sinks.detach().double().contiguous()}
    if worth_gathering(problem):
        block.seqlen_q, block.entry_queries = 1, seqlen_q
        for first, found in slots(problem, _GATHERED_SLOTS):
            block.first_query, block.seqlen_k = first, found.keys.shape[1]
            gathered = {
                "gathered_keys": found.keys.where(found.visible, -1),
                "mask": found.visible[:, None, None],
            }
            yield Blocks(kernels, problem, block, len(found.keys), **given, **gathered)
        return

    left, right = problem.window or (OPEN, OPEN)
    block.seqlen_q, block.seqlen_k, block.top_left = seqlen_q, seqlen_k, problem.top_left
    block.left, block.right = min(left, OPEN), 0 if problem.causal else min(right, OPEN)
    block.causal, block.windowed = problem.causal, problem.window is not None
    if problem.sequences:
        given["sequences"] = to_device(problem.sequences, device)
    if problem.alibi_slopes is not None:
        given["slopes"] = problem.alibi_slopes.float().expand(batch, heads_q).contiguous()
    if problem.mask is not None:
        given["mask"] = problem.mask
    if problem.indices is not None:
        entries, rows = torch.arange(batch, device=device)[:, None], torch.arange(seqlen_q, device=device)
        given["listed"] = listed_keys(vars(problem), entries, rows).contiguous()
        block.slots = given["listed"].shape[2]
    yield Blocks(kernels, problem, block, batch, **given)
