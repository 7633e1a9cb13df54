"""A result as a terminal and a notebook show it."""

from html import escape

from ..results.records import Result
from ..text import printable

_FIGURE = """{text}<figure>
<svg viewBox="0 0 {x} {y}" width="480" height="240" preserveAspectRatio="none" shape-rendering="crispEdges"
role="img">{cells}</svg>
<figcaption>Error/bound of the {of}, worst of all heads: {rows} rows down, {columns} columns across.
Green is within the bound, darker is further beyond it, and purple is NaN.</figcaption></figure>"""
# By the digits of an error map: within the bound, then further and further beyond it, then NaN.
_COLOURS = ("#e3efe3", *(f"hsl({48 - 7 * n}, 90%, {76 - 6 * n}%)" for n in range(8)), "#6b3fa0")


class ShownResult(Result):
    def __repr__(self) -> str:
        ratios = ", ".join(f"{check} {ratio:.2g}" for check, ratio in self.ratios.items())
        title = f"{self.status.upper()} {self.impl} on {self.case}" + f" ({self.mode})" * bool(self.mode)
        lines = [title, self.diagnosis, self.reason, ratios and f"error/bound: {ratios}"]
        return printable("\n".join(filter(None, lines)), lines=True)

    def _repr_html_(self) -> str:
        text = f"<pre>{escape(repr(self))}</pre>"
        if not (picture := self.error_map):
            return text
        grid, (_, _, rows, columns) = picture["grid"], picture["shape"]
        cells = "".join(
            f'<rect x="{x}" y="{y}" width="1" height="1" fill="{_COLOURS[int(digit)]}"/>'
            for y, line in enumerate(grid)
            for x, digit in enumerate(line)
        )
        return _FIGURE.format(
            text=text, cells=cells, x=len(grid[0]), y=len(grid), of=picture["of"], rows=rows, columns=columns
        )
