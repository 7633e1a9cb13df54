"""The values of a case's `dtype`, each with the dtypes that it gives the operands."""

from typing import NamedTuple


class DType(NamedTuple):
    """Each operand's dtype, by torch's name."""

    q: str
    kv: str
    out: str
    spellings: tuple[str, ...] = ()  # that a suite may use, besides the key and torch's name


DTYPES = {
    "bf16": DType("bfloat16", "bfloat16", "bfloat16"),
    "fp16": DType("float16", "float16", "float16", ("half",)),
    "fp32": DType("float32", "float32", "float32", ("float",)),
    "fp8": DType("float8_e4m3fn", "float8_e4m3fn", "bfloat16", ("e4m3",)),
}
