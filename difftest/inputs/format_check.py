"""Checks a user's own format, so that a mistake in it is never blamed on the kernel."""

import torch
from torch import Tensor

from ..errors import UsageError, shown
from ..spec import values
from . import noise
from .format_values import block_width
from .formats import KVFormat, parts_of

# The coarsest formats in use: e2m1 clamps a value by up to a quarter of its block's largest, and int4 with
# one scale for the tensor rounds by a 14th of the tensor's.
_OF_THE_BLOCK, _OF_THE_TENSOR = 0.3, 1 / 12


def check_format(format: KVFormat, dtype: torch.dtype, device: torch.device, for_q: bool = False) -> None:
    """Raises UsageError unless `unpack` gives back what `pack` got, to within quantisation."""
    name = type(format).__name__
    try:
        x = _sample(format, device).to(dtype)
        got = _round_trip(format, x)
        _compare(format, x.float(), got)
        if not torch.equal(got, _round_trip(format, x)):
            raise UsageError("two calls of pack gave other values. It must not round at random.")
        if not for_q:
            x[0], x[1, 1:] = torch.nan, torch.nan
            if not _round_trip(format, x)[~x.isnan()].isfinite().all():
                raise UsageError(
                    "the NaNs in unused slots reach other tokens. Take a shared scale from x.nan_to_num()."
                )
    except UsageError as error:
        raise UsageError(f"the format {name}: {error}") from None


def _sample(format: KVFormat, device: torch.device) -> Tensor:
    for key in ("head_dim", "page_size", "block"):
        if getattr(format, key) is not None:
            values.positive(key, getattr(format, key))
    rope = values.whole("rope", format.rope)
    dim = format.head_dim or rope + 4 * (format.block or 32)
    if not 0 <= rope < dim or (dim - rope) % (width := block_width(format, dim)):
        raise UsageError(f"head_dim = {dim} must be rope = {rope} plus one or more blocks of {format.block}.")
    x = noise.normal(0, "format", (3, format.page_size or 64, 1, dim), device)
    token, column = (torch.arange(n, device=device) for n in (x.shape[1], dim))
    return x * 0.5 ** ((token[:, None, None] + column // width) % 3)


def _round_trip(format: KVFormat, x: Tensor) -> Tensor:
    step = "pack"
    try:
        packed = format.pack(x.clone())
        if not (parts := parts_of(packed)) or not all(_is_usable(part, x) for part in parts):
            raise UsageError(
                f"pack must return a tensor on {x.device}, or a tuple of them, not {shown(packed)}"
            )
        step = "unpack"
        got = format.unpack(packed)
    except UsageError:
        raise
    except Exception as error:
        given = f"{tuple(x.shape)} of {x.dtype}"
        raise UsageError(f"{step} raised {type(error).__name__}: {error} (pack was given {given})") from None
    if not isinstance(got, Tensor) or got.numel() != x.numel() or not got.is_floating_point():
        found = f"{tuple(got.shape)} of {got.dtype}" if isinstance(got, Tensor) else shown(got)
        raise UsageError(
            f"unpack must return floats of the shape that pack got, {tuple(x.shape)}, not {found}"
        )
    return got.reshape(x.shape).float()


def _is_usable(part: object, x: Tensor) -> bool:
    return isinstance(part, Tensor) and part.device == x.device and part.numel() > 0


def _compare(format: KVFormat, x: Tensor, got: Tensor) -> None:
    dim, size = x.shape[-1], x.abs()
    width = block_width(format, dim)
    padded = torch.nn.functional.pad(size, (0, -dim % width))
    largest = padded.unflatten(-1, (-1, width)).amax(-1).repeat_interleave(width, -1)[..., :dim]
    wrong = ~((got - x).abs() <= (largest * _OF_THE_BLOCK).clamp(min=size.max() * _OF_THE_TENSOR))
    if wrong.any():
        at, columns = tuple(wrong.nonzero()[0].tolist()), wrong.flatten(0, 2).any(0).nonzero()
        raise UsageError(
            f"unpack does not undo pack: x{list(at)} is {x[at]:.4g}, and comes back as {got[at]:.4g}. "
            f"{int(wrong.sum()):,} of {x.numel():,} values are off by more than quantisation explains, "
            f"in columns {int(columns[0])} to {int(columns[-1])}."
        )
