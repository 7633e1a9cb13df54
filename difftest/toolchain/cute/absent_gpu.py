"""What an adapter asks of a GPU on its way to `cute.compile`, answered without one."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from cutlass.utils import HardwareInfo
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..target import H100


class _WithoutDeviceGuard(TorchFunctionMode):
    """In a CPU build of torch, a few methods (indexing, `contiguous`) refuse even a fake CUDA tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "not linked with support for cuda" not in str(error):
                raise
        fakes = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor) and x.is_cuda]
        results = None
        try:
            _relabel(fakes, "cpu")
            results = func(*args, **kwargs)
            return results
        finally:
            _relabel(tree_leaves((fakes, results)), "cuda:0")


def _relabel(values: list[Any], device: str) -> None:
    for x in values:
        if isinstance(x, FakeTensor):
            x.fake_device = torch.device(device)


@contextmanager
def absent_gpu(sms: int = H100.sms) -> Iterator[None]:
    """Tensors made within have shapes and strides on a "cuda" device, and no memory."""
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    answers = (
        (torch.cuda, "current_stream", lambda device=None: stream),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "synchronize", lambda device=None: None),
        (HardwareInfo, "__init__", lambda self, device_id=0: None),
        (HardwareInfo, "get_device_multiprocessor_count", lambda self: sms),
        (
            HardwareInfo,
            "get_max_active_clusters",
            lambda self, cluster_size, stream=None: sms // cluster_size,
        ),
    )
    with ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(patch.object(owner, name, answer))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_WithoutDeviceGuard())
        yield
