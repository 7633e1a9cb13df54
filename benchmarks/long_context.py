"""The longest cases on a GPU, and whether one lost tile shows: python benchmarks/long_context.py

The time is all that a sweep spends on a result: inputs, reference, two calls of the kernel, and every check.
"""

import time
from unittest.mock import Mock

import torch
from difftest.impls import sdpa
from torch import Tensor

from difftest import Case, implementation
from difftest.adapter.function import Implementation
from difftest.check.case_check import CaseCheck
from difftest.inputs.generate import generate
from difftest.oracle.fused.oracle import Oracle
from difftest.oracle.fused.passes import normal

DECODE = "bf16-h128-hkv1-sq1-sk1048576-d512-sinks-kisv-beacons"
PREFILL = "bf16-h32-hkv8-sq131072-sk131072-d128-causal-beacons"
DEVICE = torch.device("cuda")


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, hidden: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """For the rows of one KV head, with P rounded as a kernel rounds it."""
    s = q.float() @ k.float().T * scale
    s = s if hidden is None else s.masked_fill(hidden, -torch.inf)
    p = (s - (peak := s.amax(-1, keepdim=True))).exp()
    total = p.sum(-1, keepdim=True) + (0 if sinks is None else (sinks[:, None] - peak).exp())
    return (p.to(q.dtype).float() @ v.float() / total).to(q.dtype)


@implementation()
def decode(q: Tensor, k: Tensor, v: Tensor, *, scale: float, sinks: Tensor) -> Tensor:
    return attend(q[0, :, 0], k[0, 0], v[0, 0], scale, None, sinks)[None, :, None]


def lost_tiles(case: Case) -> list[float]:
    """The worst error over its limit when the last 128 rows lose one tile, for 16 tiles in turn."""
    problem = generate(case, DEVICE, normal)
    fused = Oracle(problem, frozenset(), True, 128).fused
    q, keys, ratios = problem.q[0].flatten(0, 1)[-128:], torch.arange(case.seqlen_k, device=DEVICE), []
    future = keys > keys[-128:, None] if case.causal else keys < 0
    for tile in torch.linspace(0, case.kv_tiles - 2, 16).long().tolist():
        out, hidden = fused.bounds.out.to(q.dtype), future | (keys // 128 == tile)
        out[0].flatten(0, 1)[-128:] = attend(
            q, problem.k[0, -1], problem.v[0, -1], problem.scale, hidden, problem.sinks
        )
        ratios.append(fused.ratios(out).reported["element"])
    return ratios


def main() -> None:
    print(torch.cuda.get_device_name())
    CaseCheck(Case.parse("bf16-sq128-sk256-d64"), DEVICE, Mock()).check("warm-up", Implementation(sdpa.flash))
    for case, function in ((Case.parse(DECODE), decode), (Case.parse(PREFILL), sdpa.flash)):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        result = CaseCheck(case, DEVICE, Mock()).check("kernel", Implementation(function))
        seconds, memory = time.perf_counter() - started, torch.cuda.max_memory_allocated() / 2**30
        print(f"{case.id}: {result.status} in {seconds:.2f} s and {memory:.0f} GiB; {result.ratios}")
        print(f"  blind spots: {result.blind_spots}; least ratio of a lost tile: {min(lost_tiles(case)):.1f}")


if __name__ == "__main__":
    main()
