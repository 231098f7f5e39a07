"""The seam between the loop and a method of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from stillhouse.data.sample import Sample
from stillhouse.models.model import Model
from stillhouse.models.sequence import Sequence

Losses = Iterator[dict[str, Tensor]]
"""Terms, as a sum for each sample. The engine backpropagates each item before it asks for the next."""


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
    losses: Losses
    roll_out: "Callable[[list[tuple[int, int]]], Step] | None" = None
    """Makes the real step, once the weights may be used. It is given each sample's step and place among all ranks'."""
    again: Callable[[], Losses] | None = None
    """The same losses in packs of today's size, for a step that must not be prepared anew."""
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


class Objective(ABC):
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


class BySample:
    """Sums values at a run of the step's scored positions into one for each sample."""

    def __init__(
        self, model: Model, sequences: list[Sequence], owners: list[int] | None = None, samples: int = 0
    ) -> None:
        """By default, each sequence is a sample."""
        numbers = np.arange(len(sequences)) if owners is None else np.array(owners, np.int64)
        positions = numbers.repeat([len(sequence.scored) for sequence in sequences])
        self.counts: list[int] = np.bincount(positions, minlength=samples).tolist()
        self._owners = model.put(torch.from_numpy(positions))

    def __call__(self, values: Tensor, at: slice) -> Tensor:
        return values.new_zeros(len(self.counts)).index_add(0, self._owners[at], values)
