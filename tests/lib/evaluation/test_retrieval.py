import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from stillhouse.data.pool import Pool
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.evaluation.retrieval import grade, ranks_of, sums_of


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=30))
def test_metrics_are_those_of_the_order_in_which_every_tie_goes_to_the_wrong_one(entries):
    scores, is_right = map(np.array, zip(*entries, (3, True), strict=True))
    order = [right for _, right in sorted(zip(-scores, is_right, strict=True))]
    expected = {
        "precision_at_1": int(order[0]),
        "recall_at_5": sum(order[:5]) / sum(order),
        "recall_at_10": sum(order[:10]) / sum(order),
        "mrr": 1 / (order.index(True) + 1),
        "ndcg_at_10": ndcg_score([order], [range(len(order), 0, -1)], k=10),
    }
    ours = sums_of(ranks_of(scores.astype(np.float32) / 10, is_right))
    assert {name: total for name, (total, _) in ours.items()} == pytest.approx(expected)


def graded(rows, angles):
    """Each row is its query's and its target's letters, and then its candidates' in lower case."""
    roles = ["query", "target", *["candidate"] * 9]
    samples = [Sample(tuple(Turn(r, (Text(t.upper()),)) for r, t in zip(roles, row, strict=False))) for row in rows]
    items = [item for sample in samples for item in sample.turns]
    vectors = {i.key: np.array([np.cos(angles[i.text]), np.sin(angles[i.text])], np.float32) for i in items}
    pool = Pool(samples)
    return [row.marks["model"].line for row in grade(samples, pool, {"model": (vectors, pool.matrix([vectors]))})]


def test_collapsed_vectors_score_nothing():
    lines = graded(["PA", "QB", "RC"], dict.fromkeys("PQRABC", 0.3))
    assert [(line["rank"], line["retrieved"][0]["correct"]) for line in lines] == [(3, False)] * 3


def test_candidates_shut_out_the_pool_and_other_targets_of_the_same_query_are_right():
    angles = {"P": 0, "Q": 0.01, "R": 0.02, "A": 0.1, "B": 0.2, "C": 0.3, "D": 0.4}
    lines = graded(["PA", "PB", "QB", "RCdc"], angles)
    assert [line["rank"] for line in lines] == [1, 1, 2, 1]
    assert ["".join(found["text"] for found in line["retrieved"]) for line in lines] == ["ABC", "ABC", "ABC", "CD"]
