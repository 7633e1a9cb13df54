"""Chooses the cases of `auto`, by asking which ones a kernel supports.

Support is any function of a case, so it is searched: first for some supported cases, and then, from
those, for one with each combination of classes that is still missing.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import TypeVar

from ...errors import UsageError
from ..case import FIELDS, Case
from ..suite import load_suite
from .classes import LONG_TAILS, Change, Fields, Sizes, axes, extremes
from .combinations import Combinations, members

_T = TypeVar("_T")
_SMALL = 2**27  # `work`, which a case passes only for the combination that it is there for
_LARGE = 2**33  # the same, for an extreme
_TRIES = {1: 100, 2: 24, 3: 16}  # to find a case for a combination of this many classes
_FIRST_STEPS, _MOST_STEPS, _ENOUGH_FOUND = 2000, 40_000, 100
_KNOWN_SHAPES = ("pr", "mla", "dsv4")


def work(case: Case) -> int:
    """Roughly the operations to make a case's inputs and its reference."""
    rows, keys = case.heads_q * case.seqlen_q, case.heads_kv * (case.all_keys + (case.page_size or 0))
    logits = rows * max(case.all_keys, case.topk or 0)
    return case.batch * (logits + 32 * (rows + keys)) * (case.head_dim + case.head_dim_v + 64)


def size_rank(case: Case) -> int:
    """0 for the smallest cases, and one more for each factor of 8."""
    return (work(case) >> 22).bit_length() // 3


def _changed(case: Case, changes: Iterable[Change]) -> Case | None:
    """None if the fields do not go together."""
    state = vars(case)
    fields: Fields = {name: state[name] for name in FIELDS}
    for change in changes:
        fields |= {name: value(fields) if callable(value) else value for name, value in change.items()}
    try:
        return Case(**fields)
    except UsageError:
        return None


class Search:
    def __init__(self, declines: Callable[[Case], str | None], sizes: Sizes, seed: int) -> None:
        self._declines, self._random = declines, Random(seed).random
        self._table = table = axes(sizes)
        self._chosen = Combinations(table)
        self._axis_of = [index for index, axis in enumerate(table) for _ in axis.classes]
        self._supported: list[tuple[int, Case]] = []  # with their classes

    def cases(self, on_gpu: bool, others: Sequence[Case] = ()) -> list[Case]:
        """All that the kernel gets, small ones first. It makes use of the `others` that a run has already."""
        shared = [case for case in others if not self._declines(case)]
        starts = [*shared, *self._find_some()]
        if not starts:
            return []
        options = [index for index, axis in enumerate(self._table) if axis.is_option]
        every = range(len(self._table))
        # Most options are on in most of the later cases, and a library has other code for a call with none.
        plain = list(dict.fromkeys(self._simplest(case, options) for case in self._some(starts, 40)))
        off = {self._chosen.of(case) & self._set_of(options) for case in plain}
        cases = [case for case in shared if self._chosen.of(case) & self._set_of(options) in off]
        cases += self._cover([index for index in every if index not in options], plain, cases)
        cases += shared
        cases += self._cover(every, starts, cases)
        cases += [x for change, most in extremes(on_gpu) for x in self._with_extreme(change, most, cases)]
        # A library may split only a plain call, and top-left alignment or lengths may hide the last keys.
        pools = ([case for case in plain if not (case.top_left or case.lengths)] or plain, cases)
        cases += [x for pool in pools for change in LONG_TAILS for x in self._with_extreme(change, 2, pool)]
        return sorted(dict.fromkeys(cases), key=size_rank)

    def _pick(self, items: Sequence[_T]) -> _T:
        return items[int(self._random() * len(items))]

    def _some(self, items: Iterable[_T], count: int | None = None) -> list[_T]:
        return sorted(items, key=lambda _: self._random())[:count]

    def _set_of(self, indices: Iterable[int]) -> int:
        """All the classes of these axes."""
        return sum(1 << number for index in indices for number in self._chosen.numbers[index])

    def _change_to(self, number: int) -> Change:
        return self._pick(self._chosen.classes[number].changes or [{}])

    def _try(self, case: Case, changes: Iterable[Change]) -> Case | None:
        changed = _changed(case, changes)
        return changed if changed and not self._declines(changed) else None

    def _find_some(self) -> list[Case]:
        """Each reason for a skip gets an equal share of the steps, which leads past each check in turn."""
        by_reason: dict[str, list[Case]] = {}
        plain = {name: FIELDS[name].default for change, _ in extremes(True) for name in change}
        plain |= {"misshape": None, "extra_seqlen_k": None, "batch_invariant": False, "lse_invariant": False}
        plain = {name: x for name, x in plain.items() if name not in ("sinks", "seqlen_k", "pattern")}

        def note(case: Case | None) -> None:
            if case:
                by_reason.setdefault(re.sub(r"\d+", "N", self._declines(case) or ""), []).append(case)

        for name in _KNOWN_SHAPES:
            for case in self._some(load_suite(name).cases, 300):
                note(_changed(case, [plain]))
        numbers = range(len(self._axis_of))
        for step in range(_MOST_STEPS):
            if step >= _FIRST_STEPS and len(by_reason.get("", ())) >= _ENOUGH_FOUND:
                break
            start = self._pick(self._pick(list(by_reason.values())))
            # One reason may stand for many limits, and the simplest classes are the likeliest to meet them.
            share = (0, 0.5, 0, 0.9)[step % 4]
            firsts = (own[0] for own in self._chosen.numbers if share and self._random() < share)
            changes = [change for number in firsts for change in self._chosen.classes[number].changes[:1]]
            changes += [self._change_to(self._pick(numbers)) for _ in range(1 + step % 3)]
            note(_changed(start, changes))
        return by_reason.get("", [])

    def _simplest(self, case: Case, indices: Iterable[int]) -> Case:
        """Put each of these axes in its first class, where the kernel allows."""
        for index in reversed(list(indices) * 2):
            case = self._try(case, self._table[index].classes[0].changes[:1]) or case
        return case

    def _cover(self, indices: Sequence[int], starts: list[Case], earlier: list[Case]) -> list[Case]:
        """New cases, until every supported combination of up to three of these axes is in one."""
        self._chosen = chosen = Combinations(self._table)
        self._supported = [(chosen.of(case), case) for case in [*starts, *earlier]]
        for classes, _ in self._supported[len(starts) :]:
            chosen.add(classes)
        seen, cases = chosen.seen, []

        def cover(*numbers: int) -> None:
            if seen[numbers[0]][numbers[-1]] >> numbers[len(numbers) // 2] & 1:
                return
            target = sum(1 << number for number in numbers)
            if case := self._reach(target, indices):
                case = self._fill(case, target, indices)
                # A seed changes the lengths of a batch, and so perhaps the support.
                cases.append(self._try(case, [{"seed": int(self._random() * 100)}]) or case)
                self._supported.append((classes := chosen.of(case), case))
                chosen.add(classes)

        # A combination is looked for only if each part of it has been found.
        numbers = list(members(self._set_of(indices)))
        for number in numbers:
            cover(number)
        numbers = [number for number in numbers if seen[number][number]]
        pairs = [
            (a, b) for a, b in itertools.combinations(numbers, 2) if self._axis_of[a] != self._axis_of[b]
        ]
        for pair in self._some(pairs):
            cover(*pair)
        among = self._set_of(indices)
        for a, b in self._some(pair for pair in pairs if seen[pair[0]][pair[1]]):
            for c in members((seen[a][a] & seen[b][b] & among & ~seen[a][b]) >> b << b):
                cover(a, b, c)
        return cases

    def _reach(self, target: int, indices: Sequence[int]) -> Case | None:
        """A supported case in these classes, made from one that is in most of them."""
        size = target.bit_count()
        near = [case for classes, case in self._supported if (classes & target).bit_count() >= size - 1]
        own = {self._axis_of[number] for number in members(target)}
        options = [
            self._table[i].classes[0].changes[0] for i in indices if i not in own and self._table[i].is_option
        ]
        for attempt in range(_TRIES[size]):
            start = self._pick(near)
            missing = target & ~self._chosen.of(start)
            # Another option may be what forbids the combination, or what allows it.
            changes = [off for off in options if self._random() < (0, 1, 0.5, 0)[attempt % 4]]
            changes += [self._change_to(number) for number in members(missing if attempt < 4 else target)]
            if (case := self._try(start, changes)) and self._chosen.of(case) & target == target:
                return case
        return None

    def _fill(self, case: Case, target: int, indices: Sequence[int]) -> Case:
        """Make the case small, and then put each axis in the class that adds the most combinations."""
        chosen, classes, among = self._chosen, self._chosen.of(case), self._set_of(indices)

        def move(number: int, most_work: int) -> bool:
            nonlocal case, classes
            for _ in range(2):
                other = _changed(case, [self._change_to(number)])
                if other and work(other) <= most_work and not self._declines(other):
                    found, wanted = chosen.of(other), target | 1 << number
                    if found & wanted == wanted:
                        case, classes = other, found
                        return True
            return False

        for index in [*indices] * 2:
            if work(case) > _SMALL and not self._table[index].is_option:
                any(move(number, work(case) // 2) for number in chosen.numbers[index][:3])
        for index in self._some(indices):
            rest = classes & among & ~self._set_of([index])
            others = list(members(rest))
            gains = {
                number: self._random() + sum((rest & ~chosen.seen[number][n]).bit_count() for n in others)
                for number in chosen.numbers[index]
                if chosen.seen[number][number] or target >> number & 1
            }
            for number in sorted(gains, key=gains.__getitem__, reverse=True):
                if (
                    target & self._set_of([index]) in (0, 1 << number)
                    and move(number, max(_SMALL, work(case)))
                ) or classes >> number & 1:
                    break
        return case

    def _with_extreme(self, change: Change, most: int, cases: list[Case]) -> list[Case]:
        """Small cases with this change, which between them are in many classes."""
        if any(all(getattr(case, name) == value for name, value in change.items()) for case in cases):
            return []
        small = self._some((case for case in cases if work(case) <= _SMALL), 150) or cases[:150]
        found = {case: self._chosen.of(case) for start in small if (case := self._try(start, [change]))}
        affordable = max(_LARGE, min(map(work, found), default=0))
        found = {case: classes for case, classes in found.items() if work(case) <= affordable}
        kept, seen = [], 0
        for _ in range(min(most, len(found))):
            kept.append(best := max(found, key=lambda case: (found[case] & ~seen).bit_count()))
            seen |= found.pop(best)
        return kept
