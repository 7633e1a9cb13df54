"""A compiled function as an entry of the cache: its PTX, its object file and its signature."""

import copyreg
import io
import os
import pickle
import platform
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
import torch
from cutlass import cute
from cutlass._mlir import ir
from cutlass.base_dsl.version_info import CUDA_VERSION
from cutlass.cutlass_dsl import CuTeDSL

from ... import cache
from ..modes import COMPILED, NATIVE
from ..session import Session, launch
from . import export
from .hooks import ERRORS, Cute


def types(value: Any) -> object:
    """What tracing learns of arguments, but for the values of constants."""
    if isinstance(value, tuple | list):
        return [*map(types, value)]
    if not isinstance(value, cute.Tensor):
        return type(value).__name__
    with ir.Context(), ir.Location.unknown():
        return [*map(str, value.__get_mlir_types__())]


def settings(session: Session) -> str:
    """Those of the DSL and the lowering, and of this machine, since the object file has host code."""
    lowering = None
    if session.lowered_for:
        from ...emulation.assemble import identity

        lowering = session.lowered_for, identity()
    variables = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_"))
    dsl = cutlass.__version__, str(CUDA_VERSION), CuTeDSL._get_dsl().envar.arch, variables
    host = sys.version, platform.machine(), torch.backends.cpu.get_cpu_capability()
    sms = torch.cuda.get_device_properties().multi_processor_count  # Persistent kernels compile it in.
    return repr((dsl, lowering, host, sms))


def build(session: Session, compile_it: Callable[[], object]) -> cache.Entry:
    entry = cache.Entry()

    def store(compiled: Any, ptx: str, ffi: export.FfiSignature | None) -> Any:
        if cubin := session.lower(ptx).cubin:
            export.replace_binary(compiled, cubin)
        entry.update(program=ptx.encode(), object=export.object_file(compiled, bool(ffi)))
        pickler = pickle.Pickler(stream := io.BytesIO())
        # The DSL keeps a scratch space for each thread among a function's arguments.
        pickler.dispatch_table = copyreg.dispatch_table | {threading.local: lambda _: (threading.local, ())}
        pickler.dump((compiled.execution_args, ffi))
        entry["signature"] = stream.getvalue()
        return compiled

    with next(x for x in session.frontends if isinstance(x, Cute)).finishing_with(store):
        compile_it()
    return entry


def load(session: Session, entry: cache.Entry) -> Callable[..., Any] | None:
    """Returns None if the session edits the PTX, since the object file has the cubin of the original."""
    ptx, code = entry["program"].decode(), entry["object"]
    if session.edit(ptx) != ptx:
        return None
    if session.mode != NATIVE and (bound := session.prepare_whole(ptx, ERRORS)):
        unbound = session.lower(ptx).cubin
        assert code.count(unbound) == 1
        code = code.replace(unbound, bound)
    if session.mode == COMPILED:
        return partial(launch, None)
    call = export.load(code, *pickle.loads(entry["signature"]))[0]
    return call if session.mode == NATIVE else partial(launch, call)
