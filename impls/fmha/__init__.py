"""A multi-query attention kernel for Blackwell and Hopper, in CuTe DSL. It imports nothing of difftest."""

from .interface import FmhaKernel, attention

__all__ = ["FmhaKernel", "attention"]
