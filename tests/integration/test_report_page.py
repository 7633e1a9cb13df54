"""report.html, driven in headless Chromium."""

import re
import runpy

import pytest
from pages import HOSTILE, SHOWN, expect
from stored import GRID, MAP, info, store, sweep, wrong
from support import ROOT, THREE_CASES, UNLUCKY, impl, run

from difftest.cli import main
from difftest.results.records import Result

LAST = GRID[-1].id


def build(folder, *arguments, **fields):
    assert main(["report", store(folder, *arguments, **fields)]) == 0
    return folder


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    def mine(case):
        if case.head_dim == 32 and case.dtype == "fp16":
            return {"status": "unsupported", "reason": "no small fp16 heads"}
        if case.seqlen_k == 64 and case.seqlen_q == 1:
            return {"status": "crash", "diagnosis": "SIGSEGV", "output": "last words"}
        return case.kv_tiles >= 2 and case.head_dim == 128 and wrong(error_map=MAP)

    def peer(case):
        differences = {"mine": {"max_error": 0.5, "cosine": 0.93 if case.id == LAST else 1.0}}
        return {"status": "pass", "ratios": {"element": case.seqlen_k / 1000}, "differences": differences}

    results = sweep("mine", mine) + sweep("peer", peer)
    return build(tmp_path_factory.mktemp("run"), results, [info("mine", mode="emulated"), info("peer")])


def test_the_verdict_and_groups_need_no_javascript(visit, report):
    page = visit(report, java_script_enabled=False)
    expect(page.locator("h1")).to_have_text("FAILED: 46 of 360 results")
    expect(page.locator(".card h3")).to_have_text(["SIGSEGV", "it is o_not_rescaled"])
    expect(page.locator("#g2 h3")).to_be_in_viewport()
    for words in ("mine (emulated)", "head_dim == 128 and kv_tiles >= 2", "36 of 36 fail, 0 of 104 others"):
        expect(page.locator("#g2")).to_contain_text(words)
    expect(page.locator("#g2")).to_contain_text("passed by peer on all")


def test_a_command_is_copied(visit, report):
    page = visit(report, permissions=["clipboard-read", "clipboard-write"])
    page.locator("#g2 button").last.press("Enter")
    expect(page.locator("#g2 button").last).to_have_text("Copied")
    command = "difftest shrink --case bf16-sq1-sk129-d128 --impl mine --device cpu"
    assert page.evaluate("navigator.clipboard.readText()") == command


def test_the_map_shows_where_the_error_is(visit, report):
    figure = visit(report).locator("#g2 .map")
    for wrong_part in figure.locator("g .level3").all():
        wrong_part.hover(position={"x": 8, "y": 4})
    assert figure.locator("g title").all_text_contents() == [
        "rows 128-199, columns 32-63: up to 64 times the bound",
        "head 1: up to 64 times the bound",
    ]
    block, edge = (figure.locator(part).first.bounding_box() for part in (".level3", ".edge"))
    assert edge["y"] + edge["height"] / 2 == pytest.approx(block["y"], abs=1)


def test_the_figures_are_those_of_the_results(visit, report):
    page = visit(report)
    expect(page.locator("#implementations tr", has_text="peer")).to_contain_text("0.50")
    expect(page.locator("#differences tbody tr")).to_contain_text(re.compile(r"peer\s*180\s*0.930000\s*0.5"))
    expect(page.locator("#skipped tbody tr")).to_contain_text(re.compile(r"mine.*30\s*no small fp16", re.S))
    assert page.locator(".chart .fail title").all_text_contents() == [
        "2 tiles, 24 failing: median 50, worst 50",
        "3-4 tiles, 12 failing: median 50, worst 50",
    ]
    page.click("text=0.930000")
    expect(page.locator("#detail-title")).to_have_text(LAST)


def test_filters_combine_and_survive_a_reload(visit, report):
    page = visit(report)
    shown = page.locator("#shown")
    expect(shown).to_have_text("1-100 of 180")
    page.click("#next")
    expect(shown).to_have_text("101-180 of 180")
    page.fill("[name=q]", "causal !fp16")
    expect(shown).to_have_text("1-45 of 45")
    page.select_option("[name=status]", "failing")
    page.reload()
    expect(shown).to_have_text("1-12 of 12")
    page.select_option("[name=column]", label="peer")
    expect(shown).to_have_text("No case matches")
    page.click("text=Clear")
    expect(shown).to_have_text("1-100 of 180")
    page.click("#g2 >> text=36 cases")
    expect(page.locator("#matrix td.fail")).to_have_count(36)
    expect(shown).to_be_in_viewport()


def test_the_keyboard_reaches_a_case_on_another_page_and_comes_back(visit, report):
    page = visit(report)
    page.keyboard.press("/")
    page.keyboard.type("sk")
    expect(page).to_have_url(re.compile("q=sk$"))
    for key in ("Enter", "End", "ArrowUp", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#detail-title")).to_have_text(GRID[-2].id)
    expect(page.locator("#detail .card").first).to_contain_text("mine (emulated)")
    for key in ("Escape", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#matrix a:focus")).to_have_attribute("href", f"#case={LAST}&impl=mine")
    page.keyboard.press("Tab")
    expect(page.locator("#matrix a:focus")).to_have_count(0)


@pytest.mark.parametrize("fragment", [f"#case={LAST}&impl=mine", f"#{LAST}"])
def test_a_link_opens_a_case_beyond_the_first_page(visit, report, fragment):
    page = visit(report, fragment)
    expect(page.locator("#detail .diagnosis")).to_have_text("it is o_not_rescaled\nin rows 128-199")
    expect(page.locator("#detail .map svg")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#matrix tr", has_text=LAST)).to_be_in_viewport()


def test_a_link_to_no_case_says_so(visit, report):
    expect(visit(report, "#case=%3Cb%3E%ff").locator("#detail")).to_contain_text("no such case")


def test_the_theme_follows_the_system_and_the_button(visit, report):
    page = visit(report, color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 27)")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_phone_needs_no_sideways_scrolling(visit, report):
    page = visit(report, viewport={"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_hostile_text_stays_text_everywhere(visit, tmp_path, capsys):
    texts = dict.fromkeys(("diagnosis", "reason", "output", "backend", "fixed"), HOSTILE)
    more = {
        "notes": [HOSTILE],
        "ratios": {HOSTILE: 0.5, "element": 0.5},
        "differences": {"peer": {HOSTILE: 1}},
    }
    results = [
        Result(case, HOSTILE, status, cause=HOSTILE, error_map=MAP | {"of": HOSTILE}, **texts, **more)
        for case, status in zip(
            (HOSTILE, *(case.id for case in GRID)),
            ("fail", "error", "known", "unsupported", "pass"),
            strict=False,
        )
    ]
    # The writer of run.json replaces a lone surrogate, so put one back.
    impls = [info(HOSTILE, version=HOSTILE), info("peer")]
    store(tmp_path, results, impls, environment={"gpu": HOSTILE}, suites=[HOSTILE])
    (tmp_path / "run.json").write_text((tmp_path / "run.json").read_text().replace("?", r"\ud800"))
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.replace("\n", "").isprintable()

    page = visit(tmp_path)
    expect(page.locator(".card h3")).to_have_text([SHOWN, SHOWN])
    expect(page.locator("#matrix thead th").nth(1)).to_have_text(SHOWN)
    page.click("#g1 dd a[href^='#case']")
    expect(page.locator("#detail-title")).to_have_text(SHOWN)
    expect(page.locator("#detail .diagnosis")).to_have_text(SHOWN)
    assert page.evaluate("[window.hit, document.images.length, document.scripts.length]") == [None, 0, 4]
    assert not re.search(
        "[\u2028\u202e\x00\x1b\ufffd]", page.evaluate("document.body.textContent + document.title")
    )


def test_a_real_kernel_with_a_hostile_name_and_error(visit, project):
    name = "<svg><script>alert(1)<!--"
    assert run(*THREE_CASES, impl("raises").replace("=", f"={name}=", 1)).returncode == 1
    page = visit("out", f"#case={UNLUCKY}")
    expect(page.locator("#g1 strong")).to_have_text(name)
    expect(page.locator("#detail .diagnosis")).to_contain_text("RuntimeError: <script>alert(1)</script>")


def test_the_policy_stops_a_script_that_is_not_ours(browser, report, tmp_path):
    tampered = tmp_path / "tampered.html"
    tampered.write_text((report / "report.html").read_text().replace("<main>", "<script>hit=1</script>"))
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(tampered.as_uri())
        page.wait_for_selector("#browser")
        assert page.evaluate("window.hit") is None


def test_a_compiled_kernel_is_labelled_everywhere(visit, tmp_path):
    results = sweep("k", lambda case: {"status": "error" if case.causal else "compiled"})
    page = visit(build(tmp_path, results, [info("k", mode="compiled")], compile_only=True), f"#{LAST}")
    for part in ("#g1", "#implementations", "#matrix", "#skipped", "#detail"):
        expect(page.locator(part)).to_contain_text("k (compiled only)")
    expect(page.locator("#detail .command").first).to_contain_text("--compile-only")


def test_a_hundred_thousand_failures_fit_in_10_mb_and_the_page_says_what_it_left_out(visit, tmp_path):
    runpy.run_path(str(ROOT / "benchmarks/report.py"))["write_run"](tmp_path, impls=1, share=1.0)
    assert main(["report", str(tmp_path)]) == 0
    (tmp_path / "results.jsonl").unlink()
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    page = visit(tmp_path)
    expect(page.locator("#shown")).to_have_text("1-100 of 100,000")
    expect(page.locator("#left-out")).to_contain_text("results.jsonl")
    page.fill("[name=q]", "b4-h16 d256")
    page.locator("#matrix td a").nth(1).click()
    expect(page.locator("#detail")).to_contain_text(
        re.compile("left out to keep the page small.*difftest shrink")
    )
