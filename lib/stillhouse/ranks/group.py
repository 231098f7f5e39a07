"""Collectives on the host, for the small and frequent exchanges of training."""

import pickle
from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from stillhouse.ranks.team import Team

TIMEOUT = timedelta(hours=6)
"""Heartbeats find a dead rank. This only has to outlast a slow one, such as an upload through an outage."""


def start_collectives(team: Team, device: torch.device) -> None:
    """Torch's default group: NCCL between GPUs, and gloo for whatever is on the host."""
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        team.meet()
        dist.init_process_group(backend, store=team.rendezvous, rank=team.rank, world_size=team.size, timeout=TIMEOUT)


class Group:
    """All ranks, for the use of one thread in each."""

    def __init__(self, team: Team) -> None:
        self.rank, self.size = team.rank, team.size
        self.handle: Any = dist.new_group(backend="gloo", timeout=TIMEOUT) if team.size > 1 else None

    def table(self, values: Sequence[float]) -> NDArray[np.float64]:
        """A row for each rank. Every rank gets the same table, so sums over it agree to the last bit."""
        rows = torch.zeros(self.size, len(values), dtype=torch.float64)
        rows[self.rank] = torch.tensor(values, dtype=torch.float64)
        if self.handle:
            dist.all_reduce(rows, group=self.handle)
        return rows.numpy()

    def any(self, value: bool) -> bool:
        return bool(self.table([value]).any())

    def exchange[T](self, parcels: list[T]) -> list[T]:
        """Send one parcel to each rank, and return the one from each."""
        if not self.handle:
            return parcels
        outgoing = list(map(pickle.dumps, parcels))
        sizes = list(map(len, outgoing))
        expected = torch.empty(self.size, dtype=torch.int64)
        dist.all_to_all_single(expected, torch.tensor(sizes), group=self.handle)
        sent = torch.frombuffer(bytearray().join(outgoing), dtype=torch.uint8)
        received = torch.empty(int(expected.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, expected.tolist(), sizes, group=self.handle)
        bounds = pairwise(accumulate(expected.tolist(), initial=0))
        return [pickle.loads(received[start:stop].numpy().data) for start, stop in bounds]
