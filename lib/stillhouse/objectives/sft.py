"""Supervised fine-tuning: cross-entropy on the assistant's tokens."""

from functools import partial

from torch.nn.functional import cross_entropy

from stillhouse.data.sample import Sample
from stillhouse.engine.objective import BySample, Losses, Objective, Packs, Step, Term
from stillhouse.models.model import Model


class SftObjective(Objective):
    def prepare(self, samples: list[Sample]) -> Step:
        model = self._model
        sequences = [model.renderer.render(sample.student_view()) for sample in samples]
        by_sample = BySample(model, sequences)
        losses = partial(cross_entropies, model, Packs(model, sequences), by_sample)
        return Step({"ce": Term(by_sample.counts)}, sequences, losses)


def cross_entropies(model: Model, packs: Packs, by_sample: BySample) -> Losses:
    for logits, targets, at in model.scored_logits(packs):
        yield {"ce": by_sample(cross_entropy(logits, targets, reduction="none"), at)}
