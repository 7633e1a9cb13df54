"""Inline PTX, for the instructions that the DSL does not wrap."""

from typing import Any

from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f", Boolean: "b"}


def run(text: str, *operands: Any) -> None:
    """Emit instructions that have side effects, and no result. `$0` is the first operand."""
    constraints = [*(_CONSTRAINTS[type(x)] for x in operands), "~{memory}"]
    llvm.inline_asm(
        None, [x.ir_value() for x in operands], text, ",".join(constraints), has_side_effects=True
    )


def words(count: int, text: str, *operands: Any, in_order: bool = False) -> list[Int32]:
    """Return two or more 32-bit results, which are `$0` onwards. The operands follow them.

    With `in_order`, the compiler keeps its place among the instructions that have side effects.
    """
    kind = ir.Type.parse(f"!llvm.struct<({', '.join(['i32'] * count)})>")
    constraints = ",".join(["=r"] * count + [_CONSTRAINTS[type(x)] for x in operands])
    results = llvm.inline_asm(
        kind, [x.ir_value() for x in operands], text, constraints, has_side_effects=in_order
    )
    return [Int32(llvm.extractvalue(Int32.mlir_type, results, [i])) for i in range(count)]
