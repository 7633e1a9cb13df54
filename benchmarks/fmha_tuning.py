"""Checks and times other choices of `HopperConfig`, beside the present ones: python benchmarks/fmha_tuning.py

With `--compile-only` it needs no GPU, and fills the cache. Name 64, 128 or 512 to try only those.
"""

import subprocess
import sys
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from torch import Tensor

import difftest

CASES = {
    64: ["bf16-b4-h32-hkv1-sq4096-sk4096-d64"],
    128: ["bf16-b4-h32-hkv1-sq4096-sk4096-d128", "bf16-b64-h128-hkv1-sq1-sk8192-d128"],
    512: ["bf16-h128-hkv1-sq1024-sk4096-d512", "bf16-b64-h128-hkv1-sq1-sk8192-d512"],
}
ANY: list[dict[str, int]] = [{}, {"ctas": 2**30}]
CHOICES: dict[int, list[dict[str, int]]] = {
    64: [*ANY, {"turns": False}, {"groups": 2}],
    128: [*ANY, {"turns": False}, {"tile_n": 144, "q_stages": 1}],
    512: [*ANY, {"slice_width": 64}, {"paired": False}],
}


def tuned(head_dim: int, changes: dict[str, Any]) -> Any:
    @difftest.implementation(arch="sm_90a", head_dims=[head_dim])
    def attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> tuple[Tensor, Tensor | None]:
        from difftest.impls.fmha import config, interface, launch

        # Cached plans would keep another choice's configuration.
        with patch.multiple(
            launch,
            for_hopper=lambda *sizes: replace(config.for_hopper(*sizes), **changes),
            _plan=launch._plan.__wrapped__,
        ):
            return interface.attention(q, k, v, scale=scale, num_splits=0, arch="sm_90a")

    return attention


def name(head_dim: int, changes: dict[str, int]) -> str:
    return "_".join([f"d{head_dim}", *(f"{key}{int(value)}" for key, value in changes.items())])


globals().update({name(d, changes): tuned(d, changes) for d in CHOICES for changes in CHOICES[d]})


def main() -> int:
    head_dims = [int(word) for word in sys.argv[1:] if word.isdecimal()] or list(CASES)
    if unknown := set(head_dims) - CASES.keys():
        sys.exit(f"There are no choices for head dim {min(unknown)}. Use 64, 128 or 512.")
    words = [f"--case={case}" for d in head_dims for case in CASES[d]]
    words += [f"--impl={name(d, x)}={__file__}:{name(d, x)}" for d in head_dims for x in CHOICES[d]]
    command = ["run", "--compile-only"] if "--compile-only" in sys.argv else ["bench"]
    return subprocess.run([sys.executable, "-m", "difftest", *command, *words], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
