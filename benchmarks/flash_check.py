"""FlashAttention's own check, as its tests apply it. The other benchmarks use it as their peer."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@cache
def _attention_ref() -> Callable[..., Any]:
    """`flash_attn.cute.testing.attention_ref`, loaded alone, so that the peer does not wait for CuTe DSL."""
    package = importlib.util.find_spec("flash_attn")
    if package is None or not package.submodule_search_locations:
        raise SystemExit("This needs flash-attn-4: pip install 'attention-difftest[fa4]'")
    path = Path(package.submodule_search_locations[0], "cute", "testing.py")
    spec = importlib.util.spec_from_file_location("flash_attn_testing", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.attention_ref


def flash_check(out: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> tuple[Tensor, Tensor]:
    """Tensors are (batch, length, heads, head dim). Returns its two references."""
    exact = _attention_ref()(q, k, v, causal=causal)[0]
    eager = _attention_ref()(q, k, v, causal=causal, upcast=False, reorder_ops=True)[0]
    _compare(out, exact, eager)
    return exact, eager


def flash_check_both(out: Tensor, gradients: Sequence[Tensor], dout: Tensor, *inputs: Tensor) -> None:
    """Checks the output, and the gradients of q, k and v."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    references = [torch.autograd.grad(x, leaves, dout) for x in flash_check(out, *leaves)]
    for found in zip(gradients, *references, strict=True):
        _compare(*found)


def _compare(x: Tensor, exact: Tensor, eager: Tensor) -> None:
    arithmetic = 2 * (exact + 0.3 - 0.3 - exact).abs().max().item()
    assert (x - exact).abs().max().item() <= 2 * (eager - exact).abs().max().item() + arithmetic
