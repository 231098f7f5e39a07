"""Supervised fine-tuning: cross-entropy on the assistant's tokens."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import cross_entropy

from stillhouse.data.sample import Sample
from stillhouse.engine.objective import BySample, Objective, Step, Term
from stillhouse.models.model import Model
from stillhouse.models.pack import Pack
from stillhouse.models.sequence import Sequence


class SftObjective(Objective):
    def __init__(self, model: Model) -> None:
        self._model = model

    def prepare(self, samples: list[Sample]) -> Step:
        sequences = [self._model.renderer.render(sample.student_view()) for sample in samples]
        terms = {"ce": Term([len(sequence.scored) for sequence in sequences])}
        return Step(terms, sequences, self._losses(sequences, self._model.packs(sequences)))

    def _losses(self, sequences: list[Sequence], packs: Iterator[Pack]) -> Iterator[dict[str, Tensor]]:
        by_sample = BySample(self._model, sequences)
        for logits, targets, at in self._model.scored_logits(packs):
            yield {"ce": by_sample(cross_entropy(logits, targets, reduction="none"), at)}
