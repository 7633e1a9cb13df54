"""cvt to and from FP4, FP6, ue8m0 and s2f6, and between FP8 and bf16. Each goes through f32, exactly."""

from ..constants import FORMAT_S2F6, FORMAT_UE8M0
from ..emit import Block
from ..ptx import Instruction
from .table import rule

_FORMATS = {"ue8m0x2": FORMAT_UE8M0, "s2f6x2": FORMAT_S2F6, "e2m1x2": 0x21, "e2m3x2": 0x23, "e3m2x2": 0x32}
_NEW, _FP8 = "|".join(_FORMATS), "e4m3x2|e5m2x2"
_SCALED = "scaled::n2::ue8m0"
_OPTIONS = f"(.r[nzp]|.satfinite|.relu|.{_SCALED})+"
_SCALE_OF_ONE = 127


def _halves(block: Block, pair: str, dtype: str) -> list[str]:
    """The upper and the lower value of an f16x2 or a bf16x2."""
    lower, upper = block.temporary("b16"), block.temporary("b16")
    block.add(f"mov.b32 {{{lower}, {upper}}}, {block.compute('mov.b32', pair)}")
    return [block.compute(f"cvt.f32.{dtype.removesuffix('x2')}", x, kind="f32") for x in (upper, lower)]


def _fields(block: Block, operand: str, bits: int) -> list[str]:
    """The upper and the lower of two packed codes."""
    word = block.word(operand, 2 * bits)
    return [block.compute("bfe.u32", word, start, bits) for start in (bits, 0)]


def _scales(instruction: Instruction, block: Block) -> list[str]:
    scaled = _SCALED in instruction.modifiers
    return _fields(block, instruction.operands[-1], 8) if scaled else [str(_SCALE_OF_ONE)] * 2


def _call(block: Block, function: str, *words: object) -> str:
    block.call(function, wide=(), words=words, result=(result := block.temporary("b64")))
    return block.compute("cvt.u32.u64", result)


@rule(f"cvt{_OPTIONS}.(({_NEW}).(f32|b?f16x2)|({_FP8}).bf16x2)")
def narrow(instruction: Instruction, block: Block) -> None:
    (*options, dtype, source), (destination, *operands) = instruction.modifiers, instruction.operands
    values = operands[:2] if source == "f32" else _halves(block, operands[0], source)
    if dtype not in _FORMATS:
        block.add(f"cvt.{'.'.join(options)}.{dtype}.f32 {destination}, {', '.join(values)}")
        return
    codes, bits = [], 4 if dtype == "e2m1x2" else 8
    for value, scale in zip(values, _scales(instruction, block), strict=True):
        value = block.compute("max.NaN.f32", value, "0f00000000") if "relu" in options else value
        rounding = int("rp" in options), int("satfinite" in options)
        codes.append(_call(block, "dt_narrow", _FORMATS[dtype], value, scale, *rounding))
    block.add(
        f"cvt.u{2 * bits}.u32 {destination}, {block.compute('mad.lo.u32', codes[0], 2**bits, codes[1])}"
    )


@rule(f"cvt{_OPTIONS}.(b?f16x2.({_NEW})|bf16x2.({_FP8}))")
def widen(instruction: Instruction, block: Block) -> None:
    (*options, dtype, source), (destination, packed, *_) = instruction.modifiers, instruction.operands
    scales = _scales(instruction, block)
    if source in _FORMATS:
        pairs = zip(_fields(block, packed, 4 if source == "e2m1x2" else 8), scales, strict=True)
        values = [_call(block, "dt_widen", _FORMATS[source], code, scale) for code, scale in pairs]
    else:
        values = _halves(block, block.compute(f"cvt.rn.f16x2.{source}", packed), "f16x2")
        if _SCALED in options:
            factors = [_call(block, "dt_widen", FORMAT_UE8M0, scale, _SCALE_OF_ONE) for scale in scales]
            values = [block.compute("mul.rn.f32", *pair) for pair in zip(values, factors, strict=True)]
    kept = "".join(f".{option}" for option in options if option != _SCALED)
    block.add(f"cvt{kept}.{dtype}.f32 {destination}, {', '.join(values)}")
