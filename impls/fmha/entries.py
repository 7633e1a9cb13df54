"""The two ways into the kernel that can be compiled: from raw pointers, and from the scripts' matrices."""

import array
import functools
import itertools
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cutlass_dsl import CuTeDSL

from . import splits
from .blackwell import Blackwell
from .config import Config, HopperConfig
from .hopper import Hopper
from .rows import Rows, remainder
from .work import Operands, Options, Partials

ALIGN = 8  # elements: TMA needs every address and stride to be a multiple of 16 bytes
_compiled: dict[tuple[object, ...], Any] = {}


def _path(config: Config | HopperConfig, dtype: type[cutlass.Numeric]) -> Blackwell | Hopper:
    """Neither stands in for the other."""
    target = CuTeDSL._get_dsl().get_arch_enum().name
    if isinstance(config, HopperConfig):
        if target != "sm_90a":
            raise RuntimeError(
                f'arch = "sm_90a" was asked for, and the target is {target}. '
                "It needs a Hopper GPU, and does not run under `difftest exec`, which means sm_100a."
            )
        return Hopper(config, dtype)
    if not target.startswith("sm_10"):
        raise RuntimeError(
            f"FmhaKernel is written for sm_100a, and the target is {target}. On Hopper, run this script "
            'with `difftest exec`, which emulates the kernel, or pass arch="sm_90a" for the native path.'
        )
    return Blackwell(config, dtype)


def _tensor(start: cute.Pointer, shape: tuple[Int32, ...], strides: tuple[Int64, ...]) -> cute.Tensor:
    return cute.make_tensor(start, cute.make_layout(shape, stride=strides))


def _matrices(start: cute.Pointer, shape: tuple[Int32, ...], strides: tuple[Int64, ...]) -> cute.Tensor:
    """The second mode has a stride of 1, and `strides` holds the other three."""
    row, *outer = (cute.assume(Int64(stride), divby=ALIGN) for stride in strides)
    aligned = cute.make_ptr(start.dtype, start.toint(), cutlass.AddressSpace.gmem, assumed_align=2 * ALIGN)
    return _tensor(aligned, tuple(map(Int32, shape)), (row, 1, *outer))


def _read(
    call: cute.Pointer, dtype: type[cutlass.Numeric], scale_log2: Float32, split: bool
) -> tuple[Operands, Rows, Options, Partials | None]:
    """The words of `run_on_pointers`, on the host."""
    words = (cute.make_tensor(call + i, 1)[0] for i in itertools.count())

    def sizes(count: int) -> tuple[Int32, ...]:
        return tuple(Int32(next(words)) for _ in range(count))

    def raw(dtype: type[cutlass.Numeric], rank: int, strides: int) -> tuple[Any, ...]:
        start = cute.make_ptr(dtype, next(words), cutlass.AddressSpace.gmem)
        return start, sizes(rank), tuple(itertools.islice(words, strides))

    tensors = Operands(*(_matrices(*raw(dtype, 4, 3)) for _ in "qkvo"))
    lse, sinks = (_tensor(*raw(Float32, rank, rank)) for rank in (3, 1))
    tokens, heads, by_token, keys, first, last, normalize = sizes(7)
    return (
        tensors,
        Rows.of(tokens, heads, by_token != 0, keys, first, last),
        Options(lse, sinks, scale_log2, normalize != 0),
        Partials(_matrices(*raw(Float32, 4, 3)), _tensor(*raw(Float32, 4, 4)), *sizes(1)) if split else None,
    )


@cute.jit
def _attend(
    dtype: cutlass.Constexpr,
    config: cutlass.Constexpr,
    split: cutlass.Constexpr,
    call: cute.Pointer,
    scale_log2: Float32,
    stream: CUstream,
) -> None:
    tensors, rows, options, partials = _read(call, dtype, scale_log2, split)
    _path(config, dtype).launch(tensors, rows, options, partials, stream, Boolean(True))


@cute.jit
def _combine(dtype: cutlass.Constexpr, call: cute.Pointer, scale_log2: Float32, stream: CUstream) -> None:
    tensors, rows, options, partials = _read(call, dtype, scale_log2, True)
    assert partials is not None
    splits.launch(partials, tensors.o, rows, options, stream)


def run_on_pointers(
    config: Config | HopperConfig,
    device: int,
    dtype: type[cutlass.Numeric],
    words: list[int],
    split: bool,
    scale_log2: float,
    stream: CUstream,
) -> None:
    """Compiles once for each configuration and dtype. Lengths, strides, masks and splits are in `words`.

    They go as one array, in the order of `_read`, because the DSL takes 10 microseconds over each argument.
    """
    memory = array.array("q", words)
    call = cute.runtime.make_ptr(Int64, memory.buffer_info()[0], cutlass.AddressSpace.generic)
    for function, *constants in [(_attend, dtype, config, split), (_combine, dtype)][: 1 + split]:
        if (key := (device, type(config), *constants)) not in _compiled:
            # The DSL names a function after its sample arguments, and caches must not tell two calls apart.
            _compiled[key] = cute.compile(function, *constants, call, Float32(0), CUstream(0))
        _compiled[key](call, Float32(scale_log2), stream)


def _optional(x: cute.Tensor | None) -> cute.Pointer:
    return cute.make_ptr(Float32, 0 if x is None else x.iterator.toint(), cutlass.AddressSpace.gmem)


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
        stray = ((x.iterator.toint() // 2 | rows | batch) & (ALIGN - 1)) != 0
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


def trace_on_matrices(
    kernel: Any,
    tensors: list[cute.Tensor],
    stream: CUstream,
    lse: cute.Tensor | None,
    sinks: cute.Tensor | None,
) -> None:
    """Compiled code cannot raise. So it prints what is wrong, and makes the launch fail."""
    config, heads, dtype = kernel._config(whole_v=False), kernel.num_query_heads, tensors[0].element_type
    path = _path(config, dtype)
    if kernel.num_splits != 1:
        raise ValueError(
            f"num_splits = {kernel.num_splits} needs a workspace. Call the kernel on torch tensors."
        )
    for name, x in zip(("q", "k", "v", "o", "lse", "sinks"), (*tensors, lse, sinks), strict=True):
        dtypes = {dtype} & {cutlass.BFloat16, cutlass.Float16} if len(name) == 1 else {Float32}
        if x is not None and x.element_type not in dtypes:
            raise TypeError(
                f"{name} is {x.element_type}. Use bf16 or fp16 throughout, and fp32 for lse and sinks."
            )
        if x is not None and cute.rank(x) != (rank := 1 if name == "sinks" else 3):
            raise ValueError(f"{name} has {cute.rank(x)} modes, and a CuTe tensor must have {rank} here.")
    problems = _problems(config, tensors, heads, lse, sinks)
    wrong = functools.reduce(Boolean.__or__, [_complain(x, message) for message, x in problems.items()])

    def with_one_head(x: cute.Tensor) -> cute.Tensor:
        row, batch = _strides(x)
        return _matrices(x.iterator, (*x.shape[:2], 1, x.shape[2]), (row, 0, batch))

    operands = Operands(*map(with_one_head, tensors))
    (size, _, _, batch), keys = operands.q.shape, operands.k.shape[0]
    tokens = size // heads
    rows = Rows.of(
        Int32(tokens), Int32(heads), Boolean(False), *map(Int32, (keys, *kernel._reach(tokens, keys)))
    )
    step, batch_step = (1, 1) if lse is None else (lse.stride[0], lse.stride[2])
    options = Options(
        _tensor(_optional(lse), (tokens, heads, batch), (step, step * tokens, batch_step)),
        _tensor(_optional(sinks), (heads,), (0,) if sinks is None else sinks.stride),
        Float32(kernel._scale_log2),
        Boolean(kernel.normalize),
    )
    path.launch(operands, rows, options, None, stream, wrong == False)  # noqa: E712
