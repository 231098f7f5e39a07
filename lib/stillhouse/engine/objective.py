"""The seam between the loop and a method of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stillhouse.data.sample import Sample
from stillhouse.models.model import Model
from stillhouse.models.pack import Pack
from stillhouse.models.sequence import Sequence

Losses = Iterator[dict[str, Tensor]]
"""Terms, as a sum for each sample. The engine backpropagates each item before it asks for the next."""
Key = tuple[int, int]
"""A sample's step, and its place among all ranks' samples of that step."""


@dataclass(frozen=True)
class Term:
    """The loss is the sum over terms of weight * total / count, both summed over every rank's samples."""

    counts: list[int]
    """For each sample."""
    weight: float = 1.0


@dataclass(frozen=True)
class Step:
    terms: dict[str, Term]
    sequences: list[Sequence]
    losses: Callable[[], Losses]
    """It is called again, for smaller packs, if memory runs out."""
    roll_out: "Callable[[list[Key]], Step] | None" = None
    is_collective: bool = False
    """Whether the losses wait for other ranks, so that no rank can start over alone."""
    unlearnt: list[Sequence] = field(default_factory=list)
    """Those that had a forward pass without gradients."""
    means: dict[str, tuple[float, int]] = field(default_factory=dict)
    """Further figures, each as a total and a count. These and the next have the same names on every rank."""
    seconds: dict[str, float] = field(default_factory=dict)
    more_flops: int = 0
    """Beyond those of the sequences in the model alone."""
    example: dict[str, str] | None = None

    @classmethod
    def later(cls, roll_out: "Callable[[list[Key]], Step]") -> "Step":
        """Stands in for a step that can be made only once the weights may be used."""
        return cls({}, [], lambda: iter(()), roll_out)


class Objective(ABC):
    def __init__(self, model: Model) -> None:
        self._model = model

    def reads(self, sample: Sample) -> list[Sequence]:
        """What a sample has the model compute, as far as is known before its step. Ranks share the work by it."""
        return [self._model.renderer.render(sample.student_view())]

    @abstractmethod
    def prepare(self, samples: list[Sample]) -> Step:
        """Takes this rank's samples, of which there may be none, and names the same terms on every rank.

        It runs in the background during the step before, so only the step's own functions may use the weights.
        """

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold of it. Restoring writes into these."""
        return {}

    def after_step(self) -> None:  # noqa: B027
        """Once the weights have changed."""


class Packs:
    """Their media start decoding at once. Going through them again, or after the budget has changed, packs anew."""

    def __init__(self, model: Model, sequences: list[Sequence]) -> None:
        self._model, self.sequences = model, sequences
        self._ready = {model.pack_tokens: model.packs(sequences)}

    def __iter__(self) -> Iterator[Pack]:
        ready, self._ready = self._ready, {}
        return ready.get(self._model.pack_tokens) or self._model.packs(self.sequences)


class BySample:
    """Sums values at a run of the step's scored positions into one for each sample."""

    def __init__(
        self, model: Model, sequences: list[Sequence], owners: list[int] | None = None, samples: int = 0
    ) -> None:
        """By default, each sequence is a sample."""
        numbers = np.arange(len(sequences)) if owners is None else np.array(owners, np.int64)
        positions = numbers.repeat([len(sequence.scored) for sequence in sequences])
        self.counts: list[int] = np.bincount(positions, minlength=samples).tolist()
        self._put, self._positions = model.put, torch.from_numpy(positions)

    @cached_property
    def _owners(self) -> Tensor:
        """Not before the step, since the thread that prepares it does not use the device."""
        return self._put(self._positions)

    def __call__(self, values: Tensor, at: slice) -> Tensor:
        return values.new_zeros(len(self.counts)).index_add(0, self._owners[at], values)
