"""A small picture of where an output is wrong, to store with its result.

A cell is one digit, for the worst error/bound in a block: 0 is within the bound, n is up to
4^n times the bound, 8 is anything more, and 9 is NaN, infinite or unwritten.
"""

from typing import Any

import torch
from torch import Tensor

_MOST_ROWS, _MOST_COLUMNS, _MOST_HEADS = 48, 32, 64


def _step(size: int, most: int) -> int:
    """A power of two, so that no block straddles a tile's edge."""
    return 1 << (-(-size // most) - 1).bit_length()


def _digits(levels: Tensor, row_step: int, column_step: int) -> list[str]:
    blocks = torch.nn.functional.max_pool2d(levels[None], (row_step, column_step), ceil_mode=True)[0]
    return ["".join(map(str, row)) for row in blocks.int().tolist()]


def error_map(ratios: Tensor, of: str) -> dict[str, Any]:
    """The map of `ratios`, which is (B, Hq, Sq, columns), and `of` is "output" or "lse".

    `grid` has a string for each `row_step` rows, with a digit for each `column_step` columns, over all
    heads. `heads` has a digit for each `head_step` heads, and `batch` for each `batch_step` entries.
    """
    levels = (ratios.float().log2() / 2).ceil().clamp(0, 8).where(ratios.isfinite(), 9)
    batch, heads, rows, columns = levels.shape
    steps = {
        "row_step": _step(rows, _MOST_ROWS),
        "column_step": _step(columns, _MOST_COLUMNS),
        "head_step": _step(heads, _MOST_HEADS),
        "batch_step": _step(batch, _MOST_HEADS),
    }
    return {
        "of": of,
        "shape": list(levels.shape),
        **steps,
        "grid": _digits(levels.amax((0, 1)), steps["row_step"], steps["column_step"]),
        "heads": _digits(levels.amax((0, 2, 3))[None], 1, steps["head_step"])[0],
        "batch": _digits(levels.amax((1, 2, 3))[None], 1, steps["batch_step"])[0],
    }
