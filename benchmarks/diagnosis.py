"""Diagnosis of planted faults on every N-th `pr` case: python benchmarks/diagnosis.py [N [FAULT ...]]"""

import sys
from collections import Counter
from pathlib import Path

import torch

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/kernels")]


def main(step: int, names: list[str]) -> None:
    import faults
    from causes import CAUSES, MORE
    from support import bench, suite

    from difftest.adapter.function import Implementation

    planted = {name: (cause, getattr(faults, name)) for name, cause in CAUSES.items()} | MORE
    tally: Counter[str] = Counter()
    for case in suite("pr")[::step]:
        shared = bench(case)
        for name in names or planted:
            cause, impl = planted[name][0], Implementation(planted[name][1])
            if impl.declines(case) or (result := shared.check("kernel", impl)).status != "fail":
                continue
            outcome = (
                "unexplained"
                if result.cause == "unexplained"
                else "right"
                if result.cause == cause
                else "other"
            )
            tally[outcome] += 1
            if outcome == "other" or names:
                print(name, case.id, result.diagnosis.partition("\nwhere")[0], sep=": ", flush=True)
    print(", ".join(f"{outcome}: {count:,}" for outcome, count in tally.most_common()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(int(sys.argv[1]) if sys.argv[1:] else 7, sys.argv[2:])
