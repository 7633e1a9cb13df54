"""Runs every planted and correct kernel on each case, until every rule has failed it."""

import itertools
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from functools import partial

import torch

from ...adapter.auto import auto_cases
from ...adapter.call import Call, Outputs
from ...adapter.declaration import Declaration
from ...adapter.function import Implementation
from ...check.case_check import CaseCheck
from ...check.monitor import Monitor
from ...spec.case import Case
from .planted import CORRECT, FAULTS, planted
from .rules import ALLCLOSE, COSINE, FLASH, usual_rules

OURS = "difftest"
RULES = (OURS, COSINE, ALLCLOSE, FLASH)
_KERNELS = ("serving", "sparse", "plain")
Failed = dict[str, set[str]]  # for each kernel, the rules that have failed it


def outputs_of(check: CaseCheck, impl: Implementation) -> Outputs:
    """From one call with no check of the contract, as the usual rules would make it."""
    check.call_predecessor(impl)
    call = Call(impl, check.case, check.problem(impl.declared))
    return call.natural(call())


def auto_suite() -> list[Case]:
    """The cases of `auto` for the kernels that the faults are planted in."""
    cases: list[Case] = []
    for name in _KERNELS:
        cases += auto_cases(Implementation(CORRECT[name]), others=cases)
    return list(dict.fromkeys(cases))


def audit_case(case: Case, failed: Failed) -> Failed:
    torch.set_num_threads(1)
    check = CaseCheck(case, torch.device("cpu"), Monitor(), details=False)
    correct = map(Implementation, map(CORRECT.__getitem__, _KERNELS))
    if (plain := next((impl for impl in correct if not impl.declines(case)), None)) is None:
        return {}
    rules, found = usual_rules(check.problem(Declaration()), check.oracle(Declaration()).exact), {}
    # Where a rule fails a correct kernel too, failing a fault is no catch.
    right = outputs_of(check, plain)
    sound = {rule for rule, passes in rules.items() if passes(right)}
    for name, done in failed.items():
        impl = planted(name)
        if impl.declines(case):
            continue
        found[name] = {OURS} if OURS not in done and check.check(name, impl).status == "fail" else set()
        if open_rules := (sound if name in FAULTS else set(rules)) - done:
            outputs = outputs_of(check, impl)
            found[name] |= {rule for rule in open_rules if not rules[rule](outputs)}
    return found


def audit_declared(choice: str, case: Case, failed: Failed) -> Failed:
    """As `audit_case`, with only our rule, for kernels that declare this choice."""
    torch.set_num_threads(1)
    check = CaseCheck(case, torch.device("cpu"), Monitor(), details=False)
    taken = {name: impl for name in failed if not (impl := planted(name, choice)).declines(case)}
    return {name: {OURS} for name, impl in taken.items() if check.check(name, impl).status == "fail"}


def audit(
    cases: Sequence[Case],
    kernels: Sequence[str],
    workers: int,
    progress: Callable[[int], None],
    choice: str | None = None,
) -> Failed:
    """Small cases go first, since a kernel that all the rules have failed need not run again."""
    failed: Failed = {name: set() for name in kernels}
    waiting = iter(sorted(cases, key=lambda c: c.batch * c.heads_q * c.seqlen_q * c.seqlen_k * c.repeats))
    each, count_of_rules = (partial(audit_declared, choice), 1) if choice else (audit_case, len(RULES))
    running: set[Future[Failed]] = set()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for count in itertools.count():
            undecided = {name: set(rules) for name, rules in failed.items() if len(rules) < count_of_rules}
            running |= {
                pool.submit(each, c, undecided) for c in itertools.islice(waiting, workers - len(running))
            }
            if not running:
                break
            finished = wait(running, return_when=FIRST_COMPLETED).done.pop()
            running.remove(finished)
            for name, rules in finished.result().items():
                failed[name] |= rules
            progress(count + 1)
    return failed
