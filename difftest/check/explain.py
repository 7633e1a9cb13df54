"""Fills in a failed result's diagnosis, cause and error map."""

from bdb import BdbQuit
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from ..adapter.call import Call, Outputs
from ..adapter.function import Implementation
from ..diagnosis.context import Context
from ..diagnosis.declarable import EMPTY_ROWS_HINT, hint, only_empty_rows
from ..diagnosis.diagnose import UNEXPLAINED, Diagnosis, diagnose
from ..diagnosis.effort import Effort
from ..inputs.formats import parts_of
from ..inputs.problem import Problem
from ..oracle.checks import Verdict, as_bits
from ..oracle.exact import ExactOracle
from ..results.failures import Code
from ..results.records import ErrorMap, Result
from ..spec.case import Case
from ..spec.features import SPARES
from .contract import CallResult, call_and_probe
from .monitor import Monitor

# The cause that is stored for a breach of the contract, where that is not its code.
_CAUSES: dict[str, str] = {
    **dict.fromkeys((Code.INPUT_CHANGED, Code.GUARD_WRITTEN, Code.OVERRUN), "stray_write"),
    Code.NONDETERMINISTIC: "race",
    Code.REPEAT_MALFORMED: "form",
}
_AS_A_SERVER = {
    "buffers": (
        "stale_plan",
        "a stale plan: it keeps something from an earlier call with other values in the same buffers, "
        "and is right in new ones",
    ),
    "graph": (
        "stale_plan",
        "a stale plan: the CUDA graph keeps something from the values that it was captured with, or "
        "lacks work that went to another stream. A plain call is right",
    ),
    "stream": (
        "wrong_stream",
        "some of its work is not ordered with the current stream: it is wrong on a side stream, "
        "and right on the default one",
    ),
}


def _packed(call: Call, case: Case) -> dict[str, Any]:
    """What a cache format's `pack` returned, by keyword."""
    given = {"k": call.given.k, "v": call.given.v} | call.given.keywords
    return {
        name: given[name] for name in ("k", "v", "extra_k", "extra_v") if case.kv_format and name in given
    }


@dataclass
class Explainer:
    impl: Implementation
    case: Case
    problem: Problem
    oracle: ExactOracle
    monitor: Monitor
    effort: Effort

    def explain(self, result: Result, called: CallResult, verdict: Verdict, call: Call) -> None:
        """A broken contract comes first, since it may be why the numbers are wrong."""
        found = [
            (str(x.data.get("invariance") or _CAUSES.get(x.code, x.code)), str(x)) for x in called.violations
        ]
        # The emulation goes on past a hazard, so wrong numbers may have another cause.
        hazards = [line for line in found if line[0] == Code.PROTOCOL]
        found = found[len(hazards) :]
        if found or verdict.failures:
            found = self._only_as_a_server() + found
        else:
            hazards.append((str(Code.PROTOCOL), "apart from these hazards, it passes: its numbers are right"))
        if verdict.failures and called.outputs:
            outputs = call.natural(called.outputs)
            if lost := self.oracle.lost_nan(outputs["out"]):
                found.append(("nan_lost", ""))
            elif not found:
                found += self._offset_wraps() or self._rounds_unpacked(outputs) or self._leak(outputs)
            diagnosis = self._diagnose(call, verdict, outputs, explain=not found)
            if called.violations and only_empty_rows(self.oracle, outputs):
                found.append(("empty_rows", f"only rows that see no key are wrong: {EMPTY_ROWS_HINT}"))
            # The verdict already says where a NaN is lost.
            found += [(diagnosis.cause, line) for line in diagnosis.lines if not lost]
            result.error_map = cast(ErrorMap, diagnosis.error_map)
        if called.form and called.form.code == Code.WRONG_RETURN and called.form.data["count"] == 3:
            found.append(("form", "if the third value is each row's largest logit, declare max_logits=True"))
        if called.form and (called.form.tensor, called.form.data.get("got")) == (
            "lse",
            str(self.problem.q.dtype),
        ):
            advice = hint(sorted(self.impl.declared.numerics | {"round_lse"}))
            found.append(("form", f"the LSE is in the input dtype; {advice}"))
        found = hazards + found
        result.status, result.cause = "fail", found[0][0] if found else "form"
        result.diagnosis = "\n".join(
            [*(text for _, text in found if text), *map(str, verdict.failures.values())]
        )
        result.failures = [*called.violations, *verdict.failures.values()]
        result.failed_checks = ["contract"] * bool(called.violations) + list(verdict.failures)

    def _diagnose(self, call: Call, verdict: Verdict, outputs: Outputs, explain: bool = True) -> Diagnosis:
        case, buffers = self.case, {name: x.tensor.detach() for name, x in call.buffers.items()}
        dense = not (case.packed or case.page_size or case.kv_format or self.problem.quantized)
        if dense and case.v_in_k:
            buffers.setdefault("v", buffers["k"][..., : case.head_dim_v])
        strided = [buffers[name] for name in "qkv" if dense and name in buffers]
        context = Context(case, buffers, self._rerun, _packed(call, case), self.impl.parameters, self.effort)
        clean = self.oracle.without_nan_spread(outputs)
        return diagnose(
            self.problem, self.oracle, verdict, clean, self.impl.declared, strided, explain, context
        )

    def _outputs(self, call: Call) -> Outputs:
        return call.natural(call_and_probe(call, self.monitor).outputs)

    def _rerun(
        self, problem: Problem, edit: Callable[[Tensor], None] | None = None, **changes: Any
    ) -> Outputs:
        """As `diagnosis.context.Rerun`. The problem may have been moved to the CPU."""
        if (case := replace(self.case, **changes)) != self.case and self.impl.declines(case):
            return {}
        moved: dict[str, Any] = {name: x.to(self.problem.q.device) for name, x in problem.tensors.items()}
        call = Call(self.impl, case, replace(problem, **moved))
        for part in {id(x): x for packed in _packed(call, case).values() for x in parts_of(packed)}.values():
            if edit:
                edit(part)
        try:
            return self._outputs(call)
        except BdbQuit:
            raise
        except Exception:  # The case has failed already, and a call with other inputs must not change that.
            self.monitor.enter("judge")
            return {}

    def _only_as_a_server(self) -> list[tuple[str, str]]:
        """The cause, if a plain call with the same inputs is right."""
        if not (self.case.replay or self.case.side_stream):
            return []
        call = Call(self.impl, self.case, self.problem)
        plain = call_and_probe(call, self.monitor, self.case.repeats)
        if plain.form or plain.violations or self.oracle(call.natural(plain.outputs)).failures:
            return []
        return [_AS_A_SERVER[self.case.replay or "stream"]]

    def _offset_wraps(self) -> list[tuple[str, str]]:
        """The cause, if a `far` case is right with small strides, padded so that they matter."""
        if not self.case.far:
            return []
        near = self._rerun(self.problem, far=None, layout="padded")
        if not near or self.oracle(near).failures:
            return []
        tensor, _, axis = self.case.far.partition("_")
        text = f"an offset overflows 32 bits: it is wrong when {tensor} spans 2^32 elements along its {axis}"
        return [("offset_overflow", f"{text}, and right with smaller strides")]

    def _rounds_unpacked(self, outputs: Outputs) -> list[tuple[str, str]]:
        """The cause, if the outputs are right for the unpacked values rounded to Q's dtype."""
        problem, declared, dtype = self.problem, self.impl.declared, self.problem.q.dtype
        if not problem.kv_format or problem.k.dtype == problem.v.dtype == dtype:
            return []
        rounded = replace(problem, k=problem.k.to(dtype), v=problem.v.to(dtype))
        if ExactOracle(rounded, declared.numerics, declared.normalized, declared.tile_n)(outputs).failures:
            return []
        text = "precision is lost: it rounds the dequantised cache"
        return [("precision", f"{text}; if that is intended, end unpack with .to({dtype})")]

    def _leak(self, outputs: Outputs) -> list[tuple[str, str]]:
        """Call it again with zeros in the spare rows. If that changes anything, it reads them."""
        case = self.case
        if not case.cached or case.spare == "zeros":
            return []
        call = Call(self.impl, zeroed := replace(case, spare="zeros"), self.problem)
        if not (other := self._outputs(call)):
            return []
        holders = [name for name, kind in zip("KV", SPARES[case.spare], strict=True) if kind != "zeros"]
        what = f"{'a NaN' if 'nan' in case.spare else 'a value'} in the spare rows of {' or '.join(holders)}"
        if not (verdict := self.oracle(other)).failures:
            text = f"unused memory leaks in: {what} reaches the result, which is right when they hold zeros"
            return [("spare_rows", text)]
        if not self.impl.declared.deterministic or torch.equal(
            as_bits(other["out"]), as_bits(outputs["out"])
        ):
            return []
        read = (
            "it reads a token or a scale at a wrong address"
            if case.kv_format
            else "keys outside the sequence count"
        )
        text = f"{read}: {what} changes the output, which is also wrong with zeros"
        # Junk and NaN drown the numbers, so the call with zeros may tell why those rows are read.
        why = replace(self, case=zeroed)._diagnose(call, verdict, other)
        if why.cause != UNEXPLAINED:
            return [(why.cause, why.lines[0]), ("spare_rows", text)]
        return [("spare_rows", line) for line in (text, *why.weights)]
