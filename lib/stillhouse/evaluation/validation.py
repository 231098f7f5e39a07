"""A look at some held-out rows in the middle of training."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from stillhouse.data.dataset import Dataset
from stillhouse.data.pool import Pool
from stillhouse.evaluation import answers, retrieval
from stillhouse.evaluation.examine import results_of
from stillhouse.evaluation.metrics import Graded, Metrics, export_scores, headline
from stillhouse.evaluation.results import restored
from stillhouse.evaluation.summary import summarise
from stillhouse.evaluation.table import shown
from stillhouse.models.embedding import Embedding, embed
from stillhouse.models.model import Model
from stillhouse.ranks.team import Team
from stillhouse.recipe import Recipe
from stillhouse.store import StorePath
from stillhouse.telemetry import log


class Validation:
    def __init__(
        self,
        model: Model,
        data: Dataset,
        recipe: Recipe,
        team: Team,
        place: Callable[[int], StorePath],
        embedding: Embedding | None,
    ) -> None:
        """`place` names the file for a step's predictions. The rows are taken from each source in turn."""
        self._model, self._recipe, self._team, self._place = model, recipe, team, place
        self._embedding, rows = embedding, recipe.train.validation_rows
        self._samples = _in_turn([list(islice(source.samples(), rows)) for source in data.by_source()])[:rows]

    def __call__(self, step: int) -> Callable[[], Metrics]:
        """Do this rank's share. The function that it returns waits for all ranks."""
        rows = self._retrieve(self._embedding) if self._embedding else self._answer()
        return lambda: self._conclude(step, rows())

    def _answer(self) -> Callable[[], Iterator[Graded]]:
        team, settings = self._team, self._recipe.evaluate
        mine = results_of(self._model, self._samples[team.rank :: team.size], settings)

        def graded() -> Iterator[Graded]:
            for sample, fields in zip(self._samples, _in_turn(team.gather(list(map(asdict, mine)))), strict=True):
                yield answers.grade(sample, {"trained": restored(fields)}, settings)

        return graded

    def _retrieve(self, settings: Embedding) -> Callable[[], Iterator[Graded]]:
        team, items = self._team, {item.key: item for sample in self._samples for item in sample.turns}
        mine = embed(self._model, settings, islice(items.values(), team.rank, None, team.size))

        def graded() -> Iterator[Graded]:
            by_rank = team.gather({key: vector.tolist() for key, vector in mine.items()})
            vectors = {key: np.array(vector, np.float32) for of_rank in by_rank for key, vector in of_rank.items()}
            for source in dict.fromkeys(sample.origin.source for sample in self._samples):
                pool = Pool(samples := [sample for sample in self._samples if sample.origin.source == source])
                yield from retrieval.grade(samples, pool, {"trained": (vectors, pool.matrix([vectors]))})

        return graded

    def _conclude(self, step: int, rows: Iterable[Graded]) -> Metrics:
        metrics = summarise(rows, 0, lines := io.BytesIO()).metrics["trained"]
        if self._team.leads:
            self._place(step).write(lines.getvalue())
        export_scores({"validation": metrics})
        loss, name = f"loss {metrics['loss']:.3f}, " if "loss" in metrics else "", headline(metrics)
        log(f"Validation at step {step}: {loss}{name} {shown(name, metrics[name])}.")
        return metrics


def _in_turn(lists: list[list[Any]]) -> list[Any]:
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None]
