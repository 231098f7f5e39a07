"""InfoNCE over the distinct queries and targets of a whole step."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stillhouse.recipe.objectives import Contrastive

Pair = tuple[int, int]
"""The numbers of a row's query and target among the step's vectors."""
_SCORES_AT_ONCE = 1 << 20


def info_nce(
    vectors: Tensor, is_query: Tensor, pairs: list[Pair], mine: list[Pair], settings: Contrastive
) -> Iterator[tuple[Tensor, slice]]:
    """The loss of each row in `mine`, a run of rows at a time. `pairs` has every rank's rows."""
    partners: dict[int, set[int]] = defaultdict(set)
    for query, target in pairs:
        partners[query].add(target)
        partners[target].add(query)

    def one_way(rows: list[Pair]) -> Tensor:
        anchors, rights = torch.tensor(rows).T.to(vectors.device)
        cosines = vectors[anchors] @ vectors.T
        # Neither the anchor's own side nor what another row pairs it with is a negative.
        is_negative = is_query[[anchor for anchor, _ in rows], None] != is_query
        for row, (anchor, _) in enumerate(rows):
            is_negative[row, list(partners[anchor])] = False
        extra = torch.where(is_negative.to(vectors.device), settings.hardness * cosines.detach(), -torch.inf)
        logits = cosines / settings.temperature + extra.scatter(1, rights[:, None], 0)
        return cross_entropy(logits, rights, reduction="none")

    size = max(64, _SCORES_AT_ONCE // len(vectors))
    for start in range(0, len(mine), size):
        rows = mine[start : start + size]
        losses = one_way(rows)
        if settings.symmetric:
            losses = (losses + one_way([(target, query) for query, target in rows])) / 2
        yield losses, slice(start, start + len(rows))
