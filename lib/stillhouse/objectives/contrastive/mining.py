"""Hard negatives: the wrong targets that the starting model puts nearest to each query."""

import numpy as np
import torch
from torch import Tensor

from stillhouse.data.pool import Pool, VectorsByKey
from stillhouse.data.sample import Sample, Turn
from stillhouse.recipe.objectives import Mining


def mine(
    samples: list[Sample], vectors: VectorsByKey, pool: Pool, matrix: Tensor, settings: Mining
) -> list[list[Turn]]:
    """For each sample. One that scores about as high as the row's own target may be right too, and is skipped."""
    queries = torch.from_numpy(np.stack([vectors[sample.turns[0].key] for sample in samples])).to(matrix.device)
    mined = []
    for sample, scores in zip(samples, queries @ matrix.T, strict=True):
        query, *known = sample.turns
        numbers = pool.numbers(known)
        scores[scores >= scores[numbers[0]] - settings.margin] = -torch.inf
        scores[numbers + pool.right_for(query)] = -torch.inf
        best = scores.topk(min(settings.negatives, len(scores)))
        mined.append([pool.members[number].item for number in best.indices[best.values.isfinite()].tolist()])
    return mined
