"""The order of the steps: find a case that passes, put each question, and confirm on the smoke suite."""

from ...results.records import FAILING
from ...spec.dtypes import DTYPES
from ...spec.suite import load_suite
from . import probes
from .conventions import SEARCHED, assumed_choice, failing_checks, without_assumption
from .findings import Bug, Findings
from .first_case import Search, find_first_case
from .trials import Trials, is_right

SUITE = "smoke"


def search(trials: Trials, may_use_cpu: bool) -> Search:
    """Look for a first case, with dense tensors. If the GPU gives no output, the CPU is tried too."""
    options = {name: x for name, x in trials.declared.items() if name in SEARCHED}
    options |= {"contiguous": True, "dtypes": trials.declared.get("dtypes", list(DTYPES))}
    if trials.interpreted:
        options["interpretable"] = True
    first = find_first_case(trials, options)
    if first.case or not may_use_cpu:
        return first
    trials.device = "cpu"
    if (second := find_first_case(trials, options)).case:
        return second
    trials.device = "cuda"
    return first


def examine(trials: Trials, first: Search, devices: list[str]) -> Findings:
    """`devices` are those that may be used."""
    assert first.case
    found = Findings(trials, first.case, first.options)
    if not first.right:
        found.add_bug("every case that was tried", first.case, trials.run(first.case, first.options))
        found.options = found.options | {"dtypes": trials.info.dtypes}
        return found
    found.run(first.case)
    for probe in probes.PROBES:
        probe(found)
    probes.devices(found, [device for device in devices if device != trials.device])
    for case in first.wrong:
        if not found.excludes(case) and case.dtype in trials.info.dtypes:
            found.check("a plain case", case)
    return found


def confirm(found: Findings) -> int:
    """Run the suite as the decorator would have it. Any failure is a bug. Returns how many cases pass."""
    count, has_top_left = 0, "top_left" in found.trials.info.features
    for case in load_suite(SUITE).cases:
        if not found.excludes(case) and (has_top_left or not case.top_left):
            if (result := found.run(case)).status in FAILING:
                found.add_bug(f"the {SUITE} suite", case, result)
            count += is_right(result)
    return count


def imprecision(found: Findings) -> Bug | None:
    """A case that passed only because a design choice was assumed: if possible, one with a wrong output."""
    if not assumed_choice(found.trials, found.options):
        return None
    strict, bug = without_assumption(found.trials, found.options), None
    for case in found.passed:
        if not is_right(result := found.trials.run(case, strict)):
            if failing_checks(result) != {"lse"}:
                return Bug("precision", case, strict, "fail")
            bug = bug or Bug("the LSE", case, strict, "fail")
    return bug
