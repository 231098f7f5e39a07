"""Two models on the same rows. Resampling rows for both at once cancels how hard each row is."""

from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from stillhouse.evaluation.metrics import Sums

_RESAMPLES = 2000


class Paired:
    def __init__(self) -> None:
        self._rows = 0
        self._lines: dict[str, array[float]] = defaultdict(lambda: array("d"))
        """For each row that has the metric: its number, and each model's total and count."""

    def add(self, first: Sums, second: Sums) -> None:
        for name in filter(second.__contains__, first):
            self._lines[name].extend((self._rows, *first[name], *second[name]))
        self._rows += 1

    def differences(self) -> dict[str, dict[str, Any]]:
        """The first model's metrics less the second's, each with the central 95% of its resamples."""
        table, numbers = np.zeros((self._rows, len(self._lines), 4)), np.random.RandomState(0)
        for column, values in enumerate(self._lines.values()):
            lines = np.array(values).reshape(-1, 5)
            table[lines[:, 0].astype(int), column] = lines[:, 1:]
        rows = table.reshape(self._rows, -1)
        times = (np.bincount(numbers.randint(len(rows), size=len(rows)), None, len(rows)) for _ in range(_RESAMPLES))
        sums = np.stack([rows.sum(axis=0), *(each @ rows for each in times)]).reshape(1 + _RESAMPLES, -1, 4)
        differences = {}
        for name, of_metric in zip(self._lines, sums.swapaxes(0, 1), strict=True):
            first, firsts, second, seconds = of_metric[of_metric[:, 1::2].all(axis=1)].T
            if len(gap := first / firsts - second / seconds):
                differences[name] = {"difference": gap[0], "interval": np.quantile(gap[1:], [0.025, 0.975]).tolist()}
        return differences
