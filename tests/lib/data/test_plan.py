from hypothesis import given
from hypothesis import strategies as st

from stillhouse.data.plan import WINDOW_SEGMENTS, Plan

SIZES = st.lists(st.integers(0, 9), min_size=1, max_size=200).filter(sum)


@given(SIZES, st.integers(1, 40), st.integers(0, 99))
def test_each_epoch_takes_every_row_once_and_any_step_can_come_first(sizes, batch, seed):
    plan = Plan(sizes, batch, seed)
    rows = [(segment, row) for segment, size in enumerate(sizes) for row in range(size)]
    steps = [plan.picks(step) for step in range(1, 2 * plan.steps_per_epoch + 1)]
    for epoch in (steps[: plan.steps_per_epoch], steps[plan.steps_per_epoch :]):
        assert sorted(pick for picks in epoch for pick in picks) == rows
        assert all(len(picks) == batch for picks in epoch[:-1])
    resumed = Plan(sizes, batch, seed)
    assert [resumed.picks(step) for step in range(len(steps), 0, -1)] == steps[::-1]


def test_sorted_data_gives_mixed_batches_from_few_segments_at_a_time():
    plan = Plan([64] * 650, 64, seed=0)
    steps = [plan.picks(step) for step in range(1, plan.steps_per_epoch + 1)]
    assert all(10 < sum(segment < 325 for segment, _ in picks) < 54 for picks in steps)
    uses = [[step for step, picks in enumerate(steps) if segment in dict(picks)] for segment in range(0, 650, 13)]
    assert max(used[-1] - used[0] for used in uses) <= WINDOW_SEGMENTS


def test_seeds_and_epochs_differ():
    first = Plan([100], 100, 0).picks(1)
    assert first != Plan([100], 100, 1).picks(1)
    assert first != Plan([100], 100, 0).picks(2)
