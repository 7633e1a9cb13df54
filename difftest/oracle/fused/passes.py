"""Single passes over a tensor: by one kernel on a GPU, and by torch elsewhere."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...inputs import noise
from ...transfer import Reads
from .. import checks
from .launch import grid, kernels_for
from .structures import APART, DTYPES


def normal(seed: int, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    if (kernels := kernels_for(device)) is None:
        return noise.normal(seed, name, shape, device)
    out = torch.empty(*shape, dtype=torch.float32, device=device)
    kernels("normal", *grid(out.numel()), noise.key_of(seed, name), out.numel(), *shape[1:], out)
    return out


def queue_distance(reads: Reads, out: Tensor, other: Tensor) -> Callable[[], dict[str, float]]:
    """Returns a function that gives `checks.distance`."""
    if (kernels := kernels_for(out.device)) is None:
        return partial(checks.distance, out, other)
    blocks, threads = grid(out.numel())
    results = out.new_empty(blocks, len(APART), dtype=torch.float64)
    operands = (out.contiguous(), DTYPES[out.dtype], other.contiguous(), DTYPES[other.dtype])
    kernels("apart", blocks, threads, *operands, out.numel(), results)
    later = reads.later(results)
    return lambda: _distance(later(), out.numel())


def _distance(parts: NDArray[Any], count: int) -> dict[str, float]:
    with np.errstate(all="ignore"):
        sums = dict(zip(APART, parts.sum(0), strict=True))
        return {
            "max_error": float(parts[:, APART.index("most")].max()),
            "rms_error": math.sqrt(sums["squares"] / count),
            "cosine": float(sums["ab"] / np.sqrt(sums["aa"] * sums["bb"])),
        }


def queue_digest(reads: Reads, outputs: Iterable[Tensor]) -> Callable[[], str]:
    """Returns a function that gives a hash of the bits. A GPU's digests cannot be compared with a CPU's."""
    words = [x.contiguous().flatten().view(torch.int16) for x in outputs]
    sums = [reads.later(_checksum(x)) for x in words if x.is_cuda]

    def digest() -> str:
        state = hashlib.sha256(b"".join((int(parts().sum()) % 2**64).to_bytes(8, "little") for parts in sums))
        for x in () if sums else words:
            state.update(x.numpy().data)
        return state.hexdigest()[:16]

    return digest


def _checksum(words: Tensor) -> Tensor:
    """Returns parts that add up to it."""
    if (kernels := kernels_for(words.device)) is None:
        places = torch.arange(len(words), device=words.device)
        return noise.hashed(places << 16 | words.long() & 0xFFFF).sum()[None]
    blocks, threads = grid(len(words))
    parts = words.new_empty(blocks, dtype=torch.int64)
    kernels("checksum", blocks, threads, words, len(words), parts)
    return parts
