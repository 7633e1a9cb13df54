"""What an exception from a kernel means: a case that it does not support, a lack of memory, or an error."""

import ast
import dis
import functools
import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from types import TracebackType

import torch

from ..adapter.load import describe
from ..emulation.emit import Refusal
from ..emulation.hazards import Hazard, KernelFault
from ..errors import Unavailable
from ..results.failures import Code, Failure
from ..results.records import Result
from .settings import NotRestored

# These raise NotImplementedError for a mistake in a kernel, such as `&` on floats.
_TOOLCHAIN = ("torch", "triton", "cutlass", "numpy", "jax")
_STANDARD_LIBRARY = re.compile(re.escape(sysconfig.get_path("stdlib")) + "/(?!(site|dist)-packages/)")
# CUDA's libraries and torch's CPU allocator raise a plain RuntimeError.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|CUDA_ERROR_OUT_OF_MEMORY|ALLOC_FAILED")


@dataclass
class Fitness:
    """What a supervisor must know of the process that made a result."""

    restart: bool = False
    out_of_memory: bool = False
    stage: str = ""  # in which it raised
    queued: bool = False  # whether it raised before its first call had been judged


def hazard_failure(hazard: Hazard) -> Failure:
    return Failure(Code.PROTOCOL, data={"message": str(hazard), "hazard": hazard.name.lower()})


def from_exception(
    error: BaseException, case: str, name: str, device: torch.device, stage: str
) -> tuple[Result, Fitness]:
    """The result of a check that raised in this stage."""
    in_kernel, memory = stage == "kernel", is_out_of_memory(error)
    lost = device.type == "cuda" and not _context_works()
    fitness = Fitness(lost or memory or isinstance(error, NotRestored), memory, stage)
    if isinstance(error, Unavailable):
        return Result(case, name, "unavailable", reason=str(error)), fitness
    if in_kernel and is_unsupported(error) and (not lost or isinstance(error, Refusal)):
        reason = str(error).strip().partition("\n")[0][:300] or "raised NotImplementedError"
        return Result(case, name, "unsupported", reason=reason), fitness
    if isinstance(error, KernelFault):
        result = Result(case, name, "fail", str(error), failed_checks=["contract"], cause="protocol")
        result.failures = list(map(hazard_failure, error.hazards))
        return result, fitness
    traceback.print_exception(error)
    failure = describe(error)
    if lost:
        # CUDA's errors go on with several lines of general advice.
        data = failure.data | {"message": failure.data["message"].partition("\n")[0]}
        return Result.of(case, name, "crash", Failure(Code.CONTEXT_LOST, data=data)), fitness
    failure = replace(failure, during="outside the kernel's call: " * (not in_kernel))
    result = Result.of(case, name, "error", failure)
    if in_kernel and isinstance(error, NotImplementedError):
        why = "memory ran out" if memory else "the kernel's own code did not raise it"
        result.diagnosis += f"\nthis is not taken to mean an unsupported case, since {why}"
    return result, fitness


def _context_works() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it, or an exception that led to it, reports a failed allocation."""
    return any(
        isinstance(each, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(each))
        for each in _chain(error)
    )


def is_unsupported(error: BaseException) -> bool:
    """Whether it is a NotImplementedError that the kernel's own code raised, in Python or in C++."""
    if not isinstance(error, NotImplementedError) or is_out_of_memory(error):
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    frame = last.tb_frame
    if dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS":
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        return module.partition(".")[0] not in _TOOLCHAIN and not _STANDARD_LIBRARY.match(file)
    if frame.f_globals.get("__name__") == "torch._ops":
        # The dispatcher raises it too, for an operator that has no kernel for this device.
        operator = str(frame.f_locals.get("self"))
        return not operator.startswith("aten.") and not str(error).startswith("Could not run")
    package = str(getattr(_called_function(last), "__module__", None)).partition(".")[0]
    return package not in (*_TOOLCHAIN, "None", "builtins", "_operator")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(100):  # A chain may be a cycle.
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _called_function(place: TracebackType) -> object:
    """The compiled function that raised, if the frame called it by a dotted name."""
    frame = place.tb_frame
    _, line, _, column = list(frame.f_code.co_positions())[place.tb_lasti // 2]
    with suppress(SyntaxError, KeyError, AttributeError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (line, column):
                first, *rest = ast.unparse(node.func).split(".")
                return functools.reduce(getattr, rest, {**frame.f_globals, **frame.f_locals}[first])
    return None
