"""The values in the quantised cache of a user's call."""

from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError, shown
from ..spec import values
from ..spec.case import Case
from .format_check import check_format
from .format_values import block_width
from .formats import KVFormat, parts_of
from .named_formats import FORMATS


def read_format(key: str, value: object, dtype: torch.dtype, device: torch.device) -> KVFormat | None:
    """Returns the format that `kv_format` or `q_format` names. A user's own is checked first."""
    if value is None:
        return None
    if dtype not in (torch.bfloat16, torch.float16):
        raise UsageError(f"{key} needs q in bfloat16 or float16, not {dtype}")
    if isinstance(value, str) and value != "own":
        return KVFormat.named(value)
    if not isinstance(value, KVFormat):
        raise values.invalid(key, value, "a built-in format's name, or an instance of your difftest.KVFormat")
    if not _is_built_in(value):
        check_format(value, dtype, device, for_q=key == "q_format")
    return value


def check_head_dim(format: KVFormat, dim: int) -> None:
    if (
        format.head_dim not in (None, dim)
        or dim <= format.rope
        or (dim - format.rope) % block_width(format, dim)
    ):
        raise UsageError(f"the format {type(format).__name__} does not take head dim {dim}")


def unpack(name: str, packed: Any, format: KVFormat, q: Tensor, case: Case | None) -> Tensor:
    """Returns a cache as (pages, heads, page size, head dim), in float32.

    A format may unpack to any shape. If that has other than four axes, only `case` can tell the sizes.
    """
    parts, title = parts_of(packed), type(format).__name__
    if not parts or not all(isinstance(x, Tensor) and x.device == q.device for x in parts):
        raise UsageError(f"{name} must be a tensor on {q.device}, or a tuple of them, not {shown(packed)}")
    if _is_built_in(format):
        packed = _as_packed(name, parts, format)
    try:
        x = format.unpack(packed)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UsageError(f"{title} cannot unpack {name}, which is {_forms(parts)}: {error}") from None
    if case and x.dim() != 4:
        dim = case.head_dim_v if name.endswith("v") else case.head_dim
        size = (case.extra_page_size if name.startswith("extra_") else None) or case.page_size
        pages = (-1, size) if size else (1 if case.packed else case.batch, -1)
        x = x.reshape(*pages, case.heads_kv, dim)
    if x.dim() != 4:
        axes = "(pages, page size, KV heads, head dim)"
        raise UsageError(f"{title} must unpack {name} to {axes}, not to {tuple(x.shape)}")
    return x.float().transpose(1, 2)


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns unpacked values in `dtype` if that holds them exactly, and otherwise as they are."""
    return narrow if torch.equal((narrow := x.to(dtype)).float(), x) else x


def _is_built_in(format: KVFormat) -> bool:
    return any(format is each for each in FORMATS.values())


def _as_packed(name: str, parts: tuple[Tensor, ...], format: KVFormat) -> Any:
    """Returns the parts as a built-in format packs them. Bytes may come in any one-byte dtype."""
    sample = format.pack(torch.zeros(1, 1, 1, format.head_dim or 32, dtype=torch.bfloat16))
    right = parts_of(sample)

    def fits(x: Tensor, y: Tensor) -> bool:
        same_width = not format.head_dim or x.shape[-1:] == y.shape[-1:]
        return x.dim() == y.dim() and same_width and (x.dtype == y.dtype or x.itemsize == y.itemsize == 1)

    if len(parts) != len(right) or not all(map(fits, parts, right)):
        raise UsageError(
            f"{name} is {_forms(parts)}, but {type(format).__name__} packs one token of one head as "
            f"{_forms(right)}. The axes start with (pages, page size, KV heads)."
        )
    viewed = tuple(x.view(y.dtype) for x, y in zip(parts, right, strict=True))
    return viewed[0] if isinstance(sample, Tensor) else viewed


def _forms(parts: tuple[Tensor, ...]) -> str:
    return " and ".join(f"{tuple(x.shape)} of {x.dtype}" for x in parts)
