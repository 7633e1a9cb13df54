"""The entry points in the user's own `dsv4/kernels/attention/production.py`, in bf16 and mixed FP8."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

import difftest
from difftest import Case

from . import dsv4_package, needs

_E4M3_MAX, _LEAST_SCALE = 448.0, 1e-8
_MAX_MIXED_ROWS = 128
_built: set[str] = set()


class MixedFP8(difftest.KVFormat):
    """(448 e4m3 values, one float32 scale, 64 bf16) for each token. The kernels quantise Q so too."""

    head_dim, rope = 512, 64

    def pack(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        nope = x[..., : -self.rope].float()
        # CUDA would turn a division by a Python number into a product.
        scales = (nope.abs().amax(-1) / nope.new_full((), _E4M3_MAX)).clamp(min=_LEAST_SCALE)
        data = (nope * (1 / scales)[..., None]).clamp(-_E4M3_MAX, _E4M3_MAX)
        return data.to(torch.float8_e4m3fn), scales, x[..., -self.rope :].contiguous()

    def unpack(self, packed: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        data, scales, rope = packed
        return torch.cat([data.float() * scales[..., None], rope.float()], -1)


@functools.cache
def _module() -> ModuleType:
    return dsv4_package.load("production", "dsv4_attention")


def _probe(device: str) -> str:
    """The package has no version, so this is a digest of its sources."""
    _module()
    return f"0+source.{needs.digest(sys.modules['dsv4'], patterns=('*.py', '*.cu', '*.cuh'))}"


def declines(case: Case) -> str | None:
    if case.head_dim != case.head_dim_v or case.head_dim not in (64, 128, 256, 512):
        return "takes one head dim for K and V, of 64, 128, 256 or 512"
    if case.kv_format and not (case.k_is_v and case.heads_kv == 1 and case.seqlen_q <= _MAX_MIXED_ROWS):
        return f"takes its FP8 cache with K as V, one KV head, and up to {_MAX_MIXED_ROWS} queries"
    return None


@contextmanager
def _calling(name: str) -> Iterator[Any]:
    """Yield an entry point. Its first call runs nvcc with no lock, so workers take turns at that."""
    module = _module()
    if not hasattr(module, name):
        raise NotImplementedError(f"{module.__file__} has no {name}")
    difftest.report_backend(f"{name} of {module.__file__}")
    if name in _built:
        yield getattr(module, name)
        return
    # The package builds into this folder.
    lock = Path(module.__file__ or "").parents[2] / "build/difftest.lock"
    with difftest.compiling(), FileLock(lock):
        yield getattr(module, name)
    _built.add(name)


@difftest.implementation(
    dtypes="bf16",
    arch="sm_100a",
    kv_formats=(None, MixedFP8()),
    q_format=MixedFP8(),
    supports=declines,
    probe=_probe,
)
def dsv4(
    q: Tensor, k: Any, v: Any, *, scale: float, sinks: Tensor | None, kv_format: str | None = None
) -> Tensor:
    # `is_causal` and `swa_len` are documented as unused, so there is no keyword for a mask.
    if kv_format:
        # One cache serves a whole batch there, so each sequence gets a call.
        with _calling(f"dsv4_attention_mixed_fp8_{'decode' if q.shape[2] == 1 else 'prefill'}") as attention:
            caches = ([part[b, :, 0] for part in k] for b in range(len(q)))
            outs = [attention(x, *kv, scale=scale, sink_bias=sinks) for x, kv in zip(q, caches, strict=True)]
        return torch.stack(outs)
    with _calling("dsv4_attention") as attention:
        # It has other code for tensors with no batch axis, which is what inference calls.
        if len(q) == 1:
            return attention(q[0], k[0], v[0], scale=scale, sink_bias=sinks)[None]
        return attention(q, k, v, scale=scale, sink_bias=sinks)
