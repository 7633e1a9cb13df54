"""Triton's own two attention kernels, from a checkout that matches the installed Triton, at TRITON_PATH.

difftest run examples/blackwell.toml --impl examples/triton_attention.py:tutorial+all
PYTEST_VERSION=1 difftest run auto --impl examples/triton_attention.py:native

With PYTEST_VERSION set, the tutorial has one configuration, and does not autotune.
"""

import functools
import importlib.util
import os
import sys
from pathlib import Path

import difftest

TUTORIAL, GLUON = "python/tutorials/06-fused-attention.py", "python/examples/gluon/01-attention-forward.py"


@functools.cache
def load(file):
    """Call it within a kernel or its probe, where an emulated file is told that the GPU is Blackwell."""
    if not (path := Path(os.environ.get("TRITON_PATH", ""), file)).is_file():
        raise difftest.Unavailable("set TRITON_PATH to a checkout of github.com/triton-lang/triton")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def declare(file, rows, least_heads, arch="sm_100a", **options):
    def declines(case):
        if case.seqlen_q != case.seqlen_k or case.seqlen_q % rows or case.head_dim != case.head_dim_v:
            return f"needs as many keys as queries, in multiples of {rows}, and Dv equal to D"
        if case.group > 1 or min(case.batch, case.heads_q) < least_heads:
            return f"needs a KV head for each head, and at least {least_heads} heads and sequences"
        return None

    def probe(device):
        return load(file).triton.__version__

    return difftest.implementation(
        arch=arch, head_dims=[64, 128], contiguous=True, supports=declines, probe=probe, **options
    )


def make_tutorial(warp_specialized=False):
    @declare(TUTORIAL, 128, 1, dtypes="fp16", variants=make_tutorial)
    def tutorial(q, k, v, *, scale, causal):
        return load(TUTORIAL).attention(q, k, v, causal, scale, warp_specialized)

    return tutorial


def make_gluon(lse=False):
    """Its LSE is wrong: see docs/findings.md. It does not compile if Triton specialises a size of 1."""

    @declare(GLUON, 256, 2, lse_base=2, variants=make_gluon)
    def gluon(q, k, v, *, scale, causal):
        out, logs = load(GLUON).attention_forward(q, k, v, causal, scale)
        return (out, logs) if lse else out

    return gluon


@declare(
    TUTORIAL,
    128,
    1,
    arch=None,
    dtypes="fp16",
    backward=True,
    numerics=["backward_prescale_k"],
    own_process=True,
    known_failures="triton_known.toml",
)
def native(q, k, v, *, scale, causal):
    """The tutorial on the GPU at hand, with its backward pass."""
    return load(TUTORIAL).attention(q, k, v, causal, scale, False)


tutorial, gluon = make_tutorial(), make_gluon()
