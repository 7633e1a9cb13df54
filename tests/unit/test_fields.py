"""Every field of a case works in everything that reads the table of fields."""

from dataclasses import replace

import pytest

from difftest.errors import UsageError
from difftest.spec.axes import READERS
from difftest.spec.case import FIELDS, KEYWORDS, Case
from difftest.spec.coverage import FEATURES
from difftest.spec.field import Field
from difftest.spec.ids import Codec
from difftest.spec.predicate import parse_predicate
from difftest.triage.conditions import separate
from difftest.triage.shrink.moves import Moves, changed
from difftest.triage.terms import CaseTable

PLAIN = Case.parse("bf16-b2-h6-hkv1-sq8-sk8-d16")
SPARSE = Case.parse("bf16-b2-h6-hkv1-sq8-sk8-d16-dv8-sinks-page2-topk4")
SAMPLES = {bool: [True], int: [32, 3], float: [0.5], tuple: [(1, 2)], str: ["0123456789abcdef"]}

every_field = pytest.mark.parametrize("field", FIELDS.values(), ids=FIELDS)


def pair(field):
    """Two cases that differ only in this field."""
    for base in (
        PLAIN,
        replace(PLAIN, causal=True, mask="random", page_size=16),
        SPARSE,
        replace(SPARSE, extra_topk=4),
        replace(PLAIN, nan="k"),
    ):
        for value in field.choices or SAMPLES[field.type]:
            if (other := changed(base, {field.name: value})) not in (None, base):
                return base, other
    raise AssertionError(f"no sample value suits {field.name}")


@every_field
def test_it_has_a_token(field):
    base, other = pair(field)
    assert other.id != base.id
    assert Case.parse(other.id) == other
    for word in field.choices:
        if case := changed(other, {field.name: word}):
            assert Case.parse(case.id) == case


@every_field
def test_a_suite_can_set_it(field):
    value = getattr(pair(field)[1], field.name)
    assert READERS[field.name](list(value) if field.type is tuple else value) == value
    with pytest.raises(UsageError, match=f"^{field.name} = .* is not valid"):
        READERS[field.name]({})


@every_field
def test_a_report_can_name_it_in_a_valid_condition(field):
    base, other = pair(field)
    table = CaseTable([base.id, other.id])
    terms = table.terms(table.select([other.id]), table.select([base.id]))
    if field.name in ("seed", "capture"):  # No kernel's code depends on these.
        assert not terms
        return
    assert any(field.name in term.text for term in table._common)
    holds = parse_predicate(separate(table, table.select([other.id]), table.select([base.id]))[0].text)
    assert (holds(base), holds(other)) == (False, True)


@every_field
def test_shrinking_takes_it_back(field):
    cases = [pair(field)[1]]

    def offer(changes):
        case = changed(cases[-1], changes)
        cases.extend([case] if case else [])
        return bool(case)

    moves = Moves(lambda: cases[-1], offer, 128, 128)
    moves.simplify()
    moves.repeats()
    assert cases[-1].id == "bf16-sq1-sk1-d8"


@every_field
def test_its_keywords_and_its_coverage_are_listed(field):
    base, other = pair(field)
    for names, table in ((field.keywords, KEYWORDS), (field.covers, FEATURES)):
        assert field.tests(names).keys() <= table.keys()
        if names and isinstance(names, str):
            assert (table[names](base), table[names](other)) == (False, True)


def test_a_word_may_start_with_another_word():
    codec = Codec({"dtype": Field(name="dtype", type=str, choices=("fp8", "fp8e5m2"))})
    assert codec.decode("fp8e5m2") == {"dtype": "fp8e5m2"}
