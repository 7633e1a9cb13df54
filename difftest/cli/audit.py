"""Show which planted faults a suite would miss, under difftest's rule and the usual ones."""

import argparse
import sys
import textwrap
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from ..flags import add_suites, check_workers
from ..oracle.numerics import BOUNDED_NUMERICS
from ..results.summary import FAILED, PASSED
from ..spec.auto import AUTO
from ..spec.case import Case
from ..spec.suite import load_suite
from ..text import plural


def configure(parser: argparse.ArgumentParser) -> None:
    add_suites(parser, "pr")
    parser.add_argument("-n", default="auto", metavar="N|auto", help="workers (default: auto)")
    parser.add_argument(
        "--declare",
        choices=[*BOUNDED_NUMERICS, "undefined_empty_rows"],
        metavar="CHOICE",
        help="show what would be missed in kernels that declare this design choice: %(choices)s",
    )


def _cases(suite: str) -> list[Case]:
    if suite != AUTO:
        return load_suite(suite).cases
    from ..tools.audit.sweep import auto_suite

    return auto_suite()


def execute(arguments: argparse.Namespace) -> int:
    check_workers(arguments.n)
    listed = [case for name in arguments.suites or ["pr"] for case in _cases(name)]
    # torch's CPU matmul is not batch invariant, and no planted fault is about that, or about far offsets.
    # A CPU has no streams or graphs.
    off: dict[str, Any] = {
        "batch_invariant": False,
        "lse_invariant": False,
        "far": None,
        "side_stream": False,
    }
    cases = list(dict.fromkeys(replace(case, **off, replay=case.replay and "buffers") for case in listed))

    import psutil
    import torch

    from ..check.memory import too_big
    from ..report.terminal import columns
    from ..runner.sharing import usable_cores, worker_count
    from ..tools.audit.planted import CORRECT, FAULTS, runnable
    from ..tools.audit.sweep import OURS, RULES, audit

    for case in cases:
        if reason := too_big(case, torch.device("cpu")):
            raise UsageError(f"{case.id} cannot be audited: {reason}. Leave it out.")
    auto = worker_count(usable_cores(), psutil.virtual_memory().available, [])
    workers = max(1, min(len(cases), auto if arguments.n == "auto" else int(arguments.n)))

    def progress(done: int) -> None:
        if sys.stderr.isatty():
            print(f"{done:,} of {len(cases):,}", end="\r", file=sys.stderr)

    choice, rules = arguments.declare, (OURS,) if arguments.declare else RULES
    # A wider bound fails no correct kernel.
    kernels = [name for name in runnable(cases, choice) if not choice or name in FAULTS]
    faults, correct = ([name for name in kernels if name in names] for names in (FAULTS, CORRECT))
    print(
        f"{plural(len(faults), 'planted fault')} and {plural(len(correct), 'correct kernel')}, "
        f"on {plural(len(cases), 'case')}"
    )
    if absent := [kind for name, kind in FAULTS.items() if name not in faults]:
        print(
            f"{plural(len(absent), 'fault')} left out, for want of a case: {'; '.join(dict.fromkeys(absent))}"
        )
    print(flush=True)
    failed = audit(cases, kernels, workers, progress, choice)
    kinds = {
        kind: [name for name in faults if FAULTS[name] == kind] for kind in map(FAULTS.__getitem__, faults)
    }
    groups = {**kinds, "all faults": faults, "correct kernels (false alarms)": correct}
    rows = [
        [label, f"{len(names)}", *(f"{sum(rule in failed[name] for name in names)}" for rule in rules)]
        for label, names in groups.items()
    ]
    print("\n".join(columns([["failed by", "of", *rules], *rows])), end="\n\n")
    missed = {kind: [name for name in names if OURS not in failed[name]] for kind, names in kinds.items()}
    alarms = [name for name in correct if OURS in failed[name]]
    lists = {f"missed, {kind}": names for kind, names in missed.items()} | {"false alarms": alarms}
    for label, names in lists.items():
        if names:
            print(textwrap.fill(f"{label}: {', '.join(names)}", 110, subsequent_indent="  "))
    count = sum(map(len, missed.values()))
    print(f"With difftest's rule: {plural(count, 'fault')} missed, {plural(len(alarms), 'false alarm')}.")
    return FAILED if count or alarms else PASSED
