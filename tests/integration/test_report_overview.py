"""The comparison table, the grid of features and the skips of report.html."""

import re

import pytest
from pages import PHONE, expect, overflows
from stored import GRID, info, store, sweep, wrong

from difftest.cli import main


def timing(milliseconds):
    rest = {"low_ms": 0, "high_ms": 9, "tflops": 1, "gbps": 1, "gpu": "H100", "rounds": [milliseconds]}
    return {"median_ms": milliseconds, **rest}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    def passing(error, milliseconds, **more):
        fields = {"status": "pass", "ratios": {"element": 0.25}, "metrics": {"exact_rms_error": error}}
        return fields | {"timing": timing(milliseconds), **more}

    def mine(case):
        if case.causal:
            return {"status": "unsupported", "reason": "has no `causal` parameter"}
        return wrong() if case.head_dim == 128 else passing(3e-3, 1.0)

    def peer(case):
        # Its errors on the cases that `mine` lacks must not count against it.
        return passing(1.0 if case.causal else 2e-3, 4.0, differences={"mine": {"max_error": 0.125}})

    folder = tmp_path_factory.mktemp("run")
    results = sweep("mine", mine) + sweep("peer", peer)
    assert (
        main(["report", store(folder, results, [info("mine", version="1"), info("peer", version="2")])]) == 0
    )
    return folder


def cells(page, selector, row):
    return [text.strip() for text in page.locator(selector, has_text=row).locator("td").all_text_contents()]


def test_one_table_on_the_first_screen_compares_counts_accuracy_and_time(visit, report):
    page = visit(report, java_script_enabled=False)
    expect(page.locator("#implementations table")).to_be_in_viewport(ratio=1)
    mine = ["1", "90", "60", "30", "90", "0.25", "1.50× on 60", "1 ms on 60", "1.00× on 60"]  # noqa: RUF001
    peer = ["2", "180", "180", "0", "0", "0.25", "1.00× on 60", "4 ms on 180", "4.00× on 60"]  # noqa: RUF001
    assert [cells(page, "#implementations tbody tr", name) for name in ("mine", "peer")] == [mine, peer]


def test_a_count_lists_its_cases(visit, report):
    page = visit(report)
    page.click("#implementations [data-label=Skipped] a")
    expect(page.locator("#matrix td.unsupported")).to_have_count(90)


def test_the_grid_shows_what_was_never_checked(visit, report):
    page = visit(report)
    assert cells(page, "#features tr", "causal, bottom-right") == ["never", "90"]
    assert cells(page, "#features tr", "head dim 128") == ["30/30 fail", "60"]
    expect(page.locator("#absent")).to_contain_text(re.compile("fp8;.*paged KV;.*backward"))
    page.locator("#features tr", has_text="head dim 64").locator("td a").first.click()
    expect(page.locator("#shown")).to_have_text("1-30 of 30")
    assert all("-d64" in case for case in page.locator("#matrix tbody th").all_text_contents())


def test_a_skip_shows_its_reason_and_what_would_lift_it(visit, report):
    row = visit(report).locator("#skipped tbody tr")
    expect(row).to_contain_text(re.compile("90.*has no causal parameter.*add that keyword", re.S))


def test_a_case_shows_its_difference_from_an_implementation_that_ran_later(visit, report):
    cards = visit(report, f"#case={GRID[0].id}").locator("#detail .card")
    expect(cards.first).to_contain_text("peer: max error 0.125")
    expect(cards.last).to_contain_text("mine: max error 0.125")


def test_on_a_phone_no_table_needs_sideways_scrolling(visit, tmp_path):
    names = [f"a-long-named-kernel-{number}" for number in range(8)]
    store(tmp_path, [result for name in names for result in sweep(name, cases=GRID[:5])])
    assert main(["report", str(tmp_path)]) == 0
    page = visit(tmp_path, viewport=PHONE)
    assert not overflows(page)
    for table in page.locator("table.stacked").all():
        assert table.evaluate("table => table.scrollWidth <= innerWidth")
    last = page.locator("#matrix tbody tr").first.locator("td").last
    assert names[-1] in last.evaluate("cell => getComputedStyle(cell, '::before').content")


def test_a_timed_run_says_how_much_of_its_suite_it_reached(visit, tmp_path):
    store(tmp_path, sweep("mine", cases=GRID[:5]), duration=9, seed=7, suite_cases=[case.id for case in GRID])
    assert main(["report", str(tmp_path)]) == 0
    expect(visit(tmp_path).locator("#reach")).to_contain_text("reached 5 of the suite's 180 cases")
