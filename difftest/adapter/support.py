"""Which cases a function supports, by its keyword parameters and its decorator."""

import inspect
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

import torch

from ..errors import UsageError
from ..inputs.formats import KVFormat
from ..spec.case import KEYWORDS, Case
from .declaration import ATTRIBUTE, Declaration

# Defaults that mean "off". A function that has one keeps it, since it may not expect None.
_OFF = (0, (-1, -1), (None, None))
_KEEP_ANY_DEFAULT = ("num_splits", "q_scale", "k_scale", "v_scale", "kv_format", "head_dim_v", "plan")
# Physical indices say all that these do, unless something else depends on a key's position.
_IN_PHYSICAL_INDICES = ("page_table", "seqlens_k", "causal", "top_left")
# As FlashAttention, vLLM and torch have them.
_OTHER_NAMES = {
    "softmax_scale": "scale",
    "sm_scale": "scale",
    "block_table": "page_table",
    "cache_seqlens": "seqlens_k",
    "seqused_k": "seqlens_k",
    "window_size": "window",
    "attn_mask": "mask",
}


class Support:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.declared: Declaration = getattr(function, ATTRIBUTE, Declaration())
        self.parameters = _feature_parameters(function)
        self._unknown = [name for name in list(_signature(function).parameters)[3:] if name not in KEYWORDS]
        if self.declared.lse_invariant and "return_lse" not in self.parameters:
            raise UsageError("it declares lse_invariant, so it needs a `return_lse` parameter. Add one.")
        if self.declared.plan and "plan" not in self.parameters:
            raise UsageError("it declares a plan, so it needs a `plan` parameter. Add one.")
        for name in self.declared.requires:
            if name not in self.parameters:
                raise UsageError(f"it requires `{name}`, so it needs a `{name}` parameter. Add one.")
        try:
            self.planner = Support(self.declared.plan) if self.declared.plan else None
        except UsageError as error:
            raise UsageError(f"its planning step: {error}") from None

    def keywords(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Return the offered keywords that it takes. One that is off is None, or keeps its default."""

        def keeps_default(name: str, default: Any) -> bool:
            return default is not inspect.Parameter.empty if name in _KEEP_ANY_DEFAULT else default in _OFF

        return {
            name: offered.get(name)
            for name, parameter in self.parameters.items()
            if offered.get(name) is not None or not keeps_default(name, parameter.default)
        }

    @property
    def misspelt(self) -> dict[str, str]:
        """Each parameter that is no keyword but looks like one that the function lacks, with that keyword."""
        absent = [name for name in KEYWORDS if name not in self.parameters]
        return {name: near for name in self._unknown for near in _meant(name, absent)}

    def declines(self, case: Case) -> str | None:
        """Return why the function does not support this case, or None if it does."""
        declared = self.declared
        if case.dtype not in declared.dtypes:
            return f"does not take {case.dtype}"
        if case.kv_format not in declared.kv_formats:
            return (
                f"does not take kv_format {case.kv_format}"
                if case.kv_format
                else "takes only a quantised cache"
            )
        for name in declared.requires:
            if not KEYWORDS[name](case):
                return f"takes only cases with `{name}`"
        taken = set(self.parameters)
        if case.topk and "physical_indices" in taken:
            taken |= {"indices", *(() if case.window or case.mask or case.alibi else _IN_PHYSICAL_INDICES)}
        for feature, needed in KEYWORDS.items():
            if needed(case) and feature not in taken:
                return f"has no `{feature}` parameter{_near_miss(self._unknown, feature)}"
        for name, needs in (
            ("varlen_indices", case.topk and case.packed and "physical_indices" not in taken),
            ("out_of_range_indices", case.out_of_range),
            ("any_last_stride", case.layout == "bhds"),
            ("cuda_graph", case.replay == "graph"),
        ):
            if needs and not getattr(declared, name):
                return f"does not declare {name}=True"
        if misfit := _format_misfit(declared, case):
            return misfit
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


def _format_misfit(declared: Declaration, case: Case) -> str | None:
    """Why the case's sizes don't fit the kernel's own cache format or its format for Q."""
    conventions = declared.conventions(case)
    of_q = KVFormat.named(x) if isinstance(x := conventions.q_format, str) else x
    stored = {case.head_dim, case.head_dim if case.shares_kv else case.head_dim_v}
    for format, dims in ((conventions.own_format, stored), (of_q, {case.head_dim})):
        for dim in dims if format else ():
            assert format
            if (
                format.head_dim not in (None, dim)
                or dim <= format.rope
                or (dim - format.rope) % (format.block or 1)
            ):
                return f"{type(format).__name__} does not take head dim {dim}"
    own, pages = conventions.own_format, {case.page_size, case.extra_page_size or case.page_size}
    if own and own.page_size and pages != {own.page_size}:
        return f"{type(own).__name__} takes only pages of {own.page_size}"
    if own and not own.any_page_stride and case.far in ("k_batch", "v_batch"):
        return f"{type(own).__name__} does not set any_page_stride, so no page can lie past 2^32"
    return None


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    inner = inspect.unwrap(function)
    return inspect.signature(inner.forward if isinstance(inner, torch.nn.Module) else function)


def _meant(name: str, keywords: Sequence[str]) -> list[str]:
    """The one of these keywords that a parameter stands for, if any."""
    return get_close_matches(_OTHER_NAMES.get(name, name), keywords, 1, 0.8)


def _near_miss(unknown: Sequence[str], feature: str) -> str:
    """Return a hint at a misspelt parameter, which would otherwise only make cases skip."""
    return "".join(f", though it has `{name}`" for name in unknown if _meant(name, [feature]))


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
        if name in KEYWORDS and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    try:
        signature.bind("q", "k", "v", **found)
    except TypeError as error:
        raise UsageError(
            f"cannot be called ({error}): its signature is {signature}. {expected} "
            f"The known keywords are {', '.join(KEYWORDS)}."
        ) from None
    return found
