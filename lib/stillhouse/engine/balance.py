"""Which rank takes each sample of a step, so that none waits long for the others."""

import numpy as np
from numpy.typing import NDArray

_CLOSE_ENOUGH = 1.01


def share_out(costs: NDArray[np.float64], ranks: int) -> list[int]:
    """The dearest go first, each to the idlest rank. Then the busiest rank trades samples while that helps."""
    # Each rank also holds one that costs nothing, so that giving a sample away is a trade too.
    count, costs = len(costs), np.append(costs, np.zeros(ranks))
    owners, loads = np.append(np.zeros(count, int), np.arange(ranks)), np.zeros(ranks)
    for sample in np.argsort(-costs[:count], kind="stable"):
        owners[sample] = loads.argmin()
        loads[owners[sample]] += costs[sample]
    while loads.max() > _CLOSE_ENOUGH * loads.mean():
        busiest = int(loads.argmax())
        own = np.flatnonzero(owners[:count] == busiest)
        relief = costs[own, None] - costs
        peaks = np.maximum(loads[busiest] - relief, loads[owners] + relief)
        row, taken = np.unravel_index(peaks.argmin(), peaks.shape)
        if peaks[row, taken] >= loads[busiest]:
            break
        owners[own[row]] = owners[taken]
        if taken < count:
            owners[taken] = busiest
        loads[:] = np.bincount(owners, costs)
    return owners[:count].tolist()
