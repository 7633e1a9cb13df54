"""Building the kernel for a case, with no GPU and no launch."""

import torch

from ..adapter.function import Call, Implementation
from ..case.model import DTYPES, Case
from ..cute.absent_gpu import absent_gpu
from ..inputs.problem import Problem
from ..results.records import Result
from .monitor import Monitor


def compile_case(case: Case, name: str, impl: Implementation, monitor: Monitor) -> Result:
    def empty(*shape: int, dtype: str = case.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, DTYPES[dtype]), device="cuda:0")

    with absent_gpu():
        problem = Problem(
            empty(case.batch, case.heads_q, case.seqlen_q, case.head_dim),
            empty(case.batch, case.heads_kv, case.seqlen_k, case.head_dim),
            empty(case.batch, case.heads_kv, case.seqlen_k, case.head_dim_v),
            *(case.softmax_scale, case.causal, case.window, case.top_left),
            sinks=empty(case.heads_q, dtype="fp32") if case.sinks else None,
            softcap=case.softcap,
        )
        call = Call(impl, case, problem)
        monitor.enter("kernel")
        call()
    return Result(case.id, name, "compiled", reason=f"built for {impl.declared.cute_arch}, and not run")
