"""A report of 100,000 made-up results: its size, and the time to build, open and filter it.

python benchmarks/report.py    # needs playwright, and chromium on PATH
"""

import itertools
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from difftest import Case
from difftest.results.records import ImplInfo, Result, Run
from difftest.results.store import REPORT, Store

RESULTS = 100_000
# Implementations, and the share of results that fail
SCENARIOS = {"8 kernels, 2% fail": (8, 0.02), "8 kernels, all fail": (8, 1.0)}
SCENARIOS |= {"1 kernel, half fail": (1, 0.5), "1 kernel, all fail": (1, 1.0)}


def made_up_cases(count: int, rng: random.Random) -> list[Case]:
    return [
        Case(
            dtype=rng.choice(["bf16", "fp16"]),
            batch=rng.randint(1, 4),
            heads_q=rng.choice([2, 4, 8, 16]),
            heads_kv=rng.choice([1, 2]),
            seqlen_q=rng.randint(1, 2048),
            seqlen_k=rng.randint(1, 4096),
            head_dim=rng.choice([32, 64, 128, 256]),
            causal=rng.random() < 0.5,
            pattern=rng.choice(["randn", "rising", "low", "sharp"]),
            seed=seed,
        )
        for seed in range(count)
    ]


def write_run(folder: Path, impls: int, share: float, results: int = RESULTS) -> None:
    """Maps are noise of the largest size, which compresses worst, and half the causes fall at random."""
    rng = random.Random(0)
    cases = made_up_cases(results // impls, rng)
    names = [f"kernel{number}" for number in range(impls)]
    rows = ["".join(rng.choices("0123456789", k=32)) for _ in range(20_000)]
    steps = {"row_step": 8, "column_step": 4, "head_step": 1, "batch_step": 1}

    def figures(*keys: str) -> dict[str, float | None]:
        return {key: round(rng.random(), 6) for key in keys}

    def result(case: Case, number: int) -> Result:
        distance = "max_error", "rms_error", "cosine"
        made = Result(case.id, names[number], "pass", ratios=figures("element", "bias", "lse"))
        made.metrics, made.seconds = figures(*distance), 0.1
        made.differences = {other: figures(*distance) for other in names[:number]}
        if rng.random() < share:
            made.status, made.failed_checks = "fail", ["element"]
            made.ratios["element"] = round(1 + 1000 * rng.random(), 3)
            made.cause = f"cause{case.head_dim}" if case.causal else rng.choice(["unexplained", "a", "b"])
            made.diagnosis = f"wrong by {made.cause}\nat [0, 1, {rng.randrange(999)}] got {rng.random():.6g}"
            made.error_map = {
                "of": "output",
                "shape": [1, 4, 384, 128],
                **steps,
                "heads": "1234",
                "batch": "4",
            }
            made.error_map["grid"] = rng.choices(rows, k=48)
        return made

    infos = [ImplInfo(name, f"k.py:{name}", True, "1.0", tile_m=128, tile_n=128) for name in names]
    with closing(Store(folder)) as store:
        store.begin(Run("2000-01-01", "cpu", {"torch": "2"}, infos, [case.id for case in cases]), keep=False)
        store.extend(itertools.starmap(result, itertools.product(cases, range(impls))))


def main() -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, (impls, share) in SCENARIOS.items():
            with tempfile.TemporaryDirectory() as scratch:
                report = Path(scratch, REPORT)
                write_run(report.parent, impls, share)
                cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                times = [time.perf_counter()]
                subprocess.run(
                    [sys.executable, "-m", "difftest", "report", scratch], check=True, capture_output=True
                )
                times.append(time.perf_counter())
                cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
                page = browser.new_page()
                times.append(time.perf_counter())
                page.goto(report.as_uri())
                page.wait_for_selector("#matrix tbody tr")
                times.append(time.perf_counter())
                page.fill("[name=q]", "causal d128 !fp16")
                page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
                times.append(time.perf_counter())
                page.close()
                build, _, opened, filtered = (b - a for a, b in itertools.pairwise(times))
                print(
                    f"{name}: {report.stat().st_size / 1e6:.1f} MB, built in {build:.1f} s "
                    f"({cpu:.1f} s of CPU), opened in {opened:.2f} s, filtered in {filtered:.2f} s"
                )


if __name__ == "__main__":
    main()
