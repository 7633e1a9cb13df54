"""The user's own `dsv4.kernels.attention.fmha.FmhaKernel`, called as their scripts call it.

A later package, which has `production.py` in its place, gets the adapter in dsv4_production.py.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import difftest

from . import dsv4_package, dsv4_production, masks, needs
from .dsv4_claims import TILE, read_claims

_claims = read_claims(Path.cwd())
_compiled: dict[tuple[object, ...], Any] = {}


@functools.cache
def _kernel_class() -> Any:
    return dsv4_package.load("fmha", "FmhaKernel").FmhaKernel


def _probe(device: str) -> str:
    """The package has no version, so this is a digest of its files and of the claims."""
    _kernel_class()
    return f"0+source.{needs.digest(sys.modules['dsv4'], repr(_claims))}"


@functools.cache
def _kernel(**options: Any) -> Any:
    return _kernel_class()(**options)


def _stream() -> Any:
    from cuda.bindings.driver import CUstream

    return CUstream(torch.cuda.current_stream().cuda_stream)


def _packs(seqlen_q: int, positions_matter: bool) -> bool:
    """The compiled form takes one matrix: a head, or in decode all the heads, packed into M."""
    return seqlen_q % TILE != 0 and not positions_matter


def _call_compiled(
    kernel: Any, q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One matrix of Q, with a call for each PV tile."""
    from cutlass import cute
    from cutlass import torch as cute_torch

    def view(x: Tensor) -> Any:
        return cute_torch.from_dlpack(x).mark_layout_dynamic(leading_dim=cute_torch.get_leading_dim(x))

    width, outs = kernel.pv_n_tile, []
    lse = q.new_empty(len(q), 1, 1, dtype=torch.float32)
    for tile in range(kernel.n_pv_tiles):
        outs.append(q.new_empty(len(q), width))
        matrices = (q, k, v[:, tile * width : (tile + 1) * width].contiguous(), outs[-1])
        arguments = [*(view(x.unsqueeze(-1)) for x in matrices), _stream(), view(lse)]
        more = {} if sink is None else {"sinks": view(sink)}
        if (key := (kernel, q.dtype, sink is None)) not in _compiled:
            _compiled[key] = cute.compile(kernel, *arguments, **more)
        _compiled[key](*arguments, **more)
    return torch.cat(outs, dim=1), lse.flatten()


def variant(direct: bool = False, smem_p: bool = False) -> Callable[..., tuple[Tensor, Tensor]]:
    def declines(case: difftest.Case) -> str | None:
        packed = not direct and _packs(case.seqlen_q, case.masked or case.sinks)
        return _claims.declines(case, case.seqlen_q * (case.heads_q if packed else 1))

    @difftest.implementation(
        arch="sm_100a",
        dtypes=_claims.dtypes,
        contiguous=True,
        lse_base=_claims.lse_base,
        normalized=direct,
        supports=declines,
        probe=_probe,
        variants=variant,
    )
    def dsv4(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool,
        top_left: bool,
        window: masks.Window,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        difftest.report_backend(f"FmhaKernel of {inspect.getfile(_kernel_class())}")
        batch, heads, tokens, head_dim = q.shape
        # A feature that is off is not named, since the kernel may not know it.
        features = {"causal": causal, "top_left": top_left, "window": window}
        options: dict[str, Any] = {name: value for name, value in features.items() if value}
        if abs(scale * head_dim**0.5 - 1) > 1e-12:
            options["scale"] = scale
        options |= {"head_dim": head_dim, "s_k": k.shape[2], "normalize": direct}
        if direct:
            options |= {"num_query_heads": heads, "batch_size": batch}
            out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
            more = {} if sinks is None else {"sinks": sinks}
            kernel = _kernel(use_smem_p=smem_p or head_dim > 64, **options)
            kernel(q, k[:, 0], v[:, 0], out, _stream(), lse=lse, **more)
            return out, lse
        kernel, packed = (
            _kernel(use_smem_p=smem_p, **options),
            _packs(tokens, any(features.values()) or sinks is not None),
        )
        parts = [
            _call_compiled(kernel, rows, k[b, 0], v[b, 0], None if sinks is None else sinks[h : h + 1])
            for b in range(batch)
            for h, rows in enumerate([q[b].flatten(0, 1)] if packed else q[b].unbind())
        ]
        outs, lses = zip(*parts, strict=True)
        return torch.cat(outs).view(batch, heads, tokens, -1), torch.cat(lses).view(batch, heads, tokens)

    return dsv4


dsv4 = dsv4_production.dsv4 if dsv4_package.has_only_production() else variant()
