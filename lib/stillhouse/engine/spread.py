"""A whole model on every rank, and what the loop asks of any way of spreading one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stillhouse.models.family import Family, Network
from stillhouse.models.model import Model
from stillhouse.models.placement import Placement
from stillhouse.ranks import signals
from stillhouse.ranks.group import Group


class AbandonedError(Exception):
    """The job was asked to stop, and the weights are still those of the step before."""


class Spread(Placement):
    """One rank alone."""

    def __init__(self, device: torch.device, group: Group) -> None:
        super().__init__(device)
        self.group, self.rank = group, group.rank

    def run_pass(self, work: Callable[[], Tensor]) -> Tensor:
        if signals.requested():
            raise AbandonedError
        return work()

    def gather[T](self, value: T) -> list[T]:
        return self.group.exchange([value] * self.group.size)

    def gather_rows(self, rows: Tensor) -> Tensor:
        return _Gathered.apply(rows, self.group) if self.group.size > 1 else rows

    def sum_gradients(self) -> None:
        """After every rank's last pass of a step."""

    def clear_gradients(self, model: Model) -> None:
        for weight in model.trainable.values():
            weight.grad = None

    def over_shards(self, values: list[float]) -> NDArray[np.float64]:
        """From sums over this rank's part of the weights to sums over the model."""
        return np.array(values)

    def apart[T](self, work: Callable[[], T], gathered: bool = True) -> T:
        """A stop on any rank abandons it on all."""
        results = []
        with suppress(AbandonedError), self._gathered() if gathered else nullcontext():
            results.append(work())
        if self.group.any(not results):
            raise AbandonedError
        return results[0]

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        yield


class _Gathered(torch.autograd.Function):
    """By way of the host, because ranks have different numbers of rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        parts = group.exchange([rows.detach().cpu().numpy()] * group.size)
        ctx.group, ctx.sizes = group, list(map(len, parts))
        return torch.from_numpy(np.concatenate(parts)).to(rows.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        parts = ctx.group.exchange([part.numpy() for part in gradient.cpu().split(ctx.sizes)])
        return torch.from_numpy(np.sum(parts, axis=0)).to(gradient.device), None


class Replicated(Spread):
    """Gradients add up locally and are summed once a step, so ranks need not run the same passes."""

    def __str__(self) -> str:
        return f"{self.group.size} ranks ({self.device.type}), replicated"

    def place(self, network: Network, family: Family, dtype: torch.dtype) -> None:
        super().place(network, family, dtype)
        reach = _Reach([weight for weight in network.parameters() if weight.requires_grad])
        self._ddp = DistributedDataParallel(reach, gradient_as_bucket_view=True)
        self._ddp.register_comm_hook(None, _sum)
        # DDP lays its buckets out anew after the first step. A resumed run would then round differently.
        self.sum_gradients()

    def sum_gradients(self) -> None:
        self._ddp().backward()

    def clear_gradients(self, model: Model) -> None:
        """In place: they are views of DDP's buckets."""
        if gradients := [weight.grad for weight in model.trainable.values() if weight.grad is not None]:
            torch._foreach_zero_(gradients)


class _Reach(nn.Module):
    """What DDP wraps: a pass that reaches every weight and adds nothing. The real passes go around DDP."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self) -> Tensor:
        return _Nothing.apply(*self.weights)


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _sum(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP would average, but each loss is already divided by its count over all ranks."""
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
