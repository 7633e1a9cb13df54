"""The fixtures that open difftest's pages in headless Chromium, and text that tries to break out of them."""

import os
import shutil
from pathlib import Path

import pytest

try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    expect = sync_playwright = None

HOSTILE = (
    "</script><!--<script>window.hit=1</script><img src=x onerror=hit=1>\"'{{7*7}}\u2028\u202e\x00\ud800\x1b."
)
SHOWN = HOSTILE.partition("\u2028")[0] + r"\u2028\u202e\x00\ud800\x1b."
PHONE = {"width": 375, "height": 700}


def missing(what):
    (pytest.fail if os.environ.get("DIFFTEST_NEED_BROWSER") else pytest.skip)(f"needs {what}")


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or missing(names[0])


@pytest.fixture(scope="module")
def playwright():
    if not sync_playwright:
        missing("playwright")
    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="module")
def browser(playwright):
    return playwright.chromium.launch(
        executable_path=program("chromium", "chromium-browser", "google-chrome")
    )


@pytest.fixture
def visit(browser):
    """Opens a page, or a folder's report.html. None may raise, break its own policy or fetch anything."""
    contexts, trouble = [], []

    def open_page(path, fragment="", **options):
        contexts.append(browser.new_context(offline=True, **options))
        file = Path(path, "report.html") if Path(path).is_dir() else Path(path)
        page = contexts[-1].new_page()
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))
        page.goto(file.resolve().as_uri() + fragment)
        if file.name == "report.html" and options.get("java_script_enabled", True):
            page.wait_for_selector("#browser")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not trouble


def overflows(page):
    """Whether the page scrolls sideways."""
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
