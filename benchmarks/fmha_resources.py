"""The table of docs/fmha.md. It needs cuobjdump on PATH, and no GPU: python benchmarks/fmha_resources.py"""

import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch


def main(folder: Path) -> None:
    os.environ.update(CUTE_DSL_KEEP="cubin", CUTE_DSL_DUMP_DIR=str(folder), DIFFTEST_CACHE=str(folder))
    from difftest.impls.fmha import FmhaKernel
    from difftest.impls.fmha.config import HEAD_DIMS

    from difftest.cute.absent_gpu import absent_gpu
    from difftest.cute.session import Session

    print("| Head dim | P in | Registers | Spills (bytes) | Shared memory (KiB) | Stages | TMEM columns |")
    print("|---" * 7 + "|")
    for head_dim, smem_p in itertools.product(HEAD_DIMS, (False, True)):
        kernel = FmhaKernel(head_dim, use_smem_p=smem_p)
        with absent_gpu(), Session("compiled", "sm_100a").active():
            x = torch.empty(1, 1, 128, head_dim, dtype=torch.bfloat16, device="cuda")
            kernel(x, x, x, x)
        cubin = max(folder.glob("*.cubin"), key=lambda path: path.stat().st_mtime_ns)
        usage = subprocess.check_output(["cuobjdump", "--dump-resource-usage", cubin], text=True)
        ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
        config = kernel._config
        sizes = (registers, stack, config.shared_bytes // 1024, config.stages, config.tmem_columns)
        print(f"| {head_dim} | {'shared memory' if smem_p else 'TMEM'} | {' | '.join(map(str, sizes))} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
