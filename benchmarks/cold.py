"""A sweep from empty caches, beside an older release's.

python benchmarks/cold.py old/cases/pr.toml --old /path/to/old/.venv/bin/difftest
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from difftest.cache import LOG

IMPLS = "fp32 sdpa-math sdpa-flash sdpa-efficient sdpa-cudnn flex"
IMPLS += " fa4 fa4-sm100 cutlass cutlass-hopper fmha fmha-sm90"
CACHES = (
    "DIFFTEST_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "CUTE_DSL_CACHE_DIR",
)


def sweep(command: list[str], suite: Path, impls: list[str], folder: Path) -> float:
    caches = {name: str(folder / name) for name in CACHES}
    words = ["run", str(suite), *(f"--impl={name}" for name in impls), f"--out={folder}/out"]
    started = time.monotonic()
    done = subprocess.run(
        [*command, *words], env=os.environ | caches, cwd=folder, capture_output=True, text=True, check=False
    )
    seconds = time.monotonic() - started
    print(done.stdout[done.stdout.find("= difftest =") :], done.stderr[-2000:])
    spent: Counter[str] = Counter()
    for result in map(json.loads, (folder / "out/results.jsonl").read_text().splitlines()):
        spent[result["impl"]] += round(result.get("seconds") or 0, 2)
    print("seconds in the workers:", *(f"{name} {value:.0f}," for name, value in spent.most_common()))
    log = folder / "DIFFTEST_CACHE" / LOG
    builds = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
    for kind in sorted({tuple(build[1:3]) for build in builds}):
        times = [float(build[3]) for build in builds if tuple(build[1:3]) == kind]
        print(f"built {' '.join(kind)}: {len(times)} in {sum(times):.0f} s")
    print(f"{shlex.join(command)}: {seconds:.1f} s, exit {done.returncode}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--impl", action="append", help=f"default: {IMPLS}")
    parser.add_argument("--old", type=shlex.split, metavar="COMMAND")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the caches and runs")
    arguments, times = parser.parse_args(), []
    commands = {"new": [sys.executable, "-m", "difftest"], "old": arguments.old}
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(commands.get, commands):
            (folder := Path(arguments.keep or scratch, name).resolve()).mkdir(parents=True)
            times.append(
                sweep(commands[name], arguments.suite.resolve(), arguments.impl or IMPLS.split(), folder)
            )
    if arguments.old:
        print(f"{times[1] / times[0]:.2f} times as fast as old")


if __name__ == "__main__":
    main()
