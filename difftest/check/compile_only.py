"""Building the kernel for a case, with no GPU and no launch."""

from collections.abc import Iterable
from contextlib import suppress

from .. import cache
from ..adapter.call import Call
from ..adapter.function import Implementation
from ..inputs.generate import outline
from ..results.records import Result
from ..spec.case import Case
from ..toolchain.absent_gpu import absent_gpu
from .monitor import Monitor


def compile_case(case: Case, name: str, impl: Implementation, monitor: Monitor) -> Result:
    if case.backward:
        return Result(
            case.id, name, "unsupported", reason="autograd cannot build a backward pass without a GPU"
        )
    impl.take_build_notes()
    with absent_gpu(impl.target.sms):
        call = Call(impl, case, outline(case, "cuda:0", impl.declared.conventions(case)))
        monitor.enter("kernel")
        call()
    reason = "; ".join([f"built for {impl.arch}, and not run", *impl.take_build_notes()])
    return Result(case.id, name, "compiled", reason=reason)


def build_for_gpu(cases: Iterable[Case], name: str, impl: Implementation, monitor: Monitor) -> None:
    """Build the first case that it supports, in a process that does nothing else."""
    cache.builder = "ahead"
    for case in cases:
        with suppress(NotImplementedError):
            if not impl.declines(case):
                with suppress(cache.BeingBuilt):
                    compile_case(case, name, impl, monitor)
                return
