"""How collection, a whole run and its memory grow with the number of cases.

    python benchmarks/growth.py [CASES ...]

The kernel declines every case, so this measures all that lies around a check.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

KERNEL = "def declines(q, k, v):\n    return q\n"
DIFFTEST = [sys.executable, "-m", "difftest"]
RUN = [*DIFFTEST, "run", "suite.toml", "--impl=k.py:declines", "--device=cpu", "--out=out", "--overwrite"]
COLLECT = [sys.executable, "-m", "pytest", "--collect-only", "-q", "suite.toml", "--impl=k.py:declines"]
POLL_SECONDS = 0.2


def measure(command: list[str], folder: str, expected: int) -> str:
    """Wall time; then CPU time and the peak of proportional memory, over all its processes."""
    started, peak = time.monotonic(), 0
    spent: dict[int, float] = {}
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    root = psutil.Process(child.pid)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(POLL_SECONDS)
            break
        size = 0
        with contextlib.suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                spent[process.pid] = sum(process.cpu_times()[:2])
                size += process.memory_full_info().pss
        peak = max(peak, size)
    if child.returncode != expected:
        sys.exit(f"{' '.join(command)} exited with {child.returncode}")
    return f"{time.monotonic() - started:8.1f}{sum(spent.values()):8.1f}{peak / 2**20:8.0f}"


def help_seconds() -> float:
    started = time.monotonic()
    subprocess.run([*DIFFTEST, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000], metavar="CASES")
    sizes = parser.parse_args().sizes
    print(f"difftest --help: {statistics.median(help_seconds() for _ in range(9)):.2f} s")
    print(f"{'':12}{'cases':>8}{'wall s':>8}{'CPU s':>8}{'MiB':>8}{'load':>6}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.py").write_text(KERNEL)
        for title, command, code in (
            ("collection", COLLECT, 0),
            ("run, -n 0", [*RUN, "-n0"], 5),
            ("run, -n 2", [*RUN, "-n2"], 5),
        ):
            for size in sizes:
                lengths = list(range(1, 1001))
                Path(folder, "suite.toml").write_text(
                    f'[[sweep]]\nmode = "sample"\ncount = {size}\ncausal = true\ndtype = ["bf16", "fp16"]\n'
                    f"head_dim = [64, 128]\nseqlen_q = {lengths}\nseqlen_k = {lengths}\n"
                )
                figures = measure(command, folder, code)
                print(f"{title:12}{size:8}{figures}{psutil.getloadavg()[0]:6.1f}", flush=True)


if __name__ == "__main__":
    main()
