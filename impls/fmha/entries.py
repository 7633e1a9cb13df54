"""The two ways into the kernel that can be compiled: from raw pointers, and from the scripts' matrices."""

import functools
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cutlass_dsl import CuTeDSL

from .blackwell import Blackwell, Operands, Options
from .config import Config
from .rows import Rows, remainder

ALIGN = 8  # elements: TMA needs every address and stride to be a multiple of 16 bytes
Raw = tuple[cute.Pointer, tuple[Int32, ...], tuple[Int64, ...]]
_compiled: dict[tuple[object, ...], Any] = {}


def _check_architecture() -> None:
    if not (arch := CuTeDSL._get_dsl().get_arch_enum().name).startswith("sm_10"):
        raise RuntimeError(
            f"FmhaKernel is written for sm_100a, and the target is {arch}. "
            "On Hopper, run this script with `difftest exec`, which emulates the kernel."
        )


def _tensor(start: cute.Pointer, shape: tuple[Int32, ...], strides: tuple[Int64, ...]) -> cute.Tensor:
    return cute.make_tensor(start, cute.make_layout(shape, stride=strides))


def _matrices(start: cute.Pointer, shape: tuple[Int32, ...], strides: tuple[Int64, ...]) -> cute.Tensor:
    """The second mode has a stride of 1, and `strides` holds the other three."""
    row, *outer = (cute.assume(Int64(stride), divby=ALIGN) for stride in strides)
    aligned = cute.make_ptr(start.dtype, start.toint(), cutlass.AddressSpace.gmem, assumed_align=2 * ALIGN)
    return _tensor(aligned, tuple(map(Int32, shape)), (row, 1, *outer))


@cute.jit
def _on_pointers(
    config: cutlass.Constexpr,
    operands: tuple[Raw, ...],
    extras: tuple[Raw, ...],
    rows: Rows,
    scale_log2: Float32,
    normalize: Boolean,
    stream: CUstream,
) -> None:
    _check_architecture()
    tensors = Operands(*[_matrices(*raw) for raw in operands])
    options = Options(_tensor(*extras[0]), _tensor(*extras[1]), scale_log2, normalize)
    Blackwell(config, tensors.q.element_type).launch(tensors, rows, options, stream, Boolean(True))


def _blank(value: Any) -> Any:
    """The DSL names a function after its sample arguments, and caches must not tell two lengths apart."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_blank, value))
    return type(value)(0) if isinstance(value, cutlass.Numeric | CUstream) else value


def run_on_pointers(config: Config, device: int, operands: tuple[Raw, ...], *arguments: Any) -> None:
    """Compiles once for each configuration and dtype. Lengths, strides and masks are arguments."""
    key = (config, device, operands[0][0].dtype)
    if key not in _compiled:
        _compiled[key] = cute.compile(_on_pointers, config, *_blank((operands, *arguments)))
    _compiled[key](operands, *arguments)


def _optional(x: cute.Tensor | None) -> cute.Pointer:
    return cute.make_ptr(Float32, 0 if x is None else x.iterator.toint(), cutlass.AddressSpace.gmem)


def _strides(x: cute.Tensor) -> list[Int64]:
    """Of the rows and of the batch. A mode of size 1 may have any stride, which TMA would not accept."""
    return [Int64(x.stride[mode]) * Int64(Int32(x.shape[mode]) > 1) for mode in (0, 2)]


def _problems(config: Config, tensors: list[cute.Tensor], heads: int, lse: Any, sinks: Any) -> dict[str, Any]:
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
        stray = ((x.iterator.toint() // 2 | rows | batch) & (ALIGN - 1)) != 0
        found[f"{name} must have a column stride of 1, and be aligned to 16 bytes"] = stray | (
            x.stride[1] != 1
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


def trace_on_matrices(
    kernel: Any,
    tensors: list[cute.Tensor],
    stream: CUstream,
    lse: cute.Tensor | None,
    sinks: cute.Tensor | None,
) -> None:
    """Compiled code cannot raise. So it prints what is wrong, and makes the launch fail."""
    _check_architecture()
    heads, dtype = kernel.num_query_heads, tensors[0].element_type
    for name, x in zip(("q", "k", "v", "o", "lse", "sinks"), (*tensors, lse, sinks), strict=True):
        dtypes = {dtype} & {cutlass.BFloat16, cutlass.Float16} if len(name) == 1 else {Float32}
        if x is not None and x.element_type not in dtypes:
            raise TypeError(
                f"{name} is {x.element_type}. Use bf16 or fp16 throughout, and fp32 for lse and sinks."
            )
        if x is not None and cute.rank(x) != (rank := 1 if name == "sinks" else 3):
            raise ValueError(f"{name} has {cute.rank(x)} modes, and a CuTe tensor must have {rank} here.")
    problems = _problems(kernel._config, tensors, heads, lse, sinks)
    wrong = functools.reduce(Boolean.__or__, [_complain(x, message) for message, x in problems.items()])

    def with_one_head(x: cute.Tensor) -> cute.Tensor:
        row, batch = _strides(x)
        return _matrices(x.iterator, (*x.shape[:2], 1, x.shape[2]), (row, 0, batch))

    operands = Operands(*map(with_one_head, tensors))
    (size, _, _, batch), keys = operands.q.shape, operands.k.shape[0]
    tokens = size // heads
    rows = Rows(*map(Int32, (tokens, heads, 1, tokens, keys, *kernel._reach(tokens, keys))))
    step, batch_step = (1, 1) if lse is None else (lse.stride[0], lse.stride[2])
    options = Options(
        _tensor(_optional(lse), (tokens, heads, batch), (step, step * tokens, batch_step)),
        _tensor(_optional(sinks), (heads,), (0,) if sinks is None else sinks.stride),
        Float32(kernel._scale_log2),
        Boolean(kernel.normalize),
    )
    Blackwell(kernel._config, dtype).launch(operands, rows, options, stream, wrong == False)  # noqa: E712
