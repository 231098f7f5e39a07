"""Supervised fine-tuning: cross-entropy on the assistant's tokens."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import cross_entropy

from stillhouse.data.sample import Sample
from stillhouse.engine.objective import Step, Term
from stillhouse.models.model import Model
from stillhouse.models.pack import Pack


class SftObjective:
    def __init__(self, model: Model) -> None:
        self._model = model

    def prepare(self, samples: list[Sample]) -> Step:
        sequences = [self._model.renderer.render(sample.student_view()) for sample in samples]
        terms = {"ce": Term(sum(len(sequence.scored) for sequence in sequences))}
        return Step(terms, sum(map(len, sequences)), self._losses(self._model.packs(sequences)))

    def _losses(self, packs: Iterator[Pack]) -> Iterator[dict[str, Tensor]]:
        for logits, targets, _ in self._model.scored_logits(packs):
            yield {"ce": cross_entropy(logits, targets, reduction="sum")}
