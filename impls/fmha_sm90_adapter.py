"""The native Hopper path of the project's own kernel."""

from .fmha_adapter import Adapter, adapter


def variant(unnormalized: bool = False, unpacked: bool = False, unsplit: bool = False) -> Adapter:
    return adapter(variant, "sm_90a", False, unnormalized, unpacked, chooses_splits=not unsplit)


fmha_sm90 = variant()
