"""Adding a case to a suite file."""

import codecs
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from difftest import Case
from difftest.errors import UsageError
from difftest.spec.suite import load_suite
from difftest.triage.shrink.suite_file import add_case, with_case

NEW, OLD = Case.parse("bf16-sq6-sk129-d16"), "bf16-sq1-sk1-d8"
HEADS = ["", "# cases = [\n", 'description = """\ncases = [\n[x]\n"""\n', 'include = [\n  "smoke",\n]\n']
CASES = [
    "",
    "cases = []\n",
    f'cases = "{OLD}" # one\n',
    f"'cases'=['{OLD}']\n",
    f'cases = [  # ]\n\t"{OLD}" # why\n]\n',
    "cases = [\n]\n",
]
TAILS = ["", "# the end", "\n# about it\n[[sweep]]\nscale = [\n[nan]]\n", "[defaults]\ncases = [1]"]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(*map(st.sampled_from, (HEADS, CASES, TAILS, ["\n", "\r\n"])))
def test_an_edit_only_inserts_and_adds_only_the_case(head, cases, tail, newline):
    text = (head + cases + tail).replace("\n", newline)
    edited = with_case(text, NEW.id)
    rest = iter(edited)
    assert all(character in rest for character in text)
    before, after = (tomllib.loads(each, parse_float=str) for each in (text, edited))
    assert after.pop("cases") == [NEW.id, *[OLD] * (OLD in cases)]
    assert after == {key: value for key, value in before.items() if key != "cases"}
    if "\r\n" in text:
        assert "\n" not in edited.replace("\r\n", "")


@pytest.mark.parametrize(
    ("mark", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be")]
)
def test_a_file_keeps_its_encoding_its_mode_and_its_link(project, mark, encoding):
    def content(*ids):
        lines = ["# naïve", "cases = [", *(f'  "{each}",' for each in ids), "]", ""]
        return mark + "\r\n".join(lines).encode(encoding)

    real, link = Path("real.toml"), Path("link.toml")
    real.write_bytes(content(OLD))
    real.chmod(0o640)
    link.symlink_to(real)
    assert [add_case(link, NEW, dry_run=True), add_case(link, NEW), add_case(link, NEW)] == [
        True,
        True,
        False,
    ]
    assert real.read_bytes() == content(NEW.id, OLD)
    assert (link.is_symlink(), real.stat().st_mode & 0o777, len(list(project.iterdir()))) == (True, 0o640, 2)


def test_a_case_that_a_sweep_gives_is_not_added_again(project):
    text = "[[sweep]]\nseqlen_q = 6\nseqlen_k = [128, 129]\nhead_dim = 16\n"
    Path("my.toml").write_text(text)
    assert not add_case(Path("my.toml"), NEW)
    assert Path("my.toml").read_text() == text


def test_an_empty_file_becomes_a_suite(project):
    Path("my.toml").touch()
    assert add_case(Path("my.toml"), NEW)
    assert load_suite("my.toml").cases == [NEW]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"cases = [", "not valid TOML"),
        (b"[project]\nname = 'x'\n", "unknown key 'project'"),
        (b"cases = 3\n", "wrong type"),
        (b"cases = ['nonsense']\n", "not part of an id"),
        (b"# \xff\n", "not UTF-8"),
    ],
)
def test_a_file_that_is_no_suite_is_left_as_it_was(project, data, message):
    Path("my.toml").write_bytes(data)
    with pytest.raises(UsageError, match=f"--add-to my.toml: .*{message}"):
        add_case(Path("my.toml"), NEW)
    assert [path.read_bytes() for path in project.iterdir()] == [data]
