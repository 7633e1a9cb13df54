"""One case in a worker: its inputs and references, shared by the implementations that run it."""

import hashlib

import psutil
import torch
from torch import Tensor

from ..adapter.declaration import Declaration
from ..adapter.function import Call, Implementation
from ..case.model import Case
from ..diagnosis.diagnose import diagnose
from ..inputs.problem import generate
from ..oracle.checks import Judge, Verdict, as_bits, distance
from ..oracle.reference import compute_reference
from ..results.records import Result
from .invariance import invariances
from .monitor import Monitor
from .poison import poison
from .trial import Outputs, Trial, run_trial, synchronize


def too_big(case: Case, device: torch.device) -> str | None:
    """The reason why this machine cannot check the case, if it can't."""
    rows, keys = case.batch * case.heads_q * case.seqlen_q, case.batch * case.heads_kv * case.seqlen_k
    widths = case.head_dim + case.head_dim_v
    # Bytes for each element of the inputs and their copies, of one KV head in float64, and of the output.
    need = (
        12 * (rows * case.head_dim + keys * widths)
        + 24 * case.seqlen_k * widths
        + 80 * rows * case.head_dim_v
    )
    have = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    return (
        f"checking it needs about {need / 2**30:,.0f} GiB, and {device} has {have / 2**30:.0f}"
        if need > have
        else None
    )


def _digest(outputs: Outputs) -> str:
    state = hashlib.sha256()
    for x in outputs:
        state.update(as_bits(x).contiguous().cpu().numpy().data)
    return state.hexdigest()[:16]


class Bench:
    def __init__(self, case: Case, device: torch.device, monitor: Monitor) -> None:
        self.case, self._device, self._monitor = case, device, monitor
        self._problem = generate(case, device)
        self._judges: dict[tuple[object, ...], Judge] = {}
        self._outputs: dict[str, Tensor] = {}

    def close(self) -> None:
        for out in self._outputs.values():
            poison(out)

    def check(self, name: str, impl: Implementation, second_try: bool = False) -> Result:
        declared = impl.declared
        self._judge(declared)
        call = Call(impl, self.case, self._problem)
        self._call_predecessor(impl)

        def judged(outputs: Outputs) -> Verdict:
            return self._judge(declared)(outputs[0], *map(call.natural, outputs[1:]))

        accept = None if declared.deterministic else lambda outputs: not judged(outputs).failures
        synchronize(self._device)
        trial = run_trial(call, self._problem, self.case.repeats, self._monitor, accept)
        verdict = Verdict({"form": trial.form}) if trial.form else judged(trial.outputs)
        if verdict.failures and trial.outputs:
            # An earlier kernel's stray write may have hit the inputs or the reference.
            if not self._renew() and not second_try:
                return self.check(name, impl, second_try=True)
            verdict = judged(trial.outputs)

        if not (verdict.failures or trial.breaches):
            trial.breaches += invariances(impl, self.case, self._problem, trial.outputs, self._monitor)

        result = Result(self.case.id, name, "pass", ratios=dict(verdict.ratios))
        if trial.outputs and declared.deterministic:
            result.digest = _digest(trial.outputs)
        judge = self._judge(declared)
        if trial.breaches or verdict.failures:
            self._explain(result, trial, verdict, call, declared)
        if trial.outputs:
            self._measure(result, trial.outputs[0], judge, declared)
        for lse in trial.outputs[1:]:
            poison(lse)
        if result.status == "fail":
            return result
        result.blind_spots = judge.blind_spots
        if "zeros" in result.blind_spots:
            result.status, result.reason = "inconclusive", "an output of zeros would pass too"
        return result

    def _explain(
        self, result: Result, trial: Trial, verdict: Verdict, call: Call, declared: Declaration
    ) -> None:
        """A broken contract comes first, since it may be why the numbers are wrong."""
        causes, lines = [cause for cause, _ in trial.breaches], [text for _, text in trial.breaches]
        if verdict.failures and trial.outputs:
            out, lse = trial.outputs[0], call.natural(trial.outputs[1]) if trial.outputs[1:] else None
            strided = [guarded.tensor for guarded in call.inputs if guarded.name != "sinks"]
            found = diagnose(
                self._problem, self._judge(declared), verdict, out, lse, declared, strided, explain=not causes
            )
            causes, lines, result.error_map = [*causes, found.cause], lines + found.lines, found.error_map
        result.status, result.cause = "fail", causes[0] if causes else "form"
        result.diagnosis = "\n".join([*lines, *verdict.failures.values()])
        result.failed_checks = ["contract"] * bool(trial.breaches) + list(verdict.failures)

    def _judge(self, declared: Declaration) -> Judge:
        key = (declared.numerics, declared.normalized, declared.tile_n)
        if key not in self._judges:
            self._judges[key] = Judge(compute_reference(self._problem, *key), self._problem.q.dtype)
        return self._judges[key]

    def _renew(self) -> bool:
        """Make the inputs again and forget the references. Returns whether the inputs were intact."""
        old, self._problem = self._problem, generate(self.case, self._device)
        self._judges.clear()
        pairs = ((getattr(old, name), getattr(self._problem, name)) for name in ("q", "k", "v", "sinks"))
        return all(torch.equal(as_bits(a), as_bits(b)) for a, b in pairs if a is not None)

    def _call_predecessor(self, impl: Implementation) -> None:
        before = self.case._predecessor()
        if before is None or impl.declines(before):
            return
        problem = generate(before, self._device)
        try:
            trial = run_trial(Call(impl, before, problem), problem, 1, self._monitor, None)
        except NotImplementedError:
            return
        for x in trial.outputs:
            poison(x)

    def _measure(self, result: Result, out: Tensor, judge: Judge, declared: Declaration) -> None:
        result.metrics = dict(distance(out, judge.reference.out))
        if declared.normalized:
            result.differences = {
                other: dict(distance(out, theirs)) for other, theirs in self._outputs.items()
            }
            self._outputs[result.impl] = out
        else:
            poison(out)
