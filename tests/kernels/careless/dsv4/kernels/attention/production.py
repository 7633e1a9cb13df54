"""A `dsv4` package whose kernel is in CUDA C++, built by nvcc and called through ctypes.

DSV4_CODE has the flags that choose the architectures. The kernel is careless unless DSV4_FLAGS has
-DCAREFUL. With -DWRONG, it also leaves RoPE out of the logits.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            *os.environ.get(
                "DSV4_CODE", "-gencode=arch=compute_100a,code=[sm_100a,compute_100a] -lineinfo"
            ).split(),
            *os.environ.get("DSV4_FLAGS", "").split(),
        ]
        source, built = Path(__file__).with_name("attention.cu"), f"{folder}/attention.so"
        subprocess.run(["nvcc", *flags, "-shared", "-Xcompiler=-fPIC", source, "-o", built], check=True)
        return ctypes.CDLL(built)


def dsv4_attention(q, k, v, *, scale, sink_bias):
    raise NotImplementedError("takes only the FP8 cache")


def dsv4_attention_mixed_fp8_decode(q, data, scales, rope, *, scale, sink_bias):
    q, data, scales, rope = (x.contiguous() for x in (q, data, scales, rope))
    out = torch.empty_like(q)
    pointers = [
        ctypes.c_void_p(x if x is None else x.data_ptr()) for x in (q, data, scales, rope, sink_bias, out)
    ]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if error := _library().attention(*pointers, *q.shape[:2], len(data), ctypes.c_float(scale), stream):
        raise RuntimeError(f"the launch failed with {error}")
    return out


dsv4_attention_mixed_fp8_prefill = dsv4_attention_mixed_fp8_decode
