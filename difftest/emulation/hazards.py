"""What the device code can report, and the words for it. Its `Hazard` enum is made from these tables."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .constants import ENTRY_WORDS, LARGEST_CLUSTER, RESERVED_SHARED, WAIT_WORDS
from .emit import Refusal
from .lines import SourceLines

# In each text, {0} to {3} are the report's details, {place[N]} is the line of PTX that detail N names, and
# {allocated} is detail 3 as columns.

# These are known to corrupt or hang a B200.
ERRORS = {
    "DEADLOCK": "deadlock",
    "EXHAUSTED": "deadlock: tcgen05.alloc waits for {0} columns, with {allocated} allocated",
    "LONE_ALLOCATION": "deadlock: tcgen05.alloc with cta_group::2 waits for the other CTA of the pair",
    "REGISTERS": "setmaxnreg asks for {0} registers, which the CTA never has free: each warp starts with {1}",
    "NO_PAIR": "cta_group::2 in a cluster of {0} CTAs, which is not a number of pairs",
    "PEER_EXITED": "cta_group::2 after the other CTA of the pair has exited",
    "NO_PROXY_FENCE": "missing fence.proxy.async: this reads shared memory that {place[0]} wrote",
    "IN_FLIGHT": "missing wait: TMEM columns {0}-{1} are accessed while {place[2]} still uses them",
    "UNCOMMITTED": "missing wait: TMEM columns {0}-{1} are accessed before warp {3} has committed its MMA of "
    "{place[2]}. A tcgen05.commit covers only its own thread's MMAs",
    "OVERWRITTEN": "missing wait: {place[0]} writes shared memory before this has finished reading it",
    "STORE_OVERWRITTEN": "missing cp.async.bulk.wait_group: {place[0]} writes shared memory that this TMA "
    "store may not have read yet",
    "EARLY_ANSWER": "missing wait: the answer of clusterlaunchcontrol.try_cancel is read before it has come",
    "OUTSIDE_ALLOCATION": "TMEM access outside the allocation: columns {0}-{1}, with {allocated} allocated",
    "ASSUMED_BASE": "TMEM address assumes an allocation at column 0: column {0} is used, and it starts at "
    "{1}, as it may when two CTAs share an SM",
    "USE_AFTER_FREE": "TMEM access outside the allocation: columns {0}-{1} are used after tcgen05.dealloc",
    "EARLY_FREE": "tcgen05.dealloc while another warp may use TMEM: warp {0} has reached no barrier since "
    "{place[1]}",
    "FOREIGN_LANES": "TMEM access outside the warp's lanes: lanes {0}-{1}, where this warp has {2}-{3}",
    "DIVERGENT_ADDRESS": "TMEM address differs within a warp: {0:#x} in lane {1}, and {2:#x} in lane 0",
    "MMA_LANES": "tcgen05.mma with M = {0} cannot start at TMEM lane {1}",
    "MMA_SHAPE": "tcgen05.mma has a shape that does not exist, in instruction descriptor {0:#010x}",
    "TMA_OPERANDS": "TMA load needs a destination that is a multiple of 128 bytes, and with tile::gather4 a "
    "box of one row",
    "LEAK": "leaked TMEM allocation: the CTA exited with {allocated} allocated",
    "BAD_SIZE": "tcgen05.alloc of {0} columns, which is no power of two from 32 to 512",
    "GROWING_ALLOCATION": "tcgen05.alloc of {0} columns after one of {1}: a later one may not be larger",
    "BAD_FREE": "tcgen05.dealloc of {1} columns at column {0}, which is not an allocation",
    "AFTER_RELINQUISH": "tcgen05.alloc after tcgen05.relinquish_alloc_permit",
}
# The ISA forbids these, and kernels that are in use on B200s do them.
WARNINGS = {
    "FIRST_WARPS_LANES": "TMEM access outside the warp's lanes: lanes {0}-{1}, where this warp has {2}-{3}. "
    "A B200 uses the warp's own",
    "LOAD_NOT_WAITED": "missing tcgen05.wait::ld: {place[0]} overwrites the TMEM that this loads",
    "STORE_NOT_WAITED": "missing tcgen05.wait::st: {place[0]} uses the TMEM that this stores",
    "STORE_AT_EXIT": "missing cp.async.bulk.wait_group: the CTA exits before this TMA store is known to have "
    "read shared memory",
}
REFUSALS = {
    "SPARSE": "the sparsity bits of an instruction descriptor",
    "ACCUMULATOR_TYPE": "an accumulator that is not f32",
    "OPERAND_TYPES": "FP6, FP4 beside FP8, or f16 beside bf16, in instruction descriptor {0:#010x}",
    "NEGATE": "the negate bits of an instruction descriptor",
    "INSTRUCTION_BITS": "the saturate, shift or reserved bits of instruction descriptor {0:#010x}",
    "TRANSPOSED_TMEM": "the transpose bit for an A in TMEM",
    "MASKS": "a disable-output-lane mask or a zero-column mask that is not 0",
    "BASE_OFFSET": "the base offset of a swizzled shared-memory descriptor",
    "SWIZZLE": "a swizzle other than none, 32B, 64B and 128B with 16-byte atoms",
    "MATRIX_BITS": "the version, stride-mode or reserved bits of a shared-memory descriptor",
    "COPY_LANE": "tcgen05.cp to a TMEM lane other than 0",
    "TENSOR_MAP": "tile::gather4 or cta_group::2 with a tensor map that has interleave, element strides, "
    "NaN fill, 4-bit or 6-bit elements, or rows narrower than its swizzle",
    "TENSOR_MAP_TYPE": "a tensor map with elements of 4 or 6 bits",
    "CONCURRENT_STEALING": "two launches at once that use cluster launch control",
    "TOO_MANY_CTAS": "more resident CTAs than four for each SM",
}
NAMES = [*ERRORS, *WARNINGS, *REFUSALS]  # A report's code is its index here, plus 1.


@dataclass(frozen=True)
class Hazard:
    """A rule of the ISA that a kernel broke, which a Blackwell GPU might have let pass."""

    name: str
    what: str
    where: str
    source: str  # its line of source, or without line info, its file of PTX
    is_error: bool

    def __str__(self) -> str:
        return f"{self.what}\n{self.where}"


class Module(NamedTuple):
    """What is needed to explain a module's reports."""

    lines: SourceLines
    errors: Collection[str] = ()  # warnings that its front end takes for errors


class KernelFault(RuntimeError):
    """The hazards of a launch that could not go on, as after a deadlock."""

    def __init__(self, hazards: Iterable[Hazard]) -> None:
        self.hazards = list(hazards)
        super().__init__("\n".join(map(str, self.hazards)))


def distinct(hazards: Iterable[Hazard]) -> list[Hazard]:
    """The first of each kind at each line of source, with errors first."""
    first: dict[tuple[str, str], Hazard] = {}
    for hazard in hazards:
        first.setdefault((hazard.name, hazard.source), hazard)
    return sorted(first.values(), key=lambda hazard: (not hazard.is_error, NAMES.index(hazard.name)))


def read_reports(words: Sequence[int], modules: Sequence[Module]) -> list[Hazard]:
    """Return the hazards in a `Reports` of report.cuh. Raises Refusal if it has any."""
    waits, starts = words[1 : 1 + WAIT_WORDS], range(1 + WAIT_WORDS, len(words), ENTRY_WORDS)
    entries = sorted([*words[start : start + ENTRY_WORDS]] for start in starts if words[start])
    named = [(NAMES[code - 1], rest) for code, *rest in entries]
    if refused := [REFUSALS[name].format(*rest[6:]) for name, rest in named if name in REFUSALS]:
        raise Refusal(*refused)
    hazards = []
    for name, (module, line, x, y, z, warp, *details) in named:
        lines, errors = modules[module]
        places = [lines.place(detail) for detail in details]
        what = (ERRORS | WARNINGS)[name].format(*details, place=places, allocated=_columns(details[3]))
        if name == "DEADLOCK":
            what = f"deadlock in CTA ({x}, {y}, {z}):\n{_cluster_waits(waits, details[0], details[3], lines)}"
        where = f"in warp {warp} of CTA ({x}, {y}, {z}), at {lines.whole_place(line)}"
        source = lines.source(line) or str(lines.path)
        hazards.append(Hazard(name, what, where, source, name in ERRORS or name in errors))
    return distinct(hazards)


def _spans(numbers: Sequence[int], unit: int = 1) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    spans = ((start * unit, (end + 1) * unit - 1) for start, end in zip(starts, ends, strict=True))
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)


def _columns(units: int) -> str:
    return f"columns {_spans([n for n in range(16) if units >> n & 1], 32)}" if units else "none"


def _cluster_waits(words: Sequence[int], own_rank: int, exited: int, lines: SourceLines) -> str:
    """What this CTA's warps wait for, and then those of the others in its cluster."""
    size = WAIT_WORDS // LARGEST_CLUSTER
    found = [_waits(words[start : start + size], lines) for start in range(0, WAIT_WORDS, size)]
    text = found[own_rank]
    for rank, waits in enumerate(found):
        if exited >> rank & 1:
            text.append(f"CTA {rank} of its cluster has exited")
        elif rank != own_rank:
            text += [f"in CTA {rank} of its cluster, {wait}" for wait in waits]
    return "\n".join(text)


def _waits(words: Sequence[int], lines: SourceLines) -> list[str]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for warp in range(32):
        if (wait := tuple(words[3 * warp : 3 * warp + 3]))[2]:
            groups.setdefault(wait, []).append(warp)
    text = []
    for (barrier, parity, line), warps in groups.items():
        who = f"warps {_spans(warps)} wait" if warps[1:] else f"warp {warps[0]} waits"
        phase = f"phase {parity}" if parity < 2 else "its phase"
        byte = barrier % 2**24 - RESERVED_SHARED
        what = f"for {phase} of the barrier at shared byte {byte}" if barrier else "at a named barrier"
        text.append(f"{who} {what} ({lines.place(line)})")
    return text
