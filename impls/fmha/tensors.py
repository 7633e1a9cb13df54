"""Torch tensors: checking them, packing heads into M, and describing them to the kernel."""

import contextlib

import cutlass
import torch
from cuda.bindings.driver import CUstream
from torch import Tensor

from .entries import ALIGN

DTYPES = {torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}
_MOST_BLOCKS = 65535  # in the grid's second and third dimensions
MOST_ROWS = 2**29  # so that a position plus a window's side fits in 32 bits


def _expect(name: str, x: object, shape: tuple[int, ...], dtype: torch.dtype, q: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, and must be a torch tensor, as q is.")
    for what, got, right in (
        ("shape", tuple(x.shape), shape),
        ("dtype", x.dtype, dtype),
        ("device", x.device, q.device),
    ):
        if got != right:
            raise ValueError(f"{name} has {what} {got}, and must have {right}.")


def with_heads(name: str, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.dim() not in (3, 4):
        raise ValueError(f"{name} must be a torch tensor of (B, Sk, D) or (B, Hkv, Sk, D).")
    return x.unsqueeze(1) if x.dim() == 3 else x


def check_query(q: Tensor) -> None:
    if not isinstance(q, Tensor) or q.dim() != 4:
        raise ValueError("q must be a torch tensor of (B, H, T, D).")
    if q.dtype not in DTYPES:
        raise ValueError(f"q has dtype {q.dtype}. Use bfloat16 or float16.")
    if not q.is_cuda:
        raise ValueError(f"q is on {q.device}. The kernel needs a GPU, and has no fallback.")


def check(named: dict[str, Tensor | None], q: Tensor, k: Tensor, head_dim: int, head_dim_v: int) -> None:
    (batch, heads, tokens), (heads_kv, keys) = q.shape[:3], k.shape[1:3]
    if not heads_kv or heads % heads_kv:
        raise ValueError(f"q has {heads} heads, which is no multiple of the {heads_kv} of k.")
    if max(batch, heads) > _MOST_BLOCKS or heads * tokens > MOST_ROWS:
        raise ValueError(f"q has shape {tuple(q.shape)}. B and H may reach 65,535, and H x T may reach 2^29.")
    if not 1 <= keys <= MOST_ROWS:
        raise ValueError(f"k has {keys} keys. Use 1 to 2^29.")
    shapes = {
        "q": (batch, heads, tokens, head_dim),
        "k": (batch, heads_kv, keys, head_dim),
        "v": (batch, heads_kv, keys, head_dim_v),
        "o": (batch, heads, tokens, head_dim_v),
        "lse": (batch, heads, tokens),
        "sinks": (heads,),
    }
    for name, x in named.items():
        matrix = len(shapes[name]) == 4
        if matrix or x is not None:
            _expect(name, x, shapes[name], q.dtype if matrix else torch.float32, q)
        if name in ("o", "lse") and x is not None and x.numel():
            repeats = any(size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True))
            if repeats or any(x.data_ptr() == y.data_ptr() != 0 for y in (q, k, named["v"]) if y is not None):
                raise ValueError(f"{name} overlaps itself or an input. Give it memory of its own.")
        if matrix and x is not None:
            *outer, last = _strides(x)
            if last != 1 or any(offset % ALIGN for offset in (*outer, x.data_ptr() // 2)):
                raise ValueError(
                    f"{name} has strides {x.stride()} and offset {x.storage_offset()}. TMA needs a last "
                    f"stride of 1, and the rest in multiples of {ALIGN}: pass a dense copy."
                )


def _strides(x: Tensor) -> list[int]:
    """A dimension of size 1 may have any stride, which TMA would not accept."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def packing(group: int, *tensors: Tensor) -> tuple[int, int] | None:
    """The row steps of a token and of a head, if a group's heads form one matrix in each of these."""
    tokens = tensors[0].shape[2]
    if tokens == 1 or all(x.stride(1) == tokens * x.stride(2) for x in tensors):
        return 1, tokens
    if all(x.stride(2) == group * x.stride(1) for x in tensors):
        return group, 1
    return None


def workspace(
    device: torch.device, stream: CUstream, splits: int, batch: int, matrices: int, rows: int, width: int
) -> tuple[Tensor, Tensor]:
    """For `Partials`. It belongs to the kernels' stream, so it may be freed as soon as they are queued."""
    current = torch.cuda.current_stream(device).cuda_stream == (handle := int(stream))
    with (
        contextlib.nullcontext()
        if current
        else torch.cuda.stream(torch.cuda.get_stream_from_external(handle, device))
    ):
        o, statistics = (
            torch.empty(batch * splits, matrices, rows, size, dtype=torch.float32, device=device)
            for size in (width, 2)
        )
    return o, statistics


def matrices(x: Tensor, packed: int = 1, head_step: int = 0) -> list[int]:
    """The address, shape and strides of (rows, columns, matrices, batch), with `packed` heads in a matrix."""
    (batch, heads, length, width), (batch_stride, head_stride, row_stride, _) = x.shape, _strides(x)
    row_stride = head_stride if packed > 1 and head_step == 1 else row_stride
    shape = (length * packed, width, heads // packed, batch)
    return [x.data_ptr(), *shape, row_stride, head_stride * packed, batch_stride]


def reversed_axes(x: Tensor | None, rank: int) -> list[int]:
    """The address, shape and strides. None becomes a null pointer."""
    return [0] * (1 + 2 * rank) if x is None else [x.data_ptr(), *x.shape[::-1], *_strides(x)[::-1]]
