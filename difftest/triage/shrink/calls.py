"""The lines of Python that import a kernel and call it."""

import hashlib
import json
import keyword
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...adapter.registry import Spec, import_root
from ...spec.case import Case

_WIDTH = 100
_ALWAYS_CONTIGUOUS = (
    *("seqlens_k", "cu_seqlens_q", "cu_seqlens_k", "page_table"),
    *("indices", "physical_indices", "topk_length", "extra_indices", "extra_topk_length"),
)
# The script has imported these by the time that it imports the kernel, or is itself called so.
_TAKEN = {*sys.stdlib_module_names, "torch", "safetensors", "numpy", "difftest", "repro", "repro_calls"}


def literal(value: object) -> str:
    """Returns Python source for a value. A user's text enters a script's code only through this."""
    plain = isinstance(value, str) and value.isascii()
    return json.dumps(value) if plain else repr(tuple(value) if isinstance(value, list) else value)


def import_folder(spec: Spec) -> Path | None:
    """Returns the folder that must be on `sys.path` to import this kernel, if any must."""
    return None if spec.built_in else import_root(spec.file) if spec.file else Path.cwd()


def import_lines(spec: Spec, variable: str) -> Iterator[str]:
    """Yields the statements that bind `variable` to the kernel."""
    module, _, function = spec.target.rpartition(":")
    if spec.file:
        file = spec.file.resolve()
        parts = file.relative_to(import_root(file)).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        if not parts[1:] and (module in _TAKEN or not _is_name(module)):
            module = f"_kernel_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
            yield from (
                "from importlib.util import module_from_spec, spec_from_file_location",
                f"file = Path({literal(str(file))})",
                f'spec = spec_from_file_location("{module}", file if file.is_file() else HERE / file.name)',
                "if spec.name not in sys.modules:",
                "    spec.loader.exec_module(sys.modules.setdefault(spec.name, module_from_spec(spec)))",
            )
    if all(map(_is_name, [*module.split("."), function])):
        yield f"from {module} import {function} as {variable}"
    else:
        yield "import importlib, operator"
        imported = f"importlib.import_module({literal(module)})"
        yield f"{variable} = operator.attrgetter({literal(function)})({imported})"
    if spec.variant:
        options = ", ".join(f"{option}=True" for option in spec.variant.split("+")[1:])
        yield f"{variable} = {variable}.variants({options})"


def call_lines(call: Mapping[str, Any], start: str) -> list[str]:
    """Returns `start` and then the arguments of a call that runner/recipe.py describes."""
    tensors = [name for name in _arguments(call) if name not in ("q", "k", "v", "dout")]
    keywords = {name: literal(x) for name, x in call["keywords"].items()} | {name: name for name in tensors}
    # A NUL stands for each space at which a line must not break.
    arguments = ", ".join(
        ["q", "k", "v", *(f"{name}={x}".replace(" ", "\0") for name, x in keywords.items())]
    )
    lines = textwrap.wrap(
        f"{start}({arguments})",
        _WIDTH,
        subsequent_indent=" " * (len(start) + 1),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def input_lines(call: Mapping[str, Any]) -> Iterator[str]:
    """Yields the statements that make each of a call's inputs from `saved`."""

    def restored(key: str) -> str:
        x = call["inputs"][key]
        offset = f", offset={x['offset']}" if x["offset"] else ""
        text = f'restore(saved["{key}"], {literal(x["shape"])}, strides={literal(x["strides"])}{offset})'
        view = f".view(torch.{x['dtype']})" if x.get("as_bytes") else ""
        return text + view + ".requires_grad_()" * (key in call["gradients"])

    arguments = _arguments(call)
    # These share two lines, since a sparse call has too many for one each.
    small = [name for name in arguments if name in _ALWAYS_CONTIGUOUS]
    for name, keys in arguments.items():
        dtypes = ", ".join(call["inputs"][key]["dtype"] for key in keys)
        if view := _view(call, name):
            yield f"{name} = {view}"
        elif name in call["tuples"]:
            parts, fields = f"({', '.join(map(restored, keys))},)", call["tuples"][name]
            named = f'collections.namedtuple("Cache", {literal(fields)})._make' if fields else ""
            yield f"{name} = {named}({parts})  # {dtypes}" if named else f"{name} = {parts}  # {dtypes}"
        elif name not in small or len(small) <= 2:
            yield f"{name} = {restored(name)}  # {dtypes}"
    if len(small) > 2:
        yield f"integers = map(saved.get, {json.dumps(small)})"
        yield f"{', '.join(small)} = (restore(x, x.shape, x.stride()) for x in integers)"


def input_comments(call: Mapping[str, Any]) -> Iterator[str]:
    """Yields a description of each of a call's input tensors."""
    for name, keys in _arguments(call).items():
        if view := _view(call, name):
            yield f"{name}: the same {'tuple' if name in call['tuples'] else 'tensor'} as {view}"
            continue
        for key, x in ((key, call["inputs"][key]) for key in keys):
            yield f"{key}: {x['dtype']} {x['shape']}, strides {literal(x['strides'])}"


def _arguments(call: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the keys of each argument's tensors. A tuple has several."""
    found: dict[str, list[str]] = {}
    for key in call["inputs"]:
        found.setdefault(key.partition("[")[0], []).append(key)
    return found


def _view(call: Mapping[str, Any], name: str) -> str | None:
    """Returns V as an expression in K, if it lies in K's memory."""
    if (owner := call["shared"].get(name)) is None or name in call["tuples"]:
        return owner
    shape, whole = (call["inputs"][key]["shape"] for key in (name, owner))
    return owner if shape == whole else f"{owner}[..., :{shape[-1]}]"


def axes(call: Mapping[str, Any]) -> str:
    """Returns the names of q's axes."""
    names = ["heads", "rows"] if call["axes"] == "bhsd" else ["rows", "heads"]
    return ", ".join(["batch"] * (not Case.parse(call["case"]).packed) + names + ["head dim"])


def _is_name(word: str) -> bool:
    return word.isascii() and word.isidentifier() and not keyword.iskeyword(word)
