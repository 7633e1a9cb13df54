"""The project's own kernel, through its plain function."""

from collections.abc import Callable

from torch import Tensor

import difftest

from . import masks, needs


def _probe(device: str) -> str:
    """The DSL's version, and a digest of the kernel."""
    package = needs.module(f"{__package__}.fmha", "pip install --upgrade 'attention-difftest[cute]'")
    return f"{needs.installed('nvidia-cutlass-dsl') or 0}+source.{needs.digest(package)}"


def _declines(case: difftest.Case) -> str | None:
    return "takes a batch of up to 65,535" if case.batch > 65535 else None


def variant(
    smem_p: bool = False, unnormalized: bool = False, unpacked: bool = False
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    @difftest.implementation(
        cute_arch="sm_100a",
        head_dims=(64, 128, 256, 512),
        normalized=not unnormalized,
        supports=_declines,
        probe=_probe,
    )
    def fmha(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool,
        top_left: bool,
        window: masks.Window,
        sinks: Tensor | None,
        return_lse: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        from .fmha import attention

        difftest.report_backend(f"FmhaKernel, P through {'shared memory' if smem_p else 'TMEM'}")
        return attention(
            q,
            k,
            v,
            scale=scale,
            causal=causal,
            top_left=top_left,
            window=window,
            sinks=sinks,
            use_smem_p=smem_p,
            normalize=not unnormalized,
            pack_heads=not unpacked,
            return_lse=return_lse,
        )

    return fmha


fmha = variant()
