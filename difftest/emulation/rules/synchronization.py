"""Barriers, elections, register budgets and cluster launch control."""

from ..constants import BARRIER_LINE_OFFSET, Kernel
from ..emit import CTA, WAIT, Block, original
from ..ptx import Instruction, vector
from .table import observer, rule


@rule("griddepcontrol.launch_dependents")
def drop(instruction: Instruction, block: Block) -> None:
    """A dependent launch waits for this one to end."""


@rule("setmaxnreg.…")
def set_registers(instruction: Instruction, block: Block) -> None:
    """Every warp keeps the kernel's register limit. With no bound on its threads, ptxas drops this too."""
    if at_launch := block.function.launch_registers:
        block.call("dt_registers", words=(instruction.operands[0], at_launch, instruction.line))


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


@observer("bar(rier)?(.cta|.cluster)?.(sync|arrive|red)…|(cp.async.)?mbarrier.arrive…", optional=True)
def arrive(instruction: Instruction, block: Block) -> None:
    """From here on, another warp can know that this one's TMEM accesses are over."""
    record, store = block.warp_record(), "st.relaxed.cta.global.b32"
    block.add(f"{store} [{record}], 0")
    if "arrive" in instruction.modifiers:
        block.add(original(instruction))
    else:  # The report of a deadlock says who waits here.
        place = f"[{record}+{BARRIER_LINE_OFFSET}]"
        block.add(f"{store} {place}, {instruction.line}", original(instruction), f"{store} {place}, 0")


@rule(
    "clusterlaunchcontrol.try_cancel.async(.shared::cta)?.mbarrier::complete_tx::bytes(.multicast::cluster::all)?.b128"
)
def try_cancel(instruction: Instruction, block: Block) -> None:
    addresses = (block.shared_address(instruction, index) for index in (0, 1))
    multicast = int("multicast::cluster::all" in instruction.modifiers)
    block.function.flags |= Kernel.STEALS
    block.call("dt_try_cancel", words=(*addresses, multicast, instruction.line))


@rule("clusterlaunchcontrol.query_cancel.(is_canceled.pred|get_first_ctaid(::[xyz]|.v4).b32).b128")
def query_cancel(instruction: Instruction, block: Block) -> None:
    """The answer is opaque to the kernel. Ours holds x, y, z, and whether the cancel succeeded."""
    destination, answer = instruction.operands
    halves = [block.temporary("b64") for _ in range(2)]
    words = [block.temporary("b32") for _ in range(4)]
    block.add(f"mov.b128 {{{', '.join(halves)}}}, {answer}")
    block.add(*(f"mov.b64 {{{words[2 * i]}, {words[2 * i + 1]}}}, {half}" for i, half in enumerate(halves)))
    query = instruction.modifiers[1]
    if query == "is_canceled":
        block.add(f"setp.eq.b32 {destination}, {words[3]}, 1")
        block.skip_unless(block.compute("setp.gt.u32", words[3], 1, kind="pred"))
        block.call("dt_early_answer", words=(instruction.line,))
    elif "v4" in instruction.modifiers:
        pairs = zip(vector(destination), words, strict=True)
        block.add(*(f"mov.b32 {register}, {word}" for register, word in pairs if register != "_"))
    else:
        block.add(f"mov.b32 {destination}, {words['xyz'.index(query[-1])]}")
