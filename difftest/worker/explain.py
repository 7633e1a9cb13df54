"""From a failed trial to the words and the cause that are stored."""

from dataclasses import dataclass, replace

from ..adapter.call import Call, Outputs
from ..adapter.function import Implementation
from ..case.features import SPARES
from ..case.model import Case
from ..diagnosis.diagnose import diagnose
from ..inputs.problem import Problem
from ..oracle.checks import Verdict, as_bits
from ..oracle.examiner import Examiner
from ..results.records import Result
from .monitor import Monitor
from .trial import Trial, run_trial


@dataclass
class Failure:
    impl: Implementation
    case: Case
    problem: Problem
    examiner: Examiner
    monitor: Monitor

    def explain(self, result: Result, trial: Trial, verdict: Verdict, call: Call) -> None:
        """A broken contract comes first, since it may be why the numbers are wrong."""
        found = list(trial.breaches)
        if verdict.failures and trial.outputs:
            outputs = call.natural(trial.outputs)
            if self.examiner.lost_nan(outputs["out"]):
                found.append(("nan_lost", ""))
            elif not found and (leak := self._leak(outputs)):
                found.append(("spare_rows", leak))
            dense = not (self.case.packed or self.case.page_size or self.case.dtype == "fp8")
            strided = [call.buffers[name].tensor.detach() for name in "qkv" if dense and name in call.buffers]
            clean = self.examiner.unspoiled(outputs)
            diagnosis = diagnose(
                self.problem, self.examiner, verdict, clean, self.impl.declared, strided, explain=not found
            )
            found += [(diagnosis.cause, line) for line in diagnosis.lines]
            result.error_map = diagnosis.error_map
        result.status, result.cause = "fail", found[0][0] if found else "form"
        result.diagnosis = "\n".join([*(text for _, text in found if text), *verdict.failures.values()])
        result.failed_checks = ["contract"] * bool(trial.breaches) + list(verdict.failures)

    def _leak(self, outputs: Outputs) -> str | None:
        """Call it again with zeros in the spare rows. If that changes anything, it reads them."""
        case = self.case
        if not case.cached or case.spare == "zeros":
            return None
        call = Call(self.impl, replace(case, spare="zeros"), self.problem)
        if not (other := call.natural(run_trial(call, self.monitor).outputs)):
            return None
        holders = [name for name, kind in zip("KV", SPARES[case.spare], strict=True) if kind != "zeros"]
        what = f"{'a NaN' if 'nan' in case.spare else 'a value'} in the spare rows of {' or '.join(holders)}"
        if not self.examiner(other).failures:
            return f"unused memory leaks in: {what} reaches the result, which is right when they hold zeros"
        if self.impl.declared.deterministic and (as_bits(other["out"]) != as_bits(outputs["out"])).any():
            return (
                f"keys outside the sequence count: {what} changes the output, which is also wrong with zeros"
            )
        return None
