"""What a list of cases covers."""

from collections import Counter
from collections.abc import Sequence

from .case import COUNTED, FIELDS, Case

FEATURES = {name: test for field in FIELDS.values() for name, test in field.tests(field.covers).items()}


def coverage(cases: Sequence[Case]) -> dict[str, dict[str, int]]:
    """Return, for each topic, the number of cases that have each value."""
    topics = {"features": {name: sum(map(test, cases)) for name, test in FEATURES.items()}}
    for name in COUNTED:
        counts = Counter(getattr(case, name) for case in cases)
        topics[name] = {str(value): counts[value] for value in sorted(counts)}
    return topics
