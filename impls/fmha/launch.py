"""From torch tensors to a launch. What depends only on shapes, strides and options is worked out once."""

import array
import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from cutlass.utils import HardwareInfo
from torch import Tensor

from . import entries, splits, tensors
from .config import WIDEST_PV_TILE, Config, HopperConfig, for_hopper
from .entries import Scalars, Variant
from .mla import config as mla
from .mla.config import MlaConfig
from .settings import Settings
from .tensors import ALIGN, Layout, Tensors

_DECODE_ROWS = 128  # for each KV head. With more, Hopper's dense kernel is the faster even where K is V.
_EXTRA_K = Tensors._fields.index("extra_k")


class Plan(NamedTuple):
    variant: Variant | None  # None if there is nothing to compute
    words: "array.array[int]"  # for `entries.call`
    o: tuple[Any, ...]  # shape and strides, since new_empty_strided is quicker than new_empty
    lse: tuple[Any, ...] | None
    workspace: int  # float32 elements
    device: int


@functools.cache
def _sms(device: int) -> int:
    return int(HardwareInfo(device).get_device_multiprocessor_count())


@functools.cache
def _bandwidth(device: int) -> float:
    """Bytes that a kernel can read in a second: 94% of the peak, which is two transfers in each clock."""
    names = driver.CUdevice_attribute
    _, kilohertz = driver.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device)
    _, bits = driver.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, device)
    return float(0.94 * 2e3 * kilohertz * bits / 8)


def dense_config(settings: Settings, head_dim_v: int, device: int) -> Config | HopperConfig:
    if settings.arch == "sm_90a":
        return for_hopper(settings.head_dim, head_dim_v, _sms(device))
    return Config(settings.head_dim, min(head_dim_v, WIDEST_PV_TILE), bool(settings.use_smem_p))


def _choose_config(settings: Settings, x: Tensors[Any], v_in_k: bool) -> Config | HopperConfig | MlaConfig:
    fp8, hopper, device = x.k.dtype == torch.uint8, settings.arch == "sm_90a", x.q.device.index
    only_mla = fp8 or x.indices or x.seqlens_k or settings.head_dim == mla.MLA_HEAD_DIM
    suits_mla = (
        v_in_k and x.q.shape[1] * x.q.shape[2] <= _DECODE_ROWS * x.k.shape[1]
        if hopper
        else settings.head_dim_v == mla.HEAD_DIM_V
    )
    if not (only_mla or suits_mla):
        return dense_config(settings, settings.head_dim_v, device)
    config = MlaConfig(
        settings.arch,
        settings.head_dim,
        v_in_k,
        bool(x.indices),
        fp8,
        bool(settings.use_smem_p),
        _sms(device),
    )
    # Then neighbouring CTAs have the heads of one token, and so its keys.
    group, tokens = x.q.shape[1] // x.k.shape[1], x.q.shape[2]
    same_keys = settings.pack_heads and group % (2 * mla.TILE) == 0 and tokens <= mla.TILE
    return replace(config, paired=bool(config.uses_tma and same_keys))


def _most_keys(settings: Settings, x: Tensors[Any]) -> int:
    """The most keys that a CTA may walk, as far as the shapes tell."""
    if x.indices:
        return sum(mla.whole_tiles(pool.shape[2]) for pool in (x.indices, x.extra_indices) if pool)
    tokens, keys = x.q.shape[2], x.k.shape[2] * (x.page_table.shape[1] if x.page_table else 1)
    first, last = settings.reach(tokens, keys)
    return int(min(keys, tokens + last) - max(first, 0))


def _bandwidth_used(settings: Settings, x: Tensors[Any], config: Config | HopperConfig) -> float:
    """With no split. CTAs with the same KV head share its keys through L2."""
    if not isinstance(config, HopperConfig):
        return 0  # Blackwell's speed has not been measured.
    distinct = math.prod(size for size, step in zip(x.k.shape[:2], x.k.strides[:2], strict=True) if step)
    return float(distinct * config.kv_bytes_per_second(settings.normalize) / _bandwidth(x.q.device.index))


def _divide_work(settings: Settings, x: Tensors[Any], config: Any) -> tuple[int, bool, int]:
    """The heads that share a matrix, whether a token's heads are neighbours in it, and the splits."""
    (batch, heads, tokens, _), keys = x.q.shape, _most_keys(settings, x)
    group, sms = heads // x.k.shape[1] if settings.pack_heads else 1, _sms(x.q.device.index)
    if isinstance(config, MlaConfig):
        rows = tokens * (mla.whole_tiles(group) if config.sparse else group)
        ctas = batch * heads // group * -(-rows // mla.TILE)
        return group, True, settings.num_splits or splits.choose_by_tiles(ctas, -(-keys // mla.TILE), sms)
    by_token = tensors.packs_by_token(group, x.q, x.o) if tokens % config.tile_m else None
    if not by_token and tokens > config.tile_m and (settings.causal or settings.window):
        by_token = None  # An M tile that held two heads would walk every key.
    packed = 1 if by_token is None else group
    ctas = (
        batch
        * heads
        // packed
        * -(-tokens * packed // config.tile_m)
        * settings.head_dim_v
        // config.pv_n_tile
    )
    count = settings.num_splits or splits.choose(ctas, keys, sms, _bandwidth_used(settings, x, config))
    return packed, bool(by_token), count


@functools.lru_cache(maxsize=1024)
def _plan(options: tuple[Any, ...], v_in_k: bool, new_lse: bool | None, *described: Any) -> Plan:
    """Check a call, and describe it to the kernel. Unless `new_lse` is None, it lays out o and lse."""
    settings = Settings._make(options)
    layouts = (described[1] if each is True else each for each in described)  # True stands for k.
    x: Tensors[Any] = Tensors._make(each and Layout(tuple(each[0]), *each[1:]) for each in layouts)
    tensors.check_query(x.q)
    tensors.check_cache(x.k, x.q)
    if new_lse is not None:
        o, lse = tensors.outputs(x.q, x.v, v_in_k)
        settings = settings._replace(head_dim=x.q.shape[3], head_dim_v=o.shape[3])
        x = x._replace(o=o, lse=lse if new_lse else None)
    elif x.o is None:
        raise ValueError("o is None, and must be a torch tensor.")
    settings.check()
    x, device = tensors.standardised(x), x.q.device.index
    v_in_k &= (
        x.v.used_strides == x.k.used_strides and settings.head_dim >= settings.head_dim_v == mla.HEAD_DIM_V
    )
    if v_in_k and x.v.shape[3] == mla.MLA_HEAD_DIM:
        x = x._replace(v=x.v._replace(shape=(*x.v.shape[:3], mla.HEAD_DIM_V)))
    tensors.check(x, settings, v_in_k)
    if 0 in x.q.shape:
        return Plan(None, array.array("q"), x.o[:2], x.lse and x.lse[:2], 0, device)
    config = _choose_config(settings, x, v_in_k)
    packed, by_token, count = _divide_work(settings, x, config)
    (scale,) = struct.unpack("i", array.array("f", [settings.scale_log2]))
    flags = (bool(settings.top_left), bool(settings.normalize))
    words = array.array("q", bytes(entries.HEAD.size))
    words.extend(Scalars(packed, by_token, *settings.sides, *flags, count, scale))
    for each, rank in zip(x, tensors.RANKS, strict=True):
        words.extend((*each.shape, *each.used_strides) if each else [0] * 2 * rank)
    workspace = math.prod(x.q.shape[:3]) * count * (settings.head_dim_v + 2) if count > 1 else 0
    variant = entries.variant(config, tensors.DTYPES[x.q.dtype], count > 1, device)
    return Plan(variant, words, x.o[:2], x.lse and x.lse[:2], workspace, device)


def _check_addresses(addresses: list[int]) -> None:
    for name, address in zip(Tensors._fields, addresses, strict=True):
        if name in tensors.ALIGNED and address % ALIGN:
            raise ValueError(f"{name} does not start at a multiple of {ALIGN} bytes. Pass a copy.")
        if name in ("o", "lse") and address and addresses.count(address) > 1:
            raise ValueError(f"{name} overlaps another tensor. Give it memory of its own.")


def _workspace(plan: Plan, q: Tensor, stream: int | None) -> Tensor:
    """It belongs to the kernels' stream, so it may be freed as soon as they are queued."""
    if stream is None:
        return q.new_empty(plan.workspace, dtype=torch.float32)
    with torch.cuda.stream(torch.cuda.get_stream_from_external(stream, plan.device)):
        return _workspace(plan, q, None)


def _find_plan(settings: tuple[Any, ...], given: Sequence[Any], new_outputs: bool | None) -> Plan:
    k, v = given[1], given[2]
    try:
        v_in_k = v is k or (
            v.untyped_storage() is k.untyped_storage() and v.storage_offset() == k.storage_offset()
        )
        described = [x if x is None else x is k or (x.shape, x.stride(), x.dtype, x.device) for x in given]
        described[1] = (k.shape, k.stride(), k.dtype, k.device)
        return _plan(settings, v_in_k, new_outputs, *described)
    except (AttributeError, TypeError):
        for name, x in zip(Tensors._fields, given, strict=True):
            if not isinstance(x, Tensor) and (x is not None or name in ("q", "k", "v")):
                raise TypeError(f"{name} is a {type(x).__name__}, and must be a torch tensor.") from None
        Settings._make(settings).check()
        raise


def _launch(plan: Plan, given: Sequence[Any], stream: int | None, new_outputs: bool) -> None:
    if plan.variant is None:
        return
    # The public ways to ask for the device and the stream take as long as the launch.
    if plan.device != torch._C._cuda_getDevice():
        raise ValueError(
            f"q is on {given[0].device}, which is not the current device. Use torch.cuda.device."
        )
    addresses = [0 if x is None else x.data_ptr() for x in given]
    if not new_outputs or (addresses[0] | addresses[1] | addresses[2] | addresses[_EXTRA_K]) % ALIGN:
        _check_addresses(addresses)
    current = torch._C._cuda_getCurrentRawStream(plan.device)
    stream = None if stream == current else stream
    workspace = _workspace(plan, given[0], stream) if plan.workspace else None
    addresses.append(0 if workspace is None else workspace.data_ptr())
    entries.call(plan.variant, current if stream is None else stream, addresses, plan.words)


def run(settings: Settings, given: Tensors[Any], stream: int | None) -> None:
    """Queue the kernels on this stream, or on torch's current one."""
    _launch(_find_plan(settings, given, None), given, stream, False)


def run_into_new(
    settings: tuple[Any, ...], given: list[Any], return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """`run`, on the current stream, into a new o and lse, which it returns.

    The head dims come from q and v. It takes `Settings` and `Tensors` as plain sequences, which are
    quicker to make.
    """
    plan, q = _find_plan(settings, given, bool(return_lse)), given[0]
    given[3] = out = q.new_empty_strided(*plan.o)
    given[4] = lse = q.new_empty_strided(*plan.lse, dtype=torch.float32) if plan.lse else None
    _launch(plan, given, None, True)
    return out, lse
