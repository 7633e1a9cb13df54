"""Bad files, names and arguments get a short error that names the cause, and no traceback."""

import contextlib
import itertools
import os
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from difftest.impls.dsv4_claims import read_claims
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LUCKY, python

from difftest import Case, assert_attention_close, capture, implementation
from difftest.adapter.declaration import ATTRIBUTE
from difftest.adapter.registry import resolve
from difftest.cli import main
from difftest.errors import UsageError
from difftest.results.known_failures import read_ledger
from difftest.results.store import contents
from difftest.spec import files, suite
from difftest.spec.suite import load_suite

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
LONG, HEX, DOTS = "x" * 300, "0x" + "f" * 5000, "a." * 2000 + "a"
SIZES = {"seqlen_q": 8, "seqlen_k": 12, "head_dim": 16}
pytestmark = pytest.mark.usefixtures("project")


def brief(value):
    return re.sub(r"[^\w=.-]+", "_", value)[:30] if isinstance(value, str) else ""


@pytest.fixture
def refusal(capsys):
    def refuse(*words):
        assert main(words) == 4
        (line,) = capsys.readouterr().err.splitlines()
        assert len(line) < 700
        return line

    return refuse


def chain(length, includes):
    for n in range(length):
        Path(f"s{n}.toml").write_text(f"include = {includes}".replace("NEXT", f"s{n + 1}.toml"))
    Path(f"s{length}.toml").write_text(f"cases = '{LUCKY}'")


def test_includes_nest_up_to_their_limit(refusal):
    chain(1200, "'NEXT'")
    assert "s0.toml: s257.toml: includes are nested more than 256 deep" in refusal("cases", "s0.toml")
    assert [case.id for case in load_suite("s944.toml").cases] == [LUCKY]


def test_includes_that_multiply_are_read_once():
    chain(12, "['NEXT', './NEXT']")
    loaded = load_suite("s0.toml")
    assert loaded.cases == loaded.sources == [Case.parse(LUCKY)]


@pytest.mark.parametrize(("limit", "message"), [("MAX_CASES", "may hold 5"), ("MAX_INCLUDED", "more than 5")])
def test_limits_count_all_included_files_together(refusal, monkeypatch, limit, message):
    monkeypatch.setattr(suite, limit, 5)
    Path("s.toml").write_text("include = ['a.toml', 'b.toml']")
    Path("a.toml").write_text("[[sweep]]\nseed = [1, 2, 3]")
    Path("b.toml").write_text("[[sweep]]\nseed = [4, 5, 6]\nmode = 'pairwise'")
    assert message in refusal("cases", "s.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"[[sweep]]\nbatch.{DOTS} = 1", "line 2 has a key of more than 16 dotted parts"),
        (f"cases = '{LUCKY}'\n[description.{DOTS}]", "line 2 has a key"),
        ("description" + " . 'a'.\"b\"" * 1000 + " = 1", "line 1 has a key"),
        (f"description = '''\n\n'''\n[[sweep]]\nseed = {HEX}", "line 5 has a number or key of more than 256"),
        (f"description = {HEX}\n[[sweep]]", "has a number"),
        ("[[sweep]]\nscale = " + "9" * 5000, "has a number"),
        ("[[sweep]]\nkv_tiles = 0x" + "f" * 250, "seqlen_k = a number of 1,007 bits is out of range"),
        ("cases = " + "[" * 5000, "brackets nested more than 16 deep"),
        (f"include = '{LONG}.toml'", "File name too long"),
        ('include = "a\\u0000.toml"', "no file name can hold"),
        (f"cases = '{LUCKY}-seed{'9' * 10**6}'", "is not part of an id"),
        (f"[[sweep]]\nname = '{'x' * 10**6}'\ndtype = '{'y ' * 10**5}'", "is unknown. Choose from"),
        ("[[sweep]]\n" + "".join(f"linked.a{n} = [{{}}, {{}}]\n" for n in range(15_000)), "15,000 axes"),
    ],
    ids=brief,
)
def test_a_suite_past_a_limit_is_refused(refusal, text, message):
    Path("s.toml").write_text(text)
    assert message in refusal("cases", "s.toml")


@pytest.mark.parametrize("line", [f"impl.{DOTS} = 1", f"impl = {HEX}"], ids=brief)
def test_a_ledger_and_dsv4s_claims_have_such_limits_too(line):
    Path("k.toml").write_text(f"[[known]]\n{line}")
    with pytest.raises(UsageError, match="line 2 has a"):
        read_ledger(Path("k.toml"))
    Path("pyproject.toml").write_text(f"[tool.difftest.dsv4]\n{line.replace('impl', 'dtypes')}")
    with pytest.raises(ValueError, match="shorten it"):
        read_claims(Path.cwd())


@quick
@given(st.lists(st.sampled_from(['"', "'", "\\", "#", "\n", "[" * 20, ".a" * 20, "f" * 300]), max_size=5))
def test_strings_and_comments_do_not_count_against_the_limits(pieces):
    for quote in ('"', "'", '"""', "'''"):
        text = f"a = {quote}{''.join(pieces)}{quote} # '{'.b' * 20}\n"
        with contextlib.suppress(tomllib.TOMLDecodeError):
            expected = tomllib.loads(text)
            Path("t.toml").write_text(text)
            assert files.read_toml(Path("t.toml")) == expected
            Path("t.toml").write_text(f"{text}b{'.b' * 16} = 1")
            with pytest.raises(UsageError, match="dotted parts"):
                files.read_toml(Path("t.toml"))


def test_what_is_no_plain_file_is_refused_and_a_pipe_with_a_writer_is_read(refusal, monkeypatch):
    os.mkfifo("pipe.toml")
    os.symlink("loop.toml", "loop.toml")
    assert "is a folder, pipe or device" in refusal("cases", "pipe.toml")
    assert "levels of symbolic links" in refusal("cases", "loop.toml")
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    for path, message in {"pipe.toml": "is a pipe", "/dev/zero": "limit of 1 MiB", ".": "directory"}.items():
        with pytest.raises(UsageError, match=message):
            read_ledger(Path(path))
    os.mkfifo("run.json")
    assert "is a folder, pipe or device" in refusal("report", ".")
    reader, writer = os.pipe()
    with open(reader):
        with open(writer, "w") as pipe:
            pipe.write("[[known]]\nimpl = 'a'\nwhen = 'true'\nreason = 'r'")
        assert len(read_ledger(Path(f"/dev/fd/{reader}"))) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"cases {LONG}", "File name too long"),
        (f"audit {LONG}.toml", "File name too long"),
        (f"report {LONG}", "File name too long"),
        (f"report a --out {LONG}", "File name too long"),
        (f"run --junitxml new/{LONG}/j.xml", "File name too long"),
        (f"bench --impl {LONG}.py:f", "File name too long"),
        (f"bench --impl fp32 --out {'a/' * 1500}", "500 folders deep"),
        (f"shrink {LUCKY} --impl {LONG}.py:f", "File name too long"),
        (f"run -n {'9' * 5000}", "up to 1024"),
        (f"audit -n {'9' * 5000}", "up to 1024"),
        (f"run --seed {'9' * 5000}", "from 0 to 2^31 - 1"),
        (f"run --timeout {HEX}", "a number of seconds"),
        ("cases a\0b", "NUL"),
    ],
    ids=brief,
)
def test_a_bad_argument_is_refused(refusal, words, message):
    assert message in refusal(*words.split())


def test_a_folder_name_that_is_too_long_is_refused_before_any_work():
    with pytest.raises(UsageError, match="too long"):
        contents(Path("new", LONG))
    with pytest.raises(ValueError, match="too long"), capture(f"new/{LONG}"):
        pytest.fail("the model ran")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["s0.toml"], "nested more than 256 deep"),
        (["--impl=fp32", "--ledger=k.toml", f"--case={LUCKY}"], "Write `head_dim in [128, 256]`"),
    ],
    ids=["includes", "ledger"],
)
def test_pytest_refuses_it_too(words, message):
    chain(1200, "'NEXT'")
    Path("k.toml").write_text('[[known]]\nimpl = "fp32"\nwhen = "head_dim == 128 or 256"\nreason = "r"')
    done = python("-m", "pytest", *words)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (4, True, False)


@pytest.mark.parametrize(("path", "other"), [("lr=3/kernel.py", "3/kernel.py"), ("a=b.py", "b.py")])
def test_an_equals_sign_in_a_path_is_read_by_the_files_that_exist(path, other):
    def read(argument):
        (spec,) = resolve([argument])
        assert resolve([spec.argument]) == [spec]  # as in a replay command
        return spec.name, spec.file

    alias = path.partition("=")[0]
    with pytest.raises(UsageError, match=f"no file {other} or {path}"):
        read(f"{path}:f")
    for file in (path, other):
        Path(file).parent.mkdir(exist_ok=True)
    Path(path).touch()
    assert (read(f"{path}:f"), read(f"new={path}:f")) == ((None, Path(path)), ("new", Path(path)))
    Path(other).touch()
    with pytest.raises(UsageError, match="is ambiguous") as caught:
        read(f"{path}:f")
    advised = re.findall(r"(\S+) for the", str(caught.value))
    assert list(map(read, advised)) == [(None, Path(path)), (alias, Path(other))]
    Path(path).unlink()
    assert read(f"{path}:f") == (alias, Path(other))


@pytest.mark.parametrize(
    "wrong",
    [
        *({"seqlen_q": x} for x in ("8", 8.5, True, None, [8], float("nan"), 16**5000)),
        *({"window": x} for x in (4, (4,), (1, 2, 3), "12", (1.5, 0), (None, 0))),
        *({"scale": x} for x in ("0.5", True, 16**5000, 1j)),
        *({"causal": x} for x in ("false", None, np.ones(2))),
        {"dtype": torch.bfloat16},
        {"pattern": ["randn"]},
        {"capture": 5},
        {"page_size": "16"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_case_with_a_wrong_type_names_the_field(wrong):
    with pytest.raises(ValueError, match=rf"^{next(iter(wrong))}\S* = .{{1,90}}\. Use "):
        Case(**SIZES | wrong)


def test_a_case_takes_numbers_of_any_library():
    given = {
        "seqlen_q": np.int64(8),
        "seqlen_k": torch.tensor(12),
        "head_dim": 16.0,
        "window": [np.int8(4), 0],
    }
    case = Case(**given, scale=np.float32(0.5), softcap=30, causal=1, sinks=np.True_, top_left=None)
    assert case.id == f"{LUCKY}-scale0.5-causal-win4_0-sinks-cap30"
    assert repr(case) == repr(Case.parse(case.id))


scalars = (
    st.none()
    | st.booleans()
    | st.integers(-1, 70)
    | st.floats()
    | st.sampled_from(["q", "8", b"", np.int8(2)])
)


@quick
@given(st.sampled_from(list(Case.__dataclass_fields__)), scalars | st.lists(scalars, max_size=3))
def test_any_value_gives_a_case_that_its_id_names_or_a_usage_error(key, value):
    try:
        case = Case(**SIZES | {key: value})
    except UsageError:
        return
    assert Case.parse(case.id) in {case}


@pytest.mark.parametrize(
    "wrong",
    [
        *({"head_dims": x} for x in ("64", ["64"], [64.5], itertools.count())),
        *({"numerics": x} for x in (None, [["round_qk"]])),
        {"name": 5},
        {"supports": "causal"},
        {"probe": "1.0"},
        {"deterministic": "false"},
        {"tile_n": 2**70},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_declaration_with_a_wrong_type_names_the_argument(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        implementation(**wrong)


def test_a_declaration_takes_numpy_integers_and_any_truth_value():
    declare = implementation(head_dims=np.array([64]), tile_n=np.int32(32), dtypes=torch.half, backward="qkv")
    declared = getattr(declare(print), ATTRIBUTE)
    found = declared.head_dims, declared.tile_n, declared.dtypes, declared.backward
    assert repr(found) == "((64,), 32, ('fp16',), True)"


@pytest.mark.parametrize(
    "wrong",
    [
        *({"scale": x} for x in ("0.5", float("nan"), 16**5000)),
        {"q": np.ones((1, 1, 2, 4))},
        {"v": None},
        {"sinks": [0.0]},
        {"mask": True},
        {"softcap": "30"},
        {"causal": "false"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_the_assertion_and_a_recording_name_a_wrong_argument(wrong):
    x = torch.ones(1, 1, 2, 4)
    arguments, name = dict.fromkeys("qkv", x) | wrong, f"^{next(iter(wrong))} "
    with pytest.raises(ValueError, match=name):
        assert_attention_close(x, **arguments)
    with pytest.raises(ValueError, match=name), capture() as record:
        record(**arguments)


def test_the_assertion_takes_any_large_number_for_an_open_side():
    x = torch.ones(1, 1, 2, 4)
    assert_attention_close(x, x, x, x, window=(10**30, np.int64(0)), scale=torch.tensor(0.5))
