"""Bulk copies. Hopper runs all but gather4 and cta_group::2 itself, and the checks are told of each."""

from ..constants import Tma, Uses
from ..emit import CTA, Block, original
from ..ptx import Instruction, split_operands, vector
from .table import observer, rule

_TILED = ".tensor|.[1-5]d|.tile"
_LOAD = ".shared::(cta|cluster)|.global|.mbarrier::complete_tx::bytes|.multicast::cluster|.L2::cache_hint"
_TO_SHARED = "(?=….shared::(cta|cluster)….global)"


def _tensor(block: Block, operand: str) -> tuple[str, list[str]]:
    """The address of the map, and the coordinates, of `[map, {x, y}]`."""
    tensor_map, coordinates = split_operands(operand[1:-1])
    return block.wide_address(f"[{tensor_map}]"), vector(coordinates)


def _extent(instruction: Instruction, block: Block, tensor: int) -> tuple[object, object]:
    """The tensor map and its number of axes, or 0 and a number of bytes."""
    if "tensor" not in instruction.modifiers:
        return 0, instruction.operands[2]
    tensor_map, coordinates = _tensor(block, instruction.operands[tensor])
    return tensor_map, len(coordinates)


def _multicast(instruction: Instruction, block: Block) -> object:
    if "multicast::cluster" not in instruction.modifiers:
        return 0
    return block.word(instruction.operands[-2 if "L2::cache_hint" in instruction.modifiers else -1], 16)


def _destination(instruction: Instruction, block: Block) -> str:
    """As an address of shared::cluster."""
    place = block.address(instruction.operands[0])
    if "shared::cluster" in instruction.modifiers:
        return place
    return block.compute("mapa.shared::cluster.u32", place, block.compute("mov.u32", "%cluster_ctarank"))


@rule(f"cp.async.bulk{_TO_SHARED}({_TILED}|{_LOAD}|.cta_group::1|.im2col)+")
def load(instruction: Instruction, block: Block) -> None:
    tensor_map, size = _extent(instruction, block, 1)
    words = (_destination(instruction, block), size, _multicast(instruction, block), instruction.line)
    block.call("dt_bulk_load", wide=(CTA, tensor_map), words=words)
    block.add(original(instruction, instruction.opcode.replace(".cta_group::1", "")))


@rule(f"cp.async.bulk{_TO_SHARED}({_TILED}|{_LOAD}|.cta_group::[12]|.tile::gather4)+")
def load_in_software(instruction: Instruction, block: Block) -> None:
    tensor_map, coordinates = _tensor(block, instruction.operands[1])
    gather, pair = "tile::gather4" in instruction.modifiers, "cta_group::2" in instruction.modifiers
    places = _destination(instruction, block), block.address(instruction.operands[2])
    form = 2 if gather else len(coordinates), gather * Tma.GATHER | pair * Tma.PAIR
    words = (
        *places,
        _multicast(instruction, block),
        *form,
        *[*coordinates, 0, 0, 0, 0][:5],
        instruction.line,
    )
    block.function.uses |= Uses.TMA
    block.call("dt_tensor_load", wide=(CTA, tensor_map), words=words)


@rule("cp.async.bulk.prefetch.tensor…|prefetch(.const|.param)?.tensormap")
def prefetch(instruction: Instruction, block: Block) -> None:
    """It is only a hint, and Hopper would fault on a map of a type that it lacks."""


@observer("cp(.reduce)?.async.bulk(?!…scatter4)….(global|shared::cluster).shared::cta…", optional=True)
def store(instruction: Instruction, block: Block) -> None:
    tensor_map, size = _extent(instruction, block, 0)
    words = (block.address(instruction.operands[1]), size, int("global" in instruction.modifiers))
    block.call("dt_bulk_store", wide=(CTA, tensor_map), words=(*words, instruction.line))
    block.add(original(instruction))


@observer("cp.async.bulk.(commit_group|wait_group(.read)?)")
def group(instruction: Instruction, block: Block) -> None:
    block.add(original(instruction))
    block.call("dt_bulk_group", words=(1, *instruction.operands) if instruction.operands else (0, 0))
