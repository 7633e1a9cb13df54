"""The project's own kernel, through its plain function."""

from collections.abc import Callable

from torch import Tensor

import difftest

from . import masks, needs

Adapter = Callable[..., tuple[Tensor, Tensor | None]]


def _probe(device: str) -> str:
    """The DSL's version, and a digest of the kernel."""
    package = needs.module(f"{__package__}.fmha", "pip install --upgrade 'attention-difftest[cute]'")
    return f"{needs.installed('nvidia-cutlass-dsl') or 0}+source.{needs.digest(package)}"


def adapter(
    variants: Callable[..., Adapter],
    arch: str,
    smem_p: bool,
    unnormalized: bool,
    unpacked: bool,
    chooses_splits: bool,
) -> Adapter:
    def declines(case: difftest.Case) -> str | None:
        if chooses_splits and case.batch_invariant and not case.splits:
            return "chooses its splits by the batch; +unsplit is batch invariant"
        if (case.splits or 0) > 256:
            return "takes up to 256 splits"
        return "takes a batch of up to 65,535" if case.batch > 65535 else None

    @difftest.implementation(
        arch=arch,
        head_dims=(64, 128, 256, 512),
        normalized=not unnormalized,
        supports=declines,
        probe=_probe,
        variants=variants,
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
        num_splits: int = 0 if chooses_splits else 1,
        return_lse: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        from .fmha import attention

        way = "registers, on sm_90a" if arch == "sm_90a" else "shared memory" if smem_p else "TMEM"
        difftest.report_backend(f"FmhaKernel, P through {way}")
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
            num_splits=num_splits,
            arch=arch,
        )

    return fmha


def variant(smem_p: bool = False, unnormalized: bool = False, unpacked: bool = False) -> Adapter:
    return adapter(variant, "sm_100a", smem_p, unnormalized, unpacked, chooses_splits=False)


fmha = variant()
