"""From the plan to this rank's part of each step, prepared while the step before runs."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stillhouse.background import ahead
from stillhouse.data.dataset import Dataset
from stillhouse.data.mixing import Mixture
from stillhouse.data.plan import Plan
from stillhouse.data.sample import Sample
from stillhouse.engine.objective import Objective, Step
from stillhouse.models.model import Model
from stillhouse.ranks.group import Group


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    step: Step
    pack_tokens: int
    """The budget that its packs were made for."""


class Feed:
    """One rank fetches each segment and passes its rows on, so a byte is fetched once however many ranks train."""

    def __init__(self, model: Model, objective: Objective, data: Dataset, plan: Plan | Mixture, group: Group) -> None:
        self._model, self._objective, self._plan, self._group = model, objective, plan, group
        self._pick = data.picker(plan.segments_at_hand)
        self._preparing = threading.Lock()

    def batches(self, numbers: range) -> Iterator[Batch]:
        return ahead(lambda number: self.prepare(self._samples(number)), numbers)

    def rolled_out(self, number: int, batch: Batch) -> Batch:
        if not batch.step.roll_out:
            return batch
        keys = [(number, self._group.rank + index * self._group.size) for index in range(len(batch.samples))]
        return replace(batch, step=batch.step.roll_out(keys), pack_tokens=self._model.pack_tokens)

    def repacked(self, batch: Batch) -> Batch:
        if not batch.step.again:
            return self.prepare(batch.samples)
        return Batch(batch.samples, replace(batch.step, losses=batch.step.again()), self._model.pack_tokens)

    def prepare(self, samples: list[Sample]) -> Batch:
        with self._preparing:
            pack_tokens = self._model.pack_tokens
            return Batch(samples, self._objective.prepare(samples), pack_tokens)

    def _samples(self, number: int) -> list[Sample]:
        rank, size = self._group.rank, self._group.size
        parcels: list[dict[int, Sample]] = [{} for _ in range(size)]
        for place, (segment, row) in enumerate(self._plan.picks(number)):
            if segment % size == rank:
                parcels[place % size][place] = self._pick(segment, row)
        received = {place: sample for parcel in self._group.exchange(parcels) for place, sample in parcel.items()}
        return [received[place] for place in sorted(received)]
