"""Counts real CuTe DSL builds in a sweep from an empty cache, with and without building ahead.

    python benchmarks/compiles.py smoke --impl fmha --impl cutlass -n 4
    DIFFTEST_BUILDERS=1 python benchmarks/compiles.py smoke --impl fmha --compile-only -n 2    # with no GPU

The words go to `difftest run`. It exits with 1 if anything was built twice.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from difftest.cache import LOG
from difftest.runner.build_ahead import VARIABLE


def sweep(cache: Path, variables: dict[str, str]) -> tuple[float, list[list[str]]]:
    """The wall time, and the lines that it added to the cache's log."""
    (cache / LOG).unlink(missing_ok=True)
    command = [sys.executable, "-m", "difftest", "run", *sys.argv[1:], f"--out={cache}/out", "--overwrite"]
    environment = os.environ | variables | {"DIFFTEST_CACHE": str(cache)}
    started = time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    seconds = time.monotonic() - started
    if done.returncode not in (0, 1):
        sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
    lines = (cache / LOG).read_text().splitlines() if (cache / LOG).exists() else []
    return seconds, [line.split() for line in lines]


def main() -> int:
    print(
        f"{'cache':22}{'wall s':>8}{'kernels':>9}{'ahead':>7}{'unneeded':>10}{'twice':>7}{'building s':>12}"
    )
    needed: set[str] = set()
    repeated = 0
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        for title, cache, variables in (
            ("empty, no builders", first, {VARIABLE: "0"}),
            ("empty", second, {}),
            ("warm", second, {}),
        ):
            seconds, builds = sweep(Path(cache), variables)
            kernels = {name: who for name, holds, who, _ in builds if "ptx" in holds}
            needed = needed or set(kernels)
            ahead, unneeded = list(kernels.values()).count("ahead"), len(kernels.keys() - needed)
            twice = len(builds) - len({build[0] for build in builds})
            spent = sum(float(build[-1]) for build in builds)
            print(
                f"{title:22}{seconds:8.1f}{len(kernels):9}{ahead:7}{unneeded:10}{twice:7}{spent:12.1f}",
                flush=True,
            )
            repeated += twice
    return int(repeated > 0)


if __name__ == "__main__":
    sys.exit(main())
