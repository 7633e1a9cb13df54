"""Random numbers from a hash of (seed, name, index), in integer arithmetic.

`torch.randn` changes its bits with the device and even the CPU's vector width. These depend on
nothing but their arguments, and a smaller tensor is a corner of a larger one.
"""

import hashlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# SplitMix64 (Steele, Lea and Flood, 2014), with the constants as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
# The mean and the reciprocal deviation of a sum of four uniform 16-bit integers. The second is exact
# in float32, so that every device multiplies by the same number.
_MEAN = 2 * 65535
_UNIT = 14529495 * 2.0**-39


def _mix(x: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        x ^= (x >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if factor != 1:
            x *= factor
    return x


def hashed(x: Tensor) -> Tensor:
    return _mix((x + 1) * _GAMMA)


def key_of(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8], "little", signed=True)


def _draw(
    seed: int, name: str, shape: Sequence[int], out: Tensor, convert: Callable[[Tensor], Tensor]
) -> Tensor:
    batch, heads, length, dim = shape
    key = key_of(seed, name)
    b, h, s, d = (torch.arange(size, device=out.device) for size in shape)
    rows = _mix(((b[:, None, None] << 40) + (h[:, None] << 26) + s).view(-1, 1) * _GAMMA + key)
    columns = (d + 1) * _GAMMA
    # A chunk fits a CPU's cache, or keeps a GPU busy.
    step = max(1, (2**22 if out.is_cuda else 2**15) // dim)
    flat = out.view(batch * heads * length, dim)
    for start in range(0, len(flat), step):
        flat[start : start + step] = convert(_mix(rows[start : start + step] + columns))
    return out


def normal(seed: int, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """float32 with mean 0 and deviation 1. The tails end at 3.5."""

    def convert(bits: Tensor) -> Tensor:
        pairs = (bits & 0x0000FFFF0000FFFF) + ((bits >> 16) & 0x0000FFFF0000FFFF)
        return ((pairs & 0xFFFFFFFF) + (pairs >> 32) - _MEAN).float() * _UNIT

    return _draw(seed, name, shape, torch.empty(*shape, dtype=torch.float32, device=device), convert)


def integers(seed: int, name: str, shape: Sequence[int], device: torch.device, below: int) -> Tensor:
    """int64 in [0, below)."""
    out = torch.empty(*shape, dtype=torch.int64, device=device)
    return _draw(seed, name, shape, out, lambda bits: (bits & (2**62 - 1)) % below)
