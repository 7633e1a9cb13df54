"""Which kernels FlashAttention 4 launches, seen as it takes each from its caches of compiled kernels."""

from importlib import import_module
from typing import Any

_LAUNCHERS = ("_flash_attn_fwd", "_flash_attn_fwd_combine", "_flash_attn_bwd", "_flash_attn_bwd_sparse_mla")
_TRAITS = {"use_2cta_instrs": "2-CTA", "is_split_kv": "split KV"}


class Recorder:
    """Stands for `cutlass.cute` in FlashAttention's interface alone, so the DSL itself is not patched."""

    def __init__(self, cute: Any) -> None:
        self._cute, self.last_compiled = cute, ""
        self.launched: dict[str, None] = {}  # in order

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cute, name)

    def compile(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        traits = ", ".join(word for name, word in _TRAITS.items() if getattr(kernel, name, False))
        self.last_compiled = type(kernel).__name__ + (f" ({traits})" if traits else "")
        return self._cute.compile(kernel, *args, **kwargs)


class _Cache:
    """FlashAttention looks up just the kernel that it launches next, even when it only compiles."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._entries: dict[object, tuple[Any, str]] = {}

    def __setitem__(self, key: object, compiled: Any) -> None:
        self._entries[key] = compiled, self._recorder.last_compiled
        self._recorder.launched[self._recorder.last_compiled] = None

    def __getitem__(self, key: object) -> Any:
        compiled, name = self._entries[key]
        self._recorder.launched[name] = None
        return compiled

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: object) -> Any:
        return self[key] if key in self._entries else None

    def clear(self) -> None:
        self._entries.clear()


def launched() -> dict[str, None]:
    """The names of the kernels launched since the caller last cleared this.

    The first call replaces FlashAttention's caches, since what they hold, in memory or on disk, has no name.
    """
    interface: Any = import_module("flash_attn.cute.interface")
    if not hasattr(interface.cute, "launched"):
        interface.cute = Recorder(interface.cute)
        for name in vars(interface).keys() & _LAUNCHERS:
            getattr(interface, name).compile_cache = _Cache(interface.cute)
    return interface.cute.launched
