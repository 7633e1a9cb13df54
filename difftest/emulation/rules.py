"""The table of rules. Each pattern must match a whole opcode, so an unknown modifier matches none."""

import re
from collections.abc import Callable
from functools import cache

from .emit import CTA, WAIT, Block, Refusal, original
from .ptx import Instruction, address, vector
from .shapes import SHAPES, Step

Rule = Callable[[Instruction, Block], None]
_RULES: list[tuple[re.Pattern[str], Rule]] = []
# What no rule takes is left to the assembler, which refuses all that Hopper lacks. These are refused sooner.
_BLACKWELL_ONLY = re.compile(r"^(tcgen05|clusterlaunchcontrol)\.|cta_group")
_TMEM_COLUMNS, _TMEM_LANES = 512, 128


def rule(pattern: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.append((re.compile(pattern.replace(".", r"\.").replace("…", ".*")), function))
        return function

    return register


@cache
def _by_opcode(opcode: str) -> Rule | None:
    found = next((function for pattern, function in _RULES if pattern.fullmatch(opcode)), None)
    if found is None and _BLACKWELL_ONLY.search(opcode):
        raise Refusal(opcode)
    return found


def find_rule(instruction: Instruction) -> Rule | None:
    found = _by_opcode(instruction.opcode)
    return None if found is three_inputs and len(instruction.operands) == 3 else found


@rule("setmaxnreg.…|griddepcontrol.launch_dependents")
def drop(instruction: Instruction, block: Block) -> None:
    """Every warp keeps the kernel's register limit, and a dependent launch waits for this one to end."""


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


@rule("(max|min)(.ftz)?(.NaN)?.f32")
def three_inputs(instruction: Instruction, block: Block) -> None:
    destination, a, b, c = instruction.operands
    block.add(
        original(instruction, operands=(destination, block.compute(instruction.opcode, a, b, kind="f32"), c))
    )


@rule("st.global.v4.b64")
def wide_store(instruction: Instruction, block: Block) -> None:
    """Split a 256-bit access into two of 128 bits."""
    (base, offset), values = address(instruction.operands[0]), vector(instruction.operands[1])
    if "_" in values:
        raise Refusal(f"{instruction.opcode} with a sink")
    start = block.compute("add.s64", block.compute("mov.b64", base, kind="b64"), offset, kind="b64")
    # An address that is not a multiple of 32 must still fault, so bit 4 moves to bit 0.
    block.add(f"or.b64 {start}, {start}, {block.compute('bfe.u64', start, 4, 1, kind='b64')}")
    for i in range(2):
        block.add(f"st.global.v2.b64 [{start}+{16 * i}], {{{', '.join(values[2 * i : 2 * i + 2])}}}")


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


@rule("elect.sync")
def elect(instruction: Instruction, block: Block) -> None:
    """Hopper has it, but there each part of a warp that a call has split may elect its own leader."""
    (lane, elected), members = instruction.operands[0].split("|"), instruction.operands[1]
    block.add(f"bar.warp.sync {members}")
    leader = block.compute("clz.b32", block.compute("brev.b32", members))
    block.add(f"setp.eq.u32 {elected}, {block.compute('mov.u32', '%laneid')}, {leader}")
    if lane.strip() != "_":
        block.add(f"mov.b32 {lane}, {leader}")


@rule("mbarrier.(try|test)_wait.…")
def wait(instruction: Instruction, block: Block) -> None:
    """The test never blocks. When it fails, the warp runs queued MMAs and counts toward a deadlock."""
    done, _, phase = instruction.operands[:3]
    block.add(
        original(instruction, instruction.opcode.replace("try_wait", "test_wait"), instruction.operands[:3])
    )
    block.add(f"@{done} mov.b64 {WAIT}, 0")
    block.skip_unless(f"!{done}")
    parity = phase if "parity" in instruction.modifiers else -1
    words = (block.shared_address(instruction, 1), parity, instruction.line)
    block.call("dt_idle", wide=(CTA, WAIT), words=words, result=WAIT)


@rule("cp.async.bulk.(tensor.)?([1-5]d.)?shared::(cta|cluster).global.(?!…cta_group::2)…")
def bulk_load(instruction: Instruction, block: Block) -> None:
    block.call("dt_dawdle", words=(instruction.line,))
    block.add(original(instruction, instruction.opcode.replace(".cta_group::1", "")))


@rule("tcgen05.alloc.cta_group::1.sync.aligned(.shared::cta)?.b32")
def alloc(instruction: Instruction, block: Block) -> None:
    block.call(
        "dt_alloc", words=(block.shared_address(instruction, 0), instruction.operands[1], instruction.line)
    )


@rule("tcgen05.dealloc.cta_group::1.sync.aligned.b32")
def dealloc(instruction: Instruction, block: Block) -> None:
    block.call("dt_dealloc", words=(*instruction.operands, instruction.line))


@rule("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned")
def relinquish(instruction: Instruction, block: Block) -> None:
    block.call("dt_relinquish")


@rule("tcgen05.fence::(before|after)_thread_sync")
def fence(instruction: Instruction, block: Block) -> None:
    block.add("fence.acq_rel.cta")


@rule("tcgen05.wait::(ld|st).sync.aligned")
def wait_for_moves(instruction: Instruction, block: Block) -> None:
    block.add("fence.acq_rel.cta", "bar.warp.sync -1")


def _bytes(step: Step) -> int:
    """TMEM is stored a column at a time."""
    return 4 * (step[0] + step[1] * _TMEM_LANES)


@rule(f"tcgen05.(ld|st).sync.aligned.({'|'.join(SHAPES)}).x[0-9]+.b32")
def move(instruction: Instruction, block: Block) -> None:
    direction, _, _, name, repeats, _ = instruction.modifiers
    shape, store = SHAPES[name], direction == "st"
    if store:
        place, *split, registers = instruction.operands
    else:
        registers, place, *split = instruction.operands
    second, columns = int(split[0], 0) if split else 0, int(repeats[1:]) * shape.columns
    if not 0 <= second <= _TMEM_COLUMNS - columns:
        raise Refusal(f"{instruction.opcode} with an offset of {second} columns")
    pointer = block.temporary("b64")
    words = (block.address(place), shape.lanes, columns, second, int(store), instruction.line)
    block.call("dt_access", words=words, result=pointer)
    thread = block.compute("mov.u32", "%laneid")
    for bit, step in enumerate([*shape.thread_bits, (0, second)][:5]):
        block.add(
            f"mad.wide.u32 {pointer}, {block.compute('bfe.u32', thread, bit, 1)}, {_bytes(step)}, {pointer}"
        )
    for index, register in enumerate(vector(registers)):
        cell = f"[{pointer}+{_bytes(shape.cell(index))}]"
        block.add(f"st.global.b32 {cell}, {register}" if store else f"ld.global.b32 {register}, {cell}")
    block.add("bar.warp.sync -1")


@rule("tcgen05.mma.(cta_group::1.kind::f16|kind::f16.cta_group::1)(.collector::a::discard)?")
def mma(instruction: Instruction, block: Block) -> None:
    d, a, b, descriptor, *rest = instruction.operands
    disabled = "0"
    for word in vector(rest.pop(0)) if rest[0].startswith("{") else []:
        disabled = block.compute("or.b32", disabled, word)
    if len(rest) > 1 and int(rest[1], 0):
        raise Refusal("tcgen05.mma with scale-input-d")
    if rest[0].lstrip("-")[0].isdigit():
        accumulate = str(int(bool(int(rest[0], 0))))
    else:
        accumulate = block.compute(
            "selp.b32", *((0, 1) if rest[0][0] == "!" else (1, 0)), rest[0].lstrip("!")
        )
    in_tmem = a.startswith("[")
    a = block.compute("cvt.u64.u32", block.address(a), kind="b64") if in_tmem else a
    words = (block.address(d), descriptor, int(in_tmem), accumulate, disabled, instruction.line)
    block.call("dt_mma", wide=(CTA, a, b), words=words)


@rule("tcgen05.commit.cta_group::1.mbarrier::arrive::one(.shared::cluster)?(.multicast::cluster)?.b64")
def commit(instruction: Instruction, block: Block) -> None:
    multicast = len(instruction.operands) > 1
    mask = (
        block.compute("cvt.u32.u16", block.compute("mov.b16", instruction.operands[1], kind="b16"))
        if multicast
        else 0
    )
    block.call(
        "dt_commit", words=(block.shared_address(instruction, 0), int(multicast), mask, instruction.line)
    )


@rule(
    "clusterlaunchcontrol.try_cancel.async(.shared::cta)?.mbarrier::complete_tx::bytes(.multicast::cluster::all)?.b128"
)
def try_cancel(instruction: Instruction, block: Block) -> None:
    addresses = (block.shared_address(instruction, index) for index in (0, 1))
    block.call("dt_try_cancel", words=(*addresses, int("multicast::cluster::all" in instruction.modifiers)))


@rule("clusterlaunchcontrol.query_cancel.(is_canceled.pred|get_first_ctaid::[xyz].b32).b128")
def query_cancel(instruction: Instruction, block: Block) -> None:
    """The answer is opaque to the kernel. Ours holds x, y, z, and whether the cancel succeeded."""
    destination, answer = instruction.operands
    halves = [block.temporary("b64") for _ in range(2)]
    words = [block.temporary("b32") for _ in range(4)]
    block.add(f"mov.b128 {{{', '.join(halves)}}}, {answer}")
    block.add(*(f"mov.b64 {{{words[2 * i]}, {words[2 * i + 1]}}}, {half}" for i, half in enumerate(halves)))
    query = instruction.modifiers[1]
    if query == "is_canceled":
        block.add(f"setp.ne.b32 {destination}, {words[3]}, 0")
    else:
        block.add(f"mov.b32 {destination}, {words['xyz'.index(query[-1])]}")
