"""`FmhaKernel`, and a plain function on torch tensors."""

import functools
import math
from typing import Any

import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.utils import HardwareInfo
from torch import Tensor

from . import entries, splits, tensors
from .config import HEAD_DIMS, WIDEST_PV_TILE, Config, HopperConfig, for_hopper
from .softmax import LOG2E

_ARCHS = ("sm_100a", "sm_90a")


@functools.cache
def _sms(device: int) -> int:
    return int(HardwareInfo(device).get_device_multiprocessor_count())


class FmhaKernel:
    """Attention of many query heads over shared K and V. docs/fmha.md describes its two call forms.

    It compiles once for each dtype, head dim and P path, and again for split-KV. Compiled code cannot
    raise, so for a bad shape or stride the CuTe form prints the reason, and its launch fails.

    Args:
        head_dim: 64, 128, 256 or 512.
        s_k: Not used. Each call reads the number of keys from k.
        num_query_heads: How many heads are packed into M, one after another, in CuTe tensors.
        batch_size: Not used. Each call reads it from q.
        use_smem_p: Pass P through shared memory, and not through TMEM.
        normalize: If False, the output is `exp(s - row max) @ v`, with no share for the sink.
        head_dim_v: Defaults to `head_dim`.
        scale: Defaults to `head_dim ** -0.5`.
        causal: Token i sees the keys up to its diagonal, `i + Sk - Sq`.
        top_left: The diagonal is `i` instead.
        window: (left, right): a token sees that many keys on each side of its diagonal.
        pack_heads: For torch tensors, let heads share an M tile where their strides allow it.
        num_splits: For torch tensors, how many CTAs share the keys of an M tile. 0 chooses by the shape.
            Their float32 parts are added in a fixed order.
        arch: "sm_100a", or "sm_90a" for the native Hopper path. It is never chosen for you.
    """

    def __init__(
        self,
        head_dim: int,
        s_k: int | None = None,
        num_query_heads: int = 1,
        batch_size: int = 1,
        use_smem_p: bool = False,
        normalize: bool = False,
        *,
        head_dim_v: int | None = None,
        scale: float | None = None,
        causal: bool = False,
        top_left: bool = False,
        window: tuple[int, int] | None = None,
        pack_heads: bool = True,
        num_splits: int = 1,
        arch: str = "sm_100a",
    ) -> None:
        self.head_dim, self.head_dim_v = head_dim, head_dim if head_dim_v is None else head_dim_v
        self.s_k, self.num_query_heads, self.batch_size = s_k, num_query_heads, batch_size
        self.use_smem_p, self.normalize, self.pack_heads = bool(use_smem_p), bool(normalize), pack_heads
        self.scale, self.causal, self.top_left, self.window = scale, causal, top_left, window
        self.num_splits, self.arch = num_splits, arch
        self._check()
        # cute.compile looks for this attribute and needs a jit function. A plain call goes to the class's.
        vars(self)["__call__"] = self._on_matrices

    @property
    def pv_n_tile(self) -> int:
        """Columns of V for one CTA."""
        return min(self.head_dim_v, WIDEST_PV_TILE)

    @property
    def n_pv_tiles(self) -> int:
        return self.head_dim_v // self.pv_n_tile

    def _config(self, whole_v: bool = True) -> Config | HopperConfig:
        """The scripts' matrices may hold just one PV tile of V."""
        if self.arch == "sm_90a":
            width = self.head_dim_v if whole_v else self.pv_n_tile
            return for_hopper(self.head_dim, width, _sms(torch.cuda.current_device()))
        return Config(self.head_dim, self.pv_n_tile, bool(self.use_smem_p))

    @property
    def _scale_log2(self) -> float:
        return float(self.head_dim**-0.5 if self.scale is None else self.scale) * LOG2E

    def _check(self) -> None:
        for name in ("head_dim", "head_dim_v"):
            if not isinstance(value := getattr(self, name), int) or value not in HEAD_DIMS:
                raise ValueError(f"{name} = {value!r} is not supported. Use 64, 128, 256 or 512.")
        for name in ("s_k", "num_query_heads", "batch_size"):
            if not _counts(value := getattr(self, name), 1) and (name, value) != ("s_k", None):
                raise ValueError(f"{name} = {value!r} is not supported. Use a whole number of 1 or more.")
        if self.scale is not None and not (isinstance(self.scale, int | float) and math.isfinite(self.scale)):
            raise ValueError(f"scale = {self.scale!r} is not supported. Use a finite number.")
        sides = (0, 0) if self.window is None else self.window
        if not (isinstance(sides, tuple | list) and len(sides) == 2 and all(_counts(x, 0) for x in sides)):
            raise ValueError(f"window = {self.window!r} is not supported. Use (left, right), each 0 or more.")
        if not _counts(self.num_splits, 0) or self.num_splits > splits.MOST:
            raise ValueError(
                f"num_splits = {self.num_splits!r} is not supported. Use 1 to {splits.MOST}, or 0."
            )
        if self.arch not in _ARCHS:
            raise ValueError(f'arch = {self.arch!r} is not supported. Use "sm_100a" or "sm_90a".')
        if self.use_smem_p and self.arch == "sm_90a":
            raise ValueError("use_smem_p = True is not supported on sm_90a, where P stays in registers.")

    def _reach(self, tokens: Any, keys: Any) -> tuple[Any, Any]:
        """Token t sees the keys from t + the first of these to t + the second."""
        far = tensors.MOST_ROWS
        left, right = self.window or (far, far)
        diagonal = 0 if self.top_left else keys - tokens
        return diagonal - min(left, far), diagonal + (0 if self.causal else min(right, far))

    def __call__(
        self, q: Any, k: Any, v: Any, o: Any, stream: Any = None, lse: Any = None, sinks: Any = None
    ) -> None:
        """Write `o`, and `lse` if it is given. The stream defaults to torch's current one."""
        if not isinstance(q, cute.Tensor):
            tensors.check_query(q)
        if stream is None:
            stream = torch.cuda.current_stream(q.device if isinstance(q, Tensor) else None)
        if not isinstance(stream := getattr(stream, "cuda_stream", stream), int | CUstream):
            raise TypeError(f"stream is a {type(stream).__name__}. Use a CUstream, or a torch stream.")
        stream = CUstream(stream) if isinstance(stream, int) else stream
        if isinstance(q, Tensor):
            self._on_torch(q, tensors.with_heads("k", k), tensors.with_heads("v", v), o, stream, lse, sinks)
        else:
            self._on_matrices(q, k, v, o, stream, lse, sinks)

    @cute.jit
    def _on_matrices(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        o: cute.Tensor,
        stream: CUstream,
        lse: cute.Tensor | None = None,
        sinks: cute.Tensor | None = None,
    ) -> None:
        entries.trace_on_matrices(self, [q, k, v, o], stream, lse, sinks)

    def _on_torch(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        stream: CUstream,
        lse: Tensor | None,
        sinks: Tensor | None,
    ) -> None:
        named = {"q": q, "k": k, "v": v, "o": o, "lse": lse, "sinks": sinks}
        tensors.check(named, q, k, self.head_dim, self.head_dim_v)
        if q.device.index != torch.cuda.current_device():
            raise ValueError(f"q is on {q.device}, which is not the current device. Use torch.cuda.device.")
        if not q.numel():
            return
        config, tokens, keys, group = self._config(), q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
        steps = tensors.packing(group, q, o) if self.pack_heads and tokens % config.tile_m else None
        packed, (token_step, head_step) = (group, steps) if steps else (1, (1, tokens))
        shape, reach = (q.shape[0], q.shape[1] // packed, tokens * packed), self._reach(tokens, keys)
        count = self.num_splits or splits.choose(
            shape[0] * shape[1] * -(-shape[2] // config.tile_m) * self.n_pv_tiles,
            min(keys, tokens + reach[1]) - max(reach[0], 0),
            _sms(q.device.index),
        )
        words = [
            *tensors.matrices(q, packed, head_step),
            *tensors.matrices(k),
            *tensors.matrices(v),
            *tensors.matrices(o, packed, head_step),
            *tensors.reversed_axes(lse, 3),
            *tensors.reversed_axes(sinks, 1),
            *(tokens, packed, token_step > 1, keys, *reach, bool(self.normalize)),
        ]
        if count > 1:
            parts, statistics = tensors.workspace(q.device, stream, count, *shape, self.head_dim_v)
            words += [*tensors.matrices(parts), *tensors.reversed_axes(statistics, 4), count]
        dtype = tensors.DTYPES[q.dtype]
        entries.run_on_pointers(config, q.device.index, dtype, words, count > 1, self._scale_log2, stream)


def _counts(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    top_left: bool = False,
    window: tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    use_smem_p: bool = False,
    normalize: bool = True,
    pack_heads: bool = True,
    return_lse: bool = True,
    num_splits: int = 1,
    arch: str = "sm_100a",
) -> tuple[Tensor, Tensor | None]:
    """The output and the LSE, for q of (B, H, T, D), and k and v of (B, Sk, D) or (B, Hkv, Sk, D)."""
    tensors.check_query(q)
    batch, heads, tokens, head_dim = q.shape
    kernel = FmhaKernel(
        head_dim,
        use_smem_p=use_smem_p,
        normalize=normalize,
        head_dim_v=tensors.with_heads("v", v).shape[-1],
        scale=scale,
        causal=causal,
        top_left=top_left,
        window=window,
        pack_heads=pack_heads,
        num_splits=num_splits,
        arch=arch,
    )
    # In q's order, so that both can be packed alike.
    if q.stride(1) < q.stride(2):
        out = q.new_empty(batch, tokens, heads, kernel.head_dim_v).transpose(1, 2)
    else:
        out = q.new_empty(batch, heads, tokens, kernel.head_dim_v)
    lse = q.new_empty(batch, heads, tokens, dtype=torch.float32) if return_lse else None
    kernel(q, k, v, out, lse=lse, sinks=sinks)
    return out, lse
