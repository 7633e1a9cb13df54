"""Runs every planted and correct kernel on each case, until every rule has failed it."""

import itertools
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any

import torch

from ...adapter.call import Call, Outputs
from ...adapter.declaration import Declaration
from ...adapter.function import Implementation
from ...check.case_check import CaseCheck
from ...check.monitor import Monitor
from ...results.records import Result
from ...spec.case import Case
from .planted import CORRECT, FAULTS, faulty, has_a_feature
from .rules import ALLCLOSE, COSINE, FLASH, Rule, usual_rules

OURS = "difftest"
RULES = (OURS, COSINE, ALLCLOSE, FLASH)
Failed = dict[str, set[str]]  # for each kernel, the rules that have failed it


class _Unwatched(Monitor):
    def __init__(self) -> None:
        pass

    def enter(self, stage: str) -> None:
        pass


class Verdicts(CaseCheck):
    """Only the status matters here, and no planted fault writes beyond the guard bands."""

    def _explain(self, result: Result, *unused: Any) -> None:
        result.status = "fail"

    def _measure(self, *unused: Any) -> None:
        pass

    def _renew(self) -> bool:
        return True

    def rules(self) -> dict[str, Rule]:
        return usual_rules(self._problem, self._checker(Declaration()).exact)

    def outputs(self, impl: Implementation) -> Outputs:
        self._call_predecessor(impl)
        call = Call(impl, self.case, self._problem)
        return call.natural(call())


def audit_case(case: Case, failed: Failed) -> Failed:
    torch.set_num_threads(1)
    bench = Verdicts(case, torch.device("cpu"), _Unwatched())
    rules, found = bench.rules(), {}
    # Where a rule fails a correct kernel too, failing a fault is no catch.
    plain = bench.outputs(Implementation(CORRECT["serving" if has_a_feature(case) else "plain"]))
    sound = {rule for rule, passes in rules.items() if passes(plain)}
    for name, done in failed.items():
        impl = Implementation(CORRECT.get(name) or faulty(name))
        if impl.declines(case):
            continue
        found[name] = {OURS} if OURS not in done and bench.check(name, impl).status == "fail" else set()
        if open_rules := (sound if name in FAULTS else set(rules)) - done:
            outputs = bench.outputs(impl)
            found[name] |= {rule for rule in open_rules if not rules[rule](outputs)}
    return found


def audit(
    cases: Sequence[Case], kernels: Sequence[str], workers: int, progress: Callable[[int], None]
) -> Failed:
    """Small cases go first, since a kernel that all the rules have failed need not run again."""
    failed: Failed = {name: set() for name in kernels}
    waiting = iter(sorted(cases, key=lambda c: c.batch * c.heads_q * c.seqlen_q * c.seqlen_k * c.repeats))
    running: set[Future[Failed]] = set()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for count in itertools.count():
            undecided = {name: set(rules) for name, rules in failed.items() if len(rules) < len(RULES)}
            running |= {
                pool.submit(audit_case, c, undecided)
                for c in itertools.islice(waiting, workers - len(running))
            }
            if not running:
                break
            finished = wait(running, return_when=FIRST_COMPLETED).done.pop()
            running.remove(finished)
            for name, rules in finished.result().items():
                failed[name] |= rules
            progress(count + 1)
    return failed
