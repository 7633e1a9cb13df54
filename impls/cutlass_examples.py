"""The FMHA examples in the user's own CUTLASS checkout. No wheel ships them."""

import functools
import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from difftest import Case, Unavailable
from difftest.toolchain.stored import StoredKernels

from . import masks, needs

_EXAMPLES = "examples/python/CuTeDSL"
_REMEDY = "set CUTLASS_PATH to a checkout of github.com/NVIDIA/cutlass"


def _root() -> Path:
    if not os.environ.get("CUTLASS_PATH"):
        raise Unavailable(_REMEDY)
    return Path(os.environ["CUTLASS_PATH"]).expanduser().resolve() / _EXAMPLES


def version(relative: str) -> str:
    """The DSL's version, and a digest of the example, since a checkout may be at any commit or edited."""
    dsl = needs.package("nvidia-cutlass-dsl", "pip install 'attention-difftest[cute]'")
    example = load(relative)
    helpers = getattr(example, "fmha_utils", None) or example.MLAStaticTileScheduler
    sources = (Path(inspect.getfile(part)).read_bytes() for part in (example, helpers))
    return f"{dsl}+example.{hashlib.sha256(b''.join(sources)).hexdigest()[:8]}"


@functools.cache
def load(relative: str) -> ModuleType:
    root = _root()
    if not (path := root / relative).is_file():
        raise Unavailable(f"CUTLASS_PATH has no {_EXAMPLES}/{relative}: {_REMEDY}")
    kernels(relative)  # It reads the sources now.
    name = "_cutlass_example_" + relative.removesuffix(".py").replace("/", "_")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    example = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The examples import a top-level `helpers`, a name that a user's kernel may well use too.
    theirs, before = _take_helpers(), set(sys.modules)
    sys.path.insert(0, str(root))
    try:
        spec.loader.exec_module(example)
        new = (sys.modules[name] for name in sorted(set(sys.modules) - before))
        files = (vars(module).get("__file__") for module in new if inspect.ismodule(module))
        kernels(relative).include(Path(file) for file in files if file and Path(file).is_relative_to(root))
    except Exception as error:
        raise Unavailable(
            f"{relative} fails to import ({type(error).__name__}: {error}): "
            "use a checkout that matches the installed nvidia-cutlass-dsl"
        ) from None
    finally:
        sys.path.remove(str(root))
        _take_helpers()
        sys.modules.update(theirs)
    return example


def _take_helpers() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "helpers"}


def check_signature(function: Callable[..., Any], expected: Sequence[str]) -> None:
    """The examples change between releases, and arguments in the wrong places could still compile."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    known, extra = parameters[: len(expected)], parameters[len(expected) :]
    if [p.name for p in known] != list(expected) or any(p.default is p.empty for p in extra):
        raise Unavailable(
            f"the example's {function.__qualname__} takes ({', '.join(p.name for p in parameters)}), "
            f"and this adapter knows ({', '.join(expected)}): check out CUTLASS at 7107b055"
        )


def declines(case: Case) -> str | None:
    if case.misshape:
        return "has no entry point that checks shapes: the example's script makes its own tensors"
    if case.head_dim != case.head_dim_v:
        return "needs Dv equal to D"
    if case.dtype == "fp8" and case.batch * case.heads_kv > 1:
        return "takes one FP8 scale for each tensor, so one batch entry and KV head"
    return "does not support rows that see no key" if case.has_empty_rows else None


@functools.cache
def kernels(relative: str) -> StoredKernels:
    folders = (_root() / relative).parent, _root() / "helpers", Path(__file__).parent
    return StoredKernels(folders, ignored=("CUTLASS_PATH",))


def to_cute(x: Tensor, leading_dim: int) -> Any:
    import cutlass
    from cutlass import cute

    narrow = x.dtype == torch.float8_e4m3fn
    tensor = cute.runtime.from_dlpack(x.view(torch.int8) if narrow else x, assumed_align=16)
    if narrow:
        tensor.element_type = cutlass.Float8E4M3FN
    return tensor.mark_layout_dynamic(leading_dim=leading_dim)


def number(scale: Tensor | None) -> float:
    """The examples take FP8's scales from the host. A run that only compiles has no values."""
    return 1.0 if scale is None or scale.untyped_storage().device.type == "meta" else float(scale)


def mask_arguments(
    example: ModuleType, ragged: bool, causal: bool, window: masks.Window, top_left: bool
) -> tuple[Any, int | None, int | None]:
    """The mask type and the two sides of the window, chosen as the examples' own `run` does."""
    kinds = example.fmha_utils.MaskEnum
    left, right = window or (None, None)
    if causal or window:
        return kinds.WINDOW_MASK if top_left else kinds.WINDOW_MASK_INFERENCE, left, 0 if causal else right
    return kinds.RESIDUAL_MASK if ragged else kinds.WINDOW_MASK, None, None
