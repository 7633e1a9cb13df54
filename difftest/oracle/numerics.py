"""What is known about a kernel's arithmetic: the dtype's constants, and the choices that it declares."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..errors import UsageError, suggest

if TYPE_CHECKING:
    from ..inputs.problem import Problem


class Precision(NamedTuple):
    rounding: float  # of P: half the dtype's epsilon
    exp: float  # relative error of an approximate exp
    tanh: float  # relative error of an approximate tanh
    underflow: float  # a P below this may be lost
    block: int  # products that enter an fp32 accumulator for each rounding of it
    narrow: float = 0.0  # the last bit of an accumulator that is narrower than fp32


# 2^-11 is the PTX ISA's limit for tanh.approx. fp32 products are summed one by one, rounded to nearest
# (half an ulp each), or as 3xTF32 (three truncations for every 8): a block of 2 covers both.
PRECISIONS = {
    "torch.bfloat16": Precision(2.0**-8, 2.0**-13, 2.0**-11, 2.0**-120, 16),
    "torch.float16": Precision(2.0**-11, 2.0**-13, 2.0**-11, 2.0**-25, 16),
    "torch.float32": Precision(2.0**-24, 2.0**-18, 2.0**-21, 2.0**-120, 2),
    # Hopper's FP8 tensor cores keep 14 bits of a sum (DeepSeek-V3 technical report, section 3.3.2).
    "torch.float8_e4m3fn": Precision(2.0**-4, 2.0**-13, 2.0**-11, 2.0**-10, 16, 2.0**-13),
    "torch.float8_e5m2": Precision(2.0**-3, 2.0**-13, 2.0**-11, 2.0**-17, 16, 2.0**-13),
}

# Each changes the reference. Widening the bound to admit them would hide real faults.
NUMERICS = {
    "prescale_q": "q is multiplied by the scale and rounded to the input dtype",
    "prescale_q_log2e": "q is multiplied by scale * log2(e) and rounded to the input dtype",
    "round_qk": "q.k is rounded to the input dtype before it is scaled",
    "round_logits": "the logits are rounded to the input dtype before the softmax",
}


def precision_of(problem: "Problem") -> Precision:
    """The precision of the dtype in which a kernel gets q, and so multiplies."""
    return PRECISIONS[str(problem.dtype_of("q"))]


def read_numerics(names: str | Iterable[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    for name in chosen - NUMERICS.keys():
        raise UsageError(f"numerics {name!r} is unknown. {suggest(name, NUMERICS)}")
    if {"prescale_q", "prescale_q_log2e"} <= chosen:
        raise UsageError("numerics has both 'prescale_q' and 'prescale_q_log2e'. Keep one.")
    return chosen
