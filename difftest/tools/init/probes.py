"""The questions that are put to a kernel. Each changes one thing in a case that it gets right."""

from collections.abc import Callable
from typing import Any

from ...adapter import interpreter
from ...adapter.overrides import IGNORES_TOP_LEFT
from ...results.records import Result
from ...spec.dtypes import DTYPES
from ...text import clip
from .conventions import value_of, without_assumption
from .findings import Bug, Findings, Limit, gist, why
from .trials import is_refusal, is_right

_HEAD_DIMS = (8, 16, 32, 40, 48, 64, 72, 80, 96, 112, 128, 160, 192, 224, 256, 512)
_PAGE_SIZES = (1, 16, 32, 64, 128, 256)
_MULTIPLES = (2, 4, 8, *range(16, 257, 16))
_SMALLEST_TILE = 16  # A smaller multiple is an alignment.
_UNEQUAL = "any(sq != sk for sq, sk in case.sequences)"
_SQUARE = Limit("case.seqlen_q != case.seqlen_k", "needs Sq == Sk")


def _check(found: Findings, topic: str, **changes: Any) -> Result | None:
    case = found.changed(**changes)
    return found.check(topic, case) if case else None


def _limit_if_refused(found: Findings, topic: str, limit: Limit, **changes: Any) -> None:
    """A run already skips a case for NotImplementedError or a missing keyword, so those need no limit."""
    result = _check(found, topic, **changes)
    if result and result.status == "error" and is_refusal(result) and not limit.excludes(found.base):
        found.add_limit(limit, result)


def numerics(found: Findings) -> None:
    """Extra roundings show in large logits, and some only with a scale that is no power of two."""
    scale = {"scale": 0.2} if "scale" in found.trials.info.features else {}
    _limit_if_refused(
        found, "another scale", Limit("case.scale is not None", "takes no other scale"), **scale
    )
    for pattern in ("sharp", "low"):
        case = found.changed(pattern=pattern, **scale) or found.changed(pattern=pattern)
        assert case
        found.check("large logits", case)


def needs(found: Findings) -> None:
    """Takes away, one by one, what the base case has and the usual case has not."""
    base = found.base
    for has, condition, reason, changes in (
        (base.page_size, "not case.page_size", "needs pages", {"page_size": None}),
        (base.packed, "not case.packed", "needs varlen sequences", {"packed": False}),
        (base.lengths, "not case.cached", "needs seqlens_k", {"lengths": None}),
        (base.topk, "not case.topk", "needs top-k indices", {"topk": None}),
        (base.sinks, "not case.sinks", "needs sinks", {"sinks": False}),
        (base.causal, "not case.causal", "needs a causal mask", {"causal": False}),
        (base.shares_kv, "not case.shares_kv", "needs V in K", {"k_is_v": False, "v_in_k": False}),
        (base.heads_kv == 1, "case.heads_kv > 1", "needs one KV head", {"heads_kv": 2}),
        (
            base.heads_q > 2,
            f"case.heads_q % {base.heads_q}",
            f"needs a multiple of {base.heads_q} heads",
            {"heads_q": 8},
        ),
    ):
        if has:
            _limit_if_refused(found, reason.replace("needs", "without"), Limit(condition, reason), **changes)
    if base.seqlen_q == base.seqlen_k:
        _limit_if_refused(found, "Sq != Sk", _SQUARE, seqlen_k=2 * base.seqlen_k)
    for most, more in ((1, 2), (2, 4), (4, 8), (8, 16), (16, 32), (32, 64), (64, 128)) * (base.seqlen_q == 1):
        limit = Limit(f"case.seqlen_q > {most}", f"needs Sq <= {most}")
        _limit_if_refused(found, "several queries", limit, seqlen_q=more)


def alignment(found: Findings) -> None:
    base, features = found.base, found.trials.info.features
    if "causal" not in features:
        found.seen["causal"] = "it has no `causal` parameter"
        return
    found.seen["causal"] = "the alignment could not be seen"
    # With equal lengths the alignments agree, so a wrong mask there is wrong under both.
    square = {"causal": True, "seqlen_k": max(base.seqlen_q, 2), "seqlen_q": max(base.seqlen_q, 2)}
    result = _check(found, "a causal mask", **square) if base.seqlen_q > 1 else None
    if result and not is_right(result):
        _limit_if_refused(found, "a causal mask", Limit("case.causal", "takes no causal mask"), **square)
        return
    longer = {"causal": True, "seqlen_k": max(base.seqlen_k, 2 * base.seqlen_q)}
    bottom_right, top_left = found.changed(**longer), found.changed(**longer, top_left=True)
    if not (bottom_right and top_left):
        found.seen["causal"] = "both alignments are the same where Sq == Sk"
        return
    result = found.trials.run(bottom_right, found.options)
    with_keyword = found.options | {IGNORES_TOP_LEFT: "top_left" not in features}
    if not is_right(result) and is_right(found.trials.run(top_left, with_keyword)):
        found.options, found.top_left = with_keyword, True
        if result.status != "unsupported":
            condition = f"case.masked and not case.top_left and {_UNEQUAL}"
            found.limits.append(Limit(condition, "aligns its mask top-left"))
        advice = ". Give it a `top_left` parameter, which it can ignore, so that top-left cases run"
        found.seen["causal"] = "top-left, where difftest's default is bottom-right" + advice * (
            "top_left" not in features
        )
        return
    limit = Limit(f"case.causal and {_UNEQUAL}", "takes a causal mask only where Sq == Sk")
    _limit_if_refused(found, "a causal mask", limit, **longer)
    if is_right(found.run(bottom_right)):
        both = is_right(found.check("top_left", top_left))
        found.seen["causal"] = "bottom-right" + ", and top-left with `top_left`" * both


def lse(found: Findings) -> None:
    """The base shows in every case. The other conventions need a sink, or a row with no key."""
    base = found.base
    sinks = Limit("case.sinks", "takes no sinks")
    _limit_if_refused(found, "sinks", sinks, sinks=True)
    more_queries = {"seqlen_q": 2 * base.seqlen_q, "seqlen_k": base.seqlen_q}
    for changes in (
        {"causal": True, **more_queries},
        {"window": (0, 0), **more_queries},
        {"lengths": "holes", "batch": 4},
    ):
        case = found.changed(**changes)
        if case and case.has_empty_rows and found.run(case).status != "unsupported":
            limit = Limit("case.has_empty_rows", "takes no row without a key")
            _limit_if_refused(found, "rows that see no key", limit, **changes)
            break
    returned = [case for case in found.passed if "lse" in found.trials.run(case, found.options).ratios]
    if not returned:
        found.seen["LSE"] = "it returns none"
        return
    logarithm = value_of(found.options, "lse_base")
    words = [f"base {logarithm}" if logarithm in (2, 10) else "natural logarithm"]
    if any(case.sinks for case in returned):
        words.append("includes the sink" if value_of(found.options, "lse_sink") else "leaves the sink out")
    if value_of(found.options, "undefined_empty_rows"):
        words.append("not checked for a row with no key")
    elif any(case.has_empty_rows and not case.sinks for case in returned):
        words.append(f"{value_of(found.options, 'empty_lse'):+} for a row with no key")
    else:
        words.append("its value for a row with no key could not be seen")
    found.seen["LSE"] = "; ".join(words)


def head_dims(found: Findings) -> None:
    """Only a refusal takes a head dim out of the list. One with wrong numbers or a crash stays in."""
    base, declared = found.base, found.trials.declared.get("head_dims")
    results = {base.head_dim: found.run(base)}
    for dim in (dim for dim in declared or _HEAD_DIMS if dim != base.head_dim):
        if result := _check(found, f"head dim {dim}", head_dim=dim, head_dim_v=dim, v_in_k=False):
            results[dim] = result
    taken = sorted({base.head_dim_v, *(dim for dim, result in results.items() if not is_refusal(result))})
    if len(taken) < len({base.head_dim_v, *results}):
        found.options = found.options | {"head_dims": taken}
    others = "only those that it declares were tried" if declared else "no others were tried"
    found.seen["head dims"] = f"{_outcomes(results)}; {others}"
    if base.head_dim != base.head_dim_v:
        limit = Limit("case.head_dim_v == case.head_dim", "needs a Dv that differs from D")
        _limit_if_refused(found, "Dv == D", limit, head_dim=base.head_dim_v, v_in_k=False)
        return
    right = [dim for dim, result in results.items() if is_right(result) and dim != base.head_dim]
    if right:
        limit = Limit("case.head_dim_v != case.head_dim", "needs Dv == D")
        other = min(right, key=lambda dim: (dim % 64 > 0, abs(dim - base.head_dim)))
        _limit_if_refused(found, "Dv != D", limit, head_dim_v=other, k_is_v=False)


def dtypes(found: Findings) -> None:
    """A dtype that is taken by default, or is declared, is left out only if the kernel refuses it."""
    claimed = found.trials.info.dtypes
    results, taken, left_out = {}, [], []
    for dtype in found.trials.declared.get("dtypes", DTYPES):
        if not (case := found.changed(dtype=dtype)):
            continue
        if found.trials.interpreted and interpreter.declines(case):
            taken += [dtype] * (dtype in claimed)
            continue
        strict = without_assumption(found.trials, found.options)
        # No convention is adopted for the sake of a dtype that it never claimed.
        result = found.check(dtype, case) if dtype in claimed else found.trials.run(case, strict)
        taken += [dtype] * (is_right(result) or (dtype in claimed and not is_refusal(result)))
        if result.status != "unsupported" or dtype in claimed:
            results[dtype] = result
        if dtype not in taken and not is_refusal(result):
            diagnosed = found.trials.run(case, strict, diagnose=True)
            left_out.append(
                f"{dtype} is left out, as {case.id} fails: {why(diagnosed).partition('; if that')[0]}"
            )
            del results[dtype]
    found.options = found.options | {"dtypes": taken}
    untried = [f"{x} stays in, but the interpreter cannot try it" for x in taken if x not in results]
    found.seen["dtypes"] = "; ".join([_outcomes(results), *untried, *left_out])


def _outcomes(results: dict[Any, Result]) -> str:
    def listed(test: Callable[[Result], bool]) -> str:
        return ", ".join(str(key) for key in sorted(results) if test(results[key]))

    refusals: dict[str, list[Any]] = {}
    for key in sorted(key for key in results if is_refusal(results[key])):
        refusals.setdefault(gist(results[key]), []).append(key)
    parts = [f"right at {listed(is_right)}"]
    if wrong := listed(lambda result: not (is_right(result) or is_refusal(result))):
        parts.append(f"FAILS at {wrong}")
    for keys in refusals.values():
        parts.append(f"refuses {', '.join(map(str, keys))} ({clip(why(results[keys[0]]), 150)})")
    return "; ".join(parts)


def features(found: Findings) -> None:
    """The shapes and keywords that a plain function is taken to support."""
    heads = max(4, found.base.heads_q)
    for topic, condition, changes in (
        ("batch above 1", "case.batch > 1", {"batch": 2}),
        ("MQA", "case.heads_kv == 1 < case.heads_q", {"heads_q": heads, "heads_kv": 1}),
        ("GQA", "1 < case.heads_kv < case.heads_q", {"heads_q": heads, "heads_kv": 2}),
        ("window", "case.window", {"window": (63, 0)}),
        ("softcap", "case.softcap", {"softcap": 5.0}),
        ("varlen", "case.packed", {"packed": True}),
    ):
        _limit_if_refused(found, topic, Limit(condition, f"takes no {topic}"), **changes)
    results = {size: result for size in _PAGE_SIZES if (result := _check(found, "pages", page_size=size))}
    taken = [size for size, result in results.items() if not is_refusal(result)]
    if raised := [x for x in results.values() if x.status == "error" and is_refusal(x)]:
        limit = Limit(f"case.page_size not in {[None, *taken]}", f"takes only pages of {taken}")
        found.add_limit(limit if taken else Limit("case.page_size", "takes no pages"), raised[0])


def tiles(found: Findings) -> None:
    """A kernel that is right only for whole tiles shows their size. One that takes any length does not."""
    words = []
    square = _SQUARE in found.limits or found.changed(seqlen_k=found.base.seqlen_q + 256) is None
    for option, length in (("tile_n", "seqlen_k"), ("tile_m", "seqlen_q")):
        size = _multiple(found, ("seqlen_k", "seqlen_q") if square else (length,))
        if option in found.trials.declared:
            words.append(f"{option} is as declared")
        elif size and size >= _SMALLEST_TILE:
            found.options = found.options | {option: size}
            words.append(f"{option} is {size}, as it is right only where {length} is a multiple of that")
        else:
            words.append(f"{option} could not be seen")
    unseen = any(word.endswith("seen") for word in words)
    found.seen["tiles"] = "; ".join(words) + ". Declare yours if it is not 128" * unseen


def _multiple(found: Findings, names: tuple[str, ...]) -> int | None:
    """The number that these lengths must be a multiple of, if there is one."""

    def result(length: int) -> Result | None:
        case = found.changed(**dict.fromkeys(names, length))
        return found.trials.run(case, found.options) if case else None

    def takes(size: int) -> bool:
        # Longer than any tile, since a kernel may shrink its tile to fit a short sequence.
        first = (_MULTIPLES[-1] // size + 1) * size
        return all((each := result(n)) and is_right(each) for n in (first, first + size))

    odd = _MULTIPLES[-1] + 1
    if not (first := result(odd)) or is_right(first):
        return None
    # After a hang, a search would wait for the timeout many times.
    size = None if first.status == "timeout" else next(filter(takes, _MULTIPLES), None)
    changes = dict.fromkeys(names, odd)
    if size:
        limit = Limit(f"case.{names[0]} % {size}", f"needs a {names[0]} that is a multiple of {size}")
        _limit_if_refused(found, "a partial tile", limit, **changes)
    else:
        _check(found, "a partial tile", **changes)
    return size


def strides(found: Findings) -> None:
    """Until now its tensors were dense. Wrong numbers for other strides are a bug, and a refusal is not."""
    if found.trials.declared.get("contiguous"):
        return
    strided = found.options | {"contiguous": False}
    for layout in ("bshd" if found.options["layout"] == "bhsd" else "bhsd", "padded"):
        if not (case := found.changed(layout=layout)) or is_right(result := found.trials.run(case, strided)):
            continue
        if is_refusal(result):
            found.needs_dense = True
            found.seen["strides"] = f"it needs dense tensors: {case.id} gave {why(result)}"
        else:
            found.seen["strides"] = "it FAILS unless tensors are dense. If it needs that, add contiguous=True"
            found.add_bug("strides", case, result, strided)
        return
    found.options = strided


def devices(found: Findings, others: list[str]) -> None:
    """`others` are the devices that this machine has besides the one in use."""
    trials, device = found.trials, found.trials.device
    if trials.interpreted:
        found.seen["devices"] = "right in Triton's interpreter. Run this again on a GPU"
    elif "devices" in trials.declared or "arch" in trials.declared:
        found.seen["devices"] = f"right on {device}; otherwise as declared"
    elif not others:
        other = "cuda" if device == "cpu" else "cpu"
        found.seen["devices"] = (
            f'right on {device}; {other} was not tried. If it cannot run there, add devices="{device}"'
        )
    else:
        other = others[0]
        result = trials.run(found.base, found.options, device=other)
        trials.restart()  # A launch with the wrong device's pointers may have broken the process.
        if is_right(result):
            found.seen["devices"] = f"right on {device} and {other}"
        elif result.status == "fail":
            found.seen["devices"] = f'FAILS on {other}. If it is not meant for that, add devices="{device}"'
            found.bugs.append(Bug(f"--device {other}", found.base, found.options, result.status, other))
        else:  # Even a crash: a compiled kernel seldom checks where its pointers lie.
            found.options = found.options | {"devices": [device]}
            found.seen["devices"] = f"right on {device}; on {other}, {why(result)}"


# Conventions come first, so that a later failure is not put down to a bug for want of one.
PROBES: tuple[Callable[[Findings], None], ...] = (
    numerics,
    needs,
    alignment,
    lse,
    head_dims,
    dtypes,
    features,
    tiles,
    strides,
)
