"""From graded rows to metrics and a few examples, in one pass."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import IO, Any

from stillhouse.evaluation.metrics import Graded, Metrics, Tally, compare
from stillhouse.evaluation.paired import Paired


@dataclass(frozen=True)
class Summary:
    metrics: dict[str, Metrics]
    """By role."""
    groups: dict[str, dict[str, dict[str, Metrics]]]
    """By the kind of group, such as `sources`, and then by its name and the role."""
    examples: list[Graded]
    differences: dict[str, dict[str, Any]] | None
    """Of the trained model from the promoted one, if there is one."""


def summarise(rows: Iterable[Graded], shown: int, predictions: IO[bytes]) -> Summary:
    """Also writes one line for each row to `predictions`."""
    overall, paired = defaultdict[str, Tally](Tally), Paired()
    groups: dict[str, dict[str, dict[str, Tally]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(Tally)))
    examples: dict[tuple[str, str], list[Graded]] = defaultdict(list)
    for row in rows:
        predictions.write(row.encode())
        source = row.sample.origin.source
        if "promoted" in row.marks:
            paired.add(row.marks["trained"].sums, row.marks["promoted"].sums)
        for tallies in (overall, *(groups[kind][name] for kind, name in {"sources": source, **row.groups}.items())):
            for role, mark in row.marks.items():
                tallies[role].add(mark.sums)
        if len(alike := examples[row.outcome, source]) < shown:
            alike.append(row)
    in_turn = chain.from_iterable(zip_longest(*(examples[kind] for kind in sorted(examples))))
    return Summary(
        compare(overall),
        {kind: {name: compare(tallies) for name, tallies in named.items()} for kind, named in groups.items()},
        [example for example in in_turn if example][:shown],
        paired.differences() if "promoted" in overall else None,
    )
