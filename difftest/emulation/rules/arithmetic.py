"""Arithmetic that Hopper lacks."""

from ..emit import Block, original
from ..ptx import Instruction
from .table import rule


@rule("(add|sub|mul|fma)(.r[nzmp])?(.ftz)?.f32x2")
def packed(instruction: Instruction, block: Block) -> None:
    destination, *sources = instruction.operands
    halves = []
    for source in sources:
        halves.append((block.temporary("f32"), block.temporary("f32")))
        block.add(f"mov.b64 {{{', '.join(halves[-1])}}}, {block.compute('mov.b64', source, kind='b64')}")
    scalar = instruction.opcode.removesuffix("x2")
    results = [block.compute(scalar, *operands, kind="f32") for operands in zip(*halves, strict=True)]
    block.add(f"mov.b64 {destination}, {{{', '.join(results)}}}")


@rule("(max|min)(.ftz)?(.NaN)?(.abs)?.f32", operands=4)
def three_inputs(instruction: Instruction, block: Block) -> None:
    (destination, *sources), opcode = instruction.operands, instruction.opcode.replace(".abs", "")
    a, b, c = (
        x if opcode == instruction.opcode else block.compute("abs.f32", x, kind="f32") for x in sources
    )
    block.add(original(instruction, opcode, (destination, block.compute(opcode, a, b, kind="f32"), c)))


@rule("(add|sub|fma)(.r[nzmp])?(.sat)?.f32.b?f16")
def mixed_precision(instruction: Instruction, block: Block) -> None:
    destination, *narrow, last = instruction.operands
    opcode, _, dtype = instruction.opcode.rpartition(".")
    wide = [block.compute(f"cvt.f32.{dtype}", x, kind="f32") for x in narrow]
    block.add(original(instruction, opcode, (destination, *wide, last)))


@rule("redux.sync.(max|min)(.abs|.NaN)*.f32")
def reduce_floats(instruction: Instruction, block: Block) -> None:
    """Floats sort as signed integers once the negative ones have their other 31 bits flipped."""
    destination, source, members = instruction.operands
    operation, low_bits = instruction.modifiers[1], 2**31 - 1  # which are also the canonical NaN

    def flip(x: str) -> str:
        return block.compute("xor.b32", x, block.compute("shr.u32", block.compute("shr.s32", x, 31), 1))

    def unless_nan(x: str, value: str, otherwise: int) -> str:
        return block.compute("selp.b32", value, otherwise, block.compute("setp.num.f32", x, x, kind="pred"))

    x = block.compute("mov.b32", source)
    x = block.compute("and.b32", x, low_bits) if "abs" in instruction.modifiers else x
    nan_is_largest = (operation == "max") == ("NaN" in instruction.modifiers)
    key = unless_nan(x, flip(x), low_bits if nan_is_largest else low_bits + 1)
    best = flip(block.compute(f"redux.sync.{operation}.s32", key, members))
    block.add(f"mov.b32 {destination}, {unless_nan(best, best, low_bits)}")
