"""FmhaKernel's registers, spills and shared memory on both paths: python benchmarks/fmha_resources.py

It needs cuobjdump and nvdisasm on PATH, and no GPU. It fails if ptxas has serialised the Hopper MMAs,
which ptxas does without an error when registers run short.
"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch


def compiled(folder: Path, head_dim: int, arch: str, **options: bool) -> tuple[Any, Path]:
    """The configuration, and the cubin."""
    from difftest.impls.fmha import FmhaKernel

    from difftest.toolchain.absent_gpu import absent_gpu
    from difftest.toolchain.session import Session

    kernel = FmhaKernel(head_dim, arch=arch, **options)
    with absent_gpu(), Session("compiled", arch).active():
        x = torch.empty(1, 1, 128, head_dim, dtype=torch.bfloat16, device="cuda")
        kernel(x, x, x, x)
        return kernel._config(), max(folder.glob("*.cubin"), key=lambda path: path.stat().st_mtime_ns)


def registers_and_spills(cubin: Path) -> tuple[str, str]:
    usage = subprocess.check_output(["cuobjdump", "--dump-resource-usage", cubin], text=True)
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    return registers, stack


def line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def main(folder: Path) -> None:
    os.environ.update(CUTE_DSL_KEEP="cubin", CUTE_DSL_DUMP_DIR=str(folder), DIFFTEST_CACHE=str(folder))
    from difftest.impls.fmha.config import HEAD_DIMS

    line("Head dim", "P in", "Registers", "Spills (bytes)", "Shared memory (KiB)", "Stages", "TMEM columns")
    for head_dim, smem_p in itertools.product(HEAD_DIMS, (False, True)):
        config, cubin = compiled(folder, head_dim, "sm_100a", use_smem_p=smem_p)
        sizes = (config.shared_bytes // 1024, config.stages, config.tmem_columns)
        line(head_dim, "shared memory" if smem_p else "TMEM", *registers_and_spills(cubin), *sizes)

    print()
    line("Head dim", "Rows", "Registers for MMAs", "Spills (bytes)", "Shared memory (KiB)", "Stages")
    for head_dim in HEAD_DIMS:
        config, cubin = compiled(folder, head_dim, "sm_90a")
        sass = subprocess.check_output(["nvdisasm", cubin], text=True)
        if sass.count("WARPGROUP.DEPBAR") >= sass.count("HGMMA"):
            sys.exit(
                f"At head dim {head_dim}, ptxas ran out of registers, and made each MMA wait for the last."
            )
        sizes = (registers_and_spills(cubin)[1], config.shared_bytes // 1024, config.stages)
        line(head_dim, config.tile_m, config.mma_registers, *sizes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
