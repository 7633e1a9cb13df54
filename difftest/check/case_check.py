"""The one sequence of calls and checks that gives a result."""

from bdb import BdbQuit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..adapter import facts
from ..adapter.call import Call, Outputs
from ..adapter.declaration import Declaration
from ..adapter.function import Implementation
from ..diagnosis.effort import Effort
from ..inputs.generate import generate
from ..inputs.problem import Problem
from ..oracle.checks import Verdict, as_bits
from ..oracle.fused.oracle import Oracle
from ..oracle.fused.passes import normal
from ..results.records import Result
from ..spec.case import Case
from ..toolchain.modes import COMPILED
from ..transfer import Reads
from .contract import CallResult, call_and_probe, synchronize
from .exceptions import Fitness, from_exception, hazard_failure, is_unsupported
from .explain import Explainer
from .invariance import invariances
from .memory import too_big
from .metrics import Measures
from .monitor import Monitor
from .poison import poison
from .queued import QueuedCalls
from .refusal import check_refusal
from .saved_tensors import save_tensors
from .server_call import make_call
from .timeline import Timeline, timeline_for


def check_case(
    load: Callable[[], Implementation],
    name: str,
    check: "CaseCheck",
    save_to: str | None = None,
    effort: Effort | None = None,
    queued: bool = False,
) -> tuple[Result, Fitness]:
    """The result of an implementation on a case, whatever it raises, but for a user's own interruption.

    If `queued`, it may not wait for the GPU between its calls and checks.
    """
    case, fitness, facts.current.backend, check.timeline = check.case, Fitness(), None, None
    try:
        impl = load()
        if reason := impl.declines(case):
            result = Result(case.id, name, "unsupported", reason=reason)
        elif impl.mode == COMPILED:
            from .compile_only import compile_case

            result = compile_case(case, name, impl, check.monitor)
        elif failure := too_big(case, check.device):
            result = Result(case.id, name, "unsupported", reason=str(failure), failures=[failure])
        else:
            result = check.check(name, impl, save_to, effort, queued=queued)
    except BaseException as error:
        if check.monitor.interactive and isinstance(error, KeyboardInterrupt | BdbQuit):
            raise
        stage = check.monitor.stage
        if check.timeline and (fault := check.timeline.fault()):
            # Any later launch may have been the one to notice it.
            error, stage = fault, stage if check.timeline.reached_a_call else "prepare"
        result, fitness = from_exception(error, case.id, name, check.device, stage)
        fitness.queued = check.timeline is not None
    result.backend = facts.current.backend
    return result, fitness


class CaseCheck:
    """A case's inputs and references, shared by the implementations that run it.

    Without `details`, a result has a status but no diagnosis or metrics.
    """

    def __init__(
        self,
        case: Case,
        device: torch.device,
        monitor: Monitor,
        details: bool = True,
        strict_hazards: bool = False,
    ) -> None:
        self.case, self.device, self.monitor, self._details = case, device, monitor, details
        self._strict_hazards = strict_hazards
        self.timeline: Timeline | None = None  # while calls are queued
        self._oracles: dict[tuple[object, ...], Oracle] = {}
        self._problems: dict[tuple[object, ...], Problem] = {}
        # Each kernel's output, with the key of its inputs. Only kernels with the same inputs are compared.
        self._outputs: dict[str, tuple[object, Tensor]] = {}

    def problem(self, declared: Declaration) -> Problem:
        conventions = declared.conventions(self.case)
        if conventions.key not in self._problems:
            self._problems[conventions.key] = generate(self.case, self.device, normal, conventions)
        return self._problems[conventions.key]

    def close(self) -> None:
        for _, out in self._outputs.values():
            poison(out)

    def check(
        self,
        name: str,
        impl: Implementation,
        save_to: str | None = None,
        effort: Effort | None = None,
        second_try: bool = False,
        queued: bool = False,
    ) -> Result:
        """Unless the kernel's failures share an `effort`, each gets a full search for its cause."""
        case, declared, effort = self.case, impl.declared, effort or Effort()
        effort.count_result()
        impl.take_hazards()  # Those of another case's diagnosis.
        call = make_call(impl, case, self.problem(declared))
        self.call_predecessor(impl)

        def check_numbers(outputs: Outputs) -> Verdict:
            return self.oracle(declared)(call.natural(outputs))

        measures, exposed = None, bool(self._oracles)  # Whether a reference was in memory while a kernel ran
        self.timeline = timeline_for(call, case) if queued else None
        if self.timeline:
            called, verdict, measures = self._run_queued(impl, call, self.timeline)
            self.timeline = None
        else:
            synchronize(self.device)
            called = call_and_probe(
                call, self.monitor, case.repeats, lambda outputs: not check_numbers(outputs).failures
            )
            exposed = bool(self._oracles)
            verdict = Verdict({"form": called.form}) if called.form else check_numbers(called.outputs)
        if verdict.failures and called.outputs and self._details:
            # An earlier kernel's stray write may have hit the inputs or the reference.
            intact = self._renew(declared, exposed)
            if not intact and not second_try:
                return self.check(name, impl, save_to, effort, second_try=True)
            verdict = check_numbers(called.outputs) if exposed or not intact else verdict

        problem, oracle = self.problem(declared), self.oracle(declared)
        is_current = measures and measures.are_of(called.outputs, oracle)
        outputs = measures.outputs if measures and is_current else call.natural(called.outputs)
        result = Result(case.id, name, "pass", ratios=dict(verdict.ratios), undisturbed=called.undisturbed)
        if not (verdict.failures or called.violations):
            result.unchecked = self._check_invariances(impl, outputs, called)
            called.violations += check_refusal(impl, case, problem, self.monitor)
        hazards = impl.take_hazards()
        failing = [x for x in hazards if x.is_error or self._strict_hazards]
        called.violations[:0] = map(hazard_failure, failing)
        result.warnings = [hazard_failure(x) for x in hazards if x not in failing]

        if failed := bool(called.violations or verdict.failures):
            result.status = "fail"
            self._explain(result, impl, call, called, verdict, effort, save_to)
        if failed or not (measures and is_current):
            oracle.confirm()
            measures = self._queue_measures(Reads(), call, called.outputs, failed)
        measures.fill(result)
        self._keep_for_peers(name, declared, measures, outputs)
        if failed:
            return result
        result.blind_spots = oracle.blind_spots(list(outputs))
        if "zeros" in result.blind_spots:
            result.status, result.reason = "inconclusive", "an output of zeros would pass too"
        if result.unchecked and (case.batch_invariant or case.lse_invariant):
            return Result(case.id, name, "unsupported", reason=result.unchecked[0])
        return result

    def _explain(
        self,
        result: Result,
        impl: Implementation,
        call: Call,
        called: CallResult,
        verdict: Verdict,
        effort: Effort,
        save_to: str | None,
    ) -> None:
        case, problem, oracle = self.case, self.problem(impl.declared), self.oracle(impl.declared)
        if self._details:
            backend = facts.current.backend  # The diagnosis may call another kernel.
            Explainer(impl, case, problem, oracle.exact, self.monitor, effort).explain(
                result, called, verdict, call
            )
            facts.current.backend = backend
        if save_to:
            # The kernel may have written to its inputs, so they are made again.
            try:
                save_tensors(Path(save_to), Call(impl, case, problem), called.outputs, oracle.exact)
                result.tensors = save_to
            except OSError as error:
                result.diagnosis += f"\nits tensors could not be saved: {error}"

    def _run_queued(
        self, impl: Implementation, call: Call, timeline: Timeline
    ) -> tuple[CallResult, Verdict, Measures | None]:
        """Queue the calls and all that a pass needs, and only then wait."""
        reads = Reads()
        calls = QueuedCalls(call, self.monitor, timeline, reads, self.case.repeats)
        oracle = self.oracle(impl.declared)
        checks = [oracle.queue(reads, call.natural(outputs)) for outputs in calls.outputs]
        measures = None
        if calls.outputs and oracle.fused:
            measures = self._queue_measures(reads, call, calls.outputs[-1], failed=False)
        called = calls.finish()
        verdict = Verdict({"form": called.form} if called.form else {})
        # Of outputs that may vary, the first wrong ones are reported.
        for called.outputs, check in zip(calls.outputs, checks, strict=False):
            if (verdict := check()).failures:
                break
        for x in {x for each in calls.copies for x in each.values()} - set(called.outputs.values()):
            poison(x)
        return called, verdict, measures

    def _check_invariances(self, impl: Implementation, outputs: Outputs, called: CallResult) -> list[str]:
        """Add any violations to `called`. Returns the reason if a call that they need is unsupported."""
        try:
            called.violations += invariances(
                impl, self.case, self.problem(impl.declared), outputs, self.monitor
            )
        except NotImplementedError as error:
            if not is_unsupported(error):
                raise
            self.monitor.enter("judge")
            return [f"it declines the call to compare with: {str(error).strip()[:300]}"]
        return []

    def oracle(self, declared: Declaration, plain_q: bool = False) -> Oracle:
        """With `plain_q`, the reference takes Q as the kernel gets it, whatever its `q_format`."""
        problem, options = self.problem(declared), (declared.numerics, declared.normalized, declared.tile_n)
        if plain_q := plain_q and problem.quantized_q is not None:
            problem = replace(problem, quantized_q=None)
        if (key := (declared.conventions(self.case).key, plain_q, *options)) not in self._oracles:
            self._oracles[key] = Oracle(problem, *options)
        return self._oracles[key]

    def _renew(self, declared: Declaration, references_too: bool) -> bool:
        """Make the inputs again, and return whether they were intact. If not, forget the references."""
        old = self.problem(declared).tensors
        self._problems.clear()
        new = self.problem(declared).tensors
        intact = all(torch.equal(as_bits(x), as_bits(old[name])) for name, x in new.items())
        if references_too or not intact:
            self._oracles.clear()
        return intact

    def call_predecessor(self, impl: Implementation) -> None:
        before = self.case._predecessor()
        if before is None or impl.declines(before):
            return
        try:
            called = call_and_probe(
                Call(impl, before, impl.problem(before, self.device, normal)), self.monitor
            )
        except NotImplementedError as error:
            if not is_unsupported(error):
                raise
            self.monitor.enter("prepare")
            return
        for x in called.outputs.values():
            poison(x)

    def _queue_measures(self, reads: Reads, call: Call, own: Outputs, failed: bool) -> Measures:
        declared, peers = call.declared, None
        if self._details:
            inputs = declared.conventions(self.case).inputs_key
            peers = {
                name: x for name, (key, x) in self._outputs.items() if key == inputs and declared.normalized
            }
        return Measures(reads, call, own, self.oracle, peers, failed)

    def _keep_for_peers(self, name: str, declared: Declaration, measures: Measures, outputs: Outputs) -> None:
        """Keep its output for later kernels to be compared with, and poison the rest."""
        if measures.out is not None and declared.normalized:
            self._outputs[name] = declared.conventions(self.case).inputs_key, measures.out
        for x in {*measures.tensors, *outputs.values()} - {out for _, out in self._outputs.values()}:
            poison(x)
