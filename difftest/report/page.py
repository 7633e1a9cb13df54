"""report.html: one file, with no script and nothing to fetch."""

from pathlib import Path

import jinja2

from ..results.records import FAILING, Result
from ..results.store import REPORT, write_atomically
from ..results.summary import Summary, replay_command


def write_page(summary: Summary, folder: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        summary=summary,
        run=summary.run,
        shown=[info for info in summary.run.impls if not info.unavailable],
        cells={(result.case, result.impl): result for result in summary.results},
        details={
            (r.case, r.impl): n for n, r in enumerate(summary.results) if r.status in (*FAILING, "known")
        },
        known=[result for result in summary.results if result.status == "known"],
        headroom=_headroom(summary),
        differences=_differences(summary),
        replay=lambda result: replay_command(summary.run, result),
        tooltip=_tooltip,
    )
    write_atomically(folder / REPORT, page)


def _headroom(summary: Summary) -> dict[str, dict[str, float]]:
    """For each implementation and check, the largest error over limit among the passes."""
    worst: dict[str, dict[str, float]] = {name: {} for name in summary.counts}
    for result in summary.results:
        if result.status == "pass":
            for check, ratio in result.ratios.items():
                worst[result.impl][check] = max(ratio or 0, worst[result.impl].get(check, 0))
    return worst


def _differences(summary: Summary) -> dict[tuple[str, str], tuple[float, str]]:
    """For each pair of implementations, their lowest cosine and its case."""
    lowest: dict[tuple[str, str], tuple[float, str]] = {}
    for result in summary.results:
        for other, figures in result.differences.items():
            if (cosine := figures.get("cosine")) is not None:
                found = (cosine, result.case)
                lowest[other, result.impl] = min(found, lowest.get((other, result.impl), found))
    return lowest


def _tooltip(result: Result) -> str:
    figures = [
        f"{key.replace('_', ' ')} {value:.6g}" for key, value in result.metrics.items() if value is not None
    ]
    blind = [f"would also pass: {', '.join(result.blind_spots)}"] if result.blind_spots else []
    return "\n".join(filter(None, [result.reason, result.backend, ", ".join(figures), *blind, *result.notes]))
