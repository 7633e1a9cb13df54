"""Chooses whether a kernel runs natively, runs emulated, or is only compiled."""

import os

from ..errors import Unavailable, UsageError

ARCHS = ("sm_100a", "sm_90a", "native")
NATIVE, EMULATED, COMPILED = "native", "emulated", "compiled"
NEEDS_A_GPU = "needs an NVIDIA GPU and a CUDA build of torch"
HOOKS = "DIFFTEST_DSL_HOOKS"


def hooks_enabled() -> bool:
    """Whether difftest may patch compilers, as the cache, emulation and compile-only do."""
    if (value := os.environ.get(HOOKS) or "1") not in ("0", "1"):
        raise UsageError(f"{HOOKS}={value}: use 0 to leave CuTe DSL unpatched, or 1.")
    return value == "1"


def runs_natively(arch: str, capability: tuple[int, int]) -> bool:
    return arch == "native" or (arch, capability[0]) in (("sm_100a", 10), ("sm_90a", 9))


def choose_mode(arch: str, capability: tuple[int, int] | None, emulate: bool = False) -> str:
    """Return the mode, or raise Unavailable. `capability` is None when there is no GPU to use."""
    hooks = hooks_enabled()
    native = capability and runs_natively(arch, capability)
    if native and not emulate:
        return NATIVE
    if capability and not native and (arch, capability[0]) != ("sm_100a", 9):
        wanted = "a Blackwell (10.x) or Hopper (9.0) GPU" if arch == "sm_100a" else "a Hopper (9.0) GPU"
        raise Unavailable("needs {}, and this one has compute capability {}.{}".format(wanted, *capability))
    if not hooks:
        work = "be emulated on Hopper" if capability else "be built without a GPU"
        raise Unavailable(f"needs difftest's hooks in CuTe DSL to {work}: unset {HOOKS}")
    return EMULATED if capability else COMPILED
