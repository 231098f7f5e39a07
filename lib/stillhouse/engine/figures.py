"""A step's losses and speed, over all ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from stillhouse.engine.feed import Batch
from stillhouse.engine.gradients import Sums
from stillhouse.models.family import Medium
from stillhouse.models.flops import TextFlops
from stillhouse.models.hardware import peak_flops, peak_memory
from stillhouse.models.model import Model
from stillhouse.ranks.group import Group
from stillhouse.telemetry import metrics

_WAITS = ("data_wait_seconds", "checkpoint_wait_seconds")
_GAUGES = {"grad_norm": "gradient_norm", "lr": "learning_rate", "seconds": "step_seconds", "mfu": "mfu_ratio"}
_GAUGES |= {name: name for name in ("step", "tokens_per_second", "peak_memory_bytes", *_WAITS)}


class Figures:
    def __init__(self, model: Model, group: Group, sources: list[str], peak_tflops: float | None) -> None:
        self._model, self._group, self._sources = model, group, sources
        family = model.renderer.family
        self._flops, self._forward = (TextFlops(family, model.decoder, model.head, both) for both in (True, False))
        self._depends_on_media = any(map(family.medium_of, model.trainable))
        peak = peak_tflops * 1e12 if peak_tflops else peak_flops(model.device, model.dtype)
        self._peak = float(group.table([peak]).sum())
        self._stalled = 0.0
        self._before = self._meters()

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """For work that is not training."""
        start = self._meters()
        yield
        self._before += self._meters() - start

    @contextmanager
    def stall(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._stalled += time.monotonic() - start

    def losses(self, batch: Batch, sums: Sums) -> dict[str, Any]:
        """Every rank sends the same columns, whichever sources its own samples came from."""
        terms = batch.step.terms
        sources = np.array([self._sources.index(sample.origin.source) for sample in batch.samples], dtype=int)
        values = [each for name, term in terms.items() for each in (sums[name], term.counts)]
        columns = np.concatenate([np.bincount(sources, each, len(self._sources)) for each in values])
        table = self._group.table(columns.tolist()).sum(axis=0).reshape(len(terms), 2, -1)
        weights = np.array([term.weight for term in terms.values()])
        means = table[:, 0].sum(axis=1) / table[:, 1].sum(axis=1).clip(1)
        by_source = {
            source: float(weights @ (totals / counts.clip(1)))
            for source, (totals, counts) in zip(self._sources, table.T, strict=True)
            if counts.any()
        }
        loss, overall = float(weights @ means), dict(zip(terms, means.tolist(), strict=True))
        for term, value in {"total": loss, **overall}.items():  # Here, so that a loss that ends the job is seen.
            metrics.put("loss", value, term=term)
        return {"loss": loss, **overall, "source_loss": by_source}

    def absent_media(self, batch: Batch) -> list[Medium]:
        """From the step on every rank."""
        if not self._depends_on_media:
            return []
        sequences = batch.step.sequences
        present = [
            any(s.slots for s in sequences),
            any(s.heard for s in sequences),
            any(s.motion for s in batch.samples),
        ]
        counts = self._group.table(present).sum(axis=0)
        return [medium for medium, count in zip(get_args(Medium), counts, strict=True) if not count]

    def speed(self, batch: Batch) -> dict[str, Any]:
        """Since the step before ended, so a checkpoint's stall counts."""
        sequences, now = batch.step.sequences, self._meters()
        (seconds, waited, stalled, on_media), self._before = now - self._before, now
        flops, memory = (
            self._flops.of(sequences) + self._forward.of(batch.step.unlearnt) + on_media + batch.step.more_flops,
            peak_memory(self._model.device),
        )
        table = self._group.table([sum(map(len, sequences)), flops, seconds, waited, stalled, memory])
        tokens, flops = table[:, :2].sum(axis=0).tolist()
        seconds, waited, stalled, memory = table[:, 2:].max(axis=0).tolist()
        return {
            "tokens": int(tokens),
            "seconds": round(seconds, 4),
            "tokens_per_second": round(tokens / seconds, 1),
            "data_wait_seconds": round(waited, 4),
            "checkpoint_wait_seconds": round(stalled, 4),
            "mfu": float(f"{flops / seconds / self._peak:.3g}"),
            "peak_memory_bytes": int(memory),
        }

    def of_objective(self, batch: Batch, line: dict[str, Any]) -> dict[str, float]:
        """Its own figures. Where it times some phases, the rest of the step is training."""
        means, phases = batch.step.means, batch.step.seconds
        if not (means or phases):
            return {}
        table = self._group.table([*phases.values(), *(value for pair in means.values() for value in pair)])
        figures = dict(zip(phases, table[:, : len(phases)].max(axis=0).tolist(), strict=True))
        if phases:
            busy = line["seconds"] - line["checkpoint_wait_seconds"]
            figures["training_seconds"] = max(0, busy - sum(figures.values()))
        totals, counts = table[:, len(phases) :].sum(axis=0).reshape(-1, 2).T
        figures |= {name: total / count for name, total, count in zip(means, totals, counts, strict=True) if count}
        for name, value in figures.items():
            metrics.put("rollout" if phases else "policy", value, figure=name)
        return {name: round(value, 4) for name, value in figures.items()}

    def _meters(self) -> NDArray[np.float64]:
        seconds = [time.monotonic(), self._model.waiting.seconds, self._stalled]
        return np.array([*seconds, sum(sense.flops for sense in self._model.senses)])


def export_line(line: dict[str, Any]) -> None:
    """A line of metrics.jsonl, for Prometheus."""
    for field, gauge in _GAUGES.items():
        metrics.put(gauge, line[field])
    for source, loss in line["source_loss"].items():
        metrics.put("source_loss", loss, source=source)
    for group, norm in line["param_norm"].items():
        metrics.put("parameter_norm", norm, group=group)
    for group, rate in line["group_lr"].items():
        metrics.put("group_learning_rate", rate, group=group)
    metrics.note_productive(-sum(line[name] for name in _WAITS))
