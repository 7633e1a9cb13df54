"""Check kernels, and then time them."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from ..errors import UsageError
from ..flags import Request, add_options, add_suites
from ..report.page import write_page
from ..report.terminal import summary_text
from ..results.records import Result
from ..results.store import Store
from ..results.summary import NOTHING_CHECKED
from ..runner.planning import check_discovered, make_plan
from ..runner.runner import Runner
from ..spec.case import Case
from ..text import first_line, printable
from ..tools.bench.alone import gpu_to_ourselves
from ..tools.bench.session import TimedImpl, time_case, why_not_timed
from ..triage.groups import GroupedSummary

_FIGURES = "{median_ms:9.4f} ms [{low_ms:.4f}, {high_ms:.4f}]  {tflops:7.4g} TFLOP/s  {gbps:7.4g} GB/s"


def configure(parser: argparse.ArgumentParser) -> None:
    add_suites(parser, "perf")
    add_options(parser, "impl", "case", "ledger", "out", "device", "timeout", "compile-timeout", "overwrite")


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.impl:
        raise UsageError("name what to time with --impl. `difftest impls` lists the choices.")
    arguments.suites = arguments.suites or ([] if arguments.case else ["perf"])
    plan, folder, _ = make_plan(Request(**vars(arguments)))
    results: list[Result] = []
    with ExitStack() as stack:
        runner = stack.enter_context(closing(Runner(plan)))
        check_discovered(plan, folder, None)
        for info in filter(why_not_timed, plan.run.impls):
            raise UsageError(f"{info.name} cannot be timed: {why_not_timed(info)}.")
        stack.enter_context(gpu_to_ourselves(plan.run.device))
        store = stack.enter_context(closing(Store(folder, plan.out_held)))
        store.begin(plan.run, keep=False)
        stack.callback(write_page, summary := GroupedSummary(plan.run, results), folder)
        for case in map(Case.parse, plan.run.cases):
            found = time_case(case, [TimedImpl(subject, runner) for subject in plan.subjects])
            for result in found:
                store.append(result)
            results += found
            print(case.id, *_lines(found), sep="\n  ", flush=True)
    print("\n" + summary_text(summary, folder))
    timed = {result.impl for result in results if result.timing}
    return summary.verdict[0] or (NOTHING_CHECKED if len(timed) < len(plan.subjects) else 0)


def _lines(results: Sequence[Result]) -> Iterator[str]:
    best = min((result.timing["median_ms"] for result in results if result.timing), default=0)
    width = max(len(result.impl) for result in results)
    for result in results:
        if timing := result.timing:
            text = _FIGURES.format_map(timing) + f"  {best / timing['median_ms']:.2f}x the fastest"
        else:
            text = f"not timed: {result.status}, {first_line(result.reason or result.diagnosis)}"
        yield printable(f"{result.impl:<{width}}  {text}")
