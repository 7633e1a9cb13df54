"""CUTLASS's CuTe DSL example of MLA decode for Blackwell, in fp16. A pair of CTAs takes a query's heads."""

from typing import Any

import torch
from torch import Tensor

import difftest
from difftest import Case

from . import cutlass_examples

_EXAMPLE = "cute/blackwell/kernel/attention/mla/mla_decode_fp16.py"
_INIT = (
    *("acc_dtype", "lse_dtype", "mma_qk_tiler_mn", "mma_pv_tiler_mn", "max_active_clusters", "page_size"),
    *("skip_correction_threshold", "is_persistent", "is_var_seq", "is_var_split_kv"),
)
_CALL = (
    *("q_latent", "q_rope", "c_latent", "c_rope", "page_table", "o", "lse", "workspace", "split_kv"),
    *("cache_seqs", "block_split_kvs", "softmax_scale", "output_scale", "stream"),
)
_TILE, _LATENT = 128, 512
_compiled: dict[tuple[object, ...], Any] = {}


def _kernel_class() -> Any:
    return cutlass_examples.load(_EXAMPLE).BlackwellMultiHeadLatentAttentionForwardFP16


def _probe(device: str) -> str:
    version = cutlass_examples.version(_EXAMPLE)
    cutlass_examples.check_signature(_kernel_class().__init__, _INIT)
    cutlass_examples.check_signature(_kernel_class().__call__, _CALL)
    return version


def _declines(case: Case) -> str | None:
    if (case.head_dim, case.head_dim_v, case.v_in_k, case.heads_kv) != (576, _LATENT, True, 1):
        return "needs head dim 576, with K's first 512 columns as V, and one KV head"
    if not case.page_size or case.page_size == 1 or _TILE % case.page_size:
        return "needs a page size from 2 to 128 that divides 128"
    if case.heads_q > _TILE or case.seqlen_q > (1 if case.causal else 4):
        return "takes up to 128 heads and 4 queries, with no causal mask among them"
    if (case.splits or 1) > 1 and case.heads_q != _TILE:
        return "splits the keys only for 128 heads"
    return "does not support rows that see no key" if case.has_empty_rows else None


@difftest.implementation(
    arch="sm_100a",
    dtypes="fp16",
    layout="bshd",
    lse_base=2,
    supports=_declines,
    probe=_probe,
    known_failures="../cases/known.toml",
)
def cutlass_mla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    page_table: Tensor,
    seqlens_k: Tensor,
    num_splits: int = 1,
) -> tuple[Tensor, Tensor]:
    import cutlass
    from cuda.bindings.driver import CUstream

    (batch, rows, heads, _), page_size, splits = q.shape, k.shape[1], max(1, num_splits)
    out, lse = q.new_empty(batch, rows, heads, _LATENT), q.new_empty(batch, rows, heads, dtype=torch.float32)
    size = _kernel_class().get_workspace_size(heads, rows, _LATENT, batch, splits, cutlass.Float32)
    workspace = q.new_empty(size, dtype=torch.int8) if size else None
    view, queries, keys = cutlass_examples.to_cute, q.permute(2, 3, 1, 0), k[:, :, 0].permute(1, 2, 0)
    arguments = (
        *(view(part, 1) for x in (queries, keys) for part in (x[:, :_LATENT], x[:, _LATENT:])),
        *(view(page_table.T, 0), _aligned_rows(out), view(lse.permute(2, 1, 0), 0)),
        *(None if workspace is None else view(workspace, 0), splits, view(seqlens_k, 0), None, scale, 1.0),
        CUstream(torch.cuda.current_stream().cuda_stream),
    )
    if (key := (page_size, workspace is None)) not in _compiled:
        tilers = (_TILE, _TILE), (_TILE, 2 * _TILE)
        kernel = _kernel_class()(
            cutlass.Float32, cutlass.Float32, *tilers, 1, page_size, 0.0, False, True, False
        )
        _compiled[key] = cutlass_examples.kernels(_EXAMPLE).compile(
            (_EXAMPLE, key), kernel, *arguments, options="--opt-level=2"
        )
    difftest.report_backend(_kernel_class().__name__)
    _compiled[key](*arguments)
    return out, lse.mT


def _aligned_rows(out: Tensor) -> Any:
    """The kernel stores 16 bytes at a time, so the compiler must know that each row is a multiple of them."""
    tensor = cutlass_examples.to_cute(out.permute(2, 3, 1, 0), 1)
    return tensor.mark_compact_shape_dynamic(mode=1, stride_order=(3, 2, 0, 1), divisibility=8)
