"""Two models on the same rows. Resampling rows for both at once cancels how hard each row is."""

from array import array
from typing import Any

import numpy as np

from stillhouse.evaluation.results import Result

_RESAMPLES = 2000


class Paired:
    def __init__(self) -> None:
        self._values = array("d")

    def add(self, results: tuple[Result, Result], graded: tuple[dict[str, Any], dict[str, Any]]) -> None:
        for result, verdict in zip(results, graded, strict=True):
            self._values.extend((verdict["correct"], verdict["answer"] is not None, result.loss, result.tokens))

    def differences(self) -> dict[str, dict[str, Any]]:
        """The first model's metrics less the second's, each with the central 95% of its resamples."""
        rows, numbers = np.array(self._values).reshape(-1, 8), np.random.RandomState(0)
        counts = (
            np.bincount(numbers.randint(len(rows), size=len(rows)), minlength=len(rows)) for _ in range(_RESAMPLES)
        )
        sums = np.stack([rows.sum(axis=0), *(times @ rows for times in counts)])
        correct, parsed, loss, tokens = sums.reshape(-1, 2, 4).T
        metrics = {"accuracy": correct / len(rows), "parse_rate": parsed / len(rows), "loss": loss / tokens}
        gaps = {name: first - second for name, (first, second) in metrics.items()}
        return {
            name: {"difference": float(gap[0]), "interval": np.quantile(gap[1:], [0.025, 0.975]).tolist()}
            for name, gap in gaps.items()
        }
