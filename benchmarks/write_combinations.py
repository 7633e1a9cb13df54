"""Write cases/combinations.toml: what `auto` adds to `hunt` for each kind of kernel.

    python benchmarks/write_combinations.py

Run it after a change to `auto`'s classes. It keeps the ids that the file has, and adds what is missing.
"""

import tomllib
from collections.abc import Callable
from pathlib import Path

from difftest.spec.auto.classes import Sizes
from difftest.spec.auto.search import Search, work
from difftest.spec.case import FIELDS, Case
from difftest.spec.suite import load_suite

_FILE = Path(__file__).parents[1] / "cases/combinations.toml"
_HEAD = """\
# Written by benchmarks/write_combinations.py.
description = "Every three-way combination of features, sizes and values, for dense, paged and sparse kernels"
"""
_MOST_WORK = 2**34
_RARE = "mask alibi kv_format extra_topk top_left k_is_v v_in_k out_of_range sinks softcap splits"


def without(names: str, case: Case) -> bool:
    """Whether the case is in 16 bits, and has none of these features or the rare ones."""
    plain = case.dtype in ("bf16", "fp16") and case.head_dim == case.head_dim_v and case.layout != "bhds"
    return plain and all(getattr(case, x) == FIELDS[x].default for x in f"{_RARE} {names}".split())


def is_usual(case: Case) -> bool:
    """`hunt` has sweeps for the extremes, which may hide what else is in a case."""
    extreme = case.nan or case.inf_sinks or case.far or case.after or case.replay or case.side_stream
    return not extreme and case.softmax_scale > 0


# A case with every option on is one that few kernels take. So the narrower kinds get their own cases.
KINDS: dict[str, Callable[[Case], object]] = {
    "dense": lambda c: without("page_size topk lengths packed", c),
    "paged": lambda c: c.page_size and without("topk", c),
    "sparse": lambda c: c.topk and without("window packed backward", c),
    "everything": lambda c: True,
}


def main() -> None:
    ids, cases = tomllib.loads(_FILE.read_text())["cases"], list(load_suite("hunt").cases)
    for name, takes in KINDS.items():

        def declines(case: Case, takes: Callable[[Case], object] = takes) -> str | None:
            return None if takes(case) and work(case) <= _MOST_WORK and not case.misshape else "not taken"

        had = set(cases)
        found = Search(declines, Sizes(), 0).cases(False, [*filter(is_usual, cases)])
        new = [case for case in found if is_usual(case) and case not in had]
        print(f"{name}: {len(new)} more")
        cases += new
        ids += [case.id for case in new]
    _FILE.write_text(_HEAD + "cases = [\n" + "".join(f'    "{id}",\n' for id in ids) + "]\n")


if __name__ == "__main__":
    main()
