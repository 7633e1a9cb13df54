"""Single passes over a tensor: by one kernel on a GPU, and by torch elsewhere."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..inputs import noise
from ..oracle import checks
from .launch import DTYPES, grid, kernels_for
from .structures import APART


def normal(seed: int, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    if (kernels := kernels_for(device)) is None:
        return noise.normal(seed, name, shape, device)
    out = torch.empty(*shape, dtype=torch.float32, device=device)
    kernels("normal", *grid(out.numel()), noise.key_of(seed, name), out.numel(), *shape[1:], out)
    return out


def distance(out: Tensor, other: Tensor) -> dict[str, float]:
    if (kernels := kernels_for(out.device)) is None:
        return checks.distance(out, other)
    blocks, threads = grid(out.numel())
    results = out.new_empty(blocks, len(APART), dtype=torch.float64)
    operands = (out.contiguous(), DTYPES[out.dtype], other.contiguous(), DTYPES[other.dtype])
    kernels("apart", blocks, threads, *operands, out.numel(), results)
    parts = results.cpu().numpy()
    with np.errstate(all="ignore"):
        sums = dict(zip(APART, parts.sum(0), strict=True))
        return {
            "max_error": float(parts[:, APART.index("most")].max()),
            "rms_error": math.sqrt(sums["squares"] / out.numel()),
            "cosine": float(sums["ab"] / np.sqrt(sums["aa"] * sums["bb"])),
        }


def digest(outputs: Iterable[Tensor]) -> str:
    """Of the bits. A GPU's digests cannot be compared with a CPU's."""
    state = hashlib.sha256()
    for x in outputs:
        words = x.contiguous().flatten().view(torch.int16)
        state.update(_checksum(words).to_bytes(8, "little") if x.is_cuda else words.numpy().data)
    return state.hexdigest()[:16]


def _checksum(words: Tensor) -> int:
    if (kernels := kernels_for(words.device)) is None:
        places = torch.arange(len(words), device=words.device)
        return int(noise.hashed(places << 16 | words.long() & 0xFFFF).sum()) % 2**64
    blocks, threads = grid(len(words))
    results = words.new_empty(blocks, dtype=torch.int64)
    kernels("checksum", blocks, threads, words, len(words), results)
    return int(results.cpu().numpy().sum()) % 2**64
