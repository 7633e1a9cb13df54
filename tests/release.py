"""How the first release's behaviour is observed. tests/aed614e/ holds what it gave."""

import contextlib
import hashlib
import inspect
import io
import re

import torch

import difftest
from difftest.cli import main

KEYWORDS = (
    *("scale", "causal", "top_left", "window", "sinks", "softcap", "cu_seqlens_q", "cu_seqlens_k"),
    *("max_seqlen_q", "max_seqlen_k", "page_table", "seqlens_k", "num_splits", "mask", "indices"),
    *("q_scale", "k_scale", "v_scale"),
)


def parameters(function):
    return {
        name: [parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
    }


def signatures(module):
    named = {name: getattr(module, name) for name in module.__all__}
    return {name: parameters(x) for name, x in named.items() if x is not difftest.Unavailable}


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?:^  |, )(--?[a-z][a-z-]*)", text.getvalue(), re.MULTILINE)))


def is_small(case):
    elements = case.batch * (case.heads_q * case.seqlen_q + case.heads_kv * case.seqlen_k) * case.head_dim
    return elements <= 2**19 and not case.far


def digest_of_call(arguments):
    """Of everything that a kernel can see: values, dtypes, shapes, strides and alignment."""
    state = hashlib.sha256()
    for name in ("q", "k", "v", "dout", *KEYWORDS):
        if isinstance(x := arguments.get(name), torch.Tensor):
            state.update(f"{name} {x.dtype} {x.shape} {x.stride()} {x.data_ptr() % 64}".encode())
            state.update(x.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            state.update(f"{name} {x}".encode())
    return state.hexdigest()[:8]
