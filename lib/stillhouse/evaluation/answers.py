"""Generated answers against the rows' references."""

from collections.abc import Iterator, Mapping
from typing import Any

from stillhouse.data.dataset import Dataset
from stillhouse.data.sample import Sample
from stillhouse.evaluation import actions, scoring, search
from stillhouse.evaluation.metrics import Graded, Mark, Sums
from stillhouse.evaluation.pointing import point_errors
from stillhouse.evaluation.results import Result, Results
from stillhouse.evaluation.transcripts import word_errors
from stillhouse.recipe.evaluate import Evaluate


def graded_rows(stored: Mapping[str, Results], data: Dataset, settings: Evaluate) -> Iterator[Graded]:
    for block, samples in data.read():
        for sample, *results in zip(samples, *(each.read(block) for each in stored.values()), strict=True):
            yield grade(sample, dict(zip(stored, results, strict=True)), settings)


def grade(sample: Sample, results: Mapping[str, Any], settings: Evaluate) -> Graded:
    if sample.motion:
        return actions.grade(sample, results)
    *_, question, reference = (turn.text for turn in sample.student_view().turns)
    track, decision = sample.track, sample.decision

    def verdict(output: str) -> tuple[str | None, bool, Sums]:
        if decision:
            return search.grade(output, decision)
        spoken: Sums = {} if track == "vision_only" else {"wer": word_errors(output, reference)}
        return *scoring.grade(output, reference, question, settings.numeric_tolerance), spoken | point_errors(
            output, reference
        )

    marks = {role: _mark(result, *verdict(result.output)) for role, result in results.items()}
    facts, groups = {"question": question, "reference": reference, "track": track}, {"tracks": str(track)}
    if decision:
        facts["task"] = decision.task
        groups |= {"tasks": decision.task, "tasks_by_track": f"{decision.task}, {track}"}
    return Graded(sample, facts, marks, groups)


def _mark(result: Result, answer: str | None, correct: bool, more: Sums) -> Mark:
    sums: Sums = {"accuracy": (correct, 1), "parse_rate": (answer is not None, 1), **more}
    sums |= {"cut_off_rate": (not result.finished, 1), "loss": (result.loss, result.tokens)}
    if result.kl is not None and result.answer_kl is not None:
        sums |= {"kl": (result.kl, result.tokens), "answer_kl": (result.answer_kl, result.answer_tokens)}
    line = {"output": result.output, "answer": answer, "correct": correct}
    return Mark(line | {"finished": result.finished, "loss": result.loss / result.tokens}, sums)
