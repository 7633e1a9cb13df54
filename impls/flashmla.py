"""FlashMLA's dense decode, sparse FP8 decode and sparse prefill. The limits are its checks at 9241ae3."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import difftest
from difftest import Case

from . import needs

_REMEDY = "run `pip install --no-build-isolation .` in a recursive clone of github.com/deepseek-ai/FlashMLA"
_REFUSALS = ("Stride exceeds int32 limit", "compiled with -DFLASH_MLA_DISABLE_FP16")
_HEAD_DIM_V = 512
_TILE = 64
_emulated = False  # whether this process is `flashmla-sm100`'s


def _major() -> int:
    return 10 if _emulated else torch.cuda.get_device_capability()[0]


def _probe(device: str) -> str:
    library = needs.module("flash_mla", _REMEDY)
    if not hasattr(library.flash_mla_interface, "FlashMLASchedMeta"):
        raise difftest.Unavailable(f"this flash_mla is older than its DeepSeek-V4 kernels: {_REMEDY}")
    needs.gpu(9, 10)
    return needs.installed("flash_mla") or str(library.__version__)


def declines(case: Case, major: int) -> str | None:
    """Return why no kernel takes the case on a GPU of this compute capability, or None."""
    if not case.shares_kv or case.head_dim not in (512, 576) or case.head_dim_v != _HEAD_DIM_V:
        return "needs a head dim of 512 or 576, with K's first 512 columns as V"
    if not case.topk:
        return _dense_decode_declines(case, major)
    if case.dtype != "bf16" or case.heads_kv != 1 or case.heads_q not in (64, 128):
        return "takes top-k in bf16, with 64 or 128 heads over one KV head"
    if case.kv_format:
        return _sparse_decode_declines(case, case.topk, major)
    return _sparse_prefill_declines(case, case.topk, major)


def _dense_decode_declines(case: Case, major: int) -> str | None:
    if major != 9:
        return "has dense decode only on Hopper"
    if case.kv_format or case.sinks:
        return "takes a quantised cache or sinks only with top-k"
    if case.head_dim != 576 or case.page_size != _TILE or case.packed:
        return "needs head dim 576, pages of 64 and queries that are not packed, in dense decode"
    return None


def _sparse_decode_declines(case: Case, topk: int, major: int) -> str | None:
    if topk % _TILE or (case.extra_topk or 0) % _TILE:
        return "needs a top-k that is a multiple of 64, in sparse decode"
    if case.packed or (case.topk_length == "row" and case.seqlen_q > 1):
        return "takes no packed queries, and one topk_length for each sequence, in sparse decode"
    if case.out_of_range:
        return "takes only -1 for an unused slot, in sparse decode"
    if major == 9 and case.kv_format == "v32" and (case.topk_length or case.extra_topk):
        return "takes no topk_length or second pool with V3.2's cache, on Hopper"
    uneven = (case.layout == "mixed" and case.batch > 1) or case.far in ("q_batch", "q_rows")
    if (major, case.kv_format, case.heads_q) == (10, "v4", 128) and uneven:
        return "needs a batch stride of q that is a multiple of its row stride, for 128 heads on Blackwell"
    return None


def _sparse_prefill_declines(case: Case, topk: int, major: int) -> str | None:
    if case.extra_topk:
        return "takes a second pool only with a quantised cache"
    # On Blackwell, 128 heads have a second kernel, for head dim 512 and a top-k of up to 1,280.
    two_tiles = major == 9 or (case.heads_q == 128 and (case.head_dim == 576 or topk > 1280))
    if topk % (multiple := 2 * _TILE if two_tiles else _TILE):
        return f"needs a top-k that is a multiple of {multiple}, in sparse prefill"
    if case.far and (case.page_size or (case.batch > 1 and not case.packed)):
        return "has no batch or page axis in sparse prefill, so a far tensor would be copied"
    return None


@contextmanager
def _calling(kernel: str) -> Iterator[None]:
    """Report and time a kernel. What it refuses by name is unsupported."""
    difftest.report_backend(f"flash_mla {kernel}, sm{_major()}0")
    try:
        with difftest.timed():
            yield
    except RuntimeError as error:
        if any(refusal in str(error) for refusal in _REFUSALS):
            raise NotImplementedError(str(error)) from None
        raise


def _plan(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """Return an empty schedule. The next decode call fills it, and a graph of that call fills it again."""
    return import_module("flash_mla").get_mla_metadata()[0]


def _per_sequence(lengths: Tensor | None) -> Tensor | None:
    return None if lengths is None else lengths[:, 0].contiguous()


def _sparse_prefill(
    q: Tensor, k: Tensor, indices: Tensor, scale: float, sinks: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel has no batch axis, so sequences go end to end. Its README says base 2, but it returns e."""
    library, rows = import_module("flash_mla"), q.shape[:-2]
    tensors = q.flatten(0, -3), k.flatten(0, -3), indices.flatten(0, -2)[:, None]
    lengths = None if lengths is None else lengths.flatten()
    with _calling("sparse prefill"):
        out, max_logits, lse = library.flash_mla_sparse_fwd(
            *tensors, scale, _HEAD_DIM_V, attn_sink=sinks, topk_length=lengths
        )
    return out.unflatten(0, rows), lse.unflatten(0, rows).mT, max_logits.unflatten(0, rows).mT


def _flashmla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    plan: Any = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    kv_format: str | None = None,
    physical_indices: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_k: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    # Physical indices already hold the causal mask, and where each sequence lies.
    if physical_indices is None:
        kernel = "dense decode"
        options: dict[str, Any] = {"block_table": page_table, "cache_seqlens": seqlens_k, "causal": causal}
    elif kv_format:
        kernel = f"sparse decode ({kv_format}{'' if extra_k is None else ', two pools'})"
        options = {
            "block_table": None,
            "cache_seqlens": None,
            "is_fp8_kvcache": True,
            "indices": physical_indices,
            "attn_sink": sinks,
            "topk_length": _per_sequence(topk_length),
            "extra_k_cache": extra_k,
            "extra_indices_in_kvcache": extra_indices,
            "extra_topk_length": _per_sequence(extra_topk_length),
        }
    else:
        return _sparse_prefill(q, k, physical_indices, scale, sinks, topk_length)
    library, plan = import_module("flash_mla"), plan or _plan(q, k, v)
    with _calling(kernel):
        out, lse = library.flash_mla_with_kvcache(
            q, k, head_dim_v=_HEAD_DIM_V, tile_scheduler_metadata=plan, softmax_scale=scale, **options
        )
    return out, lse, None


def _probe_sm100(device: str) -> str:
    global _emulated
    _emulated = True
    return _probe(device)


def _why_not_by_default(device: str) -> str:
    if device == "cuda" and torch.cuda.get_device_capability()[0] == 10:
        return "on this GPU, flashmla runs the same kernels"
    return "it needs a build with `-gencode arch=compute_100f,code=compute_100f`, which setup.py lacks"


_COMMON: dict[str, Any] = {
    "layout": "bshd",
    "kv_formats": (None, "v32", "v4"),
    "lse_sink": False,
    "empty_lse": math.inf,
    "max_logits": True,
    "out_of_range_indices": True,
    "cuda_graph": True,
    "plan": _plan,
    "tile_m": _TILE,
    "tile_n": _TILE,
    "supports": lambda case: declines(case, _major()),
}
flashmla = difftest.implementation(
    **_COMMON, name="flashmla", devices="cuda", probe=_probe, known_failures="../cases/known.toml"
)(_flashmla)
flashmla_sm100 = difftest.implementation(
    **_COMMON,
    arch="sm_100a",
    probe=_probe_sm100,
    own_process=True,  # The driver loads each of the library's modules once, lowered or not.
    skip_unless_named=_why_not_by_default,
    known_failures="../cases/known.toml",
)(_flashmla)
