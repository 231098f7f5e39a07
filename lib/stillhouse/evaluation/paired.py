"""Two models on the same rows. Resampling rows for both at once cancels how hard each row is."""

from array import array
from typing import Any

import numpy as np

from stillhouse.evaluation.metrics import Sums

_RESAMPLES = 2000


class Paired:
    def __init__(self) -> None:
        self._values = array("d")
        self._names: list[str] = []

    def add(self, first: Sums, second: Sums) -> None:
        self._names = [name for name in first if name in second]
        self._values.extend(value for sums in (first, second) for name in self._names for value in sums[name])

    def differences(self) -> dict[str, dict[str, Any]]:
        """The first model's metrics less the second's, each with the central 95% of its resamples."""
        rows, numbers = np.array(self._values).reshape(-1, 4 * len(self._names)), np.random.RandomState(0)
        times = (np.bincount(numbers.randint(len(rows), size=len(rows)), None, len(rows)) for _ in range(_RESAMPLES))
        sums = np.stack([rows.sum(axis=0), *(each @ rows for each in times)])
        totals, counts = sums.reshape(len(sums), 2, -1, 2).T
        return {
            name: {"difference": float(gap[0]), "interval": np.quantile(gap[1:], [0.025, 0.975]).tolist()}
            for name, gap in zip(self._names, np.subtract(*(totals / counts).swapaxes(0, 1)), strict=True)
        }
