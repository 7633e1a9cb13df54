"""The torch tensors of one call, and the shapes, strides and dtypes that each may have."""

from typing import Any, Generic, NamedTuple, TypeVar

import cutlass
import torch

from .mla.config import HEAD_DIM_V, MLA_HEAD_DIM, V4_TOKEN_BYTES, whole_tiles
from .rows import MOST_ROWS
from .settings import Settings

DTYPES = {torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}
ALIGN = 16  # bytes: TMA and cp.async need it of every address and stride
_MOST_BLOCKS = 65535  # in a grid's second dimension
_TOO_MANY_KV_HEADS = 16  # for pages of one key: such a shape is likelier a cache with its axes swapped
T = TypeVar("T")


class Tensors(NamedTuple, Generic[T]):
    """Something for each tensor of a call. The shapes are those that `standardised` gives."""

    q: T  # (B, H, T, D)
    k: T  # (B or pages, Hkv, keys, D), or V4's (pages, 1, keys, 584)
    v: T
    o: T  # (B, H, T, Dv)
    lse: T  # (B, H, T)
    sinks: T  # (H,)
    page_table: T  # (B, pages of a sequence)
    seqlens_k: T  # (B,)
    indices: T  # (B, T, top-k)
    topk_length: T  # (B, T)
    extra_k: T
    extra_indices: T
    extra_topk_length: T


RANKS = Tensors(4, 4, 4, 4, 3, 1, 2, 1, 3, 2, 4, 3, 2)
ALIGNED = ("q", "k", "v", "o", "extra_k")
_NEEDS = {
    "page_table": "seqlens_k",
    "topk_length": "indices",
    "extra_k": "extra_indices",
    "extra_indices": "extra_k",
    "extra_topk_length": "extra_indices",
}
_OF_A_CACHE = ("indices", "page_table", "seqlens_k", "extra_k")


class Layout(NamedTuple):
    """All that a launch depends on, but for the tensor's address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def used_strides(self) -> tuple[int, ...]:
        """A dimension of size 1 may have any stride, which TMA would not accept, so it gets 0."""
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))

    def select(self, *axes: int | None) -> "Layout":
        """Reorder the axes. None makes a new one, of size 1."""
        shape, strides = zip(
            *((1, 0) if i is None else (self.shape[i], self.strides[i]) for i in axes), strict=True
        )
        return self._replace(shape=shape, strides=strides)


def standardised(given: Tensors[Any]) -> Tensors[Any]:
    """Give the caches four axes in one order, and a length for each sequence to each of its tokens."""
    found = given._asdict()
    for name in ("k", "v", "extra_k"):
        if (x := found[name]) is None:
            continue
        if len(x.shape) not in (3, 4):
            raise ValueError(f"{name} must be a torch tensor of (B, Sk, D) or (B, Hkv, Sk, D).")
        if len(x.shape) == 3:
            found[name] = x.select(0, None, 1, 2)
        elif x.dtype == torch.uint8:
            found[name] = x.select(0, 2, 1, 3)
    for name in ("topk_length", "extra_topk_length"):
        if (x := found[name]) is not None and x.shape == found["q"].shape[:1]:
            found[name] = x._replace(shape=(x.shape[0], found["q"].shape[2]), strides=(x.strides[0], 0))
    return Tensors(**found)


def outputs(q: Layout, v: Layout, v_in_k: bool) -> tuple[Layout, Layout]:
    """Dense layouts for o and the LSE. O has q's order of axes, so that both can be packed alike."""
    if len(v.shape) not in (3, 4):
        raise ValueError("v must be a torch tensor of (B, Sk, D) or (B, Hkv, Sk, D).")
    (batch, heads, tokens, _), width = q.shape, v.shape[-1]
    if v.dtype == torch.uint8 or (v_in_k and width == MLA_HEAD_DIM):
        width = HEAD_DIM_V
    steps = (width, heads * width) if q.strides[1] < q.strides[2] else (tokens * width, width)
    return (
        Layout((batch, heads, tokens, width), (heads * tokens * width, *steps, 1), q.dtype, q.device),
        Layout((batch, heads, tokens), (heads * tokens, tokens, 1), torch.float32, q.device),
    )


def check_cache(k: Layout, q: Layout) -> None:
    """It comes before the head dims, since k's dtype decides how its shape is read."""
    if k.dtype not in (q.dtype, torch.uint8):
        raise ValueError(f"k has dtype {k.dtype}, and must have {q.dtype}, or uint8 for V4's FP8 cache.")


def check_query(q: Layout) -> None:
    if len(q.shape) != 4:
        raise ValueError("q must be a torch tensor of (B, H, T, D).")
    if q.dtype not in DTYPES:
        raise ValueError(f"q has dtype {q.dtype}. Use bfloat16 or float16.")
    if q.device.type != "cuda":
        raise ValueError(f"q is on {q.device}. The kernel needs a GPU, and has no fallback.")
    batch, heads, tokens, _ = q.shape
    if max(batch, heads) > _MOST_BLOCKS or heads * tokens > MOST_ROWS:
        raise ValueError(f"q has shape {q.shape}. B and H may reach 65,535, and H x T may reach 2^29.")


def check(layouts: Tensors[Any], settings: Settings, v_in_k: bool) -> None:
    """Raise an error that names the first tensor which the kernel cannot take."""
    given = {name: x for name, x in layouts._asdict().items() if x is not None}
    _check_together(given, settings, v_in_k)
    q, k = layouts.q, layouts.k
    if given.keys() & {"indices", "page_table"} and k.shape[1] >= _TOO_MANY_KV_HEADS and k.shape[2] == 1:
        raise ValueError(
            f"k has shape {k.shape}, which is {k.shape[1]} KV heads in pages of one key. For a 16-bit cache "
            "of (pages, page size, 1, D), pass its transpose(1, 2)."
        )
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"q has {q.shape[1]} heads, which is no multiple of the {k.shape[1]} of k.")
    if not 1 <= k.shape[2] <= MOST_ROWS:
        raise ValueError(f"k has {k.shape[2]} keys. Use 1 to 2^29.")
    if "indices" in given and q.shape[2] * whole_tiles(q.shape[1]) > MOST_ROWS:
        raise ValueError(f"q has shape {q.shape}. With top-k, T x H may reach 2^29 once H is padded to 64s.")
    if k.dtype == torch.uint8 and (q.dtype, settings.head_dim) != (torch.bfloat16, HEAD_DIM_V):
        raise ValueError("k is uint8, which means V4's FP8 cache. That needs q in bfloat16, at head dim 512.")
    for name, (shape, dtype) in _expected(q, k, given, settings).items():
        if (x := given.get(name)) is not None:
            _expect(name, x, shape, dtype, q.device)
            _check_strides(name, x)


def _check_together(given: dict[str, Layout], settings: Settings, v_in_k: bool) -> None:
    for name, other in _NEEDS.items():
        if name in given and other not in given:
            raise ValueError(f"{name} needs {other} too.")
    if "page_table" in given and given["page_table"].shape[1:] == (0,):
        raise ValueError("page_table has no columns. Give each sequence at least one entry, which may be -1.")
    if "indices" in given:
        clashes = {"causal": settings.causal, "window": settings.window}
        if clash := next(
            (x for x in ("page_table", "seqlens_k", *clashes) if clashes.get(x, x in given)), None
        ):
            raise ValueError(
                f"{clash} cannot go with indices, which name each key by its place in the cache."
            )
    elif "extra_k" in given:
        raise ValueError("extra_k needs indices too.")
    reasons = [name for name in _OF_A_CACHE if name in given]
    reasons += ["k in V4's format"] * (given["k"].dtype == torch.uint8)
    reasons += ["head_dim = 576"] * (settings.head_dim > HEAD_DIM_V)
    if reasons and not v_in_k:
        raise ValueError(
            f"{reasons[0]} needs a head dim of 512 or 576, and a v that is k or the view k[..., :512]."
        )


def _expected(
    q: Layout, k: Layout, given: dict[str, Layout], settings: Settings
) -> dict[str, tuple[tuple[int | None, ...], torch.dtype]]:
    """Each tensor's shape, with None for any size, and its dtype."""
    (batch, heads, tokens), fp8 = q.shape[:3], k.dtype == torch.uint8
    pages = k.shape[0] if "indices" in given or "page_table" in given else batch
    width, width_v = (V4_TOKEN_BYTES,) * 2 if fp8 else (settings.head_dim, settings.head_dim_v)
    heads_kv, cache = (1, k.dtype) if fp8 else (k.shape[1], q.dtype)
    return {
        "q": ((batch, heads, tokens, settings.head_dim), q.dtype),
        "k": ((pages, heads_kv, k.shape[2], width), cache),
        "v": ((pages, heads_kv, k.shape[2], width_v), cache),
        "o": ((batch, heads, tokens, settings.head_dim_v), q.dtype),
        "lse": ((batch, heads, tokens), torch.float32),
        "sinks": ((heads,), torch.float32),
        "page_table": ((batch, None), torch.int32),
        "seqlens_k": ((batch,), torch.int32),
        "indices": ((batch, tokens, None), torch.int32),
        "topk_length": ((batch, tokens), torch.int32),
        "extra_k": ((None, heads_kv, None, width), cache),
        "extra_indices": ((batch, tokens, None), torch.int32),
        "extra_topk_length": ((batch, tokens), torch.int32),
    }


def _expect(
    name: str, x: Layout, shape: tuple[int | None, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if len(x.shape) != len(shape) or any(
        size not in (None, got) for size, got in zip(shape, x.shape, strict=True)
    ):
        shapes = [x.shape, tuple("any" if size is None else size for size in shape)]
        if x.dtype == torch.uint8 and len(x.shape) == 4 == len(shape):
            shapes = [(pages, keys, heads, width) for pages, heads, keys, width in shapes]
        raise ValueError("{} has shape {}, and must have {}.".format(name, *shapes).replace("'", ""))
    if max(x.shape) > MOST_ROWS:
        raise ValueError(f"{name} has shape {x.shape}. No size may pass 2^29.")
    for what, got, right in (("dtype", x.dtype, dtype), ("device", x.device, device)):
        if got != right:
            raise ValueError(f"{name} has {what} {got}, and must have {right}.")


def _check_strides(name: str, x: Layout) -> None:
    *outer, last = x.used_strides
    if 0 in x.shape:
        return
    if name in ("o", "lse") and any(
        size > 1 and not step for size, step in zip(x.shape, x.strides, strict=True)
    ):
        raise ValueError(f"{name} overlaps itself. Give it memory of its own.")
    if x.dtype == torch.uint8:
        if (
            last != 1
            or outer[2] not in (0, V4_TOKEN_BYTES)
            or (x.shape[2] > 1 and not outer[2])
            or outer[0] % ALIGN
        ):
            raise ValueError(
                f"{name} has strides {x.select(0, 2, 1, 3).strides}. Each page of V4's cache must be "
                f"contiguous, and start at a multiple of {ALIGN} bytes."
            )
    elif name in ALIGNED and (last != 1 or any(stride * x.dtype.itemsize % ALIGN for stride in outer)):
        raise ValueError(
            f"{name} has strides {x.strides}. It needs a last stride of 1, and the rest in multiples of "
            f"{ALIGN // x.dtype.itemsize}: pass a dense copy."
        )


def packs_by_token(group: int, *layouts: Layout) -> bool | None:
    """Whether a token's heads are neighbours. None, unless a group's heads form one matrix in each."""
    tokens = layouts[0].shape[2]
    if tokens == 1 or all(x.strides[1] == tokens * x.strides[2] for x in layouts):
        return False
    return True if all(x.strides[2] == group * x.strides[1] for x in layouts) else None
