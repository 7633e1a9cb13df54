"""What `difftest init` prints around the decorator."""

import shlex
import textwrap
from collections.abc import Iterator

from ...oracle.numerics import NUMERICS
from ...results.records import UNEXPLAINED, Result
from ...text import clip, first_few, plural
from .conventions import value_of
from .examine import SUITE
from .findings import Bug, Findings, gist, why
from .first_case import Search

_MOST_DIAGNOSED, _MOST_REASONS = 4, 5
_WIDTH, _LABEL = 110, 12


def observations(found: Findings) -> Iterator[str]:
    options = found.options
    seen = {"layout": options["layout"]}
    if found.passed:
        roundings = "; ".join(NUMERICS[name] for name in value_of(options, "numerics"))
        seen["numerics"] = (
            f"{roundings}. Declare that only if it is intended" if roundings else "no extra rounding"
        )
    if not value_of(options, "normalized"):
        seen["output"] = "not divided by the row sum. Declare that only if it is intended"
    if value_of(options, "undefined_empty_rows"):
        seen["empty rows"] = (
            "not zeros where a row sees no key. Declare that only if such rows are never read"
        )
    if value_of(options, "deterministic") != value_of(found.trials.declared, "deterministic"):
        seen["repeats"] = "they differ, within rounding. Unless it sums with atomics, that is a race"
    refusals = [("refuses", f"{result.case} ({why(result)})") for result in found.refusals]
    for topic, text in [*(seen | found.seen).items(), *refusals]:
        label = f"{topic}: " if len(topic) >= _LABEL else topic.ljust(_LABEL)
        yield textwrap.fill(
            label + clip(text, 600),
            _WIDTH,
            initial_indent="  ",
            subsequent_indent=" " * (_LABEL + 2),
            break_on_hyphens=False,
        )


def bugs(found: Findings) -> Iterator[str]:
    """The first case of each topic is diagnosed, and topics with one diagnosis are shown together."""
    firsts: dict[str, Bug] = {}
    for bug in found.bugs:
        firsts.setdefault(bug.topic, bug)
    groups: dict[str, tuple[Result, list[str]]] = {}
    others, diagnosed = [], 0
    for bug in firsts.values():
        diagnosed += bug.status == "fail"
        if bug.status == "fail" and diagnosed > _MOST_DIAGNOSED:
            others.append(f"  {bug.topic}: {bug.case.id}")
            continue
        result = found.trials.run(bug.case, bug.options, diagnose=bug.status == "fail", device=bug.device)
        key = result.case if result.cause == UNEXPLAINED else result.cause or result.headline
        groups.setdefault(key, (result, []))[1].append(bug.topic)
    for result, topics in groups.values():
        yield f"PROBABLE BUG ({first_few(topics, 8)}): {result.case}"
        yield textwrap.indent(result.diagnosis or "it failed once, and passed when it was called again", "  ")
    if others:
        yield "It also fails with:"
        yield from others


def next_step(found: Findings, confirmed: int, flags: str) -> str:
    """`flags` are those that `difftest run` needs for this kernel."""
    if found.bugs:
        return (
            "No convention explains that, and the decorator does not hide it. To see it again, decorated:\n"
            f"  difftest run --case {shlex.quote(found.bugs[0].case.id)} {flags}"
        )
    if confirmed:
        count = plural(confirmed, "case")
        return f"So decorated, it passes {count} of {SUITE}. Next:\n  difftest run pr {flags}"
    return (
        f"It takes no case of {SUITE}. Choose or write a suite with its shapes, or start with:\n"
        f"  difftest run --case {shlex.quote(found.base.id)} {flags}"
    )


def no_output(first: Search, device: str) -> Iterator[str]:
    yield f"NOTHING CHECKED: none of {plural(len(first.no_output), 'call')} on {device} gave an output."
    reasons: dict[str, Result] = {}
    for result in sorted(first.no_output, key=lambda result: result.status == "unsupported"):
        reasons.setdefault(gist(result), result)
    for result in list(reasons.values())[:_MOST_REASONS]:
        yield f"  {result.case}: {clip(why(result), 300)}"
    yield "If it needs other shapes, declare its head_dims, dtypes or kv_formats, and run this again."
