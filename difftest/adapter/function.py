"""A loaded function behind the one interface: its support, and the session in which it runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..errors import Unavailable
from ..inputs import noise
from ..inputs.format_check import check_format
from ..inputs.formats import KVFormat
from ..inputs.generate import generate
from ..inputs.problem import Problem
from ..inputs.raw import Normal
from ..spec.case import Case
from ..toolchain.frontend import NAMES, installed_compilers
from ..toolchain.modes import COMPILED, NATIVE, NEEDS_A_GPU, choose_mode, hooks_enabled, runs_natively
from ..toolchain.session import Session
from ..toolchain.target import H100, local_target, named_target
from .support import Support


class Implementation(Support):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.mode = NATIVE
        self.target, self.arch = H100, self.declared.arch  # what it is built for, if it is only built
        self._session: Session | None = None
        self._on_cpu = False

    def probe(self, device: str, delay_seed: int = 0) -> str | None:
        """The kernel's version. Raises Unavailable if it can neither run nor be built on this device."""
        if arch := self.declared.arch:
            self._make_session(arch, device, delay_seed)
        elif device not in self.declared.devices:
            raise Unavailable(NEEDS_A_GPU if device == "cpu" else "runs only on a CPU: use --device cpu")
        with self._on_target(), self._session.active() if self._session else nullcontext():
            version = self.declared.probe(device) if self.declared.probe else None
        self._on_cpu = device == "cpu" and self.mode != COMPILED
        if self.mode != COMPILED:
            self._check_formats(torch.device(device))
        return None if version is None else str(version)

    def _check_formats(self, device: torch.device) -> None:
        declared = self.declared
        dtype = torch.bfloat16 if "bf16" in declared.dtypes else torch.float16
        for format, for_q in ((declared.own_format, False), (declared.q_format, True)):
            if isinstance(format, KVFormat):
                check_format(format, dtype, device, for_q)

    def _make_session(self, arch: str, device: str, delay_seed: int) -> None:
        """Choose the mode, and make the session unless the hooks are off."""
        if device != "cuda" and arch == "native" and not named_target():
            raise Unavailable(NEEDS_A_GPU)
        self.mode = choose_mode(arch, torch.cuda.get_device_capability() if device == "cuda" else None)
        installed_compilers()
        if not hooks_enabled():
            return
        native = False
        if self.mode == COMPILED:
            gpu = named_target() or local_target() or H100
            native = runs_natively(arch, gpu.capability)
            # Every architecture that can be declared runs on Hopper.
            self.target = gpu if native or gpu.capability[0] == 9 else H100
            self.arch = arch = gpu.arch if native else arch
        self._session = Session(self.mode, arch, delay_seed, lowers=not native)

    def _on_target(self) -> AbstractContextManager[object]:
        return self.target.as_current_device() if self.mode == COMPILED else nullcontext()

    @contextmanager
    def running(self, expects_a_kernel: bool = True) -> Iterator[None]:
        """Activate the session around a call or its backward pass, and raise any fault that it kept."""
        if (session := self._session) is None:
            yield
            return
        with self._on_target(), session.active():
            yield
        if session.fault:
            raise session.fault
        if expects_a_kernel and self.mode != NATIVE and not session.reached_a_kernel:
            raise RuntimeError(f"it declares arch, but called no {NAMES} kernel that it had compiled")

    def declines(self, case: Case) -> str | None:
        with self._on_target():
            reason = super().declines(case)
        if not reason and self._on_cpu and (case.side_stream or case.replay == "graph"):
            return "streams and CUDA graphs need a GPU"
        return reason

    def problem(self, case: Case, device: torch.device, normal: Normal = noise.normal) -> Problem:
        """The case's problem, under this kernel's conventions."""
        return generate(case, device, normal, self.declared.conventions(case))
