"""A step: each distinct query and target is encoded on one rank, and every row is scored against all of them."""

from dataclasses import dataclass
from itertools import chain

import torch
from torch.nn.functional import pad

from stillhouse.data.sample import Sample
from stillhouse.engine.objective import Key, Losses, Objective, Step, Term
from stillhouse.models.embedding import Embedding, render_item
from stillhouse.models.model import Model
from stillhouse.models.sequence import Sequence
from stillhouse.objectives.contrastive.grad_cache import cached_vectors
from stillhouse.objectives.contrastive.loss import info_nce
from stillhouse.recipe.objectives import Contrastive
from stillhouse.traces.negatives import Negatives

Keys = list[str]
"""Of a row's query, its target and its negatives."""


@dataclass(frozen=True)
class _Share:
    """The keys that one rank encodes."""

    queries: list[str]
    targets: list[str]


class ContrastiveObjective(Objective):
    def __init__(self, model: Model, settings: Contrastive, embedding: Embedding, mined: Negatives | None) -> None:
        super().__init__(model)
        self._settings, self._embedding, self._mined = settings, embedding, mined

    def reads(self, sample: Sample) -> list[Sequence]:
        """Mined negatives are left out: finding them would fetch their shards on a second rank."""
        return [render_item(self._model.renderer, self._embedding, item) for item in sample.turns]

    def prepare(self, samples: list[Sample]) -> Step:
        samples = list(map(self._mined.added_to, samples)) if self._mined else samples
        items = {item.key: item for sample in samples for item in sample.turns}
        rendered = {key: render_item(self._model.renderer, self._embedding, item) for key, item in items.items()}
        rows = [[item.key for item in sample.turns] for sample in samples]
        return Step.later(lambda places: self._step(places, rows, rendered))

    def _step(self, places: list[Key], rows: list[Keys], rendered: dict[str, Sequence]) -> Step:
        model, placement = self._model, self._model.placement
        by_rank = placement.gather(list(zip(places, rows, strict=True)))
        shares = _shares(by_rank)
        keys = [key for share in shares for key in (*share.queries, *share.targets)]
        numbers = {key: number for number, key in enumerate(keys)}
        is_query = torch.tensor([flag for s in shares for flag in [True] * len(s.queries) + [False] * len(s.targets)])
        pairs = [(numbers[row[0]], numbers[row[1]]) for _, row in chain.from_iterable(by_rank)]
        mine = [(numbers[row[0]], numbers[row[1]]) for row in rows]
        own = shares[placement.rank]
        queries, targets = ([rendered[key] for key in side] for side in (own.queries, own.targets))

        def losses() -> Losses:
            with cached_vectors(model, self._groups(queries, targets)) as vectors:
                everyone = placement.gather_rows(vectors)
                leaf = everyone.detach().requires_grad_()
                for values, at in info_nce(leaf, is_query, pairs, mine, self._settings):
                    yield {"nce": pad(values, (at.start, len(mine) - at.stop))}
                everyone.backward(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)

        return Step({"nce": Term([1] * len(rows))}, queries + targets, losses, is_collective=True)

    def _groups(self, queries: list[Sequence], targets: list[Sequence]) -> list[list[Sequence]]:
        sides = [(queries, self._settings.query_chunk), (targets, self._settings.target_chunk)]
        if not any(size for _, size in sides):
            return self._model.split(queries + targets)
        sized = [(side, size or len(side)) for side, size in sides if side]
        chunks = (side[start : start + size] for side, size in sized for start in range(0, len(side), size))
        return [group for chunk in chunks for group in self._model.split(chunk)]


def _shares(by_rank: list[list[tuple[Key, Keys]]]) -> list[_Share]:
    """An item goes to the rank of the step's first row that has it."""
    shares, seen = [_Share([], []) for _ in by_rank], set[str]()
    for _, rank, row in sorted((place, rank, row) for rank, rows in enumerate(by_rank) for place, row in rows):
        for number, key in enumerate(row):
            if key not in seen:
                seen.add(key)
                (shares[rank].targets if number else shares[rank].queries).append(key)
    return shares
