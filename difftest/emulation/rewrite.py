"""Applies the rules to a module, and ties each kernel that needs it to the runtime."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .emit import CTA, WAIT, Block, Refusal, Registers, original
from .ptx import Statement, read_instruction, statements
from .rules import find_rule

Edit = tuple[int, int, str]  # replace source[start:end]
_HEADER = (".version", ".target", ".address_size")


@dataclass(frozen=True)
class Lowered:
    body: str  # the module without its header
    registers: int  # for each thread: the most with which every kernel in it can launch


def target_of(source: str) -> int:
    """100 for sm_100a."""
    directive = next(s.text for s in statements(source) if s.text.startswith(".target"))
    return int(re.findall(r"sm_(\d+)", directive)[0])


def lower(source: str) -> Lowered:
    edits: list[Edit] = []
    threads = [32]
    stream = statements(source)
    for statement in stream:
        if statement.text.startswith(_HEADER):
            edits.append((statement.start, statement.end, ""))
        elif statement.kind == "function":
            edits += _lower_function(statement, list(_body(stream)))
            if ".entry" in statement.text:
                threads.append(_block_size(statement.text))
    pieces, position = [], 0
    for start, end, text in sorted(edits):
        pieces += [source[position:start], text]
        position = end
    # An SM's 64K registers are in four banks, and a warp takes them from one bank in units of 256.
    registers = min(255, 512 // -(-max(threads) // 128) // 8 * 8)
    return Lowered("".join([*pieces, source[position:]]).replace("\0", ""), registers)


def _block_size(header: str) -> int:
    match = re.search(r"\.(?:req|max)ntid\s+([\d\s,]+)", header)
    return math.prod(map(int, match[1].split(","))) if match else 1024


def _body(stream: Iterator[Statement]) -> Iterator[Statement]:
    depth = 0
    for statement in stream:
        yield statement
        depth += (statement.kind == "open") - (statement.kind == "close")
        if depth == 0:
            return


def _lower_function(header: Statement, body: list[Statement]) -> list[Edit]:
    registers, edits, exits, needs_runtime, steals = Registers(), [], [], False, False
    for statement in body:
        if statement.kind == "directive":
            registers.declare(statement.text)
        if statement.kind != "instruction":
            continue
        instruction = read_instruction(statement)
        leaves, rule = instruction.opcode.partition(".")[0] in ("ret", "exit"), find_rule(instruction)
        if not (leaves or rule):
            continue
        block = Block(registers)
        if instruction.guard:
            block.skip_unless(instruction.guard)
        if rule:
            rule(instruction, block)
            if block.uses_runtime and ".entry" not in header.text:
                raise Refusal(f"{instruction.opcode} in a device function that was not inlined")
            needs_runtime |= block.uses_runtime
            steals |= "try_cancel" in instruction.modifiers
            edits.append((statement.start, statement.end, block.text()))
        else:
            block.call("dt_end")
            block.add(original(instruction))
            exits.append((statement.start, statement.end, block.text()))
    # The kernel and the runtime must agree on the register limit, so the assembler alone sets it.
    edits.append((header.start, header.end, re.sub(r"\.(minnctapersm|maxnreg)\s+\d+", "", header.text)))
    if not needs_runtime:
        return edits
    prologue = f"{{\n.reg .b64 {CTA}, {WAIT};\n{_prologue(registers, steals)}"
    epilogue = Block(registers)
    epilogue.call("dt_end")
    return [
        *edits,
        *exits,
        (body[0].start, body[0].end, prologue),
        (body[-1].start, body[-1].end, epilogue.text() + "\n}"),
    ]


def _prologue(registers: Registers, steals: bool) -> str:
    block = Block(registers)
    block.add(f"mov.b64 {WAIT}, 0")
    block.call("dt_begin", wide=(), words=(int(steals),), result=CTA)
    # A CTA that another has cancelled gets no record, and leaves.
    block.add(f"@{block.compute('setp.eq.b64', CTA, 0, kind='pred')} ret")
    return block.text()
