"""The seam between the loop and a method of training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stillhouse.data.sample import Sample


@dataclass(frozen=True)
class Term:
    """The loss is the sum over terms of weight * total / count."""

    count: int
    weight: float = 1.0


@dataclass(frozen=True)
class Step:
    terms: dict[str, Term]
    tokens: int
    losses: Iterator[dict[str, Tensor]]
    """Summed terms. The engine backpropagates each item before it asks for the next."""


class Objective(Protocol):
    def prepare(self, samples: list[Sample]) -> Step:
        """Runs in the background during the step before, so only `Step.losses` may use the weights."""
