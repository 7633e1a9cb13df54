"""What the adapters of vLLM and SGLang share: their queries are end to end, and their keys include them."""

from types import ModuleType

import torch
from torch import Tensor

from difftest import Case

from . import masks

MLA_DIMS = ((576, 512), (288, 256))


def version(library: ModuleType) -> str:
    """The version of the copy that was imported, which may be a checkout."""
    return str(getattr(library, "__version__", "unknown"))


def declines(case: Case) -> str | None:
    """Return why no server would make this call, or None."""
    if any(queries > keys for queries, keys in case.sequences):
        return "takes no more queries than keys, since a sequence's keys include its queries' own"
    if min(case.head_dim, case.head_dim_v) <= 8:
        return "takes head dims above 8, since tl.dot needs blocks of 16"
    return None


def declines_decode(case: Case, mha: bool) -> str | None:
    """The MHA kernel rounds more, so it is a variant: the grouped one keeps the tighter bound."""
    if mha and case.group > 1:
        return "takes a KV head for each query head"
    if not mha and case.group == 1:
        return "leaves a KV head for each query head to its variant +mha"
    return "takes one query for each sequence" if case.seqlen_q != 1 else declines(case)


def declines_window(case: Case) -> str | None:
    """For a kernel with one window size, which holds on both sides unless the mask is causal."""
    if not case.window or is_causal(case.causal, case.window):
        return None
    left, right = (min(side, case.seqlen_q - 1) for side in case.window)
    return None if left == right else "takes a window that is causal, or the same on both sides"


def is_causal(causal: bool, window: masks.Window) -> bool:
    return causal or (window is not None and window[1] == 0)


def row_starts(q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    """`cu_seqlens_q`, also for a q of (B, S, H, D)."""
    if cu_seqlens_q is not None:
        return cu_seqlens_q
    return torch.arange(q.shape[0] + 1, dtype=torch.int32, device=q.device) * q.shape[1]
