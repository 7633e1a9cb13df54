"""Whether a case fits in this machine's memory."""

import functools
import math
import os
from dataclasses import replace

import psutil
import torch

from ..inputs.extras import mask_form
from ..inputs.generate import outline
from ..oracle.gathered import worth_gathering
from ..results.failures import Code, Failure
from ..spec.case import Case
from ..spec.dtypes import DTYPES


@functools.cache
def _gpu_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1]


def _is_gathered(case: Case) -> bool:
    return bool(case.topk) and worth_gathering(outline(replace(case, kv_format=None), "meta"))


def _bytes_needed(case: Case) -> float:
    rows, keys = case.batch * case.heads_q * case.seqlen_q, case.batch * case.heads_kv * case.all_keys
    widths = case.head_dim + case.head_dim_v
    # For each element of the inputs and their copies, of one KV head in float64, and of the output.
    need = (
        12 * (rows * case.head_dim + keys * widths)
        + 24 * (0 if _is_gathered(case) else case.all_keys) * widths
        + 80 * rows * case.head_dim_v
    )
    if case.backward:
        need += 80 * (rows * case.head_dim + keys * widths)
    if case.page_size:
        need += 12 * (case.batch + 3) * case.heads_kv * case.page_size * widths
    if case.kv_format:
        need += 16 * keys * case.head_dim
    if case.replay or case.side_stream:
        need *= 2
    if case.mask:
        need += 24 * math.prod(mask_form(case)[0])
    return need + 40 * case.batch * case.seqlen_q * ((case.topk or 0) + (case.extra_topk or 0))


def too_big(case: Case, device: torch.device) -> Failure | None:
    """The reason why this machine cannot check the case, if it can't."""
    on_gpu, need = device.type == "cuda", _bytes_needed(case)
    if case.far:
        fp32_mask = case.far.startswith("mask") and case.mask_dtype == "fp32"
        size = 4 if fp32_mask else DTYPES[case.dtype].itemsize("out")  # No operand is wider.
        need += 2**32 * 8 / 7 * size * (1 if on_gpu else 2)
    # A GPU that runs out raises, and the case is tried again alone. A host kills some process.
    sharers = 1 if on_gpu else int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    have = (_gpu_bytes(device) if on_gpu else psutil.virtual_memory().total) / sharers
    if need <= have:
        return None
    data = {"needed": need / 2**30, "device": str(device), "available": have / 2**30}
    return Failure(Code.TOO_BIG, data=data | {"each": sharers if sharers > 1 else None})
