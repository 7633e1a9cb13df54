"""Applies the rules to a module, and ties each kernel that needs it to the runtime."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .constants import Kernel, Uses
from .emit import CTA, WAIT, Block, Function, Refusal, original
from .ptx import Statement, read_instruction, statements
from .rules import find_rule

Edit = tuple[int, int, str]  # replace source[start:end]
_HEADER = (".version", ".target", ".address_size")
_NAME = re.compile(r"\.(?:entry|func)\s*(?:\.attribute\s*\(.*?\)\s*)?(?:\(.*?\)\s*)?([\w$%]+)", re.DOTALL)


@dataclass
class Lowered:
    body: str = ""  # the module without its header
    registers: int = 255  # for each thread: the most with which every kernel in it can launch
    uses: Uses = Uses(0)  # noqa: RUF009
    callees: dict[str, set[str]] = field(default_factory=dict)  # of each function
    kernels: list[str] = field(default_factory=list)
    refused: dict[str, list[str]] = field(default_factory=dict)  # what the body leaves out of each function

    def refusals(self, kernel: str) -> list[str]:
        """What is not modelled in this kernel, or in a function that it calls."""
        reached = [kernel]
        for name in reached:
            reached += sorted(self.callees.get(name, set()) - {*reached})
        return [what for name in reached for what in self.refused.get(name, [])]


class LoweredModule(NamedTuple):
    cubin: bytes
    refusals: dict[str, list[str]]  # For each kernel, what is not modelled. A kernel with any does nothing.

    @property
    def all_refusals(self) -> list[str]:
        return [what for each in self.refusals.values() for what in each]


def target_of(source: str) -> int:
    """100 for sm_100a."""
    directive = next(s.text for s in statements(source) if s.text.startswith(".target"))
    return int(re.findall(r"sm_(\d+)", directive)[0])


def function_name(header: str) -> str:
    return _NAME.findall(header)[0]


def kernel_names(source: str) -> list[str]:
    return [function_name(s.text) for s in statements(source) if s.kind == "function" and ".entry" in s.text]


def lower(source: str, emptied: Collection[str] = ()) -> Lowered:
    """The functions in `emptied` lose their bodies."""
    lowered, edits, stream = Lowered(), list[Edit](), statements(source)
    for statement in stream:
        if statement.text.startswith(_HEADER):
            edits.append((statement.start, statement.end, ""))
        elif statement.kind == "function":
            body, name = list(_body(stream)), function_name(statement.text)
            # The kernel and the runtime must agree on the register limit, so the assembler alone sets it.
            header = re.sub(r"\.(minnctapersm|maxnreg)\s+\d+", "", statement.text)
            edits.append((statement.start, statement.end, header))
            if ".entry" in header:
                lowered.kernels.append(name)
            if name in emptied:
                edits.append((body[0].end, body[-1].start, _labels(body)))
            else:
                edits += _lower_function(statement, body, lowered)
    pieces, position = [], 0
    for start, end, text in sorted(edits):
        pieces += [source[position:start], text]
        position = end
    lowered.body = "".join([*pieces, source[position:]]).replace("\0", "")
    return lowered


def _labels(body: list[Statement]) -> str:
    """Debug sections refer to a function's labels."""
    return "\n".join(["", *{s.text: 0 for s in body if s.kind == "label" and s.text[0] == "$"}, "ret;\n"])


def _directive(header: str, names: str) -> int:
    match = re.search(rf"\.(?:{names})\s+([\d\s,]+)", header)
    return math.prod(map(int, match[1].split(","))) if match else 0


def _most_registers(threads: int, ctas: int = 1) -> int:
    """An SM's 64K registers are in four banks, and a warp takes them from one bank in units of 256."""
    return min(255, 512 // -(-threads * ctas // 128) // 8 * 8)


def _body(stream: Iterator[Statement]) -> Iterator[Statement]:
    depth = 0
    for statement in stream:
        yield statement
        depth += (statement.kind == "open") - (statement.kind == "close")
        if depth == 0:
            return


def _lower_function(header: Statement, body: list[Statement], module: Lowered) -> list[Edit]:
    name, is_kernel = function_name(header.text), ".entry" in header.text
    threads, ctas = _directive(header.text, "reqntid|maxntid"), _directive(header.text, "minnctapersm") or 1
    function = Function(_directive(header.text, "maxnreg") or (threads and _most_registers(threads, ctas)))
    if is_kernel:
        module.registers = min(module.registers, _most_registers(threads or 1024))
    edits, observed, refused = list[Edit](), list[Edit](), list[str]()
    needs_record = sets_registers = False
    for statement in body:
        if statement.kind == "directive":
            function.registers.declare(statement.text)
        if statement.kind != "instruction":
            continue
        instruction, block = read_instruction(statement), Block(function)
        operation = instruction.opcode.partition(".")[0]
        sets_registers |= operation == "setmaxnreg"
        if operation == "call":
            module.callees.setdefault(name, set()).update(instruction.operands)
        if instruction.guard:
            block.skip_unless(instruction.guard)
        try:
            if rule := find_rule(instruction):
                rule.lower(instruction, block)
                if not is_kernel and not rule.optional and (block.uses_record or rule.observes):
                    raise Refusal(f"{instruction.opcode} in a device function that was not inlined")
                needs_record |= block.uses_record and not rule.observes
                (observed if rule.observes else edits).append((statement.start, statement.end, block.text()))
            elif operation in ("ret", "exit"):
                block.call("dt_end", words=(instruction.line,))
                block.add(original(instruction))
                observed.append((statement.start, statement.end, block.text()))
        except Refusal as refusal:
            refused += refusal.what
            edits.append((statement.start, statement.end, ""))
    if refused:
        module.refused[name] = refused
    if not needs_record:
        return edits
    # A kernel that calls setmaxnreg is given all the registers that its directives allow.
    if not (sets_registers and function.launch_registers * threads > 2**15):
        function.flags |= Kernel.SHARES_SM
    module.uses |= function.uses
    return [*edits, *observed, *_ends(function, body)]


def _ends(function: Function, body: list[Statement]) -> list[Edit]:
    first, last, prologue, epilogue = body[0], body[-1], Block(function), Block(function)
    prologue.add(f"mov.b64 {WAIT}, 0")
    prologue.call("dt_begin", wide=(), words=(int(function.flags), first.line), result=CTA)
    # A CTA that another has cancelled gets no record, and leaves.
    prologue.add(f"@{prologue.compute('setp.eq.b64', CTA, 0, kind='pred')} ret")
    epilogue.call("dt_end", words=(last.line,))
    return [
        (first.start, first.end, f"{{\n.reg .b64 {CTA}, {WAIT};\n{prologue.text()}"),
        (last.start, last.end, epilogue.text() + "\n}"),
    ]
