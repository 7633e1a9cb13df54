"""Tells the code under test that it has a Blackwell GPU, and no other code: cuBLAS would break."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from . import libraries
from .cupti import DRIVER, RUNTIME, Api, Call

BLACKWELL = 10, 0
_ATTRIBUTES = {75: BLACKWELL[0], 76: BLACKWELL[1]}  # cudaDevAttrComputeCapabilityMajor and Minor
_MAJOR_OFFSET, _PROPERTIES_BYTES = 360, 1008  # of `cudaDeviceProp`
_NOT_TOLD = ("torch", "difftest", "cutlass")
# torch asks the driver once, and its extensions get that answer from these.
_TORCH_GETTERS = {
    "_ZN2at4cuda26getCurrentDevicePropertiesEv": (),
    "_ZN2at4cuda19getDevicePropertiesEa": (ctypes.c_int8,),
}

_redirected: set[libraries.Library] = set()
_telling = False


def _caller_is_under_test(call: Call) -> bool:
    return bool(call.has_returned and not call.status[0] and (x := libraries.caller()) and x.blackwell_ptx)


def _set_capability(properties: int) -> None:
    (ctypes.c_int * 2).from_address(properties + _MAJOR_OFFSET)[:] = [*BLACKWELL]


def _on_attribute(call: Call) -> None:
    attribute = (call.parameters[1] or 0) & 0xFFFFFFFF
    if attribute in _ATTRIBUTES and _caller_is_under_test(call):
        ctypes.c_int.from_address(call.parameters[0]).value = _ATTRIBUTES[attribute]


def _on_properties(call: Call) -> None:
    if _caller_is_under_test(call):
        _set_capability(call.parameters[0])


HANDLERS: dict[Api, Callable[[Call], None]] = {
    (DRIVER, 9): _on_attribute,  # cuDeviceGetAttribute
    (RUNTIME, 200): _on_attribute,  # cudaDeviceGetAttribute
    (RUNTIME, 4): _on_properties,  # cudaGetDeviceProperties, in two versions
    (RUNTIME, 440): _on_properties,
}


@functools.cache
def _blackwell_properties(real: int) -> Any:
    copy = ctypes.create_string_buffer(ctypes.string_at(real, _PROPERTIES_BYTES))
    _set_capability(ctypes.addressof(copy))
    return copy


@functools.cache
def _getter(name: str, path: str) -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_void_p, *_TORCH_GETTERS[name])
    real = signature((name, ctypes.CDLL(path)))
    return signature(lambda *x: ctypes.addressof(_blackwell_properties(real(*x))) if _telling else real(*x))


def tell_extensions() -> None:
    """Reach the libraries under test that have been loaded since the last call."""
    for library in set(libraries.under_test()) - _redirected:
        _redirected.add(library)
        for torch_cuda in (x for x in libraries.loaded() if x.path.name == "libtorch_cuda.so"):
            getters = {name: _getter(name, str(torch_cuda.path)) for name in _TORCH_GETTERS}
            library.redirect(
                {name: ctypes.cast(x, ctypes.c_void_p).value or 0 for name, x in getters.items()}
            )


class _Properties:
    major, minor = BLACKWELL

    def __init__(self, real: object) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _told(real: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        answer = real(*args, **kwargs)
        return change(answer) if _telling and package not in _NOT_TOLD else answer

    return ask


@contextmanager
def telling() -> Iterator[None]:
    """Within this, Python code and torch's extensions are told. HANDLERS tell those that ask CUDA itself."""
    with (
        patch(f"{__name__}._telling", True),
        patch.multiple(
            torch.cuda,
            get_device_capability=_told(torch.cuda.get_device_capability, lambda _: BLACKWELL),
            get_device_properties=_told(torch.cuda.get_device_properties, _Properties),
        ),
    ):
        yield
