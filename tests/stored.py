"""Made-up runs, for the tests of grouping, merging and the page."""

import itertools
from contextlib import closing
from pathlib import Path

from difftest import Case
from difftest.results.records import ImplInfo, Result, Run
from difftest.results.store import Store

GRID = [
    Case(seqlen_q=queries, seqlen_k=keys, head_dim=dim, dtype=dtype, causal=causal)
    for queries, keys, dim, dtype, causal in itertools.product(
        (1, 65, 200), (64, 128, 129, 256, 500), (32, 64, 128), ("bf16", "fp16"), (False, True)
    )
]
# Rows 128-199 are wrong in columns 32-63, in the second of two heads.
MAP = {"of": "output", "shape": [1, 2, 200, 64], "heads": "03", "batch": "3", "grid": ["00", "03"]}
MAP |= {"row_step": 128, "column_step": 32, "head_step": 1, "batch_step": 1}


def wrong(cause="o_not_rescaled", checks=("element",), **more):
    fields = {"status": "fail", "cause": cause, "diagnosis": f"it is {cause}\nin rows 128-199"}
    return fields | {"failed_checks": list(checks), "ratios": {"element": 50.0}} | more


def sweep(impl, outcome=lambda case: None, cases=GRID):
    """`outcome` gives a result's fields, or something false for a pass."""
    passing = {"status": "pass", "ratios": {"element": 0.25}}
    return [Result(case.id, impl, **(outcome(case) or passing)) for case in cases]


def info(name, **fields):
    return ImplInfo(name, **{"argument": name, "named": True, "tile_m": 128, "tile_n": 128} | fields)


def store(folder, results, impls=None, **fields):
    defaults = {
        "started": "2000-01-01T00:00:00+00:00",
        "device": "cpu",
        "environment": {"torch": "2.13.0"},
        "impls": impls or [info(name) for name in dict.fromkeys(result.impl for result in results)],
        "cases": list(dict.fromkeys(result.case for result in results)),
        "suites": ["pr"],
    }
    with closing(Store(Path(folder))) as writer:
        writer.begin(Run(**defaults | fields), keep=False)
        writer.extend(results)
    return str(folder)
