"""The seam between the loop and a method of training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stillhouse.data.sample import Sample
from stillhouse.models.model import Model
from stillhouse.models.sequence import Sequence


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
    losses: Iterator[dict[str, Tensor]]
    """Terms, as a sum for each sample. The engine backpropagates each item before it asks for the next."""


class Objective(Protocol):
    def prepare(self, samples: list[Sample]) -> Step:
        """Takes this rank's samples, of which there may be none, and names the same terms on every rank.

        It runs in the background during the step before, so only `Step.losses` may use the weights.
        """


class BySample:
    """Sums values at a run of the step's scored positions into one for each sequence."""

    def __init__(self, model: Model, sequences: list[Sequence]) -> None:
        self._size = len(sequences)
        owners = np.arange(self._size).repeat([len(sequence.scored) for sequence in sequences])
        self._owners = model.put(torch.from_numpy(owners))

    def __call__(self, values: Tensor, at: slice) -> Tensor:
        return values.new_zeros(self._size).index_add(0, self._owners[at], values)
