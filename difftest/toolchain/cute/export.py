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
# The keywords of a TVM-FFI function, and those of its parameters that are dataclasses
FfiSignature = tuple[Any, list[str]]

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


def _load_runtime() -> None:
    """Exporting resolves the host code's symbols, which nothing has loaded if no kernel has run natively."""
    for library in cute.runtime.find_runtime_libraries(enable_tvm_ffi=False):
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)


def object_file(compiled: Any, tvm_ffi: bool) -> bytes:
    _load_runtime()
    if tvm_ffi:
        with tempfile.TemporaryDirectory() as scratch:
            compiled.export_to_c(str(path := Path(scratch, "kernel.o")), _NAME)
            return path.read_bytes()
    # The DSL pickles the signature, and refuses most annotations and defaults on the way back.
    signature = compiled.execution_args.signature
    names = [inspect.Parameter(name, kind=p.kind) for name, p in signature.parameters.items()]
    returned = signature.return_annotation
    bare = inspect.Signature(names, return_annotation=returned if isinstance(returned, type) else None)
    with patch.object(compiled.execution_args, "signature", bare):
        return bytes(compiled.dump_to_object(_NAME))


def load(code: bytes, execution_args: Any, ffi: FfiSignature | None) -> Calls:
    """`code` is an object file, and `execution_args` are those of the function that it was exported from."""
    _load_runtime()
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "kernel.o")).write_bytes(code)
        _loaded.append(cute.runtime.load_module(str(path), enable_tvm_ffi=bool(ffi)))
    function = getattr(_loaded[-1], _NAME)
    if not ffi:
        function.execution_args = execution_args
        return function, function.run_compiled_program
    # It registers the DSL's launch errors. A process that compiles nothing would get only their codes.
    import cutlass.cutlass_dsl.tvm_ffi_provider  # noqa: F401
    from tvm_ffi.utils.kwargs_wrapper import make_kwargs_wrapper

    # An exported TVM-FFI function takes only positional arguments, so this restores the rest.
    function = make_kwargs_wrapper(function, **ffi[0]._asdict(), map_dataclass_to_tuple=ffi[1])

    def call(*args: Any, **kwargs: Any) -> Any:
        if execution_args.has_pointer_address_arg_specs:
            args, kwargs = execution_args.convert_python_pointer_args_for_tvm_ffi(args, kwargs)
        return function(*args, **kwargs)

    return call, lambda prepared: call(*prepared)


def ffi_signature(dsl: Any, arguments: dict[str, Any]) -> FfiSignature | None:
    """From the arguments of the DSL's `compile_and_cache`. None unless the function uses TVM-FFI."""
    if not dsl.compile_options.enable_tvm_ffi:
        return None
    names = ("function_name", "sig", "full_args", "full_kwargs")
    _, keywords, dataclasses = dsl._tvm_ffi_args_spec_converter(*map(arguments.get, names))
    return keywords, dataclasses
