"""The compiled entry for torch tensors. It takes one array of 64-bit words, and unpacks them on the host.

The DSL takes microseconds over each argument. So addresses, shapes, strides, masks and splits all go in the
array, and one compile serves every shape.
"""

import array
import ctypes
import functools
import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cutlass_dsl import CuTeDSL

from . import splits
from .blackwell import Blackwell
from .config import Config, HopperConfig
from .hopper import Hopper
from .mla.blackwell import BlackwellMla
from .mla.config import MlaConfig
from .mla.hopper import HopperMla
from .mla.problem import Problem
from .mla.tma import TmaCache
from .rows import Rows
from .tensors import RANKS, Tensors
from .views import View, as_matrices, as_tensor, pointer
from .work import Operands, Output, Partials

HEAD = struct.Struct(f"{3 + len(RANKS)}Q")  # the two arguments, and the first of the words
_compiled: dict["Variant", Any] = {}
_modules: list[Any] = []  # They must outlive the functions that were taken from them.


@dataclass(frozen=True, eq=False)
class Variant:
    """What is compiled once. `variant` makes each only once, so that a call can look it up by identity."""

    config: Config | HopperConfig | MlaConfig
    dtype: type[cutlass.Numeric]
    split: bool
    device: int


variant = functools.cache(Variant)


class Scalars(NamedTuple):
    packed: Any  # heads in a matrix of Q
    by_token: Any  # a token's heads are neighbours
    left: Any  # keys that a token sees on each side of its diagonal
    right: Any
    top_left: Any
    normalize: Any
    splits: Any
    scale_log2: Any  # the bits of a float32


def kernel_for(config: Config | HopperConfig | MlaConfig, dtype: type[cutlass.Numeric]) -> Any:
    """Neither architecture stands in for the other."""
    target = CuTeDSL._get_dsl().get_arch_enum().name
    if config.arch == "sm_90a":
        if target != "sm_90a":
            raise RuntimeError(
                f'arch = "sm_90a" was asked for, and the target is {target}. '
                "It needs a Hopper GPU, and does not run under `difftest exec`, which means sm_100a."
            )
    elif not target.startswith("sm_10"):
        raise RuntimeError(
            f"FmhaKernel is written for sm_100a, and the target is {target}. On Hopper, run this script "
            'with `difftest exec`, which emulates the kernel, or pass arch="sm_90a" for the native path.'
        )
    if isinstance(config, MlaConfig):
        return (HopperMla if config.arch == "sm_90a" else BlackwellMla)(config, dtype)
    return Hopper(config, dtype) if isinstance(config, HopperConfig) else Blackwell(config, dtype)


def _read(start: cute.Pointer) -> tuple[Int64, Scalars, Tensors[View]]:
    """The workspace's address, and the rest, in the order in which `call` is given them."""
    words = (cute.make_tensor(start + i, 1)[0] for i in itertools.count())
    *addresses, workspace = itertools.islice(words, 1 + len(RANKS))
    scalars = Scalars._make(Int32(next(words)) for _ in Scalars._fields)
    views: Tensors[View] = Tensors._make(
        View(address, tuple(map(Int32, itertools.islice(words, rank))), tuple(itertools.islice(words, rank)))
        for address, rank in zip(addresses, RANKS, strict=True)
    )
    return workspace, scalars, views


def _trace(
    config: Config | HopperConfig | MlaConfig,
    dtype: type[cutlass.Numeric],
    split: bool,
    start: cute.Pointer,
    stream: CUstream,
) -> None:
    workspace, scalars, x = _read(start)
    partials = Partials.of(pointer(Float32, workspace), x.o.shape, scalars.splits) if split else None
    output = Output(
        as_matrices(dtype, x.o),
        as_tensor(Float32, x.lse),
        as_tensor(Float32, x.sinks),
        scalars.scale_log2.bitcast(Float32),
        scalars.normalize != 0,
        partials,
    )
    if isinstance(config, MlaConfig):
        problem = Problem.of(
            config, x, scalars.packed, scalars.left, scalars.right, scalars.top_left, scalars.splits
        )
        if config.uses_tma:
            problem = problem._replace(tma=TmaCache.of(config, dtype, x.k))
        kernel_for(config, dtype).launch(problem, output, stream)
    else:
        tokens, keys, by_token = x.q.shape[2], x.k.shape[2], scalars.by_token != 0
        diagonal = (keys - tokens) * (1 - scalars.top_left)
        rows = Rows.of(
            tokens, scalars.packed, by_token, keys, diagonal - scalars.left, diagonal + scalars.right
        )
        q, o = (view.packed(scalars.packed, by_token) for view in (x.q, x.o))
        operands = Operands._make(as_matrices(dtype, view) for view in (q, x.k, x.v, o))
        kernel_for(config, dtype).launch(operands, rows, output, stream, Boolean(True))
    if partials is not None:
        splits.launch(output, stream)


@cute.jit
def _attend(
    config: cutlass.Constexpr,
    dtype: cutlass.Constexpr,
    split: cutlass.Constexpr,
    start: cute.Pointer,
    stream: CUstream,
) -> None:
    _trace(config, dtype, split, start, stream)


def compile_variant(variant: Variant) -> Callable[[list[int]], Any]:
    """Return a function of the addresses of two values: the address of the words, and the stream.

    The DSL's host code takes its arguments so, and the DSL is slow to work them out.
    """

    def arguments(address: int, stream: int) -> tuple[cute.Pointer, CUstream]:
        return cute.runtime.make_ptr(Int64, address, cutlass.AddressSpace.generic), CUstream(stream)

    # The DSL names a function after its sample arguments, and caches must not tell two calls apart.
    compiled = cute.compile(_attend, variant.config, variant.dtype, variant.split, *arguments(0, 0))
    if CuTeDSL._get_dsl().envar.enable_tvm_ffi:  # There, the host code takes the values themselves.
        return lambda places: compiled(*arguments(*(ctypes.c_uint64.from_address(x).value for x in places)))
    _modules.append(compiled)
    return compiled.to(None).run_compiled_program


def call(variant: Variant, stream: int, addresses: list[int], words: "array.array[int]") -> None:
    """Launch with the addresses of `Tensors` and the workspace.

    `words` has room for `HEAD`, then `Scalars`, then shapes and strides. Each call fills in its own copy.
    """
    if (function := _compiled.get(variant)) is None:
        function = _compiled[variant] = compile_variant(variant)
    memory = words[:]
    first = memory.buffer_info()[0]
    HEAD.pack_into(memory, 0, first + 16, stream, *addresses)
    function([first, first + 8])
