"""How long a lowered kernel takes. On Hopper: python benchmarks/emulation.py cutlass|fa4-sm100"""

import statistics
import sys
import time

import torch

from difftest import Case
from difftest.adapter.call import Call
from difftest.adapter.function import Implementation
from difftest.adapter.load import load_function
from difftest.adapter.registry import resolve
from difftest.inputs.generate import generate

CASES = ("bf16-sq128-sk512-d64", "bf16-h8-sq1024-sk1024-d128")
CALLS = 20


def main(name: str) -> None:
    impl = Implementation(load_function(resolve([name])[0]))
    impl.probe("cuda")
    for case in map(Case.parse, CASES):
        call = Call(impl, case, generate(case, torch.device("cuda")))
        call()
        times = []
        for _ in range(CALLS):
            started = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
        median = statistics.median(times) * 1000
        print(f"{name}, {impl.mode}, {torch.cuda.get_device_name()}, {case.id}: {median:.1f} ms")


if __name__ == "__main__":
    main(sys.argv[1])
