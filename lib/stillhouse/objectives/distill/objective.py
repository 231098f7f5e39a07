"""The student's side: cross-entropy plus a weighted divergence from stored traces."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from stillhouse.data.sample import Sample
from stillhouse.engine.objective import BySample, Losses, Objective, Packs, Step, Term
from stillhouse.models.model import Model
from stillhouse.objectives.distill.loss import divergence
from stillhouse.objectives.distill.teacher import temperatures
from stillhouse.recipe.objectives import Distill
from stillhouse.traces.archive import Archive
from stillhouse.traces.shard import Trace


class DistillObjective(Objective):
    def __init__(self, model: Model, settings: Distill, archive: Archive) -> None:
        super().__init__(model)
        self._settings, self._archive = settings, archive

    def prepare(self, samples: list[Sample]) -> Step:
        sequences = [self._model.renderer.render(sample.student_view()) for sample in samples]
        traces = [self._archive.trace(sample, s.targets) for sample, s in zip(samples, sequences, strict=True)]
        terms = {
            "ce": Term([len(sequence.scored) for sequence in sequences], self._settings.ce_weight),
            "kd": Term([1] * len(samples), self._settings.kd_weight),
        }
        return Step(terms, sequences, partial(self._losses, Packs(self._model, sequences), traces))

    def _losses(self, packs: Packs, traces: list[Trace]) -> Losses:
        if not traces:
            return
        by_sample = BySample(self._model, packs.sequences)
        settings, vocabulary = self._settings, self._model.renderer.vocabulary_size
        column = temperatures(settings).index(settings.temperature)
        ids = self._joined([trace.ids for trace in traces]).long()
        log_probs = self._joined([trace.log_probs for trace in traces]).float()
        tails = self._joined([trace.log_tail[:, column] for trace in traces]).float()
        shares = self._joined([self._shares(trace) for trace in traces])
        for logits, targets, at in self._model.scored_logits(packs):
            tail = tails[at] if settings.tail == "bucket" else None
            kd = divergence(logits[:, :vocabulary], ids[at], log_probs[at], tail, settings.temperature)
            ce = cross_entropy(logits if settings.ce_weight else logits.detach(), targets, reduction="none")
            yield {"ce": by_sample(ce, at), "kd": by_sample(kd * shares[at], at)}

    def _shares(self, trace: Trace) -> NDArray[np.float32]:
        """Each token's part in its sample's mean."""
        weights = trace.weights.astype(np.float32)
        if self._settings.weighting == "uniform" or weights.sum() <= 0:
            weights = np.ones_like(weights)
        return weights / weights.sum()

    def _joined(self, arrays: list[NDArray[Any]]) -> Tensor:
        return self._model.put(torch.from_numpy(np.concatenate(arrays)))
