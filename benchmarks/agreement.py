"""Whether the fused oracle and the torch oracle agree, on a GPU: python benchmarks/agreement.py hunt

Each case gets a right kernel and the next few of the audit's planted faults. Every fused path that covers
the case judges those outputs, whatever its size. It exits 1 if one passes an output that torch's does not,
if a case times out or runs out of memory, or if none was judged.
"""

import argparse
import itertools
import multiprocessing
import random
import signal
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from difftest.impls import eager

from difftest import Case
from difftest.adapter.call import Call
from difftest.adapter.function import Implementation
from difftest.check.contract import wrong_form
from difftest.oracle.exact import ExactOracle
from difftest.oracle.fused import oracle
from difftest.oracle.fused.passes import normal
from difftest.spec.suite import load_suite
from difftest.tools.audit.planted import FAULTS, planted
from difftest.transfer import Reads

DEVICE = torch.device("cuda")
PATHS = {"float64": 2**60, "split": 0}
SECONDS_FOR_A_CASE = 150


def kernels(case: Case, count: int) -> dict[str, Implementation]:
    right = ((name, planted(name)) for name in ("serving", "sparse", "plain"))
    wrong = ((name, planted(name)) for name in random.Random(case.id).sample(sorted(FAULTS), len(FAULTS)))
    chosen = []
    for candidates, most in (
        (itertools.chain(right, [("fp32", Implementation(eager.fp32))]), 1),
        (wrong, count),
    ):
        chosen += itertools.islice(
            ((name, impl) for name, impl in candidates if not impl.declines(case)), most
        )
    return dict(chosen)


def _give_up(*_: object) -> None:
    raise TimeoutError


def compare(case: Case, faults: int, deadline: float) -> Counter[str]:
    if time.time() > deadline:
        return Counter(["cases left out"])
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(SECONDS_FOR_A_CASE)
    try:
        return _compare(replace(case, far=None), faults)  # Where a tensor lies is nothing to an oracle.
    except torch.OutOfMemoryError:
        return Counter(["cases that ran out of memory"])
    except TimeoutError:
        print(f"timed out: {case.id}", flush=True)
        return Counter(["cases that timed out"])
    finally:
        signal.alarm(0)
        if torch.cuda.memory_reserved() > 2**31:
            torch.cuda.empty_cache()


def _compare(case: Case, faults: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    torch.set_num_threads(1)
    oracles = {}
    for name, impl in kernels(case, faults).items():
        declared = impl.declared
        if (
            key := (declared.conventions(case).key, declared.numerics, declared.normalized, declared.tile_n)
        ) not in oracles:
            oracles[key] = impl.problem(case, DEVICE, normal), {}
        problem, checkers = oracles[key]
        # On a small problem, their many steps are quicker on the CPU.
        small = case.batch * case.heads_q * case.seqlen_q * case.seqlen_k * case.head_dim < 2**28
        call = Call(impl, case, problem.cpu() if small else problem)
        if wrong_form(returned := call(), call):
            continue
        outputs = call.natural({name: x.contiguous() for name, x in returned.items()})
        outputs = {name: x.to(DEVICE) for name, x in outputs.items()}
        exact = checkers["torch"] = checkers.get("torch") or ExactOracle(problem, *key[1:])
        fails = bool(exact(outputs).failures)
        for path, logits in PATHS.items():
            if path == "split" and case.dtype == "fp32":
                continue
            with patch.object(oracle, "_SPLIT_LOGITS", logits):
                fast = checkers[path] = checkers.get(path) or oracle.Oracle(problem, *key[1:])
            first = fast.fused
            passes = fast.queue_clear_pass(Reads(), outputs)() is not None
            outcome = "failure" if fails else "pass left to torch"
            if passes:
                outcome = "pass" if fast.fused is first else "pass left to float64"
                names = list(outputs)
                if fails or ("zeros" in fast.blind_spots(names)) != ("zeros" in exact.blind_spots(names)):
                    outcome = "DISAGREEMENT"
                    print(f"{path} disagrees on {name}: {case.id}", flush=True)
            counts[f"{path}: {outcome}"] += 1
    return counts + Counter(["cases"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("--faults", type=int, default=3, help="for each case")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument(
        "--seconds", type=float, default=1e9, help="leave out the cases that would start later"
    )
    parser.add_argument("--skip", type=int, default=0, help="the cases that an earlier run got through")
    arguments = parser.parse_args()
    cases = list(load_suite(arguments.suite).cases)
    random.Random(0).shuffle(cases)
    each = partial(compare, faults=arguments.faults, deadline=time.time() + arguments.seconds)
    counts: Counter[str] = Counter()
    with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
        for done, found in enumerate(pool.imap_unordered(each, cases[arguments.skip :]), 1):
            counts += found
            if done % 500 == 0:
                print(dict(counts), flush=True)
    print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    unjudged = not counts["cases"] or any(name.startswith("cases that") for name in counts)
    raise SystemExit(unjudged or any("DISAGREEMENT" in name for name in counts))


if __name__ == "__main__":
    main()
