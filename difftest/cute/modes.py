"""How a CuTe DSL kernel gets to run on the machine at hand."""

from ..errors import Unavailable

ARCHS = ("sm_100a", "sm_90a", "native")
NATIVE, EMULATED, COMPILED = "native", "emulated", "compiled"
NEEDS_A_GPU = "needs an NVIDIA GPU and a CUDA build of torch"


def choose_mode(arch: str, capability: tuple[int, int] | None) -> str:
    """`capability` is None when there is no GPU to use."""
    if capability is None:
        if arch == "native":
            raise Unavailable(NEEDS_A_GPU)
        return COMPILED
    major, minor = capability
    if arch == "native" or (arch, major) in (("sm_100a", 10), ("sm_90a", 9)):
        return NATIVE
    if (arch, major) == ("sm_100a", 9):
        return EMULATED
    wanted = "a Blackwell (10.x) or Hopper (9.0) GPU" if arch == "sm_100a" else "a Hopper (9.0) GPU"
    raise Unavailable(f"needs {wanted}, and this one has compute capability {major}.{minor}")
