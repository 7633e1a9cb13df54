"""FlashAttention 4's caches of compiled kernels, which here name what it launches, and last on disk."""

import functools
import inspect
from importlib import import_module
from typing import Any

from difftest.toolchain.stored import StoredKernels, folders_of

_LAUNCHERS = ("_flash_attn_fwd", "_flash_attn_fwd_combine", "_flash_attn_bwd", "_flash_attn_bwd_sparse_mla")
_TRAITS = {"use_2cta_instrs": "2-CTA", "is_split_kv": "split KV"}
# The adapter sets these only where there is no GPU to ask.
_SET_HERE = ("FLASH_ATTENTION_NUM_SMS", "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED")


@functools.cache
def stored() -> StoredKernels:
    """The first call reads the sources, and must precede their import."""
    return StoredKernels([*folders_of("flash_attn.cute"), *folders_of("quack")], ignored=_SET_HERE)


class Recorder:
    """Stands for `cutlass.cute` in FlashAttention's interface alone, so the DSL itself is not patched."""

    def __init__(self, cute: Any) -> None:
        self._cute, self.last_compiled = cute, ""
        self.missed: object = None  # FlashAttention compiles a kernel right after it misses its key.
        self.launched: dict[str, None] = {}  # in order

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cute, name)

    def compile(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        traits = ", ".join(word for name, word in _TRAITS.items() if getattr(kernel, name, False))
        self.last_compiled = type(kernel).__name__ + (f" ({traits})" if traits else "")
        key, self.missed = self.missed, None
        if key is None:
            return self._cute.compile(kernel, *args, **kwargs)
        return stored().compile((self.last_compiled, key), kernel, *args, **kwargs)


class _Cache:
    """FlashAttention looks up just the kernel that it launches next, even when it only compiles."""

    def __init__(self, recorder: Recorder, launcher: str) -> None:
        self._recorder, self._launcher = recorder, launcher
        self._entries: dict[object, tuple[Any, str]] = {}

    def __setitem__(self, key: object, compiled: Any) -> None:
        self._entries[key] = compiled, self._recorder.last_compiled
        self[key]

    def __getitem__(self, key: object) -> Any:
        compiled, name = self._entries[key]
        if self._launcher in _LAUNCHERS:
            self._recorder.launched[name] = None
        return compiled

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: object) -> Any:
        self._recorder.missed = None if key in self._entries else (self._launcher, key)
        return None if self._recorder.missed else self[key]

    def clear(self) -> None:
        self._entries.clear()


def launched() -> dict[str, None]:
    """The names of the kernels launched since the caller last cleared this.

    The first call replaces FlashAttention's caches, since what they hold, in memory or on disk, has no name.
    """
    interface: Any = import_module("flash_attn.cute.interface")
    if not hasattr(interface.cute, "launched"):
        interface.cute = Recorder(interface.cute)
        for name, value in vars(interface).items():
            if inspect.isfunction(value) and hasattr(value, "compile_cache"):
                vars(value)["compile_cache"] = _Cache(interface.cute, name)
    return interface.cute.launched
