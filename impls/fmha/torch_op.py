"""The kernel as a torch custom op, which `torch.compile` and `torch.export` keep as one node.

Its dispatch takes longer than a launch, so calls go through it only while torch traces.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import launch
from .settings import Settings
from .tensors import Layout, Tensors, outputs


# The name follows the package, so that a copy of it can be imported beside this one.
@torch.library.custom_op(f"{str(__package__).replace('.', '_')}::attention", mutates_args=("o", "lse"))
def attention_op(
    o: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    optional: Sequence[Tensor | None],
    head_dim: int,
    head_dim_v: int,
    scale: float | None,
    causal: bool,
    top_left: bool,
    window: Sequence[int] | None,
    use_smem_p: bool,
    normalize: bool,
    pack_heads: bool,
    num_splits: int,
    arch: str,
) -> None:
    """`optional` holds the fields of `Tensors` from `sinks` on."""
    sides: Any = None if window is None else tuple(window)
    masks, paths = (causal, top_left, sides), (use_smem_p, normalize, pack_heads, num_splits, arch)
    launch.run(
        Settings._make((head_dim, head_dim_v, scale, *masks, *paths)),
        Tensors._make((q, k, v, o, lse, *optional)),
        None,
    )


def run(settings: Settings, given: Tensors[Any], stream: int | None) -> None:
    """`launch.run` through the op."""
    if stream is not None:
        raise ValueError("stream cannot be given under torch.compile, which chooses the stream.")
    attention_op(given.o, given.lse, given.q, given.k, given.v, list(given[5:]), *settings)


def run_into_new(
    settings: tuple[Any, ...], given: list[Any], return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """`launch.run_into_new` through the op."""
    q, k, v = given[:3]
    layouts = [Layout(tuple(x.shape), x.stride(), x.dtype, x.device) for x in (q, v)]
    o, lse = (
        q.new_empty_strided(x.shape, x.strides, dtype=x.dtype)
        for x in outputs(layouts[0], layouts[1], v is k)
    )
    attention_op(o, lse if return_lse else None, q, k, v, given[5:], q.shape[3], o.shape[3], *settings[2:])
    return o, lse if return_lse else None
