import math
from collections import Counter
from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from stillhouse.data.mixing import Ingredient, Mixture

SIZES = st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(sum)
COUNTED = st.lists(st.builds(Ingredient, SIZES, samples=st.none() | st.integers(1, 50)), min_size=1, max_size=4)
WEIGHTED = st.lists(st.builds(Ingredient, SIZES, weight=st.floats(0.05, 9)), min_size=1, max_size=4)


def rows_of(sources):
    firsts = accumulate((len(source.sizes) for source in sources), initial=0)
    pairs = zip(firsts, sources, strict=False)
    return [[(first + s, row) for s, size in enumerate(source.sizes) for row in range(size)] for first, source in pairs]


def epoch(plan, number):
    return [plan.picks(number * plan.steps_per_epoch + step + 1) for step in range(plan.steps_per_epoch)]


@given(COUNTED, st.integers(1, 12), st.integers(0, 99), st.booleans())
def test_a_count_takes_whole_copies_and_the_same_remainder_each_epoch(sources, batch, seed, one_source):
    plan = Mixture(sources, batch, seed, one_source)
    first, second = (Counter(pick for picks in epoch(plan, number) for pick in picks) for number in (0, 1))
    assert first == second
    assert first.total() == sum(plan.quotas)
    for source, rows in zip(sources, rows_of(sources), strict=True):
        copies, left = divmod(source.samples or len(rows), len(rows))
        assert sorted(first[row] for row in rows) == [copies] * (len(rows) - left) + [copies + 1] * left


@given(WEIGHTED, st.integers(1, 12), st.integers(0, 99))
def test_weights_hold_in_every_stretch_and_no_row_comes_again_before_the_others(sources, batch, seed):
    plan, rows, seen = Mixture(sources, batch, seed, False), rows_of(sources), Counter()
    for source, quota in zip(sources, plan.quotas, strict=True):
        assert abs(quota - sum(map(len, rows)) * source.weight / sum(s.weight for s in sources)) < 1
    for picks in epoch(plan, 0) + epoch(plan, 1):
        seen.update(picks)
        for own, quota in zip(rows, plan.quotas, strict=True):
            counts = [seen[row] for row in own]
            assert max(counts) - min(counts) <= 1
            assert abs(sum(counts) - seen.total() * quota / sum(plan.quotas)) <= 1


@given(COUNTED | WEIGHTED, st.integers(1, 12), st.integers(0, 99), st.booleans())
def test_any_step_can_come_first_and_batches_are_full_or_of_one_source(sources, batch, seed, one_source):
    plan, resumed = (Mixture(sources, batch, seed, one_source) for _ in range(2))
    steps = epoch(plan, 0)
    assert [resumed.picks(step) for step in range(len(steps), 0, -1)] == steps[::-1]
    if one_source:
        assert all(picks and any(set(picks) <= set(own) for own in rows_of(sources)) for picks in steps)
        assert len(steps) == sum(math.ceil(quota / batch) for quota in plan.quotas)
    else:
        assert all(len(picks) == batch for picks in steps[:-1])


def test_a_subsample_comes_from_all_over_the_source_and_follows_the_seed():
    first, second = (Mixture([Ingredient([50] * 40, samples=80)], 80, seed, False).picks(1) for seed in (0, 1))
    assert Counter(segment for segment, _ in first) == dict.fromkeys(range(40), 2)
    assert len({row for _, row in first}) > 30
    assert len(set(first) & set(second)) < 15


def test_a_huge_count_costs_no_memory_and_an_empty_source_is_passed_over():
    plan = Mixture([Ingredient([0], samples=5), Ingredient([3], samples=10**15)], 3, 0, False)
    assert sorted(plan.picks(10**9)) == [(1, 0), (1, 1), (1, 2)]


def test_few_segments_are_in_use_at_a_time():
    plan = Mixture([Ingredient([4] * 100, weight=1)] * 16, 64, 0, False)
    steps = [{segment for segment, _ in picks} for picks in epoch(plan, 0)]
    for step in range(1, len(steps), 7):
        assert len(set().union(*steps[:step]) & set().union(*steps[step:])) <= plan.segments_at_hand == 256
