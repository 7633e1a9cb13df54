"""The pass rule by the fused kernels. It queues its work, and is read later."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.problem import Problem
from ...results.failures import OF_EACH_ROW
from ...transfer import Later, Reads
from ..checks import bias_bound, noise_bound
from ..exact import all_blind_spots, gradient_names
from ..gradients import Gradients, bias_lines, compute_gradients, plain_sums
from .gradients import FusedSums
from .launch import Kernels, grid
from .reference import Bounds, compute_bounds
from .structures import CHECKED, CLEAR, DTYPES, FLAGS

_COLUMNS = {"lse": "returned_lse", "max_logits": "row_max"}
# The squares behind a smaller gradient's bound may have underflowed.
_LEAST_GRADIENT = 1e-12


class Ratios(NamedTuple):
    """The worst error/bound of each check, and two maxima that also count checks which are not reported."""

    reported: dict[str, float]
    worst: float
    worst_possible: float  # given the reference's own error


class _Checked(NamedTuple):
    """The results of `check` in compare.cu, over all its blocks."""

    most: dict[str, float]
    total: dict[str, float]

    def element(self, column: str = "element") -> float:
        return math.inf if self.most["malformed"] else self.most[column]

    def bias(self, samples: float, *columns: str) -> float:
        if not (samples and self.total["averaged"]):
            return 0.0
        return (
            _largest(*(abs(self.total[name]) for name in columns))
            / self.total["averaged"]
            / bias_bound(int(samples))
        )


def _largest(*ratios: float) -> float:
    return math.inf if any(map(math.isnan, ratios)) else max(ratios)


class FusedCheck:
    def __init__(
        self,
        kernels: Kernels,
        problem: Problem,
        numerics: frozenset[str],
        normalized: bool,
        tile_n: int,
        split: bool,
    ) -> None:
        self._kernels, self._problem, self._numerics = kernels, problem, numerics
        self.bounds = compute_bounds(kernels, problem, numerics, normalized, tile_n, split)
        self._flags: int | None = None
        self._zeros: dict[str, Later] = {}

    def has(self, *names: str) -> bool:
        """Whether some row has each of these flags. It waits, unless a check has been read."""
        self._flags = flags = int(self.bounds.tally[0]) if self._flags is None else self._flags
        return all(flags & FLAGS[name] for name in names)

    def right(self, name: str) -> Tensor:
        """The right values of an output, in its shape."""
        if name in OF_EACH_ROW:
            return self.bounds.of_rows(_COLUMNS[name])[..., 0]
        return self.bounds.out if name == "out" else self.gradients[name].out

    @cached_property
    def gradients(self) -> dict[str, Bounds]:
        problem, sums = self._problem, FusedSums(self._kernels, self.bounds)
        # Pieces of bf16 are too coarse for a gradient in fp32.
        found = compute_gradients(
            problem, self.bounds, self._numerics, plain_sums if problem.q.itemsize > 2 else sums
        )
        if problem.k is problem.v and sums.own_errors:
            sums.own_errors["dk"] += sums.own_errors["dv"]
        return {
            name: self._gradient_bounds(name, found, sums.own_errors.get(name)) for name in found.expected
        }

    def _gradient_bounds(self, name: str, gradients: Gradients, own_error: Tensor | None) -> Bounds:
        exact, bound = gradients.expected[name]
        deviation, flags = bound, self.bounds.flags.new_zeros(1)
        if name != "dsinks":
            rows = (self.bounds.flags.bitwise_and(FLAGS[flag]) != 0 for flag in ("AVERAGED", "EMPTY"))
            deviation, flags = (
                gradients.deviations[name],
                bias_lines(name, exact, *rows).int() * FLAGS["AVERAGED"],
            )
        bound, deviation = (x.float().contiguous() for x in (bound, deviation))
        return Bounds(
            exact.contiguous(),
            bound,
            deviation,
            None,
            own_error,
            None,
            None,
            flags.contiguous(),
            self.bounds.tally,
        )

    def _queue(
        self, reads: Reads, right: Bounds, dtype: torch.dtype, outputs: list[Tensor | None], gain: float = 1.0
    ) -> Callable[[], _Checked]:
        """`outputs` are the values, or None for the right ones times `gain`, the LSE and the max logits."""
        (blocks, threads), width = grid(right.out.numel()), right.out.shape[-1]
        results = right.out.new_empty(blocks, len(CHECKED))
        out, *of_rows = (None if x is None else x.contiguous() for x in outputs)
        sizes = (DTYPES[dtype], right.out.numel() // width, width)
        self._kernels("check", blocks, threads, out, gain, *of_rows, *sizes, right.pointers, results)
        later = reads.later(results)

        def read() -> _Checked:
            found = _Checked(
                *(dict(zip(CHECKED, x.tolist(), strict=True)) for x in (later().max(0), later().sum(0)))
            )
            self._flags = int(found.most["flags"])
            return found

        return read

    def queue(self, reads: Reads, outputs: dict[str, Tensor]) -> Callable[[], Ratios]:
        forward = [outputs.get(name) for name in ("out", *OF_EACH_ROW)]
        of_output = self._queue(reads, self.bounds, self._problem.q.dtype, forward)
        of_gradients = {}
        for name in gradient_names(outputs):
            x, right = outputs[name], self.gradients[name]
            of_gradients[name] = self._queue(reads, right, x.dtype, [x, None, None])
            if name not in self._zeros:
                size = right.out.float().abs_()
                ratios = size / right.bound
                self._zeros[name] = reads.later(
                    torch.stack([x.max() for x in (size, ratios, ratios * (size > _LEAST_GRADIENT))])
                )

        def read() -> Ratios:
            reported, worst, possible = _forward_ratios(
                of_output(), [name for name in OF_EACH_ROW if name in outputs]
            )
            for name, later in of_gradients.items():
                found, width = later(), outputs[name].shape[-1]
                lines, distinct = found.total["averaged"] / width, found.most["distinct"]
                samples = min(distinct, lines) if name == "dq" else lines * bool(distinct)
                reported[name] = found.element()
                worst = _largest(worst, reported[name], found.bias(samples, "bias"))
                possible = _largest(
                    possible, found.element("most_element"), found.bias(samples, "least_bias", "most_bias")
                )
            return Ratios(reported, worst, possible)

        return read

    def ratios(self, out: Tensor | None, gain: float = 1.0) -> Ratios:
        """For `out`, or if it is None the reference times `gain`."""
        return _forward_ratios(
            self._queue(Reads(), self.bounds, self._problem.q.dtype, [out, None, None], gain)(), []
        )

    def blind_spots(self, names: list[str]) -> list[str] | None:
        """As `ExactOracle.blind_spots`, or None if it is too close to say."""
        blind = []
        for name in gradient_names(names):
            if name not in self._zeros:
                return None
            size, ratio, sure_ratio = self._zeros[name]()
            # Where a gradient cancels to 0, only the torch oracle can say what its own rounding leaves.
            if not (size > 2.0**-100 and (1e-3 < ratio <= CLEAR or sure_ratio >= 1 / CLEAR)):
                return None
            blind += [name] * bool(ratio <= 1)
        spots = self._forward_blind_spots
        return None if spots is None else all_blind_spots(spots, blind, len(gradient_names(names)))

    @cached_property
    def _forward_blind_spots(self) -> list[str] | None:
        if not self.has("NONZERO"):
            return []
        scaled = [("zeros", "ZEROS_FAIL", None, 0.0), ("10% too large", "GAIN_FAILS", None, 1.1)]
        cut = self.has("HAS_CUT", "CUT_DIFFERS")
        if self.has("HAS_CUT") and not cut and self.bounds.own_error is not None:
            return None
        last = [("last tile dropped", "CUT_FAILS", self.bounds.truncated, 1.0)] if cut else []
        found = {
            name: self.ratios(out, gain) for name, flag, out, gain in (*scaled, *last) if not self.has(flag)
        }
        if (
            (zeros := found.get("zeros"))
            and zeros.worst_possible > CLEAR
            and 2 * zeros.worst - zeros.worst_possible < 1 / CLEAR
        ):
            return None
        return [name for name, ratios in found.items() if ratios.worst <= 1]


def _forward_ratios(found: _Checked, of_rows: list[str]) -> Ratios:
    distinct = found.most["distinct"]
    reported = {"element": found.element()} | ({"bias": found.bias(distinct, "bias")} if distinct else {})
    reported |= {name: found.most[name] for name in of_rows}
    noise = (
        math.sqrt(found.total["squares"] / found.total["averaged"]) / noise_bound(int(distinct))
        if distinct
        else 0
    )
    possible = [found.element("most_element"), found.bias(distinct, "least_bias", "most_bias"), noise]
    possible += [found.most[f"most_{name}"] for name in of_rows]
    return Ratios(reported, _largest(*reported.values(), noise), _largest(*possible))
