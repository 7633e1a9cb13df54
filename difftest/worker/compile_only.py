"""Building the kernel for a case, with no GPU and no launch."""

from ..adapter.call import Call
from ..adapter.function import Implementation
from ..case.model import Case
from ..cute.absent_gpu import absent_gpu
from ..inputs.problem import outline
from ..results.records import Result
from .monitor import Monitor


def compile_case(case: Case, name: str, impl: Implementation, monitor: Monitor) -> Result:
    if case.backward:
        return Result(
            case.id, name, "unsupported", reason="autograd cannot build a backward pass without a GPU"
        )
    with absent_gpu():
        call = Call(impl, case, outline(case, "cuda:0"))
        monitor.enter("kernel")
        call()
    return Result(case.id, name, "compiled", reason=f"built for {impl.declared.cute_arch}, and not run")
