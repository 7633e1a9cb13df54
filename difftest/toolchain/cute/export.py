"""Makes a cross-compiled function callable with another cubin, through the DSL's export and load."""

import ctypes
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from cutlass import cute
from cutlass._mlir import ir

# Two ways to call a function: with the user's arguments, and with those that the DSL has prepared.
Calls = tuple[Callable[..., Any], Callable[[list[Any]], Any]]

_NAME = "difftest_kernel"
# The host code of a loaded function must outlive every launch and library that refers to it.
_loaded: list[Any] = []


def replace_binary(compiled: Any, cubin: bytes) -> None:
    module = compiled.ir_module
    with module.context:
        binaries = [
            op
            for op in module.body.operations
            if op.operation.name == "llvm.mlir.global" and op.attributes["sym_name"].value.endswith("_binary")
        ]
        if len(binaries) != 1:
            raise NotImplementedError(f"not emulated on Hopper: a function with {len(binaries)} GPU binaries")
        binaries[0].attributes["value"] = ir.StringAttr.get(cubin)
        binaries[0].attributes["global_type"] = ir.TypeAttr.get(
            ir.Type.parse(f"!llvm.array<{len(cubin)} x i8>")
        )
    if compiled.artifacts is not None and compiled.artifacts.CUBIN is not None:
        compiled.artifacts.CUBIN = cubin


def _load(compiled: Any, tvm_ffi: bool) -> Any:
    # Exporting resolves the host code's symbols, which nothing has loaded yet if no kernel has run natively.
    for library in cute.runtime.find_runtime_libraries(enable_tvm_ffi=False):
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "kernel.o")
        if tvm_ffi:
            compiled.export_to_c(str(path), _NAME)
        else:
            path.write_bytes(compiled.dump_to_object(_NAME))
        _loaded.append(cute.runtime.load_module(str(path), enable_tvm_ffi=tvm_ffi))
    return getattr(_loaded[-1], _NAME)


def load_plain(compiled: Any) -> Calls:
    # The DSL pickles the signature, and refuses most annotations and defaults on the way back.
    signature = compiled.execution_args.signature
    names = [inspect.Parameter(name, kind=p.kind) for name, p in signature.parameters.items()]
    returned = signature.return_annotation
    bare = inspect.Signature(names, return_annotation=returned if isinstance(returned, type) else None)
    with patch.object(compiled.execution_args, "signature", bare):
        function = _load(compiled, tvm_ffi=False)
    function.execution_args = compiled.execution_args
    return function, function.run_compiled_program


def load_tvm_ffi(compiled: Any, keywords: Any, dataclasses: list[str]) -> Calls:
    """An exported TVM-FFI function takes only positional arguments, so this restores the rest."""
    from tvm_ffi.utils.kwargs_wrapper import make_kwargs_wrapper

    function = make_kwargs_wrapper(
        _load(compiled, tvm_ffi=True), **keywords._asdict(), map_dataclass_to_tuple=dataclasses
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        if compiled.execution_args.has_pointer_address_arg_specs:
            args, kwargs = compiled.execution_args.convert_python_pointer_args_for_tvm_ffi(args, kwargs)
        return function(*args, **kwargs)

    return call, lambda prepared: call(*prepared)
