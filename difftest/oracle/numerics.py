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
    fp8_p: bool = False  # P is in FP8, so `underflow` is relative to the row's largest
    # The rest are 0 unless the device or a declaration says otherwise.
    narrow: float = 0.0  # the last bit of an FP8 sum that is narrower than fp32
    accumulator: float = 0.0  # the rounding of PV's sum in fp16
    partials: float = 0.0  # the rounding of each split's output
    lse: float = 0.0  # the rounding of the LSE
    products: float = 0.0  # the rounding of q.k's products and of their sums
    v: float = 0.0  # the rounding of V, where the kernel quantises it
    qk: tuple[float, float, float] | None = None  # of a quantised element: relative, and absolute in Q and K


# 2^-11 is the PTX ISA's limit for tanh.approx. fp32 products are summed one by one, rounded to nearest
# (half an ulp each), or as 3xTF32 (three truncations for every 8): a block of 2 covers both.
PRECISIONS = {
    "torch.bfloat16": Precision(2.0**-8, 2.0**-13, 2.0**-11, 2.0**-120, 16),
    "torch.float16": Precision(2.0**-11, 2.0**-13, 2.0**-11, 2.0**-25, 16),
    "torch.float32": Precision(2.0**-24, 2.0**-18, 2.0**-21, 2.0**-120, 2),
    "torch.float8_e4m3fn": Precision(2.0**-4, 2.0**-13, 2.0**-11, 2.0**-10, 16, fp8_p=True),
    "torch.float8_e5m2": Precision(2.0**-3, 2.0**-13, 2.0**-11, 2.0**-17, 16, fp8_p=True),
}
_FP16, _E4M3 = PRECISIONS["torch.float16"], PRECISIONS["torch.float8_e4m3fn"]
# Hopper's and Ada's FP8 tensor cores keep 14 bits of a sum (DeepSeek-V3 technical report, section 3.3.2).
_NARROW = 2.0**-13

# These can be reproduced, so each changes the reference and leaves the bound as it is.
EXACT_NUMERICS = {
    "prescale_q": "q is multiplied by the scale and rounded to the input dtype",
    "prescale_q_log2e": "q is multiplied by scale * log2(e) and rounded to the input dtype",
    "round_qk": "q.k is rounded to the input dtype before it is scaled",
    "round_logits": "the logits are rounded to the input dtype before the softmax",
    "backward_prescale_k": (
        "for the backward pass, k is multiplied by scale * log2(e) and rounded to the input dtype"
    ),
}
# These depend on the kernel's tiles and order, so each adds a term to the bound.
BOUNDED_NUMERICS = {
    "round_lse": "the LSE is rounded to the input dtype",
    "round_partials": "each split's output is rounded to the input dtype before the splits are combined",
    "accumulate_fp16": "PV is summed in fp16",
    "accumulate_14_bits": "sums of FP8 products keep 14 bits, as on Hopper",
    "round_products": "q.k is multiplied elementwise and summed in the input dtype",
    "quantize_qk_int8": "the kernel quantises Q and K to INT8",
    "quantize_qk_fp8": "the kernel quantises Q and K to e4m3",
    "quantize_pv_fp8": "the kernel quantises P and V to e4m3",
}
NUMERICS = EXACT_NUMERICS | BOUNDED_NUMERICS
WITH_GRADIENTS = {
    "prescale_q",
    "prescale_q_log2e",
    "backward_prescale_k",
    "round_lse",
    "round_partials",
    "accumulate_fp16",
    "accumulate_14_bits",
}
_EXCLUSIVE = (
    ("prescale_q", "prescale_q_log2e", "backward_prescale_k"),
    ("round_products", "quantize_qk_int8", "quantize_qk_fp8"),
)


def precision_of(problem: "Problem", numerics: frozenset[str] = frozenset()) -> Precision:
    """The precision of the dtype in which a kernel gets q, with the roundings that it declares."""
    precision = PRECISIONS[str(problem.dtype_of("q"))]
    if precision.fp8_p and problem.hopper_fp8:
        precision = precision._replace(narrow=_NARROW)
    if not numerics:
        return precision
    output = PRECISIONS[str(problem.q.dtype)].rounding
    if "quantize_pv_fp8" in numerics and not precision.fp8_p:
        precision = _E4M3._replace(block=precision.block, v=_E4M3.rounding)
    if "accumulate_14_bits" in numerics and precision.fp8_p:
        precision = precision._replace(narrow=_NARROW)
    if "accumulate_fp16" in numerics:
        underflow = max(precision.underflow, _FP16.underflow)
        precision = precision._replace(accumulator=_FP16.rounding, underflow=underflow)
    return precision._replace(
        partials=output * ("round_partials" in numerics),
        lse=output * ("round_lse" in numerics),
        products=output * ("round_products" in numerics),
        qk=_quantization(problem, numerics),
    )


def _quantization(problem: "Problem", numerics: frozenset[str]) -> tuple[float, float, float] | None:
    """The steps are those of one scale for a whole tensor, which finer scales can only better."""
    if not numerics & {"quantize_qk_int8", "quantize_qk_fp8"}:
        return None
    q_max, k_max = (float(x.abs().max()) for x in (problem.q, problem.k))
    if "quantize_qk_fp8" in numerics:
        subnormal = 2 * _E4M3.underflow / 448  # A scale that is a power of two may be twice what it needs.
        return _E4M3.rounding, q_max * subnormal, k_max * subnormal
    # SageAttention first takes the mean key off K.
    centred = float((problem.k - problem.k.float().mean(2, keepdim=True)).abs().max())
    return 0.0, q_max / 254, max(k_max, centred) / 254


def read_numerics(names: str | Iterable[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    for name in chosen - NUMERICS.keys():
        raise UsageError(f"numerics {name!r} is unknown. {suggest(name, NUMERICS)}")
    for group in _EXCLUSIVE:
        if len(both := [name for name in group if name in chosen]) > 1:
            raise UsageError(f"numerics has both {both[0]!r} and {both[1]!r}. Keep one.")
    return chosen
