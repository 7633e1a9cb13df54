"""Shapes that describe no attention problem, which a kernel must refuse."""

from dataclasses import replace

import torch
from torch import Tensor

from ..adapter.call import Call
from ..adapter.function import Implementation
from ..emulation.hazards import KernelFault
from ..inputs.problem import Problem
from ..results.failures import Code, Failure
from ..spec.case import Case
from .contract import synchronize
from .exceptions import is_out_of_memory
from .monitor import Monitor


def _grown(x: Tensor, axis: int, size: int) -> Tensor:
    return x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])


def with_bad_shape(problem: Problem, kind: str) -> Problem:
    (batch, heads_q, _, head_dim), seqlen_k = problem.q.shape, problem.k.shape[2]
    names, axis, size = {
        "more_values": ("v", 2, seqlen_k + 1),
        "more_keys": ("k", 2, seqlen_k + 1),
        "wider_keys": ("k", 3, head_dim + 8),
        "more_heads": ("kv", 1, heads_q + 1),
        "larger_batch": ("kv", 0, batch + 1),
    }[kind]
    k, v = (_grown(x, axis, size) if name in names else x for name, x in (("k", problem.k), ("v", problem.v)))
    return replace(problem, k=k, v=v, dout=None)


def check_refusal(impl: Implementation, case: Case, problem: Problem, monitor: Monitor) -> list[Failure]:
    """Call it with shapes that don't fit. Any exception is a refusal, as the right shapes just passed."""
    if not case.misshape:
        return []
    wrong = with_bad_shape(problem, case.misshape)
    call = Call(impl, case, wrong)
    shapes = ", ".join(f"{name} of {tuple(getattr(wrong, name).shape)}" for name in "qkv")
    violations = [Failure(Code.NOT_REFUSED, data={"shapes": shapes})]
    monitor.enter("kernel")
    try:
        call()
    except KernelFault:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        violations = []
    synchronize(problem.q.device)
    monitor.enter("judge")
    return [*violations, *filter(None, [call.damage()])]
