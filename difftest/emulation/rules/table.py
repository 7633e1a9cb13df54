"""The table of rules. Each pattern must match a whole opcode, so an unknown modifier matches none."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from ..emit import Block, Refusal
from ..ptx import Instruction

Lowering = Callable[[Instruction, Block], None]
# What no rule takes is left to the assembler, which refuses all that Hopper lacks. These are refused sooner.
_BLACKWELL_ONLY = re.compile(r"^(tcgen05|clusterlaunchcontrol)\.|cta_group")


@dataclass(frozen=True)
class Rule:
    pattern: re.Pattern[str]
    lower: Lowering
    operands: int | None = None  # if it takes only this many
    observes: bool = False  # Hopper has the instruction, and the rule only tells the checks of it.
    optional: bool = (
        False  # The checks raise no false alarm if it is left out, as it is in a device function.
    )


_RULES: list[Rule] = []


def _entering(pattern: str, operands: int | None, observes: bool, optional: bool) -> Callable[..., Lowering]:
    def enter(lower: Lowering) -> Lowering:
        compiled = re.compile(pattern.replace(".", r"\.").replace("…", ".*"))
        _RULES.append(Rule(compiled, lower, operands, observes, optional))
        return lower

    return enter


def rule(pattern: str, operands: int | None = None) -> Callable[[Lowering], Lowering]:
    """In a pattern, a dot is a dot, and … is any text."""
    return _entering(pattern, operands, False, False)


def observer(pattern: str, optional: bool = False) -> Callable[[Lowering], Lowering]:
    """A rule that applies only in kernels that need the runtime for another reason."""
    return _entering(pattern, None, True, optional)


@cache
def _by_opcode(opcode: str) -> Rule | None:
    return next((rule for rule in _RULES if rule.pattern.fullmatch(opcode)), None)


def find_rule(instruction: Instruction) -> Rule | None:
    found = _by_opcode(instruction.opcode)
    if found is None and _BLACKWELL_ONLY.search(instruction.opcode):
        raise Refusal(instruction.opcode)
    return found if found and found.operands in (None, len(instruction.operands)) else None
