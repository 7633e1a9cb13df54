"""What `difftest init` prints around the decorator."""

import json
import shlex
import textwrap
from collections.abc import Iterator

from ...oracle.numerics import NUMERICS
from ...results.failures import Code
from ...results.records import UNEXPLAINED, Result
from ...text import clip, first_few, plural
from .conventions import assumed_choice, failing_checks, value_of, without_assumption
from .examine import SUITE
from .findings import Bug, Findings, gist, why
from .first_case import Search
from .trials import is_refusal

_MOST_DIAGNOSED, _MOST_REASONS = 4, 5
_WIDTH, _LABEL = 110, 12
_CHOICE_LINES = ("design choice", "wider choices")  # of a diagnosis, which has seen only one case
_NO_LAYOUT = " came closest, but no case passes. If yours is neither bhsd nor bshd, permute it in a wrapper"
_WRONG_LSE = (
    "No option covers that, so convert it in a wrapper: the LSE is float32 and (B, Hq, Sq) in both layouts."
)


def observations(found: Findings) -> Iterator[str]:
    options = without_assumption(found.trials, found.options)
    seen = {"layout": options["layout"] + _NO_LAYOUT * (not found.passed)}
    seen["keywords"] = _keywords(found)
    if found.passed:
        seen["numerics"] = _numerics(found)
    if not value_of(options, "normalized"):
        seen["output"] = "not divided by the row sum. Declare that only if it is intended"
    if value_of(options, "undefined_empty_rows"):
        seen["empty rows"] = (
            "a row that sees no key does not get output 0 and an infinite LSE. "
            "Declare that only if such rows are never read"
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


def _keywords(found: Findings) -> str:
    """A parameter of another name keeps its default, so its feature would go untested unnoticed."""
    info = found.trials.info
    words = [", ".join(info.features) or "none that difftest knows"]
    words += [f"`{name}` is never passed: rename it `{known}`" for name, known in info.misspelt.items()]
    if "scale" not in info.features and "scale" not in info.misspelt.values():
        words.append(
            "with no `scale`, it must apply 1/sqrt(D) itself. "
            "If yours is `softmax_scale` or `sm_scale`, rename it or wrap it"
        )
    return "; ".join(words)


def _numerics(found: Findings) -> str:
    names = value_of(without_assumption(found.trials, found.options), "numerics")
    words = []
    if names:
        words.append("; ".join(NUMERICS[name] for name in names) + ". Declare that only if it is intended")
    if assumed_choice(found.trials, found.options):
        words.append("LESS PRECISE than rounding allows: see below. The other lines use a wider bound")
    return ". ".join(words) or "no extra rounding was seen"


def decorator(source: str) -> list[str]:
    if source.endswith("implementation()"):
        return ["No option of the decorator was found that it needs."]
    return ["Put this above it, after `import difftest`:", "", source]


def imprecision(found: Findings, bug: Bug) -> Iterator[str]:
    result = found.trials.run(bug.case, bug.options, diagnose=True)
    assumed = assumed_choice(found.trials, found.options)
    assert assumed
    only_lse = failing_checks(result) == {"lse"}
    heading = f"PROBABLE BUG ({bug.topic})" if only_lse else "LESS PRECISE than rounding allows"
    yield f"{heading}: {bug.case.id}"
    yield from (f"  {x}" for x in result.diagnosis.splitlines() if not any(y in x for y in _CHOICE_LINES))
    if only_lse:
        yield "Only the LSE is off. A coarser q.k would show in the output too."
        return
    if any(other.status == "fail" for other in found.bugs):
        yield "That may be the same bug as below. Fix that one first, and run this again."
        return
    yield textwrap.fill(
        f"That is a bug, unless you chose it. The narrowest choice that passes this and "
        f"{plural(len(found.passed) - 1, 'other case')} is: {NUMERICS[assumed]}. It only widens the bound, "
        f"so a bug or another choice may pass under it too. If your kernel does that, add "
        f"numerics={json.dumps(found.options['numerics'])} and run this again.",
        _WIDTH,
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
        form = any(
            x.tensor == "lse" and x.code in (Code.WRONG_SHAPE, Code.WRONG_DTYPE) for x in result.failures
        )
        yield f"{'NEEDS A WRAPPER' if form else 'PROBABLE BUG'} ({first_few(topics, 8)}): {result.case}"
        yield textwrap.indent(result.diagnosis or "it failed once, and passed when it was called again", "  ")
        if form:
            yield f"  {_WRONG_LSE}"
    if others:
        yield "It also fails with:"
        yield from others


def next_step(found: Findings, bug: Bug | None, confirmed: int, flags: str) -> str:
    """`flags` are those that `difftest run` needs for this kernel."""
    if bug:
        return (
            "The decorator does not hide that. To see it again, decorated:\n"
            f"  difftest run --case {shlex.quote(bug.case.id)} {flags}"
        )
    auto = f"  difftest run auto --for 1m {flags}"
    if confirmed:
        return f"So decorated, it passes {plural(confirmed, 'case')} of {SUITE}. Next:\n{auto}"
    return (
        f"It takes no case of {SUITE}. Run one that it passed, and then a suite that is made for it:\n"
        f"  difftest run --case {shlex.quote(found.base.id)} {flags}\n{auto}"
    )


def no_output(first: Search, device: str) -> Iterator[str]:
    yield f"NOTHING CHECKED: none of {plural(len(first.no_output), 'call')} on {device} gave an output."
    reasons: dict[str, Result] = {}
    for result in sorted(first.no_output, key=lambda result: result.status == "unsupported"):
        reasons.setdefault(gist(result), result)
    for result in list(reasons.values())[:_MOST_REASONS]:
        yield f"  {result.case}: {clip(why(result), 300)}"
    if (called := [x for x in reasons.values() if x.status != "unsupported"]) and not any(
        map(is_refusal, called)
    ):
        yield "That is a fault, and no refusal of an input. Fix it, and run this again."
        return
    yield "If it needs other shapes, declare its head_dims, dtypes or kv_formats, and run this again."
    if device == "cpu":
        yield "If it needs a GPU, run this beside one. A Triton kernel can also run with TRITON_INTERPRET=1."
