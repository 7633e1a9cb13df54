"""Which TMEM cell each thread's registers meet in tcgen05.ld and tcgen05.st (9.7.16.2.3)."""

from typing import NamedTuple

Step = tuple[int, int]  # lanes, columns


class Shape(NamedTuple):
    lanes: int
    thread_bits: tuple[Step, ...]  # what each bit of the lane id adds
    registers: tuple[Step, ...]  # the registers of one repeat
    columns: int  # of one repeat

    def cell(self, register: int) -> Step:
        repeat, index = divmod(register, len(self.registers))
        lane, column = self.registers[index]
        return lane, column + repeat * self.columns


_ROWS = ((1, 0), (2, 0), (4, 0))
SHAPES = {
    "32x32b": Shape(32, (*_ROWS, (8, 0), (16, 0)), ((0, 0),), 1),
    # The upper half of the warp adds the instruction's own offset to the column.
    "16x32bx2": Shape(16, (*_ROWS, (8, 0)), ((0, 0),), 1),
    "16x64b": Shape(16, ((8, 0), (0, 1), *_ROWS), ((0, 0),), 2),
    "16x128b": Shape(16, ((0, 1), (0, 2), *_ROWS), ((0, 0), (8, 0)), 4),
    "16x256b": Shape(16, ((0, 2), (0, 4), *_ROWS), ((0, 0), (0, 1), (8, 0), (8, 1)), 8),
}
