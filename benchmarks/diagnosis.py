"""Diagnosis of planted faults: python benchmarks/diagnosis.py [N [FAULT ...]]

It runs on every N-th dense case of `pr`, and on all those with a serving or training feature.
"""

import sys
from collections import Counter
from pathlib import Path

import torch

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/kernels")]


def main(step: int, names: list[str]) -> None:
    import faults
    import feature_faults
    from causes import CAUSES, FEATURE_CAUSES, MORE
    from support import bench, suite

    from difftest.adapter.function import Implementation
    from difftest.tools.audit.planted import has_a_feature

    dense = {name: (cause, getattr(faults, name)) for name, cause in CAUSES.items()} | MORE
    features = {name: (cause, getattr(feature_faults, name)) for name, cause in FEATURE_CAUSES.items()}
    for label, planted, cases in (
        ("dense", dense, [case for case in suite("pr") if not has_a_feature(case)][::step]),
        ("features", features, [case for case in suite("pr") if has_a_feature(case)]),
    ):
        chosen = {name: pair for name, pair in planted.items() if name in names or not names}
        tally: Counter[str] = Counter()
        for case in cases if chosen else ():
            shared = bench(case)
            for name, (cause, function) in chosen.items():
                impl = Implementation(function)
                if impl.declines(case) or (result := shared.check("kernel", impl)).status != "fail":
                    continue
                outcome = {cause: "right", "unexplained": "unexplained"}.get(result.cause, "other")
                tally[outcome] += 1
                if outcome == "other" or names:
                    print(name, case.id, result.diagnosis.partition("\nwhere")[0], sep=": ", flush=True)
        print(label, ", ".join(f"{outcome}: {count:,}" for outcome, count in tally.most_common()), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(int(sys.argv[1]) if sys.argv[1:] else 7, sys.argv[2:])
