"""A fake CUDA device, which answers what an adapter asks on its way to compiling a kernel."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .frontend import frontends
from .target import H100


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
    answers: dict[str, Any] = {
        "current_stream": lambda device=None: stream,
        "current_device": lambda: 0,
        "synchronize": lambda device=None: None,
    }
    quick: dict[str, Any] = {"_cuda_getCurrentRawStream": lambda device: 0, "_cuda_getDevice": lambda: 0}
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **answers))
        stack.enter_context(patch.multiple(torch._C, create=True, **quick))
        for frontend in frontends():
            stack.enter_context(frontend.without_gpu(sms))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_WithoutDeviceGuard())
        yield
