"""What the device code can report, and the words for it. Its `Fault` enum is made from this table."""

from collections.abc import Sequence

from .emit import Refusal

REPORT_WORDS = 10 + 32 * 3
# On Hopper a CTA's own shared memory starts after 1 KiB that the system keeps.
_RESERVED_SHARED = 1024

FAULTS = {
    "DEADLOCK": "deadlock",
    "OUTSIDE_ALLOCATION": "TMEM access outside the allocation: columns {0}-{1}, with {allocated} allocated",
    "FOREIGN_LANES": "TMEM access outside the warp's lanes: lanes {0}-{1}, where this warp has {2}-{3}",
    "MMA_LANES": "tcgen05.mma with M = {0} cannot start at TMEM lane {1}",
    "IN_FLIGHT": "missing wait: TMEM columns {0}-{1} are accessed while the MMA of line {2} still uses them",
    "LEAK": "leaked TMEM allocation: the CTA exited with {allocated} allocated",
    "BAD_SIZE": "tcgen05.alloc of {0} columns, which is no power of two from 32 to 512",
    "BAD_FREE": "tcgen05.dealloc of {1} columns at column {0}, which is not an allocation",
    "AFTER_RELINQUISH": "tcgen05.alloc after tcgen05.relinquish_alloc_permit",
    "EXHAUSTED": "deadlock: tcgen05.alloc waits for {0} columns, with {allocated} allocated",
    "MMA_SHAPE": "tcgen05.mma has a shape that does not exist, in instruction descriptor {0:#010x}",
}
REFUSALS = {
    "SPARSE": "the sparsity bits of an instruction descriptor",
    "ACCUMULATOR_TYPE": "an accumulator that is not f32",
    "OPERAND_TYPES": "A and B that are not both f16 or both bf16",
    "NEGATE": "the negate bits of an instruction descriptor",
    "INSTRUCTION_BITS": "the saturate, shift or reserved bits of instruction descriptor {0:#010x}",
    "TRANSPOSED_TMEM": "the transpose bit for an A in TMEM",
    "DISABLED_LANES": "a disable-output-lane mask that is not 0",
    "BASE_OFFSET": "the base offset of a shared-memory descriptor",
    "SWIZZLE": "a swizzle other than none, 32B, 64B and 128B with 16-byte atoms",
    "MATRIX_BITS": "the version, stride-mode or reserved bits of a shared-memory descriptor",
    "CONCURRENT_STEALING": "two launches at once that use cluster launch control",
    "TOO_MANY_CTAS": "more resident CTAs than four for each SM",
}
CODES = {name: code for code, name in enumerate([*FAULTS, *REFUSALS], 1)}


class KernelFault(RuntimeError):
    """The kernel broke a rule of the ISA, which a Blackwell GPU might have let pass."""


def enum_header() -> str:
    return f"enum Fault : unsigned {{ NONE, {', '.join(CODES)} }};\n"


def explain(report: Sequence[int], ptx: str) -> KernelFault | Refusal:
    """Return the error for the words of a `Report` of runtime.cu. Its line numbers are of the file `ptx`."""
    code, line, x, y, z, warp, *details = (word & 0xFFFFFFFF for word in report)
    name = list(CODES)[code - 1]
    if name in REFUSALS:
        return Refusal(REFUSALS[name].format(*details))
    if name == "DEADLOCK":
        return KernelFault(f"deadlock in CTA ({x}, {y}, {z}):\n{_waits(details[4:])}\nthe lines are of {ptx}")
    text = FAULTS[name].format(*details, allocated=_columns(details[3]))
    place = f"warp {warp} of CTA ({x}, {y}, {z}), line {line}" if line else f"CTA ({x}, {y}, {z})"
    return KernelFault(f"{text}\n{place} of {ptx}")


def _spans(numbers: Sequence[int], unit: int = 1) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    spans = ((start * unit, (end + 1) * unit - 1) for start, end in zip(starts, ends, strict=True))
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)


def _columns(units: int) -> str:
    return f"columns {_spans([n for n in range(16) if units >> n & 1], 32)}" if units else "none"


def _waits(words: Sequence[int]) -> str:
    groups: dict[tuple[int, ...], list[int]] = {}
    for warp in range(32):
        if (wait := tuple(words[3 * warp : 3 * warp + 3]))[2]:
            groups.setdefault(wait, []).append(warp)
    lines = []
    for (barrier, parity, line), warps in groups.items():
        who = f"warps {_spans(warps)} wait" if warps[1:] else f"warp {warps[0]} waits"
        phase = f"phase {parity}" if parity < 2 else "its phase"
        byte = barrier % 2**24 - _RESERVED_SHARED
        lines.append(f"{who} for {phase} of the barrier at shared byte {byte} (line {line})")
    return "\n".join(lines)
