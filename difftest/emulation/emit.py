"""Building the PTX that replaces one instruction."""

import re
from dataclasses import dataclass, field

from .constants import WARP_BYTES, WARPS_OFFSET, Kernel, Uses
from .ptx import Instruction, address

# Registers that every lowered kernel gets: its CTA's record, and the state of its current wait.
CTA, WAIT = "%dt_cta", "%dt_wait"
_THREAD_INDEX = ("tid.x", "tid.y", "tid.z", "ntid.x", "ntid.y")


class Refusal(NotImplementedError):
    """The kernel uses something that the lowering does not model."""

    def __init__(self, *what: str) -> None:
        self.what = tuple(dict.fromkeys(what))
        super().__init__(f"not emulated on Hopper: {'; '.join(self.what)}")


class Registers:
    """Which of the registers declared so far are 64 bits wide."""

    def __init__(self) -> None:
        self._wide: dict[str, bool] = {}

    def declare(self, directive: str) -> None:
        if match := re.fullmatch(r"\.reg\s+(?:\.v\d\s+)?\.(\w+)\s+(.*);", directive, re.DOTALL):
            for name in match[2].split(","):
                self._wide[name.strip().partition("<")[0]] = match[1].endswith("64")

    def is_wide(self, name: str) -> bool:
        return self._wide.get(name, self._wide.get(name.rstrip("0123456789"), False))


@dataclass
class Function:
    """What the rules know of the function that they lower, and what they find in it."""

    launch_registers: int = 0  # of each thread, on Blackwell; 0 if its directives don't say
    registers: Registers = field(default_factory=Registers)
    flags: Kernel = Kernel(0)  # noqa: RUF009
    uses: Uses = Uses(0)  # noqa: RUF009


class Block:
    """A scope of new instructions, with temporaries of its own."""

    def __init__(self, function: Function) -> None:
        self.function, self._count = function, 0
        self._lines: list[str] = []
        self.uses_record = False

    def add(self, *lines: str) -> None:
        self._lines += (f"{line};" for line in lines)

    def temporary(self, kind: str, *, space: str = "reg") -> str:
        self._count += 1
        self.add(f".{space} .{kind} dt_{self._count}")
        return f"dt_{self._count}"

    def compute(self, opcode: str, *operands: object, kind: str = "b32") -> str:
        result = self.temporary(kind)
        self.add(f"{opcode} {', '.join(map(str, (result, *operands)))}")
        return result

    def address(self, operand: str, *, generic: bool = False) -> str:
        """A 32-bit TMEM or shared-memory address, from `[base + offset]`."""
        base, offset = address(operand)
        if generic:
            base = self.compute("cvta.to.shared.u64", base, kind="b64")
        wide = generic or self.function.registers.is_wide(base)
        return self.compute("add.s32", self.compute("cvt.u32.u64" if wide else "mov.b32", base), offset)

    def shared_address(self, instruction: Instruction, index: int) -> str:
        generic = not any(modifier.startswith("shared") for modifier in instruction.modifiers)
        return self.address(instruction.operands[index], generic=generic)

    def wide_address(self, operand: str) -> str:
        base, offset = address(operand)
        return self.compute("add.s64", self.compute("mov.b64", base, kind="b64"), offset, kind="b64")

    def word(self, operand: str, bits: int) -> str:
        """An operand of 8, 16 or 64 bits, as 32."""
        if bits > 8:
            operand = self.compute(f"mov.b{bits}", operand, kind=f"b{bits}")
        return self.compute(f"cvt.u32.u{bits}", operand)

    def warp_record(self) -> str:
        """The address of this warp's `Warp`, in record.cuh."""
        x, y, z, width, height = (self.compute("mov.u32", f"%{name}") for name in _THREAD_INDEX)
        thread = self.compute("mad.lo.u32", self.compute("mad.lo.u32", z, height, y), width, x)
        offset = self.compute("mad.lo.u32", self.compute("shr.u32", thread, 5), WARP_BYTES, WARPS_OFFSET)
        return self.compute("mad.wide.u32", offset, 1, CTA, kind="b64")

    def call(
        self,
        function: str,
        *,
        wide: tuple[object, ...] = (CTA,),
        words: tuple[object, ...] = (),
        result: str | None = None,
    ) -> None:
        """Call a function of the runtime. Its 64-bit parameters come first, and its result has 64 bits."""
        self.uses_record |= CTA in wide
        parameters = []
        for kind, values in (("b64", wide), ("b32", words)):
            for value in values:
                register = self.compute(f"mov.{kind}", value, kind=kind)
                parameters.append(self.temporary(kind, space="param"))
                self.add(f"st.param.{kind} [{parameters[-1]}], {register}")
        call = f"{function}, ({', '.join(parameters)})"
        if result is None:
            self.add(f"call {call}")
        else:
            returned = self.temporary("b64", space="param")
            self.add(f"call ({returned}), {call}", f"ld.param.b64 {result}, [{returned}]")

    def skip_unless(self, predicate: str) -> None:
        """The rest of the block runs only where the predicate holds."""
        self.add(f"@{predicate[1:] if predicate.startswith('!') else '!' + predicate} bra dt_skip")

    def text(self) -> str:
        skips = any(line.endswith("bra dt_skip;") for line in self._lines)
        return "{\n" + "\n".join(self._lines) + ("\ndt_skip:\n}" if skips else "\n}")


def original(instruction: Instruction, opcode: str = "", operands: tuple[str, ...] = ()) -> str:
    return f"{opcode or instruction.opcode} {', '.join(operands or instruction.operands)}"
