import contextlib
import hashlib
import itertools
import re

import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from support import suite

from difftest import Case
from difftest.errors import UsageError
from difftest.spec import sampling
from difftest.spec.axes import READERS
from difftest.spec.case import AFTER, DTYPES, FIELDS
from difftest.spec.coverage import coverage
from difftest.spec.layouts import LAYOUTS
from difftest.spec.patterns import PATTERNS
from difftest.spec.suite import _expand, load_suite, shipped_suites

quick = settings(
    derandomize=True,
    max_examples=200,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.filter_too_much],
)
sizes = st.integers(1, 300)
reals = st.floats(1e-3, 1e6)


def valid(**fields):
    try:
        return Case(**fields)
    except UsageError:
        reject()


def seldom(values):
    return st.integers(0, 5).flatmap(lambda n: st.none() if n else st.sampled_from(values))


cases = st.builds(
    valid,
    **{
        key: seldom(list(FIELDS[key].choices))
        for key in ("lengths", "mask", "backward", "far", "nan", "misshape")
    },
    **{key: st.sampled_from(list(FIELDS[key].choices)) for key in ("spare", "mask_dtype", "mask_layout")},
    **{key: seldom([1, 16, 1000]) for key in ("page_size", "splits", "topk")},
    packed=seldom([True]).map(bool),
    dtype=st.sampled_from(list(DTYPES)),
    batch=st.integers(1, 9),
    heads_q=st.sampled_from([4, 8, 128]),
    heads_kv=st.sampled_from([None, 1, 4]),
    seqlen_q=sizes,
    seqlen_k=sizes,
    head_dim=sizes | st.just(64),
    head_dim_v=st.none() | sizes,
    scale=st.none() | reals | st.floats(-1, -1e-6) | st.sampled_from([0.0, -0.0]),
    causal=st.booleans(),
    top_left=st.booleans(),
    window=st.none() | st.tuples(st.integers(0, 400), st.integers(0, 400)),
    sinks=st.booleans(),
    softcap=st.none() | reals,
    layout=st.sampled_from(list(LAYOUTS)),
    pattern=st.sampled_from(list(PATTERNS)),
    after=st.sampled_from([None, *AFTER]),
    repeats=sizes,
    seed=st.integers(0, 2**32 - 1),
)


@quick
@given(cases)
def test_an_id_parses_back_into_its_case(case):
    assert re.fullmatch(r"[a-z0-9_.+-]+", case.id)
    assert Case.parse(case.id) == case


@quick
@given(cases, st.data())
def test_a_damaged_id_is_another_case_or_a_usage_error(case, data):
    at = data.draw(st.integers(0, len(case.id)))
    with contextlib.suppress(UsageError):
        parsed = Case.parse(case.id[:at] + data.draw(st.text(max_size=3)) + case.id[at + 1 :])
        assert Case.parse(parsed.id) == parsed


def test_ids_omit_defaults():
    assert Case(seqlen_q=1, seqlen_k=2, head_dim=8, heads_q=4, top_left=True).id == "bf16-h4-sq1-sk2-d8"
    full = "fp16-b2-h8-hkv2-sq3-sk5-d64-scalem0.125-causal-win7_0-topleft"
    full += "-sinks-cap30-kisv-bshd-low-after_seed-rep9-seed4"
    assert Case.parse(full).id == full


@quick
@given(st.lists(st.integers(1, 6), max_size=6), st.integers(0, 9))
def test_a_pairwise_cover_has_every_pair(widths, seed):
    rows = list(sampling.pairwise(widths, seed))
    for a, b in itertools.combinations(range(len(widths)), 2):
        assert len({(row[a], row[b]) for row in rows}) == widths[a] * widths[b]


def test_covers_are_small_and_keep_their_rows():
    rows = list(sampling.pairwise([4] * 8, 0))
    assert len(rows) < 40
    drawn = list(sampling.sample([10] * 12, 50, 7))
    assert len(set(drawn)) == 50
    assert hashlib.sha256(repr((rows, drawn)).encode()).hexdigest()[:12] == "f556b0903127"


scalars = st.booleans() | st.integers(-2, 300) | st.floats() | st.sampled_from(["bf16", "none", "sample", ""])
keys = st.sampled_from([*READERS, "mode", "count", "mode_seed", "linked", "name"])
values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=2), max_leaves=6
)


@quick
@given(st.dictionaries(keys, values, max_size=3))
def test_any_sweep_gives_cases_or_a_usage_error(sweep):
    with contextlib.suppress(UsageError):
        found = _expand(sweep, [], 1000)
        assert found
        assert all(Case.parse(case.id) == case for case in found)


def ids(project, text, encoding="utf-8"):
    (project / "s.toml").write_bytes(text.encode(encoding))
    return [case.id for case in load_suite("s.toml").cases]


def test_tile_counts_become_lengths(project):
    found = ids(
        project, "[defaults]\nseqlen_k = 5\n[[sweep]]\nkv_tiles = [1, 2]\nkv_edges = [-1, 1]\n[[sweep]]"
    )
    assert [Case.parse(case).seqlen_k for case in found] == [127, 129, 255, 257, 5]
    assert ids(project, "[[sweep]]\nkv_tiles = 3\ntile_n = 64") == ["bf16-sq128-sk192-d64"]


def test_a_linked_choice_keeps_the_defaults_that_it_does_not_set(project):
    found = ids(
        project,
        "[defaults]\nhead_dim = [16, 32]\nseqlen_k = 5\n"
        "[[sweep]]\nlinked.a = [{ head_dim = 8 }, { causal = true }, { head_dim = 8, kv_tiles = 1 }]",
    )
    assert [case.removeprefix("bf16-sq128-") for case in found] == [
        "sk5-d8",
        "sk5-d16-causal",
        "sk5-d32-causal",
        "sk128-d8",
    ]


@pytest.mark.parametrize("packed", [False, True])
def test_chunked_lengths_have_no_fewer_keys_than_queries(packed):
    case = Case(batch=50, seqlen_q=40, seqlen_k=90, head_dim=8, lengths="chunked", packed=packed)
    assert all(1 <= queries <= keys <= 90 for queries, keys in case.sequences)
    assert {queries == keys for queries, keys in case.sequences} == {False, True}
    with pytest.raises(ValueError, match="at least seqlen_q"):
        Case.parse("bf16-sq9-sk8-d8-len_chunked")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_work_as_people_save_them(project, encoding):
    text = (
        '[[sweep]]\r\ndtype = ["BF16", "bfloat16", "torch.float16"]\r\nwindow = [8, 0]\r\nlayout = "BSHD"\r\n'
    )
    assert ids(project, text, encoding) == [f"{d}-sq128-sk128-d64-win8_0-bshd" for d in ("bf16", "fp16")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[sweep]]\nhead_dims = 64", "sweep 1: unknown key 'head_dims'. Did you mean 'head_dim'"),
        ("[[sweeps]]", "Did you mean 'sweep'"),
        ("[[sweep]]\nheads_q = 6\nheads_kv = 4", "heads_q = 6 is not a multiple of heads_kv = 4. Change"),
        ("[[sweep]]\nseqlen_k = 1_000_000_000_000", "seqlen_k = 1000000000000 is out of range. Use 1 to"),
        ("[[sweep]]\nseqlen_q = 16777216\nseqlen_k = 16777216", "logits, and the limit is"),
        ("[[sweep]]\nbatch = true", "batch = True is not valid"),
        ("[[sweep]]\nseed = []", "seed is an empty list"),
        ("[[sweep]]\ndtype = 'bf17'", "Did you mean 'bf16'"),
        ("[[sweep]]\nkv_tiles = 1\nseqlen_k = 5", "both set the length"),
        ("[[sweep]]\nbatch = 1\nlinked.a = [{batch = 2}]", "batch is set by both"),
        (
            "[[sweep]]\n" + "".join(f"{k} = {list(range(1, 200))}\n" for k in ("batch", "seed", "seqlen_q")),
            "7,880,599",
        ),
        ("include = 's.toml'", "includes itself"),
        ("cases = 'bf16-sq1'", "seqlen_k is missing"),
        ("", "holds no cases"),
        ("[[sweep", "not valid TOML"),
    ],
)
def test_a_bad_suite_names_the_file_the_key_and_the_remedy(project, text, message):
    with pytest.raises(UsageError, match=f"^s.toml: .*{re.escape(message)}"):
        ids(project, text)


def test_pr_covers_every_feature_layout_and_pattern():
    covered = coverage(suite("pr"))
    left_to_hunt = {feature for feature, count in covered["features"].items() if not count}
    assert left_to_hunt == {"offsets past 2^32", "shapes to refuse"}
    assert all(coverage(suite("hunt"))["features"][feature] for feature in left_to_hunt)
    assert (set(covered["layout"]), set(covered["pattern"])) == (set(LAYOUTS) - {"bhds"}, set(PATTERNS))
    assert set(suite("regression")) <= set(suite("pr")) <= set(suite("nightly"))
    assert all(suite(name) for name in shipped_suites())
