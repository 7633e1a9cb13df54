"""A run's report.html: one file, with nothing to fetch."""

from contextlib import closing
from pathlib import Path

from ..results.store import REPORT, Contents, Store, write_atomically
from ..triage.groups import GroupedSummary
from . import caveats, comparison, features, figures
from .auto import auto_lines
from .payload import pack
from .render import render
from .skips import skips


def write_page(summary: GroupedSummary, folder: Path) -> None:
    grid = features.grid(summary)
    page = render(
        "page.html",
        scripts=["data.js", "conditions.js", "filters.js", "matrix.js", "case.js", "address.js"],
        styles=["run.css"],
        summary=summary,
        run=summary.run,
        labels={info.name: info.label for info in summary.run.impls},
        pass_ratios=figures.pass_ratios(summary),
        spreads=figures.error_by_tiles(summary),
        pairs=figures.pairs(summary),
        skipped=skips(summary),
        comparison=comparison.rows(summary),
        features=grid,
        not_checked=list(caveats.not_checked(summary)),
        auto=list(auto_lines(summary)),
        warnings=list(caveats.warnings(summary)),
        known=figures.reasons(summary, "known"),
        payload=pack(summary, grid),
    )
    write_atomically(folder / REPORT, page)


def write_run(summary: GroupedSummary, folder: Path, expected: Contents | None = None) -> None:
    """Store a finished run with its page."""
    with closing(Store(folder, expected)) as store:
        store.begin(summary.run, keep=False)
        store.extend(summary.results)
        write_page(summary, folder)
