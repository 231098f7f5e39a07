"""Where each query's right targets rank, among the row's own candidates or else among all of its source's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillhouse.data.dataset import Dataset
from stillhouse.data.pool import Matrix, Member, Pool, VectorsByKey
from stillhouse.data.sample import Sample
from stillhouse.evaluation.metrics import Graded, Mark, Sums
from stillhouse.traces.vectors import Vectors

_TIE = 1e-6
"""Cosines this near are equal but for rounding."""
_RETRIEVED = 3
_DEPTH = 10


def graded_rows(stored: Mapping[str, Vectors], data: Dataset) -> Iterator[Graded]:
    for source in data.by_source():
        pool = Pool(source.samples())
        matrices = {role: pool.matrix(each.read(b.digest) for b in source.blocks) for role, each in stored.items()}
        for block, samples in source.read():
            yield from grade(
                samples, pool, {role: (stored[role].read(block.digest), matrices[role]) for role in stored}
            )


def grade(samples: list[Sample], pool: Pool, by_role: Mapping[str, tuple[VectorsByKey, Matrix]]) -> Iterable[Graded]:
    """Each role has the samples' vectors and the pool's."""
    scores = {
        role: np.stack([vectors[sample.turns[0].key] for sample in samples]) @ matrix.T
        for role, (vectors, matrix) in by_role.items()
    }
    for row, sample in enumerate(samples):
        query, target, *others = sample.turns
        if any(item.role == "candidate" for item in others):
            among, right = np.array(pool.numbers([target, *others])), pool.numbers([target])
        else:
            among, right = np.arange(len(pool)), pool.right_for(query)
        is_right = np.isin(among, right)
        marks = {role: _mark(each[row, among], is_right, among, pool) for role, each in scores.items()}
        yield Graded(sample, {"query": query.text, "reference": target.text, "candidates": len(among)}, marks)


def ranks_of(scores: Matrix, is_right: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Of the right ones, best first. Each comes after every wrong one that ties with it."""
    wrong, right = np.sort(scores[~is_right]), np.sort(scores[is_right])[::-1]
    return np.arange(1, len(right) + 1) + len(wrong) - wrong.searchsorted(right - _TIE)


def sums_of(ranks: NDArray[np.int64]) -> Sums:
    gains = 1 / np.log2(np.arange(_DEPTH) + 2)
    values = {
        "precision_at_1": ranks[0] == 1,
        "recall_at_5": np.mean(ranks <= 5),
        "recall_at_10": np.mean(ranks <= _DEPTH),
        "mrr": 1 / ranks[0],
        "ndcg_at_10": gains[ranks[ranks <= _DEPTH] - 1].sum() / gains[: len(ranks)].sum(),
    }
    return {name: (float(value), 1) for name, value in values.items()}


def _mark(scores: Matrix, is_right: NDArray[np.bool_], among: NDArray[np.int64], pool: Pool) -> Mark:
    ranks, order = ranks_of(scores, is_right), _TIE * is_right - scores
    best = np.argpartition(order, min(_RETRIEVED, len(order)) - 1)[:_RETRIEVED]
    best = best[order[best].argsort()]
    members = [pool.members[number] for number in among[best]]
    retrieved = list(map(_described, members, scores[best].tolist(), is_right[best].tolist()))
    line = {"rank": int(ranks[0]), "correct": bool(ranks[0] == 1), "retrieved": retrieved}
    return Mark(line, sums_of(ranks) | {"candidates": (len(among), 1)}, tuple(member.item for member in members))


def _described(member: Member, score: float, is_right: bool) -> dict[str, Any]:
    place = {"id": member.id, "file": member.origin.file, "row": member.origin.row}
    return place | {"text": member.item.text, "score": round(score, 6), "correct": is_right}
