"""Which of difftest's own source a script holds, for the cases that it runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from ...spec.case import Case
from .inline import Tailoring
from .modules import Name
from .prune import Known

HARNESS = "triage.shrink.harness"
_SETTINGS = ("DEVICE", "BARE", "TIMEOUT", "CAPTURES", "PYTHON_PATH")
_STAND_INS: dict[Name, Name | str] = {
    **{Name(HARNESS, setting): setting for setting in _SETTINGS},
    Name("", "Case"): "object",  # An adapter has it only in annotations.
    Name("adapter.function", "Implementation"): Name(HARNESS, "Kernel"),
    Name("check.monitor", "Monitor"): Name(HARNESS, "Watchdog"),
    Name("spec.captures", "find"): Name(HARNESS, "find_capture"),
    Name("adapter.facts", "report_backend"): Name(HARNESS, "say_once"),
    Name("adapter.facts", "compiling"): "contextlib.nullcontext",
    Name("adapter.facts", "timed"): "contextlib.nullcontext",
    Name("adapter.call", "_untimed"): "contextlib.nullcontext",
    Name("errors", "Unavailable"): "RuntimeError",
    Name("errors", "UsageError"): "ValueError",
}
# The tables of functions from which a field of the case picks one.
_TABLES = {
    "pattern": Name("spec.patterns", "PATTERNS"),
    "layout": Name("spec.layouts", "LAYOUTS"),
    "lengths": Name("spec.lengths", "LENGTHS"),
}
# If a field is off in every case, so are these values of these modules. Without a line here, a script
# only holds more than it needs.
_FOLLOWERS: dict[str, dict[str, Known]] = {
    "case.packed": {"adapter.arguments": {"self.packing()": None}, "adapter.call": {"given.packing()": None}},
    "case.page_size": {"adapter.arguments": {"self.table": None}},
    "case.far": {"adapter.arguments": {"self.far()": None}},
    "problem.dout": {"adapter.call": {"given.dout": None}},
    "problem.nan": {"oracle.exact": {"self.spoiled": None}},
    "problem.mask": {"oracle.logits": {"bias": None}},
    "problem.softcap": {"oracle.logits": {"softcap": None}},
    "problem.sinks": {"oracle.reference": {"sink": None}},
    "problem.q_scale": {"oracle.reference": {"precision.narrow": 0.0, "s.noise": None}},
    "declared.numerics": {"oracle.logits": {"numerics": ()}, "oracle.reference": {"s.flips": None}},
}


def sections(adapters: Iterable[Name], roots: Iterable[str]) -> dict[str, list[Name]]:
    """`roots` are the names in the harness that the script's `main` uses."""
    return {
        "How the kernel is called": [*adapters, *(Name(HARNESS, "load") for root in roots if root == "load")],
        "The values. They come from an integer hash, so their bits are the same on every machine": [
            Name("spec.case", "Case"),
            Name("inputs.problem", "generate"),
        ],
        "The kernel's copies of them, with their strides and guard bands": [Name("adapter.call", "Call")],
        "The right answer in float64, and the most that rounding can add to it": [
            Name("oracle.exact", "ExactOracle")
        ],
        "The checks": [Name(HARNESS, root) for root in roots],
    }


def tailoring(calls: Sequence[Mapping[str, Any]], reserved: Iterable[str]) -> Tailoring:
    """Each call is one of worker/recipe.py's, with its `case` parsed and its kernel's `declared`."""
    first, *others = map(_values, calls)
    shared = {key: x for key, x in first.items() if all(each.get(key, ...) == x for each in others)}
    # A branch that asks the `fused` module is for speed alone, and would need more than torch.
    known: dict[str, dict[str, object]] = {"": shared | {"fused.*": None}}
    for key in filter(shared.__contains__, _FOLLOWERS):
        for module, values in _FOLLOWERS[key].items():
            known.setdefault(module, {}).update(values)
    additions = {}
    for key, (module, table) in _TABLES.items():
        names = {getattr(call["case"], key) for call in calls} - {None}
        if key == "layout":
            declared = [call["declared"] for call in calls]
            names |= {each.get("layout", "bhsd") for each in declared if each.get("contiguous")}
        entries = ", ".join(f'"{name}": {name}' for name in sorted(names))
        additions[module] = f"\n{table} = {{{entries}}}\n"
    return Tailoring(_STAND_INS, additions, known, ["Case.__post_init__"], [*_SETTINGS, *reserved])


def _values(call: Mapping[str, Any]) -> dict[str, object]:
    """The dtype, and what is off. A check may switch a feature off for a further call, but never on."""
    case = call["case"]
    values = {f"case.{name}": getattr(case, name) for name in ("cached", *(f.name for f in fields(Case)))}
    values |= {f"problem.{name}": None for name in call["absent"]}
    for name in ("contiguous", "batch_invariant", "lse_invariant"):
        values[f"declared.{name}"] = call["declared"].get(name, False)
    off = {key: x for key, x in values.items() if x is None or x is False}
    return (
        off
        | {"case.dtype": case.dtype}
        | ({} if "numerics" in call["declared"] else {"declared.numerics": ()})
    )
