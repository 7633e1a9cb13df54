"""The values of a case's `dtype`, each with the dtypes that it gives the operands."""

import re
from typing import NamedTuple


class DType(NamedTuple):
    """Each operand's dtype, by torch's name."""

    q: str
    kv: str
    out: str
    spellings: tuple[str, ...] = ()  # that a suite may use, besides the key and torch's name

    def of(self, operand: str) -> str:
        """The dtype of "q", "k", "v" or "out"."""
        return self.kv if operand in ("k", "v") else getattr(self, operand)

    def itemsize(self, operand: str) -> int:
        """The bytes of one element. The first number in torch's name is its bits."""
        return int(re.findall(r"\d+", self.of(operand))[0]) // 8

    @property
    def quantized(self) -> tuple[str, ...]:
        """The operands that come with scales."""
        return tuple(name for name in "qkv" if self.of(name) != self.out)


DTYPES = {
    "bf16": DType("bfloat16", "bfloat16", "bfloat16"),
    "fp16": DType("float16", "float16", "float16", ("half",)),
    "fp32": DType("float32", "float32", "float32", ("float",)),
    "fp8": DType("float8_e4m3fn", "float8_e4m3fn", "bfloat16", ("e4m3",)),
    "fp8e5m2": DType("float8_e5m2", "float8_e5m2", "bfloat16", ("e5m2",)),
}
