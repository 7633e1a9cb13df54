"""A loaded function behind the one interface: what it supports, and how to call it."""

import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..case.layouts import LAYOUTS
from ..case.model import Case
from ..cute.modes import NATIVE, NEEDS_A_GPU, choose_mode
from ..errors import Unavailable, UsageError
from ..inputs.guarded import Guarded
from ..inputs.problem import Problem
from .declaration import ATTRIBUTE, Declaration

if TYPE_CHECKING:
    from ..cute.session import Session

# Each keyword parameter, and whether a case needs it.
FEATURES: dict[str, Callable[[Case], bool]] = {
    "scale": lambda case: case.scale is not None,
    "causal": lambda case: case.causal,
    "top_left": lambda case: case.top_left,
    "window": lambda case: case.window is not None,
    "sinks": lambda case: case.sinks,
    "softcap": lambda case: case.softcap is not None,
    "return_lse": lambda case: case.lse_invariant,
}
# Defaults that mean "off". A function that has one keeps it, since it may not expect None.
_OFF = (0, (-1, -1), (None, None))


class Implementation:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.declared: Declaration = getattr(function, ATTRIBUTE, Declaration())
        self.parameters = _feature_parameters(function)
        if self.declared.lse_invariant and "return_lse" not in self.parameters:
            raise UsageError("it declares lse_invariant, so it needs a `return_lse` parameter. Add one.")
        self.mode = NATIVE
        self._session: Session | None = None

    def probe(self, device: str, delay_seed: int = 0) -> str | None:
        """The kernel's version. Raises Unavailable if it can neither run nor be built on this device."""
        if arch := self.declared.cute_arch:
            self.mode = choose_mode(arch, torch.cuda.get_device_capability() if device == "cuda" else None)
            if find_spec("cutlass") is None:
                raise Unavailable(
                    "nvidia-cutlass-dsl is not installed: pip install 'attention-difftest[cute]'"
                )
            from ..cute.session import Session

            self._session = Session(self.mode, arch, delay_seed)
        elif device not in self.declared.devices:
            raise Unavailable(NEEDS_A_GPU if device == "cpu" else "runs only on a CPU: use --device cpu")
        with self._session.active() if self._session else nullcontext():
            version = self.declared.probe(device) if self.declared.probe else None
        return None if version is None else str(version)

    def __call__(self, *arguments: Tensor, **options: Any) -> Any:
        if (session := self._session) is None:
            return self.function(*arguments, **options)
        with session.active():
            returned = self.function(*arguments, **options)
        if session.fault:
            raise session.fault
        if self.mode != NATIVE and not session.reached_a_kernel:
            raise RuntimeError("it declares cute_arch, but called no CuTe DSL kernel that it had compiled")
        return returned

    def declines(self, case: Case) -> str | None:
        """The reason why it does not take this case, if it doesn't."""
        declared = self.declared
        if case.dtype not in declared.dtypes:
            return f"does not take {case.dtype}"
        for feature, needed in FEATURES.items():
            if needed(case) and feature not in self.parameters:
                return f"has no `{feature}` parameter"
        if (case.batch_invariant or case.lse_invariant) and not declared.deterministic:
            return "is not deterministic, so no invariance can hold"
        for dim in (case.head_dim, case.head_dim_v):
            if declared.head_dims is not None and dim not in declared.head_dims:
                return f"does not take head dim {dim}"
        if declared.contiguous and case.layout not in ("bhsd", "bshd", "offset"):
            return "takes only contiguous tensors"
        reason = declared.supports(case) if declared.supports else None
        if reason is not None and not isinstance(reason, str):
            raise TypeError(f"`supports` returned {reason!r}; return None to take a case, or a reason")
        return reason or None


class Call:
    """One implementation with its own guarded copy of one problem."""

    def __init__(self, impl: Implementation, case: Case, problem: Problem, return_lse: bool = True) -> None:
        self._impl = impl
        declared = impl.declared

        def place(name: str, values: Tensor) -> Guarded:
            batch, heads, length, dim = values.shape
            placement = LAYOUTS[case.layout](name, (batch, heads, length, dim))
            if declared.contiguous:
                dense = LAYOUTS[declared.layout](name, (batch, heads, length, dim))
                placement = placement._replace(strides=dense.strides)
            return Guarded(name, values, placement)

        self.inputs = [place("q", problem.q), place("k", problem.k)]
        if not case.k_is_v:
            self.inputs.append(place("v", problem.v))
        q, k, *v = (self._swap(guarded.tensor) for guarded in self.inputs)
        self._arguments = (q, k, v[0] if v else k)
        options = {
            feature: (vars(problem) | {"return_lse": return_lse})[feature] for feature in impl.parameters
        }
        if problem.sinks is not None:
            self.inputs.append(
                Guarded("sinks", problem.sinks.view(1, 1, 1, -1), LAYOUTS["bhsd"]("", (1, 1, 1, 1)))
            )
            options["sinks"] = self.inputs[-1].tensor[0, 0, 0]
        self._options = {
            feature: value
            for feature, value in options.items()
            if value is not None or impl.parameters[feature].default not in _OFF
        }

    def _swap(self, x: Any) -> Any:
        transposed = self._impl.declared.layout == "bshd" and isinstance(x, Tensor) and x.dim() == 4
        return x.transpose(1, 2) if transposed else x

    def __call__(self) -> tuple[Any, Any]:
        """Views of what the kernel returned, in the axis order of the one convention."""
        returned = self._impl(*self._arguments, **self._options)
        out, lse = returned if isinstance(returned, tuple | list) and len(returned) == 2 else (returned, None)
        return self._swap(out), lse

    def natural(self, lse: Tensor) -> Tensor:
        base = self._impl.declared.lse_base
        return lse if base == math.e else (lse.double() * math.log(base)).float()

    def damage(self) -> str | None:
        return next(filter(None, (guarded.damage() for guarded in self.inputs)), None)


def _feature_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Check the signature now, so that a mismatch is one message and not an error for each case."""
    expected = "Write it as `def attention(q, k, v, *, scale, causal)`, or wrap it in such a function."
    inner = inspect.unwrap(function)
    try:
        signature = inspect.signature(inner.forward if isinstance(inner, torch.nn.Module) else function)
    except (TypeError, ValueError):
        raise UsageError(f"its signature cannot be read. {expected}") from None
    found = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if name in FEATURES and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    try:
        signature.bind("q", "k", "v", **found)
    except TypeError as error:
        raise UsageError(
            f"cannot be called ({error}): its signature is {signature}. {expected} "
            f"The known keywords are {', '.join(FEATURES)}."
        ) from None
    return found
