"""`FmhaKernel`, and a plain function on torch tensors."""

import inspect
from typing import Any

import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from torch import Tensor

from . import launch, matrices, torch_op
from .config import WIDEST_PV_TILE
from .mla.config import HEAD_DIM_V, MLA_HEAD_DIM
from .settings import Settings, counts
from .tensors import Tensors


class FmhaKernel:
    """Attention of many query heads over shared K and V. docs/fmha.md describes its two call forms.

    It compiles once for each dtype, head dim, P path and kind of cache, and again for split-KV. Compiled
    code cannot raise, so for a bad shape or stride the CuTe form prints the reason, and its launch fails.

    Args:
        head_dim: 64, 128, 256 or 512, or MLA's 576, where V is K's first 512 columns.
        s_k: Not used. Each call reads the number of keys from k.
        num_query_heads: How many heads are packed into M, one after another, in CuTe tensors.
        batch_size: Not used. Each call reads it from q.
        use_smem_p: The MMA reads P from shared memory, and not from TMEM.
        normalize: If False, the output is `exp(s - row max) @ v`, with no share for the sink.
        head_dim_v: Defaults to `head_dim`, and to 512 for 576.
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
        if head_dim_v is None:
            head_dim_v = HEAD_DIM_V if head_dim == MLA_HEAD_DIM else head_dim
        self.head_dim, self.head_dim_v = head_dim, head_dim_v
        self.s_k, self.num_query_heads, self.batch_size = s_k, num_query_heads, batch_size
        self.use_smem_p, self.normalize, self.pack_heads = bool(use_smem_p), bool(normalize), pack_heads
        self.scale, self.causal, self.top_left, self.window = scale, causal, top_left, window
        self.num_splits, self.arch = num_splits, arch
        self._settings().check()
        for name in ("s_k", "num_query_heads", "batch_size"):
            if not counts(value := getattr(self, name), 1) and (name, value) != ("s_k", None):
                raise ValueError(f"{name} = {value!r} is not supported. Use a whole number of 1 or more.")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _allow_cute_compile(cls)

    @property
    def pv_n_tile(self) -> int:
        """Columns of V for one CTA, in the CuTe form."""
        return min(self.head_dim_v, WIDEST_PV_TILE)

    @property
    def n_pv_tiles(self) -> int:
        return self.head_dim_v // self.pv_n_tile

    def _settings(self) -> Settings:
        masks = (bool(self.causal), bool(self.top_left), _hashable(self.window))
        paths = (
            bool(self.use_smem_p),
            bool(self.normalize),
            bool(self.pack_heads),
            self.num_splits,
            self.arch,
        )
        return Settings._make((self.head_dim, self.head_dim_v, self.scale, *masks, *paths))

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        o: Any,
        stream: Any = None,
        lse: Any = None,
        sinks: Any = None,
        *,
        page_table: Tensor | None = None,
        seqlens_k: Tensor | None = None,
        indices: Tensor | None = None,
        topk_length: Tensor | None = None,
        extra_k: Tensor | None = None,
        extra_indices: Tensor | None = None,
        extra_topk_length: Tensor | None = None,
    ) -> None:
        """Write `o`, and `lse` if it is given. The stream defaults to torch's current one.

        The keywords are as for `attention`, and need torch tensors.
        """
        lists = (indices, topk_length, extra_k, extra_indices, extra_topk_length)
        given = Tensors(q, k, v, o, lse, sinks, page_table, seqlens_k, *lists)
        stream = getattr(stream, "cuda_stream", stream)
        if isinstance(q, Tensor) or not isinstance(q, cute.Tensor):
            if stream is not None and not isinstance(stream, int | CUstream):
                raise TypeError(f"stream is a {type(stream).__name__}. Use a CUstream, or a torch stream.")
            run = torch_op.run if torch.compiler.is_compiling() else launch.run
            run(self._settings(), given, None if stream is None else int(stream))
            return
        for name in Tensors._fields[Tensors._fields.index("page_table") :]:
            if getattr(given, name) is not None:
                raise ValueError(
                    f"{name} is not supported with CuTe tensors. Call the kernel on torch tensors."
                )
        stream = torch.cuda.current_stream().cuda_stream if stream is None else stream
        self._on_matrices(q, k, v, o, CUstream(stream) if isinstance(stream, int) else stream, lse, sinks)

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
        matrices.trace(self._settings(), self.num_query_heads, [q, k, v, o], stream, lse, sinks)


def _allow_cute_compile(kind: type[FmhaKernel]) -> None:
    """cute.compile follows `__wrapped__` to a jit function, and torch.compile traces `__call__` as it is."""
    if not hasattr(call := kind.__call__, "__wrapped__"):
        vars(call).update(__signature__=inspect.signature(call), __wrapped__=kind._on_matrices)


_allow_cute_compile(FmhaKernel)


def _hashable(window: Any) -> Any:
    return tuple(window) if isinstance(window, list) else window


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
    page_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    indices: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_k: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output and the LSE, for q of (B, H, T, D), and k and v of (B, Sk, D) or (B, Hkv, Sk, D).

    The arguments below need a head dim of 512 or 576, and a `v` that is `k` or `k[..., :512]`. So does
    DeepSeek-V4's FP8 cache, which is a `k` of uint8 (pages, page size, 1, 584). With `page_table` or
    `indices`, k's first axis counts pages. Integer tensors are int32. An index or a page that lies outside
    the cache is an unused slot.

    Args:
        page_table: The block table, (B, pages of a sequence). It needs `seqlens_k`.
        seqlens_k: Each sequence's number of keys, (B,). The masks follow it.
        indices: Top-k, as (B, T, slots) of `page * page size + offset`. It replaces the masks.
        topk_length: (B,) or (B, T). Slots from there on are ignored.
        extra_k: A second pool in k's format, with its own page size. Both share one softmax.
        extra_indices: `indices` for the second pool.
        extra_topk_length: `topk_length` for the second pool.
    """
    masks = (bool(causal), bool(top_left), window if window is None else _hashable(window))
    paths = (bool(use_smem_p), bool(normalize), bool(pack_heads), num_splits, arch)
    settings = (HEAD_DIM_V, HEAD_DIM_V, scale, *masks, *paths)  # The tensors' own head dims replace these.
    given = [q, k, v, None, None, sinks, page_table, seqlens_k]
    given += (indices, topk_length, extra_k, extra_indices, extra_topk_length)
    run = torch_op.run_into_new if torch.compiler.is_compiling() else launch.run_into_new
    return run(settings, given, return_lse)
