"""Makes and plans FlashInfer's wrappers.

A first plan is an ordinary one. Later plans share one wrapper in CUDA-graph mode, which keeps its page lists
at fixed addresses, as a server's does.
"""

import functools
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

MLA_DIMS = 576, 512
_WORKSPACE_BYTES = 2**28  # for the partial outputs of split-KV


class PageLists(NamedTuple):
    """A page table as FlashInfer takes it: each sequence's pages, end to end."""

    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor
    lengths: Tensor
    last_page_len: Tensor
    capacity: int  # the most indices that a step of these shapes can have


@dataclass
class Step:
    q: Tensor  # (B, Sq, H, D), or varlen (total, H, D)
    k: Tensor  # (pages, page size, KV heads, D)
    v: Tensor
    pages: PageLists
    scale: float
    causal: bool
    window_left: int
    softcap: float | None
    token_scales: bool


class Plan(NamedTuple):
    wrapper: Any
    kernel: str
    for_graphs: bool
    scales: dict[str, Any] | None = None  # `k_scale` and `v_scale`, if each tensor has one


def page_lists(
    q: Tensor, cu_seqlens_q: Tensor | None, table: Tensor, lengths: Tensor, size: int
) -> PageLists:
    counts = (lengths + size - 1) // size
    if cu_seqlens_q is None:
        cu_seqlens_q = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.shape[1]
    return PageLists(
        qo_indptr=cu_seqlens_q,
        kv_indptr=torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(),
        kv_indices=table[torch.arange(table.shape[1], device=q.device) < counts[:, None]],
        lengths=lengths,
        last_page_len=lengths - (counts - 1).clamp(min=0) * size,
        capacity=table.numel(),
    )


def plan(step: Step, backend: str, tensor_cores: bool, previous: Plan | None) -> Plan:
    """Plan the step with the wrapper for its shapes: MLA, decode for one query, or prefill."""
    library, dims = import_module("flashinfer"), (step.k.shape[3], step.v.shape[3])
    (queries, indptr, _, lengths, _, capacity), for_graphs = step.pages, previous is not None
    buffers = [queries.new_zeros(n) for n in (len(queries), len(indptr), capacity, len(lengths))]
    options: dict[str, Any] = {"backend": backend, "use_cuda_graph": for_graphs}
    if dims == MLA_DIMS:
        kind, planner, kernel = library.mla.BatchMLAPagedAttentionWrapper, _plan_mla, f"MLA ({backend})"
        names = ["qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"]
    elif step.q.dim() == 4 and step.q.shape[1] == 1 and dims[0] == dims[1]:
        options["use_tensor_cores"] = tensor_cores = tensor_cores or backend == "fa3" or step.token_scales
        kind, planner = library.BatchDecodeWithPagedKVCacheWrapper, _plan_decode
        kernel = f"paged decode ({backend if tensor_cores else 'CUDA cores'})"
        names = [f"paged_kv_{name}_buffer" for name in ("indptr", "indices", "last_page_len")]
    else:
        kind, planner = library.BatchPrefillWithPagedKVCacheWrapper, _plan_prefill
        kernel = f"paged prefill ({backend})"
        names = [
            "qo_indptr_buf",
            *(f"paged_kv_{name}_buf" for name in ("indptr", "indices", "last_page_len")),
        ]
    if for_graphs:
        options.update(zip(names, buffers[-len(names) :], strict=True))
    reuse = previous and previous.for_graphs and previous.wrapper
    wrapper = reuse or kind(_workspace(step.q.device), **options)
    try:
        planner(wrapper, step)
    except ValueError as error:
        if type(error).__name__ == "_BackendPlanUnsupportedError":  # how its MLA planner declines
            raise NotImplementedError(str(error)) from None
        raise
    if backend == "fa2" and dims != MLA_DIMS and step.k.stride() != step.v.stride():
        wrapper.prewarm_paged_kv_stride_variant()  # Otherwise `run` would build it.
    return Plan(wrapper, f"flashinfer {kernel}{', CUDA-graph mode' * for_graphs}", for_graphs)


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _plan_mla(wrapper: Any, step: Step) -> None:
    metadata = import_module("flashinfer").mla.MLAPlanMetadata
    wrapper.plan(
        metadata=metadata.csr(*step.pages[:4]),
        num_heads=step.q.shape[-2],
        head_dim_ckv=MLA_DIMS[1],
        head_dim_kpe=MLA_DIMS[0] - MLA_DIMS[1],
        causal=step.causal,
        lse_mode="base2",
        **_options(step),
    )


def _plan_decode(wrapper: Any, step: Step) -> None:
    pages = step.pages
    wrapper.plan(
        *(pages.kv_indptr, pages.kv_indices, pages.last_page_len),
        head_dim=step.k.shape[3],
        **_paged_options(step),
    )


def _plan_prefill(wrapper: Any, step: Step) -> None:
    wrapper.plan(
        *(*step.pages[:3], step.pages.last_page_len),
        head_dim_qk=step.k.shape[3],
        head_dim_vo=step.v.shape[3],
        causal=step.causal,
        **_paged_options(step),
    )


def _options(step: Step) -> dict[str, Any]:
    return {
        "page_size": step.k.shape[1],
        "sm_scale": step.scale,
        "q_data_type": step.q.dtype,
        "kv_data_type": step.k.dtype,
    }


def _paged_options(step: Step) -> dict[str, Any]:
    return _options(step) | {
        "num_qo_heads": step.q.shape[-2],
        "num_kv_heads": step.k.shape[2],
        "window_left": step.window_left,
        "logits_soft_cap": step.softcap,
        "use_token_head_sf": step.token_scales,
    }
