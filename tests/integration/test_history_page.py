"""The page of `difftest history`, in Chromium."""

from pathlib import Path

import pytest
from nights import CASE, OTHER, night, nights, sha
from pages import HOSTILE, PHONE, SHOWN, expect, overflows
from stored import GRID, info, store, wrong

from difftest.cli import main
from difftest.results.records import Result

pytestmark = pytest.mark.usefixtures("project")


def build(out="history.html"):
    main(["history", "reports", "--out", out])
    return out


def test_a_new_failure_has_its_commits_its_strip_and_its_commands(visit):
    nights("KPS F", "abcde")
    page = visit(build(), java_script_enabled=False)
    expect(page.locator("h1")).to_have_text("1 new failure, in 1 case")
    page.locator(".totals").get_by_role("link", name="New").click()
    card = page.locator(":target .card")
    expect(card.locator(".commit")).to_have_text([sha("b")[:8], sha("e")[:8]])
    cells = [cell.get_attribute("aria-label") for cell in card.locator(".strip li > *").all()]
    assert [cell.rpartition(": 1 ")[2] for cell in cells] == [
        "known",
        "passed",
        "skipped",
        "not run",
        "failed",
    ]
    expect(card.locator(".command")).to_contain_text([f"difftest run --case {CASE}", "difftest bisect"])
    expect(card.get_by_role("link")).to_have_count(0)  # These runs have no reports.


def test_the_keyboard_opens_a_case_in_an_earlier_runs_report(visit):
    for day, letter in enumerate("PFF"):
        main(["report", str(night(day, {CASE: letter}, folder=f"reports/night #{day}?"))])
    page = visit(build("pages/history.html"))
    page.locator(".card dd a").last.focus()
    for key in ("Tab", "Home", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text(CASE)
    assert "/reports/night%20%231%3F/report.html#" in page.url


def test_a_loss_of_accuracy_is_plotted_and_announced(visit):
    night(0, {CASE: 1.0, OTHER: 1.0})
    night(1, {CASE: 1.0})
    night(2, {CASE: 2.0, OTHER: 2.0}, environment={"torch": "3.0"})
    page = visit(build())
    first, second, third = (float(dot.get_attribute("cy")) for dot in page.locator(".accuracy circle").all())
    assert first == second > third
    expect(page.locator(".environment")).to_have_text("torch 2.13.0 → 3.0")
    expect(page.locator(".suspect")).to_contain_text("mine lost accuracy in run 3")


def test_users_text_stays_text_on_a_phone(visit):
    for day, fields in enumerate([{"status": "pass"}, wrong(HOSTILE, diagnosis=HOSTILE)]):
        impl = info(HOSTILE.partition("\0")[0], fingerprint=str(day), commit=HOSTILE)
        about = {
            "started": f"2000-01-0{day + 1}",
            "environment": {HOSTILE: HOSTILE * day},
            "suites": [HOSTILE],
        }
        store(f"reports/{day}", [Result(HOSTILE, impl.name, **fields)], [impl], **about)
    Path("reports/<img src=x onerror=hit=1>").touch()
    page = visit(build(), viewport=PHONE)
    expect(page.locator("#new h3")).to_have_text(SHOWN)
    expect(page.locator("#left-out")).to_contain_text("<img src=x")
    assert page.evaluate("[window.hit, document.images.length]") == [None, 0]
    assert not overflows(page)


def test_a_long_history_is_cut_and_fits_a_dark_phone(visit):
    for day in range(60):
        night(day, {case.id: "F" if 0 < number <= day else 1.0 for number, case in enumerate(GRID[:60])})
    page = visit(build(), viewport=PHONE, color_scheme="dark")
    expect(page.locator("#still .card")).to_have_count(15)
    expect(page.locator("#still")).to_contain_text("leaves out 43 more")
    expect(page.locator("#new .strip li")).to_have_count(45)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != "rgb(255, 255, 255)"
    assert not overflows(page)
