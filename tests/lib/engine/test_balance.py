import json
from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stillhouse.engine.balance import share_out
from tests.support.ranks import Hook
from tests.support.rows import plain_rows


@given(st.lists(st.integers(1, 30) | st.integers(1, 5000), min_size=1, max_size=8), st.integers(2, 3))
@example([3, 3, 2, 2, 2], 2)  # Without trades, this one is a sixth off.
def test_the_busiest_rank_is_within_a_tenth_of_the_best_split(costs, ranks):
    owners = share_out(np.array(costs, float), ranks)
    assert len(owners) == len(costs)
    assert set(owners) <= set(range(ranks))
    splits = np.array(list(product(range(ranks), repeat=len(costs))))
    best = np.max([(splits == rank) @ costs for rank in range(ranks)], axis=0).min()
    assert np.bincount(owners, costs).max() <= 1.1 * best


def test_a_large_step_is_split_almost_evenly():
    costs = np.random.RandomState(0).lognormal(5, 1.2, 2048)
    loads = np.bincount(share_out(costs, 16), costs)
    assert loads.max() < 1.01 * costs.sum() / 16


def note_rows(file, _, samples):
    with file.open("a") as lines:
        lines.write(json.dumps([sample.id for sample in samples]) + "\n")


@pytest.mark.ranks
def test_a_long_row_gets_a_rank_to_itself(project):
    rows = plain_rows(6)
    rows[3]["answer"] = "the square is red, " * 100
    project.write("train.jsonl", rows)
    hook = Hook("stillhouse.objectives.sft.SftObjective.prepare", partial(note_rows, file := project.folder / "shares"))
    project.ranks(2, "train", "objective.kind=sft", "train={epochs: 3, batch_size: 6}", hooks=[hook])
    shares = sorted(map(sorted, map(json.loads, file.read_text().splitlines())))
    assert shares == [["r0", "r1", "r2", "r4", "r5"]] * 3 + [["r3"]] * 3
