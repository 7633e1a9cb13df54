"""The built-in cache formats. docs/features.md gives their shapes.

Case ids depend on these values, so they use only operations that give the same bits on every device.
A slot of NaNs is packed as bytes of 0xFF, which is a NaN in e4m3, ue8m0, bf16 and fp32.

Their bytes were compared on a CPU, over six patterns, scaled noise, and every positive normal bf16 value as a
block's amax:

- v32 and v4 with `quantize_k_cache` in FlashMLA's tests/quant.py, at 9241ae3. All 43 million bytes are equal,
  except V4's pad, which it leaves unwritten.
- nvfp4 with `nvfp4_quantize` of torchao 0.18.0, given the same scale for the tensor. All are equal.
- mxfp8 with its `to_mx` in RCEIL mode. They are equal for every block whose amax is 0 or above 2^-117.
"""

import torch
from torch import Tensor

from .formats import KVFormat

E4M3, UE8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MANTISSA_BITS = 23


def round_up(x: Tensor, bits: int) -> Tensor:
    """Non-negative float32 values, rounded up to this many significant bits. One bit gives a power of two."""
    dropped = (1 << _MANTISSA_BITS + 1 - bits) - 1
    return ((x.view(torch.int32) + dropped) & ~dropped).view(torch.float32)


def _over(x: Tensor, divisor: float) -> Tensor:
    # CUDA would turn a division by a Python number into a product.
    return x / x.new_full((), divisor)


def _blocks(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Returns (..., blocks, block) in float32 with zeros for NaNs, and each block's largest magnitude."""
    blocks = x.float().nan_to_num(0.0).unflatten(-1, (-1, block))
    return blocks, blocks.abs().amax(-1)


def _e4m3(blocks: Tensor, scales: Tensor) -> Tensor:
    return (blocks / scales[..., None]).clamp_(-_E4M3_MAX, _E4M3_MAX).to(E4M3).flatten(-2)


def _scaled(data: Tensor, scales: Tensor) -> Tensor:
    return (data.float().unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)


def _poisoned(part: Tensor, x: Tensor) -> Tensor:
    """`part`, with 0xFF in the slots where `x` is NaN."""
    return part.contiguous().view(torch.uint8).masked_fill(x[..., :1].isnan(), 0xFF).view(part.dtype)


class PerHead(KVFormat):
    """(e4m3 values, a float32 scale for each head)."""

    head_dim = None

    def pack(self, x: Tensor) -> tuple[Tensor, Tensor]:
        blocks, amax = _blocks(x, x.shape[-1])
        # Four bits keep the product with an e4m3 value exact in bf16.
        scales = round_up(_over(amax.amax((0, 1)), _E4M3_MAX), 4)
        scales = scales.where(scales > 0, 1.0)
        return _poisoned(_e4m3(blocks, scales), x), scales[:, 0]

    def unpack(self, packed: tuple[Tensor, Tensor]) -> Tensor:
        return _scaled(packed[0], packed[1][:, None])


class PerToken(KVFormat):
    """(e4m3 values, a float32 scale for each token of each head)."""

    head_dim = None

    def pack(self, x: Tensor) -> tuple[Tensor, Tensor]:
        blocks, amax = _blocks(x, x.shape[-1])
        scales = _over(amax, _E4M3_MAX).where(amax > 0, 1.0)
        return _poisoned(_e4m3(blocks, scales), x), _poisoned(scales, x)[..., 0]

    def unpack(self, packed: tuple[Tensor, Tensor]) -> Tensor:
        return _scaled(packed[0], packed[1][..., None])


class MXFP8(KVFormat):
    """(e4m3 values, a ue8m0 scale for each 32). A scale is rounded up, as cuBLAS and cuDNN round it."""

    head_dim, block = None, 32

    def pack(self, x: Tensor) -> tuple[Tensor, Tensor]:
        blocks, amax = _blocks(x, 32)
        scales = round_up(_over(amax, _E4M3_MAX), 1)
        # The exponent field is the ue8m0 byte. 0 stands for 2^-127.
        exponents = (scales.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8).view(UE8M0)
        return _poisoned(_e4m3(blocks, scales.where(scales > 0, 1.0)), x), _poisoned(exponents, x)

    def unpack(self, packed: tuple[Tensor, Tensor]) -> Tensor:
        return _scaled(*packed)


class NVFP4(KVFormat):
    """(two e2m1 values in each byte, an e4m3 scale for each 16, one float32 scale for the tensor)."""

    head_dim, block = None, 16

    def pack(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        blocks, amax = _blocks(x, 16)
        # A power of two keeps every value exact in bf16.
        overall = round_up(_over(amax.max(), _E4M3_MAX * _E2M1_MAX), 1)
        overall = overall.where(overall > 0, 1.0)
        scales = (_over(amax, _E2M1_MAX) / overall).clamp_(2.0**-6, _E4M3_MAX).to(E4M3)
        scaled = (blocks * (1 / overall / scales.float())[..., None]).flatten(-2)
        size, codes = scaled.abs(), scaled.signbit().to(torch.uint8) * 8
        for code in range(1, 8):  # To nearest, with ties to the even code.
            middle = (_E2M1[code - 1] + _E2M1[code]) / 2
            codes += size > middle if code % 2 else size >= middle
        return _poisoned(codes[..., ::2] | codes[..., 1::2] << 4, x), _poisoned(scales, x), overall

    def unpack(self, packed: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        data, scales, overall = packed
        codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
        return _scaled(overall.new_tensor([*_E2M1, *(-x for x in _E2M1)])[codes.int()], scales) * overall


def _deepseek_parts(x: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The e4m3 bytes, the float32 scales, which are powers of two, and the bytes of the 64 RoPE columns."""
    blocks, amax = _blocks(x[..., :-64], block)
    scales = round_up(_over(amax, _E4M3_MAX).clamp(min=1e-4), 1)
    return _e4m3(blocks, scales).view(torch.uint8), scales, x[..., -64:].contiguous().view(torch.uint8)


class V32(KVFormat):
    """DeepSeek-V3.2's 656 bytes for each token: 512 e4m3, 4 float32 scales and 64 bf16."""

    head_dim, block, rope = 576, 128, 64

    def pack(self, x: Tensor) -> Tensor:
        data, scales, rope = _deepseek_parts(x, 128)
        return _poisoned(torch.cat([data, scales.view(torch.uint8), rope], -1), x)

    def unpack(self, packed: Tensor) -> Tensor:
        data, scales, rope = packed.view(torch.uint8).split([512, 16, 128], -1)
        nope = _scaled(data.view(E4M3), scales.view(torch.float32))
        return torch.cat([nope, rope.view(torch.bfloat16).float()], -1)


class V4(KVFormat):
    """DeepSeek-V4's 584 bytes for each token.

    A page holds each token's 448 e4m3 and 64 bf16, and then each token's 7 ue8m0 scales and a pad byte.
    """

    head_dim, block, rope = 512, 64, 64

    def pack(self, x: Tensor) -> Tensor:
        (pages, size), (data, scales, rope) = x.shape[:2], _deepseek_parts(x, 64)
        exponents = (scales.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)
        halves = torch.cat([data, rope], -1), torch.nn.functional.pad(exponents, (0, 1), value=0xFF)
        # TMA reads the pool as rows of 576 bytes, so a page's stride is a multiple of that.
        pool = data.new_full((pages, -(-size * 584 // 576) * 576), 0xFF)[:, : size * 584]
        return pool.copy_(torch.cat([_poisoned(half, x).flatten(1) for half in halves], 1)).view(
            pages, size, 1, 584
        )

    def unpack(self, packed: Tensor) -> Tensor:
        pages, size = packed.shape[:2]
        halves = packed.view(torch.uint8).flatten(1).split([size * 576, size * 8], 1)
        tokens, scales = (half.reshape(pages, size, 1, -1) for half in halves)
        nope = _scaled(tokens[..., :448].view(E4M3), scales[..., :7].view(UE8M0))
        return torch.cat([nope, tokens[..., 448:].view(torch.bfloat16).float()], -1)


FORMATS: dict[str, KVFormat] = {
    "fp8_head": PerHead(),
    "fp8_token": PerToken(),
    "v32": V32(),
    "v4": V4(),
    "mxfp8": MXFP8(),
    "nvfp4": NVFP4(),
}
