"""From the plan to this rank's part of each step, prepared while the step before runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from stillhouse.background import ahead
from stillhouse.data.dataset import Dataset
from stillhouse.data.mixing import Mixture
from stillhouse.data.plan import Plan
from stillhouse.data.sample import Sample
from stillhouse.engine.balance import share_out
from stillhouse.engine.objective import Key, Objective, Step
from stillhouse.models.flops import TextFlops
from stillhouse.models.model import Model
from stillhouse.ranks.group import Group

_Placed = dict[int, Sample]
"""By their places in the step."""


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    keys: list[Key]
    step: Step

    def rolled_out(self) -> "Batch":
        return replace(self, step=self.step.roll_out(self.keys)) if self.step.roll_out else self


class Feed:
    """One rank fetches each segment and passes its rows on, so a byte is fetched once however many ranks train."""

    def __init__(self, model: Model, objective: Objective, data: Dataset, plan: Plan | Mixture, group: Group) -> None:
        self._model, self._objective, self._plan, self._group = model, objective, plan, group
        self._pick = data.picker(plan.segments_at_hand)
        self._flops = TextFlops(model.renderer.family, model.decoder, model.head)

    def batches(self, numbers: range) -> Iterator[Batch]:
        return ahead(self._batch, numbers)

    def _batch(self, number: int) -> Batch:
        rank, size, picks = self._group.rank, self._group.size, self._plan.picks(number)
        own = {place: self._pick(*pick) for place, pick in enumerate(picks) if pick[0] % size == rank}
        if size > 1:
            own = self._passed_on(own, lambda place: place % size)  # Weighing takes time too, so all ranks share it.
            costs = [self._cost(own[place], number) if place in own else 0 for place in range(len(picks))]
            own = self._passed_on(own, share_out(self._group.table(costs).sum(axis=0), size).__getitem__)
        samples = list(own.values())
        return Batch(samples, [(number, place) for place in own], self._objective.prepare(samples))

    def _passed_on(self, own: _Placed, owner: Callable[[int], int]) -> _Placed:
        parcels: list[_Placed] = [{} for _ in range(self._group.size)]
        for place, sample in own.items():
            parcels[owner(place)][place] = sample
        return dict(sorted(item for parcel in self._group.exchange(parcels) for item in parcel.items()))

    def _cost(self, sample: Sample, number: int) -> float:
        """The cache is taken to be cold for one epoch. Asking it would make a resumed run round differently."""
        sequences, is_cold = self._objective.reads(sample), number <= self._plan.steps_per_epoch
        on_media = (
            sense.cost(count, is_cold)
            for sequence in sequences
            for sense, embeddings in zip(self._model.senses, sequence.embeddings, strict=True)
            for count in embeddings.values()
        )
        return self._flops.of(sequences) + sum(on_media)
