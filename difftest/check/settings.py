"""Settings of the whole process that a kernel may change, such as grad mode, TF32 or the working directory.

Kernels share a process with each other and with the oracle, so each change is undone after the call.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import backends, cuda

Values = dict[str, Any]  # by the name of a setting, or by "$NAME" for an environment variable


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object] | None  # None if it cannot be set from outside


def _attribute(owner: object, name: str) -> Setting:
    return Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _autocast(device: str) -> Setting:
    def set_autocast(dtype: torch.dtype | None) -> None:
        torch.set_autocast_enabled(device, dtype is not None)
        torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))
        torch.clear_autocast_cache()

    return Setting(
        lambda: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None, set_autocast
    )


# A general one comes before those that it overrides.
_PRECISIONS: tuple[Any, ...] = (
    backends.mkldnn,
    backends,
    backends.cudnn,
    backends.cuda.matmul,
    backends.mkldnn.matmul,  # type: ignore[attr-defined]
)


def _matmul_precision() -> tuple[str, ...]:
    """torch keeps it twice, for its older and its newer API, and the older raises if the two disagree."""
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "highest"
    return older, *(owner.fp32_precision for owner in _PRECISIONS)


def _set_matmul_precision(values: tuple[str, ...]) -> None:
    torch.set_float32_matmul_precision(values[0])
    for owner, value in zip(_PRECISIONS, values[1:], strict=True):
        if owner.fp32_precision != value:
            owner.fp32_precision = value


def _side_stream() -> dict[str, int] | None:
    """As plain numbers, since a Stream is neither equal nor unequal to None."""
    if not (cuda.is_initialized() and (stream := cuda.current_stream()).cuda_stream):
        return None
    return {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}


def _set_stream(identity: dict[str, int] | None) -> None:
    stream = cuda.Stream(**identity) if identity else cuda.default_stream()
    stream.wait_stream(cuda.current_stream())  # The outputs are read on the stream that follows.
    cuda.set_stream(stream)


def _dynamo(name: str) -> Setting:
    """With either option on, `torch.compile` would run plain torch in the place of a kernel."""
    return Setting(
        lambda: getattr(sys.modules.get("torch._dynamo.config"), name, False),
        lambda value: setattr(sys.modules["torch._dynamo.config"], name, value),
    )


def _strict_filters() -> list[Any]:
    """The filters that make errors of whole kinds of warning. Libraries add narrower ones for themselves."""
    return [
        x
        for x in warnings.filters
        if x[0] == "error" and not (x[1] or x[3]) and x[2].__module__ == "builtins"
    ]


def _set_strict_filters(filters: list[Any]) -> None:
    strict = _strict_filters()
    vars(warnings)["filters"][:] = [x for x in warnings.filters if x not in strict]
    for action, _, category, *_ in reversed(filters):
        warnings.simplefilter(action, category)


def _directory() -> str:
    """Unlike `os.getcwd`, it answers for a folder that has been deleted."""
    return os.readlink("/proc/self/cwd")


_STATE = {
    "the working directory": Setting(_directory, os.chdir),
    "a closed standard stream": Setting(
        lambda: [x and x.closed for x in (sys.__stdout__, sys.__stderr__)], None
    ),
    "grad mode": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "inference mode": Setting(torch.is_inference_mode_enabled, None),
    "anomaly mode": Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "CPU autocast": _autocast("cpu"),
    "CUDA autocast": _autocast("cuda"),
    "the default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "the default device": Setting(
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "a torch function or dispatch mode": Setting(
        lambda: (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()), None
    ),
    "the current GPU": Setting(
        lambda: cuda.is_initialized() and cuda.current_device(), lambda gpu: cuda.set_device(int(gpu))
    ),
    "the current stream": Setting(_side_stream, _set_stream),
    "CUDA's sync debug mode": Setting(
        lambda: cuda.is_initialized() and cuda.get_sync_debug_mode(),
        lambda mode: cuda.set_sync_debug_mode(int(mode)),
    ),
}
# A kernel may configure these once, in its first call, so they stay in force for that kernel's calls.
_CONFIGURATION = {
    "warnings as errors": Setting(_strict_filters, _set_strict_filters),
    "sys.stdout": _attribute(sys, "stdout"),
    "sys.stderr": _attribute(sys, "stderr"),
    "the number of threads": Setting(torch.get_num_threads, torch.set_num_threads),
    # Loading a library that was built with -ffast-math turns this on.
    "flushing of denormals": Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "deterministic algorithms": Setting(
        torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    ),
    "the precision of float32 matmuls": Setting(_matmul_precision, _set_matmul_precision),
    **{
        f"torch.backends.cuda.matmul.{name}": _attribute(backends.cuda.matmul, name)
        for name in (
            "allow_bf16_reduced_precision_reduction",
            "allow_fp16_reduced_precision_reduction",
            "allow_fp16_accumulation",
        )
    },
    **{
        f"torch.backends.cudnn.{name}": _attribute(backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic")
    },
    **{
        f"SDPA's {name} backend": Setting(
            getattr(backends.cuda, f"{name}_sdp_enabled"),
            getattr(backends.cuda, f"enable_{name}_sdp"),
        )
        for name in ("flash", "mem_efficient", "cudnn", "math")
    },
    "the precision of SDPA's math backend": Setting(
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
        backends.cuda.allow_fp16_bf16_reduction_math_sdp,
    ),
    # Some libraries tell their users to replace it.
    "F.scaled_dot_product_attention": _attribute(torch.nn.functional, "scaled_dot_product_attention"),
    **{f"torch._dynamo.config.{name}": _dynamo(name) for name in ("disable", "suppress_errors")},
}
SETTINGS = _STATE | _CONFIGURATION


class NotRestored(RuntimeError):
    """A setting could not be put back, so the process is unfit for further calls."""


def is_configuration(name: str) -> bool:
    return name not in _STATE


@contextmanager
def scoped(values: Mapping[str, Any], changes: Values, is_own: Callable[[str], bool]) -> Iterator[None]:
    """Apply `values` for a block, add to `changes` what the block changed, and put everything back.

    Libraries set environment variables for themselves, so only those for which `is_own` holds count.
    """
    before = _read()
    _write(values, before)
    start = _read() if values else before
    try:
        yield
    finally:
        after = _read()
        if after != start or values:
            names = [*SETTINGS, *sorted((start.keys() | after.keys()) - SETTINGS.keys())]
            changed = [name for name in names if after.get(name) != start.get(name)]
            changes |= {name: after.get(name) for name in changed if name in SETTINGS or is_own(name[1:])}
            _write({name: before.get(name) for name in names if name in changes or name in values}, after)
            now = _read()
            if stuck := [name for name in SETTINGS if now[name] != before[name]]:
                raise NotRestored(f"it left {' and '.join(stuck)} changed, which cannot be undone")


def _read() -> Values:
    return {name: setting.get() for name, setting in SETTINGS.items()} | _environment()


def _environment() -> Values:
    """Decoding every variable would take longer than a small kernel, so it is done only after a change."""
    global _decoded
    if (raw := vars(os.environ)["_data"]) != _decoded[0]:
        _decoded = dict(raw), {f"${name}": value for name, value in os.environ.items()}
    return _decoded[1]


_decoded: tuple[dict[bytes, bytes], Values] = {}, {}


def _write(values: Mapping[str, Any], current: Values) -> None:
    for name, value in values.items():
        if value == current.get(name):
            continue
        if name in SETTINGS:
            if setter := SETTINGS[name].set:
                setter(value)
        elif value is None:
            del os.environ[name[1:]]
        else:
            os.environ[name[1:]] = value
