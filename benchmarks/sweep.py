"""A whole sweep on a GPU, beside a parametrised pytest with FlashAttention's check on the same cases.

python benchmarks/sweep.py --workers 4 6 --peer-workers 3
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from difftest.spec.suite import load_suite

HERE = Path(__file__).parent
IMPLS = ["sdpa-flash", "second=sdpa-flash", "third=sdpa-flash", "sdpa-efficient"]


def timed(command: list[str], folder: str, **variables: str) -> str:
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    counts = re.findall(r"(?:PASSED|FAILED).*|\d+ (?:passed|failed|skipped)", done.stdout[-600:])
    return f"{time.perf_counter() - started:.1f} s ({', '.join(counts[-3:]) or done.stderr[-600:]})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default=str(HERE / "sweep.toml"))
    parser.add_argument("--impl", action="append", help=f"default: {' '.join(IMPLS)}")
    parser.add_argument("--workers", nargs="*", default=["0", "2", "4"])
    parser.add_argument("--peer-workers", nargs="*", help="default: the same")
    arguments = parser.parse_args()
    arguments.impl = arguments.impl or IMPLS
    suite = load_suite(arguments.suite)
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan.json")
        plan.write_text(json.dumps({"cases": [case.id for case in suite.cases], "impls": arguments.impl}))
        ours = [sys.executable, "-m", "difftest", "run", *(f"--impl={name}" for name in arguments.impl)]
        of_each_length = {case.seqlen_q: f"--case={case.id}" for case in suite.cases}.values()
        print("warming the caches:", timed([*ours, *of_each_length, "-n0"], folder), flush=True)
        for n in arguments.workers:
            print(f"difftest -n {n}:", timed([*ours, str(suite.path.resolve()), "-n", n], folder), flush=True)
        peer = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=no",
            "--disable-plugin-autoload",
            "-p",
            "xdist.plugin",
        ]
        peer += ["-c", os.devnull, "-p", "no:cacheprovider", str(HERE.resolve() / "sweep_peer.py")]
        for n in arguments.workers if arguments.peer_workers is None else arguments.peer_workers:
            print(f"pytest -n {n}:", timed([*peer, "-n", n], folder, SWEEP_PLAN=str(plan)), flush=True)


if __name__ == "__main__":
    main()
