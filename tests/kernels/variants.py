"""Correct kernels that round in different ways. None may fail, or be inconclusive, on any case."""

from tiled import kernel

import difftest
from difftest.tools.audit.planted import DENSE, SERVING

VARIANTS = DENSE | {
    "unnormalized": difftest.implementation(normalized=False)(kernel("lse", "lazy", "unnormalized")),
    "declared_prescale": difftest.implementation(numerics="prescale_q")(
        kernel("lse", "q_scaled_and_rounded")
    ),
    "declared_base_2": difftest.implementation(lse_base=2)(kernel("lse", "lse_base_2")),
}
globals().update(VARIANTS | SERVING)
