"""Which rows each step trains on: a pure function of the seed and the step, so resuming needs no state.

Each epoch shuffles the segments, deals them into windows and shuffles all rows within a window. A batch
then mixes rows from all over the data, while only one window has to be at hand.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

WINDOW_SEGMENTS = 64
WINDOW_ROWS = 1 << 20

Pick = tuple[int, int]
"""A segment, and one of its usable rows."""


class Plan:
    segments_at_hand = WINDOW_SEGMENTS

    def __init__(self, sizes: Sequence[int], batch_size: int, seed: int) -> None:
        """`sizes` is the number of usable rows in each segment."""
        self._order, self._rows, self._batch_size = Order(sizes, (seed,), WINDOW_SEGMENTS), sum(sizes), batch_size
        self.steps_per_epoch = math.ceil(self._rows / batch_size)

    def picks(self, step: int) -> list[Pick]:
        """The samples of a step, counted from 1. An epoch's last step may be short."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        places = range(batch * self._batch_size, min((batch + 1) * self._batch_size, self._rows))
        return [self._order.pick(epoch, place) for place in places]


class Order:
    """Every row once in each epoch."""

    def __init__(self, sizes: Sequence[int], seed: tuple[int, ...], window_segments: int) -> None:
        self._sizes = np.asarray(sizes, dtype=np.int64)
        self._rows = int(self._sizes.sum())
        self._seed, self._window_segments = seed, window_segments
        self._windows = lru_cache(1)(self._deal)
        self._order = lru_cache(1)(self._shuffle)

    def pick(self, epoch: int, place: int) -> Pick:
        windows, starts = self._windows(epoch)
        window = int(starts.searchsorted(place, side="right")) - 1
        order, first_rows = self._order(epoch, window)
        row = order[place - starts[window]]
        slot = first_rows.searchsorted(row, side="right") - 1
        return int(windows[window][slot]), int(row - first_rows[slot])

    def _deal(self, epoch: int) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
        """An epoch's windows, and the place in the epoch where each starts."""
        count = max(math.ceil(len(self._sizes) / self._window_segments), math.ceil(self._rows / WINDOW_ROWS))
        windows = np.array_split(self._random(epoch).permutation(len(self._sizes)), min(count, len(self._sizes)))
        return windows, np.cumsum([0] + [self._sizes[window].sum() for window in windows[:-1]])

    def _shuffle(self, epoch: int, window: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The order of a window's rows, numbered through its segments, and each segment's first number."""
        sizes = self._sizes[self._windows(epoch)[0][window]]
        return self._random(epoch, window + 1).permutation(int(sizes.sum())), sizes.cumsum() - sizes

    def _random(self, *key: int) -> np.random.RandomState:
        # Unlike Generator, RandomState gives the same stream in every NumPy release.
        return np.random.RandomState([*self._seed, *key])
