"""Shrink each planted fault from the case that catches it, and run its script: python benchmarks/shrink.py

Names choose some faults, which may be those of the serving and training features.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from difftest import Case
from difftest.adapter.registry import resolve
from difftest.runner.process import Limits
from difftest.triage.shrink import rerun, script
from difftest.triage.shrink.origin import reproduce
from difftest.triage.shrink.runner import StepRunner
from difftest.triage.shrink.search import Search

KERNELS = Path(__file__).parents[1] / "tests" / "kernels"


def main() -> None:
    sys.path.insert(0, str(KERNELS))
    from faults import FAULTS
    from feature_faults import CASES

    cases = CASES | {name: case for name, (case, _) in FAULTS.items()}
    specs = {
        name: resolve([f"{KERNELS}/{'faults' if name in FAULTS else 'feature_faults'}.py:{name}"])[0]
        for name in sys.argv[1:] or FAULTS
    }
    first, *others = specs
    seconds, shown, standalone = [], 0, 0
    with closing(StepRunner(specs[first], "cpu", Limits(), 0, False)) as runner:
        runner.admit({name: specs[name] for name in others})
        for name in specs:
            runner.subject, runner.runs, started = runner.subjects[name], 0, time.monotonic()
            start, rate = reproduce(runner, Case.parse(cases[name]), None, 30, print)
            search = Search(runner, start, rate, 300, lambda steps: None)
            search.run()
            seconds.append(time.monotonic() - started)
            with tempfile.TemporaryDirectory() as folder:
                made = script.render(runner, search.best, search.rate, [])
                path = made.write(Path(folder), overwrite=False)
                why = rerun.why_not_failing([sys.executable], path, 60, 1, search.best.result)
            standalone += made.standalone
            shown += not why
            smallest = search.best.steps[-1].case.id
            print(f"{name:34} {runner.runs:4} runs {seconds[-1]:5.1f} s  {smallest}  {why or ''}", flush=True)
    print(f"median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s")
    print(f"{shown} of {len(specs)} scripts fail, and {standalone} are standalone")


if __name__ == "__main__":
    main()
