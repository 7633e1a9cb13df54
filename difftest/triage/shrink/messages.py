"""What a search found, in words."""

from collections.abc import Iterator

from ...results.summary import replay_command
from ...spec.case import FIELDS, FOLLOWS
from ...text import plural
from .moves import changed
from .runner import StepRunner, Steps
from .search import Search

_CALLS_SHOWN = 10


def label(steps: Steps) -> str:
    earlier = f", after {plural(len(steps) - 1, 'call')}" if steps[1:] else ""
    return steps[-1].case.id + earlier


def differences(failing: Steps, passing: Steps) -> str:
    old, new = failing[-1].case, passing[-1].case
    keys = [key for key in FIELDS if getattr(old, key) != getattr(new, key)]
    # A field that has lost its effect goes back to its default by itself.
    keys = [key for key in keys if changed(old, {k: getattr(new, k) for k in keys if k != key}) != new]
    for key, leader in FOLLOWS.items():
        if key in keys and all(getattr(case, key) == getattr(case, leader) for case in (old, new)):
            keys.remove(key)
    words = [f"{key} {_value(getattr(old, key))} -> {_value(getattr(new, key))}" for key in keys]
    if len(passing) < len(failing):
        words.append("with fewer earlier calls" if passing[1:] else "with no earlier call")
    return ", ".join(words) or "after other earlier calls"


def _value(value: object) -> str:
    return "none" if value is None else str(value).lower()


def passing_lines(search: Search) -> list[str]:
    return [f"{steps[-1].case.id}  ({differences(search.best.steps, steps)})" for steps in search.passing]


def account(runner: StepRunner, search: Search) -> Iterator[str]:
    steps, result = search.best
    info = runner.subject.info
    heading = "Smallest so far" if search.interrupted or search.cut_short else "Smallest"
    yield f"{heading}: {result.status.upper()} {info.label} {label(steps)}"
    yield from (f"  {line[:400]}" for line in result.diagnosis.splitlines()[:8])
    if (rate := search.rate).flaky:
        whose = "it" if search.rated == steps else label(search.rated)
        yield (
            f"  FLAKY: {whose} failed in {rate.hits} of {rate.runs} fresh processes "
            f"({rate.hits / rate.runs:.0%}), so a case had to pass {search.tries} times to count as passing."
        )
    elif search.tries > 1:
        yield f"  FLAKY at first, but this case failed in {rate.hits} of {rate.runs} fresh processes."
    if before := steps[-1].case._predecessor():
        yield f"  Its `after` first calls {before.id}."
    if steps[1:]:
        yield "  It fails only after these calls in the same process:"
        yield from _calls(steps[:-1])
    else:
        yield f"  $ {replay_command(runner.plan.run, result)}"
    if search.culprits and search.culprits != steps[:-1]:
        yield "  In the sweep, the earlier calls that caused it were:"
        yield from _calls(search.culprits)
    yield "Nearest that pass:" if search.passing else "No case near it was seen to pass."
    yield from (f"  {line}" for line in passing_lines(search))


def _calls(steps: Steps) -> Iterator[str]:
    yield from (f"    {impl} {case.id}" for impl, case in steps[:_CALLS_SHOWN])
    if more := len(steps[_CALLS_SHOWN:]):
        yield f"    ... and {more:,} more"
