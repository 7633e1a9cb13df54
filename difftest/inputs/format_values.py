"""Values that make a quantised format's scales matter, and leave a kernel no choice of rounding."""

import torch
from torch import Tensor

from .formats import KVFormat
from .named_formats import round_up
from .raw import RawInputs

# Powers of two. Neighbouring blocks differ by 3 to 9 of them, as do the tokens of a format with no blocks.
_BLOCK_EXPONENTS = (2, -4, -1, -7)
_TOKEN_EXPONENTS = (0, -3, -6)
_HEAD_EXPONENTS = (0, -3)
_ONE_ZERO_BLOCK_IN = 8
_FP16_LEAST_NORMAL = 2.0**-14


def block_width(format: KVFormat, head_dim: int) -> int:
    return format.block or head_dim - format.rope


def _quantized_blocks(format: KVFormat, x: Tensor) -> Tensor:
    """A view of the columns that have scales, as (..., blocks, block)."""
    return x[..., : x.shape[-1] - format.rope].unflatten(-1, (-1, block_width(format, x.shape[-1])))


def spread_magnitudes(raw: RawInputs, name: str, format: KVFormat) -> None:
    """Scales the blocks of K or V by very different powers of two, and sets some to zero."""
    blocks = _quantized_blocks(format, getattr(raw, name))
    batch, heads, keys, count = shape = blocks.shape[:4]

    def powers(exponents: tuple[int, ...], picks: Tensor) -> Tensor:
        # fp16 has the range for half of these exponents.
        factors = [2.0 ** (e // 2 if raw.case.dtype == "fp16" else e) for e in exponents]
        return blocks.new_tensor(factors)[picks % len(exponents)]

    head, block = (torch.arange(n, device=blocks.device) for n in (heads, count))
    factor = powers(_BLOCK_EXPONENTS, raw.keys[:, None] + block + (name == "v"))
    factor = factor * powers(_TOKEN_EXPONENTS, raw.integers(f"tokens {name}", (batch, heads, keys, 1), 6))
    factor = factor * powers(_HEAD_EXPONENTS, head[:, None, None])
    blocks *= (factor * (raw.integers(f"zeros {name}", shape, _ONE_ZERO_BLOCK_IN) != 0))[..., None]


def with_short_scales(x: Tensor, format: KVFormat, dtype: torch.dtype) -> Tensor:
    """Returns x in `dtype`, with each block's amax raised a little, to 448 times a 4-bit number.

    A scale of amax / 448 then has four bits, so its product with an e4m3 value is exact in 16 bits. A kernel
    may apply it before or after the MMA.
    """
    x = x.clone()
    blocks = _quantized_blocks(format, x)
    size = blocks.abs()
    amax = size.amax(-1, keepdim=True)
    blocks.copy_(torch.where(size == amax, (round_up(amax * (1 / 7), 4) * 7).copysign(blocks), blocks))
    if dtype == torch.float16:
        x.masked_fill_(x.abs() < _FP16_LEAST_NORMAL, 0)
    return x.to(dtype)


def round_trip(format: KVFormat, x: Tensor) -> Tensor:
    """The values that (pages, heads, rows, D) has after packing, in float32."""
    tokens = x.transpose(1, 2).contiguous()
    return format.unpack(format.pack(tokens)).reshape(tokens.shape).float().transpose(1, 2)


def away_from_ties(q: Tensor, format: KVFormat) -> Tensor:
    """Moves Q halfway to its quantised values, so that x / scale and x * (1 / scale) round alike."""
    return ((q.float() + round_trip(format, q)) * 0.5).to(q.dtype)
