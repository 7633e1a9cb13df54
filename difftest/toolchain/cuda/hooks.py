"""Lowers each image with Blackwell PTX as the driver loads it, and watches what is launched."""

import ctypes
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from ...emulation.emit import Refusal
from ...emulation.rewrite import kernel_names
from ..modes import COMPILED, EMULATED
from ..session import Session, lowered_kernels
from . import capability, cupti, fatbin, libraries
from .building import lowering_libraries
from .cupti import DRIVER, Call
from .libraries import ADD_PTX

_LOADS = (19, 20, 21, 678)  # cuModuleLoadData, its Ex, cuModuleLoadFatBinary and cuLibraryLoadData
_FILE_LOADS = (18, 679)  # cuModuleLoad and cuLibraryLoadFromFile
_LAUNCHES = (307, 442, 477, 478, 652, 653)  # cuLaunchKernel, cooperative and Ex, and the _ptsz of each
_VENDOR_ATTENTION = re.compile("attention|flash|fmha|sdpa", re.IGNORECASE)
_FUSED = "difftest.oracle.fused.launch"

_images: list[object] = []  # The driver may read one for as long as it is loaded.
_own: dict[str, list[str]] = {}  # the kernels that this front end has lowered, with their refusals
_portable: set[str] = set()  # kernels that have only older PTX, which a B200 would run too


class Cuda:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._launchers: dict[str, libraries.Library | None] = {}

    def hooks(self) -> AbstractContextManager[object]:
        mode = self._session.mode
        if mode == COMPILED:
            return lowering_libraries(self._session)
        return self._emulating() if mode == EMULATED else nullcontext()

    @staticmethod
    def without_gpu(sms: int) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def _emulating(self) -> Iterator[None]:
        handlers = dict(capability.HANDLERS)
        for functions, handler in (
            (_LOADS, self._load),
            (_FILE_LOADS, self._load_file),
            (_LAUNCHES, self._launch),
        ):
            handlers |= {(DRIVER, function): handler for function in functions}
        with ExitStack() as stack:
            if not stack.enter_context(cupti.subscribed(handlers, self._session.keep_fault)):
                self._session.blind = (
                    "CUPTI is absent or a profiler is using it, so code from nvcc was not seen"
                )
            stack.enter_context(capability.telling())
            stack.enter_context(libraries.after_each_load(lambda _: capability.tell_extensions()))
            stack.callback(self._note_missing_ptx)
            yield

    def _note_missing_ptx(self) -> None:
        if not self._session.reached_a_kernel and (lacking := libraries.without_ptx()):
            self._session.blind = f"{lacking[-1].path.name} has code for Blackwell, but no PTX: {ADD_PTX}"

    def _lower(self, image: memoryview) -> bytes | None:
        entries = fatbin.entries_of(image)
        if not any(entry.is_ptx for entry in entries) or ((x := libraries.caller()) and x.is_vendor):
            return None
        if entry := fatbin.blackwell_ptx(entries):
            module = self._session.prepare(entry.text())
            _own.update(module.refusals)
            return module.cubin
        older = [x for x in entries if x.is_ptx and x.arch <= 90 and not x.specific]
        if older and not any(x.is_blackwell or x.specific for x in entries):
            _portable.update(kernel_names(older[0].text()))
        return None

    def _load(self, call: Call) -> None:
        if call.has_returned or not call.parameters[1]:
            return
        if cubin := self._lower(fatbin.image_at(call.parameters[1])):
            _replace_image(call, cubin)

    def _load_file(self, call: Call) -> None:
        if call.has_returned or not (path := Path(ctypes.string_at(call.parameters[1]).decode())).is_file():
            return
        if cubin := self._lower(memoryview(path.read_bytes())):
            _images.append(file := tempfile.NamedTemporaryFile(suffix=".cubin"))  # noqa: SIM115
            Path(file.name).write_bytes(cubin)
            _replace_image(call, file.name.encode())

    def _launch(self, call: Call) -> None:
        if not call.has_returned:
            return
        name = (call.kernel or b"").decode(errors="replace")
        if refused := _own.get(name):
            raise Refusal(*refused)
        if name in _own:
            self._session.count_launch()
        elif name not in lowered_kernels and name not in _portable and not _launched_by_checks():
            if name not in self._launchers:
                self._launchers[name] = libraries.caller()
            self._note_native(name, self._launchers[name])

    def _note_native(self, name: str, library: libraries.Library | None) -> None:
        if library and library.is_vendor and not _VENDOR_ATTENTION.search(name):
            return
        place, remedy = f" of {library.path.name}" if library else "", ""
        if library and library.blackwell_ptx:
            remedy = f". If it is for Blackwell, launch it first within the function, and {ADD_PTX}"
        elif not (library and library.is_vendor):
            remedy = f". It has no PTX for Blackwell: {ADD_PTX}"
        self._session.note_native(f"{name[:100]}{place}{remedy}")


def _launched_by_checks() -> bool:
    """A script may call difftest's own checks, which have kernels."""
    return any(
        frame.f_globals.get("__name__") == _FUSED for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _replace_image(call: Call, data: bytes) -> None:
    _images.append(buffer := ctypes.create_string_buffer(data))
    call.parameters[1] = ctypes.addressof(buffer)
