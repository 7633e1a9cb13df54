"""What gate.html tells a reviewer, and whether its commands show each finding again."""

import math
import random
import re
import shlex
import shutil
from contextlib import chdir
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from pages import HOSTILE, PHONE, SHOWN, expect, overflows
from repository import Repo
from stored import GRID, MAP, info, store, sweep, wrong
from support import ROOT

from difftest import Case
from difftest.cli import main
from difftest.tools.gate import plots
from difftest.tools.gate.findings import BLOCKS, WITHIN, Point, Series

KERNEL = """\
import time

def attention(q, k, v, *, scale):
    dim = q.shape[3]
    if {changed} and dim == 8:
        raise NotImplementedError("head dim 8 has no kernel")
    assert not ({changed} and dim == 16), "head dim 16 is broken"
    time.sleep(0.005 * ({changed} and dim == 32))
    p = (q.float() @ k.float().mT * scale).softmax(-1)
    return ((p.to(q.dtype).float() if {changed} and dim == 64 else p) @ v.float()).to(q.dtype)
"""
BLURRED = [f"bf16-sq32-sk{keys}-d64" for keys in range(40, 46)]
SKIPPED, BROKEN, SLOW, DROPPED = (f"bf16-sq8-sk12-d{dim}" for dim in (8, 16, 32, 128))
SUBJECT = "</script><img src=x onerror=hit=1> `@octocat` {{7*7}} \u202e\x1b[31m" + "w" * 60
BRANCH = "<b>$(id)`x`|@octocat'\""


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    """A repository's folder ci/, in whose out/ is a gate that blocks for many reasons."""
    repo = Repo(tmp_path_factory.mktemp("repository"))
    cases = [*BLURRED, SKIPPED, BROKEN]
    files = {"ci/k.py": KERNEL.format(changed=False), "ci/perf.toml": f"cases = {[SLOW]}"}
    repo.commit("Add a kernel", files | {"ci/s.toml": f"cases = {[*cases, DROPPED]}"})
    repo.git("checkout", "--quiet", "-b", BRANCH)
    repo.commit(SUBJECT, {"ci/k.py": KERNEL.format(changed=True), "ci/s.toml": f"cases = {cases}"})
    repo.git("checkout", "--quiet", "main")  # A command must not depend on what is checked out.
    with chdir(repo.root / "ci"):
        words = ["--impl=k.py:attention", "--suite=s.toml", "--bench=perf.toml", "--same-bits", "-n0"]
        assert main(["gate", "main", BRANCH, *words, "--device=cpu", "--out=out"]) == 1
    return repo


def card(page, words):
    return page.locator("#blocks .card", has_text=words)


def rows(within):
    return [" ".join(text.split()) for text in within.locator("tbody tr:visible").all_inner_texts()]


def run_again(command, capsys, *more):
    """The exit code, and all that it printed."""
    capsys.readouterr()
    return main([*shlex.split(command)[1:], *more]), capsys.readouterr().out


def measured(rms, ratio=0.25, **more):
    metrics = {"rms_error": rms, "max_error": 4 * rms}
    return {"status": "pass", "ratios": {"element": ratio}, "metrics": metrics} | more


def timed(milliseconds):
    figures = dict.fromkeys(("median_ms", "low_ms", "high_ms", "tflops", "gbps"), milliseconds)
    return {"timing": figures | {"gpu": "one", "rounds": [milliseconds + step / 1e4 for step in range(30)]}}


def stored_gate(base, head, *words, name="mine", **fields):
    """Each side maps a case to its result's fields."""
    sides = (store(side, sweep(name, outcome), **fields) for side, outcome in (("a", base), ("b", head)))
    return main(["gate", *sides, "--out=out", *words])


def test_the_page_names_both_commits(revisions, visit):
    page = visit(revisions.root / "ci/out/gate.html")
    for side, name, subject in (("base", "main", "Add a kernel"), ("head", BRANCH, "</script><img src=x")):
        for words in (revisions.git("rev-parse", name)[:12], name, subject, "clean"):
            expect(page.locator(f"#{side}")).to_contain_text(words)
    expect(page.locator("#head")).to_contain_text(r"{{7*7}} \u202e\x1b[31m")
    assert page.locator("img, b").count() == 0
    page.set_viewport_size(PHONE)
    assert not overflows(page)


def test_the_comment_has_the_same_facts_and_keeps_users_text_in_code(revisions, visit):
    text = (revisions.root / "ci/out/gate.md").read_text()
    page = visit(revisions.root / "ci/out/gate.html")
    facts = page.locator(".commit, #blocks .story > table td:not(.links), .command").all_text_contents()
    assert len(facts) > 30
    base, head = page.locator(".commit").all_text_contents()
    for words, case in (("is broken", BROKEN), ("now unsupported", SKIPPED), ("other bits", BLURRED[0])):
        command = f"difftest gate {base} {head} --impl k.py:attention --case {case} --device=cpu --same-bits"
        assert card(page, words).locator(".command").first.text_content() == command
    assert [fact for fact in facts if fact.strip() not in text and "shrink" not in fact] == []
    whole = card(page, "missing from the head").locator(".command").text_content()
    assert "--suite s.toml --bench perf.toml" in whole  # With --case, the head would run what it dropped.
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    tokens = [token for block in blocks for token in block.children or [block]]
    assert [token.type for token in tokens if "octocat" in token.content] == ["code_inline"] * 2


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        ("RMS error grew", "less accurate (4 cases)"),
        ("more time", "slower (1 case)"),
    ],
)
def test_a_card_s_command_runs_both_commits_and_blocks(revisions, visit, capsys, tmp_path, words, verdict):
    found = card(visit(revisions.root / "ci/out/gate.html"), words)
    expect(found).to_contain_text("Run both commits again, from ci")
    with chdir(revisions.root / "ci"):
        found.locator(".command").first.click()  # This selects it, as for copying by hand.
        command = found.page.evaluate("String(getSelection())").removesuffix("\n")
        assert "\n" not in command
        code, printed = run_again(command, capsys, "-n0", f"--out={tmp_path}")
    assert (code, verdict in printed, "PASSED" in printed) == (1, True, False)


def test_the_keyboard_reaches_a_case_in_each_side_s_report(revisions, visit):
    page = visit(revisions.root / "ci/out/gate.html")
    for presses, side in enumerate(("base", "head")):
        card(page, "now unsupported").get_by_role("link", name="base").focus()
        for key in ["Tab"] * presses + ["Enter"]:
            page.keyboard.press(key)
        expect(page.locator("dialog[open]")).to_contain_text(SKIPPED)
        assert f"/out/{side}/report.html#case={SKIPPED}&impl=attention" in page.url
        page.goto((revisions.root / "ci/out/gate.html").as_uri())
    assert card(page, "missing from the head").get_by_role("link").all_inner_texts() == ["base"]
    card(page, "RMS error grew").locator("summary").press("Enter")
    assert len(rows(card(page, "RMS error grew"))) == len(BLURRED)


def test_stored_runs_say_what_is_known_of_them(revisions, visit, tmp_path, monkeypatch):
    monkeypatch.chdir(revisions.root)
    assert main(["gate", "ci/out/base", "ci/out/head", f"--out={tmp_path}/inside"]) == 1
    page = visit(tmp_path / "inside/gate.html")
    expect(page.locator("#base")).to_contain_text("Add a kernel")
    page.locator("#base a").click()
    assert page.url.partition("#")[0] == (revisions.root / "ci/out/base/report.html").as_uri()

    shutil.copytree(ROOT / "tests/aed614e/gate", tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    assert main(["gate", "first/base", "first/head", "--out=old"]) == 1
    page = visit("old/gate.html")
    expect(page.locator("#head")).to_contain_text(re.compile(r"d55c515a1660\s+first/head"))
    assert "pass → fail" in rows(card(page, "2 times the right one"))[0]
    assert page.locator("main a").count() == 0  # These runs have no report to link to.


def test_a_stored_run_s_commit_is_named_with_whether_it_was_dirty(revisions, visit, tmp_path, monkeypatch):
    monkeypatch.chdir(revisions.root)
    commit = revisions.git("rev-parse", "main").strip()
    sides = (
        store(tmp_path / side, sweep("mine"), [info("mine", commit=commit, dirty=dirty)])
        for side, dirty in (("a", None), ("b", True))
    )
    assert main(["gate", *sides, f"--out={tmp_path}"]) == 0
    page = visit(tmp_path / "gate.html")
    for side, state in (("#base", "clean"), ("#head", "with uncommitted changes")):
        expect(page.locator(side)).to_contain_text(re.compile(f"{commit[:12]}.*Add a kernel.*{state}", re.S))
    assert "with uncommitted changes)" in (tmp_path / "gate.md").read_text()


def test_a_loss_shows_the_cases_that_grew_most_and_counts_only_those_that_grew(project, visit, capsys):
    wide = [case for case in GRID if case.head_dim == 128]
    factors = dict.fromkeys(wide[:45], 1.4) | {wide[50]: 3, wide[51]: 2}
    head = {case: measured(1e-4 * factors.get(case, 1), 0.25 * factors.get(case, 1)) for case in GRID}
    assert stored_gate(lambda case: measured(1e-4), head.get) == 1
    printed, page = capsys.readouterr().out, visit("out/gate.html")
    expect(page.locator("h1")).to_have_text("BLOCKED: less accurate (47 cases)")
    expect(page.locator("#base")).to_contain_text("no commit recorded")
    counts = "47 of 60 grew by more than is allowed, 0 of 120 others"
    expect(page.locator("#blocks .counts")).to_have_text(counts)
    assert rows(page.locator("#blocks"))[:2] == [
        f"{wide[50].id} 1.00e-04 → 3.00e-04 3.00 0.25 → 0.75",
        f"{wide[51].id} 1.00e-04 → 2.00e-04 2.00 0.25 → 0.50",
    ]
    assert counts in printed
    assert f"1.00e-04 -> 3.00e-04 3.00 0.25 -> 0.75 {wide[50].id}" in " ".join(printed.split())
    assert ElementTree.parse("out/gate.xml").find("testsuite").get("failures") == "48"  # with the verdict


@pytest.mark.parametrize(("factor", "named"), [(2.5, 4), (1.5, 16), (1.15, 0)])
def test_the_command_names_as_many_cases_as_the_statistics_need(project, capsys, factor, named):
    """These cases have so few elements that none proves a loss alone."""
    cases = [Case(seqlen_q=1, seqlen_k=keys, head_dim=64) for keys in range(2, 122)]
    sides = (sweep("mine", lambda case, f=f: measured(1e-4 * f), cases) for f in (1, factor))
    assert main(["gate", *map(store, "ab", sides), "--out=out", "--max-error-growth=12"]) == 1
    (command,) = re.findall(r"\$ (.*)", capsys.readouterr().out)
    code, printed = run_again(command, capsys)
    assert (command.count("--case"), command.endswith("--max-error-growth=12")) == (named, True)
    assert (code, "BLOCKED: less accurate" in printed) == (1, True)


@pytest.mark.parametrize(
    ("base", "head", "figures"),
    [
        (wrong(), wrong(ratios={"element": 5000.0}), "fail -> fail 50.00 -> 5,000"),
        (measured(1e-4), wrong(status="known"), "pass -> known 0.25 -> 50.00"),
        (
            measured(1e-4, ratios={"element": 0.1, "dq": 0.5}),
            wrong(status="known", checks=["dq"], ratios={"element": 0.1, "dq": 7.0}),
            "pass -> known dQ 0.50 -> 7.00",
        ),
        (measured(1e-4), {"status": "unsupported"}, "pass -> unsupported 0.25 -> -"),
        (measured(1e-4, digest="aa"), measured(1e-4, digest="bb"), "aa -> bb"),
        (measured(1e-4, **timed(1)), measured(1e-4, **timed(2)), "1 -> 2 1.999"),
        (measured(1e-4, **timed(1)), measured(1e-4), "1.00e-04 -> 1.00e-04 1 -> -"),
    ],
)
def test_each_finding_on_stored_runs_has_figures_and_a_command(project, capsys, base, head, figures):
    sides = (lambda case, odd=odd: case == GRID[7] and odd for odd in (base, head))
    assert stored_gate(*sides, "--same-bits") == 1
    first = capsys.readouterr().out
    (command,) = re.findall(r"\$ (.*)", first)
    code, printed = run_again(command, capsys)
    assert (code, printed.splitlines()[-1]) == (1, first.splitlines()[-1])
    assert figures in " ".join(printed.split())
    assert "only 1 of the runs' 180 cases compared" in printed


def test_a_case_that_neither_run_has_is_refused(project, capsys):
    assert stored_gate(lambda case: None, lambda case: None, "--case=bf16-sq3-sk3-d8") == 4
    assert "--case bf16-sq3-sk3-d8: neither run has that case" in capsys.readouterr().err


def test_a_case_counts_once_however_many_implementations_fail_it(project, capsys):
    base = sweep("one") + sweep("two")
    head = [result for name in ("one", "two") for result in sweep(name, lambda c: c == GRID[0] and wrong())]
    assert main(["gate", store("a", base), store("b", head)]) == 1
    assert "BLOCKED: new failure (1 case in 2 implementations)" in capsys.readouterr().out


@pytest.mark.parametrize(("scheme", "viewport"), [("light", None), ("dark", PHONE)])
def test_plots_and_hostile_names_in_each_theme_and_width(project, visit, scheme, viewport):
    def head(case):
        if case == GRID[0]:
            return wrong(diagnosis=HOSTILE, error_map=MAP, metrics={"rms_error": 1.0})
        if case == GRID[1]:
            return {"status": "unsupported", "reason": HOSTILE}
        return measured(1e-4 * (1 + (case.head_dim == 64)), **timed(1 + (case.head_dim == 32)))

    name = HOSTILE.replace("\ud800", "") + "w" * 80
    fields = {"impls": [info(name)], "environment": {name: name}}
    assert stored_gate(lambda case: measured(1e-4, **timed(1)), head, name=name, **fields) == 1
    page = visit("out/gate.html", color_scheme=scheme, viewport=viewport or {"width": 1280, "height": 800})
    errors, times = page.locator(".pair").all()
    expect(errors.locator("figcaption")).to_contain_text(SHOWN.replace(r"\ud800", ""))
    expect(errors).to_contain_text(
        re.compile(r"60 grew too much\s+1 failed in base or head.*118 others", re.S)
    )
    expect(times).to_contain_text("58 grew too much")
    for plot in page.locator(".pair > svg").all():
        grown, others = (plot.locator(mark).bounding_box() for mark in (".blocks", ".within"))
        assert grown["y"] + grown["height"] < others["y"]
    ink = errors.locator(".fails").first.evaluate("mark => getComputedStyle(mark).stroke")
    assert (int(re.findall(r"\d+", ink)[0]) > 128) == (scheme == "dark")
    assert (page.locator("img").count(), page.evaluate("window.hit"), overflows(page)) == (0, None, False)


def test_a_plot_of_100_000_results_is_small_and_keeps_its_outlier():
    chance = random.Random(0)
    bases = (10 ** chance.uniform(-6, -2) for _ in range(100_000))
    points = [Point(base, base * math.exp(chance.uniform(-0.5, 0.5)), WITHIN) for base in bases]
    plot = plots.ratios(Series("mine", "", [Point(1e-4, 8e-4, WITHIN), *points], 0.1))
    heights = sorted(map(float, re.findall(r" ([\d.]+)", plot.marks[WITHIN])))
    assert len(plot.marks[WITHIN]) < 10_000
    assert heights[0] < plots.TOP + 10 < plots.HEIGHT / 2 < heights[1]


@pytest.mark.parametrize("values", [(1, 1), (5e-324, 1.7e308), (1.7e308, 5e-324), (1.7e308, 1.7e308)])
def test_any_value_is_drawn_inside_the_frame(values):
    series = Series("mine", "", [Point(*values, BLOCKS)], 1e300)
    for plot in (plots.against(series), plots.ratios(series)):
        x, y = map(float, re.match(r"M([\d.]+) ([\d.]+)", plot.marks[BLOCKS]).groups())
        assert (0 <= x - plots.LEFT <= plots.WIDTH, 0 <= y - plots.TOP <= plots.HEIGHT) == (True, True)
