"""One case in a worker: its inputs and references, shared by the implementations that run it."""

import hashlib

import torch
from torch import Tensor

from ..adapter.call import Call, Outputs
from ..adapter.declaration import Declaration
from ..adapter.function import Implementation
from ..case.model import Case
from ..inputs.problem import generate
from ..oracle.checks import Verdict, as_bits, distance
from ..oracle.examiner import Examiner
from ..results.records import Result
from .explain import Failure
from .invariance import invariances
from .monitor import Monitor
from .poison import poison
from .refusal import unrefused
from .trial import Trial, run_trial, synchronize


def _digest(outputs: list[Tensor]) -> str:
    state = hashlib.sha256()
    for x in outputs:
        state.update(as_bits(x).contiguous().cpu().numpy().data)
    return state.hexdigest()[:16]


class Bench:
    def __init__(self, case: Case, device: torch.device, monitor: Monitor) -> None:
        self.case, self._device, self._monitor = case, device, monitor
        self._problem = generate(case, device)
        self._examiners: dict[tuple[object, ...], Examiner] = {}
        self._outputs: dict[str, Tensor] = {}

    def close(self) -> None:
        for out in self._outputs.values():
            poison(out)

    def check(self, name: str, impl: Implementation, second_try: bool = False) -> Result:
        case, declared = self.case, impl.declared
        self._examiner(declared)
        call = Call(impl, case, self._problem)
        self._call_predecessor(impl)

        def judged(outputs: Outputs) -> Verdict:
            return self._examiner(declared)(call.natural(outputs))

        synchronize(self._device)
        trial = run_trial(call, self._monitor, case.repeats, lambda outputs: not judged(outputs).failures)
        verdict = Verdict({"form": trial.form}) if trial.form else judged(trial.outputs)
        if verdict.failures and trial.outputs:
            # An earlier kernel's stray write may have hit the inputs or the reference.
            if not self._renew() and not second_try:
                return self.check(name, impl, second_try=True)
            verdict = judged(trial.outputs)

        outputs, examiner = call.natural(trial.outputs), self._examiner(declared)
        if not (verdict.failures or trial.breaches):
            trial.breaches += invariances(impl, case, self._problem, outputs, self._monitor)
            trial.breaches += unrefused(impl, case, self._problem, self._monitor)

        result = Result(case.id, name, "pass", ratios=dict(verdict.ratios))
        if outputs and declared.deterministic:
            result.digest = _digest([x for key, x in trial.outputs.items() if not declared.may_vary(key)])
        if trial.breaches or verdict.failures:
            self._explain(result, trial, verdict, call, impl)
        if outputs:
            self._measure(result, examiner.unspoiled(outputs)["out"].clone(), declared)
        for x in (*trial.outputs.values(), *outputs.values()):
            poison(x)
        if result.status == "fail":
            return result
        result.blind_spots = examiner.blind_spots(list(outputs))
        if "zeros" in result.blind_spots:
            result.status, result.reason = "inconclusive", "an output of zeros would pass too"
        return result

    def _explain(
        self, result: Result, trial: Trial, verdict: Verdict, call: Call, impl: Implementation
    ) -> None:
        failure = Failure(impl, self.case, self._problem, self._examiner(impl.declared), self._monitor)
        self._monitor.enter("diagnose")
        failure.explain(result, trial, verdict, call)
        self._monitor.enter("judge")

    def _examiner(self, declared: Declaration) -> Examiner:
        key = (declared.numerics, declared.normalized, declared.tile_n)
        if key not in self._examiners:
            self._examiners[key] = Examiner(self._problem, *key)
        return self._examiners[key]

    def _renew(self) -> bool:
        """Make the inputs again and forget the references. Returns whether the inputs were intact."""
        old, self._problem = self._problem.tensors, generate(self.case, self._device)
        self._examiners.clear()
        return all(torch.equal(as_bits(x), as_bits(old[name])) for name, x in self._problem.tensors.items())

    def _call_predecessor(self, impl: Implementation) -> None:
        before = self.case._predecessor()
        if before is None or impl.declines(before):
            return
        try:
            trial = run_trial(Call(impl, before, generate(before, self._device)), self._monitor)
        except NotImplementedError:
            return
        for x in trial.outputs.values():
            poison(x)

    def _measure(self, result: Result, out: Tensor, declared: Declaration) -> None:
        result.metrics = dict(distance(out, self._examiner(declared).judge.reference.out))
        if declared.normalized:
            result.differences = {
                other: dict(distance(out, theirs)) for other, theirs in self._outputs.items()
            }
            self._outputs[result.impl] = out
        else:
            poison(out)
