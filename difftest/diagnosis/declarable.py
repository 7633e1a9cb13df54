"""Design choices that a kernel may declare: which of them would pass the outputs that it gave."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapter.declaration import GRADIENTS, Declaration
from ..errors import UsageError
from ..inputs.problem import Problem
from ..oracle.checks import Verdict, excess_error
from ..oracle.exact import ExactOracle
from ..oracle.numerics import BOUNDED_NUMERICS, NUMERICS, WITH_GRADIENTS, precision_of, read_numerics
from ..results.failures import OF_EACH_ROW
from .evidence import Finding

_NEAR = 0.3  # a larger relative error is no loss of precision
_MOST_LOGITS = {"cpu": 2**22, "cuda": 2**28}  # Each choice costs a reference.
_LEAST_KEYS_TO_SPLIT = 17
# These would show in the LSE.
_OF_LOGITS, _CLEAN_LSE = ("round_products", "quantize_qk_int8", "quantize_qk_fp8"), 0.1
# Rounding errs in every row. A fault that is small beside a wide bound errs in some.
_SPREAD = 0.1
_NOISE = 0.7
_LEAST_OF_EACH_SIGN = 3  # of an LSE's errors, for them to count as rounding
EMPTY_ROWS_HINT = "if such rows are never read, declare undefined_empty_rows=True"


class Choice(NamedTuple):
    name: str
    width: float  # of its bound
    everywhere: bool  # the errors are spread as rounding's are

    @property
    def quantizes(self) -> bool:
        return self.name.startswith("quantize")


def hint(names: list[str]) -> str:
    return f"if that is intended, declare numerics={names} in @difftest.implementation"


def offer(choice: str, declared: frozenset[str]) -> str:
    """The end of a sentence about a rounding that this choice allows."""
    return "" if choice in declared else f"; {hint(sorted(declared | {choice}))}"


def only_empty_rows(oracle: ExactOracle, outputs: dict[str, Tensor]) -> bool:
    """Whether all is right but rows that see no key."""
    empty, filled = oracle.reference.empty, dict(outputs)
    if not empty.any():
        return False
    for name in filter(outputs.__contains__, ("out", "dq", *OF_EACH_ROW)):
        rows = empty[..., 0] if name in OF_EACH_ROW else empty
        filled[name] = torch.where(rows, oracle.expected(name).exact.to(outputs[name].dtype), outputs[name])
    return not oracle(filled).failures


def _with(problem: Problem, declared: Declaration, name: str) -> ExactOracle | None:
    """The oracle for one more choice, if the decorator would take it."""
    try:
        numerics = read_numerics(declared.numerics | {name})
    except UsageError:
        return None
    if name in declared.numerics or (declared.backward and name not in WITH_GRADIENTS):
        return None
    return ExactOracle(problem, numerics, declared.normalized, declared.tile_n)


def prescaled_k(
    problem: Problem, oracle: ExactOracle, outputs: dict[str, Tensor], declared: Declaration
) -> Finding | None:
    """For wrong gradients: whether they are right for a K that was scaled and rounded."""
    names, name = [x for x in GRADIENTS[:3] if x in outputs], "backward_prescale_k"
    if not (_affordable(problem) and (other := _with(problem, declared, name))) or other(outputs).failures:
        return None
    before, after = (
        sum(float(excess_error(outputs[x], each.expected(x).exact).norm()) for x in names)
        for each in (oracle, other)
    )
    if not after < 0.75 * before:
        return None
    return Finding("precision", f"precision is lost: {NUMERICS[name]}; {hint(sorted(other.numerics))}")


def _affordable(problem: Problem) -> bool:
    logits = problem.q.shape[:3].numel() * problem.k.shape[2]
    return logits <= _MOST_LOGITS.get(problem.q.device.type, _MOST_LOGITS["cpu"])


def _applicable(problem: Problem, verdict: Verdict) -> Iterator[str]:
    precision = precision_of(problem)
    for name in BOUNDED_NUMERICS:
        if name == "round_lse":
            applies = False  # It shows in the LSE's bits, so a hypothesis names it.
        elif name == "round_partials":
            applies = problem.k.shape[2] >= _LEAST_KEYS_TO_SPLIT and not precision.fp8_p
        elif name == "accumulate_14_bits":
            applies = precision.fp8_p and not precision.narrow
        elif name in _OF_LOGITS and verdict.ratios.get("lse", 1) < _CLEAN_LSE:
            applies = False
        else:
            applies = not precision.fp8_p
        if applies:
            yield name


def _is_noise(out: Tensor, right: Tensor) -> bool:
    """Whether the errors stay when each row is given its best factor and offset, as rounding's do."""
    error = (out.double() - right).nan_to_num()
    left, centred = (x - x.mean(-1, keepdim=True) for x in (error, right))
    factor = (left * centred).sum(-1, keepdim=True) / centred.square().sum(-1, keepdim=True)
    return bool((left - factor.nan_to_num() * centred).norm() >= _NOISE * error.norm())


def passing_choices(
    problem: Problem, oracle: ExactOracle, verdict: Verdict, outputs: dict[str, Tensor], declared: Declaration
) -> list[Choice]:
    """Those that add a term to the bound and would pass these outputs, with the narrowest first."""
    out, right = outputs["out"], oracle.reference.out
    if "form" in verdict.failures or not _affordable(problem) or (out - right).norm() > _NEAR * right.norm():
        return []
    name = "lse" if "lse" in verdict.failures and "element" not in verdict.failures else "out"
    rows, found = ~oracle.reference.empty[..., 0], []
    if name == "lse":
        errors = (outputs["lse"].flatten() - oracle.reference.lse.flatten())[rows.flatten()]
        minority = min(int((errors > 0).sum()), int((errors < 0).sum()))
        if len(errors) > 2 and not minority:  # Lost or extra keys move every row one way.
            return []
        noisy = minority >= max(_LEAST_OF_EACH_SIGN, len(errors) / 5)
    else:
        noisy = _is_noise(out, right)
    for choice in _applicable(problem, verdict):
        other = _with(problem, declared, choice)
        if other and not other(outputs).failures and "zeros" not in other.blind_spots(["out"]):
            ratios = other.ratios(name, outputs[name])
            worst = (ratios if name == "lse" else ratios.amax(-1))[rows]
            everywhere = noisy and bool(worst.quantile(0.6) >= _SPREAD * worst.max())
            found.append(Choice(choice, float(other.reference.bound.mean()), everywhere))
    return sorted(found, key=lambda choice: choice.width)


def choice_lines(choices: list[Choice], declared: Declaration) -> list[str]:
    first, *wider = choices
    lines = [
        f"the error is within that of a design choice: {NUMERICS[first.name]}; if its source does that, "
        f"declare numerics={sorted(declared.numerics | {first.name})} in @difftest.implementation"
    ]
    if wider:
        lines.append(f"wider choices that would pass too: {', '.join(choice.name for choice in wider)}")
    return lines
