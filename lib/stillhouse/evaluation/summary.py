"""From stored results to graded predictions, metrics and a few examples, in one pass over the rows."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import IO, Any

from stillhouse.data.dataset import Dataset
from stillhouse.data.sample import Sample
from stillhouse.evaluation.metrics import Metrics, Tally, compare
from stillhouse.evaluation.paired import Paired
from stillhouse.evaluation.results import Result, Results
from stillhouse.evaluation.scoring import grade
from stillhouse.recipe.schema import Evaluate
from stillhouse.store.documents import FORMAT_VERSION


@dataclass(frozen=True)
class Example:
    sample: Sample
    predictions: dict[str, dict[str, Any]]
    outcome: str


@dataclass(frozen=True)
class Summary:
    metrics: dict[str, Metrics]
    """By role."""
    sources: dict[str, dict[str, Metrics]]
    examples: list[Example]
    differences: dict[str, dict[str, Any]] | None
    """Of the trained model from the promoted one, if there is one."""


def summarise(results: dict[str, Results], data: Dataset, settings: Evaluate, predictions: IO[bytes]) -> Summary:
    """Also writes one line for each row to `predictions`."""
    overall = {role: Tally() for role in results}
    by_source: dict[str, dict[str, Tally]] = defaultdict(lambda: {role: Tally() for role in results})
    examples: dict[tuple[str, str], list[Example]] = defaultdict(list)
    paired = Paired() if "promoted" in results else None
    for block, samples in data.read():
        for sample, *answers in zip(samples, *(stored.read(block) for stored in results.values()), strict=True):
            by_role = dict(zip(results, answers, strict=True))
            line = prediction(sample, by_role, settings)
            predictions.write(json.dumps(line).encode() + b"\n")
            graded = {role: line[role] for role in results}
            if paired:
                paired.add((by_role["trained"], by_role["promoted"]), (line["trained"], line["promoted"]))
            for role, result in by_role.items():
                for tally in (overall[role], by_source[sample.origin.source][role]):
                    tally.add(result, graded[role]["answer"] is not None, graded[role]["correct"])
            outcome = _outcome(graded)
            if len(alike := examples[outcome, sample.origin.source]) < settings.examples:
                alike.append(Example(sample, graded, outcome))
    in_turn = chain.from_iterable(zip_longest(*(examples[kind] for kind in sorted(examples))))
    return Summary(
        compare(overall),
        {source: compare(tallies) for source, tallies in by_source.items()},
        [example for example in in_turn if example][: settings.examples],
        paired.differences() if paired else None,
    )


def prediction(sample: Sample, results: dict[str, Result], settings: Evaluate) -> dict[str, Any]:
    """A line of predictions.jsonl, with each role's graded answer."""
    *_, question, reference = (turn.text for turn in sample.student_view().turns)
    origin = sample.origin
    line: dict[str, Any] = {"id": sample.id, "source": origin.source, "file": origin.file, "row": origin.row}
    line |= {"question": question, "reference": reference}
    for role, result in results.items():
        answer, correct = grade(result.output, reference, question, settings.numeric_tolerance)
        line[role] = {"output": result.output, "answer": answer, "correct": correct}
        line[role] |= {"finished": result.finished, "loss": result.loss / result.tokens}
    return line | {"format_version": FORMAT_VERSION}


def _outcome(graded: dict[str, dict[str, Any]]) -> str:
    if "trained" not in graded:
        return "right" if graded["model"]["correct"] else "wrong"
    names = [["still wrong", "learnt"], ["lost", "still right"]]
    return names[graded["base"]["correct"]][graded["trained"]["correct"]]
