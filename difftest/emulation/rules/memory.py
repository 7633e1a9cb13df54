"""Loads and stores that Hopper lacks, and the record of generic writes to shared memory."""

import re

from ..constants import SHARED_CHUNKS
from ..emit import CTA, Block, Refusal, original
from ..ptx import Instruction, address, vector
from .table import observer, rule


@rule("(ld|st)(.…)?.(v8.[bsuf]32|v4.[bsuf]64)")
def wide_access(instruction: Instruction, block: Block) -> None:
    """Split a 256-bit access into two of 128 bits, which take no eviction priority for L2."""
    store, (first, second, *hint) = instruction.opcode.startswith("st"), instruction.operands
    values = vector(second if store else first)
    if store and "_" in values:
        raise Refusal(f"{instruction.opcode} with a sink")
    values = [block.temporary(instruction.modifiers[-1]) if x == "_" else x for x in values]
    start, half = block.wide_address(first if store else second), len(values) // 2
    # An address that is not a multiple of 32 must still fault, so bit 4 moves to bit 0.
    block.add(f"or.b64 {start}, {start}, {block.compute('bfe.u64', start, 4, 1, kind='b64')}")
    opcode = re.sub(r"\.L2::evict_\w+", "", instruction.opcode).replace(f".v{2 * half}.", f".v{half}.")
    for i in range(2):
        place, registers = f"[{start}+{16 * i}]", f"{{{', '.join(values[half * i : half * (i + 1)])}}}"
        block.add(
            original(instruction, opcode, (*((place, registers) if store else (registers, place)), *hint))
        )


@rule("st.bulk(.weak)?(.shared::cta)?")
def zero(instruction: Instruction, block: Block) -> None:
    size = instruction.operands[1]
    size = block.word(size, 64) if block.function.registers.is_wide(size) else size
    block.call("dt_zero", words=(block.shared_address(instruction, 0), size, instruction.line))


def _byte_of_matrix(block: Block, own_row: str, first_row: int, rows: int, column: int) -> str:
    """A thread's byte is in row `first_row + rows * (lane % 4)`, whose address that lane gives."""
    lane = block.compute("mov.u32", "%laneid")
    row = block.compute("mad.lo.u32", block.compute("and.b32", lane, 3), rows, first_row)
    start = block.compute("shfl.sync.idx.b32", own_row, row, 31, -1)
    return f"[{block.compute('add.u32', start, block.compute('shr.u32', lane, 2))}+{column}]"


@rule("ldmatrix.sync.aligned(.m16n16|.x[12]|.trans|.shared(::cta)?)+.b8")
def load_bytes(instruction: Instruction, block: Block) -> None:
    row = block.shared_address(instruction, 1)
    for index, register in enumerate(vector(instruction.operands[0])):
        word = "0"
        for byte in range(4):
            place = _byte_of_matrix(block, row, 16 * (index // 2) + byte, 4, 8 * (index % 2))
            word = block.compute("bfi.b32", block.compute("ld.shared.u8", place), word, 8 * byte, 8)
        block.add(f"mov.b32 {register}, {word}")


@rule("stmatrix.sync.aligned(.m16n8|.x[124]|.trans|.shared(::cta)?)+.b8")
def store_bytes(instruction: Instruction, block: Block) -> None:
    row = block.shared_address(instruction, 0)
    for index, register in enumerate(vector(instruction.operands[1])):
        for byte in range(4):
            place = _byte_of_matrix(block, row, 8 * index + byte % 2, 2, 8 * (byte // 2))
            block.add(f"st.shared.u8 {place}, {block.compute('bfe.u32', register, 8 * byte, 8)}")
    block.add("bar.warp.sync -1")
    block.uses_record = True
    _note_write(instruction, block)


@observer("stmatrix.…|st(?!….(global|local|param|shared::cluster|async|bulk)).…", optional=True)
def store(instruction: Instruction, block: Block) -> None:
    block.add(original(instruction))
    _note_write(instruction, block)


def _note_write(instruction: Instruction, block: Block) -> None:
    """Leave the current tick and this line in `Cta::writes`."""
    if instruction.opcode.startswith("stmatrix"):  # Only the first lanes give the address of a row.
        lane, rows = block.compute("mov.u32", "%laneid"), 8 * len(vector(instruction.operands[1]))
        block.skip_unless(block.compute("setp.lt.u32", lane, rows, kind="pred"))
    if not any(modifier.startswith("shared") for modifier in instruction.modifiers):
        if not block.function.registers.is_wide(base := address(instruction.operands[0])[0]):
            return
        block.skip_unless(block.compute("isspacep.shared", base, kind="pred"))
    chunk = block.compute("bfe.u32", block.shared_address(instruction, 0), 4, SHARED_CHUNKS.bit_length() - 1)
    state = block.compute("ld.global.b64", "[dt_anchors]", kind="b64")
    clock = block.compute("ld.relaxed.gpu.global.b64", f"[{state}]", kind="b64")
    entry = block.compute("mad.wide.u32", chunk, 8, CTA, kind="b64")
    block.add(f"st.global.b64 [{entry}], {block.compute('or.b64', clock, instruction.line, kind='b64')}")


@observer("fence.proxy.async(?!.global)…")
def proxy_fence(instruction: Instruction, block: Block) -> None:
    block.add(original(instruction))
    block.call("dt_proxy_fence")
