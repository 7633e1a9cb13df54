"""The geometry of the plots of base against head. Their size does not grow with the number of cases."""

import math
from collections.abc import Sequence
from statistics import quantiles
from typing import NamedTuple

from .findings import BLOCKS, FAILS, WITHIN, Series

LEFT, TOP, WIDTH, HEIGHT = 46, 8, 222, 160  # of the plotting area, in the units of the SVG
_MOST_MARKS = 500  # of one kind in one plot
_MOST_RATIO, _LEAST_RATIO = 32.0, 1.1  # for the end of the axis of ratios
_MOST_TICKS = 6
_MARGIN = 0.04
_STEPS = ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), (1, 1.2, 1.4, 1.6, 1.8, 2, 2.5, 3, 4, 5, 6, 7, 8, 9))
# In SVG's path language, from the mark's centre: a dot, a triangle and a cross.
SHAPES = {WITHIN: "h0", BLOCKS: "m0-3l3 5h-6z", FAILS: "m-2-2l4 4m0-4l-4 4"}


class Axis(NamedTuple):
    """Logarithmic. A value beyond an end is drawn at that end."""

    low: float  # these two are logarithms to the base 10
    high: float

    @classmethod
    def around(cls, low: float, high: float) -> "Axis":
        low, high = (min(max(math.log10(end), -200), 200) for end in (low, high))
        margin = _MARGIN * (high - low) if high - low > 0.05 else 0.15
        return cls(low - margin, high + margin)

    @classmethod
    def of(cls, values: Sequence[float]) -> "Axis":
        """Without the few values that lie so far out that all others would share a corner."""
        first, _, third = quantiles([*values, *values], method="inclusive")
        reach = 30 * min(third / first, 100)
        near = [value for value in values if first / reach <= value <= third * reach] or values
        return cls.around(min(near), max(near))

    def share(self, value: float) -> float:
        return min(1.0, max(0.0, (math.log10(max(value, 1e-300)) - self.low) / (self.high - self.low)))

    def holds(self, value: float) -> bool:
        return 10**self.low <= value <= 10**self.high

    def label(self, value: float) -> str:
        if self.low > -3 and self.high < 5:
            return f"{value:g}"
        digits, power = f"{value:.1e}".split("e")
        return f"{float(digits):g}e{int(power)}"

    def ticks(self) -> list[float]:
        """The roundest values of which there are enough to read the scale."""
        powers = range(math.floor(self.low), math.ceil(self.high) + 1)
        for steps in _STEPS:
            found = list(filter(self.holds, (step * 10.0**power for power in powers for step in steps)))
            if len(found) >= (3 if self.high - self.low > 1 else 4):
                break
        stride = math.ceil(len(found) / _MOST_TICKS) or 1
        return found[found.index(1) % stride if 1 in found else 0 :: stride]


class Plot(NamedTuple):
    x_ticks: list[tuple[float, str]]  # a position and its label
    y_ticks: list[tuple[float, str]]
    equal: str  # these are paths
    allowed: str
    marks: dict[str, str]
    at_edge: int  # points beyond an axis


def against(series: Series) -> Plot:
    """The head's value against the base's, on equal axes."""
    axis = Axis.of([value for point in series.points for value in (point.base, point.head)])
    ends = 10**axis.low, 10**axis.high
    return _plot(series, axis, axis, [point.head for point in series.points], _line(axis, axis, ends, ends))


def ratios(series: Series) -> Plot:
    """Head/base against the base's value. It shows a growth that is too small to leave the diagonal."""
    heights, allowed = [point.head / point.base for point in series.points], 1 + series.allowed
    # A wrong result is so far off that it would flatten the cases that block inside the bound.
    grown = [point.head / point.base for point in series.points if point.mark == BLOCKS]
    reach = min(max([*grown, _LEAST_RATIO]), _MOST_RATIO**0.5) ** 2 if grown else _MOST_RATIO
    x = Axis.of([point.base for point in series.points])
    low, high = max(min(heights), 1 / reach), min(max(heights), reach)
    y = Axis.around(min(low, 1 / _LEAST_RATIO), max(high, _LEAST_RATIO, min(allowed, _MOST_RATIO)))
    ends = 10**x.low, 10**x.high
    plot = _plot(series, x, y, heights, _line(x, y, ends, (1, 1)))
    if y.high - y.low < 0.35:
        step = 0.05 if y.high - y.low < 0.13 else 0.1 if y.high - y.low < 0.25 else 0.2
        ticks = filter(y.holds, (1 + step * count for count in range(-4, 12)))
        plot = plot._replace(y_ticks=[(_y(y, tick), f"{tick:g}") for tick in ticks])
    return plot._replace(allowed=_line(x, y, ends, (allowed, allowed)) if y.holds(allowed) else "")


def _plot(series: Series, x: Axis, y: Axis, heights: Sequence[float], equal: str) -> Plot:
    places: dict[str, list[tuple[float, float]]] = {mark: [] for mark in SHAPES}
    at_edge = 0
    for point, height in zip(series.points, heights, strict=True):
        places[point.mark].append((_x(x, point.base), _y(y, height)))
        at_edge += not (x.holds(point.base) and y.holds(height))
    marks = {
        mark: "".join(f"M{left:g} {top:g}{SHAPES[mark]}" for left, top in _thinned(each))
        for mark, each in places.items()
        if each
    }
    x_ticks = [(_x(x, tick), x.label(tick)) for tick in x.ticks()]
    return Plot(x_ticks, [(_y(y, tick), y.label(tick)) for tick in y.ticks()], equal, "", marks, at_edge)


def _thinned(places: Sequence[tuple[float, float]]) -> Sequence[tuple[float, float]]:
    """One for each square of a grid, which is as fine as the limit allows. So no outlier is lost."""
    size = 1.0
    while True:
        places = list({(left // size, top // size): (left, top) for left, top in places}.values())
        if len(places) <= _MOST_MARKS:
            return places
        size *= 1.5


def _line(x: Axis, y: Axis, xs: tuple[float, float], ys: tuple[float, float]) -> str:
    return f"M{_x(x, xs[0])} {_y(y, ys[0])}L{_x(x, xs[1])} {_y(y, ys[1])}"


def _x(axis: Axis, value: float) -> float:
    return round(LEFT + WIDTH * axis.share(value), 1)


def _y(axis: Axis, value: float) -> float:
    return round(TOP + HEIGHT * (1 - axis.share(value)), 1)
