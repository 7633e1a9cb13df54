"""One call's inputs, outputs, references and bounds as a safetensors file.

Every tensor has the kernel's own axes, varlen packing and pages, and is stored contiguous. The keys are:

    q, k, v, dout, mask, ...   The inputs. A tuple's tensors are `k[0]`, `k[1]` and so on. In all but q, k
                               and v, an axis of stride 0 has size 1.
    out, lse, max_logits,      What the kernel returned, if its shape was right. `shrink` leaves these out,
    dq, dk, dv, dsinks         since its script calls the kernel.
    reference, bound           The right output in float64, and the most that an element may differ from it,
                               beyond half an ulp of its dtype. The bound is 0 in a row that sees no key.
    lse_reference, lse_bound   The same for the LSE as the kernel declares it, with no half ulp. Likewise
                               for `max_logits`.
    dq_reference, dq_bound     The same for each gradient. The bound is infinite where the dtype overflows.
    bias_weights               If the bias is checked: the signed errors beyond half an ulp, times these,
                               must sum to between -1 and 1.

For a case with `nan`, the references are those of the inputs without the NaN. The metadata holds JSON:

    inputs      Each input's `dtype`, `shape`, `strides` and `offset`, in elements. With `as_bytes`, it is
                stored as uint8.
    keywords    The call's other keywords, such as `scale`.
    k_is_v      Whether k and v were one tensor.
    shared      For `v` or `extra_v`, the name of the tensor in whose memory it lay.
    tuples      The inputs that were tuples, each with any names of its fields.
    gradients   The inputs whose gradients were asked for.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ..adapter.call import Call
from ..inputs.formats import parts_of
from ..inputs.from_call import lies_in
from ..oracle.checks import bias_bound
from ..oracle.exact import ExactOracle
from ..results.failures import OF_EACH_ROW
from ..results.store import write_atomically

# A guard band is a multiple of this many elements, so the rest of an offset is the layout's own.
_GUARD_UNIT = 256
# safetensors cannot load other one-byte dtypes, such as ue8m0, so those are stored as uint8.
_STORED_BYTES = (torch.bool, torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def _inputs(call: Call) -> dict[str, Any]:
    """Returns the arguments that are tensors or tuples of them, with `dout` if the case has gradients."""
    given = dict(zip("qkv", call.arguments, strict=True)) | call.options | {"dout": call.given.dout}
    return {name: x for name, x in given.items() if all(isinstance(part, Tensor) for part in parts_of(x))}


def input_tensors(call: Call) -> dict[str, Tensor]:
    """Returns the tensors that the kernel is given, by name. A tuple's are `k[0]`, `k[1]` and so on."""
    return {
        name if isinstance(x, Tensor) else f"{name}[{number}]": part
        for name, x in _inputs(call).items()
        for number, part in enumerate(parts_of(x))
    }


def describe_call(call: Call) -> dict[str, Any]:
    """Returns, as JSON data, all about a call but the values of its tensors."""
    inputs, tensors = _inputs(call), input_tensors(call)
    pairs = [(pool + "v", pool + "k") for pool in ("", "extra_") if {pool + "v", pool + "k"} <= inputs.keys()]
    shared = {v: k for v, k in pairs if lies_in(*(parts_of(inputs[name])[0] for name in (v, k)))}
    return {
        "inputs": {
            name: {
                "dtype": str(x.dtype).removeprefix("torch."),
                "shape": list(x.shape),
                "strides": list(x.stride()),
                "offset": x.storage_offset() % _GUARD_UNIT,
            }
            | ({"as_bytes": True} if _as_bytes(x) else {})
            for name, x in tensors.items()
        },
        "keywords": {name: x for name, x in call.options.items() if name not in inputs},
        "k_is_v": inputs["k"] is inputs["v"],
        "shared": shared,
        "tuples": {name: getattr(x, "_fields", ()) for name, x in inputs.items() if isinstance(x, tuple)},
        "gradients": [name for name, x in tensors.items() if x.requires_grad and name not in shared],
    }


def save_tensors(path: Path, call: Call, outputs: Mapping[str, Any], oracle: ExactOracle) -> None:
    """Writes the call's inputs, `outputs`, and each output's reference and bound, in the kernel's layout.

    `outputs` is what `call()` returned, and may be empty. Those of a wrong shape are left out.
    """
    described = describe_call(call)
    tensors = {
        name: x if name in ("q", "k", "v") else x[tuple(slice(None if step else 1) for step in x.stride())]
        for name, x in input_tensors(call).items()
    }
    for name, expected in _expected(call, oracle, described["gradients"]).items():
        prefix = "" if name == "out" else f"{name}_"
        tensors |= {prefix + key: call.given.outputs.store(name, x) for key, x in expected.items()}
        if isinstance(x := outputs.get(name), Tensor) and x.shape == call.form(name)[0]:
            tensors[name] = call.given.outputs.store(name, call.given.outputs.dense({name: x})[name])
    copies = {
        name: (x.view(torch.uint8) if _as_bytes(x) else x.detach()).to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        for name, x in tensors.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, save(copies, {key: json.dumps(x) for key, x in described.items()}))


def _as_bytes(x: Tensor) -> bool:
    return x.dtype.itemsize == 1 and x.dtype not in _STORED_BYTES


def _expected(call: Call, oracle: ExactOracle, gradients: list[str]) -> dict[str, dict[str, Tensor]]:
    """Returns the dense float64 tensors that each output is compared with."""
    ref, log_base = oracle.reference, math.log(call.declared.lse_base)
    expected = {"out": {"reference": ref.out, "bound": ref.bound.masked_fill(ref.empty, 0)}}
    for name in OF_EACH_ROW[: 1 + call.declared.max_logits]:
        exact, bound = oracle.expected(name)
        expected[name] = {"reference": exact / log_base, "bound": bound / log_base}
    if rows := oracle.distinct_rows:
        allowed = ref.deviation * bias_bound(rows) * int(ref.averaged.sum()) * ref.out.shape[-1]
        expected["out"]["bias_weights"] = torch.where(ref.averaged, ref.out.sign() / allowed, 0.0)
    for name in (f"d{name}" for name in gradients):
        exact, bound = oracle.gradients[name]
        # A gradient that the dtype cannot hold has no right value.
        overflows = exact.abs() + bound >= torch.finfo(call.form(name)[1]).max
        expected[name] = {"reference": exact, "bound": bound.masked_fill(overflows, math.inf)}
    return expected
