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


class Plan:
    def __init__(self, sizes: Sequence[int], batch_size: int, seed: int) -> None:
        """`sizes` is the number of usable rows in each segment."""
        self._sizes = np.asarray(sizes, dtype=np.int64)
        self._rows = int(self._sizes.sum())
        self._batch_size = batch_size
        self._seed = seed
        self.steps_per_epoch = math.ceil(self._rows / batch_size)
        self._windows = lru_cache(1)(self._deal)
        self._order = lru_cache(1)(self._shuffle)

    def picks(self, step: int) -> list[tuple[int, int]]:
        """Segment and row of each sample in a step, counted from 1. An epoch's last step may be short."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        windows, starts = self._windows(epoch)
        picks = []
        for place in range(batch * self._batch_size, min((batch + 1) * self._batch_size, self._rows)):
            window = int(starts.searchsorted(place, side="right")) - 1
            order, first_rows = self._order(epoch, window)
            row = order[place - starts[window]]
            slot = first_rows.searchsorted(row, side="right") - 1
            picks.append((int(windows[window][slot]), int(row - first_rows[slot])))
        return picks

    def _deal(self, epoch: int) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
        """An epoch's windows, and the place in the epoch where each starts."""
        count = max(math.ceil(len(self._sizes) / WINDOW_SEGMENTS), math.ceil(self._rows / WINDOW_ROWS))
        windows = np.array_split(self._random(epoch).permutation(len(self._sizes)), min(count, len(self._sizes)))
        return windows, np.cumsum([0] + [self._sizes[window].sum() for window in windows[:-1]])

    def _shuffle(self, epoch: int, window: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The order of a window's rows, numbered through its segments, and each segment's first number."""
        sizes = self._sizes[self._windows(epoch)[0][window]]
        return self._random(epoch, window + 1).permutation(int(sizes.sum())), sizes.cumsum() - sizes

    def _random(self, *key: int) -> np.random.RandomState:
        # Unlike Generator, RandomState gives the same stream in every NumPy release.
        return np.random.RandomState([self._seed, *key])
