"""Callbacks on calls to CUDA, through the CUPTI that torch has loaded. The numbers are from its headers."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .libraries import loaded

DRIVER, RUNTIME = 1, 2
Api = tuple[int, int]  # a domain, and the id of a function in it


class Call(ctypes.Structure):
    """The start of `CUpti_CallbackData`."""

    _fields_ = (
        ("has_returned", ctypes.c_int),
        ("function", ctypes.c_char_p),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
        ("status", ctypes.POINTER(ctypes.c_int)),
        ("kernel", ctypes.c_char_p),  # of a launch
    )


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(Call))
_cupti: list[ctypes.CDLL] = []


@contextmanager
def subscribed(
    handlers: dict[Api, Callable[[Call], None]], on_error: Callable[[Exception], None]
) -> Iterator[bool]:
    """Call each handler before and after its function. Gives False if CUPTI is absent or in use."""

    @_CALLBACK
    def dispatch(data: object, domain: int, function: int, call: Any) -> None:
        try:
            if handler := handlers.get((domain, function)):
                handler(call[0])
        except Exception as error:  # It cannot pass through CUDA's frames.
            on_error(error)

    if not _cupti:
        _cupti.extend(ctypes.CDLL(str(x.path)) for x in loaded() if x.path.name.startswith("libcupti"))
    subscriber = ctypes.c_void_p()
    if not _cupti or _cupti[0].cuptiSubscribe(ctypes.byref(subscriber), dispatch, None):
        yield False
        return
    try:
        for api in handlers:
            _cupti[0].cuptiEnableCallback(1, subscriber, *api)
        yield True
    finally:
        _cupti[0].cuptiUnsubscribe(subscriber)
