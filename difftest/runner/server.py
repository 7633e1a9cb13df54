"""The worker's loop: it answers one request at a time, and keeps its implementations loaded."""

import hashlib
import json
import os
import platform
import sys
import traceback
from bdb import BdbQuit
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ..adapter import pin, variants
from ..adapter.call import Call
from ..adapter.function import Implementation
from ..adapter.load import describe, known_failure_tables
from ..adapter.overrides import read_decorator
from ..adapter.registry import Spec
from ..adapter.sources import fingerprint
from ..check.case_check import CaseCheck, check_case
from ..check.exceptions import from_exception
from ..check.isolation import IsolatedImplementation, loaded_sources
from ..check.monitor import Monitor
from ..check.settings import NotRestored
from ..diagnosis.effort import Effort
from ..errors import Unavailable, UsageError
from ..results.records import ImplInfo
from ..spec.case import Case
from ..toolchain.frontend import holds_blackwell_library
from ..toolchain.modes import NATIVE, NEEDS_A_GPU
from ..toolchain.target import named_target
from ..version import version
from .device import choose_device
from .process import INTERACTIVE
from .recipe import recipe
from .stopwatch import Stopwatch

# Cached GPU memory above this goes back after a case, for the other workers.
_KEPT_BYTES = 2**31
_parse = lru_cache(maxsize=1)(Case.parse)  # Each implementation in turn gets the same case.


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    monitor = Monitor(replies, interactive=bool(os.environ.pop(INTERACTIVE, None)))
    if not monitor.interactive:
        sys.breakpointhook = _refuse_breakpoint
    server = Server(monitor)
    for line in requests:
        request = json.loads(line)
        try:
            reply = getattr(server, request.pop("method"))(**request)
        except BdbQuit:
            reply = {"interrupted": True}
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        monitor.reply(reply)


def _refuse_breakpoint(*args: object, **kwargs: object) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        raise RuntimeError("breakpoint() needs a terminal. Run this case with `difftest run -s`.")


class Server:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._loaded: dict[str, IsolatedImplementation] = {}
        self._check: CaseCheck | None = None
        self._efforts: dict[str, Effort] = defaultdict(Effort)
        self._stopwatches: dict[tuple[str, str], Stopwatch] = {}

    def machine(self, device: str | None) -> dict[str, Any]:
        """The device to use, the free bytes of each GPU, and what a reader of results wants to know."""
        if device != "cpu":
            try:
                device = choose_device(device)
            except UsageError as error:
                return {"usage": str(error)}
        environment = {
            "difftest": version(),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "system": f"{platform.system()} {platform.machine()}",
        }
        if device == "cpu":
            environment["cpu"] = torch.backends.cpu.get_cpu_capability()
            return {"device": device, "environment": environment, "gpu_free": []}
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
            "gpu_free": [torch.cuda.mem_get_info(i)[0] for i in gpus],
            "sms": torch.cuda.get_device_properties(0).multi_processor_count,
        }

    def inspect(self, spec: dict[str, Any], device: str, compile_only: bool) -> dict[str, Any]:
        """Load an implementation, and say what it is."""
        wanted = Spec(**spec)
        info = ImplInfo(wanted.name or wanted.target.rpartition(":")[2], wanted.argument, wanted.named)
        declared: dict[str, Any] = {}
        try:
            impl = IsolatedImplementation(wanted)
            if (impl.declared.own_process or wanted.emulate) and wanted.process != wanted.own_process:
                return {"own_process": True}
            declared["options"] = variants.options_of(impl.declared.variants)
            declared["known"] = known_failure_tables(wanted, impl.declared)
            info.name = wanted.name or impl.declared.name or info.name
            info.features = [*impl.parameters, *["backward"] * impl.declared.backward]
            info.dtypes, info.misspelt = list(impl.declared.dtypes), impl.misspelt
            info.invariances = [
                kind for kind in ("batch", "lse") if getattr(impl.declared, f"{kind}_invariant")
            ]
            info.tile_m, info.tile_n = impl.declared.tile_m, impl.declared.tile_n
            _check_wanted(impl, wanted.named, device, compile_only)
            info.version = impl.probe(device)
            if not wanted.named and (skip := impl.declared.skip_unless_named) and (reason := skip(device)):
                raise Unavailable(f"{reason}; --impl {wanted.argument} runs it too")
            if impl.mode != NATIVE and wanted.process != wanted.own_process and holds_blackwell_library():
                return {"own_process": True}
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
            "native_blackwell": impl.declared.arch == "sm_100a" and not impl.lowered,
            "buildable": bool(impl.declared.arch),
            # Two kernels may import one helper, and configure it or find it in different ways.
            "affects_imports": bool(impl.on_import or impl.files[1:]) or impl.mentions("sys.path"),
        }

    def run(
        self,
        case: str,
        name: str,
        device: str,
        save_to: str | None = None,
        strict_hazards: bool = False,
        details: bool = True,
        full_search: bool = True,
        queued: bool = False,
        **source: Any,
    ) -> dict[str, Any]:
        """One result, and whether this process is fit to go on."""
        self._monitor.stage = "prepare"  # The supervisor takes that for granted.
        parsed, place = _parse(case), torch.device(device)
        if self._check is None or self._check.case != parsed:
            self._check = CaseCheck(parsed, place, self._monitor, details, strict_hazards)
        load, effort = (
            partial(self._impl, name, place, **source),
            None if full_search else self._efforts[name],
        )
        result, fitness = check_case(load, name, self._check, save_to, effort, queued)
        result.sources = loaded_sources.take()
        if impl := self._loaded.get(name):
            result.changed, impl.changed = list(impl.changed), {}
        return {"result": result.to_json(), **vars(fitness)}

    def time(self, case: str, name: str, device: str, **source: Any) -> dict[str, Any]:
        """A round of timings, and which GPU gave them."""
        self._monitor.enter("prepare")
        place, parsed = torch.device(device), Case.parse(case)
        try:
            if (case, name) not in self._stopwatches:
                impl = self._impl(name, place, **source)
                call = Call(impl, parsed, impl.problem(parsed, place))
                self._stopwatches[case, name] = Stopwatch(call, place, self._monitor)
            milliseconds = self._stopwatches[case, name].round()
        except BaseException as error:
            result, fitness = from_exception(error, case, name, place, self._monitor.stage)
            return {"result": result.to_json(), **vars(fitness)}
        uuid = str(torch.cuda.get_device_properties(place).uuid) if device == "cuda" else ""
        return {"milliseconds": milliseconds, "gpu": uuid and hashlib.sha256(uuid.encode()).hexdigest()[:8]}

    def auto(self, name: str, device: str, others: list[str], seed: int, **source: Any) -> dict[str, Any]:
        """The cases of the suite `auto`."""
        impl = self._impl(name, torch.device(device), delay_seed=0, **source)
        cases = impl.auto_cases(device == "cuda", seed, list(map(Case.parse, others)))
        return {"cases": [case.id for case in cases]}

    def build(self, cases: list[str], name: str, **source: Any) -> dict[str, Any]:
        """Fill the cache for the first supported one of these cases, for a sweep on another's GPU."""
        try:
            impl = self._impl(name, torch.device("cpu"), delay_seed=0, **source)
            from ..check.compile_only import build_for_gpu

            build_for_gpu(map(Case.parse, cases), name, impl, self._monitor)
        except Exception:
            traceback.print_exc()
            return {"done": False}
        return {"done": True}

    def recipe(self, spec: dict[str, Any], case: str, device: str, folder: str | None) -> dict[str, Any]:
        """How the implementation is called for this case. With a folder, the tensors are saved there."""
        impl = IsolatedImplementation(Spec(**spec))
        impl.probe(device)
        return {"calls": recipe(impl, Case.parse(case), device, folder)}

    def declaration(self, spec: dict[str, Any]) -> dict[str, Any]:
        """What the implementation's decorator says."""
        return read_decorator(IsolatedImplementation(Spec(**spec)).function)

    def release_inputs(self) -> dict[str, Any]:
        """The case is over."""
        pin.check_libraries()
        self._stopwatches.clear()
        if self._check:
            self._check.close()
        self._check = None
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _KEPT_BYTES:
            torch.cuda.empty_cache()
        return {}

    def _impl(
        self,
        name: str,
        device: torch.device,
        spec: dict[str, Any],
        files: list[str],
        expected: str,
        delay_seed: int,
    ) -> IsolatedImplementation:
        if name in self._loaded:
            return self._loaded[name]
        # A restarted worker must not test an edited kernel under the old one's name.
        if all(Path(file).is_file() for file in files) and fingerprint(files) != expected:
            raise UsageError("its source changed during the run. Start a new run.")
        impl = IsolatedImplementation(Spec(**spec))
        impl.probe(device.type, delay_seed)
        self._loaded[name] = impl
        return impl


def _check_wanted(impl: Implementation, named: bool, device: str, compile_only: bool) -> None:
    arch = impl.declared.arch
    buildable = arch and (arch != "native" or named_target())
    if compile_only and not buildable:
        raise Unavailable('--compile-only builds only what declares arch="sm_100a" or "sm_90a"')
    # Compiling takes seconds for each variant, so a sweep of all that is available leaves it out.
    if buildable and device == "cpu" and not (named or compile_only):
        raise Unavailable(f"{NEEDS_A_GPU}; without one, --compile-only builds it")
