"""A loaded function behind the one interface: what it supports, and the session in which it runs."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from difflib import get_close_matches
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from ..case.model import Case
from ..cute.modes import COMPILED, HOOKS, NATIVE, NEEDS_A_GPU, choose_mode, hooks_enabled, runs_natively
from ..cute.target import H100, local_target, named_target
from ..errors import Unavailable, UsageError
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


class Implementation:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.declared: Declaration = getattr(function, ATTRIBUTE, Declaration())
        self.parameters = _feature_parameters(function)
        self._unknown = [name for name in list(_signature(function).parameters)[3:] if name not in FEATURES]
        if self.declared.lse_invariant and "return_lse" not in self.parameters:
            raise UsageError("it declares lse_invariant, so it needs a `return_lse` parameter. Add one.")
        self.mode = NATIVE
        self.target, self.arch = H100, self.declared.cute_arch  # what it is built for, if it is only built
        self._session: Session | None = None

    def probe(self, device: str, delay_seed: int = 0) -> str | None:
        """The kernel's version. Raises Unavailable if it can neither run nor be built on this device."""
        if arch := self.declared.cute_arch:
            self._prepare_dsl(arch, device, delay_seed)
        elif device not in self.declared.devices:
            raise Unavailable(NEEDS_A_GPU if device == "cpu" else "runs only on a CPU: use --device cpu")
        with self._on_target(), self._session.active() if self._session else nullcontext():
            version = self.declared.probe(device) if self.declared.probe else None
        return None if version is None else str(version)

    def _prepare_dsl(self, arch: str, device: str, delay_seed: int) -> None:
        """Choose the mode, and make the session unless the hooks are off."""
        if device != "cuda" and arch == "native" and not named_target():
            raise Unavailable(NEEDS_A_GPU)
        self.mode = choose_mode(arch, torch.cuda.get_device_capability() if device == "cuda" else None)
        if find_spec("cutlass") is None:
            raise Unavailable("nvidia-cutlass-dsl is not installed: pip install 'attention-difftest[cute]'")
        if not hooks_enabled():
            return
        try:
            from ..cute.session import Session
        except ImportError as error:
            raise Unavailable(
                f"difftest's hooks do not load with this CuTe DSL ({error}): "
                f"pip install 'attention-difftest[cute]', or set {HOOKS}=0 for a native run"
            ) from None
        native = False
        if self.mode == COMPILED:
            gpu = named_target() or local_target() or H100
            native = runs_natively(arch, gpu.capability)
            # Every architecture that can be declared runs on Hopper.
            self.target = gpu if native or gpu.capability[0] == 9 else H100
            self.arch = arch = gpu.arch if native else arch
        self._session = Session(self.mode, arch, delay_seed, lowers=not native)

    def _on_target(self) -> AbstractContextManager[object]:
        return self.target.as_current_device() if self.mode == COMPILED else nullcontext()

    def keywords(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Those that the function takes. A feature that is off is None, or keeps its default."""

        def keeps_default(name: str, default: Any) -> bool:
            return default is not inspect.Parameter.empty if name in _KEEP_ANY_DEFAULT else default in _OFF

        return {
            name: offered.get(name)
            for name, parameter in self.parameters.items()
            if offered.get(name) is not None or not keeps_default(name, parameter.default)
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around each call of the function, and its backward pass."""
        if (session := self._session) is None:
            yield
            return
        with self._on_target(), session.active():
            yield
        if session.fault:
            raise session.fault
        if self.mode != NATIVE and not session.reached_a_kernel:
            raise RuntimeError("it declares cute_arch, but called no CuTe DSL kernel that it had compiled")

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
        with self._on_target():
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
