"""FmhaKernel's registers, spills and shared memory on both paths: python benchmarks/fmha_resources.py

It compiles every variant, in about ten minutes, and needs cuobjdump and nvdisasm on PATH but no GPU.
Name sm_90a or sm_100a for just one. It fails if a variant spills, or if ptxas has serialised the Hopper MMAs,
which ptxas does without an error when registers run short.
"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any


def configs(arch: str) -> Iterator[Any]:
    from difftest.impls.fmha.config import HEAD_DIMS, WIDEST_PV_TILE, Config, for_hopper
    from difftest.impls.fmha.mla.config import MlaConfig

    hopper = arch == "sm_90a"
    for smem_p in [False] if hopper else [False, True]:
        for head_dim, width in itertools.product(HEAD_DIMS, HEAD_DIMS):
            if hopper:
                yield for_hopper(head_dim, width, 132)
            elif width <= WIDEST_PV_TILE:
                yield Config(head_dim, width, smem_p)
            else:
                yield MlaConfig(arch, head_dim, False, False, False, smem_p, 132)
        for (head_dim, fp8), sparse in itertools.product(
            [(512, False), (576, False), (512, True)], [False, True]
        ):
            yield (config := MlaConfig(arch, head_dim, True, sparse, fp8, smem_p, 132))
            yield replace(config, paired=config.uses_tma)


def variants(arch: str) -> Iterator[Any]:
    from cutlass import BFloat16, Float16
    from difftest.impls.fmha.entries import variant

    for config in dict.fromkeys(configs(arch)):
        dtypes = [BFloat16] if getattr(config, "fp8", False) else [BFloat16, Float16]
        for dtype, split in itertools.product(dtypes, [False, True]):
            yield variant(config, dtype, split, 0)


def cubin_of(variant: Any, folder: Path) -> Path:
    from difftest.impls.fmha.entries import compile_variant

    from difftest.toolchain.absent_gpu import absent_gpu
    from difftest.toolchain.session import Session

    for old in folder.glob("*.cubin"):
        old.unlink()
    with absent_gpu(), Session("compiled", variant.config.arch).active():
        compile_variant(variant)
    (cubin,) = folder.glob("*.cubin")
    return cubin


def main(folder: Path) -> int:
    os.environ.update(CUTE_DSL_KEEP="cubin", CUTE_DSL_DUMP_DIR=str(folder), DIFFTEST_CACHE=str(folder))
    count = faulty = 0
    for variant in itertools.chain.from_iterable(map(variants, sys.argv[1:] or ["sm_100a", "sm_90a"])):
        cubin = cubin_of(variant, folder)
        usage = subprocess.check_output(["cuobjdump", "--dump-resource-usage", cubin], text=True)
        registers, stack = (max(map(int, re.findall(rf"{name}:(\d+)", usage))) for name in ("REG", "STACK"))
        sass = subprocess.check_output(["nvdisasm", cubin], text=True)
        serialised = sass.count("WARPGROUP.DEPBAR") >= sass.count("HGMMA") > 0
        used = f"{registers:3} registers at launch, {variant.config.shared_bytes // 1024} KiB"
        print(f"{used}, {stack} bytes spilled{', SERIALISED' * serialised}: {variant}", flush=True)
        count, faulty = count + 1, faulty + bool(stack or serialised)
    print(f"{faulty} of {count} variants spill or are serialised")
    return int(faulty > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
