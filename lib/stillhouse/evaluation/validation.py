"""A look at some held-out rows in the middle of training."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import chain, islice, zip_longest
from typing import Any

from stillhouse.data.dataset import Dataset
from stillhouse.data.sample import Sample
from stillhouse.evaluation.examine import results_of
from stillhouse.evaluation.metrics import Metrics, Tally, export_scores
from stillhouse.evaluation.results import Result
from stillhouse.evaluation.summary import prediction
from stillhouse.models.model import Model
from stillhouse.ranks.team import Team
from stillhouse.recipe import Recipe
from stillhouse.store import StorePath
from stillhouse.telemetry import log


class Validation:
    def __init__(
        self, model: Model, data: Dataset, recipe: Recipe, team: Team, place: Callable[[int], StorePath]
    ) -> None:
        """`place` names the file for a step's predictions."""
        self._model, self._settings, self._team, self._place = model, recipe.evaluate, team, place
        self._samples = _first_rows(data, recipe.train.validation_rows)

    def __call__(self, step: int) -> Callable[[], Metrics]:
        """Answer this rank's rows. The function that it returns waits for all ranks."""
        mine = results_of(self._model, self._samples[self._team.rank :: self._team.size], self._settings)
        return lambda: self._merge(step, self._team.gather(list(map(asdict, mine))))

    def _merge(self, step: int, by_rank: list[list[dict[str, Any]]]) -> Metrics:
        tally, lines = Tally(), []
        for sample, fields in zip(self._samples, _in_turn(by_rank), strict=True):
            line = prediction(sample, {"trained": (result := Result(**fields))}, self._settings)
            tally.add(result, line["trained"]["answer"] is not None, line["trained"]["correct"])
            lines.append(json.dumps(line) + "\n")
        if self._team.leads:
            self._place(step).write("".join(lines).encode())
        metrics = tally.metrics()
        export_scores({"validation": metrics})
        log(f"Validation at step {step}: loss {metrics['loss']:.3f}, accuracy {metrics['accuracy']:.1%}.")
        return metrics


def _first_rows(data: Dataset, rows: int) -> list[Sample]:
    """From each source in turn."""
    sources = [replace(data, segments=[s for s in data.segments if s.source == name]) for name in data.sources]
    firsts = [list(islice((sample for _, samples in source.read() for sample in samples), rows)) for source in sources]
    return _in_turn(firsts)[:rows]


def _in_turn(lists: list[list[Any]]) -> list[Any]:
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None]
