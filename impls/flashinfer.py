"""FlashInfer's paged prefill, paged decode and MLA. The limits are those of release 0.7.8.

The backend is always named, since "auto" may hand a call to cuDNN or TensorRT-LLM.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import difftest
from difftest import Case

from . import flashinfer_plans, masks, needs
from .flashinfer_plans import MLA_DIMS, Plan

_REMEDY = "pip install --upgrade flashinfer-python"
_HEAD_DIMS = ((64, 64), (128, 128), (256, 256), (192, 128))
_CUDA_CORE_GROUPS = (1, 2, 3, 4, 6, 8, 16)


def declines(case: Case, fa3: bool = False, tensor_cores: bool = False) -> str | None:
    """Return why this variant does not take the case, or None."""
    dims = case.head_dim, case.head_dim_v
    if not case.page_size:
        return "takes only a paged cache"
    if case.far and case.far[0] == "q" and case.batch > 1 and not case.packed:
        return "has no batch axis in q, so a far q would be copied"
    if dims == MLA_DIMS:
        plain = not (case.window or case.softcap or case.kv_format)
        if case.v_in_k and case.heads_kv == 1 and plain:
            return None
        return "takes MLA with V in K and one KV head, and no window, softcap or quantised cache"
    if dims not in _HEAD_DIMS:
        return "takes head dims of 64, 128, 256, 192 with 128, and 576 with 512"
    if case.window and not case.causal and 0 < case.window[1] < case.seqlen_q - 1:
        return "takes a window only on the left"
    if case.kv_format and (fa3 or case.v_in_k):
        return "takes a quantised cache only in its fa2 backend, and with a whole V"
    if case.kv_format == "fp8_head" and (case.heads_kv > 1 or case.replay == "graph"):
        return "takes one scale for K and one for V, as Python floats: so one KV head, and no CUDA graph"
    decode = case.seqlen_q == 1 and not case.packed and dims[0] == dims[1]
    cuda_cores = decode and not (fa3 or tensor_cores or case.kv_format == "fp8_token")
    if cuda_cores and case.group not in _CUDA_CORE_GROUPS:
        return f"takes groups of {_CUDA_CORE_GROUPS} heads in decode on CUDA cores: use +tensor_cores"
    if (fa3 or cuda_cores) and _strides_differ(case):
        return "needs the same strides for K and V, in its fa3 backend and in decode on CUDA cores"
    return None


def _strides_differ(case: Case) -> bool:
    if case.shares_kv:
        return False
    placed = not case.kv_format and case.layout in ("padded", "mixed")
    return placed or case.head_dim != case.head_dim_v or (case.far or "q")[0] in "kv"


def variant(fa3: bool = False, tensor_cores: bool = False) -> Callable[..., tuple[Tensor, Tensor]]:
    def probe(device: str) -> str:
        library = needs.module("flashinfer", _REMEDY)
        if not hasattr(library.mla, "MLAPlanMetadata"):
            raise difftest.Unavailable(f"flashinfer {library.__version__} is too old: {_REMEDY}")
        needs.gpu(*((9,) if fa3 else (8, 9, 10, 11, 12)))
        return str(library.__version__)

    def make_plan(
        q: Tensor,
        k: Any,
        v: Any,
        *,
        scale: float,
        causal: bool,
        window: masks.Window,
        softcap: float | None,
        page_table: Tensor,
        seqlens_k: Tensor,
        cu_seqlens_q: Tensor | None = None,
        kv_format: str | None = None,
        plan: Plan | None = None,
    ) -> Plan:
        (keys, *_), (values, *_) = (k, v) if kv_format else ((k,), (v,))
        step = flashinfer_plans.Step(
            q,
            keys,
            values,
            flashinfer_plans.page_lists(q, cu_seqlens_q, page_table, seqlens_k, keys.shape[1]),
            scale=scale,
            causal=causal or (window is not None and window[1] == 0),
            window_left=window[0] if window else -1,
            softcap=softcap,
            token_scales=kv_format == "fp8_token",
        )
        with difftest.compiling():  # Planning builds the kernel.
            made = flashinfer_plans.plan(step, "fa3" if fa3 else "fa2", tensor_cores, plan)
        if kv_format == "fp8_head":
            return made._replace(scales={"k_scale": k[1].item(), "v_scale": v[1].item()})
        return made

    @difftest.implementation(
        devices="cuda",
        layout="bshd",
        lse_base=2,
        kv_formats=(None, "fp8_head", "fp8_token"),
        numerics=["round_partials"],  # Each split's output is stored in the output's dtype.
        cuda_graph=True,
        plan=make_plan,
        supports=lambda case: declines(case, fa3, tensor_cores),
        probe=probe,
        variants=variant,
        known_failures="../cases/known.toml",
    )
    def flashinfer(
        q: Tensor,
        k: Any,
        v: Any,
        *,
        plan: Plan,
        kv_format: str | None = None,
        # The plan holds these. They are listed to declare the features.
        scale: float | None = None,
        causal: bool = False,
        window: masks.Window = None,
        softcap: float | None = None,
        page_table: Tensor | None = None,
        seqlens_k: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, queries = q.shape[:-2], q.flatten(0, -3)
        options: dict[str, Any] = {"q": queries, "paged_kv_cache": (k, v)}
        if kv_format:
            options["paged_kv_cache"] = k[0], v[0]
            options |= plan.scales or {"kv_cache_sf": (k[1], v[1])}
        elif q.shape[-1] == MLA_DIMS[0]:
            options = {"query": queries, "kv_cache": k[:, :, 0]}
        difftest.report_backend(plan.kernel)
        with difftest.timed():
            out, lse = plan.wrapper.run(**options, return_lse=True)
        return out.unflatten(0, rows), lse.unflatten(0, rows).mT

    return flashinfer


flashinfer = variant()
