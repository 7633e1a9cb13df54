"""report.html: one file, with nothing to fetch."""

from pathlib import Path

from ..results.store import REPORT, write_atomically
from ..triage.summary import GroupedSummary
from . import caveats, figures
from .payload import pack
from .render import render


def write_page(summary: GroupedSummary, folder: Path) -> None:
    page = render(
        "page.html",
        scripts=["matrix.js"],
        summary=summary,
        run=summary.run,
        labels={info.name: info.label for info in summary.run.impls},
        shown=[info for info in summary.run.impls if not info.unavailable],
        pass_ratios=figures.pass_ratios(summary),
        spreads=figures.error_by_tiles(summary),
        pairs=figures.pairs(summary),
        skipped=figures.reasons(summary, "unsupported", "inconclusive", "compiled"),
        not_checked=list(caveats.not_checked(summary)),
        warnings=list(caveats.warnings(summary)),
        known=figures.reasons(summary, "known"),
        payload=pack(summary),
    )
    write_atomically(folder / REPORT, page)
