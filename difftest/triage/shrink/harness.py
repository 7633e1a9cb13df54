"""What stands for a worker in the standalone script. This source is copied there, and never imported."""

import faulthandler
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...adapter.call import Call, Outputs
from ...adapter.declaration import Declaration
from ...check.contract import run_trial, synchronize
from ...check.invariance import invariances
from ...check.refusal import unrefused
from ...inputs.guarded import Guarded
from ...inputs.problem import generate
from ...oracle.exact import ExactOracle
from ...spec.case import Case

# The script's first lines set these.
DEVICE, BARE, TIMEOUT = torch.device("cpu"), False, 60
CAPTURES: dict[str, str] = {}
PYTHON_PATH: list[str] = []


class Kernel:
    """A function that takes q, k, v and some of a case's other inputs by name."""

    def __init__(self, function: Callable[..., Any], numerics: Iterable[str] = (), **declared: Any) -> None:
        self.function, self.declared = function, Declaration(numerics=frozenset(numerics), **declared)
        self._names = list(inspect.signature(function).parameters)[3:]

    def keywords(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: offered[name] for name in self._names}

    def declines(self, case: Case) -> None:
        return None

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except SystemExit as stop:
            say_outcome("error", f"SystemExit: {stop}")
            sys.exit(f"FAIL: the kernel called sys.exit({stop.code!r})")


class Watchdog:
    """Ends the process, with a traceback, if a call of the kernel hangs."""

    def enter(self, stage: str) -> None:
        if stage == "kernel":
            faulthandler.dump_traceback_later(TIMEOUT * (20 if BARE else 1), exit=True)
        else:
            faulthandler.cancel_dump_traceback_later()


@contextmanager
def watched() -> Iterator[Any]:
    if BARE:
        Guarded.rows = 0
    try:
        yield Watchdog()
    finally:
        faulthandler.cancel_dump_traceback_later()


def say_outcome(status: str, detail: str) -> None:
    """Prints the line by which `difftest shrink` tells this failure from another."""
    print(f"\nOutcome: {status} {detail}", flush=True)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        status = "error"
        try:
            synchronize(DEVICE)
        except RuntimeError:  # The CUDA context is lost.
            status = "crash"
        say_outcome(status, f"{type(error).__name__}: {str(error).strip()}")
        raise


def only_call(call: Call, watchdog: Watchdog, calls: int) -> None:
    for _ in range(calls):
        watchdog.enter("kernel")
        call()
        synchronize(DEVICE)
    watchdog.enter("judge")


def rehearse(kernel: Any, case: Case, calls: int) -> None:
    with watched() as watchdog:
        call = Call(kernel, case, generate(case, DEVICE))
        try:
            (only_call if BARE else run_trial)(call, watchdog, calls)
        except Exception as error:
            print("An earlier call raised", repr(error))


@reporting_errors()
def check(kernel: Any, case: Case, calls: int) -> None:
    """Exits with what is wrong, if anything is."""
    problem, declared = generate(case, DEVICE), kernel.declared
    with watched() as watchdog:
        if BARE:
            only_call(Call(kernel, case, problem), watchdog, calls)
            if case.misshape:
                unrefused(kernel, case, problem, watchdog)
            return
        oracle = ExactOracle(problem, declared.numerics, declared.normalized, declared.tile_n)
        call = Call(kernel, case, problem)

        def wrong(outputs: Outputs) -> list[tuple[str, str]]:
            return list(oracle(call.natural(outputs)).failures.items())

        synchronize(DEVICE)
        trial = run_trial(call, watchdog, calls, lambda outputs: not wrong(outputs))
        faults = trial.breaches + ([("form", trial.form)] if trial.form else wrong(trial.outputs))
        if not faults and (
            case.lse_invariant or case.batch_invariant or declared.lse_invariant or declared.batch_invariant
        ):
            faults += invariances(kernel, case, problem, call.natural(trial.outputs), watchdog)
        if not faults and case.misshape:
            faults += unrefused(kernel, case, problem, watchdog)
    if faults:
        say_outcome("fail", " ".join(name for name, _ in faults))
        sys.exit("\n".join(f"FAIL: {text}" for _, text in faults))


def find_capture(digest: str) -> Path:
    """The tensors of a real call. Send that file along with this script."""
    file = Path(CAPTURES[digest])
    return file if file.is_file() else Path(__file__).parent / file.name


def load(folder: str, module: str, function: str) -> Any:
    return functools.reduce(getattr, function.split("."), imported(folder, module))


@functools.cache
def imported(folder: str, module: str) -> Any:
    """If the folder is not on this machine, the kernel is taken from beside this script."""
    root = Path(folder) if Path(folder).is_dir() else Path(__file__).parent
    sys.path[:0] = [str(root), *PYTHON_PATH]
    if "/" in module or not module.endswith(".py"):
        return importlib.import_module(module.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    name = module[:-3] if module[:-3].isidentifier() and module[:-3] not in sys.modules else "_kernel"
    spec: Any = importlib.util.spec_from_file_location(name, root / module)
    loaded = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


@functools.cache
def say_once(text: str) -> None:
    print(text)
