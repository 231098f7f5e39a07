"""Figures over many rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stillhouse.evaluation.results import Result
from stillhouse.telemetry.metrics import put

Metrics = dict[str, Any]

_RESAMPLES = 10_000


@dataclass
class Tally:
    rows: int = 0
    correct: int = 0
    parsed: int = 0
    cut_off: int = 0
    tokens: int = 0
    answer_tokens: int = 0
    loss: float = 0.0
    kl: float | None = None
    answer_kl: float = 0.0

    def add(self, result: Result, parsed: bool, correct: bool) -> None:
        self.rows += 1
        self.correct += correct
        self.parsed += parsed
        self.cut_off += not result.finished
        self.tokens += result.tokens
        self.answer_tokens += result.answer_tokens
        self.loss += result.loss
        if result.kl is not None and result.answer_kl is not None:
            self.kl = (self.kl or 0.0) + result.kl
            self.answer_kl += result.answer_kl

    def metrics(self) -> Metrics:
        metrics = {
            "rows": self.rows,
            "accuracy": self.correct / self.rows,
            "accuracy_interval": bootstrap_interval(self.correct, self.rows),
            "parse_rate": self.parsed / self.rows,
            "cut_off_rate": self.cut_off / self.rows,
            "loss": self.loss / self.tokens,
        }
        if self.kl is not None:
            metrics |= {"kl": self.kl / self.tokens, "answer_kl": self.answer_kl / max(1, self.answer_tokens)}
        return metrics


def bootstrap_interval(correct: int, rows: int) -> list[float]:
    """The central 95% of accuracies over resampled rows. The count of right ones in a resample is binomial."""
    resampled = np.random.RandomState(0).binomial(rows, correct / rows, _RESAMPLES) / rows
    return np.quantile(resampled, [0.025, 0.975]).tolist()


def compare(tallies: dict[str, Tally]) -> dict[str, Metrics]:
    """Each role's figures, with the share of the base model's gap to the teacher that training closed."""
    metrics = {role: tally.metrics() for role, tally in tallies.items()}
    for gap in ("kl", "answer_kl"):
        if gap in metrics.get("trained", ()):
            before = metrics["base"][gap]
            metrics["trained"][f"{gap}_closed"] = 1 - metrics["trained"][gap] / before if before > 1e-6 else None
    return metrics


def export_scores(by_role: dict[str, Metrics]) -> None:
    for role, metrics in by_role.items():
        for name, value in metrics.items():
            if isinstance(value, float):
                put("score", value, role=role, metric=name)
