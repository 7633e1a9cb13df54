"""Which models of public bugs do some suites catch? On the CPU.

    python benchmarks/public_bugs.py auto
    python benchmarks/public_bugs.py pr hunt --listed

A catch is a case that the model fails, and that the same kernel passes without the fault.
"""

import argparse
import sys
from pathlib import Path

import torch

from difftest.adapter.auto import auto_cases
from difftest.adapter.function import Implementation
from difftest.check.case_check import CaseCheck
from difftest.check.monitor import Monitor
from difftest.spec.auto.search import work
from difftest.spec.case import Case
from difftest.spec.suite import load_suite

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/kernels"))


def first_catch(wrong: Implementation, right: Implementation, cases: list[Case]) -> str | None:
    for number, case in enumerate(cases, 1):
        check = CaseCheck(case, torch.device("cpu"), Monitor(), details=False)
        if check.check("wrong", wrong).status == "fail" and check.check("right", right).status == "pass":
            return f"case {number} of {len(cases)}, {case.id}"
    return None


def main() -> None:
    from listed_bugs import LISTED
    from public_bugs import HELD_OUT

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+")
    parser.add_argument("--listed", action="store_true", help="the bugs that the suites were written for")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    arguments = parser.parse_args()
    fixed = [case for name in arguments.suites if name != "auto" for case in load_suite(name).cases]
    bugs = LISTED if arguments.listed else HELD_OUT
    names, caught = arguments.only or list(bugs), 0
    for name in names:
        bug, catch = bugs[name], None
        if bug.case:
            wrong, right = Implementation(bug.kernel), Implementation(bug.right)
            for impl in (wrong, right):
                impl.probe("cpu")
            cases = sorted((case for case in fixed if not (case.far or wrong.declines(case))), key=work)
            cases += auto_cases(wrong) if "auto" in arguments.suites else []
            catch = first_catch(wrong, right, cases)
        caught += bool(catch)
        print(
            f"{name} ({bug.report}): {catch or ('missed' if bug.case else 'no case can express it')}",
            flush=True,
        )
    print(f"{caught} of {len(names)} caught")


if __name__ == "__main__":
    main()
