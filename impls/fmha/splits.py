"""Split-KV: how many splits to use, and the kernel that combines them. Every path shares it."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from . import softmax
from .rows import Divisor, divide, divisor
from .work import Output, Row

MOST = 256
LEAST_KEYS = 1024  # in a split that `choose` makes
_COST_IN_KEYS = 512  # Writing and combining the partials takes a dense CTA as long as this many.
_COMBINED_PER_CTA = 1 / 128  # of an MLA tile's time: writing one CTA's partials to L2, and reading them back
_THREADS, _COLUMNS = 128, 4  # A thread takes 16 bytes of each split.
_AT_ONCE = 8  # splits whose loads are in flight together. Two splits get shorter code of their own.


def choose(ctas: int, keys: int, sms: int, bandwidth_used: float = 0) -> int:
    """As many splits as run at once. `ctas` is their number with no split, and `keys` what each walks.

    With no split, they use this fraction of the memory's bandwidth. Splits can gain only the rest.
    """
    if keys * (1 - bandwidth_used) < _COST_IN_KEYS:
        return 1
    return max(1, min(sms // ctas, keys // LEAST_KEYS, MOST))


def choose_by_tiles(ctas: int, tiles: int, sms: int) -> int:
    """For the MLA kernels, where even one KV tile is long: the count that takes the fewest tiles' time."""

    def time(count: int) -> float:
        ends = 1 if count == 1 else 2  # loading Q and storing O, which a split does in float32
        each = (tiles / count + -(-tiles // count)) / 2  # Uneven splits end sooner than their longest says.
        return -(-ctas * count // sms) * (each + ends) + (count > 1) * ctas * count * _COMBINED_PER_CTA

    return min(range(1, max(1, min(tiles, 4 * sms // ctas, MOST)) + 1), key=time)


def launch(output: Output, stream: CUstream) -> None:
    """It may start while the kernel before it runs, and waits for that kernel's end on the GPU."""
    tokens, width, heads, batch = output.o.shape
    in_a_block = _THREADS * _COLUMNS // width
    _combine(output, divisor(width // _COLUMNS), in_a_block, divisor(tokens)).launch(
        grid=(cute.ceil_div(tokens * heads, in_a_block), batch, 1),
        block=(_THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.jit
def _load(
    output: Output, row: Row, first: Int32, count: cutlass.Constexpr, column: Int32
) -> tuple[cute.Tensor, cute.Tensor]:
    """The statistics and the values of some splits. Those past the last have no weight."""
    statistics, values = (cute.make_rmem_tensor((size, count), Float32) for size in (2, _COLUMNS))
    statistics[0, None].fill(-Float32.inf)
    statistics[1, None].fill(0)
    values.fill(0)
    for i in cutlass.range_constexpr(count):
        if first + i < output.splits:
            _load_split(output, row._replace(split=first + i), column, statistics[None, i], values[None, i])
    return statistics, values


def _load_split(
    output: Output, row: Row, column: Int32, statistics: cute.Tensor, values: cute.Tensor
) -> None:
    assert output.partials is not None
    statistics.store(
        output.partials.statistics[row.token, None, row.head, row.batch * output.splits + row.split].load()
    )
    values.store(output.columns(row, column, _COLUMNS).load())


@cute.jit
def _add_splits(output: Output, row: Row, column: Int32, count: cutlass.Constexpr) -> None:
    """They are added in order, so the bits do not depend on which of them finished first."""
    final = output._replace(partials=None)
    sink, row_max, row_sum = final.sink(row), Float32(-Float32.inf), Float32(0)
    total = cute.make_rmem_tensor(_COLUMNS, Float32)
    total.fill(0)
    cute.arch.griddepcontrol_wait()
    for first in cutlass.range(0, output.splits, count, unroll=1):
        statistics, values = _load(output, row, first, count, column)
        new_max = cute.arch.fmax(softmax.peak(statistics[0, None]), row_max, nan=True)
        factor, row_max = softmax.weight(row_max, new_max), new_max
        row_sum *= factor
        total.store(total.load() * factor)
        for i in cutlass.range_constexpr(count):
            weight = softmax.weight(statistics[0, i], row_max)
            row_sum += weight * statistics[1, i]
            total.store(total.load() + values[None, i].load() * weight)
    scaled = total.load() * final.finish(row, row_max, row_sum, sink, column == 0)
    final.columns(row, column, _COLUMNS).store(scaled.to(output.o.element_type))


@cute.kernel
def _combine(output: Output, in_a_row: Divisor, in_a_block: Int32, tokens: Divisor) -> None:
    block, batch, _ = cute.arch.block_idx()
    index, column = divide(cute.arch.thread_idx()[0], in_a_row)
    head, token = divide(block * in_a_block + index, tokens)
    row = Row(token, head, batch, Int32(0), head < output.o.shape[2])
    if row.real:
        if output.splits == 2:
            _add_splits(output, row, column * _COLUMNS, 2)
        else:
            _add_splits(output, row, column * _COLUMNS, _AT_ONCE)
