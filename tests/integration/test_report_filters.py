"""Finding a case in report.html: words, conditions, and filters that outlast Back and a reload."""

import random
import re

import pytest
from pages import expect, program
from stored import GRID, MAP, store, sweep, wrong
from support import suite

from difftest import Case
from difftest.cli import main
from difftest.errors import UsageError
from difftest.results.known_failures import read_ledger
from difftest.spec.files import shipped
from difftest.spec.predicate import parse_predicate

CASES = [*GRID, Case.parse("bf16-sq128-sk64-d64")]
# Types each text into the form, and returns the count that the page then gives.
COUNTS = """async (texts) => {
  const field = document.querySelector("[name=q]"), counts = [];
  for (const text of texts) {
    const recorded = new Promise((done) => (history.replaceState = done));
    field.value = text;
    field.dispatchEvent(new Event("input", { bubbles: true }));
    await recorded;
    counts.push(document.getElementById("shown").textContent);
  }
  return counts;
}"""


def build(folder, results):
    assert main(["report", store(folder, results)]) == 0
    return folder


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    mine = sweep(
        "mine", lambda case: case.kv_tiles >= 2 and case.head_dim == 128 and wrong(error_map=MAP), CASES
    )
    return build(tmp_path_factory.mktemp("run"), mine + sweep("peer", cases=CASES))


def counts(page, texts):
    shown = page.evaluate(COUNTS, texts)
    return [
        0 if x == "No case matches" else int(x.split(" of ")[1]) if x.startswith("1-") else x for x in shown
    ]


def test_a_word_that_ends_in_a_digit_matches_only_that_size(visit, report):
    assert counts(visit(report), ["sq1", "sq128", "sq", "sq1 !sk128", "sq1-sk64", "q1"]) == [
        60,
        1,
        181,
        48,
        12,
        0,
    ]


@pytest.mark.parametrize("leave", ["go_back", "reload"])
@pytest.mark.parametrize("link", ["#matrix td a", "#g1 dd a[href^='#case']", "nav a[href='#skipped']"])
def test_the_filters_and_the_page_outlast(visit, report, link, leave):
    page = visit(report)
    page.fill("[name=q]", "head_dim > 32")
    page.select_option("[name=column]", "2")
    page.click("#next")
    expect(page.locator("#shown")).to_have_text("101-121 of 121")
    page.locator(link).first.click()
    expect(page.locator("#detail")).to_be_visible(visible="skipped" not in link)
    getattr(page, leave)()
    expect(page.locator("#detail")).to_be_visible(visible="skipped" not in link and leave == "reload")
    expect(page.locator("#shown")).to_have_text("101-121 of 121")
    expect(page.locator("[name=q]")).to_have_value("head_dim > 32")


def test_a_copied_address_has_the_filters_after_a_link_to_a_section(visit, report):
    page = visit(report, "#q=sq1")
    page.click("nav a[href='#accuracy']")
    expect(page).to_have_url(re.compile("#q=sq1&at=accuracy$"))
    other = visit(report, "#q=sq1&at=accuracy")
    expect(other.locator("#shown")).to_have_text("1-60 of 60")
    expect(other.locator("#accuracy h2")).to_be_in_viewport()


def test_a_key_is_a_word_even_if_no_id_spells_it(visit, report):
    texts = ["masked", "!masked", "masked fp16", "true", "masked # all of them", "head_dim == 0x80"]
    assert counts(visit(report), texts) == [90, 91, 45, 181, 90, 60]


def test_a_click_on_a_condition_applies_it_and_back_undoes_that(visit, report):
    page = visit(report)
    page.click("#g1 .when")
    expect(page.locator("[name=q]")).to_have_value("head_dim == 128 and kv_tiles >= 2")
    expect(page.locator("#matrix td")).to_have_text([re.compile("fail")] * 36)
    expect(page.locator("#shown")).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#shown")).to_have_text("1-100 of 181")


def test_a_mistake_in_a_condition_is_named(visit, report):
    mistakes = {
        "head_dim = 64": "compare with ==",
        "head_dim == 128 or 256": "256 is not a test",
        "head_dims > 1": "head_dim, head_dim_v",
        "dtype == 'bf15'": "dtype is one of bf16",
        "(causal and": "unfinished",
        "constructor == 1": "no key of a case",
        "(" * 3000: "too long",
    }
    for words, shown in zip(mistakes.values(), counts(visit(report), list(mistakes)), strict=True):
        assert words in shown


def random_conditions(count):
    """Those of a seeded grammar that a file of known failures would accept."""
    rng = random.Random(0)
    numbers = "seqlen_q seqlen_k head_dim group page_size topk splits window_left scale softcap min_seqlen_k"
    tests = [
        "causal",
        "page_size",
        "backward",
        "'-win' in id",
        "dtype in ['half', 'e4m3']",
        "spare != 'junk'",
    ]
    tests += ["(dtype, head_dim) in [('bfloat16', 64), ('fp16', 128)]", "mask_dtype == 'bool'", "lengths"]

    def number(depth):
        if depth and rng.random() < 0.5:
            return f"{number(depth - 1)} {rng.choice(['+', '-', '*', '//', '%'])} {number(depth - 1)}"
        return rng.choice([*numbers.split(), "0", "2", "16", "64", "-3", "0.5"])

    def test(depth):
        if depth and rng.random() < 0.6:
            return rng.choice(["{} and {}", "{} or {}", "not ({}) and ({})"]).format(
                test(depth - 1), test(depth - 1)
            )
        signs = rng.sample(["==", "!=", "<", "<=", ">", ">="], 2)
        compared = f"{number(2)} {signs[0]} {number(1)}"
        return rng.choice([*[compared] * 3, f"{compared} {signs[1]} {number(0)}", rng.choice(tests)])

    while count:
        try:
            parse_predicate(text := test(2))
        except UsageError:
            continue
        count -= 1
        yield text


def test_a_condition_means_what_it_means_for_a_known_failure(visit, tmp_path):
    cases = random.Random(0).sample(suite("hunt"), 300)
    texts = [" ".join(entry["when"].split()) for entry in read_ledger(shipped("known.toml"))]
    texts = list(dict.fromkeys([*texts, *random_conditions(150)]))
    page = visit(build(tmp_path, sweep("mine", cases=cases)))
    expected = {text: sum(map(parse_predicate(text), cases)) for text in texts}
    assert dict(zip(texts, counts(page, texts), strict=True)) == expected
    assert len(set(expected.values())) > 40


def test_the_main_path_in_firefox(report):
    """Through Selenium, since Playwright drives only its own build."""
    driver, binary = program("geckodriver"), program("firefox-esr", "firefox")
    from selenium import webdriver
    from selenium.webdriver.support.expected_conditions import text_to_be_present_in_element
    from selenium.webdriver.support.wait import WebDriverWait

    options = webdriver.FirefoxOptions()
    options.binary_location = binary
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as firefox:

        def shows(selector, text):
            return WebDriverWait(firefox, 30, 0.05).until(
                text_to_be_present_in_element(("css selector", selector), text)
            )

        def click(selector):
            firefox.find_element("css selector", selector).click()

        firefox.get((report / "report.html").as_uri())
        assert shows("#shown", "1-100 of 181")
        assert shows("#g1 .map", "Error/bound")
        click("#g1 .when")
        assert shows("#shown", "1-36 of 36")
        click("#matrix td a")
        assert shows("#detail .diagnosis", "it is o_not_rescaled")
        firefox.refresh()
        assert shows("#detail .command", "difftest run --case bf16-sq1-sk129-d128")
        firefox.back()
        assert shows("#shown", "1-36 of 36")
        assert not firefox.find_element("id", "detail").is_displayed()
