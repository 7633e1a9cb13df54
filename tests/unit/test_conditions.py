"""A ledger's `when` that cannot mean what it says is refused, with the right spelling."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from difftest import Case
from difftest.errors import UsageError
from difftest.spec.predicate import parse_predicate

CASE = Case.parse("bf16-h8-hkv2-sq65-sk200-d64-causal-win9_0")


@pytest.mark.parametrize(
    ("when", "advice"),
    [
        ("head_dim == 128 or 256", "Write `head_dim in [128, 256]`"),
        ("causal and head_dim == 128 or 256", "Write `head_dim in [128, 256]`"),
        ("head_dim != 128 and 256", "Write `head_dim not in [128, 256]`"),
        ("head_dim in [64, 128] or [256]", "Write `head_dim in [64, 128, 256]`"),
        ("dtype == 'bf16' or 'fp16'", "Write `dtype in ['bf16', 'fp16']`"),
        ("scale == 1 or -1", "Write `scale in [1, -1]`"),
        ("head_dim == (128 or 256)", "head_dim in [128, 256]"),
        ("causal or not 0", "the same for every case"),
        ("causal or true", "always true"),
        ("'causal'", "the same for every case"),
        ("causal and 'dtype' != 'bf16'", "the same for every case"),
        ("head_dim == 128, 256", "a list is always true"),
        ("[causal, sinks]", "a list is always true"),
        ("head_dim", "`head_dim > 1`"),
        ("causal or dtype", "`dtype == 'bf16'`"),
        ("head_dim or head_dim_v == 128", "every case has that"),
        ("not scale", "'-scale' in id"),
        ("window_left", "every case has that"),
        ("seqlen_q * group", "every case has that"),
        ("pattern in 'rising'", "Write `pattern in ['rising']`"),
        ("head_dim in (128)", "Write `head_dim in [128]`"),
        ("head_dim not in []", "the list is empty"),
        ("head_dim == '128'", "compares a number with text"),
        ("head_dim not in [64, '128']", "compares a number with text"),
        ("head_dim == '64' * 2", "arithmetic needs numbers"),
        ("head_dim == [64, 128]", "Write `head_dim in [...]`"),
        ("dtype != ('bf16', 'fp16')", "Write `dtype not in [...]`"),
        ("(head_dim, head_dim_v) != (192, 128, 1)", "differ in length"),
        ("'bf61' != dtype", "Did you mean 'bf16'"),
        ("'risng' not in pattern", "Did you mean 'rising'"),
        ("'BF16' not in id", "lower case"),
        ("id != 'bf16-b1-sq1-sk1-d1'", "id is 'bf16-sq1-sk1-d1'"),
        ("capture != 'none'", "16 digits"),
        ("mask != causal", "Write 'causal', in quotes"),
        ("spare != nan", "Write 'nan', in quotes"),
        ("dtype != layout", "no value in common"),
        ("dtype > 'bf16'", "text has no size"),
        ("causal != 'false'", "compares true or false with text"),
        ("page_size != true", "Write `page_size` or `not page_size`"),
        ("window < 128", "window_left"),
        ("window != [127, 0]", "window_left"),
        ("head_dim == head_dim", "both sides are the same"),
        ("head_dim != 64 or head_dim != 128", "always true"),
        ("dtype != 'bf16' or causal or dtype != 'fp16'", "always true"),
        ("head_dim > 64 or head_dim < 256", "always true"),
        ("head_dim == 64 and head_dim == 128", "never true"),
        ("256 < head_dim < 64", "never true"),
        pytest.param("head_dim != 0x" + "f" * 5000, "256 for a number", id="hex"),
        pytest.param("head_dim" + " + 1" * 200 + " > 0", "more than 100 deep", id="sum"),
        pytest.param("not " * 20_000 + "causal", "more than 100 deep", id="nots"),
        pytest.param("causal or " * 200_000, "1,000,000 characters", id="long"),
    ],
)
def test_a_mistaken_condition_is_refused_with_advice(when, advice):
    with pytest.raises(UsageError, match=re.escape(advice)) as caught:
        parse_predicate(when)
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("true", True),
        ("True", True),
        ("false and causal", False),
        ("true and causal == true and sinks == 0 and page_size == false", True),
        ("head_dim > 0", True),
        ("seqlen_k % 128 and not seed and min_seqlen_k", True),
        ("(head_dim, dtype) in [(64, 'bf16'), (128, 'fp16')]", True),
        ("64 in [head_dim, head_dim_v] and 'bf16' == dtype", True),
        ("'rising' in pattern or '-scale' in id", False),
        ("id == 'bf16-h8-hkv2-sq65-sk200-d64-causal-win9_0'", True),
        ("dtype in ['bf16', 'fp16', 'fp32', 'fp8']", True),
        ("page_size < 32 or page_size >= 32", False),
        ("head_dim < 64 or head_dim > 64", False),
        ("scale > 0.1 and scale < 0.2 and window_left != 1e999", True),
        ("causal  # any mask\nand head_dim == 128", False),
    ],
)
def test_a_sound_condition_keeps_its_meaning(when, expected):
    assert parse_predicate(when)(CASE) is expected


keys = ["causal", "window", "head_dim", "page_size", "window_left", "dtype", "mask", "nan", "id", "capture"]
atoms = st.sampled_from([*keys, "true", "0", "64", "1e999", "'q'", "'bf16'", "[]"])
signs = st.sampled_from(["==", "!=", "<", "in", "not in", "and", "or", "or not", "%", "*", "-", ","])
conditions = st.recursive(atoms, lambda x: st.builds("({} {} {})".format, x, signs, x), max_leaves=4)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(conditions)
def test_a_condition_that_is_accepted_has_a_value_for_every_case(when):
    others = ["fp16-sq1-sk1-d8-mask_bias-nan_q", "bf16-sq1-sk9-d8-page4-rec0123456789abcdef"]
    with contextlib.suppress(UsageError):
        holds = parse_predicate(when)
        assert {holds(case) for case in (CASE, *map(Case.parse, others))} <= {True, False}
