"""The kernel as a torch custom op, which `torch.compile` and `torch.export` keep as one node.

Its dispatch takes longer than a launch, so calls go through it only while torch traces.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import launch, tensors
from .settings import Settings
from .tensors import Layout, Tensors


# The name follows the package, so that a copy of it can be imported beside this one.
@torch.library.custom_op(f"{str(__package__).replace('.', '_')}::attention", mutates_args=("o", "lse"))
def attention_op(
    o: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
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
    """`optional` holds the fields of `Tensors` from `sinks` on. `v` is None if it is `k`."""
    masks = (causal, top_left, None if window is None else tuple(window))
    paths = (use_smem_p, normalize, pack_heads, num_splits, arch)
    given: Tensors[Any] = Tensors._make((q, k, k if v is None else v, o, lse, *optional))
    launch.run(Settings._make((head_dim, head_dim_v, scale, *masks, *paths)), given, None)


def run(settings: Settings, given: Tensors[Any], stream: int | None) -> None:
    """`launch.run` through the op."""
    if stream is not None:
        raise ValueError("stream cannot be given under torch.compile, which chooses the stream.")
    q, k, v, o, lse, *optional = given
    # Inductor may give one tensor two buffers if it is passed twice. Dynamo guards on `is`, but not on views.
    attention_op(o, lse, q, k, None if v is k else v, optional, *settings)


def run_into_new(
    settings: tuple[Any, ...], given: list[Any], return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """`launch.run_into_new` through the op."""
    q, k, v = given[:3]
    of_q, of_v = (Layout(tuple(x.shape), x.stride(), x.dtype, x.device) for x in (q, v))
    tensors.check_query(of_q)
    o, lse = (
        q.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in tensors.outputs(of_q, of_v, v is k)
    )
    results = (o, lse if return_lse else None)
    run(Settings(q.shape[3], o.shape[3], *settings[2:]), Tensors(q, k, v, *results, *given[5:]), None)
    return results
