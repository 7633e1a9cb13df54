"""The kernel as a torch custom op, which `torch.compile` and `torch.export` keep as one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import launch
from .settings import Settings
from .tensors import Tensors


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
    launch.run(Settings(head_dim, head_dim_v, scale, *masks, *paths), Tensors._make((q, k, v, o, lse, *optional)), None)


def run(settings: Settings, given: Tensors[Any], stream: int | None) -> None:
    """Go through the op only while torch traces, since its dispatch takes longer than the launch."""
    if not torch.compiler.is_compiling():
        launch.run(settings, given, stream)
    elif stream is None:
        attention_op(given.o, given.lse, given.q, given.k, given.v, list(given[5:]), *settings)
    else:
        raise ValueError("stream cannot be given under torch.compile, which chooses the stream.")
