"""How often the gate blocks a kernel against itself, and a 5% slowdown: python benchmarks/gate_timing.py DIR

Each comparison times both sides in turns, in two new processes, and stores them in DIR for `difftest gate`.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from difftest import Case
from difftest.adapter.registry import resolve
from difftest.results.store import Store
from difftest.runner.fork_server import ForkServer
from difftest.runner.plan import Plan
from difftest.runner.process import Limits
from difftest.runner.runner import Runner
from difftest.tools.bench.alone import gpu_to_ourselves
from difftest.tools.bench.session import TimedImpl, time_case
from difftest.tools.bench.statistics import ratio

if TYPE_CHECKING:
    from torch import Tensor

CASES = ("bf16-b4-h16-sq2048-sk2048-d128", "bf16-b32-h8-hkv2-sq1-sk4096-d128")
SLOWDOWN, SAME_TRIALS, SLOW_TRIALS = 0.05, 20, 10


def plain(q: "Tensor", k: "Tensor", v: "Tensor", *, scale: float) -> "Tensor":
    import torch

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)


@cache
def _cycles() -> int:
    return int(json.loads(Path(os.environ["SPIN_FILE"]).read_text()))


def slowed(q: "Tensor", k: "Tensor", v: "Tensor", *, scale: float) -> "Tensor":
    import torch

    torch.cuda._sleep(_cycles())
    return plain(q, k, v, scale=scale)


def main(folder: Path) -> None:
    impls = [f"{name}={__file__}:{name}" for name in ("plain", "slowed")]
    plan = Plan.of(resolve(impls), "cuda", Limits())
    Runner(plan).close()
    folder.mkdir(parents=True, exist_ok=True)
    spin, base = folder / "spin.json", plan.subjects[0]
    heads = {
        "same": base,
        "slow": replace(plan.subjects[1], info=replace(plan.subjects[1].info, name="plain")),
    }

    def measure(kind: str, case: str, name: str) -> tuple[float, float]:
        with ExitStack() as stack:
            runners = [stack.enter_context(closing(Runner(plan, fork_server))) for _ in range(2)]
            sides = time_case(Case.parse(case), list(map(TimedImpl, (base, heads[kind]), runners)))
        for side, subject, result in zip(("base", "head"), (base, heads[kind]), sides, strict=True):
            with closing(Store(folder / name / side)) as store:
                store.begin(replace(plan.run, impls=[subject.info], cases=[case]), keep=False)
                store.append(result)
        found = ratio(*(result.timing["rounds"] for result in sides))
        figures = "ratio {:.4f} [{:.4f}, {:.4f}]".format(*found)
        print(f"{name}, {case}: {sides[0].timing['median_ms']:.4f} ms, {figures}", flush=True)
        return sides[0].timing["median_ms"], found.value

    with gpu_to_ourselves("cuda"), closing(ForkServer({"SPIN_FILE": str(spin)})) as fork_server:
        for number, case in enumerate(CASES):
            # The spin's length is corrected once, for the gap between two kernels.
            spin.write_text("0")
            milliseconds, gap = measure("slow", case, f"calibration-{number}")
            spin.write_text(str(int((1 + SLOWDOWN - gap) * milliseconds * _clock_khz())))
            for kind, trials in (("same", SAME_TRIALS), ("slow", SLOW_TRIALS)):
                for trial in range(number, trials, len(CASES)):
                    measure(kind, case, f"{kind}-{trial}")
    for kind in heads:
        commands = (
            [sys.executable, "-m", "difftest", "gate", pair / "base", pair / "head", f"--out={pair}/gate"]
            for pair in folder.glob(f"{kind}-*")
        )
        codes = Counter(
            subprocess.run(command, capture_output=True, check=False).returncode for command in commands
        )
        print(f"{kind}: {codes[0]} passed, {codes[1]} blocked, {codes[4]} refused")


def _clock_khz() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=clocks.max.sm", "--format=csv,noheader,nounits"]
    return 1000 * int(subprocess.check_output(query))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
