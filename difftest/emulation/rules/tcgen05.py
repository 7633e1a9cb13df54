"""The instructions of Blackwell's tensor cores and TMEM."""

from ..constants import UNWAITED_OFFSET, Kernel, Mma, Uses
from ..emit import CTA, Block, Refusal
from ..ptx import Instruction, vector
from ..shapes import SHAPES, Step
from .table import rule

_TMEM_COLUMNS, _TMEM_LANES = 512, 128
_GROUP = "cta_group::[12]"
_COPY_SHAPES = {
    f"{rows}x{bits}b": (rows, bits) for rows, bits in ((128, 256), (128, 128), (64, 128), (32, 128))
}
_KINDS = {
    "f16": (Mma(0), Uses.MMA_16),
    "f8f6f4": (Mma.FP8, Uses.MMA_FP8),
    "mxf8f6f4": (Mma.FP8 | Mma.SCALED, Uses.MMA_FP8 | Uses.MMA_SCALED),
    "mxf4": (Mma.FP4 | Mma.SCALED, Uses.MMA_FP4 | Uses.MMA_SCALED),
    "mxf4nvf4": (Mma.FP4 | Mma.SCALED, Uses.MMA_FP4 | Uses.MMA_SCALED),
}


def _is_pair(instruction: Instruction, block: Block) -> bool:
    if pair := "cta_group::2" in instruction.modifiers:
        block.function.flags |= Kernel.PAIRS
    return pair


@rule(f"tcgen05.alloc.{_GROUP}.sync.aligned(.shared::cta)?.b32")
def alloc(instruction: Instruction, block: Block) -> None:
    _is_pair(instruction, block)
    destination = block.shared_address(instruction, 0)
    block.call("dt_alloc", words=(destination, instruction.operands[1], instruction.line))


@rule(f"tcgen05.dealloc.{_GROUP}.sync.aligned.b32")
def dealloc(instruction: Instruction, block: Block) -> None:
    block.call("dt_dealloc", words=(*instruction.operands, instruction.line))


@rule(f"tcgen05.relinquish_alloc_permit.{_GROUP}.sync.aligned")
def relinquish(instruction: Instruction, block: Block) -> None:
    block.call("dt_relinquish")


@rule("tcgen05.fence::(before|after)_thread_sync")
def fence(instruction: Instruction, block: Block) -> None:
    block.add("fence.acq_rel.cta")


@rule("tcgen05.wait::(ld|st).sync.aligned")
def wait_for_moves(instruction: Instruction, block: Block) -> None:
    block.uses_record = True
    offset = UNWAITED_OFFSET + 8 * ("wait::st" in instruction.modifiers)
    block.add(f"st.relaxed.gpu.global.b64 [{block.warp_record()}+{offset}], 0")
    _publish(block)


def _publish(block: Block) -> None:
    """Order this warp's accesses of TMEM before later MMAs, which any CTA of the cluster may run."""
    in_cluster = block.compute("setp.gt.u32", block.compute("mov.u32", "%cluster_nctarank"), 1, kind="pred")
    block.add(f"@{in_cluster} fence.acq_rel.cluster", f"@!{in_cluster} fence.acq_rel.cta", "bar.warp.sync -1")


@rule(f"tcgen05.(ld|st).sync.aligned.({'|'.join(SHAPES)}).x[0-9]+(.(un)?pack::16b)?.b32")
def move(instruction: Instruction, block: Block) -> None:
    """With packing, a register stands for the lower halves of two columns."""
    direction, _, _, name, repeats, *packing, _ = instruction.modifiers
    shape, store, width = SHAPES[name], direction == "st", 2 if packing else 1
    if store:
        place, *split, registers = instruction.operands
    else:
        registers, place, *split = instruction.operands
    second, columns = int(split[0], 0) if split else 0, int(repeats[1:]) * shape.columns * width
    if not 0 <= second <= _TMEM_COLUMNS - columns:
        raise Refusal(f"{instruction.opcode} with an offset of {second} columns")

    def offset(step: Step, width: int = width) -> int:
        return 4 * (step[0] + step[1] * width * _TMEM_LANES)  # TMEM is stored a column at a time.

    pointer = block.temporary("b64")
    words = (block.address(place), shape.lanes, columns, second, int(store), instruction.line)
    block.call("dt_access", words=words, result=pointer)
    thread = block.compute("mov.u32", "%laneid")
    for bit, step in enumerate([*map(offset, shape.thread_bits), offset((0, second), 1)][:5]):
        block.add(f"mad.wide.u32 {pointer}, {block.compute('bfe.u32', thread, bit, 1)}, {step}, {pointer}")
    for index, register in enumerate(vector(registers)):
        cells = [f"[{pointer}+{offset(shape.cell(index)) + offset((0, i), 1)}]" for i in range(width)]
        _move_register(block, register, cells, store)
    _publish(block)


def _move_register(block: Block, register: str, cells: list[str], store: bool) -> None:
    if len(cells) == 1:
        block.add(
            f"st.global.b32 {cells[0]}, {register}" if store else f"ld.global.b32 {register}, {cells[0]}"
        )
    elif store:
        word = block.compute("mov.b32", register)
        block.add(
            *(f"st.global.b32 {x}, {block.compute('bfe.u32', word, 16 * i, 16)}" for i, x in enumerate(cells))
        )
    else:
        halves = (block.compute("ld.global.b16", cell, kind="b16") for cell in cells)
        block.add(f"mov.b32 {register}, {{{', '.join(halves)}}}")


# A collector only lets the hardware keep an operand, which may not change meanwhile.
@rule(
    f"tcgen05.mma(?=….kind::)(.ws|.{_GROUP}|.kind::({'|'.join(_KINDS)})|.block_scale|.scale_vec::[124]X"
    "|.block(16|32)|.collector::(a|b[0-3])::(fill|use|lastuse|discard))+"
)
def mma(instruction: Instruction, block: Block) -> None:
    (d, a, b, descriptor, *rest), modifiers = instruction.operands, instruction.modifiers
    flags, uses = next(form for kind, form in _KINDS.items() if f"kind::{kind}" in modifiers)
    flags |= Mma.A_IN_TMEM * a.startswith("[") | Mma.PAIR * _is_pair(instruction, block)
    flags |= Mma.WS * ("ws" in modifiers) | Mma.BLOCK16 * bool({"block16", "scale_vec::4X"} & {*modifiers})
    scales = [block.address(rest.pop(0)) if Mma.SCALED in flags else 0 for _ in "ab"]
    masks = "0"
    for word in vector(rest.pop(0)) if rest[0].startswith("{") else []:
        masks = block.compute("or.b32", masks, word)
    accumulate, *last = rest
    if last and Mma.WS in flags:  # The mask's switch and its shift are in the upper word.
        upper = block.compute("shr.u64", block.compute("mov.b64", last[0], kind="b64"), 32, kind="b64")
        masks = block.compute("and.b32", block.word(upper, 64), 0x3F000080)
    elif last and int(last[0], 0):
        raise Refusal("tcgen05.mma with scale-input-d")
    choices = [int(flags | Mma.ACCUMULATE), int(flags)][:: -1 if accumulate[0] == "!" else 1]
    if accumulate.lstrip("-")[0].isdigit():
        all_flags = str(choices[not int(accumulate, 0)])
    else:
        all_flags = block.compute("selp.b32", *choices, accumulate.lstrip("!"))
    a = block.compute("cvt.u64.u32", block.address(a), kind="b64") if Mma.A_IN_TMEM in flags else a
    block.function.uses |= uses
    words = (block.address(d), descriptor, all_flags, *scales, masks, instruction.line)
    block.call("dt_mma", wide=(CTA, a, b), words=words)


@rule(f"tcgen05.cp(.{_GROUP}|.({'|'.join(_COPY_SHAPES)})|.warpx2::(02_13|01_23)|.warpx4)+")
def copy(instruction: Instruction, block: Block) -> None:
    rows, bits = next(shape for name, shape in _COPY_SHAPES.items() if name in instruction.modifiers)
    adjacent_warps = int("warpx2::01_23" in instruction.modifiers)
    block.function.uses |= Uses.COPY
    words = (block.address(instruction.operands[0]), rows, bits // 8, adjacent_warps, instruction.line)
    block.call("dt_copy", wide=(CTA, instruction.operands[1]), words=words)


@rule(f"tcgen05.commit.{_GROUP}.mbarrier::arrive::one(.shared::cluster|.multicast::cluster)*.b64")
def commit(instruction: Instruction, block: Block) -> None:
    barrier, mask = block.shared_address(instruction, 0), instruction.operands[1:]
    block.function.flags |= Kernel.COMMITS
    words = (barrier, len(mask), block.word(mask[0], 16) if mask else 0, instruction.line)
    block.call("dt_commit", words=words)
