"""The worker's loop: it answers one request at a time, and keeps its implementations loaded."""

import hashlib
import json
import platform
import sys
import traceback
import warnings
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ..adapter import facts, pin, variants
from ..adapter.call import Call
from ..adapter.function import Implementation
from ..adapter.load import describe, known_failure_tables
from ..adapter.registry import Spec
from ..adapter.sources import fingerprint
from ..check.case_check import CaseCheck
from ..check.exceptions import is_out_of_memory, is_unsupported
from ..check.isolation import IsolatedImplementation, loaded_sources
from ..check.memory import too_big
from ..check.monitor import Monitor
from ..check.settings import NotRestored
from ..emulation.faults import KernelFault
from ..errors import Unavailable, UsageError
from ..inputs.problem import generate
from ..results.records import ImplInfo, Result
from ..spec.case import Case
from ..toolchain.modes import COMPILED, NATIVE, NEEDS_A_GPU
from ..toolchain.target import named_target
from .gpus import why_unusable
from .recipe import recipe
from .stopwatch import Stopwatch

# Cached GPU memory above this goes back after a case, for the other workers.
_KEPT_BYTES = 2**29
_parse = lru_cache(maxsize=1)(Case.parse)  # Each implementation in turn gets the same case.


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    monitor = Monitor(replies)
    server = Server(monitor)
    for line in requests:
        request = json.loads(line)
        reply = getattr(server, request.pop("method"))(**request)
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        monitor.reply(reply)


class Server:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._loaded: dict[str, IsolatedImplementation] = {}
        self._bench: CaseCheck | None = None
        self._stopwatches: dict[tuple[str, str], Stopwatch] = {}

    def machine(self, device: str | None) -> dict[str, Any]:
        """The device to use, the free bytes of each GPU, and what a reader of results wants to know."""
        if device != "cpu":
            try:
                device = _choose_device(device)
            except UsageError as error:
                return {"usage": str(error)}
        environment = {
            "difftest": _own_version(),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "system": f"{platform.system()} {platform.machine()}",
        }
        if device == "cpu":
            environment["cpu"] = torch.backends.cpu.get_cpu_capability()
            return {"device": device, "environment": environment, "free": []}
        gpus = range(torch.cuda.device_count())
        environment |= {
            "gpu": ", ".join(sorted({torch.cuda.get_device_name(i) for i in gpus})),
            "compute capability": ".".join(map(str, torch.cuda.get_device_capability())),
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),
        }
        return {
            "device": device,
            "environment": environment,
            "free": [torch.cuda.mem_get_info(i)[0] for i in gpus],
            "sms": torch.cuda.get_device_properties(0).multi_processor_count,
        }

    def inspect(self, spec: dict[str, Any], device: str, compile_only: bool) -> dict[str, Any]:
        """Load an implementation, and say what it is."""
        wanted = Spec(**spec)
        info = ImplInfo(wanted.name or wanted.target.rpartition(":")[2], wanted.argument, wanted.named)
        declared: dict[str, Any] = {}
        try:
            impl = IsolatedImplementation(wanted)
            if impl.declared.own_process and wanted.process != wanted.target + wanted.variant:
                return {"own_process": True}
            declared["options"] = variants.options_of(impl.declared.variants)
            declared["known"] = known_failure_tables(wanted, impl.declared)
            info.name = wanted.name or impl.declared.name or info.name
            info.features = [*impl.parameters, *["backward"] * impl.declared.backward]
            info.dtypes = list(impl.declared.dtypes)
            info.invariances = [
                kind for kind in ("batch", "lse") if getattr(impl.declared, f"{kind}_invariant")
            ]
            info.tile_m, info.tile_n = impl.declared.tile_m, impl.declared.tile_n
            _check_wanted(impl, wanted.named, device, compile_only)
            info.version = impl.probe(device)
            if not wanted.named and (skip := impl.declared.skip_unless_named) and (reason := skip(device)):
                raise Unavailable(f"{reason}; --impl {wanted.argument} runs it too")
            info.mode = "" if impl.mode == NATIVE else impl.mode
        except Unavailable as remedy:
            info.unavailable = str(remedy) or "its probe gave no reason"
            return {"info": info.to_json(), "files": [], **declared}
        except (UsageError, NotRestored) as error:
            return {"usage": str(error), "unknown_variant": isinstance(error, variants.UnknownVariant)}
        except Exception as error:
            return {"usage": f"its probe raised {describe(error)}. Raise difftest.Unavailable instead."}
        info.fingerprint, info.changed = fingerprint(impl.files), list(impl.on_import)
        return {
            "info": info.to_json(),
            "files": impl.files,
            **declared,
            "buildable": bool(impl.declared.arch),
            # Two kernels may import one helper, and configure it or find it in different ways.
            "affects_imports": bool(impl.on_import or impl.files[1:]) or impl.mentions("sys.path"),
        }

    def run(self, case: str, name: str, device: str, **source: Any) -> dict[str, Any]:
        """One result, and whether this process is fit to go on."""
        self._monitor.stage = "prepare"  # The supervisor takes that for granted.
        facts.current.backend = None
        fitness: dict[str, Any] = {}
        try:
            result = self._run(_parse(case), name, torch.device(device), source)
        except Unavailable as remedy:
            result = Result(case, name, "unavailable", reason=str(remedy))
        except BaseException as error:
            result, fitness = self._raised(error, case, name, device)
        result.backend, result.sources = facts.current.backend, loaded_sources.take()
        if impl := self._loaded.get(name):
            result.changed, impl.changed = list(impl.changed), {}
        return {"result": result.to_json(), **fitness}

    def time(self, case: str, name: str, device: str, **source: Any) -> dict[str, Any]:
        """A round of timings, and which GPU gave them."""
        self._monitor.enter("prepare")
        place, parsed = torch.device(device), Case.parse(case)
        try:
            if (case, name) not in self._stopwatches:
                call = Call(
                    self._loaded.get(name) or self._load(name, place, **source),
                    parsed,
                    generate(parsed, place),
                )
                self._stopwatches[case, name] = Stopwatch(call, place, self._monitor)
            milliseconds = self._stopwatches[case, name].round()
        except BaseException as error:
            result, fitness = self._raised(error, case, name, device)
            return {"result": result.to_json(), **fitness}
        gpu = str(torch.cuda.get_device_properties(place).uuid) if device == "cuda" else ""
        return {
            "milliseconds": milliseconds,
            "gpu": hashlib.sha256(gpu.encode()).hexdigest()[:8] if gpu else "",
        }

    def build(self, cases: list[str], name: str, **source: Any) -> dict[str, Any]:
        """Fill the cache for the first of these cases that is not declined, for a sweep on another's GPU."""
        try:
            impl = self._loaded.get(name) or self._load(name, torch.device("cpu"), delay_seed=0, **source)
            from ..check.compile_only import build_for_gpu

            build_for_gpu(map(Case.parse, cases), name, impl, self._monitor)
        except Exception:
            traceback.print_exc()
            return {"done": False}
        return {"done": True}

    def recipe(self, spec: dict[str, Any], cases: list[str], device: str) -> dict[str, Any]:
        """How the implementation is called for these cases."""
        impl = IsolatedImplementation(Spec(**spec))
        impl.probe(device)
        return recipe(impl, list(map(Case.parse, cases)))

    def rest(self) -> dict[str, Any]:
        """The case is over."""
        pin.check_libraries()
        self._stopwatches.clear()
        bench, self._bench = self._bench, None
        if bench:
            bench.close()
        del bench
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _KEPT_BYTES:
            torch.cuda.empty_cache()
        return {}

    def _run(self, case: Case, name: str, device: torch.device, source: dict[str, Any]) -> Result:
        impl = self._loaded.get(name) or self._load(name, device, **source)
        if reason := impl.declines(case) or (impl.mode != COMPILED and too_big(case, device)):
            return Result(case.id, name, "unsupported", reason=reason)
        if impl.mode == COMPILED:
            from ..check.compile_only import compile_case

            return compile_case(case, name, impl, self._monitor)
        if self._bench is None or self._bench.case != case:
            self._bench = CaseCheck(case, device, self._monitor)
        return self._bench.check(name, impl)

    def _load(
        self,
        name: str,
        device: torch.device,
        spec: dict[str, Any],
        files: list[str],
        expected: str,
        delay_seed: int,
    ) -> IsolatedImplementation:
        # A restarted worker must not test an edited kernel under the old one's name.
        if all(Path(file).is_file() for file in files) and fingerprint(files) != expected:
            raise UsageError("its source changed during the run. Start a new run.")
        impl = IsolatedImplementation(Spec(**spec))
        impl.probe(device.type, delay_seed)
        self._loaded[name] = impl
        return impl

    def _raised(
        self, error: BaseException, case: str, name: str, device: str
    ) -> tuple[Result, dict[str, Any]]:
        """The result, and what the supervisor must know of this process."""
        in_kernel = self._monitor.stage == "kernel"
        lost, memory = device == "cuda" and not _context_works(), is_out_of_memory(error)
        fitness = {
            "restart": lost or memory or isinstance(error, NotRestored),
            "out_of_memory": memory,
            "stage": self._monitor.stage,
        }
        if in_kernel and not lost and is_unsupported(error):
            reason = str(error).strip().partition("\n")[0][:300] or "raised NotImplementedError"
            return Result(case, name, "unsupported", reason=reason), fitness
        if isinstance(error, KernelFault):
            return Result(
                case, name, "fail", str(error), failed_checks=["contract"], cause="protocol"
            ), fitness
        traceback.print_exception(error)
        # CUDA's errors go on with several lines of general advice.
        text = describe(error).partition("\n")[0] if lost else describe(error)
        if lost:
            text = f"the CUDA context was lost: {text}"
        elif not in_kernel:
            text = f"outside the kernel's call: {text}"
        elif isinstance(error, NotImplementedError):
            why = "memory ran out" if memory else "the kernel's own code did not raise it"
            text += f"\nthis is not taken to mean an unsupported case, since {why}"
        return Result(case, name, "crash" if lost else "error", text), fitness


def _choose_device(asked: str | None) -> str:
    """Raises UsageError if there is a GPU that torch cannot use, since a run on the CPU would look fine."""
    remedy = "Mend that, or add --device cpu to run on the CPU."
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        try:
            torch.ones(1, device="cuda").sum().item()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(f"torch {torch.__version__} cannot run on this GPU: {cause}. {remedy}") from None
        return "cuda"
    if why := why_unusable(torch.version.cuda, [str(warning.message) for warning in caught]):
        raise UsageError(f"this machine has a GPU that torch {torch.__version__} cannot use: {why}. {remedy}")
    if asked:
        raise UsageError(f"--device cuda: torch {torch.__version__} sees no GPU. Use --device cpu.")
    return "cpu"


def _is_buildable(impl: Implementation) -> bool:
    arch = impl.declared.arch
    return bool(arch and (arch != "native" or named_target()))


def _check_wanted(impl: Implementation, named: bool, device: str, compile_only: bool) -> None:
    buildable = _is_buildable(impl)
    if compile_only and not buildable:
        raise Unavailable('--compile-only builds only what declares arch="sm_100a" or "sm_90a"')
    # Compiling takes seconds for each variant, so a sweep of all that is available leaves it out.
    if buildable and device == "cpu" and not (named or compile_only):
        raise Unavailable(f"{NEEDS_A_GPU}; without one, --compile-only builds it")


def _context_works() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _own_version() -> str:
    try:
        return metadata.version("attention-difftest")
    except metadata.PackageNotFoundError:
        return "not installed"
