"""`pr` on a right kernel and on broken ones: the time of each, and when its first diagnosis is shown.

python benchmarks/failing.py [KERNEL ...]    # on the GPU if there is one
"""

import functools
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from difftest.results.store import read_results

KERNELS = ("right", "too_large", "wrong_scale", "nonsense", "all_nan")


def _changed(out: Callable[[Any], Any] = lambda x: x, scale: float = 1.0) -> Callable[..., Any]:
    from difftest.impls.eager import fp32

    @functools.wraps(fp32)
    def attention(*tensors: Any, **keywords: Any) -> Any:
        result, lse = fp32(*tensors, **keywords | {"scale": keywords["scale"] * scale})
        return out(result), lse

    return attention


def sweep(kernel: str) -> tuple[float, float, Counter[str]]:
    """The seconds in all and until the first failure was shown, and the results by cause or status."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-u", "-m", "difftest", "run", "pr", f"--impl={__file__}:{kernel}"]
        start, first = time.perf_counter(), 0.0
        with subprocess.Popen([*command, f"--out={folder}"], stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                if not first and "FAIL " in line:
                    first = time.perf_counter() - start
        seconds = time.perf_counter() - start
        return seconds, first, Counter(result.cause or result.status for result in read_results(Path(folder)))


def main(kernels: list[str]) -> None:
    base = 0.0
    for kernel in dict.fromkeys(["right", *(kernels or KERNELS)]):
        seconds, first, outcomes = sweep(kernel)
        base = base or seconds
        shown = f", first diagnosis after {first:.1f} s" * bool(first)
        print(f"{kernel}: {seconds:.1f} s ({seconds / base:.2f}x){shown}; {dict(outcomes.most_common(5))}")


if __name__ == "__main__":
    main(sys.argv[1:])
else:
    right = _changed()
    too_large = _changed(lambda x: x * 1.25)
    wrong_scale = _changed(scale=1.5)
    nonsense = _changed(lambda x: x + (x * 37).sin())  # No hypothesis fits.
    all_nan = _changed(lambda x: x * float("nan"))
