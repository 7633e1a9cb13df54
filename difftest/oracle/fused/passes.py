"""Single passes over a tensor: by one kernel on a GPU, and by torch elsewhere."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...inputs import noise
from .. import checks
from .launch import DTYPES, grid, kernels_for
from .structures import APART


def normal(seed: int, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    if (kernels := kernels_for(device)) is None:
        return noise.normal(seed, name, shape, device)
    out = torch.empty(*shape, dtype=torch.float32, device=device)
    kernels("normal", *grid(out.numel()), noise.key_of(seed, name), out.numel(), *shape[1:], out)
    return out


def distances(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[dict[str, float]]:
    """`checks.distance` for each pair, with one wait for the GPU."""
    if (kernels := kernels_for(pairs[0][0].device)) is None:
        return [checks.distance(out, other) for out, other in pairs]
    results = []
    for out, other in pairs:
        blocks, threads = grid(out.numel())
        results.append(out.new_empty(blocks, len(APART), dtype=torch.float64))
        operands = (out.contiguous(), DTYPES[out.dtype], other.contiguous(), DTYPES[other.dtype])
        kernels("apart", blocks, threads, *operands, out.numel(), results[-1])
    return [_distance(parts, out.numel()) for parts, (out, _) in zip(_fetched(results), pairs, strict=True)]


def _fetched(results: list[Tensor]) -> list[NDArray[Any]]:
    return [part.numpy() for part in torch.cat(results).cpu().split([len(x) for x in results])]


def _distance(parts: NDArray[Any], count: int) -> dict[str, float]:
    with np.errstate(all="ignore"):
        sums = dict(zip(APART, parts.sum(0), strict=True))
        return {
            "max_error": float(parts[:, APART.index("most")].max()),
            "rms_error": math.sqrt(sums["squares"] / count),
            "cosine": float(sums["ab"] / np.sqrt(sums["aa"] * sums["bb"])),
        }


def digest(outputs: Iterable[Tensor]) -> str:
    """A hash of the bits. A GPU's digests cannot be compared with a CPU's."""
    state, words = hashlib.sha256(), [x.contiguous().flatten().view(torch.int16) for x in outputs]
    if words and words[0].is_cuda:
        state.update(b"".join(checksum.to_bytes(8, "little") for checksum in _checksums(words)))
    else:
        for x in words:
            state.update(x.numpy().data)
    return state.hexdigest()[:16]


def _checksums(tensors: list[Tensor]) -> list[int]:
    kernels, results = kernels_for(tensors[0].device), []
    for words in tensors:
        if kernels is None:
            places = torch.arange(len(words), device=words.device)
            results.append(noise.hashed(places << 16 | words.long() & 0xFFFF).sum()[None])
        else:
            blocks, threads = grid(len(words))
            results.append(words.new_empty(blocks, dtype=torch.int64))
            kernels("checksum", blocks, threads, words, len(words), results[-1])
    return [int(parts.sum()) % 2**64 for parts in _fetched(results)]
