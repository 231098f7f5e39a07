"""Weights, gradients and optimiser state split over ranks by FSDP2. Every pass is then a collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from stillhouse.engine.spread import AbandonedError, Spread
from stillhouse.models.family import Family, Network
from stillhouse.models.model import Model
from stillhouse.models.placement import settle
from stillhouse.models.senses import hearing, sight
from stillhouse.ranks import signals
from stillhouse.ranks.group import Group


class _Pass(nn.Module):
    """FSDP's root. It owns what lies outside the layers, so the head is gathered once for a whole pack."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class Sharded(Spread):
    in_lockstep = True
    allows_graphs = False  # Its hooks wait on other streams.

    def __init__(self, device: torch.device, group: Group, shards: int, on_host: bool) -> None:
        """Each run of `shards` ranks holds one copy of the model: on their devices, or on their hosts."""
        super().__init__(device, group)
        self._shards, self._copies, self._on_host = shards, group.size // shards, on_host
        self._has_work = True

    def __str__(self) -> str:
        kind = "sharded" if self._copies == 1 else "hybrid" if self._shards > 1 else "replicated"
        ranks = f"{self.group.size} ranks ({self.device.type}), {kind}" if self.group.size > 1 else self.device.type
        return ranks + ", with the weights on the host" * self._on_host

    def place(self, network: Network, family: Family, dtype: torch.dtype) -> None:
        """A layer at a time, so that a device never holds more than one whole."""
        axes = {"copies": self._copies, "shards": self._shards} if self._copies > 1 else {"shards": self._shards}
        mesh = init_device_mesh(self.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if self._on_host else OffloadPolicy()
        options: dict[str, Any] = {"mesh": mesh, "offload_policy": offload}
        senses = sight(family, network), hearing(family, network)
        frozen = [stage for sense in senses for stage in sense.frozen]
        towers = [*(stage.module for sense in senses for stage in sense.live), family.decoder(network)]
        self._layers: list[Any] = [layer for tower in towers for layer in family.layers(tower)]
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for layer in self._layers:
            settle(layer.parameters(), dtype, self.device)
            fully_shard(layer, mp_policy=precision, reshard_after_forward=True, **options)

        settle((weight for weight in network.parameters() if not isinstance(weight, DTensor)), dtype, self.device)
        # Frozen encoders stay whole: ranks call them as often as their own caches miss.
        whole = {weight for stage in frozen for weight in stage.module.to(self.device).parameters()}
        root: Any = fully_shard(_Pass(network), ignored_params=whole, reshard_after_forward=False, **options)
        self._root = root
        self._units: list[Any] = [self._root, *self._layers]
        for unit in self._units:
            unit.set_gradient_divide_factor(1)  # Each loss is already divided by its count over all ranks.
            unit.set_force_sum_reduction_for_comms(True)
        # By default FSDP follows the order of past calls, which differs between ranks after `_gathered`.
        for before, unit in pairwise([self._layers[-1], *self._units]):
            unit.set_modules_to_backward_prefetch([before])
        self._root(lambda: None)  # The first call makes it the root.
        self._root.reshard()

    def run_pass(self, work: Callable[[], Tensor]) -> Tensor:
        if not self.in_lockstep:
            return super().run_pass(work)
        if self._has_work:
            self._vote(has_work=True)
        return self._root(work)

    def even_out(self, model: Model) -> None:
        self._has_work = False
        try:
            while self._vote(has_work=False):
                model.idle_pass()
        finally:
            self._has_work = True

    def _vote(self, has_work: bool) -> bool:
        """Whether all ranks run another pass."""
        working, stopping = self.group.table([has_work, signals.requested()]).max(axis=0)
        if working and stopping:
            raise AbandonedError
        return bool(working)

    def over_shards(self, values: list[float]) -> NDArray[np.float64]:
        return self.group.table(values)[: self._shards].sum(axis=0)

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        for layer in self._layers:
            layer.set_reshard_after_forward(False)
        self._root(lambda: None)
        for layer in self._layers:
            layer.unshard()
        self.in_lockstep = False
        try:
            yield
        finally:
            self.in_lockstep = True
            for layer in self._layers:
                layer.set_reshard_after_forward(True)
            for unit in self._units:
                unit.reshard()

    def bring_to_leader(self, network: Network) -> None:
        """A tensor at a time, into rank 0's host memory."""
        whole: dict[Tensor, nn.Parameter] = {}  # Tied weights stay tied.
        for module in network.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight not in whole:
                    full = weight.detach().to(self.device)
                    full = full.full_tensor() if isinstance(full, DTensor) else full
                    kept = full.cpu() if self.group.rank == 0 else torch.empty(0)
                    whole[weight] = nn.Parameter(kept, weight.requires_grad)
                setattr(module, name, whole[weight])
