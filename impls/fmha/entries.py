"""The compiled entry for torch tensors. It takes one array of 64-bit words, and unpacks them on the host.

The DSL takes microseconds over each argument. So addresses, shapes, strides, masks and splits all go in the
array, and one compile serves every shape.
"""

import array
import itertools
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
from .rows import Rows
from .tensors import RANKS, Tensors
from .views import View, as_matrices, as_tensor, pointer
from .work import Operands, Output, Partials

_compiled: dict["Variant", Any] = {}


@dataclass(frozen=True)
class Variant:
    """What is compiled once."""

    config: Config | HopperConfig | MlaConfig
    dtype: type[cutlass.Numeric]
    split: bool
    device: int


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
    workspace, *addresses = itertools.islice(words, 1 + len(RANKS))
    scalars = Scalars._make(Int32(next(words)) for _ in Scalars._fields)
    views = Tensors._make(
        View(address, tuple(map(Int32, itertools.islice(words, rank))), tuple(itertools.islice(words, rank)))
        for address, rank in zip(addresses, RANKS, strict=True)
    )
    return workspace, scalars, views


def _trace(variant: Variant, start: cute.Pointer, stream: CUstream) -> None:
    (workspace, scalars, x), config, dtype = _read(start), variant.config, variant.dtype
    partials = Partials.of(pointer(Float32, workspace), x.o.shape, scalars.splits) if variant.split else None
    output = Output(
        as_matrices(dtype, x.o),
        as_tensor(Float32, x.lse),
        as_tensor(Float32, x.sinks),
        scalars.scale_log2.bitcast(Float32),
        scalars.normalize != 0,
        partials,
    )
    if isinstance(config, MlaConfig):
        problem = Problem.of(config, x, scalars.packed, scalars.left, scalars.right, scalars.top_left, scalars.splits)
        kernel_for(config, dtype).launch(problem, output, stream)
    else:
        tokens, keys, by_token = x.q.shape[2], x.k.shape[2], scalars.by_token != 0
        diagonal = (keys - tokens) * (1 - scalars.top_left)
        rows = Rows.of(tokens, scalars.packed, by_token, keys, diagonal - scalars.left, diagonal + scalars.right)
        q, o = (view.packed(scalars.packed, by_token) for view in (x.q, x.o))
        operands = Operands._make(as_matrices(dtype, view) for view in (q, x.k, x.v, o))
        kernel_for(config, dtype).launch(operands, rows, output, stream, Boolean(True))
    if partials is not None:
        splits.launch(output, stream)


@cute.jit
def _attend(variant: cutlass.Constexpr, start: cute.Pointer, stream: CUstream) -> None:
    _trace(variant, start, stream)


def call(variant: Variant, stream: int, addresses: tuple[int, ...], rest: array.array) -> None:
    """Launch with the addresses of the workspace and of `Tensors`, then `Scalars`, then shapes and strides."""
    if (compiled := _compiled.get(variant)) is None:
        # The DSL names a function after its sample arguments, and caches must not tell two calls apart.
        compiled = _compiled[variant] = cute.compile(_attend, variant, _host_pointer(0), CUstream(0))
    words = array.array("q", addresses) + rest
    compiled(_host_pointer(words.buffer_info()[0]), CUstream(stream))


def _host_pointer(address: int) -> cute.Pointer:
    return cute.runtime.make_ptr(Int64, address, cutlass.AddressSpace.generic)
