"""Which cases a function supports, by its keyword parameters and its decorator."""

import inspect
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

import torch

from ..errors import UsageError
from ..spec.case import Case
from .declaration import ATTRIBUTE, Declaration

# Each keyword parameter, and whether a case needs it.
FEATURES: dict[str, Callable[[Case], bool]] = {
    "scale": lambda case: case.scale is not None,
    "causal": lambda case: case.causal,
    "top_left": lambda case: case.top_left,
    "window": lambda case: case.window is not None,
    "sinks": lambda case: case.sinks,
    "softcap": lambda case: case.softcap is not None,
    "return_lse": lambda case: case.lse_invariant,
    "cu_seqlens_q": lambda case: case.packed,
    "cu_seqlens_k": lambda case: case.packed and not case.page_size,
    "max_seqlen_q": lambda case: False,
    "max_seqlen_k": lambda case: False,
    "page_table": lambda case: case.page_size is not None,
    "seqlens_k": lambda case: case.cached,
    "num_splits": lambda case: case.splits is not None,
    "mask": lambda case: case.mask is not None,
    "indices": lambda case: case.topk is not None,
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), lambda case: case.dtype == "fp8"),
}
# Defaults that mean "off". A function that has one keeps it, since it may not expect None.
_OFF = (0, (-1, -1), (None, None))
_KEEP_ANY_DEFAULT = ("num_splits", "q_scale", "k_scale", "v_scale")


class Support:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.declared: Declaration = getattr(function, ATTRIBUTE, Declaration())
        self.parameters = _feature_parameters(function)
        self._unknown = [name for name in list(_signature(function).parameters)[3:] if name not in FEATURES]
        if self.declared.lse_invariant and "return_lse" not in self.parameters:
            raise UsageError("it declares lse_invariant, so it needs a `return_lse` parameter. Add one.")

    def keywords(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Those that the function takes. A feature that is off is None, or keeps its default."""

        def keeps_default(name: str, default: Any) -> bool:
            return default is not inspect.Parameter.empty if name in _KEEP_ANY_DEFAULT else default in _OFF

        return {
            name: offered.get(name)
            for name, parameter in self.parameters.items()
            if offered.get(name) is not None or not keeps_default(name, parameter.default)
        }

    def declines(self, case: Case) -> str | None:
        """The reason why it does not take this case, if it doesn't."""
        declared = self.declared
        if case.dtype not in declared.dtypes:
            return f"does not take {case.dtype}"
        for feature, needed in FEATURES.items():
            if needed(case) and feature not in self.parameters:
                return f"has no `{feature}` parameter{_near_miss(self._unknown, feature)}"
        if case.backward and not declared.backward:
            return "does not declare backward=True"
        if (case.batch_invariant or case.lse_invariant) and not declared.deterministic:
            return "is not deterministic, so no invariance can hold"
        for dim in (case.head_dim, case.head_dim_v):
            if declared.head_dims is not None and dim not in declared.head_dims:
                return f"does not take head dim {dim}"
        if declared.contiguous and (case.far or case.layout not in ("bhsd", "bshd", "offset")):
            return "takes only contiguous tensors"
        reason = declared.supports(case) if declared.supports else None
        if reason is not None and not isinstance(reason, str):
            raise TypeError(f"`supports` returned {reason!r}; return None to take a case, or a reason")
        return reason or None


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    inner = inspect.unwrap(function)
    return inspect.signature(inner.forward if isinstance(inner, torch.nn.Module) else function)


def _near_miss(unknown: Sequence[str], feature: str) -> str:
    """A misspelt keyword with a default would otherwise only cost its cases."""
    return "".join(f", though it has `{name}`" for name in get_close_matches(feature, unknown, 1, 0.8))


def _feature_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Check the signature now, so that a mismatch is one message and not an error for each case."""
    expected = "Write it as `def attention(q, k, v, *, scale, causal)`, or wrap it in such a function."
    try:
        signature = _signature(function)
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
