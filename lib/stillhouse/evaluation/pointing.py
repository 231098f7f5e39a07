"""Points in an output against those in the reference."""

import re

from stillhouse.evaluation.metrics import Sums

_POINT = re.compile(r"<point>\s*\[\s*(-?\d{1,9})\s*,\s*(-?\d{1,9})\s*\]\s*</point>")


def point_errors(output: str, reference: str) -> Sums:
    """They are paired in order. An output with another number of points has no distance, and counts as unparsed."""
    given, wanted = ([int(value) for point in _POINT.findall(text) for value in point] for text in (output, reference))
    if not wanted or len(given) != len(wanted):
        return {"point_parse_rate": (0, 1)} if wanted else {}
    distance = 2 * sum(abs(first - second) for first, second in zip(given, wanted, strict=True)) / len(wanted)
    return {"point_parse_rate": (1, 1), "point_distance": (distance, 1)}
