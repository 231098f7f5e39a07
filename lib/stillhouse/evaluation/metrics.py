"""A graded row, and figures over many."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stillhouse.data.sample import Sample, Turn
from stillhouse.store.documents import FORMAT_VERSION
from stillhouse.telemetry.metrics import put

Metrics = dict[str, Any]
Sums = dict[str, tuple[float, int]]
"""A row's total and count for each metric, which is the ratio of their sums over rows."""

_RESAMPLES = 10_000


@dataclass(frozen=True)
class Mark:
    """One model's, on one row."""

    line: dict[str, Any]
    """For predictions.jsonl. It has `correct`."""
    sums: Sums
    retrieved: tuple[Turn, ...] = ()


@dataclass(frozen=True)
class Graded:
    sample: Sample
    facts: dict[str, Any]
    """For predictions.jsonl."""
    marks: dict[str, Mark]
    """By role."""
    groups: dict[str, str] = field(default_factory=dict)
    """Beside its source: for each way to break the figures down, where the row counts."""

    @property
    def outcome(self) -> str:
        right = {role: mark.line["correct"] for role, mark in self.marks.items()}
        if self.sample.motion:
            return f"{'better' if right.get('trained', right.get('model')) else 'no better'} than the mean action"
        if "base" not in right:
            return "right" if all(right.values()) else "wrong"
        return [["still wrong", "learnt"], ["lost", "still right"]][right["base"]][right["trained"]]

    def encode(self) -> bytes:
        origin, marks = self.sample.origin, {role: mark.line for role, mark in self.marks.items()}
        line = {"id": self.sample.id, "source": origin.source, "file": origin.file, "row": origin.row}
        return json.dumps(line | self.facts | marks | {"format_version": FORMAT_VERSION}).encode() + b"\n"


class Tally:
    def __init__(self) -> None:
        self._rows, self._totals, self._counts = 0, defaultdict[str, float](float), defaultdict[str, int](int)

    def add(self, sums: Sums) -> None:
        self._rows += 1
        for name, (total, count) in sums.items():
            self._totals[name] += total
            self._counts[name] += count

    def metrics(self) -> Metrics:
        means = {name: total / max(1, self._counts[name]) for name, total in self._totals.items()}
        shares = (name for name in ("accuracy", "precision_at_1") if name in means)
        intervals = {f"{name}_interval": bootstrap_interval(self._totals[name], self._counts[name]) for name in shares}
        return {"rows": self._rows, **means, **intervals}


def headline(metrics: Collection[str]) -> str:
    return next(name for name in ("action_l1", "accuracy", "precision_at_1") if name in metrics)


def bootstrap_interval(correct: float, rows: int) -> list[float]:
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
    """A gauge has only so many series, so each role's headline goes first, and a metric's parts not at all."""
    for name in dict.fromkeys(name for metrics in by_role.values() for name in metrics if "/" not in name):
        for role, metrics in by_role.items():
            if isinstance(metrics.get(name), float):
                put("score", metrics[name], role=role, metric=name)
