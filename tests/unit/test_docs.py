"""`make docs` checks the links between pages. This checks the pages that the code names."""

import re

from support import ROOT

SOURCES = ("difftest", "impls", "cases", "examples", "benchmarks", "tests/kernels")
SUFFIXES = (".py", ".toml", ".yml", ".cu", ".cuh", ".html", ".js", ".jinja")


def test_each_page_that_the_sources_name_exists():
    files = [file for folder in SOURCES for file in (ROOT / folder).rglob("*") if file.suffix in SUFFIXES]
    named = {(page, file.name) for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert not {(page, file) for page, file in named if not (ROOT / page).is_file()}
