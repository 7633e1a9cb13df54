"""A loaded function behind the one interface: its support, and the session in which it runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..emulation.emit import Refusal
from ..emulation.hazards import Hazard, KernelFault
from ..errors import Unavailable
from ..inputs import noise
from ..inputs.format_check import check_format
from ..inputs.formats import KVFormat
from ..inputs.generate import generate
from ..inputs.problem import Problem
from ..inputs.raw import Normal
from ..spec.case import Case
from ..toolchain.frontend import require_assembler, watched_compilers
from ..toolchain.modes import COMPILED, NATIVE, NEEDS_A_GPU, choose_mode, hooks_enabled, runs_natively
from ..toolchain.session import Session
from ..toolchain.target import H100, local_target, named_target
from . import interpreter
from .support import Support


class Implementation(Support):
    def __init__(self, function: Callable[..., Any], emulate: bool = False) -> None:
        """With `emulate`, a Blackwell kernel is lowered even on Blackwell."""
        super().__init__(function)
        self.mode, self._emulate, self.lowered = NATIVE, emulate, False
        self.target, self.arch = H100, self.declared.arch  # what it is built for, if it is only built
        self._session: Session | None = None
        self._on_cpu = self._interpreted = False

    def probe(self, device: str, delay_seed: int = 0) -> str | None:
        """The kernel's version. Raises Unavailable if it can neither run nor be built on this device."""
        if self._emulate and self.declared.arch != "sm_100a":
            raise Unavailable('only a kernel that declares arch="sm_100a" can be emulated')
        if self.declared.arch == "sm_100a" and interpreter.enabled():
            raise Unavailable(f"Triton's interpreter runs no Blackwell code: unset {interpreter.VARIABLE}")
        if arch := self.declared.arch:
            self._make_session(arch, device, delay_seed)
        else:
            self._check_device(device)
        with self._on_target(), self._session.active() if self._session else nullcontext():
            version = self.declared.probe(device) if self.declared.probe else None
        self._on_cpu = device == "cpu" and self.mode != COMPILED
        if self.mode != COMPILED:
            self._check_formats(torch.device(device))
        text = None if version is None else str(version)
        return interpreter.labelled(text) if self._interpreted else text

    def _check_device(self, device: str) -> None:
        """Raise Unavailable if it cannot run there, and note whether it will be interpreted."""
        interpretable = self.declared.interpretable
        if device not in self.declared.devices:
            if device != "cpu":
                raise Unavailable("runs only on a CPU: use --device cpu")
            if not (interpretable and interpreter.enabled()):
                raise Unavailable(NEEDS_A_GPU + f", or {interpreter.VARIABLE}=1" * interpretable)
        if interpreter.enabled() and (interpretable or interpreter.has_kernel_beside(self.function)):
            interpreter.require_working()
            self._interpreted = True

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
        capability = torch.cuda.get_device_capability() if device == "cuda" else None
        self.mode = choose_mode(arch, capability, self._emulate)
        if not hooks_enabled():
            return
        if self.mode != NATIVE:
            require_assembler()
        native = False
        if self.mode == COMPILED:
            gpu = named_target() or local_target() or H100
            native = runs_natively(arch, gpu.capability)
            # Every architecture that can be declared runs on Hopper.
            self.target = gpu if native or gpu.capability[0] == 9 else H100
            self.arch = arch = gpu.arch if native else arch
            capability = self.target.capability
        self.lowered = self.mode != NATIVE and (self._emulate or not native)
        lowered_for = "sm_{}{}a".format(*capability) if capability and self.lowered else None
        owner = f"{self.function.__module__}:{getattr(self.function, '__qualname__', '')}"
        self._session = Session(self.mode, arch, delay_seed, lowered_for, owner)

    def _on_target(self) -> AbstractContextManager[object]:
        return self.target.as_current_device() if self.mode == COMPILED else nullcontext()

    @contextmanager
    def running(self, expects_a_kernel: bool = True) -> Iterator[None]:
        """Activate the session around a call or its backward pass, and raise any fault that it kept."""
        if (session := self._session) is None:
            with interpreter.running() if self._interpreted else nullcontext():
                yield
            return
        try:
            with self._on_target(), session.active():
                yield
        except Exception as error:
            self._raise_kept(session)  # A library's own error may only follow from it.
            if session.blind and not session.reached_a_kernel and not isinstance(error, NotImplementedError):
                raise RuntimeError(f"{error}; {session.blind}") from error
            raise
        self._raise_kept(session)
        if expects_a_kernel and self.mode != NATIVE and not session.reached_a_kernel:
            raise RuntimeError(
                f"it declares arch, but called no {watched_compilers()} kernel that it had compiled"
                + f": {session.blind}" * bool(session.blind)
            )

    @staticmethod
    def _raise_kept(session: Session) -> None:
        if isinstance(session.fault, KernelFault | Refusal):
            raise session.fault
        if session.native:
            raise RuntimeError(f"it declares arch, but launched a kernel for Hopper: {session.native[0]}")
        if session.fault:
            raise session.fault

    def take_hazards(self) -> list[Hazard]:
        """Those that its calls have had since this was last called."""
        if self._session is None:
            return []
        hazards, self._session.hazards = self._session.hazards, []
        return hazards

    def take_build_notes(self) -> list[str]:
        """What would not be emulated, or was not shown, in what it has built since this was last called."""
        if (session := self._session) is None:
            return []
        notes = [str(Refusal(*session.refusals))] if session.refusals else []
        notes, session.refusals, session.notes = notes + session.notes, [], []
        return notes

    def declines(self, case: Case) -> str | None:
        with self._on_target():
            reason = super().declines(case)
        if not reason and self._interpreted:
            reason = interpreter.declines(case)
        if not reason and self._on_cpu and (case.side_stream or case.replay == "graph"):
            return "streams and CUDA graphs need a GPU"
        return reason

    def problem(self, case: Case, device: torch.device, normal: Normal = noise.normal) -> Problem:
        """The case's problem, under this kernel's conventions."""
        return generate(case, device, normal, self.declared.conventions(case))
