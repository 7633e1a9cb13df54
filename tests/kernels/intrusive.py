"""Right kernels that leave the process changed, and one that notices any such change."""

import os
import sys
import warnings

import torch
from tiled import kernel

import difftest

good = kernel()
_START, _SDPA = os.getcwd(), torch.nn.functional.scaled_dot_product_attention


def _then(act):
    def attention(q, k, v, *, scale, causal):
        result = good(q, k, v, scale=scale, causal=causal)
        act()
        return result

    return attention


def _fork(leave):
    if pid := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
    else:
        leave()


_modes = []
grad = _then(lambda: torch.set_grad_enabled(False))
dtype = _then(lambda: torch.set_default_dtype(torch.float16))
device = _then(lambda: torch.set_default_device("meta"))
autocast = _then(lambda: torch.set_autocast_enabled("cpu", True))
precision = _then(lambda: torch.set_float32_matmul_precision("medium"))
tf32 = _then(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"))
stream = _then(lambda: torch.cuda.set_stream(torch.cuda.Stream()))
denormals = _then(lambda: torch.set_flush_denormal(True))
directory = _then(lambda: os.chdir("/"))
variable = _then(lambda: os.environ.update(INTRUSIVE_TILE="64"))
backend = _then(lambda: torch.backends.cuda.enable_math_sdp(False))
sdpa = _then(lambda: setattr(torch.nn.functional, "scaled_dot_product_attention", None))
strict = _then(lambda: warnings.simplefilter("error"))
closes = _then(lambda: sys.stdout.close())
inference = _then(lambda: (_modes.append(torch.inference_mode()), _modes[-1].__enter__()))
child_returns = _then(lambda: _fork(lambda: None))
child_exits = _then(lambda: _fork(sys.exit))


@difftest.implementation(backward=True)
def observer(q, k, v, *, scale):
    assert torch.is_grad_enabled()
    assert (torch.zeros(1).dtype, torch.zeros(1).device.type) == (torch.float32, "cpu")
    assert not torch.is_autocast_enabled("cpu")
    assert torch.get_float32_matmul_precision() == "highest"
    assert not torch.backends.cuda.matmul.allow_tf32
    assert not (q.is_cuda and torch.cuda.current_stream().cuda_stream)
    assert sys.float_info.min / 2
    warnings.warn("This must not raise.", stacklevel=1)
    print("Nor must this.")
    assert os.getcwd() == _START
    assert "INTRUSIVE_TILE" not in os.environ
    assert torch.backends.cuda.math_sdp_enabled()
    assert torch.nn.functional.scaled_dot_product_attention is _SDPA
    return (((q.float() @ k.float().mT) * scale).softmax(-1) @ v.float()).to(q.dtype)
