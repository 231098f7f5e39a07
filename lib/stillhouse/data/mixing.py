"""A step plan over sources with weights or sample counts. Like `Plan`, a pure function of the seed and the step.

Each source is a stream of shuffled passes over its rows. An epoch takes a fixed number of rows from each
stream, spread evenly over its steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from stillhouse.data.plan import WINDOW_SEGMENTS, Order, Pick

_SEGMENTS_IN_ALL_WINDOWS = 4 * WINDOW_SEGMENTS


@dataclass(frozen=True)
class Ingredient:
    sizes: Sequence[int]
    """The number of usable rows in each of a source's segments."""
    weight: float | None = None
    samples: int | None = None


class Mixture:
    def __init__(self, sources: Sequence[Ingredient], batch_size: int, seed: int, one_source: bool) -> None:
        """Segments are numbered through all sources."""
        self.quotas = _quotas(sources)
        """The rows that an epoch takes from each source."""
        window = max(2, min(WINDOW_SEGMENTS, _SEGMENTS_IN_ALL_WINDOWS // len(sources)))
        self.segments_at_hand = window * len(sources)
        self._streams = [_Stream(source, (seed, number + 1), window) for number, source in enumerate(sources)]
        self._first_segments = list(accumulate((len(source.sizes) for source in sources), initial=0))
        self._batch_size = batch_size
        self._batches = [math.ceil(quota / batch_size) for quota in self.quotas] if one_source else None
        self.steps_per_epoch = sum(self._batches) if self._batches else math.ceil(sum(self.quotas) / batch_size)

    def picks(self, step: int) -> list[Pick]:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        spans = zip(self._taken(batch), self._taken(batch + 1), strict=True)
        return [
            (self._first_segments[source] + segment, row)
            for source, (start, stop) in enumerate(spans)
            for segment, row in (self._streams[source].pick(epoch, self.quotas[source], p) for p in range(start, stop))
        ]

    def _taken(self, steps: int) -> list[int]:
        """The rows of each source in an epoch's first steps."""
        if self._batches:
            batches = _dealt(steps, self._batches)
            return [min(count * self._batch_size, quota) for count, quota in zip(batches, self.quotas, strict=True)]
        return _dealt(min(steps * self._batch_size, sum(self.quotas)), self.quotas)


def _dealt(count: int, shares: Sequence[int]) -> list[int]:
    """Splits a count by shares. No part shrinks as the count grows, which plain rounding would allow."""
    if len(shares) == 1 or not count:
        return [count] * len(shares)
    half, whole = len(shares) // 2, sum(shares)
    first = (count * sum(shares[:half]) + whole // 2) // whole
    return _dealt(first, shares[:half]) + _dealt(count - first, shares[half:])


def _quotas(sources: Sequence[Ingredient]) -> list[int]:
    """With weights, an epoch has as many rows as the data, and at least one of each source."""
    rows = [sum(source.sizes) for source in sources]
    weights = [(source.weight or 0) * bool(count) for source, count in zip(sources, rows, strict=True)]
    if any(weights):
        return [max(1, round(sum(rows) * (weight / sum(weights)))) if weight else 0 for weight in weights]
    return [count and (source.samples or count) for source, count in zip(sources, rows, strict=True)]


class _Stream:
    def __init__(self, source: Ingredient, seed: tuple[int, int], window: int) -> None:
        self._source, self._seed, self._rows = source, seed, sum(source.sizes)
        self._whole = Order(source.sizes, (*seed, 0), window)
        self._remainder = Order(self._remainder_sizes(), (*seed, 1), window)
        self._chosen = lru_cache(2 * window)(self._choose)

    def pick(self, epoch: int, quota: int, place: int) -> Pick:
        """A weight goes on through the rows where the last epoch stopped. A count takes the same rows each epoch."""
        if not self._source.samples:
            return self._whole.pick(*divmod(epoch * quota + place, self._rows))
        copies, (copy, place) = quota // self._rows, divmod(place, self._rows)
        if copy < copies:
            return self._whole.pick(epoch * copies + copy, place)
        segment, row = self._remainder.pick(epoch, place)
        return segment, int(self._chosen(segment)[row])

    def _remainder_sizes(self) -> list[int]:
        """What whole copies leave of the count, taken from all segments in proportion."""
        rows = self._rows or 1
        left, offset = (self._source.samples or 0) % rows, int(np.random.RandomState([*self._seed, 2]).randint(rows))
        return np.diff([(done * left + offset) // rows for done in accumulate(self._source.sizes, initial=0)]).tolist()

    def _choose(self, segment: int) -> NDArray[np.int64]:
        return np.random.RandomState([*self._seed, 3, segment + 1]).permutation(self._source.sizes[segment])
