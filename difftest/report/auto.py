"""What the suite `auto` covered, and when to suggest it."""

import shlex
from collections.abc import Iterator

from ..results.summary import Summary
from ..spec.auto.combinations import combinations_in
from ..spec.case import Case

_FEWEST_CASES = 10  # With fewer, someone chose them.


def auto_lines(summary: Summary) -> Iterator[str]:
    run = summary.run
    for info in run.available:
        counts, auto = summary.counts[info.name], run.origin(info.name).auto
        if planned := (auto or {}).get(info.name):
            results = (result for result in summary.results if result.impl == info.name and result.checked)
            seen = combinations_in(Case.parse(result.case) for result in results)
            yield (
                f"auto checked {min(seen.count(), planned):,} of the {planned:,} three-way combinations "
                f"that {info.name} takes"
            )
        elif info.named and not auto and _FEWEST_CASES <= counts.total() < 2 * counts["unsupported"]:
            command = shlex.join(["difftest", "run", "auto", f"--impl={info.argument}"])
            yield f"{info.name} takes under half of these cases. For cases made for it: {command}"
