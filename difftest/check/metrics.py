"""A result's `digest` and `metrics`: the distance of each output from the reference."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..adapter.call import Call, Outputs
from ..adapter.declaration import GRADIENTS, Declaration
from ..oracle.fused.oracle import Oracle
from ..oracle.fused.passes import queue_digest, queue_distance
from ..results.failures import OF_EACH_ROW
from ..results.records import Result
from ..transfer import Reads

Pairs = dict[str, tuple[Tensor, Tensor]]  # an output and its reference, by the prefix of their metrics


class Measures:
    """A result's digest and metrics, queued on the device. With no `peers`, it gets only a digest."""

    def __init__(
        self,
        reads: Reads,
        call: Call,
        own: Outputs,
        checker_for: Callable[..., Oracle],
        peers: Outputs | None,
        failed: bool,
    ) -> None:
        """`own` are the outputs as the kernel returned them."""
        declared, checker = call.declared, checker_for(call.declared)
        self._own, self._reference, self.outputs = own, checker.fused, call.natural(own)
        steady = (x for name, x in own.items() if not declared.may_vary(name))
        self._digest = queue_digest(reads, steady) if own and declared.deterministic else None
        self.out, self._metrics = None, None  # The first has right values wherever an input's NaN may spread.
        if own and peers is not None:
            self.out = checker.without_nan_spread(self.outputs)["out"]
            outputs = self.outputs | {"out": self.out}
            self._metrics = _queue_metrics(reads, outputs, declared, checker_for, peers, failed)

    def are_of(self, own: Outputs, checker: Oracle) -> bool:
        """Whether they are of these outputs, and of the reference that settled the verdict."""
        return own is self._own and checker.fused is self._reference

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._own.values(), *self.outputs.values(), *([] if self.out is None else [self.out])]

    def fill(self, result: Result) -> None:
        result.digest = self._digest() if self._digest else ""
        if self._metrics:
            self._metrics(result)


def _queue_metrics(
    reads: Reads,
    outputs: Outputs,
    declared: Declaration,
    checker_for: Callable[..., Oracle],
    peers: Outputs,
    failed: bool,
) -> Callable[[Result], None]:
    """Returns a function that gives a result its metrics, and its differences from other kernels' outputs."""
    checker = checker_for(declared)
    pairs = {"": (outputs["out"], checker.right())}
    for name in filter(outputs.__contains__, ("dq", "dk", "dv")):
        pairs[f"{name}_"] = outputs[name], checker.right(name)
    exact = _exact_pairs(outputs, declared, checker_for)
    may_overflow = not declared.normalized and outputs["out"].dtype == torch.float16
    counts = _set_aside_nonfinite(exact) if failed or may_overflow else {}
    pairs |= exact
    # For most kernels the two references are one tensor, which is then read once.
    unique = {tuple(map(id, pair)): pair for pair in pairs.values()}
    distances = {key: queue_distance(reads, *pair) for key, pair in unique.items()}
    differences = {name: queue_distance(reads, outputs["out"], theirs) for name, theirs in peers.items()}

    def fill(result: Result) -> None:
        measured = {key: later() for key, later in distances.items()}
        for prefix, pair in pairs.items():
            figures = measured[tuple(map(id, pair))]
            result.metrics |= {prefix + key: x for key, x in figures.items() if key != "cosine" or not prefix}
        result.metrics |= counts
        result.differences = {name: dict(later()) for name, later in differences.items()}

    return fill


def _exact_pairs(outputs: Outputs, declared: Declaration, checker_for: Callable[..., Oracle]) -> Pairs:
    """Pairs each output with a reference that no declaration moves, so that two revisions can be compared."""
    plain = replace(declared, numerics=frozenset())
    checker = checker_for(plain, plain_q=True)
    if checker is not checker_for(declared):
        checker.confirm()
    right = checker.right()
    pairs = {"exact_": (outputs["out"], right)}
    if declared.numerics or checker is not checker_for(plain):
        pairs["numerics_"] = checker_for(declared).right(), right
    if not declared.normalized:
        # The error is scaled by what normalises each row of the reference.
        normal = checker_for(replace(plain, normalized=True), plain_q=True).right()
        scale = normal.abs().amax(-1, keepdim=True) / right.abs().amax(-1, keepdim=True)
        scale.nan_to_num_(nan=1.0, posinf=1.0)
        pairs = {prefix: (normal + (x - right) * scale, normal) for prefix, (x, _) in pairs.items()}
    clean = checker_for(declared).without_nan_spread(outputs)
    for name in filter(clean.__contains__, OF_EACH_ROW):
        got, exact = clean[name], checker.right(name)
        # Relative beyond 1, since fp32 holds a large LSE less finely. A row with no key has -inf.
        error = torch.where(got == exact, 0.0, (got - exact) / exact.abs().clamp(1, 1e300))
        pairs[f"{name}_exact_"] = error, torch.zeros_like(error)
    for name in filter(outputs.__contains__, GRADIENTS):
        pairs[f"{name}_exact_"] = outputs[name], checker.right(name)
    return pairs


def _set_aside_nonfinite(pairs: Pairs) -> dict[str, int]:
    """Counts each output's NaNs and infinities, and replaces them in `pairs` so that other errors show."""
    counts = {}
    for prefix, (got, right) in pairs.items():
        if count := int((broken := ~got.isfinite()).sum()):
            counts[f"{prefix.removesuffix('exact_')}nonfinite"] = count
            pairs[prefix] = torch.where(broken, right, got), right
    return counts
