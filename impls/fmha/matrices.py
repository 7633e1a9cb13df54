"""The call form on CuTe tensors, where each is a batch of matrices and the heads are packed into M."""

import functools
from typing import Any

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from .config import HEAD_DIMS, WIDEST_PV_TILE, Config, HopperConfig
from .entries import kernel_for
from .launch import dense_config
from .rows import Rows, remainder
from .settings import Settings
from .views import View, as_matrices, as_tensor
from .work import Operands, Output

_ALIGN = 8  # elements: TMA needs every address and stride to be a multiple of 16 bytes


def _strides(x: cute.Tensor) -> list[Int64]:
    """Of the rows and of the batch. A mode of size 1 may have any stride, which TMA would not accept."""
    return [Int64(x.stride[mode]) * Int64(Int32(x.shape[mode]) > 1) for mode in (0, 2)]


def _problems(
    config: Config | HopperConfig, tensors: list[cute.Tensor], heads: int, lse: Any, sinks: Any
) -> dict[str, Any]:
    """What may be wrong with the scripts' matrices, whose shapes are unknown until they are called."""
    q, k, v, o = ([Int32(size) for size in x.shape] for x in tensors)
    found = {
        f"q and k must have head_dim = {config.head_dim} columns": (q[1] != config.head_dim) | (k[1] != q[1]),
        "k and v must have one length, and v and o one width": (k[0] != v[0]) | (v[1] != o[1]),
        "o must have the rows of q": o[0] != q[0],
        "k must have at least one key": k[0] < 1,
        "q, k, v and o must have one size in their last mode": (q[2] != k[2])
        | (q[2] != v[2])
        | (q[2] != o[2]),
        f"the rows of q must be a multiple of num_query_heads = {heads}": remainder(q[0], heads) != 0,
    }
    for name, x in zip("qkvo", tensors, strict=True):
        rows, batch = _strides(x)
        stray = ((x.iterator.toint() // 2 | rows | batch) & (_ALIGN - 1)) != 0
        found[f"{name} must have a column stride of 1, and be aligned to 16 bytes"] = stray | (
            x.stride[1] != 1
        )
    if isinstance(config, HopperConfig):
        found[f"v must have a multiple of {config.pv_n_tile} columns"] = (
            remainder(v[1], config.pv_n_tile) != 0
        )
    if lse is not None:
        found["lse must be (M, 1, L)"] = (q[0] != lse.shape[0]) | (q[2] != lse.shape[2])
    if sinks is not None:
        found["sinks must have num_query_heads elements"] = Int32(sinks.shape[0]) != heads
    return found


@cute.jit
def _complain(wrong: Boolean, message: cutlass.Constexpr) -> Boolean:
    if wrong:
        cute.printf(f"FmhaKernel: {message}")
    return wrong


def _check_types(settings: Settings, tensors: list[Any]) -> None:
    if settings.num_splits != 1:
        raise ValueError(
            f"num_splits = {settings.num_splits} needs a workspace. Call the kernel on torch tensors."
        )
    if settings.head_dim not in HEAD_DIMS:
        raise ValueError(
            f"head_dim = {settings.head_dim} needs V to be a view of K. Call the kernel on torch tensors."
        )
    for name, x in zip(("q", "k", "v", "o", "lse", "sinks"), tensors, strict=True):
        dtypes = (
            {tensors[0].element_type} & {cutlass.BFloat16, cutlass.Float16} if len(name) == 1 else {Float32}
        )
        if x is not None and x.element_type not in dtypes:
            raise TypeError(
                f"{name} is {x.element_type}. Use bf16 or fp16 throughout, and fp32 for lse and sinks."
            )
        if x is not None and cute.rank(x) != (rank := 1 if name == "sinks" else 3):
            raise ValueError(f"{name} has {cute.rank(x)} modes, and a CuTe tensor must have {rank} here.")


def _by_head(x: cute.Tensor, heads: int) -> cute.Tensor:
    """(rows, columns, batch) as (rows of a head, columns, heads, batch)."""
    (rows, width, batch), (row_stride, batch_stride) = map(Int32, x.shape), _strides(x)
    strides = (batch_stride, row_stride * Int64(rows // heads * (heads > 1)), row_stride)
    return as_matrices(
        x.element_type, View(x.iterator.toint(), (batch, heads, rows // heads, width), strides)
    )


def _address(x: cute.Tensor | None) -> Int64:
    return Int64(0 if x is None else x.iterator.toint())


def trace(
    settings: Settings,
    heads: int,
    tensors: list[cute.Tensor],
    stream: CUstream,
    lse: cute.Tensor | None,
    sinks: cute.Tensor | None,
) -> None:
    """Compiled code cannot raise. So it prints what is wrong, and makes the launch fail."""
    # The matrices may hold just one PV tile of V. Only Hopper's configuration depends on the device.
    device = torch.cuda.current_device() if settings.arch == "sm_90a" else 0
    config = dense_config(settings, min(settings.head_dim_v, WIDEST_PV_TILE), device)
    kernel = kernel_for(config, tensors[0].element_type)
    _check_types(settings, [*tensors, lse, sinks])
    problems = _problems(config, tensors, heads, lse, sinks)
    wrong = functools.reduce(Boolean.__or__, [_complain(x, message) for message, x in problems.items()])

    operands = Operands._make(_by_head(x, 1) for x in tensors)
    (size, _, _, batch), keys = operands.q.shape, operands.k.shape[0]
    tokens = size // heads
    rows = Rows.of(
        Int32(tokens), Int32(heads), Boolean(False), *map(Int32, (keys, *settings.reach(tokens, keys)))
    )
    step, batch_step = (1, 1) if lse is None else (lse.stride[0], lse.stride[2])
    output = Output(
        _by_head(tensors[3], heads),
        as_tensor(Float32, View(_address(lse), (batch, heads, tokens), (batch_step, step * tokens, step))),
        as_tensor(Float32, View(_address(sinks), (heads,), (0,) if sinks is None else sinks.stride)),
        Float32(settings.scale_log2),
        Boolean(settings.normalize),
        None,
    )
    kernel.launch(operands, rows, output, stream, wrong == False)  # noqa: E712
