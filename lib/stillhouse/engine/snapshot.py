"""A copy of this rank's share of the state, on the host, for a checkpoint to be written from."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stillhouse.models.hardware import memory_for_each, resident_memory
from stillhouse.models.placement import local
from stillhouse.ranks.team import Team


class Snapshot:
    """Over all ranks there is one copy of each value, however many hold it, and its memory is used again."""

    def __init__(self, state: dict[str, Tensor], team: Team) -> None:
        self.share = _share(state, team)
        self._buffers: Future[dict[str, Tensor]] | None = None
        self._local_ranks = team.local_size

    def fits(self) -> bool:
        host = torch.device("cpu")
        needed = sum(local(tensor).nbytes for tensor in self.share.values())
        # On the host, gradients are still to come.
        needed += sum(local(tensor).nbytes for tensor in self.share.values() if tensor.is_cpu) // 3
        return resident_memory() + needed < 0.85 * memory_for_each(host, self._local_ranks)

    def reserve(self) -> Future[dict[str, Tensor]]:
        """Ahead of time and in the background: fresh memory takes several times as long to fill."""
        if not self._buffers:
            pool = ThreadPoolExecutor(1)
            self._buffers = pool.submit(lambda: {k: torch.zeros_like(v, device="cpu") for k, v in self.share.items()})
            pool.shutdown(wait=False)
        return self._buffers

    def take(self) -> dict[str, Tensor]:
        buffers = self.reserve().result()
        for name, buffer in buffers.items():
            local(buffer).copy_(local(self.share[name]))
        return buffers


def _share(state: dict[str, Tensor], team: Team) -> dict[str, Tensor]:
    """Single numbers go to rank 0, so that a sharded rank resumes from its own file and one small one."""
    whole = [name for name, tensor in state.items() if tensor.ndim and not isinstance(tensor, DTensor)]
    mine = {whole[number] for number in team.share([state[name].numel() for name in whole])}
    for number, (name, tensor) in enumerate(state.items()):
        if isinstance(tensor, DTensor):
            mesh = tensor.device_mesh
            if mesh.ndim == 1 or number % mesh.size(0) == mesh.get_local_rank(0):
                mine.add(name)
        elif not tensor.ndim and team.leads:
            mine.add(name)
    return {name: tensor for name, tensor in state.items() if name in mine}
